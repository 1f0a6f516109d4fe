"""The audit: a redacted view of the journal, one record a call."""

from collections.abc import Iterator
from functools import partial

from toolpost.basics.json_text import Json
from toolpost.journal.database import conditions
from toolpost.journal.database.base import Database, Transaction
from toolpost.journal.reports.pagination import Filters
from toolpost.journal.runs.read import load_each
from toolpost.machine.access import Access
from toolpost.machine.calls.record import call_record
from toolpost.machine.calls.transitions import CallState

_RUNS_A_PAGE = 200


def _is_selected(call: CallState, filters: Filters) -> bool:
    """A call that ran is dated by when it started, and any other by when it was asked for."""
    moment = call.started or call.asked
    is_in_time = (filters.since or 0) <= moment < (filters.until or float("inf"))
    return (
        is_in_time and filters.tool in (None, call.tool) and filters.status in (None, call.status)
    )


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
        call_record(loaded, call)
        for loaded in load_each(transaction, ids)
        for call in loaded.run.calls.values()
        if _is_selected(call, filters)
    ]
    return records, ids[-1] if ids else None
