"""The totals of quotas and budgets.

A total is kept ready, and its window slides by taking off only the usage that has left it since the
last look. So a check costs the same however long the history is. Its row is also its lock.
"""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from functools import reduce
from typing import Literal

from toolpost.basics.json_text import Json, digest
from toolpost.journal.database.base import Row, Transaction
from toolpost.journal.database.conditions import Conditions
from toolpost.journal.reports.pagination import Page
from toolpost.machine import events as ev
from toolpost.machine.access import NO_TENANT, Access
from toolpost.machine.calls.quotas import EXACT, Use, fits, is_spent
from toolpost.machine.state import RunState

Kind = Literal["quota", "budget"]

_PAGE = 100
_NO_LIMIT = 2**62
_ORDER = "tenant, name, subject, id"
_LOCK_TOTAL = """
    INSERT INTO toolpost_totals (id, kind, tenant, name, subject, labelled_by, cap, seconds)
    VALUES (?, ?, ?, ?, ?, ?, ?, ?)
    ON CONFLICT (id) DO UPDATE SET cap = excluded.cap, seconds = excluded.seconds,
        labelled_by = coalesce(excluded.labelled_by, toolpost_totals.labelled_by),
        subject = CASE WHEN excluded.labelled_by IS NULL
            THEN toolpost_totals.subject ELSE excluded.subject END
    RETURNING id, used, since
"""


def total_id(state: RunState | None, kind: Kind, draw: ev.QuotaCharge) -> str:
    return digest(kind, state and state.opened.tenant, draw.name, draw.subject)


def uses(
    transaction: Transaction,
    state: RunState | None,
    kind: Kind,
    draws: Sequence[ev.QuotaCharge],
    now: float,
) -> dict[str, Use]:
    """How much of each is taken. The totals stay locked until the transaction ends."""
    found = {}
    for draw in _in_locking_order(draws):
        total = _lock(transaction, state, kind, draw)
        since = _start_of(draw.window, now)
        used = _used_since(transaction, total, since)
        if since != total["since"]:
            _save(transaction, total["id"], used, since)
        found[draw.name] = Use(used, _frees_at(transaction, total["id"], kind, draw, used, since))
    return found


def update(
    transaction: Transaction, state: RunState, events: Sequence[ev.Event], spent: Decimal
) -> None:
    """Calls that have or may have happened count. Budgets count all that the run has `spent`."""
    for event in events:
        if not isinstance(
            event, ev.Claimed | ev.Cleared | ev.Result | ev.Released | ev.Contradicted | ev.Undone
        ):
            continue
        call = state.calls[event.call]
        for draw in _in_locking_order(call.draws):
            if not call.counts:
                _give_back(transaction, state, draw, call.id, call.drawn)
            elif isinstance(event, ev.Claimed | ev.Contradicted):
                _take(transaction, state, "quota", draw, (call.id, call.drawn, draw.amount))
    if spent:
        usage = (f"{state.id} {state.head}", state.updated, spent)
        for budget in _in_locking_order(state.budgets):
            _take(transaction, state, "budget", budget, usage)


def spend(transaction: Transaction, budget: ev.QuotaCharge, source: str, amount: Decimal) -> None:
    """For spending that belongs to no run."""
    _take(transaction, None, "budget", budget, (source, transaction.now(), amount))


def report(transaction: Transaction, access: Access, name: str | None) -> list[Json]:
    """Each total that has been drawn on, with the limit that it last met."""
    return page(transaction, access, name, after=None, limit=_NO_LIMIT).items


def page(
    transaction: Transaction,
    access: Access,
    name: str | None,
    after: str | None,
    limit: int,
) -> Page[Json]:
    where = Conditions({"tenant = ?": access.tenant, "name = ?": name})
    if access.owner is not None:
        where.add("subject = ?", f"principal {access.owner}")
    if after is not None:
        where.add(f"({_ORDER}) > (SELECT {_ORDER} FROM toolpost_totals WHERE id = ?)", after)
    sql = f"SELECT * FROM toolpost_totals WHERE {where} ORDER BY {_ORDER} LIMIT ?"
    rows = transaction.rows(sql, [*where.values, limit + 1])
    last = rows[limit - 1]["id"] if len(rows) > limit else None
    return Page([_record(transaction, row, transaction.now()) for row in rows[:limit]], last)


def used_by(transaction: Transaction, state: RunState, draw: ev.QuotaCharge, now: float) -> Decimal:
    """For showing a quota, with no lock."""
    sql = "SELECT id, used, since FROM toolpost_totals WHERE id = ?"
    total = transaction.row(sql, (total_id(state, "quota", draw),))
    return _used_since(transaction, total, _start_of(draw.window, now)) if total else ev.ZERO


def _record(transaction: Transaction, total: Row, now: float) -> Json:
    used = _used_since(transaction, total, _start_of(total["seconds"], now))
    return {
        "name": total["name"],
        "kind": total["kind"],
        "tenant": total["tenant"] or None,
        "subject": total["subject"],
        "used": f"{used.normalize(EXACT):f}",
        "limit": f"{Decimal(total['cap']).normalize(EXACT):f}",
        "window_seconds": total["seconds"],
    }


def _in_locking_order(draws: Sequence[ev.QuotaCharge]) -> list[ev.QuotaCharge]:
    return sorted(draws, key=lambda draw: draw.name)


def _start_of(window: float | None, now: float) -> float:
    return 0.0 if window is None else max(0.0, now - window)


def _lock(
    transaction: Transaction, state: RunState | None, kind: Kind, draw: ev.QuotaCharge
) -> Row:
    tenant = (state and state.opened.tenant) or NO_TENANT
    naming = (total_id(state, kind, draw), kind, tenant, draw.name, draw.label or draw.subject)
    labelled_by = (
        state.id if state and draw.label else None
    )  # so that the label goes when that run does
    (total,) = transaction.rows(_LOCK_TOTAL, (*naming, labelled_by, str(draw.limit), draw.window))
    return total


def _save(transaction: Transaction, id: str, used: Decimal, since: float) -> None:
    sql = "UPDATE toolpost_totals SET used = ?, since = ? WHERE id = ?"
    transaction.execute(sql, (str(used), since, id))


def _used_since(transaction: Transaction, total: Row, since: float) -> Decimal:
    """The window moves back too, for a longer window or a slower clock."""
    used = Decimal(total["used"])
    if since == total["since"]:
        return used
    sql = """
        SELECT amount, count(*) AS times FROM toolpost_usage
        WHERE total = ? AND at > ? AND at <= ? GROUP BY amount
    """
    rows = transaction.rows(sql, (total["id"], *sorted([since, total["since"]])))
    amounts = [EXACT.multiply(Decimal(row["amount"]), row["times"]) for row in rows]
    return reduce(EXACT.subtract if since > total["since"] else EXACT.add, amounts, used)


def _frees_at(
    transaction: Transaction, id: str, kind: Kind, draw: ev.QuotaCharge, used: Decimal, since: float
) -> float | None:
    def has_room() -> bool:
        return not is_spent(draw, used) if kind == "budget" else fits(draw, used)

    if has_room() or draw.window is None or draw.amount > draw.limit:
        return None
    for usage in _oldest_first(transaction, id, since):
        used = EXACT.subtract(used, Decimal(usage["amount"]))
        if has_room():
            return float(usage["at"] + draw.window)
    return None


def _oldest_first(transaction: Transaction, id: str, since: float) -> Iterator[Row]:
    sql = f"""
        SELECT at, source, amount FROM toolpost_usage
        WHERE total = ? AND (at, source) > (?, ?) ORDER BY at, source LIMIT {_PAGE}
    """
    after = (since, "~")  # which sorts after every source
    while page := transaction.rows(sql, (id, *after)):
        yield from page
        after = (page[-1]["at"], page[-1]["source"])


def _take(
    transaction: Transaction,
    state: RunState | None,
    kind: Kind,
    draw: ev.QuotaCharge,
    usage: tuple[str, float, Decimal],
) -> None:
    source, at, amount = usage
    total = _lock(transaction, state, kind, draw)
    sql = """
        INSERT INTO toolpost_usage (total, at, source, amount) VALUES (?, ?, ?, ?)
        ON CONFLICT DO NOTHING
    """
    is_new = transaction.count_changed(sql, (total["id"], at, source, str(amount)))
    if is_new and at > total["since"]:
        _save(transaction, total["id"], EXACT.add(Decimal(total["used"]), amount), total["since"])


def _give_back(
    transaction: Transaction, state: RunState, draw: ev.QuotaCharge, source: str, at: float
) -> None:
    sql = "UPDATE toolpost_totals SET used = used WHERE id = ? RETURNING id, used, since"
    (total,) = transaction.rows(sql, (total_id(state, "quota", draw),))
    sql = "DELETE FROM toolpost_usage WHERE total = ? AND at = ? AND source = ?"
    was_there = transaction.count_changed(sql, (total["id"], at, source))
    if was_there and at > total["since"]:
        used = EXACT.subtract(Decimal(total["used"]), draw.amount)
        _save(transaction, total["id"], used, total["since"])
