"""Daemon threads, for blocking work and for the event loop behind `agent.sync`.

The standard executors join their threads at exit, so one hung tool would keep the process alive.
"""

import asyncio
import contextvars
import os
import queue
import threading
from collections import Counter
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_IDLE_SECONDS = 30
_RESERVE_POLL_SECONDS = 0.1

_resets: WeakKeyDictionary[object, Callable[[Any], None]] = WeakKeyDictionary()


def after_fork(owner: T, reset: Callable[[T], None]) -> None:
    """Reset an object in each forked child. A `WeakMethod` would sometimes raise at exit."""
    _resets[owner] = reset


def _reset_all() -> None:
    for owner, reset in list(_resets.items()):
        reset(owner)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_all)


class NoThreadError(RuntimeError):
    def __init__(self) -> None:
        super().__init__("This process cannot start a thread.")


class Pool:
    """Starts a thread whenever none is idle, up to `most`. Further jobs wait in line.

    Jobs that name an `owner` reserve their threads, and one owner holds at most `each`.
    """

    def __init__(self, most: int, each: int | None = None) -> None:
        self._most, self._each = most, each or most
        self._reset()
        after_fork(self, Pool._reset)

    def _reset(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], object], str | None]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = 0
        self._spare = 0  # idle threads, less the jobs that are queued or reserved for
        self._held: Counter[str] = Counter()

    def reserve(self, owner: str) -> bool:
        """Set an idle thread aside, for `start_reserved` or `unreserve`. False if there is none."""
        with self._lock:
            if self._held[owner] >= self._each or (self._spare <= 0 and not self._add_thread()):
                return False
            self._spare -= 1
            self._held[owner] += 1
            return True

    async def wait_to_reserve(self, owner: str) -> None:
        while not self.reserve(owner):
            await asyncio.sleep(_RESERVE_POLL_SECONDS)

    def unreserve(self, owner: str | None) -> None:
        with self._lock:
            self._spare += 1
            if owner is not None:
                self._held[owner] -= 1
                if not self._held[owner]:
                    del self._held[owner]

    def start_reserved(self, job: Callable[[], object], owner: str | None) -> None:
        self._jobs.put((partial(contextvars.copy_context().run, job), owner))

    def start(self, job: Callable[[], object]) -> None:
        """Run a job that raises nothing, with the caller's context variables."""
        with self._lock:
            if self._spare <= 0 and not self._add_thread() and not self._threads:
                raise NoThreadError
            self._spare -= 1
        self.start_reserved(job, None)

    async def run(self, function: Callable[..., T], *arguments: Any, owner: str | None = None) -> T:
        """Await a blocking call. If the wait is cancelled, the call goes on."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[tuple[Any, BaseException | None]] = loop.create_future()

        def job() -> None:
            try:
                outcome: tuple[Any, BaseException | None] = function(*arguments), None
            except BaseException as error:
                outcome = None, error
            call_on(loop, resolve, future, outcome)

        if owner is None:
            self.start(job)
        else:
            await self.wait_to_reserve(owner)
            self.start_reserved(job, owner)
        value, error = await future
        if error is not None:
            raise error
        return value  # type: ignore[no-any-return]

    def _add_thread(self) -> bool:
        if self._threads >= self._most:
            return False
        try:
            threading.Thread(target=self._work, name="toolpost", daemon=True).start()
        except RuntimeError:
            return False
        self._threads += 1
        self._spare += 1
        return True

    def _work(self) -> None:
        while True:
            try:
                job, owner = self._jobs.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._spare > 0:
                        self._spare -= 1
                        self._threads -= 1
                        return
            else:
                job()
                del job  # an idle thread must not keep what its last job held
                self.unreserve(owner)


workers = Pool(128)  # for our own short blocking work, and never for the application's


def resolve(future: "asyncio.Future[T]", value: T) -> None:
    if not future.done():
        future.set_result(value)


def call_on(
    loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *arguments: Any
) -> None:
    """Call back on a loop from any thread, unless that loop has closed."""
    with suppress(RuntimeError):
        loop.call_soon_threadsafe(callback, *arguments)


def running_loop() -> asyncio.AbstractEventLoop | None:
    with suppress(RuntimeError):
        return asyncio.get_running_loop()
    return None


class _LoopThread:
    def __init__(self) -> None:
        # A parent's loops are kept, since collecting one would unregister the parent's sockets.
        self._loops: list[asyncio.AbstractEventLoop] = []
        self._reset()
        after_fork(self, _LoopThread._reset)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._is_started = False

    def get(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if not self._is_started:
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, name="toolpost-loop", daemon=True).start()
                self._loops.append(loop)
                self._is_started = True
            return self._loops[-1]


background_loop = _LoopThread().get


class Cancellation:
    """Stops the blocking calls of a thread, which cannot itself be cancelled."""

    def __init__(self) -> None:
        self.is_requested = False
        self._callbacks: list[Callable[[], None]] = []

    def request(self) -> None:
        self.is_requested = True
        for callback in self._callbacks:
            callback()

    def subscribe(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)
        if self.is_requested:
            callback()


cancellation: contextvars.ContextVar[Cancellation | None] = contextvars.ContextVar(
    "toolpost_cancellation", default=None
)


class Background(Generic[T]):
    """A coroutine on the background loop, watched from a blocking thread."""

    def __init__(
        self, coroutine: Coroutine[Any, Any, T], on_done: Callable[[], object] = lambda: None
    ) -> None:
        self._loop = background_loop()
        if running_loop() is self._loop:
            coroutine.close()
            raise RuntimeError(
                "A blocking call inside an async tool would wait for itself. Use `await agent...`."
            )
        self._done = threading.Event()

        def end(_: object) -> None:
            self._done.set()
            on_done()

        def begin() -> None:
            self._task = self._loop.create_task(coroutine)
            self._task.add_done_callback(end)

        self._loop.call_soon_threadsafe(begin)
        if outer := cancellation.get():
            outer.subscribe(self._cancel)

    def stop(self) -> None:
        """Cancel, and wait while a started write finishes."""
        if not self._done.is_set():
            self._cancel()
            self._done.wait()

    def result(self) -> T:
        try:
            self._done.wait()
        except KeyboardInterrupt:
            self.stop()
            raise
        return self._task.result()

    def _cancel(self) -> None:
        self._loop.call_soon_threadsafe(lambda: self._task.cancel())


def block_on(coroutine: Coroutine[Any, Any, T]) -> T:
    return Background(coroutine).result()
