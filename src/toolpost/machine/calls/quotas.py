"""Quotas and budgets: whose total a draw adds to, and whether it fits."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from decimal import Context, Decimal
from typing import NamedTuple

from msgspec.structs import replace

from toolpost.basics.money import format_amount
from toolpost.machine.events import ZERO, QuotaCharge
from toolpost.machine.state import RunState

# Totals are never rounded: amounts have at most 16 digits before the point and 100 after.
EXACT = Context(prec=400)


class Use(NamedTuple):
    """How much of a quota is taken."""

    used: Decimal = ZERO
    frees_at: float | None = None  # when the draw that was asked about would fit, if ever


def subject_of(state: RunState, per: str) -> str:
    """Whose total it is. Every total is inside one tenant."""
    subjects = {
        "principal": f"principal {state.opened.principal}",
        "conversation": f"conversation {state.opened.conversation}",
        "tenant": "tenant",
    }
    return subjects[per]


def fits(draw: QuotaCharge, used: Decimal) -> bool:
    """A call may reach the limit, and not pass it."""
    return EXACT.add(used, draw.amount) <= draw.limit


def is_spent(budget: QuotaCharge, used: Decimal) -> bool:
    """What the next request costs is unknown, so a budget needs some room left for it."""
    return used >= budget.limit or not fits(budget, used)


def exceeded(draws: Sequence[QuotaCharge], uses: Mapping[str, Use]) -> list[QuotaCharge]:
    return [draw for draw in draws if not fits(draw, uses[draw.name].used)]


def as_met(draws: Sequence[QuotaCharge], uses: Mapping[str, Use]) -> tuple[QuotaCharge, ...]:
    """The draws as a verdict journals them, each with the total that it met."""
    return tuple(replace(draw, used=uses[draw.name].used) for draw in draws)


def explain(draw: QuotaCharge, use: Use, noun: str = "limit") -> str:
    """Which limit was met, and when it frees up."""
    left = max(ZERO, EXACT.subtract(draw.limit, use.used))
    words = f"the {noun} {draw.name!r} is {format_amount(draw.limit)}{_per_window(draw.window)}"
    words += f", with {format_amount(left)} left"
    if draw.amount:
        words += f", and this needs {format_amount(draw.amount)}"
    if draw.amount > draw.limit:
        return f"{words}, which can never fit."
    if use.frees_at is not None:
        moment = datetime.fromtimestamp(use.frees_at + 1, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
        return f"{words}. Enough of it frees up at {moment}."
    if draw.window is None:
        return f"{words}. It does not free up with time."
    return f"{words}."


def _per_window(seconds: float | None) -> str:
    if seconds is None:
        return " in all"
    for unit, length in (("day", 86_400), ("hour", 3600), ("minute", 60)):
        if seconds == length:
            return f" in any {unit}"
        if seconds % length == 0:
            return f" in any {seconds / length:g} {unit}s"
    return f" in any {seconds:g} seconds"
