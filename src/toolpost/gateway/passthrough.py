"""Passing a request through to an upstream of the client's own protocol."""

import re

from toolpost.basics.json_text import Json, dumps, loads
from toolpost.basics.messages import NO_USAGE, UNKNOWN_USAGE
from toolpost.client import http
from toolpost.gateway.exchange import Exchange
from toolpost.gateway.settings import Upstream
from toolpost.protocols import provider_state, sse
from toolpost.protocols.client_side import PROTOCOLS
from toolpost.protocols.decode_reply import MAX_REPLY_SIZE, MISSHAPEN, ReplyDecoder
from toolpost.protocols.decode_request import Request
from toolpost.protocols.errors import ProtocolError, ProviderError
from toolpost.protocols.history_repair import RequestError
from toolpost.protocols.server_side import WRITERS

_FORWARDED = ("anthropic-", "openai-beta", "x-claude-code-", "x-codex-", "idempotency-key")
_ENVELOPE = re.compile(rb':\s*"' + re.escape(provider_state.PREFIX.encode()))
_USAGE_OPTION = re.compile("stream_options|include_usage")
_USAGE_CHUNK = re.compile(rb'(?m)^data:(?=.*"usage": ?\{)(?=.*"choices": ?\[ ?\]).*(\r?\n){2}')
# A repeated `in_progress` would need the upstream's response id.
_RESPONSES_BEAT = sse.frame({"type": "keepalive"}, "keepalive")


async def relay(exchange: Exchange, upstream: Upstream, model: str, suffix: str = "") -> None:
    forwarded = {
        name: value for name, value in exchange.headers.items() if name.startswith(_FORWARDED)
    }
    target, headers = _target(exchange, upstream, suffix), upstream.headers | forwarded
    added = _asking_for_usage(exchange, upstream)
    exchange.usage = NO_USAGE if suffix else UNKNOWN_USAGE
    try:
        body = _body(exchange, model, added)
        response = await http.send(target, headers, body, upstream.table.timeout, upstream.proxies)
    except ProviderError as error:
        if not (added and error.status in (400, 422) and _USAGE_OPTION.search(error.words)):
            raise
        upstream.streams_usage = False
        return await relay(exchange, upstream, model, suffix)
    exchange.return_headers(response.headers)
    reader = exchange.reader = PROTOCOLS[exchange.protocol].reader()
    content_type = response.headers.get("content-type", "").lower()
    try:
        if exchange.stream and not content_type.startswith(("application/json", "text/html")):
            await _relay_stream(exchange, upstream, response, reader, hides_usage=bool(added))
        else:
            await _relay_whole(exchange, upstream, response, None if suffix else reader)
    finally:
        response.release()
        exchange.usage = exchange.usage if suffix else reader.usage


def _target(exchange: Exchange, upstream: Upstream, suffix: str) -> str:
    """Of the client's query, only Anthropic's `beta=true` is passed on."""
    address, _, query = upstream.url.partition("?")
    if "beta=true" in exchange.query:
        query = f"{query}&beta=true".removeprefix("&")
    return f"{address}{suffix}?{query}".removesuffix("?")


def _asking_for_usage(exchange: Exchange, upstream: Upstream) -> Json:
    """A Chat stream has no usage unless that is asked for, and would then count as no tokens."""
    if not (exchange.protocol == "chat" and exchange.stream and upstream.streams_usage):
        return {}
    options = loads(exchange.members.get("stream_options", b"null")) or {}
    if not isinstance(options, dict) or options.get("include_usage"):
        return {}
    return {"stream_options": options | {"include_usage": True}}


def _without_usage(events: bytes) -> bytes:
    """A client that did not ask for the chunk with no choices may not be able to read it."""
    return _USAGE_CHUNK.sub(b"", events) if b"_tokens" in events else events


def _body(exchange: Exchange, model: str, added: Json) -> bytes:
    if provider_state.PREFIX.encode() in exchange.body and _ENVELOPE.search(exchange.body):
        try:
            provider_state.remove_all(document := exchange.parsed({"messages", "input"}))
        except MISSHAPEN:
            raise RequestError("The request's messages are malformed.") from None
        exchange.note_dropped({"foreign_reasoning"})
        return _naming(document | added, model)
    if model == exchange.model and exchange.client == "-" and not added:
        return exchange.body
    return _naming(exchange.members | added, model)


def _naming(members: Json, model: str) -> bytes:
    """With the one model that the key was checked for, however the client repeated or cased it."""
    return dumps(
        {name: value for name, value in members.items() if name.lower() != "model"}
        | {"model": model}
    )


async def _relay_whole(
    exchange: Exchange, upstream: Upstream, response: http.Response, reader: ReplyDecoder | None
) -> None:
    content = await response.read_all(MAX_REPLY_SIZE)
    try:
        if reader:
            reader.feed(content)
            reader.finish()
    except ProtocolError:
        pass  # it may still make sense to the client
    except ProviderError as error:
        # Inside a 200: it goes out as it came, unless another upstream answers.
        error.body, error.headers, error.http_status = content, response.headers, response.status
        raise
    content_type = response.headers.get("content-type", "application/json")
    await exchange.downstream.whole(
        response.status, upstream.mask.known_bytes(content), content_type
    )


async def _relay_stream(
    exchange: Exchange,
    upstream: Upstream,
    response: http.Response,
    reader: ReplyDecoder,
    hides_usage: bool,
) -> None:
    """Whole events go out as they came. The reader only watches, for the usage and for a cut."""
    downstream, held = exchange.downstream, bytearray()

    def mask(events: bytes) -> bytes:
        return upstream.mask.known_bytes(_without_usage(events) if hides_usage else events)

    writer = exchange.writer = WRITERS[exchange.protocol](Request({"model": exchange.model}))
    beat = _RESPONSES_BEAT if exchange.protocol == "responses" else writer.heartbeat()
    downstream.keep_alive(lambda: beat if downstream.status else b"")
    try:
        while not reader.ended and (chunk := await response.read(reader)):
            held += chunk
            reader.watch(chunk)
            if len(held) > sse.MAX_EVENT_BYTES:
                raise sse.event_too_large()
            if end := _end_of_events(held, len(held) - len(chunk) - 3):
                await downstream.write(mask(bytes(held[:end])))
                del held[:end]
        reader.close_stream()
    except (ProtocolError, http.TransportError):
        raise
    except ProviderError:  # the upstream's own error event
        if not downstream.status:
            raise
        exchange.outcome = "error"
    await downstream.write(mask(bytes(held)), last=True)
    downstream.keep_alive(None)
    await response.drain()


def _end_of_events(data: bytearray, start: int) -> int:
    if data.endswith(b"\n\n"):
        return len(data)
    ends = [
        (data.rfind(blank, max(start, 0)), len(blank)) for blank in (b"\n\n", b"\r\n\r\n", b"\r\r")
    ]
    return max((position + size for position, size in ends if position >= 0), default=0)
