"""The audit, to read or to download."""

from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Response

from toolpost.journal.reports import audit
from toolpost.service.api.audit import AuditQuery, download
from toolpost.service.console.list_params import PAGE_SIZE
from toolpost.service.console.page_request import ReadingPage

router = APIRouter(prefix="/console/audit")


@router.get("")
async def read_audit(
    viewer: ReadingPage,
    query: Annotated[AuditQuery, Depends()],
    csv: bool = False,
    after: str | None = None,
) -> Response:
    if not viewer.access.may_audit:
        raise HTTPException(403, "This page is for auditors and operators.")
    if query.month:
        query = replace(query, timezone=query.timezone or str(viewer.browser.zone))
    if csv:
        return download(viewer.engine, viewer.access, query.filters(), "csv")
    page = await viewer.engine.read(audit.page, viewer.access, query.filters(), after, PAGE_SIZE)
    later = page.next and viewer.browser.request.url.include_query_params(after=page.next).query
    return viewer.browser.page("audit.html", query=query, rows=page.items, later=later)
