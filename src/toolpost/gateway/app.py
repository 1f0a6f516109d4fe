"""The gateway as an ASGI app: routes, admission and fallback."""

import asyncio
import math
import os
from collections.abc import Awaitable, Callable, MutableMapping
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from toolpost.basics.credentials import fingerprint
from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import (
    Json,
    fix_surrogates,
    holds_more_members,
    loads,
    members,
    nests_deeper,
)
from toolpost.basics.messages import NO_USAGE, ProtocolName
from toolpost.client import http
from toolpost.gateway import settings as configuration
from toolpost.gateway.exchange import MAX_VALUES, Exchange
from toolpost.gateway.metrics import RequestMetrics, logger
from toolpost.gateway.model_list import catalogue
from toolpost.gateway.passthrough import relay
from toolpost.gateway.response_writer import ResponseWriter, Send
from toolpost.gateway.settings import Client, Route, Settings, Upstream
from toolpost.gateway.translate import translate
from toolpost.protocols.chat.mixed_requests import is_mixed
from toolpost.protocols.client_side import PROTOCOLS
from toolpost.protocols.errors import ProviderError
from toolpost.protocols.history_repair import RequestError
from toolpost.system.asgi import is_loopback

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[MutableMapping[str, Any]]]

MAX_BODY_BYTES = 32 * 2**20
MAX_DEPTH = 128
_LONGEST_NAME_BYTES = 4096
_USAGE_SECONDS = 5  # for a finished reply's usage to come, after its client has left

_COUNT = "/v1/messages/count_tokens"
_POSTS: dict[str, ProtocolName] = {
    f"/v1{protocol.path}": name for name, protocol in PROTOCOLS.items()
}
_POSTS[_COUNT] = "messages"
_ANYONE = Client("-")


def create_app(
    config: str | os.PathLike[str] | None = None,
    *,
    base_url: str | None = None,
    protocol: ProtocolName | None = None,
    api_key: str | None = None,
    normalize: bool = False,
) -> "Gateway":
    """From a TOML file, or for one upstream, whose key is by default in TOOLPOST_UPSTREAM_KEY."""
    if config is not None and not (base_url or protocol or api_key or normalize):
        return Gateway(configuration.from_file(config))
    if config is not None or not base_url or protocol is None or protocol not in PROTOCOLS:
        raise UsageError(
            "Give either a config file alone, or a base URL with a protocol: "
            "chat, messages or responses."
        )
    key = os.environ.get("TOOLPOST_UPSTREAM_KEY", "") if api_key is None else api_key
    return Gateway(configuration.for_one_upstream(base_url, protocol, key, normalize))


class Gateway:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._metrics = RequestMetrics()
        self._book = None
        if settings.store:
            from toolpost.gateway.usage import UsageBook

            self._book = UsageBook(settings.store, settings.clients.values())
        self.asks_for_keys = bool(settings.clients)  # without any, it serves only loopback

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._live(receive, send)
            return
        if scope["type"] != "http":
            await send({"type": "websocket.close"})
            return
        path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")
        headers: dict[str, str] = {}
        for raw_name, raw_value in scope["headers"]:
            name, value = raw_name.decode("latin-1"), raw_value.decode("latin-1")
            headers[name] = f"{headers[name]},{value}" if name in headers else value
        protocol = _POSTS.get(path) or ("messages" if "anthropic-version" in headers else "chat")
        exchange = Exchange(
            protocol, headers, ResponseWriter(send), scope["query_string"].decode("latin-1")
        )
        if scope["method"] == "POST" and path in _POSTS:
            await self._post(exchange, scope, receive, path == _COUNT)
            return
        try:
            await self._get(exchange, scope, path)
        except ProviderError as error:
            await exchange.fail(error)

    async def _live(self, receive: Receive, send: Send) -> None:
        await receive()
        if self._book:
            self._book.start()
        await send({"type": "lifespan.startup.complete"})
        await receive()
        if self._book:
            await self._book.stop()
        await send({"type": "lifespan.shutdown.complete"})

    async def _get(self, exchange: Exchange, scope: Scope, path: str) -> None:
        if path == "/healthz":
            await exchange.downstream.whole(200, {"status": "ok"})
            return
        client = self._admit(exchange, scope)
        if path in _POSTS:  # 426 makes Codex fall back from its WebSocket at once
            raise ProviderError(
                "This route takes POST alone.", 426 if "upgrade" in exchange.headers else 405
            )
        if scope["method"] == "GET" and path == "/metrics":
            await exchange.downstream.whole(
                200, generate_latest(self._metrics.seen_by(client)), CONTENT_TYPE_LATEST
            )
        elif scope["method"] == "GET" and path == "/v1/usage" and self._book:
            await exchange.downstream.whole(200, await self._book.report(client))
        elif scope["method"] == "GET" and path == "/v1/models":
            await exchange.downstream.whole(200, await catalogue(self._settings, client))
        else:
            raise ProviderError(
                f"There is no such route. The routes are {', '.join(_POSTS)} and /v1/models.", 404
            )

    async def _post(
        self, exchange: Exchange, scope: Scope, receive: Receive, counting: bool
    ) -> None:
        self._metrics.open.inc()
        try:
            client = self._admit(exchange, scope)
            if wait := client.spend():
                limited = ProviderError(
                    f"This key's limit is {client.per_minute} requests a minute.", 429
                )
                limited.headers = {"retry-after": str(math.ceil(wait))}
                raise limited
            await _read_body(exchange, receive)
            _read_members(exchange)
            routes = self._routes(exchange, client)
            if self._book:
                self._book.check(client, exchange.model, routes)
            await _unless_client_leaves(
                self._forward(exchange, routes, counting), exchange, receive
            )
        except ProviderError as error:
            await exchange.fail(error)
        except OSError:
            exchange.outcome = "client_left"
        finally:
            exchange.downstream.keep_alive(None)
            self._metrics.open.dec()
            if self._book and not counting:
                self._book.add(exchange)
            await self._metrics.close(exchange)

    def _admit(self, exchange: Exchange, scope: Scope) -> Client:
        headers, clients = exchange.headers, self._settings.clients
        if not clients:
            if not _is_local(headers, scope.get("client")):
                raise ProviderError(
                    "With no client keys, the gateway answers only this machine's own programs.",
                    403,
                )
            return _ANYONE
        for key in (
            headers.get("authorization", "").partition(" ")[2],
            headers.get("x-api-key", ""),
        ):
            if client := clients.get(fingerprint(key)):
                exchange.client = client.name
                return client
        raise ProviderError(
            "The key is missing or unknown. Send it as Authorization: Bearer, or as x-api-key.", 401
        )

    def _routes(self, exchange: Exchange, client: Client) -> list[Route]:
        if not client.may_use(exchange.model):
            raise ProviderError(
                f"This key may not use the model {exchange.model!r}.", 403, "model_not_allowed"
            )
        if (pattern := self._settings.match(exchange.model)) is None:
            raise ProviderError(
                f"There is no model {exchange.model!r}. See /v1/models.", 404, "model_not_found"
            )
        exchange.pattern = pattern
        return self._settings.models[pattern]

    async def _forward(self, exchange: Exchange, routes: list[Route], counting: bool) -> None:
        if counting and not (
            routes := [route for route in routes[:1] if route.upstream.protocol == "messages"]
        ):
            raise ProviderError(
                "This model's upstream cannot count tokens. Estimate them instead.", 404
            )
        failure: _Failure | None = None
        for route in routes:
            upstream, model = route.upstream, route.model or exchange.model
            exchange.route, exchange.dropped = route, ""
            exchange.writer = exchange.reader = None
            as_sent = counting or _passes_through(exchange, upstream)
            try:
                if as_sent:
                    await relay(exchange, upstream, model, "/count_tokens" if counting else "")
                else:
                    await translate(exchange, upstream, model)
                return
            except RequestError as error:
                # Another route may need no translation, and an upstream's failure says more.
                refusal = ProviderError(str(error), 400, "untranslatable")
                failure = failure or _Failure(refusal, route, as_sent=False)
            except ProviderError as error:
                failure = _Failure(_without_frames(error), route, as_sent)
                if _cost_nothing(error) and exchange.usage.total_tokens is None:
                    exchange.usage = NO_USAGE
                if exchange.downstream.status or _would_fail_anywhere(error):
                    break
                logger.debug("The upstream %s failed with status %d.", upstream.name, error.status)
        if failure:
            exchange.route = failure.route
            await exchange.fail(failure.error, as_sent=failure.as_sent)


class _Failure(NamedTuple):
    error: ProviderError
    route: Route
    as_sent: bool


def _passes_through(exchange: Exchange, upstream: Upstream) -> bool:
    if upstream.protocol != exchange.protocol or upstream.table.normalize:
        return False
    return not (exchange.protocol == "chat" and is_mixed(exchange.members))


def _without_frames(error: ProviderError) -> ProviderError:
    """Kept in a variable, an error and its traceback are a cycle that holds the whole request."""
    error.__context__ = None
    return error.with_traceback(None)


def _cost_nothing(error: ProviderError) -> bool:
    return error.body is not None or (isinstance(error, http.TransportError) and not error.sent)


def _would_fail_anywhere(error: ProviderError) -> bool:
    if error.overflow or error.passing or error.empty_account:
        return False
    return error.blocked or error.status in (400, 413, 422)


def _is_local(headers: dict[str, str], peer: tuple[str, int] | None) -> bool:
    """Host stops DNS rebinding, and Origin stops other sites' pages."""
    try:
        hosts = [urlsplit(f"//{headers.get('host', '')}").hostname]
        hosts += [urlsplit(headers["origin"]).hostname] if "origin" in headers else []
    except ValueError:
        return False
    return all(is_loopback(host or "") for host in hosts) and (peer is None or is_loopback(peer[0]))


async def _read_body(exchange: Exchange, receive: Receive) -> None:
    too_large = f"The body is larger than {MAX_BODY_BYTES >> 20} MiB."
    if int(exchange.headers.get("content-length") or 0) > MAX_BODY_BYTES:
        raise ProviderError(too_large, 413)
    chunks, size, more = [], 0, True
    while more:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise ConnectionResetError
        chunks.append(message.get("body", b""))
        size, more = size + len(chunks[-1]), message.get("more_body", False)
        if size > MAX_BODY_BYTES:
            raise ProviderError(too_large, 413)
    exchange.body = b"".join(chunks)


def _read_members(exchange: Exchange) -> None:
    """Parse only what routing needs. Whatever else is passed through stays as bytes."""
    if nests_deeper(exchange.body, MAX_DEPTH):
        raise ProviderError(f"The body nests deeper than {MAX_DEPTH} levels.", 400)
    if holds_more_members(exchange.body, MAX_VALUES):
        raise ProviderError(f"The body holds more than {MAX_VALUES:,} JSON values.", 413)
    try:
        exchange.members = members(exchange.body)
        model, stream = _short(exchange.members, "model"), _short(exchange.members, "stream")
    except ValueError:
        raise ProviderError("The body is not a JSON object.", 400) from None
    if not (isinstance(model, str) and 0 < len(model) <= 256):
        raise ProviderError("model must be a name of 1 to 256 characters.", 400)
    if stream not in (None, True, False):
        raise ProviderError("stream must be true or false.", 400)
    exchange.model, exchange.stream = fix_surrogates(model), bool(stream)


def _short(members: Json, name: str) -> object:
    """A member's value, or its bytes if they are too long to be a name."""
    raw = members.get(name, b"null")
    return loads(raw) if len(raw) <= _LONGEST_NAME_BYTES else raw


async def _unless_client_leaves(
    work: Awaitable[None], exchange: Exchange, receive: Receive
) -> None:
    """Cancel the work, and with it the upstream request, in whichever phase the client leaves."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        if not exchange.downstream.ended:
            exchange.outcome = "client_left"
            lacks_only_usage = exchange.reader and exchange.reader.raw_stop
            in_a_moment = asyncio.get_running_loop().time() + _USAGE_SECONDS
            scope.reschedule(in_a_moment if lacks_only_usage else 0)

    with suppress(TimeoutError):
        async with asyncio.timeout(None) as scope:
            watcher = asyncio.create_task(watch())
            try:
                await work
            finally:
                watcher.cancel()
