"""Making async methods block. They run on one background loop, so any thread can call them."""

import functools
import queue
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from contextlib import aclosing
from typing import Any, ParamSpec, TypeVar

from toolpost.system.threads import Background, block_on

P = ParamSpec("P")
T = TypeVar("T")


def make_blocking(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, T]:
    @functools.wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> T:
        return block_on(method(*arguments, **keywords))

    return call


def make_iterator(
    method: Callable[P, AsyncGenerator[T, None]],
) -> Callable[P, Generator[T, None, None]]:
    @functools.wraps(method)
    def call(*arguments: P.args, **keywords: P.kwargs) -> Generator[T, None, None]:
        return _pull(method(*arguments, **keywords))

    return call


def _pull(stream: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    items: queue.SimpleQueue[T | None] = queue.SimpleQueue()

    async def pump() -> None:
        async with aclosing(stream):
            async for item in stream:
                items.put(item)

    pumping = Background(pump(), on_done=lambda: items.put(None))
    try:
        while (item := items.get()) is not None:
            yield item
        pumping.result()
    finally:
        pumping.stop()
