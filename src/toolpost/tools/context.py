"""What a tool or a hook is told about its call."""

from collections.abc import Callable, MutableSequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Generic, cast

from typing_extensions import TypeVar

from toolpost.basics.errors import UsageError
from toolpost.basics.money import Amount
from toolpost.basics.money import amount as checked_amount
from toolpost.machine.access import ANONYMOUS, Principal
from toolpost.machine.calls.identity import idempotency_key_from

Deps = TypeVar("Deps", default=Any, covariant=True)

_LONGEST_DEFERRAL = 10**9


@dataclass(frozen=True)
class Deferral:
    """What a tool returns when its outcome comes later."""

    seconds: float


@dataclass(frozen=True)
class Relayed:
    """What a tool returns that has its result in another protocol's form too."""

    value: Any
    original: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Context(Generic[Deps]):
    """A tool gets one by declaring a parameter of this type. The model never sees or fills it.

    Write `Context[Shop]` to give `deps` a type.

    Attributes:
        arguments: The validated Python values, by name.
        principal: Whom the run acts for. Take identity from here, never from an argument.
        deps: What the agent's `deps` or `deps_factory` gave.
        result: In an `undo`, the result of the call that it reverses, as a JSON value.
        deadline: When the call times out, on the clock of `time.time()`.
    """

    arguments: dict[str, Any] = field(default_factory=dict, repr=False)
    principal: Principal = ANONYMOUS
    deps: Deps = field(default=cast(Any, None), repr=False)
    run_id: str = ""
    call_id: str = ""
    deadline: float = float("inf")
    result: Any = field(default=None, repr=False)
    _step: Callable[[Any, dict[str, Any]], Any] | None = field(default=None, repr=False)
    _toolset: Any = field(default=None, repr=False)  # that its run was offered
    _connection: Any = field(default=None, repr=False)
    _idempotency_key: str | None = field(default=None, repr=False)
    _bound: str | None = field(default=None, repr=False)  # as the approver was shown it
    _charges: MutableSequence[Decimal] = field(default_factory=list, repr=False)
    _report: Callable[[str], None] = field(default=lambda text: None, repr=False)

    @property
    def idempotency_key(self) -> str:
        """A UUID that names the action, to send to the other system and to find it by afterwards.

        Hooks that run before a call's first verdict get a provisional one.
        """
        return self._idempotency_key or idempotency_key_from(self.call_id)

    @property
    def connection(self) -> Any:
        """The open transaction of a tool that has `transaction=`. toolpost commits it."""
        if self._connection is None:
            raise UsageError("ctx.connection is there only inside a tool that has transaction=.")
        return self._connection

    def step(self, tool: Any, /, **arguments: Any) -> Any:
        """Call one of this tool's `steps`, and give its result as a JSON value.

        In an async function, await it. The function may run again from its start, and is then
        given the recorded results, so it must ask for the same steps each time.
        """
        if self._step is None:
            raise UsageError(
                "ctx.step is only for the function of a tool that has steps=[...]. "
                "Steps cannot nest, and a hook cannot take one."
            )
        return self._step(tool, arguments)

    def charge(self, amount: Amount, /) -> None:
        """Add to what this call cost."""
        self._charges.append(checked_amount(amount, "A charge"))

    def progress(self, text: str) -> None:
        """Tell whoever streams the run how the call is going. The model does not see it."""
        self._report(str(text))

    def defer(self, seconds: float = 86_400) -> Any:
        """Return this from a tool whose outcome `Agent.complete` will bring within `seconds`."""
        is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
        if not (is_number and 0 < seconds <= _LONGEST_DEFERRAL):
            raise UsageError(f"defer takes a number of seconds above 0, not {seconds!r}.")
        return Deferral(seconds)


Hook = Callable[[Context], Any]
