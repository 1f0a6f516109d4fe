"""Each recorded verdict, beside the one that today's schemas and policy give.

Every run is folded twice: as it was, and as it would be. The second takes the recorded events, with
today's verdict in place of each recorded one, so a call that would now be refused frees its key
and its share of quotas for those that follow.
"""

import heapq
from collections.abc import AsyncIterator, Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from msgspec.structs import replace

from toolpost.machine import events as ev
from toolpost.machine import replay_assumptions
from toolpost.machine.calls.admission import Facts, Moment
from toolpost.machine.calls.transitions import TRANSITIONS, CallState
from toolpost.machine.toolset import Toolset
from toolpost.replay import stand_ins
from toolpost.replay.findings import (
    Difference,
    Finding,
    Unchanged,
    Unjudged,
    Verdict,
    explanation_of,
    outcome_of,
    rule_of,
)
from toolpost.replay.recording import Recording
from toolpost.replay.scratch_claims import Ledger
from toolpost.runtime.config import AgentConfig
from toolpost.runtime.dependencies import Dependencies
from toolpost.runtime.deploy_review import check_call
from toolpost.runtime.interrupts import Waiter
from toolpost.tools.context import Context

_AWAITING_VERDICT = ("queued", "approved")


async def replay_policy(
    config: AgentConfig, recordings: Iterable[Recording], deps: Any = None
) -> AsyncIterator[Finding]:
    """One finding for each call that was given a verdict."""
    with TemporaryDirectory(prefix="toolpost-", ignore_cleanup_errors=True) as folder:
        ledger = Ledger(Path(folder))
        runs = (_Run(config, deps, ledger, recording) for recording in recordings)
        for run in _in_time_order(runs):
            for finding in await run.step():
                yield finding


def _in_time_order(runs: Iterable["_Run"]) -> Iterator["_Run"]:
    """Each run once for each of its events. Only runs that overlap in time are held at once."""
    waiting: list[tuple[float, str, _Run]] = []

    def until(moment: float) -> Iterator[_Run]:
        while waiting and waiting[0][0] <= moment:
            *_, run = heapq.heappop(waiting)
            yield run
            wait(run)

    def wait(run: _Run) -> None:
        if event := run.next_event:
            heapq.heappush(waiting, (event.at, run.was.id, run))

    for run in runs:
        yield from until(run.was.opened.at)
        wait(run)
    yield from until(float("inf"))


class _WatchedDependencies(Dependencies):
    def __init__(self, config: AgentConfig, deps: Any) -> None:
        super().__init__(config, Waiter(), deps)
        self.read: set[str] = set()  # the arguments that hooks have looked at

    def context(
        self, state: Any, call: Any, arguments: dict[str, Any], *rest: Any, **named: Any
    ) -> Context:
        watched = stand_ins.WatchedArguments(arguments, self.read)
        return super().context(state, call, watched, *rest, **named)


class _Run:
    def __init__(
        self, config: AgentConfig, deps: Any, ledger: Ledger, recording: Recording
    ) -> None:
        self._config, self._deps, self._ledger, self._recording = config, deps, ledger, recording
        self.was = recording.state_at(1)
        self._today = recording.state_at(1, self._toolset())
        self._conversation = recording.loaded(self._today)
        self._findings: dict[str, Finding] = {}

    @property
    def next_event(self) -> ev.Event | None:
        events, done = self._recording.events, self.was.head - 1
        return events[done] if done < len(events) else None

    async def step(self) -> Iterable[Finding]:
        """Take the next event. The findings come with the last."""
        event = self._recording.events[self.was.head - 1]
        if not isinstance(event, ev.CallEvent):
            self._today.apply(event)
        elif event.call not in self._today.calls:
            pass  # a step or an undo of a call that has gone another way
        elif isinstance(event, Verdict) and self._is_of_policy(event):
            await self._judge(self._today.calls[event.call], event)
        elif not isinstance(event, ev.Admitted):  # today's tool gives its own values
            self._apply([event], event.at)
        self.was.apply(event)
        if isinstance(event, ev.CallEvent):
            self._ledger.note_recorded(self.was, self.was.calls[event.call], event)
        return () if self.next_event else self._findings.values()

    def _toolset(self) -> Toolset:
        """A tool that now needs another scope stays in, so that its refusal names that rule."""
        recording, config = self._recording, self._config
        if recording.is_background:
            return recording.final.toolset
        names = {*recording.toolset_today(config).offers, *recording.final.toolset.offers}
        for_model = not recording.final.opened.direct
        return config.toolset(
            config.anyone, config.masker(), names & config.tools.keys(), for_model
        )

    def _is_of_policy(self, event: Verdict) -> bool:
        """A broken reply, and a deploy that voided an approval, say nothing of the policy."""
        if self.was.calls[event.call].status not in _AWAITING_VERDICT:
            return False
        if isinstance(event, ev.Refused):
            return event.rule != "changed" and self.was.ending != "broken"
        return True

    async def _judge(self, call: CallState, recorded: Verdict) -> None:
        if call.status not in _AWAITING_VERDICT:  # it has already gone another way
            return
        if self._recording.is_background or isinstance(self._findings.get(call.id), Unjudged):
            self._follow(recorded)
            return
        dependencies = _WatchedDependencies(self._config, self._deps)
        check = await check_call(dependencies, self._conversation, call, self._recording.imported)
        facts = check.facts
        claims = self._ledger.claims_for(self._conversation, call, facts, recorded)
        events = check.verdict(claims, Moment(recorded.at, call.id))
        today = events[-1]
        if not isinstance(today, Verdict):  # it waits for its twin, and is judged later
            return
        if outcome_of(today) == outcome_of(recorded):
            self._findings.setdefault(call.id, Unchanged(call.tool))
            self._apply(events, recorded.at)
        elif why := self._what_is_lacking(call, facts, dependencies, recorded, today):
            self._findings[call.id] = Unjudged(call.id, call.tool, why)
            self._follow(recorded)
        else:
            if not isinstance(self._findings.get(call.id), Difference):
                self._findings[call.id] = self._difference(call, recorded, today)
            self._apply([*events, *self._what_follows(recorded, today)], recorded.at)

    def _what_follows(self, recorded: Verdict, today: Verdict) -> list[ev.Event]:
        return replay_assumptions.what_follows(
            recorded, today, self._recording.final.calls[today.call]
        )

    def _follow(self, recorded: Verdict) -> None:
        self._apply(
            replay_assumptions.as_recorded(recorded, self.was.calls[recorded.call]), recorded.at
        )

    def _apply(self, events: Iterable[ev.Event], now: float) -> None:
        """What cannot happen to a call that has gone another way is passed over."""
        for event in events:
            assert isinstance(event, ev.CallEvent)
            call = self._today.calls[event.call]
            if (call.status, type(event)) not in TRANSITIONS:
                continue
            if isinstance(event, ev.Started):
                event = replace(event, attempt=f"{call.id} {call.attempts}")
            event = replace(event, at=now)
            self._today.apply(event)
            self._ledger.note_today(self._today, call, event)

    def _what_is_lacking(
        self, call: CallState, facts: Facts, dependencies: _WatchedDependencies, *verdicts: Verdict
    ) -> str | None:
        """Why a verdict that differs may not be the policy's doing."""
        opened, known = self.was.opened, self._recording.stand_ins
        if (
            opened.own_deps
            and not dependencies.has_own_deps
            and facts.failure
            and facts.failure.note
        ):
            return "its hooks need the deps that its run was given"
        if known is None:
            return None
        replaced = stand_ins.replaced_in(call, self.was.toolset, known)
        deciding = stand_ins.deciding_arguments(call, facts, dependencies.read, *verdicts)
        person = [opened.principal, opened.tenant, self.was.attributes]
        hook_decides = any(rule_of(each) in ("check", "hook") for each in verdicts)
        if replaced & deciding or (hook_decides and stand_ins.holds_any(person, known)):
            return "its verdict depends on a sensitive value, for which the file has a stand-in"
        return None

    def _difference(self, call: CallState, recorded: Verdict, today: Verdict) -> Difference:
        deciding = recorded if isinstance(today, ev.Started) else today
        why = explanation_of(today)
        return Difference(
            run_id=self.was.id,
            call_id=call.id,
            tool=call.tool,
            arguments=self._recording.shown(self._today, call),
            was=outcome_of(recorded),
            would_be=outcome_of(today),
            rule=rule_of(deciding),
            why=self._conversation.masker.known(why),
        )
