"""What people have used of their quotas, and erasing a person."""

from fastapi import APIRouter, HTTPException, Response

from toolpost.journal.claims import quotas
from toolpost.machine.access import Principal, label_from
from toolpost.service import schemas
from toolpost.service.bodies import StrictRoute, reply
from toolpost.service.dependencies import InTenant, Operator, PageSize, TheEngine

router = APIRouter(route_class=StrictRoute)


@router.get("/quotas", response_model=schemas.QuotaPage)
async def list_quotas(
    engine: TheEngine,
    access: InTenant,
    name: str | None = None,
    after: str | None = None,
    limit: PageSize = 50,
) -> Response:
    """The totals that have been drawn on. Whoever is no operator sees only their own."""
    page = await engine.read(quotas.page, access, name, after, limit)
    return reply(schemas.QuotaPage, {"quotas": page.items, "next": page.next})


@router.post("/erase", response_model=schemas.Erased)
async def erase_person(engine: TheEngine, operator: Operator, body: schemas.Erasure) -> Response:
    """For operators. Removes all that a person typed and was told."""
    tenant = operator.tenant if body.tenant is None else body.tenant
    if operator.tenant not in (None, tenant):
        raise HTTPException(403, "An operator erases people of their own tenant alone.")
    person = None if body.principal is None else Principal(body.principal, tenant=tenant)
    count = await engine.erase(person, label_from(body.label), tenant)
    return reply(schemas.Erased, {"runs": count})
