"""The audit, a page at a time or as one download."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Response
from fastapi.responses import StreamingResponse

from toolpost.basics.json_text import to_text
from toolpost.journal.reports import audit
from toolpost.journal.reports.pagination import Filters
from toolpost.journal.reports.periods import seconds_of, zone_named
from toolpost.machine.access import Access, label_from
from toolpost.runtime.engine import Engine
from toolpost.service import schemas
from toolpost.service.bodies import StrictRoute, reply
from toolpost.service.dependencies import Auditor, InTenant, PageSize, TheEngine

router = APIRouter(route_class=StrictRoute)


@dataclass(frozen=True)
class AuditQuery:
    """An empty value selects everything."""

    run: str = ""
    tool: str = ""
    principal: str = ""
    status: str = ""
    approver: str = ""
    effect: str = ""
    label: str = ""
    since: datetime | None = None
    until: datetime | None = None
    month: str = ""
    timezone: str = ""
    happened: bool = False

    def filters(self) -> Filters:
        zone = zone_named(self.timezone)
        names = ("run", "tool", "principal", "status", "approver", "effect")
        words: dict[str, Any] = {name: getattr(self, name).strip() or None for name in names}
        filters = Filters(
            **words,
            since=seconds_of(self.since, zone),
            until=seconds_of(self.until, zone),
            label=label_from(self.label),
            happened=self.happened,
        )
        return audit.checked(filters, self.month, self.timezone)


def download(engine: Engine, access: Access, filters: Filters, format: str) -> Response:
    lines: Iterator[str] = audit.as_csv(engine.database, access, filters)
    if format == "jsonl":
        lines = (f"{to_text(record)}\n" for record in audit.audit(engine.database, access, filters))
    kind = "text/csv" if format == "csv" else "application/jsonl"
    naming = {"content-disposition": f'attachment; filename="audit.{format}"'}
    return StreamingResponse(lines, headers=naming, media_type=kind)


@router.get("/audit", response_model=schemas.AuditPage)
async def read_audit(
    engine: TheEngine,
    access: InTenant,
    _: Auditor,
    query: Annotated[AuditQuery, Depends()],
    format: Literal["json", "jsonl", "csv"] = "json",
    after: str | None = None,
    limit: PageSize = 50,
) -> Response:
    """For auditors and operators: every call, oldest first and masked.

    A page holds the calls of `limit` runs. jsonl and csv stream them all.
    """
    if format != "json":
        return download(engine, access, query.filters(), format)
    page = await engine.read(audit.page, access, query.filters(), after, limit)
    return reply(schemas.AuditPage, {"calls": page.items, "next": page.next})
