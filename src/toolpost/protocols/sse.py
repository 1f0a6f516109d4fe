"""Server-sent events. Lines end at CR and LF alone, never at U+2028, which JSON strings hold."""

import re

from toolpost.basics.json_text import dumps
from toolpost.protocols.errors import ProtocolError

MAX_EVENT_BYTES = 64 * 2**20

# A model writes slowly, so most reads hold just this.
_ONE_EVENT = re.compile(rb"(?:event: (.*+)\n)?data: (.*+)\n\n")


def event_too_large() -> ProtocolError:
    return ProtocolError(f"one event of the stream is larger than {MAX_EVENT_BYTES >> 20} MiB")


class Parser:
    """Turns bytes, split anywhere, into (event name, data) pairs."""

    def __init__(self) -> None:
        self._tail = bytearray()
        self._after_cr = False
        self._name = b""
        self._data: list[bytes] = []
        self._size = 0

    def feed(self, chunk: bytes) -> list[tuple[bytes, bytes]]:
        if not chunk:
            return []
        if self._after_cr:
            chunk = chunk.removeprefix(b"\n")
        self._after_cr = chunk.endswith(b"\r")
        if b"\r" in chunk:
            chunk = chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        is_between_events = not (self._size or self._tail)
        if is_between_events and (whole := _ONE_EVENT.fullmatch(chunk)):
            return [(whole[1] or b"", whole[2])]
        lines = chunk.split(b"\n")
        rest = lines.pop()
        if lines and self._tail:
            lines[0] = bytes(self._tail) + lines[0]
            self._tail.clear()
        self._tail += rest
        events = self._events(lines)
        if self._size + len(self._tail) > MAX_EVENT_BYTES:
            raise event_too_large()
        return events

    def close(self) -> list[tuple[bytes, bytes]]:
        """The last event, from a server that leaves out the final blank line."""
        return self.feed(b"\n\n\n")

    def _events(self, lines: list[bytes]) -> list[tuple[bytes, bytes]]:
        events = []
        data = self._data
        for line in lines:
            if not line:
                if data:
                    events.append((self._name, b"\n".join(data)))
                    data.clear()
                self._name, self._size = b"", 0
                continue
            self._size += len(line)
            field, _, value = line.partition(b":")
            if field == b"data":
                data.append(value.removeprefix(b" "))
            elif field == b"event":
                self._name = value.removeprefix(b" ")
            elif field == b"error":  # llama.cpp's own field
                events.append((field, value))
        return events


def frame(data: object, name: str | None = None) -> bytes:
    """One event. Characters that naive clients take for line ends are escaped."""
    body = dumps(data)
    if not body.isascii():
        body = body.replace(b"\xe2\x80\xa8", rb"\u2028").replace(b"\xe2\x80\xa9", rb"\u2029")
        body = body.replace(b"\xc2\x85", rb"\u0085")
    return b"event: %b\ndata: %b\n\n" % (name.encode(), body) if name else b"data: %b\n\n" % body
