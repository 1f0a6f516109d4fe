"""Delivering the outbox's notices. It works on the background loop, so it never delays a run."""

import asyncio
import atexit
import inspect
import logging
import os
import threading
import time
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any
from weakref import WeakSet

from toolpost.basics.errors import StoreError
from toolpost.basics.json_text import digest
from toolpost.journal import outbox
from toolpost.journal.database.base import Database
from toolpost.journal.outbox import OutboxEntry
from toolpost.journal.runs import leases
from toolpost.runtime.config import AgentConfig
from toolpost.runtime.notifications.chats import ChatAddress
from toolpost.runtime.notifications.receivers import Receiver, RejectedError, Webhook, notice_from
from toolpost.system.threads import Pool, after_fork, background_loop, running_loop
from toolpost.tools.execution import is_async

RECEIVER_SECONDS = 20
FIRST_RETRY_SECONDS = 1.0  # it doubles with each failure
LONGEST_RETRY_SECONDS = 3600
EXIT_WAIT_SECONDS = 5.0

_AT_ONCE = 16  # for each receiver
_POLL_SECONDS = 1.0
_LONGEST_PAUSE_SECONDS = 60  # of a receiver that fails every notice
_LEASES_A_CLAIM = 2  # a claim on a notice must outlast RECEIVER_SECONDS

_dispatchers: WeakSet["NoticeDispatcher"] = WeakSet()

logger = logging.getLogger("toolpost")


class _Lane:
    """One receiver, with threads of its own, so that a dead one starves no other and no hook."""

    def __init__(self, receiver: Receiver | Webhook) -> None:
        self.receiver = receiver
        self.threads = Pool(_AT_ONCE)
        self.offered_at: dict[object, float] = {}  # of the offers that have no answer yet
        self._failed: set[str] = set()  # the notices that it has refused since it last took one
        self._pauses = 0
        self._paused_until = 0.0
        self._booked_until = 0.0  # by the notices that were put off for its sake
        self._seconds_each = 0.0

    @property
    def room(self) -> int:
        if time.monotonic() < self._paused_until:
            return 0
        return (1 if self._pauses else _AT_ONCE) - len(self.offered_at)

    def answered(self, offer: object, notice_id: str, took_it: bool) -> None:
        """One notice that always fails does not pause a receiver. Many do."""
        now = time.monotonic()
        self._seconds_each = now - self.offered_at.pop(offer)
        if took_it:
            self._failed, self._pauses, self._paused_until = set(), 0, 0
        elif len(self._failed) < _AT_ONCE:
            self._failed.add(notice_id)
        elif now >= self._paused_until:
            self._pauses += 1
            self._paused_until = now + min(_backoff(self._pauses), _LONGEST_PAUSE_SECONDS)

    def book(self) -> float:
        """In how many seconds it should have room for one more notice."""
        now = time.monotonic()
        slowest = now - min(self.offered_at.values(), default=now)
        start = max(self._booked_until, self._paused_until, now)
        self._booked_until = start + max(self._seconds_each, slowest) / _AT_ONCE
        return min(self._booked_until - now, LONGEST_RETRY_SECONDS)


def _backoff(failures: int) -> float:
    return min(FIRST_RETRY_SECONDS * 2.0 ** min(failures - 1, 30), LONGEST_RETRY_SECONDS)


class NoticeDispatcher:
    def __init__(self, database: Database, config: AgentConfig) -> None:
        self._database = database
        self._config = config
        self._reset()
        after_fork(self, NoticeDispatcher._reset)
        _dispatchers.add(self)

    def _reset(self) -> None:
        self._lanes = {name: _Lane(each) for name, each in _by_name(self._config.notify).items()}
        self._task: asyncio.Task[None] | None = None
        self._woken = asyncio.Event()
        self._deliveries: set[asyncio.Task[None]] = set()
        self._callers_loop: asyncio.AbstractEventLoop | None = None
        self._stays = False
        self.is_idle = threading.Event()  # each notice that is due has been tried
        self.is_idle.set()

    def wake(self) -> None:
        """Deliver what is due, and go on until the outbox is empty."""
        if self._lanes:
            self._callers_loop = running_loop() or self._callers_loop
            self.is_idle.clear()
            background_loop().call_soon_threadsafe(self._keep_working, context=Context())

    def stay(self, stays: bool) -> None:
        """A server or a worker also looks for what other processes leave behind."""
        self._stays = stays
        if stays:
            self.wake()

    def _keep_working(self) -> None:
        self.is_idle.clear()
        self._woken.set()
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._work())

    async def _work(self) -> None:
        while True:
            self._woken.clear()
            try:
                wait = await self._start_deliveries()
            except StoreError as error:
                logger.warning("Notices cannot be read now. %s", error)
                wait = leases.LEASE_SECONDS / 3
            if not (self._deliveries or self._woken.is_set()):
                self.is_idle.set()
                if wait is None and not self._stays:
                    return
            if self._stays or wait is None:
                wait = min(wait or _POLL_SECONDS, _POLL_SECONDS)
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), max(wait, 0.05))

    async def _start_deliveries(self) -> float | None:
        """Gives the seconds until the next notice is due."""
        agent = self._config.name
        wait = await self._database.read(partial(outbox.seconds_to_next, agent=agent))
        if wait != 0:
            return wait
        room = max((lane.room for lane in self._lanes.values()), default=0)
        if room > 0:  # the quickest receiver sets the pace
            seconds = _LEASES_A_CLAIM * leases.LEASE_SECONDS
            take = partial(outbox.take, agent=agent, seconds=seconds, limit=room)
            for entry in await self._database.write(take, durable=False):
                delivery = asyncio.create_task(self._deliver(entry))
                self._deliveries.add(delivery)
                delivery.add_done_callback(self._finished)
        return _POLL_SECONDS

    def _finished(self, delivery: asyncio.Task[None]) -> None:
        self._deliveries.discard(delivery)
        self._woken.set()

    async def _deliver(self, entry: OutboxEntry) -> None:
        owed = [name for name in self._lanes if name not in entry.received_by]
        busy = [name for name in owed if self._lanes[name].room <= 0]
        offers = [self._offer(name, entry) for name in owed if name not in busy]
        waits = [self._lanes[name].book() for name in busy]
        taken = await asyncio.gather(*offers)
        received_by = [*entry.received_by, *filter(None, taken)]
        pause = min(waits if all(taken) else [*waits, _backoff(entry.tries)], default=None)
        with suppress(StoreError):  # it is delivered again
            if pause is None:
                await self._database.write(lambda t: outbox.remove(t, entry.id), durable=False)
            else:
                put_off = partial(
                    outbox.put_off, id=entry.id, seconds=pause, received_by=received_by
                )
                await self._database.write(put_off, durable=False)

    def _offer(self, name: str, entry: OutboxEntry) -> Coroutine[Any, Any, str | None]:
        """Takes a place in the lane at once."""
        offer = object()
        self._lanes[name].offered_at[offer] = time.monotonic()
        return self._answer_to(offer, name, entry)

    async def _answer_to(self, offer: object, name: str, entry: OutboxEntry) -> str | None:
        """Gives the receiver's name if it took the notice."""
        lane, problem = self._lanes[name], None
        try:
            async with asyncio.timeout(RECEIVER_SECONDS):
                await self._call(lane, entry)
        except TimeoutError:
            problem = "Its receiver timed out."
        except RejectedError as error:
            problem = self._config.masker()(str(error))
        except (Exception, SystemExit) as error:
            problem = self._config.masker().traceback(error)
        else:
            return name
        finally:
            lane.answered(offer, entry.id, took_it=problem is None)
        logger.warning("%s was not delivered, and will be tried again. %s", entry.id, problem)
        return None

    async def _call(self, lane: _Lane, entry: OutboxEntry) -> None:
        receiver = lane.receiver
        if isinstance(receiver, Webhook):
            await lane.threads.run(receiver.post, entry.body)
            return
        notice = notice_from(entry.body)
        if not is_async(receiver):
            given = await lane.threads.run(receiver, notice)
            if asyncio.iscoroutine(given):
                await given
        elif not await self._ran_on_callers_loop(partial(receiver, notice)):
            await receiver(notice)

    async def _ran_on_callers_loop(self, call: partial[object]) -> bool:
        """An async function may use what belongs to the application's loop, while that runs."""
        loop = self._callers_loop
        if loop is None or not loop.is_running() or loop is running_loop():
            return False

        async def run() -> None:
            await call()  # type: ignore[misc]

        future = asyncio.wrap_future(asyncio.run_coroutine_threadsafe(run(), loop))
        try:
            while loop.is_running() and not future.done():
                await asyncio.wait([future], timeout=0.1)
        finally:
            future.cancel()
        if future.cancelled():
            return False
        future.result()
        return True


def _by_name(receivers: Sequence[Receiver | Webhook]) -> dict[str, Receiver | Webhook]:
    """Names under which a retry spares those who have a notice.

    A receiver that cannot be told from others of its kind is known to this process alone, so it
    may get a second copy, and never takes another's receipt for its own.
    """
    identities = [_identity_of(receiver) for receiver in receivers]
    return {
        identity if identity and identities.count(identity) == 1 else os.urandom(6).hex(): receiver
        for identity, receiver in zip(identities, receivers, strict=True)
    }


def _identity_of(receiver: object) -> str | None:
    if isinstance(receiver, Webhook | ChatAddress):
        return digest(receiver.url)[:12]
    if isinstance(receiver, partial):
        bound = [*receiver.args, *receiver.keywords.values()]
        function = _identity_of(receiver.func)
        is_plain = function and all(isinstance(value, str | int | None) for value in bound)
        return digest(function, receiver.args, receiver.keywords)[:12] if is_plain else None
    if (
        inspect.isfunction(receiver)
        and "<" not in receiver.__qualname__
        and not receiver.__closure__
    ):
        return digest(receiver.__module__, receiver.__qualname__)[:12]
    return None


@atexit.register
def _finish_deliveries() -> None:
    """A script that ends just after its run still delivers that run's notices."""
    give_up = time.monotonic() + EXIT_WAIT_SECONDS
    for dispatcher in list(_dispatchers):
        dispatcher.is_idle.wait(max(0, give_up - time.monotonic()))
