"""What the steps of one driver share, from taking a run's lease to letting it go."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol, TypeVar

from toolpost.basics.redact import printable
from toolpost.journal.store import Store
from toolpost.machine import events as ev
from toolpost.machine.calls.record import call_of
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.decide import seconds_left
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState
from toolpost.runtime.dependencies import Dependencies
from toolpost.runtime.results import Delta
from toolpost.runtime.run_writer import RunWriter
from toolpost.system.threads import call_on, running_loop

T = TypeVar("T")

# Is given each delta of a run as it happens. Text in it is as the model wrote it.
Watcher = Callable[[LoadedRun, Delta], None]

logger = logging.getLogger("toolpost")


class Follower(Protocol):
    """Follows every run that an engine advances. It reads calls from the journal."""

    def watch(self, loaded: LoadedRun, delta: Delta) -> None: ...

    def moved(self, run_id: str) -> None: ...

    def rested(self, run_id: str) -> None: ...


class RunContext:
    def __init__(
        self,
        store: Store,
        dependencies: Dependencies,
        loaded: LoadedRun,
        epoch: int,
        watcher: Watcher | None,
        followers: Sequence[Follower],
    ) -> None:
        self.store = store
        self.dependencies = dependencies
        self.config = dependencies.config
        self.waiter = dependencies.waiter
        self.is_watched = bool(watcher or followers)
        self._watcher, self._followers = watcher, followers
        self._loop = asyncio.get_running_loop()
        self._announced: set[str] = set()
        self.writer = RunWriter(
            store, loaded, epoch, lambda: call_on(self._loop, self._alert), self._announce
        )

    @property
    def loaded(self) -> LoadedRun:
        return self.writer.loaded

    @property
    def state(self) -> RunState:
        return self.writer.state

    def now(self) -> float:
        return self.store.database.now()

    def seconds_left(self) -> float:
        return seconds_left(self.state, self.now())

    async def wait(self, awaitable: Awaitable[T]) -> T:
        """Await something for as long as the run has time. Raises WaitEndedError."""
        return await self.waiter.wait(awaitable, self.seconds_left())

    def emit(self, delta: Delta) -> None:
        for follower in self._followers:
            follower.watch(self.loaded, delta)
        if self._watcher:
            self._watcher(self.loaded, delta)

    def report_progress(self, call_id: str, text: str) -> None:
        """From any thread."""
        if running_loop() is not self._loop:
            call_on(self._loop, self.report_progress, call_id, text)
            return
        call = self.state.calls[call_id]
        if self.is_watched and call.status == "running":
            masked = self.loaded.masker.known(self.dependencies.masked(text))
            self.emit(Delta("progress", masked, call_of(self.loaded, call), self.state.id))

    def log_error(self, what: str, error: BaseException) -> None:
        self.dependencies.log_error(self.loaded, what, error)

    def _alert(self) -> None:
        if not self.state.cancelled:  # a cancelled run may still reconcile its call in doubt
            self.waiter.interrupt()

    def _announce(self, events: Sequence[ev.Event]) -> None:
        if self._followers and any(isinstance(event, ev.CallEvent) for event in events):
            for follower in self._followers:
                follower.moved(self.state.id)
        if not (self._watcher or logger.isEnabledFor(logging.INFO)):
            return
        for event in events:
            if isinstance(event, ev.Ended):
                reason = printable(self.loaded.masker.known(event.reason or ""))
                logger.info("%s is %s. %s", self.state.id, event.status, reason)
            elif isinstance(event, ev.CallEvent) and not isinstance(event, ev.Charged):
                self._announce_call(self.state.calls[event.call], event)

    def _announce_call(self, call: CallState, event: ev.CallEvent) -> None:
        is_result = isinstance(event, ev.Result)
        if logger.isEnabledFor(logging.INFO):
            what = call.status if is_result else type(event).__name__.lower()
            tool = printable(call.tool[:64])
            logger.info("%s %s for %s: %s", call.id, tool, self.state.opened.principal, what)
        if not self._watcher:
            return
        view = call_of(self.loaded, call)
        if call.id not in self._announced:
            self._announced.add(call.id)
            self._watcher(self.loaded, Delta("call", "", view, self.state.id))
        if is_result:
            self._watcher(self.loaded, Delta("result", view.result or "", view, self.state.id))
