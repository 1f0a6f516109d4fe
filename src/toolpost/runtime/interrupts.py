"""Waits that a cancel, a takeover or a caller's leaving can cut short."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

T = TypeVar("T")


class WaitEndedError(Exception):
    """A wait ran out of time, or was interrupted."""


class Waiter:
    def __init__(self) -> None:
        self.is_leaving = False  # the caller has gone: stop at the next safe point
        self.was_interrupted = False  # since this step began
        self._scope: asyncio.Timeout | None = None

    @property
    def must_stop(self) -> bool:
        return self.is_leaving or self.was_interrupted

    async def wait(self, awaitable: Awaitable[T], seconds: float) -> T:
        """Await something that may be given up at any moment."""
        scope = asyncio.timeout(0 if self.is_leaving else seconds)
        try:
            async with scope:
                self._scope = scope
                return await awaitable
        except TimeoutError:
            if scope.expired():
                raise WaitEndedError from None
            raise
        finally:
            self._scope = None

    def interrupt(self) -> None:
        if self._scope and not self._scope.expired():
            self.was_interrupted = True
            self._scope.reschedule(0)

    def leave(self) -> None:
        self.is_leaving = True
        self.interrupt()
