"""Spending by day, kept ready for the console. costs.py adds up the same rows from scratch."""

from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import Literal, NamedTuple

from toolpost.basics.json_text import digest
from toolpost.journal.database import conditions
from toolpost.journal.database.base import Transaction, batches, marks, updating
from toolpost.journal.reports.costs import CALLS, REQUESTS, Total
from toolpost.machine.access import Access
from toolpost.machine.calls.quotas import EXACT

DAY = 86_400

_EVERYONE = ""  # each amount is booked twice: to its principal, and to this
_SPENT = f"""
    SELECT run_id, agent, tenant, principal, 'model' AS kind, model AS name, at, currency, cost
    FROM ({REQUESTS} WHERE run_id IN ({{ids}}) AND id IN ({{ids}})) AS requests
    UNION ALL
    SELECT run_id, agent, tenant, principal, 'tool', tool, at, currency, cost
    FROM ({CALLS} AND run_id IN ({{ids}})) AS calls
"""


class Item(NamedTuple):
    """The requests to one model, or the calls of one tool, on one day in UTC."""

    agent: str
    tenant: str
    principal: str
    day: int
    kind: Literal["model", "tool"]
    name: str
    currency: str
    times: int
    unpriced: int  # of those times, how many have no known cost
    cost: str

    @property
    def key(self) -> tuple[object, ...]:
        return self[: Item._fields.index("times")]

    def add_to(self, total: Total) -> None:
        if self.kind == "model":
            total.model_cost += Decimal(self.cost)
            total.requests += self.times
            total.unknown_cost += self.unpriced
        else:
            total.tool_cost += Decimal(self.cost)
            total.calls += self.times

    def plus(self, other: "Item", sign: int = 1) -> "Item":
        cost = EXACT.fma(Decimal(other.cost), sign, Decimal(self.cost))
        return self._replace(
            times=self.times + sign * other.times,
            unpriced=self.unpriced + sign * other.unpriced,
            cost=str(cost),
        )


def by_day(
    transaction: Transaction, access: Access, first_day: int, principal: str | None = None
) -> list[Item]:
    whose = principal or access.owner or _EVERYONE
    where = conditions.of_runs(access, {"principal = ?": whose, "day >= ?": first_day})
    sql = f"SELECT {', '.join(Item._fields)} FROM toolpost_spending WHERE {where}"
    return [Item(**row) for row in transaction.rows(sql, where.values)]


def of_runs(transaction: Transaction, run_ids: Sequence[str]) -> dict[str, list[Item]]:
    found: dict[str, dict[object, Item]] = {run_id: {} for run_id in run_ids}
    for row in transaction.rows(_SPENT.format(ids=marks(run_ids)), [*run_ids] * 3):
        item = Item(
            agent=row["agent"],
            tenant=row["tenant"],
            principal=row["principal"],
            day=int(row["at"] // DAY),
            kind=row["kind"],
            name=row["name"],
            currency=row["currency"],
            times=1,
            unpriced=int(row["cost"] is None),
            cost=row["cost"] or "0",
        )
        _add(found[row["run_id"]], item, 1)
    return {run_id: list(items.values()) for run_id, items in found.items()}


def book(transaction: Transaction, added: Sequence[Item], removed: Sequence[Item]) -> None:
    changes: dict[object, Item] = {}
    for sign, items in ((1, added), (-1, removed)):
        for item in _twice(items):
            _add(changes, item, sign)
    changed = [item for item in changes.values() if not _is_nothing(item)]
    if changed:
        transaction.serialise("spending")
    for some in batches(changed):
        _apply(transaction, {digest(item.key): item for item in some})


def _apply(transaction: Transaction, totals: dict[str, Item]) -> None:
    sql = f"SELECT {', '.join(Item._fields)} FROM toolpost_spending WHERE id IN ({marks(totals)})"
    for row in transaction.rows(sql, list(totals)):
        stored = Item(**row)
        id = digest(stored.key)
        totals[id] = stored.plus(totals[id])
    rows = [{"id": id, **total._asdict()} for id, total in totals.items()]
    transaction.insert("toolpost_spending", rows, updating("id", "times", "unpriced", "cost"))
    if empty := [id for id, total in totals.items() if _is_nothing(total)]:
        transaction.execute(f"DELETE FROM toolpost_spending WHERE id IN ({marks(empty)})", empty)


def _twice(items: Sequence[Item]) -> Iterator[Item]:
    for item in items:
        yield item
        yield item._replace(principal=_EVERYONE)


def _add(totals: dict[object, Item], item: Item, sign: int) -> None:
    total = totals.get(item.key) or item._replace(times=0, unpriced=0, cost="0")
    totals[item.key] = total.plus(item, sign)


def _is_nothing(item: Item) -> bool:
    return not (item.times or item.unpriced or Decimal(item.cost))
