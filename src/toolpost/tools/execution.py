"""Running user code: hooks, and attempts at a call that may outlive the wait for them."""

import asyncio
import inspect
import sys
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from toolpost.basics.errors import ToolError
from toolpost.basics.json_text import to_text
from toolpost.machine.access import Principal
from toolpost.machine.fairness import share_of
from toolpost.system.threads import (
    Cancellation,
    Pool,
    call_on,
    cancellation,
    resolve,
    running_loop,
)
from toolpost.tools.context import Context
from toolpost.tools.tool import Tool

# For each of plain hooks, reads and writes. A thread that hangs cannot be taken back, so one
# tenant has only a part of them.
MOST_THREADS = 1024
THREADS_A_TENANT = 256

GENERATED = "[made when it is sent]"

hook_threads = Pool(MOST_THREADS, THREADS_A_TENANT)
read_threads = Pool(MOST_THREADS, THREADS_A_TENANT)
write_threads = Pool(MOST_THREADS, THREADS_A_TENANT)  # reserved before "started" is journaled

_tasks: set[asyncio.Task[None]] = set()  # the loop holds tasks only weakly


class DoubtError(Exception):
    """A call's outcome is unknown, and the person who settles it may read why."""


class UnreachableError(Exception):
    """The database that has a call's receipt gave no answer."""


class ConflictingRequestError(ToolError):
    """The other system answered 409, which may mean that the idempotency key is in use."""


class Ending(NamedTuple):
    """What a function returned or raised."""

    value: Any = None
    error: BaseException | None = None


def is_async(function: Callable[..., Any]) -> bool:
    call = type(function).__call__
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(call)


def needs_write_thread(tool: Tool) -> bool:
    is_plain_write = tool.effect != "read" and not is_async(tool.function)
    return is_plain_write and tool.policy.transaction is None and not tool.policy.steps


def sole_cause(error: BaseException) -> BaseException:
    """A task group wraps what its one failed task raised."""
    while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
        error = error.exceptions[0]
    return error


def in_thread(function: Callable[..., Any], *given: object) -> Any:
    """Django opens a connection for each thread, and closes them only in threads of its own."""
    try:
        return function(*given)
    finally:
        django = sys.modules.get("django.db")
        if django and sys.modules["django.conf"].settings.configured:
            with suppress(django.Error):
                django.connections.close_all()


def _share_for(given: Sequence[object]) -> str:
    """Functions that are told of no principal, such as a sign-in, share with one another."""
    first = given[0] if given else None
    principal = first.principal if isinstance(first, Context) else first
    return share_of(principal) if isinstance(principal, Principal) else ""


async def call_hook(hook: Callable[..., Any], *given: object) -> Any:
    """Call a function of the application's, sync or async."""
    try:
        if is_async(hook):
            value = hook(*given)
        else:
            value = await hook_threads.run(in_thread, hook, *given, owner=_share_for(given))
        return await value if inspect.isawaitable(value) else value
    except (SystemExit, asyncio.CancelledError) as error:
        task = asyncio.current_task()
        if task and task.cancelling():
            raise
        raise RuntimeError("The hook ended without an answer.") from error


def shown_if_steady(context: Context, first: Any, second: Any) -> Any:
    """Of a bound hook's two answers. One that differs each time makes up its value, as a UUID."""
    return GENERATED if first != second or context.idempotency_key in to_text(first) else first


class Attempt:
    """One execution of a tool: an async one as a task, and any other in a thread."""

    def __init__(
        self, tool: Tool, context: Context, instead: Callable[[], Awaitable[Any]] | None = None
    ) -> None:
        """If `needs_write_thread`, the caller has reserved one. `instead` calls the tool itself."""
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._ending: Ending | None = None
        self._when_late: Callable[[Ending], None] | None = None
        self._task: asyncio.Task[None] | None = None
        self._cancellation = Cancellation()
        self.over: asyncio.Future[None] = self._loop.create_future()

        def call() -> Any:
            return tool.call_with(context)

        share = share_of(context.principal)
        if instead or is_async(tool.function):
            self._spawn(instead or call)
        elif needs_write_thread(tool):
            write_threads.start_reserved(lambda: self._block(call), share)
        elif read_threads.reserve(share):
            read_threads.start_reserved(lambda: self._block(call), share)
        else:
            self._task = self._loop.create_task(self._read_in_turn(call, share))

    def abandon(self) -> Ending | None:
        """Stop waiting, and cancel the attempt if it has not ended."""
        with self._lock:
            if self._ending is None:
                self._cancellation.request()
                if self._task:
                    self._task.cancel()
            return self._ending

    def leave(self, when_late: Callable[[Ending], None]) -> Ending | None:
        """Stop waiting. An attempt that has not ended goes on, and then calls `when_late`."""
        with self._lock:
            self._when_late = when_late
            return self._ending

    async def _read_in_turn(self, call: Callable[[], Any], share: str) -> None:
        await read_threads.wait_to_reserve(share)
        read_threads.start_reserved(lambda: self._block(call), share)

    def _block(self, call: Callable[[], Any]) -> None:
        if self._cancellation.is_requested:  # while it waited for a thread
            return
        cancellation.set(self._cancellation)
        try:
            value = in_thread(call)
        except BaseException as error:
            self._deliver(Ending(error=error))
            return
        if inspect.isawaitable(value):  # an async function behind a plain wrapper
            call_on(self._loop, self._spawn, lambda: value)
        else:
            self._deliver(Ending(value))

    def _spawn(self, call: Callable[[], Awaitable[Any]]) -> None:
        self._task = self._loop.create_task(self._await(call))
        _tasks.add(self._task)
        self._task.add_done_callback(_tasks.discard)

    async def _await(self, call: Callable[[], Awaitable[Any]]) -> None:
        try:
            ending = Ending(await call())
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit too, which would otherwise stop the whole loop
            ending = Ending(error=error)
        self._deliver(ending)

    def _deliver(self, ending: Ending) -> None:
        with self._lock:
            self._ending = ending
            when_late = self._when_late
        if when_late:
            when_late(ending)
        elif running_loop() is self._loop:
            resolve(self.over, None)
        else:
            call_on(self._loop, resolve, self.over, None)
