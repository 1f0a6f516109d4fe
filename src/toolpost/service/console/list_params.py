"""A list's filters and place, which travel in the address."""

import re
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from datetime import date, datetime, time, timedelta, tzinfo
from typing import Annotated
from urllib.parse import urlencode

from fastapi import Depends, HTTPException

from toolpost.journal.reports.pagination import Filters
from toolpost.service.console.page_request import PageRequest

PAGE_SIZE = 30

_LONGEST_QUERY = 200
_ID = re.compile(r"(run|call)_[0-9a-z]{22}(_\d+_\d+(_[su]\d+)*)?", re.ASCII)


@dataclass(frozen=True)
class ListParams:
    queue: str = ""
    q: str = ""
    status: str = ""
    tool: str = ""
    principal: str = ""
    tenant: str = ""
    since: str = ""  # both dates are included
    until: str = ""
    start: str = ""

    @property
    def has_filters(self) -> bool:
        """Apart from the search."""
        return any((self.status, self.tool, self.principal, self.tenant, self.since, self.until))

    @property
    def needs_index(self) -> bool:
        return bool(self.q)

    @property
    def pasted_address(self) -> str | None:
        """Of the run or the call whose id is the whole search."""
        pasted = _ID.fullmatch(self.q.strip())
        return pasted and f"/{pasted[1]}s/{pasted[0]}"

    def query(self, **changes: str) -> str:
        given = {name: value for name, value in (asdict(self) | changes).items() if value}
        return f"?{urlencode(given)}" if given else ""

    def filters(self, zone: tzinfo, status: str | None) -> Filters:
        if len(self.q) > _LONGEST_QUERY:
            raise HTTPException(422, "long_search")
        return Filters(
            text=self.q.strip(),
            status=status or None,
            tool=self.tool or None,
            principal=self.principal.strip() or None,
            tenant=self.tenant.strip() or None,
            since=_midnight(self.since, zone, days_later=0),
            until=_midnight(self.until, zone, days_later=1),
        )


QueryParams = Annotated[ListParams, Depends()]


def _midnight(text: str, zone: tzinfo, days_later: int) -> float | None:
    if not text:
        return None
    try:
        day = date.fromisoformat(text) + timedelta(days_later)
        return datetime.combine(day, time(), zone).timestamp()
    except (ValueError, OverflowError):
        raise HTTPException(422, "bad_date") from None


def tool_choices(viewer: PageRequest, params: ListParams, listed: Iterable[str]) -> list[str]:
    """A person is offered only the tools that they could know of."""
    known = {
        name
        for name, tool in viewer.engine.config.tools.items()
        if viewer.access.is_operator or tool.policy.scopes <= viewer.who.scopes
    }
    return sorted(known.union(listed, [params.tool]) - {""})
