"""Keeping the journal's index up to date: in the background, and before a page reads from it."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

from toolpost.basics.errors import StoreError
from toolpost.journal.index import indexing
from toolpost.runtime.engine import Engine

_PAGE_SECONDS = 2  # that a page waits for the index
_REST_SECONDS = 30

logger = logging.getLogger("toolpost.service")


class Indexer:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def catch_up(self, seconds: float = _PAGE_SECONDS) -> bool:
        """False if the time ran out first. Any number of servers can do this at once."""
        deadline = time.monotonic() + seconds
        after = ""
        while entries := await self._engine.read(indexing.read_stale, self._agent, after):
            await self._engine.database.write(partial(indexing.store, entries=entries))
            if len(entries) < indexing.BATCH:
                break
            if time.monotonic() > deadline:
                return False
            after = entries[-1].run
        return True

    @property
    def _agent(self) -> str:
        return self._engine.config.name

    @asynccontextmanager
    async def in_background(self) -> AsyncIterator[None]:
        task = asyncio.create_task(self._keep_up())
        try:
            yield
        finally:
            task.cancel()
            await asyncio.wait([task])

    async def _keep_up(self) -> None:
        while True:
            await asyncio.sleep(_REST_SECONDS)
            try:
                await self.catch_up(float("inf"))
            except StoreError as error:
                logger.error("%s", error)
