"""Carrying a request and its reply across protocols."""

from collections.abc import Awaitable

from msgspec.structs import replace

from toolpost.basics.json_text import CutOffError, StrictError, dumps, loads_strict
from toolpost.basics.messages import UNKNOWN_USAGE, Message, Options, Part, Reply, ToolCall
from toolpost.client import http
from toolpost.gateway.exchange import Exchange
from toolpost.gateway.settings import Upstream
from toolpost.protocols import downgrades, strict_schemas
from toolpost.protocols.client_side import PROTOCOLS
from toolpost.protocols.decode_reply import MISSHAPEN, Piece
from toolpost.protocols.decode_request import Request
from toolpost.protocols.encode_reply import new_id
from toolpost.protocols.encode_request import Dialect, RequestEncoder
from toolpost.protocols.errors import ProtocolError, ProviderError
from toolpost.protocols.history_repair import RequestError
from toolpost.protocols.server_side import WRITERS, accept, request_type

_BETA_HEADERS = {"anthropic-beta", "openai-beta"}
_MOST_TRIES = 10


async def translate(exchange: Exchange, upstream: Upstream, model: str) -> None:
    """Ask the upstream, and ask again if it refuses something that the request can do without."""
    request = _read(exchange, upstream)
    known = upstream.learned.recall(exchange.client, model) or upstream.endpoint.dialect_for(model)
    dialect = lesson = known
    for tries_left in reversed(range(_MOST_TRIES)):
        encoder, options, body = _encode(exchange, upstream, model, request, dialect)
        try:
            await _ask(exchange, upstream, request, body, dialect.origin, encoder.cap(options))
            break
        except ProviderError as error:
            if exchange.downstream.status or not tries_left:
                raise
            if error.stale_reasoning and any(message.origin for message in request.messages):
                request.messages = [Message(turn.role, turn.parts) for turn in request.messages]
                request.dropped.add("stale_reasoning")
                continue
            downgrade = downgrades.find_downgrade(error, encoder, options, downgrades.ALL)
            if downgrade is None:
                raise
            if downgrade.lasting and lesson == dialect:
                lesson = downgrade.dialect
            dialect = downgrade.dialect
    if lesson != known:
        upstream.learned.learn(exchange.client, model, lesson)


def _read(exchange: Exchange, upstream: Upstream) -> Request:
    kind = request_type(exchange.protocol, exchange.members)
    request = accept(exchange.protocol, exchange.parsed({*kind.READ, *kind.REFUSED}))
    request.dropped |= _BETA_HEADERS & exchange.headers.keys()
    if (exchange.protocol == "messages") != (upstream.protocol == "messages"):
        adjust = strict_schemas.for_openai
        if upstream.protocol == "messages":
            adjust = strict_schemas.for_anthropic
        try:
            if adjust(request.options):
                request.dropped.add("strict")
        except MISSHAPEN:
            raise RequestError("The request holds a malformed schema.") from None
    return request


def _encode(
    exchange: Exchange, upstream: Upstream, model: str, request: Request, dialect: Dialect
) -> tuple[RequestEncoder, Options, bytes]:
    options, changed = downgrades.apply_downgrades(replace(request.options, model=model), dialect)
    encoder = PROTOCOLS[upstream.protocol].encoder(dialect, request.marks)
    encoder.expect(options)
    try:
        for message in request.messages:
            encoder.add(message)
        body = dumps(encoder.body(options))
    except MISSHAPEN:
        raise RequestError("The request holds a malformed message or tool.") from None
    if not encoder.items:
        raise RequestError("The request has no user message with any content.")
    if request.marks and "own_marks" not in encoder.held:
        changed.add("cache_control")
    exchange.note_dropped(request.dropped.union(changed, encoder.dropped, encoder.unsent(options)))
    return encoder, options, body


async def _ask(
    exchange: Exchange,
    upstream: Upstream,
    request: Request,
    body: bytes,
    origin: str,
    cap: int | None,
) -> None:
    downstream = exchange.downstream
    writer = exchange.writer = WRITERS[exchange.protocol](request)
    exchange.usage = UNKNOWN_USAGE
    response = await http.send(
        upstream.url, upstream.headers, body, upstream.table.timeout, upstream.proxies
    )
    exchange.return_headers(response.headers)
    reader = exchange.reader = PROTOCOLS[upstream.protocol].reader(origin, cap)
    reader.shown_is_final = exchange.stream
    begun = False

    def opening() -> bytes:
        """Held back until there is something to say, so that an early failure has a status."""
        nonlocal begun
        first, begun = not begun, True
        return writer.start() if first else b""

    def show(pieces: list[Piece]) -> Awaitable[None] | None:
        return (
            downstream.write(opening() + b"".join(map(writer.piece, pieces)))
            if exchange.stream
            else None
        )

    downstream.keep_alive((lambda: opening() + writer.heartbeat()) if exchange.stream else None)
    try:
        reply = _presentable(await http.receive(response, reader, show), request)
    finally:
        downstream.keep_alive(None)
        exchange.usage = reader.usage
    if exchange.stream:
        await downstream.write(opening() + writer.end(reply), last=True)
    else:
        await downstream.whole(200, writer.whole(reply))


def _presentable(reply: Reply, request: Request) -> Reply:
    """A client gets calls only if it may run them all, since many run whatever they are given."""
    if reply.stop == "unknown":
        raise ProtocolError(f"it stopped for the reason {reply.raw_stop!r}")
    if reply.stop == "missing_calls":
        raise ProtocolError("it announced tool calls and held none")
    stop = "length" if reply.stop == "pause" else reply.stop
    if stop == "calls" and not all(map(_is_whole, reply.message.calls)):
        stop = "length"
    used = (
        {""} | {call.id for message in request.messages for call in message.calls}
        if stop == "calls"
        else set()
    )
    parts: list[Part] = []
    for part in reply.message.parts:
        if isinstance(part, ToolCall):
            if stop != "calls":
                continue
            part = replace(part, id=new_id("call_")) if part.id in used else part
            used.add(part.id)
        parts.append(part)
    return replace(reply, message=replace(reply.message, parts=tuple(parts)), stop=stop)


def _is_whole(call: ToolCall) -> bool:
    try:
        if not isinstance(loads_strict(call.arguments), dict):
            raise StrictError("they are not an object")
    except CutOffError:
        return False
    except StrictError as error:
        raise ProtocolError(f"a call's arguments are not strict JSON, since {error}") from None
    return True
