"""The live deltas that reach this server, from its own runs or from workers."""

import asyncio
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial

import msgspec

from toolpost.basics.errors import StoreError
from toolpost.journal.database import pubsub
from toolpost.journal.runs import leases
from toolpost.runtime.engine import Engine
from toolpost.runtime.live_deltas import Broadcast, LiveDelta, decode
from toolpost.system.threads import call_on

_POLL_SECONDS = 0.25  # for what no driver announces, such as a decision in another process
_MOST_REPLIES = 4096  # a worker that dies never says that its reply is over
_MOST_UNREAD = 50_000  # past this, a slow reader gets the rest of a reply from the journal


class Subscription:
    """One reader's deltas of one run."""

    def __init__(self, so_far: list[LiveDelta]) -> None:
        self.deltas = deque(so_far)
        self.has_moved = True  # the journal may have grown since the reader last looked
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()

    def add(self, delta: LiveDelta) -> None:
        """From any thread."""
        if delta.kind in ("moved", "rested"):
            self.note_move()
        elif len(self.deltas) < _MOST_UNREAD:
            self.deltas.append(delta)
            call_on(self._loop, self._woken.set)

    def note_move(self) -> None:
        self.has_moved = True
        call_on(self._loop, self._woken.set)

    async def wait(self, seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self._woken.wait()
        self._woken.clear()


class Feed:
    """Keeps each reply that is being written, so that a reader who comes late sees its start."""

    def __init__(self, engine: Engine) -> None:
        self._database = engine.database
        self._lock = threading.Lock()  # the application may advance runs on another thread
        self._replies: dict[str, list[LiveDelta]] = {}
        self._subscriptions: dict[str, list[Subscription]] = {}
        self._listening: asyncio.Task[None] | None = None
        self._polling: asyncio.Task[None] | None = None
        self._has_tried = asyncio.Event()
        Broadcast(engine, self.publish)

    async def start(self) -> None:
        """Listen to the workers, if there are any. It does nothing the second time."""
        if not self._database.has_workers:
            return
        if self._listening is None or self._listening.done():
            self._has_tried = asyncio.Event()
            self._listening = asyncio.create_task(self._listen())
        await self._has_tried.wait()

    async def stop(self) -> None:
        if self._listening:
            self._listening.cancel()
            await asyncio.wait([self._listening])

    @contextmanager
    def subscribe(self, run_id: str) -> Iterator[Subscription]:
        with self._lock:
            subscription = Subscription(self._replies.get(run_id, []))
            self._subscriptions.setdefault(run_id, []).append(subscription)
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            yield subscription
        finally:
            with self._lock:
                self._subscriptions[run_id].remove(subscription)
                if not self._subscriptions[run_id]:
                    del self._subscriptions[run_id]

    async def _poll(self) -> None:
        """One query serves every reader, so an idle stream costs next to nothing."""
        seen: dict[str, tuple[int, bool]] = {}
        while run_ids := list(self._subscriptions):
            before, seen = seen, {}
            with suppress(StoreError):  # each reader then looks for itself, and is told
                seen = await self._database.read(partial(leases.progress_of, run_ids=run_ids))
            with self._lock:
                for run_id in run_ids:
                    if run_id not in seen or seen[run_id] != before.get(run_id):
                        for subscription in self._subscriptions.get(run_id, ()):
                            subscription.note_move()
            await asyncio.sleep(_POLL_SECONDS)

    def publish(self, delta: LiveDelta) -> None:
        with self._lock:
            self._keep(delta)
            for subscription in self._subscriptions.get(delta.run_id, ()):
                subscription.add(delta)

    def _keep(self, delta: LiveDelta) -> None:
        if delta.kind == "rested":
            self._replies.pop(delta.run_id, None)
        elif delta.is_of_reply and delta.offset == 0:
            self._replies[delta.run_id] = [delta]
        elif delta.is_of_reply and delta.run_id in self._replies:
            self._replies[delta.run_id].append(delta)
        if len(self._replies) > _MOST_REPLIES:
            del self._replies[next(iter(self._replies))]

    async def _listen(self) -> None:
        from toolpost.journal.database.postgres import Postgres

        try:
            if isinstance(self._database, Postgres):
                await pubsub.listen(self._database.url, self._receive, self._has_tried.set)
        finally:
            self._has_tried.set()

    def _receive(self, message: str) -> None:
        with suppress(msgspec.DecodeError):  # a worker of another version may say more
            self.publish(decode(message))
