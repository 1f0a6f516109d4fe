"""The stop switch."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, HTTPException, Response

from toolpost.basics.errors import ConflictError, UsageError
from toolpost.service.console.page_request import PageRequest, PostingForm, ReadingPage

router = APIRouter(prefix="/console/switches")


@router.get("")
async def switches(visit: ReadingPage) -> Response:
    return _page(visit)


@router.post("")
async def flip(
    visit: PostingForm,
    to: Annotated[Literal["off", "on"], Form()],
    tool: Annotated[str, Form()] = "",
    tenant: Annotated[str, Form()] = "",
    reason: Annotated[str, Form()] = "",
) -> Response:
    switch, place = visit.engine.stop_switch, (tool or None, tenant.strip() or None)
    try:
        if to == "off":
            await switch.disable(visit.access, *place, reason.strip())
        else:
            await switch.enable(visit.access, *place)
    except (ConflictError, UsageError) as error:
        return _page(visit, 409, str(error))
    return visit.browser.go("/switches")


def _page(visit: PageRequest, status: int = 200, problem: str = "") -> Response:
    if not visit.access.may_audit:
        raise HTTPException(403, "This page is for auditors and operators.")
    return visit.browser.page(
        "switches.html",
        status,
        tools=sorted(visit.engine.config.tools),
        spans_tenants=visit.access.tenant is None,
        problem=problem,
    )
