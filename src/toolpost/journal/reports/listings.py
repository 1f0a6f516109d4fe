"""Lists of runs and calls, from the summary tables."""

from collections.abc import Sequence
from typing import NamedTuple

from toolpost.basics.json_text import Json
from toolpost.journal.database import conditions
from toolpost.journal.database.base import Transaction, marks
from toolpost.journal.reports.pagination import Page
from toolpost.journal.runs.read import load_each
from toolpost.machine.access import Access
from toolpost.machine.calls.record import timestamp
from toolpost.machine.calls.transitions import OPEN, PENDING, CallState, run_of
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import UNFINISHED

HAS_NOT_EXPIRED = "(expires IS NULL OR expires > clock())"  # though no driver has said so yet

_NO_LIMIT = 2**62

FoundCall = tuple[LoadedRun, CallState]


class Backlog(NamedTuple):
    runs: int = 0
    stalest_seconds: float = 0


def runs(
    transaction: Transaction,
    access: Access,
    *,
    status: str | None = None,
    principal: str | None = None,
    since: float | None = None,
    before: str | None = None,
    until: float | None = None,
    limit: int | None = None,
    label: tuple[str, str] | None = None,
) -> list[Json]:
    """Newest first, since ids sort by time. `before` is a run's id."""
    filters = {"status = ?": status, "principal = ?": principal, "id < ?": before}
    where = conditions.of_runs(access, filters | {"created >= ?": since, "created < ?": until})
    where.add_label("id", label)
    sql = f"""
        SELECT id, agent, principal, status, title, created, updated, tenant FROM toolpost_runs
        WHERE {where} ORDER BY id DESC LIMIT ?
    """
    return [
        dict(row)
        | {"created": timestamp(row["created"]), "updated": timestamp(row["updated"])}
        | {"tenant": row["tenant"] or None}
        for row in transaction.rows(sql, [*where.values, limit or _NO_LIMIT])
    ]


def pending(
    transaction: Transaction, access: Access, after: str | None = None, limit: int | None = None
) -> Page[FoundCall]:
    """The calls that wait for someone, oldest first. `after` is a call's id."""
    ids = pending_ids(transaction, conditions.of_calls(access, {}), (limit or _NO_LIMIT) + 1, after)
    page = ids[: limit or None]
    calls = [found for found in load_calls(transaction, page) if found[1].status in PENDING]
    return Page(calls, page[-1] if len(ids) > len(page) else None)


def pending_ids(
    transaction: Transaction,
    where: conditions.Conditions,
    count: int,
    after: str | None = None,
    start: str | None = None,
) -> list[str]:
    """Oldest first, from just `after` one call, or from `start` itself."""
    where.add(f"status IN {PENDING} AND {HAS_NOT_EXPIRED}")
    if first := after or start:
        place = "SELECT at, id FROM toolpost_calls WHERE run_id = ? AND id = ?"
        where.add(f"(at, id) {'>' if after else '>='} ({place})", run_of(first), first)
    sql = f"SELECT id FROM toolpost_calls WHERE {where} ORDER BY at, id LIMIT ?"
    return transaction.column("id", sql, [*where.values, count])


def has_any_to_decide(transaction: Transaction, access: Access) -> bool:
    """Whether a pending call is for one of the caller's scopes, of which there must be some."""
    where = conditions.of_calls(access, {})
    decides, values = conditions.decided_by(access)
    where.add(f"status IN {PENDING} AND ({decides})", *values)
    sql = f"SELECT 1 FROM toolpost_calls WHERE {where} LIMIT 1"
    return transaction.row(sql, where.values) is not None


def longest_waits(transaction: Transaction, access: Access) -> dict[str, float]:
    """For each approver scope, the seconds that its oldest call has waited. "" is no scope."""
    where = conditions.of_runs(access, {})
    sql = f"""
        SELECT coalesce(approver, '') AS scope, clock() - min(at) AS age FROM toolpost_calls
        WHERE status IN {PENDING} AND status = 'waiting' AND {HAS_NOT_EXPIRED} AND {where}
        GROUP BY coalesce(approver, '')
    """
    return {row["scope"]: row["age"] for row in transaction.rows(sql, where.values)}


def asked_before(transaction: Transaction, agent: str, deployed: float) -> list[str]:
    """The waiting calls about which a process older than that has asked."""
    sql = f"""
        SELECT id FROM toolpost_calls WHERE status IN {PENDING} AND status = 'waiting'
        AND agent = ? AND deployed < ? AND {HAS_NOT_EXPIRED} ORDER BY at, id
    """
    return transaction.column("id", sql, (agent, deployed))


def load_calls(transaction: Transaction, ids: Sequence[str]) -> list[tuple[LoadedRun, CallState]]:
    """For ids that a query has already matched against an `Access`."""
    found = {
        call.id: (loaded, call)
        for loaded in load_each(transaction, map(run_of, ids))
        for call in loaded.run.calls.values()
    }
    return [found[id] for id in ids if id in found]


def unfinished(transaction: Transaction, access: Access) -> dict[str, Backlog]:
    """For each unfinished status, how many runs have it."""
    where = conditions.of_runs(access, {})
    sql = f"""
        SELECT status, count(*) AS runs, clock() - min(updated) AS age FROM toolpost_runs
        WHERE status IN {UNFINISHED} AND {where} GROUP BY status
    """
    rows = transaction.rows(sql, where.values)
    found = {row["status"]: Backlog(row["runs"], row["age"]) for row in rows}
    return {status: found.get(status, Backlog()) for status in UNFINISHED}


def finished(transaction: Transaction, call_ids: Sequence[str]) -> set[str]:
    """Those of these calls whose outcome this journal has."""
    if not call_ids:
        return set()
    where = f"run_id IN ({marks(call_ids)}) AND status NOT IN {OPEN}"
    sql = f"SELECT id FROM toolpost_calls WHERE {where}"
    return set(transaction.column("id", sql, [run_of(id) for id in call_ids])) & set(call_ids)
