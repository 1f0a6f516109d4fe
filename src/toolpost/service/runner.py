"""Advancing runs inside the server's own process.

It takes every due run of a store that has no workers, and whatever a request waits for.
"""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from toolpost.machine.history.conversation import LoadedRun
from toolpost.runtime.engine import Engine
from toolpost.runtime.scheduler import Scheduler

AT_ONCE = 256

Driving = Coroutine[Any, Any, LoadedRun]

logger = logging.getLogger("toolpost.service")


class Runner:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scheduler = Scheduler(engine, AT_ONCE)
        self._reviewing: asyncio.Task[None] | None = None
        self._is_started = False
        self._requested: set[asyncio.Task[LoadedRun]] = set()
        engine.listeners.append(self._scheduler.wake)

    def start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._engine.dispatcher.stay(True)
        if self._reviewing is None or self._reviewing.done():
            self._reviewing = asyncio.create_task(self._engine.keep_reviewing())
        if not self._engine.database.has_workers:
            self._scheduler.start()

    async def stop(self) -> None:
        """Started writes finish. The runs go on after the next start."""
        self._is_started = False
        self._engine.dispatcher.stay(False)
        tasks = [*filter(None, [self._reviewing]), *self._requested]
        for task in tasks:
            task.cancel()
        await asyncio.gather(self._scheduler.stop(), *tasks, return_exceptions=True)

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
            why = self._scheduler.explain(error)
            logger.warning("A resumed run cannot be advanced now. %s", why)

    def _adopt(self, driving: Driving) -> asyncio.Task[LoadedRun]:
        task = asyncio.create_task(driving)
        self._requested.add(task)
        task.add_done_callback(self._requested.discard)
        return task
