"""The bounds of a run."""

from decimal import Decimal

from msgspec import Struct
from msgspec.structs import force_setattr

from toolpost.basics.errors import UsageError
from toolpost.basics.money import amount

_DEEPEST = 200  # parsing and validation recurse


class Limits(Struct, frozen=True, kw_only=True):
    """The bounds of one run. Reaching one ends the run as `stopped`, with its work kept.

    Attributes:
        rounds: Model requests. Retries do not count, and one that a crash cut short does.
        calls: A reply that would pass it runs none of its calls.
        seconds: Counted only while the run is being advanced. A write that is still running at
            the limit is in doubt.
        result_bytes: A longer result is cut, and the run goes on.
        argument_bytes: For one call.
        argument_depth: How deeply one call's arguments may nest.
        argument_values: How many values they may hold. Checking each takes time from every run.
        approval_seconds: After this a waiting call is `expired`, and the run goes on.
        tokens: With this or `cost`, a reply that reports no usage stops the run.
        cost: Of the model and the tools together.
        context_tokens: Past this the history is compacted, and the run goes on.
    """

    rounds: int = 10
    calls: int = 100
    seconds: float = 300
    result_bytes: int = 32_768
    argument_bytes: int = 1_048_576
    argument_depth: int = 32
    approval_seconds: float = 86_400
    tokens: int | None = None
    cost: Decimal | None = None
    context_tokens: int | None = None
    argument_values: int = 20_000

    def __post_init__(self) -> None:
        self._check_count("calls", least=0)
        for name in (
            "rounds",
            "result_bytes",
            "argument_bytes",
            "argument_depth",
            "argument_values",
        ):
            self._check_count(name, least=1)
        for name in ("tokens", "context_tokens"):
            if getattr(self, name) is not None:
                self._check_count(name, least=1)
        for name in ("seconds", "approval_seconds"):
            value = getattr(self, name)
            if not (isinstance(value, int | float) and 0 < value <= 10**9):
                raise UsageError(f"Limits.{name} must be above 0 and at most 10**9, not {value!r}.")
        if self.argument_depth > _DEEPEST:
            raise UsageError(f"Limits.argument_depth can be at most {_DEEPEST}.")
        if self.cost is not None:
            force_setattr(self, "cost", amount(self.cost, "Limits.cost"))

    def _check_count(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if type(value) is not int or value < least:
            raise UsageError(
                f"Limits.{name} must be a whole number of at least {least}, not {value!r}."
            )
