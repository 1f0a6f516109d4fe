"""What was spent. Amounts are text, so the database counts equal ones and we add them up."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, tzinfo
from decimal import Decimal

from toolpost.basics.json_text import Json
from toolpost.basics.money import format_amount
from toolpost.journal.database import conditions
from toolpost.journal.database.base import Row, Transaction
from toolpost.machine.access import Access

GROUPINGS = ("day", "model", "tool", "principal", "tenant", "key")

_DAY = 86_400
_QUARTER_HOUR = 900  # every zone's days begin on one
# The two kinds of spending, as every report of costs reads them.
REQUESTS = """
    SELECT run_id, agent, tenant, principal, model, '' AS tool, at, currency, cost,
        input_tokens, output_tokens, cache_read_tokens
    FROM toolpost_requests JOIN toolpost_runs ON id = run_id
"""
CALLS = """
    SELECT run_id, agent, tenant, principal, '' AS model, tool, spent_at AS at, currency, cost
    FROM toolpost_calls WHERE cost IS NOT NULL
"""
_GATEWAY_REQUESTS = """
    SELECT '' AS run_id, '' AS agent, '' AS tenant, '' AS principal, model, '' AS tool, key, at,
        currency, cost, input_tokens, output_tokens, cache_read_tokens
    FROM toolpost_gateway_requests
"""
_REQUEST_SUMS = """
    count(input_tokens + output_tokens) AS metered, sum(input_tokens) AS input_tokens,
    sum(output_tokens) AS output_tokens, sum(cache_read_tokens) AS cached_tokens, count(*) AS times
"""


@dataclass
class Total:
    """One group's spending in one currency. What is unknown is counted, and not added as 0."""

    group: dict[str, str] = field(default_factory=dict)
    currency: str = ""
    model_cost: Decimal = Decimal(0)
    tool_cost: Decimal = Decimal(0)
    requests: int = 0
    unknown_cost: int = 0
    unknown_usage: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    calls: int = 0
    cached_tokens: int = 0  # of the input tokens

    @property
    def cost(self) -> Decimal:
        return self.model_cost + self.tool_cost

    def record(self) -> Json:
        record = self.group | asdict(self)
        del record["group"]
        is_all_unknown = self.requests and self.unknown_cost == self.requests
        record["model_cost"] = None if is_all_unknown else format_amount(self.model_cost)
        record["tool_cost"] = format_amount(self.tool_cost)
        return record


def totals(
    transaction: Transaction,
    access: Access,
    by: Sequence[str],
    *,
    principal: str | None = None,
    since: float | None = None,
    until: float | None = None,
    zone: tzinfo = UTC,
    label: tuple[str, str] | None = None,
    key: str | None = None,
) -> list[Total]:
    """A tool's cost is booked on the day that it ran."""
    filters = {"principal = ?": principal, "at >= ?": since, "at < ?": until, "key = ?": key}
    where = conditions.of_runs(access, filters)
    where.add_label("run_id", label)
    span = _DAY if zone is UTC else _QUARTER_HOUR
    found: dict[tuple[str, ...], Total] = {}

    def grouped(source: str, sums: str) -> list[tuple[Total, Row]]:
        columns = ", ".join([*(word for word in GROUPINGS if word in by), "currency", "cost"])
        dated = f"SELECT *, round(at / {span} - 0.5) * {span} AS day FROM ({source}) AS spending"
        sql = f"SELECT {columns}, {sums} FROM ({dated}) AS dated WHERE {where} GROUP BY {columns}"
        return [(total_for(row), row) for row in transaction.rows(sql, where.values)]

    def total_for(row: Row) -> Total:
        group = {word: _label(word, row, zone) for word in by}
        return found.setdefault((*group.values(), row["currency"]), Total(group, row["currency"]))

    if "model" in by or "tool" not in by:
        for source in (_with_no_key(REQUESTS), _GATEWAY_REQUESTS):
            for total, row in grouped(source, _REQUEST_SUMS):
                _add_requests(total, row)
    if "tool" in by or "model" not in by:
        for total, row in grouped(_with_no_key(CALLS), "count(*) AS times"):
            total.calls += row["times"]
            total.tool_cost += Decimal(row["cost"]) * row["times"]
    return [found[key] for key in sorted(found)]


def _with_no_key(source: str) -> str:
    return f"SELECT *, '' AS key FROM ({source}) AS of_runs"


def _label(word: str, row: Row, zone: tzinfo) -> str:
    if word == "day":
        return datetime.fromtimestamp(float(row["day"]), zone).date().isoformat()
    return str(row[word])


def _add_requests(total: Total, row: Row) -> None:
    total.requests += row["times"]
    if row["cost"] is None:
        total.unknown_cost += row["times"]
    else:
        total.model_cost += Decimal(row["cost"]) * row["times"]
    total.unknown_usage += row["times"] - row["metered"]
    total.input_tokens += int(row["input_tokens"] or 0)
    total.output_tokens += int(row["output_tokens"] or 0)
    total.cached_tokens += int(row["cached_tokens"] or 0)
