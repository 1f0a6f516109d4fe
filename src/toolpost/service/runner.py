"""Advancing runs inside the server's own process.

It takes every due run of a store that has no workers, and whatever a request waits for.
"""

import asyncio
import logging
import time
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from toolpost.basics.errors import StoreError, ToolpostError
from toolpost.journal.runs import leases
from toolpost.machine.history.conversation import LoadedRun
from toolpost.runtime.engine import Engine
from toolpost.system.threads import call_on

AT_ONCE = 256

Driving = Coroutine[Any, Any, LoadedRun]

_POLL_SECONDS = 0.5  # for decisions made by other processes, lapsed leases and expiries
_RETRY_SECONDS = 5

logger = logging.getLogger("toolpost.service")


class Runner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._task: asyncio.Task[None] | None = None
        self._reviewing: asyncio.Task[None] | None = None
        self._is_started = False
        self._woken = asyncio.Event()
        self._active: dict[str, asyncio.Task[None]] = {}
        self._requested: set[asyncio.Task[LoadedRun]] = set()
        self._resting: dict[str, float] = {}  # when to try again those that could not be advanced
        engine.listeners.append(self._wake)

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._engine.dispatcher.stay(True)
        if self._reviewing is None or self._reviewing.done():
            self._reviewing = asyncio.create_task(self._engine.keep_reviewing())
        is_looking = self._task is not None and not self._task.done()
        if not (is_looking or self._engine.database.has_workers):
            self._woken = asyncio.Event()
            self._task = asyncio.create_task(self._look())

    async def stop(self) -> None:
        """Started writes finish. The runs go on after the next start."""
        self._is_started = False
        self._engine.dispatcher.stay(False)
        tasks = [
            *filter(None, [self._task, self._reviewing]),
            *self._active.values(),
            *self._requested,
        ]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def drive_to_rest(self, driving: Driving) -> LoadedRun:
        """It goes on if its request is dropped, and `stop` waits for its started writes."""
        return await asyncio.shield(self._adopt(driving))

    async def drive(self, driving: Driving, seconds: float) -> None:
        """As `drive_to_rest`, but after `seconds` it goes on in the background."""
        task = self._adopt(driving)
        await asyncio.wait([task], timeout=seconds)
        if task.done():
            task.result()
        else:
            task.add_done_callback(self._report)

    def _report(self, task: asyncio.Task[LoadedRun]) -> None:
        if not task.cancelled() and (error := task.exception()):
            logger.warning("A resumed run cannot be advanced now. %s", self._explain(error))

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, ToolpostError):
            return str(error)
        return self._engine.config.masker().traceback(error)

    def _adopt(self, driving: Driving) -> asyncio.Task[LoadedRun]:
        task = asyncio.create_task(driving)
        self._requested.add(task)
        task.add_done_callback(self._requested.discard)
        return task

    def _wake(self) -> None:
        if self._task:
            call_on(self._task.get_loop(), self._woken.set)

    async def _look(self) -> None:
        while True:
            self._woken.clear()
            try:
                await self._start_due_runs()
            except StoreError as error:
                logger.error("%s", error)
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._woken.wait()

    async def _start_due_runs(self) -> None:
        now = time.monotonic()
        self._resting = {id: until for id, until in self._resting.items() if until > now}
        agent, limit = self._engine.config.name, AT_ONCE + len(self._resting)
        for run_id in await self._engine.read(leases.due_runs, agent, limit):
            is_taken = run_id in self._active or run_id in self._resting
            if len(self._active) < AT_ONCE and not is_taken:
                self._active[run_id] = asyncio.create_task(self._advance(run_id))

    async def _advance(self, run_id: str) -> None:
        try:
            await self._engine.advance_due(run_id)
        except Exception as error:
            logger.warning("%s cannot be advanced now. %s", run_id, self._explain(error))
            self._resting[run_id] = time.monotonic() + _RETRY_SECONDS
        finally:
            del self._active[run_id]
            self._woken.set()
