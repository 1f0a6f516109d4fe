"""What was spent: by day, model, tool and tenant, with each currency apart."""

import time
from collections.abc import Callable, Iterable
from datetime import date, timedelta
from typing import Annotated, TypeVar

from fastapi import APIRouter, Query, Response

from toolpost.basics.json_text import Json
from toolpost.journal.index import daily_costs
from toolpost.journal.index.daily_costs import DAY, Item
from toolpost.journal.reports.costs import Total
from toolpost.service.console.page_request import ReadingPage

router = APIRouter(prefix="/console/costs")

K = TypeVar("K")

_PERIODS = (7, 30, 90)
_MOST_ROWS = 50


@router.get("")
async def costs(
    viewer: ReadingPage,
    days: Annotated[int, Query(ge=1, le=366)] = 30,
    principal: str = "",
    tenant: str = "",
) -> Response:
    is_whole = await viewer.catch_up()
    first_day = int(time.time() // DAY) - days + 1
    items = await viewer.engine.read(
        daily_costs.by_day, viewer.access, first_day, principal.strip()
    )
    if tenant := tenant.strip():
        items = [item for item in items if item.tenant == tenant]
    days_shown = range(first_day, first_day + days)
    return viewer.browser.page(
        "costs.html",
        reports=[
            _report(currency, [item for item in items if item.currency == currency], days_shown)
            for currency in sorted({item.currency for item in items})
        ],
        days=days,
        periods=sorted({*_PERIODS, days}),
        principal=principal,
        tenant=tenant,
        spans_tenants=viewer.access.tenant is None,
        is_whole=is_whole,
    )


def _report(currency: str, items: list[Item], days: range) -> Json:
    by_day = _totals(items, lambda item: item.day)
    tallest = max(total.cost for total in by_day.values())
    bars = []
    for day in days:
        total = by_day.get(day, Total())
        bars.append(
            {
                "date": date(1970, 1, 1) + timedelta(day),
                "total": total,
                "model_height": float(total.model_cost / (tallest or 1)) * 100,
                "tool_height": float(total.tool_cost / (tallest or 1)) * 100,
            }
        )
    models = [item for item in items if item.kind == "model"]
    tools = [item for item in items if item.kind == "tool"]
    return {
        "currency": currency,
        "total": _totals(items, lambda item: item.currency)[currency],
        "tallest": tallest,
        "bars": bars,
        "models": _dearest_first(models, lambda item: item.name),
        "tools": _dearest_first(tools, lambda item: item.name),
        "tenants": _dearest_first(items, lambda item: item.tenant),
        "most_rows": _MOST_ROWS,
    }


def _totals(items: Iterable[Item], key: Callable[[Item], K]) -> dict[K, Total]:
    totals: dict[K, Total] = {}
    for item in items:
        item.add_to(totals.setdefault(key(item), Total()))
    return totals


def _dearest_first(items: Iterable[Item], key: Callable[[Item], str]) -> list[tuple[str, Total]]:
    return sorted(_totals(items, key).items(), key=lambda row: (-row[1].cost, row[0]))
