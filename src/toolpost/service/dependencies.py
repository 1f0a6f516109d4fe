"""What a route can ask FastAPI for: the engine, who is calling, and what they can reach."""

from dataclasses import dataclass, replace
from typing import Annotated

from fastapi import Depends, Header, HTTPException, Query, Request
from fastapi.security import HTTPBearer

from toolpost.machine.access import OPERATOR, Access, Principal
from toolpost.runtime.engine import Engine
from toolpost.service.live_feed import Feed
from toolpost.service.runner import Runner

PageSize = Annotated[int, Query(ge=1, le=200)]
IdempotencyKey = Annotated[str | None, Header(max_length=256)]

_NOBODYS_TENANT = "\n"  # a tenant's name is printable


@dataclass(frozen=True)
class Service:
    engine: Engine
    runner: Runner
    most_unfinished: int  # runs, for each principal
    feed: Feed


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]


async def _engine(service: TheService) -> Engine:
    return service.engine


TheEngine = Annotated[Engine, Depends(_engine)]


async def _principal(
    request: Request, _: Annotated[object, Depends(HTTPBearer(auto_error=False))]
) -> Principal:
    principal: Principal = await request.app.state.authenticator.caller(request)
    return principal


Who = Annotated[Principal, Depends(_principal)]


async def _access(engine: TheEngine, who: Who) -> Access:
    return Access.of_visitor(who, engine.config.name)


CallerAccess = Annotated[Access, Depends(_access)]


async def _access_in_tenant(access: CallerAccess, tenant: str | None = None) -> Access:
    """The `tenant` filter of listings. It only ever narrows."""
    if tenant is None:
        return access
    if access.tenant not in (None, tenant):
        return replace(access, tenant=_NOBODYS_TENANT)
    return replace(access, tenant=tenant)


InTenant = Annotated[Access, Depends(_access_in_tenant)]


async def _operator(who: Who) -> Principal:
    if OPERATOR not in who.scopes:
        raise HTTPException(403, "This route is for operators.")
    return who


Operator = Annotated[Principal, Depends(_operator)]


async def require_auditor(access: CallerAccess) -> None:
    if not access.may_audit:
        raise HTTPException(403, "This is for auditors and operators.")


Auditor = Annotated[None, Depends(require_auditor)]
