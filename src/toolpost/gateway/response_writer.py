"""The response to one client."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from contextlib import suppress
from typing import Any

from toolpost.basics.json_text import dumps

Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

HEARTBEAT_SECONDS = 5.0

_STREAM_HEADERS = {
    "content-type": "text/event-stream",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class ResponseWriter:
    """Each write waits for the client, so a slow one slows the reading of its upstream."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self.status = 0  # until the first byte goes out
        self.headers: dict[str, str] = {}
        self.ended = False
        self._writing = False
        self._wrote = False  # since the heart last looked
        self._heart: asyncio.TimerHandle | None = None
        self._beating: asyncio.Task[None] | None = None  # a heartbeat that is being written

    async def whole(
        self, status: int, body: object, content_type: str = "application/json"
    ) -> None:
        data = body if isinstance(body, bytes) else dumps(body)
        self.ended = True
        await self._start(status, {"content-type": content_type, "content-length": str(len(data))})
        await self._send({"type": "http.response.body", "body": data})

    async def write(self, data: bytes, last: bool = False) -> None:
        """Add to an event stream."""
        self._writing, self._wrote, self.ended = True, True, last
        if self._beating:
            await self._beating
        if not self.status:
            await self._start(200, _STREAM_HEADERS)
        await self._send({"type": "http.response.body", "body": data, "more_body": not last})
        self._writing = False

    def keep_alive(self, beat: Callable[[], bytes] | None) -> None:
        """Write `beat()` whenever the stream has been silent for a while. None stops that."""
        if self._heart:
            self._heart.cancel()
        self._heart, self._wrote = None, False
        if beat:
            loop = asyncio.get_running_loop()
            self._heart = loop.call_later(HEARTBEAT_SECONDS, self._beat_if_silent, beat)

    def _beat_if_silent(self, beat: Callable[[], bytes]) -> None:
        is_silent = not (self._wrote or self._writing or self._beating or self.ended)
        if is_silent and (data := beat()):
            is_first = not self.status
            self.status = 200  # from now on, no other answer can be given
            self._beating = asyncio.create_task(self._write_beat(data, is_first))
        self.keep_alive(beat)

    async def _write_beat(self, data: bytes, is_first: bool) -> None:
        with suppress(OSError):
            if is_first:
                await self._start(200, _STREAM_HEADERS)
            await self._send({"type": "http.response.body", "body": data, "more_body": True})
        self._beating = None

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        self.status = status
        pairs = [
            (name.encode(), value.encode("latin-1", "replace"))
            for name, value in {**self.headers, **headers}.items()
        ]
        await self._send({"type": "http.response.start", "status": status, "headers": pairs})
