"""A run as a replay takes it, from a store or from a file."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from toolpost.basics.json_text import Json
from toolpost.basics.messages import Message
from toolpost.machine import events as ev
from toolpost.machine.calls.record import arguments_of
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState, fold
from toolpost.machine.toolset import Toolset
from toolpost.runtime.config import AgentConfig


@dataclass(frozen=True, kw_only=True)
class Recording:
    final: RunState  # with every event folded in
    events: Sequence[ev.Event]  # those after the opening
    hidden: Collection[str] = ()  # the sensitive values of its whole conversation
    imported: Sequence[Message] = ()  # the history that its conversation began with
    stand_ins: Collection[str] | None = None  # None if its values are the real ones
    is_background: bool = False  # it was not asked for, and a run that was depends on it

    def state_at(self, head: int, toolset: Toolset | None = None) -> RunState:
        """The run after that many events, as if it had been offered `toolset`."""
        run = self.final
        return fold(run.id, run.opened, toolset or run.toolset, self.events[: head - 1])

    def toolset_today(self, config: AgentConfig) -> Toolset:
        """What the run would be offered now."""
        names = self.final.toolset.offers.keys() & config.tools.keys()
        chosen = names if self.final.opened.own_tools else None
        principal, for_model = self.state_at(1).principal, not self.final.opened.direct
        return config.toolset(principal, config.masker(), chosen, for_model)

    def shown(self, state: RunState, call: CallState) -> Json:
        """A call's arguments, without what was sensitive then or is in `state`."""
        recorded = self.final.toolset.offers.get(call.tool)
        sensitive = {*call.sensitive, *(recorded.sensitive if recorded else ())}
        return arguments_of(self.loaded(state), replace(call, sensitive=sensitive))

    def loaded(self, state: RunState) -> LoadedRun:
        return LoadedRun(state, None, self.hidden)


class Source(Protocol):
    def __iter__(self) -> Iterator[Recording]:
        """Oldest first."""

    def get(self, run_id: str) -> Recording:
        """An earlier turn of one of its runs."""
