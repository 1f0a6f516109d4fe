"""The audit: a redacted view of the journal, one record a call."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from toolpost.basics.jsontext import Json
from toolpost.journal import conditions
from toolpost.journal.database import Database, Transaction
from toolpost.journal.events import load_each
from toolpost.machine.call_record import call_record
from toolpost.machine.calls import CallState
from toolpost.machine.people import Access

_RUNS_A_PAGE = 200


@dataclass(frozen=True, kw_only=True)
class Filters:
    """A call that ran is dated by when it started, and any other by when it was asked for."""

    run: str | None = None
    tool: str | None = None
    principal: str | None = None
    status: str | None = None
    since: float | None = None
    until: float | None = None

    def admit(self, call: CallState) -> bool:
        is_in_time = (
            (self.since or 0) <= (call.started or call.asked) < (self.until or float("inf"))
        )
        return is_in_time and self.tool in (None, call.tool) and self.status in (None, call.status)


def audit(database: Database, access: Access, filters: Filters) -> Iterator[Json]:
    """Oldest first, read a page at a time."""
    after: str | None = ""
    while after is not None:
        records, after = database.read_now(partial(_page, access, filters, after))
        yield from records


def _page(
    access: Access, filters: Filters, after: str, transaction: Transaction
) -> tuple[list[Json], str | None]:
    where = conditions.of_runs(
        access,
        {
            "run_id > ?": after,
            "run_id = ?": filters.run,
            "tool = ?": filters.tool,
            "principal = ?": filters.principal,
            "status = ?": filters.status,
            "coalesce(spent_at, at) >= ?": filters.since,
            "coalesce(spent_at, at) < ?": filters.until,
        },
    )
    sql = f"SELECT DISTINCT run_id FROM toolpost_calls WHERE {where} ORDER BY run_id LIMIT ?"
    ids = transaction.column("run_id", sql, [*where.values, _RUNS_A_PAGE])
    records = [
        call_record(conversation, call)
        for conversation in load_each(transaction, ids)
        for call in conversation.run.calls.values()
        if filters.admit(call)
    ]
    return records, ids[-1] if ids else None
