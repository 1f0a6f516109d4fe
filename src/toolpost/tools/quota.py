"""A cap on how much may be done or spent."""

import inspect
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Any, Literal

from toolpost.basics import money
from toolpost.basics.errors import UsageError
from toolpost.machine.access import validate_name
from toolpost.tools.context import Hook


@dataclass(frozen=True, init=False)
class Quota:
    """A limit on a total, for a tool's `quotas` or an agent's `budgets`.

    Quotas that share a name share their total. `window` slides, and None is for ever. `amount`
    gives what one call adds, which is 1 without it.
    """

    name: str
    limit: Decimal
    window: timedelta | None
    per: Literal["principal", "conversation", "tenant"] | Hook
    amount: Hook | None
    over: Literal["refuse", "confirm"]

    def __init__(
        self,
        name: str,
        limit: money.Amount,
        window: timedelta | None = None,
        per: Literal["principal", "conversation", "tenant"] | Hook = "principal",
        amount: Hook | None = None,
        over: Literal["refuse", "confirm"] = "refuse",
    ) -> None:
        place = f"Quota {validate_name(name, 'The name of a quota')!r}"
        if window is not None and not (isinstance(window, timedelta) and window > timedelta(0)):
            raise UsageError(f"{place}: window must be a timedelta above 0, or None for ever.")
        if per not in ("principal", "conversation", "tenant") and not is_hook(per):
            raise UsageError(
                f'{place}: per must be "principal", "conversation", "tenant", '
                "or a function of one Context."
            )
        if amount is not None and not is_hook(amount):
            raise UsageError(f"{place}: amount must be a function of one Context.")
        if over not in ("refuse", "confirm"):
            raise UsageError(f'{place}: over must be "refuse" or "confirm".')
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "limit", money.amount(limit, f"{place}: limit"))
        object.__setattr__(self, "window", window)
        object.__setattr__(self, "per", per)
        object.__setattr__(self, "amount", amount)
        object.__setattr__(self, "over", over)


def validate_quotas(given: Any, what: str) -> tuple[Quota, ...]:
    quotas = [given] if isinstance(given, Quota) else list(given or ())
    if not all(isinstance(quota, Quota) for quota in quotas):
        raise UsageError(f"{what} must be a list of Quota")
    if len({quota.name for quota in quotas}) < len(quotas):
        raise UsageError(f"{what} holds one name twice. Give each its own")
    return tuple(quotas)


def is_hook(hook: Any) -> bool:
    try:
        inspect.signature(hook).bind(None)
    except (TypeError, ValueError):
        return False
    return True
