"""One request, from the client's bytes to its line in the log."""

import math
import re
import time
from collections.abc import Container, Mapping
from dataclasses import dataclass, field

from toolpost.basics.json_text import Json, holds_more_values, loads
from toolpost.basics.messages import NO_USAGE, ProtocolName, Usage
from toolpost.client.retries import retry_after
from toolpost.gateway.response_writer import ResponseWriter
from toolpost.gateway.settings import Route
from toolpost.protocols.decode_reply import ReplyDecoder
from toolpost.protocols.decode_request import Request
from toolpost.protocols.encode_reply import ReplyEncoder
from toolpost.protocols.errors import ProviderError
from toolpost.protocols.history_repair import RequestError
from toolpost.protocols.server_side import WRITERS

MAX_VALUES = 1_000_000  # a parsed value can take 50 times the room of its text

_SHORT_MEMBER = 16  # bytes: enough for null and for an empty list, however it is spaced
_RETURNED = (
    "retry-after",
    "x-should-retry",
    "request-id",
    "x-request-id",
    "anthropic-ratelimit-",
    "x-ratelimit-",
)
_OVERFLOW_WORDS = {"messages": "prompt is too long", "responses": "context_length_exceeded"}


@dataclass
class Exchange:
    protocol: ProtocolName
    headers: dict[str, str]
    downstream: ResponseWriter
    query: str = ""
    body: bytes = b""
    members: Json = field(default_factory=dict)  # of the body, not yet parsed
    model: str = ""
    stream: bool = False
    client: str = "-"
    pattern: str = ""  # the entry under [models] that it matched
    route: Route | None = None
    writer: ReplyEncoder | None = None  # once a stream has begun
    reader: ReplyDecoder | None = None  # once an upstream has answered
    usage: Usage = NO_USAGE
    dropped: str = ""
    outcome: str = "ok"
    began: float = field(default_factory=time.perf_counter)

    def parsed(self, names: Container[str]) -> Json:
        """The body with these members parsed. Other long ones stay bytes, which cost nothing."""
        wanted = {
            name: raw
            for name, raw in self.members.items()
            if name in names or len(raw) < _SHORT_MEMBER
        }
        may_hold_many = len(self.body) > MAX_VALUES
        if may_hold_many and holds_more_values(b",".join(wanted.values()), MAX_VALUES):
            raise ProviderError(f"The body holds more than {MAX_VALUES:,} JSON values.", 413)
        try:
            return self.members | {name: loads(data) for name, data in wanted.items()}
        except ValueError:
            raise RequestError("The body is not valid UTF-8 JSON.") from None

    def return_headers(self, upstream: Mapping[str, str]) -> None:
        lowered = ((name.lower(), value) for name, value in upstream.items())
        self.downstream.headers = {
            name: value for name, value in lowered if name.startswith(_RETURNED)
        }
        if self.dropped:
            self.downstream.headers["x-toolpost-dropped"] = self.dropped

    def note_dropped(self, names: set[str]) -> None:
        """The names come from the client, and go into a header and the log."""
        self.dropped = ",".join(
            re.sub(r"[^A-Za-z0-9_.-]", "_", name[:60]) for name in sorted(names)[:30]
        )

    async def fail(self, error: ProviderError, as_sent: bool = False) -> None:
        """Tell the client in its own protocol: by a status, or by an event once a stream began."""
        self.outcome = "error"
        downstream = self.downstream
        if self.route:
            error.message = self.route.upstream.mask.known(error.message)
        if downstream.status:
            if self.writer and not downstream.ended:
                await downstream.write(self.writer.fail(error), last=True)
            return
        self.return_headers(error.headers)
        as_sent = as_sent and not self._needs_rewording(error)
        if as_sent and self.route and error.body is not None and error.status >= 400:
            body = self.route.upstream.mask.known_bytes(error.body)
            await downstream.whole(
                error.http_status, body, error.headers.get("content-type", "application/json")
            )
            return
        if (wait := retry_after(error.headers)) is not None:
            downstream.headers["retry-after"] = str(
                math.ceil(wait)
            )  # Claude Code reads no fraction
        if error.overflow and self.stream and self.protocol == "responses":
            writer = self.writer or WRITERS[self.protocol](Request({"model": self.model}))
            events = writer.start() + writer.fail(error)  # where Codex looks for it
            await downstream.write(events, last=True)
            return
        if error.empty_account:
            downstream.headers["x-should-retry"] = "false"
        await downstream.whole(_status_for(error), WRITERS[self.protocol].error(error))

    def _needs_rewording(self, error: ProviderError) -> bool:
        """Claude Code and Codex compact their histories only on their own provider's words."""
        words = _OVERFLOW_WORDS.get(self.protocol)
        return words is not None and error.overflow and words not in error.words


def _status_for(error: ProviderError) -> int:
    """Clients decide by the status whether to try again."""
    if error.overflow or (error.blocked and error.status >= 500):
        return 400
    if error.passing or error.status < 400:
        return 502
    return error.status
