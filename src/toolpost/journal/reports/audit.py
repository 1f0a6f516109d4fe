"""The audit: a redacted view of the journal, one record a call."""

import csv
import io
from collections.abc import Container, Iterator, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import get_args

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, loads, to_text
from toolpost.basics.redact import printable
from toolpost.journal.claims import tool_history
from toolpost.journal.database import conditions
from toolpost.journal.database.base import Database, Transaction, marks
from toolpost.journal.reports.pagination import Filters, Page
from toolpost.journal.reports.periods import within_month, zone_named
from toolpost.journal.runs.read import load_each
from toolpost.machine.access import Access
from toolpost.machine.calls.record import Call, call_record
from toolpost.machine.calls.transitions import CallStatus, run_of
from toolpost.machine.toolset import Effect

RUNS_AT_ONCE = 200
_FORMULA_STARTS = tuple("=+-@＝＋－＠")


def checked(filters: Filters, month: str | None = None, timezone: str | None = None) -> Filters:
    for name, kind in (("status", CallStatus), ("effect", Effect)):
        if getattr(filters, name) not in (None, *get_args(kind)):
            raise UsageError(f"{name} must be one of {', '.join(get_args(kind))}.")
    since, until = within_month(month, zone_named(timezone), filters.since, filters.until)
    return replace(filters, since=since, until=until)


def _has_happened(record: Json) -> bool:
    """An action has no effect beyond its steps, and an undo only takes one back."""
    is_own_write = record["effect"] != "read" and not (record["step_tools"] or record["undoes"])
    stands = record["status"] == "done" and not (record["repeat_of"] or record["released_by"])
    return bool(is_own_write and stands)


def _is_selected(record: Json, filters: Filters, other_names: Container[tuple[str, str]]) -> bool:
    """A call that ran is dated by when it started, and any other by when it was asked for."""
    moment = datetime.fromisoformat(record["started"] or record["time"]).timestamp()
    return (
        (filters.since or 0) <= moment < (filters.until or float("inf"))
        and (
            filters.tool in (None, record["tool"])
            or (record["agent"], record["tool"]) in other_names
        )
        and all(getattr(filters, name) in (None, record[name]) for name in ("status", "effect"))
        and filters.approver in (None, record["approver"], *record["approved_by"])
        and (_has_happened(record) or not filters.happened)
    )


def audit(database: Database, access: Access, filters: Filters) -> Iterator[Json]:
    """Oldest first, read a page at a time."""
    after: str | None = ""
    while after is not None:
        read = partial(page, access=access, filters=filters, after=after, runs=RUNS_AT_ONCE)
        found = database.read_now(read)
        yield from found.items
        after = found.next


def page(
    transaction: Transaction, access: Access, filters: Filters, after: str | None, runs: int
) -> Page[Json]:
    """The selected calls of so many runs, which may be none though there is a next page."""
    person = "lower(principal) = lower(?)" if filters.in_any_case else "principal = ?"
    common = {
        "run_id > ?": after or "",
        "run_id = ?": filters.run,
        person: filters.principal,
    }
    of_call = {
        "status = ?": filters.status,
        "effect = ?": filters.effect,
        "coalesce(spent_at, at) >= ?": filters.since,
        "coalesce(spent_at, at) < ?": filters.until and filters.until + 0.001,
    }
    live, kept = conditions.of_runs(access, common | of_call), conditions.of_runs(access, common)
    other_names = []
    if filters.tool:
        other_names = tool_history.other_names(transaction, access.agent, filters.tool)
        tools = [filters.tool, *(name for _, name in other_names)]
        live.add(f"tool IN ({marks(tools)})", *tools)
    ids: set[str] = set()
    for table, where in (("calls", live), ("kept", kept)):
        where.add_label("run_id", filters.label)
        sql = f"SELECT DISTINCT run_id FROM toolpost_{table} WHERE {where} ORDER BY run_id LIMIT ?"
        ids.update(transaction.column("run_id", sql, [*where.values, runs + 1]))
    chosen = sorted(ids)[:runs]
    found = _records(transaction, chosen)
    records = [each for each in found if _is_selected(each, filters, other_names)]
    return Page(records, chosen[-1] if len(ids) > runs else None)


def _records(transaction: Transaction, run_ids: Sequence[str]) -> list[Json]:
    if not run_ids:
        return []
    sql = f"SELECT body FROM toolpost_kept WHERE run_id IN ({marks(run_ids)}) ORDER BY id"
    records = [loads(body) for body in transaction.column("body", sql, run_ids)]
    for loaded in load_each(transaction, run_ids):
        records += [call_record(loaded, call) for call in loaded.run.calls.values()]
    return sorted(records, key=lambda record: run_of(record["id"]))


def as_csv(database: Database, access: Access, filters: Filters) -> Iterator[str]:
    """Of one tool's calls, each argument also has a column. Quotes serve every locale."""
    arguments: dict[str, None] = {}
    for record in audit(database, access, filters) if filters.tool else ():
        arguments |= dict.fromkeys(record["arguments"] if record["rule"] != "schema" else ())
    members = list(Call.__annotations__)
    # Excel knows UTF-8 by this mark.
    yield "\ufeff" + _line([*members, *(f"arguments.{name}" for name in arguments)])
    for record in audit(database, access, filters):
        yield _line([*map(record.get, members), *map(record["arguments"].get, arguments)])


def _line(values: list[object]) -> str:
    line = io.StringIO()
    csv.writer(line, quoting=csv.QUOTE_ALL).writerow(map(_cell, values))
    return line.getvalue()


def _cell(value: object) -> str:
    if value is None:
        return ""
    text = printable(value, keep="\n") if isinstance(value, str) else printable(to_text(value))
    is_number = text.isascii() and text.removeprefix("-").replace(".", "", 1).isdecimal()
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) and not is_number else text
