"""What callers get back."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Generic, Literal, cast

from typing_extensions import TypeVar

from toolpost.basics.errors import ConflictError
from toolpost.basics.messages import NO_USAGE, Message, Usage
from toolpost.machine import views
from toolpost.machine.access import Principal
from toolpost.machine.calls.actions import is_partly_done
from toolpost.machine.calls.record import Call, call_of
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState, RunStatus

OutputT = TypeVar("OutputT", default=str)

_NEXT_STEPS = {
    "running": "Call resume to advance it, or to wait for whoever is.",
    "waiting": "Call approve or deny for each of run.pending, or complete if it is deferred, "
    "then resume.",
    "in_doubt": "Find out, call settle, then resume.",
    "stopped": "Call resume with higher limits to go on.",
    "failed": "Call resume to try again.",
    "cancelled": "Start a new run.",
}


@dataclass(frozen=True, slots=True)
class Delta:
    """An item of a stream. `discard` takes back the text and reasoning of the current reply."""

    kind: Literal["text", "reasoning", "discard", "call", "progress", "result"]
    text: str = ""
    call: Call | None = None
    run_id: str = ""


@dataclass(frozen=True)
class Cost:
    model: Decimal | None  # None if unknown
    tools: Decimal
    currency: str


class Run(Generic[OutputT]):
    """A run as it was when this value was made.

    Attributes:
        id: Pass it to `resume`, `get` or `cancel`.
        status: done, waiting, in_doubt, stopped, failed, cancelled or running.
        reason: Why it has no answer, if it has none.
    """

    def __init__(
        self,
        loaded: LoadedRun,
        read_earlier: Callable[[RunState], list[RunState]],
        parse: Callable[[str], Any] | None,
    ) -> None:
        self._loaded = loaded
        self._state = state = loaded.run
        self._read_earlier = read_earlier
        self._parse = parse
        self.id = state.id
        self.status: RunStatus = state.status
        self.reason = views.reason_of(loaded)

    @property
    def principal(self) -> Principal:
        """Whom it acts for."""
        return self._state.principal

    @property
    def created(self) -> datetime:
        """When it was started, in UTC."""
        return datetime.fromtimestamp(self._state.opened.at, UTC)

    @property
    def after(self) -> str | None:
        """The id of the turn that this one follows."""
        after = self._state.opened.after
        return after[0] if after else None

    @property
    def conversation(self) -> str | None:
        """The name that the caller gave its conversation."""
        return self._state.opened.name

    @property
    def labels(self) -> dict[str, str]:
        """Those that it was started with."""
        return dict(self._state.opened.labels)

    @property
    def partly_done(self) -> bool:
        """Whether one of its writes stands, and a later one did not succeed."""
        return is_partly_done(self._state)

    @property
    def text(self) -> str:
        """The answer. Without one, this raises ConflictError, which says what to do next."""
        if self.status != "done":
            problem = f"{self.id} has no answer: it is {self.status}."
            raise ConflictError(
                " ".join(filter(None, [problem, self.reason, _NEXT_STEPS[self.status]]))
            )
        return views.answer_of(self._state)

    @cached_property
    def output(self) -> OutputT:
        """The answer as the agent's `output` type, or as text."""
        if self._parse and self._state.opened.typed:
            return cast(OutputT, self._parse(self.text))
        return cast(OutputT, self.text)

    @property
    def messages(self) -> list[Message]:
        """All that was said in the conversation. Earlier turns may be read from the store."""
        return self._whole.messages()

    @cached_property
    def _whole(self) -> LoadedRun:
        if self._loaded.earlier is not None and self._state.opened.base is None:
            return self._loaded
        return LoadedRun(self._state, self._read_earlier(self._state))

    @cached_property
    def calls(self) -> list[Call]:
        """Every call of this turn, in order."""
        return [call_of(self._loaded, call) for call in self._state.calls.values()]

    @cached_property
    def pending(self) -> list[Call]:
        """The calls that wait, are deferred or are in doubt, with their exact arguments."""
        calls = views.pending_calls(self._state)
        return [call_of(self._loaded, call, exact=True) for call in calls]

    @property
    def usage(self) -> Usage:
        """The tokens of all its requests."""
        return views.usage_of(self._state)

    @property
    def usage_by_model(self) -> dict[str, Usage]:
        """The same, for each model that was asked."""
        totals: dict[str, Usage] = {}
        for request in self._state.requests:
            totals[request.model] = totals.get(request.model, NO_USAGE) + request.usage
        return totals

    @property
    def cost(self) -> Cost:
        """`model` (None if it is unknown), `tools` and `currency`."""
        model, currency = views.model_cost(self._state)
        own = self._state.opened.currency
        return Cost(model if currency == own else None, views.tool_cost(self._state), own)

    def __repr__(self) -> str:
        reason = f", reason={self.reason!r}" if self.reason else ""
        return f"Run({self.id!r}, status={self.status!r}{reason})"


def loaded_run_of(run: Run[Any]) -> LoadedRun:
    """For the package's own use."""
    return run._loaded  # noqa: SLF001
