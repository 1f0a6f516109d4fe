"""The audit, to read or to download."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, Response

from toolpost.journal.reports import audit
from toolpost.service.api.audit import AuditQuery, download
from toolpost.service.console.list_params import PAGE_SIZE
from toolpost.service.console.page_request import AuditorsPage

router = APIRouter(prefix="/console/audit")


@router.get("")
async def read_audit(
    viewer: AuditorsPage,
    query: Annotated[AuditQuery, Depends()],
    csv: bool = False,
    after: str | None = None,
) -> Response:
    if query.month:
        query = replace(query, timezone=query.timezone or str(viewer.browser.zone))
    filters = replace(query.filters(), in_any_case=True)
    if csv:
        return download(viewer.engine, viewer.access, filters, "csv")
    page = await viewer.engine.read(audit.page, viewer.access, filters, after, PAGE_SIZE)
    later = page.next and viewer.browser.request.url.include_query_params(after=page.next).query
    return viewer.browser.page("audit.html", query=query, rows=page.items, later=later)
