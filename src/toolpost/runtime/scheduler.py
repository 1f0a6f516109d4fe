"""Choosing which due runs a server or a worker advances. machine/fairness.py shares the places."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress

from toolpost.basics.errors import NotFoundError, StoreError, ToolpostError
from toolpost.journal.runs import leases
from toolpost.machine import fairness
from toolpost.runtime.engine import Engine, UnavailableError
from toolpost.system.threads import call_on

POLL_SECONDS = 0.5  # for decisions made by other processes, lapsed leases and expiries
RETRY_SECONDS = 5  # for a run that another driver holds, or that needs another process's tools

logger = logging.getLogger("toolpost")


class Scheduler:
    def __init__(self, engine: Engine, places: int) -> None:
        self._engine = engine
        self._places = places
        self._looking: asyncio.Task[None] | None = None
        self._woken = asyncio.Event()
        self._active: dict[str, asyncio.Task[None]] = {}
        self._held: Counter[str] = Counter()  # places, by share
        self._resting: dict[str, float] = {}  # when to try again those that could not be advanced
        self._has_backlog = False

    def start(self) -> None:
        if self._looking is None or self._looking.done():
            self._woken = asyncio.Event()
            self._looking = asyncio.create_task(self._look())

    async def stop(self, drain_seconds: float = 0) -> None:
        """Then runs stop at their next safe point, so started writes finish."""
        looking = [self._looking] if self._looking else []
        for task in looking:
            task.cancel()
        active = list(self._active.values())
        if active and drain_seconds:
            await asyncio.wait(active, timeout=drain_seconds)
        for task in active:
            task.cancel()
        await asyncio.gather(*looking, *active, return_exceptions=True)

    def wake(self) -> None:
        """From any thread."""
        if self._looking:
            call_on(self._looking.get_loop(), self._woken.set)

    def offer(self, run_id: str, share: str) -> None:
        """Advance a due run now if there is a place for it, and otherwise in its turn."""
        if not fairness.has_place(share, self._held, self._places) or run_id in self._active:
            self._has_backlog = True
        else:
            self._held[share] += 1
            self._active[run_id] = asyncio.create_task(self._advance(run_id, share))

    async def _look(self) -> None:
        while True:
            self._woken.clear()
            try:
                await self._start_due_runs()
            except StoreError as error:
                logger.error("%s", error)
            with suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await self._woken.wait()

    async def _start_due_runs(self) -> None:
        """Those who hold less than their part go first."""
        now = time.monotonic()
        self._resting = {id: until for id, until in self._resting.items() if until > now}
        self._has_backlog = False
        if crowding := fairness.without_claim(self._held, self._places):
            await self._offer_due(besides=crowding)
        await self._offer_due(besides=[])

    async def _offer_due(self, besides: list[str]) -> None:
        limit = fairness.with_reserve(self._places) + len(self._resting) + 1
        due = await self._engine.read(leases.due_runs, self._engine.config.name, limit, besides)
        for run_id, share in due.items():
            if run_id not in self._resting:
                self.offer(run_id, share)

    async def _advance(self, run_id: str, share: str) -> None:
        try:
            await self._engine.advance_due(run_id)
        except NotFoundError:  # it was purged
            pass
        except Exception as error:
            level = logging.INFO if isinstance(error, UnavailableError) else logging.WARNING
            logger.log(level, "%s cannot be advanced now. %s", run_id, self.explain(error))
            self._resting[run_id] = time.monotonic() + RETRY_SECONDS
        finally:
            del self._active[run_id]
            self._held -= Counter([share])
            if self._has_backlog:
                self._woken.set()

    def explain(self, error: BaseException) -> str:
        if isinstance(error, ToolpostError):
            return str(error)
        return self._engine.config.masker().traceback(error)
