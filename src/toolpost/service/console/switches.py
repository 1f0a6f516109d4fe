"""The stop switch."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response

from toolpost.basics.errors import ConflictError, UsageError
from toolpost.service.console.page_request import AuditorsPage, PageRequest, PostingForm

router = APIRouter(prefix="/console/switches")


@router.get("")
async def switches(viewer: AuditorsPage) -> Response:
    return _page(viewer)


@router.post("")
async def flip(
    viewer: PostingForm,
    to: Annotated[Literal["off", "on"], Form()],
    tool: Annotated[str, Form()] = "",
    tenant: Annotated[str, Form()] = "",
    reason: Annotated[str, Form()] = "",
) -> Response:
    switch, place = viewer.engine.stop_switch, (tool or None, tenant.strip() or None)
    try:
        if to == "off":
            await switch.disable(viewer.access, *place, reason.strip())
        else:
            await switch.enable(viewer.access, *place)
    except (ConflictError, UsageError) as error:
        return _page(viewer, 409, str(error))
    return viewer.browser.go("/switches")


def _page(viewer: PageRequest, status: int = 200, problem: str = "") -> Response:
    return viewer.browser.page(
        "switches.html",
        status,
        tools=sorted(viewer.engine.config.tools),
        spans_tenants=viewer.access.tenant is None,
        problem=problem,
    )
