"""Following a run: its journal as it grows, with its live deltas in their places."""

import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator
from contextlib import aclosing

from toolpost.basics.errors import NotFoundError
from toolpost.basics.json_text import Json
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs import leases
from toolpost.journal.runs.read import events_of, hidden_in
from toolpost.machine import events as ev
from toolpost.machine import visibility
from toolpost.machine.access import Access
from toolpost.machine.calls.transitions import UNSTARTED
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.resume import due
from toolpost.machine.state import UNFINISHED, RunState
from toolpost.protocols import sse
from toolpost.runtime.engine import Engine
from toolpost.runtime.live_deltas import LiveDelta
from toolpost.service.live_feed import Feed, Subscription

KEEP_ALIVE = b": keep-alive\n\n"

_QUIET_SECONDS = 15

Update = ev.Event | LiveDelta | None  # None marks a while with nothing


def is_resting(state: RunState) -> bool:
    """Whether the run is over, or nothing more happens until someone acts."""
    when = due(state)
    return when is None or when > time.time()


class Follower:
    """`loaded` is the run as of the latest update."""

    def __init__(self, engine: Engine, feed: Feed, loaded: LoadedRun) -> None:
        self.loaded = loaded
        self._engine = engine
        self._feed = feed
        self._state = loaded.run
        self._is_held = False
        self._shown = (-1, 0)  # a request, and how many characters of its reply were given

    def until_it_ends(self) -> AsyncGenerator[Update]:
        return self._follow(lambda: self._state.status not in UNFINISHED)

    def until_it_rests(self) -> AsyncGenerator[Update]:
        """A driver that holds a call in doubt may be about to find out what happened."""

        def rests() -> bool:
            may_find_out = self._is_held and self._state.status == "in_doubt"
            return is_resting(self._state) and not may_find_out

        return self._follow(rests)

    async def _follow(self, is_over: Callable[[], bool]) -> AsyncGenerator[Update]:
        await self._feed.start()
        quiet_since = time.monotonic()
        with self._feed.subscribe(self._state.id) as subscription:
            while True:
                new = []
                is_behind = subscription.deltas and self._is_early(subscription.deltas[0])
                if subscription.has_moved or is_behind:
                    subscription.has_moved = False
                    new = await self._engine.read(self._new_events)
                for update in self._merged(new, subscription):
                    quiet_since = time.monotonic()
                    yield update
                if is_over():
                    return
                if _since(quiet_since) >= _QUIET_SECONDS:
                    quiet_since = time.monotonic()
                    await self._engine.read(events_of, self._state.id)  # raises if purged
                    yield None
                await subscription.wait(_QUIET_SECONDS - _since(quiet_since))

    def _new_events(self, transaction: Transaction) -> list[ev.Event]:
        """The lease is read first: a driver writes its last events as it lets go."""
        state = self._state
        self._is_held = state.status != "in_doubt" or leases.is_held(transaction, state.id)
        new = events_of(transaction, state.id, state.head)
        if new:  # any turn may have made another value sensitive
            hidden = hidden_in(transaction, state.opened.conversation)
            self.loaded = LoadedRun(state, None, hidden)
        return new

    def _merged(self, new: list[ev.Event], subscription: Subscription) -> Iterator[Update]:
        yield from self._timely(subscription)
        for event in new:
            self._state.apply(event)
            yield event
            yield from self._timely(subscription)

    def _timely(self, subscription: Subscription) -> Iterator[LiveDelta]:
        """Early deltas wait for the journal. Late ones, and those after a gap, are dropped."""
        state, deltas = self._state, subscription.deltas
        while deltas and not self._is_early(deltas[0]):
            delta = deltas.popleft()
            if not delta.is_of_reply:
                if state.calls[delta.call_id].status == "running":
                    yield delta
            elif self._is_next(delta):
                self._shown = (delta.request, delta.end)
                yield delta

    def _is_early(self, delta: LiveDelta) -> bool:
        if delta.is_of_reply:
            return delta.request >= len(self._state.requests)
        call = self._state.calls.get(delta.call_id)
        return call is None or call.status in UNSTARTED

    def _is_next(self, delta: LiveDelta) -> bool:
        requests = self._state.requests
        if delta.request != len(requests) - 1 or requests[-1].finished is not None:
            return False
        if delta.offset == 0:
            return self._shown[0] != delta.request
        return self._shown == (delta.request, delta.offset)


def _since(moment: float) -> float:
    return time.monotonic() - moment


async def event_frames(
    engine: Engine, feed: Feed, access: Access, found: LoadedRun, after: int, with_deltas: bool
) -> AsyncIterator[bytes]:
    """Each event past `after`, redacted, as server-sent events, until the run is over."""
    state = RunState(found.run.id, found.run.opened, found.run.toolset)
    hidden = await engine.read(hidden_in, state.opened.conversation)
    follower = Follower(engine, feed, LoadedRun(state, None, hidden))
    secrets = engine.config.masker()

    def frame_of(event: ev.Event) -> bytes:
        record = secrets.deep(visibility.event_for(access, follower.loaded, event))
        return b"id: %d\n%b" % (state.head, sse.frame(record))

    if after == 0:
        yield frame_of(state.opened)
    try:
        async with aclosing(follower.until_it_ends()) as updates:
            async for update in updates:
                if update is None:
                    yield KEEP_ALIVE
                elif isinstance(update, LiveDelta):
                    if with_deltas:
                        yield sse.frame(_delta_record(update))
                elif state.head > after:
                    yield frame_of(update)
    except NotFoundError:  # it was purged
        return


def _delta_record(delta: LiveDelta) -> Json:
    record: Json = {"type": "delta", "kind": delta.kind, "text": delta.text}
    if delta.is_of_reply:
        return record | {"request": delta.request, "offset": delta.offset}
    return record | {"call_id": delta.call_id}
