"""Hanging up on clients that stop sending their request, or stop reading its answer.

An ASGI app cannot do this: it sees no request before the headers are whole, and cannot drop a
connection that has bytes still to send.
"""

import asyncio
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol as HttpProtocol
else:
    from uvicorn.protocols.http.auto import AutoHTTPProtocol as HttpProtocol

PERIOD_SECONDS = 30.0
LEAST_BYTES = 4096  # of an unfinished request in a period, so that a trickle is a stall too


class ImpatientProtocol(HttpProtocol):
    """Drops a connection that has waited for its client through a whole period."""

    _received = 0  # in this period
    _was_awaiting_request = False
    _unread = 0  # what the client had not taken when this period began

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._check()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        super().data_received(data)

    def on_response_complete(self) -> None:
        self._was_awaiting_request = False
        super().on_response_complete()

    def resume_writing(self) -> None:
        self._unread = 0
        super().resume_writing()

    def _check(self) -> None:
        awaiting, unread = self._awaits_request(), self._backlog()
        stopped_sending = awaiting and self._was_awaiting_request and self._received < LEAST_BYTES
        stopped_reading = 0 < self._unread <= unread
        self._was_awaiting_request, self._received, self._unread = awaiting, 0, unread
        self._timer: asyncio.TimerHandle = self.loop.call_later(PERIOD_SECONDS, self._check)
        if stopped_sending or stopped_reading:
            self.transport.abort()

    def _awaits_request(self) -> bool:
        is_idle = self.timeout_keep_alive_task is not None  # which has a timeout of its own
        if is_idle or self.flow.read_paused or self.transport.is_closing():
            return False
        return self.cycle is None or self.cycle.response_complete or self.cycle.more_body

    def _backlog(self) -> int:
        """The bytes that hold up the next write, or the closing."""
        if self.flow.write_paused or self.transport.is_closing():
            return self.transport.get_write_buffer_size()
        return 0
