"""Posting to a provider, and reading what comes back."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from functools import lru_cache

import aiohttp
from yarl import URL

from toolpost.basics.messages import ProtocolName, Reply
from toolpost.client import pool
from toolpost.protocols.decode_reply import Piece, ReplyDecoder
from toolpost.protocols.errors import ProtocolError, ProviderError, from_response
from toolpost.protocols.messages.encode_request import VERSION
from toolpost.system.proxies import proxy_for

_MAX_ERROR_BYTES = 2**20
_DISCONNECTS = (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, ConnectionResetError)
_PROXY_VARIABLES = [
    name
    for stem in ("http", "https", "all", "no")
    for name in (f"{stem}_proxy", f"{stem.upper()}_PROXY")
]


class TransportError(ProviderError):
    """The endpoint could not be reached, or stopped answering."""

    sent = True  # whether the provider may have begun work


class Response:
    """A reply whose body is still to be read. Whoever is given one releases it."""

    def __init__(self, response: aiohttp.ClientResponse, idle: float) -> None:
        self.status = response.status
        self.headers = response.headers
        self._response = response
        self._idle = idle
        self._waiting_since: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        # aiohttp would set a new timer for each chunk, where one for the whole body will do.
        if response.connection and response.connection.protocol is not None:
            response.connection.protocol.read_timeout = None
            self._check_silence()

    async def read(self, reader: ReplyDecoder | None = None) -> bytes:
        """The next bytes. Once `reader` has its stop reason, a break loses only the usage."""
        self._waiting_since = time.monotonic()
        try:
            return await self._response.content.readany()
        except (aiohttp.ClientError, OSError) as error:
            if reader and reader.raw_stop:
                return b""
            raise _transport_error(error, self._response.url, False) from None
        finally:
            self._waiting_since = None

    async def read_all(self, limit: int) -> bytes:
        content = bytearray()
        try:
            while chunk := await self.read():
                content += chunk
                if len(content) > limit:
                    raise ProtocolError(f"it is larger than {limit >> 20} MiB")
        finally:
            self.release()
        return bytes(content)

    async def drain(self) -> None:
        """Wait a moment for the body's end, which frees the connection. Some never send it."""
        if not self._response.content.is_eof():
            with suppress(TimeoutError, TransportError):
                async with asyncio.timeout(0.1):
                    await self.read()

    def release(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._response.release()

    def _check_silence(self) -> None:
        left = self._idle
        if self._waiting_since is not None:
            left -= time.monotonic() - self._waiting_since
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_silence)
        else:
            self._response.content.set_exception(aiohttp.SocketTimeoutError())


@lru_cache(maxsize=256)
def _route(url: str, *_proxy_settings: str | None) -> tuple[URL, str | None]:
    """The settings are among its arguments so that a change of them is noticed."""
    return URL(url), proxy_for(url)


@lru_cache(maxsize=64)
def _timeouts(idle: float) -> aiohttp.ClientTimeout:
    return aiohttp.ClientTimeout(total=None, sock_connect=min(idle, 15), sock_read=idle)


def proxy_settings() -> list[str | None]:
    return [os.environ.get(name) for name in _PROXY_VARIABLES]


def credentials(protocol: ProtocolName, key: str) -> dict[str, str]:
    if not (key.isascii() and key.isprintable()):
        raise ProviderError("The API key holds a character that no key has. Copy it again.", 401)
    headers = {"authorization": f"Bearer {key}"} if key else {}
    if protocol == "messages":  # older servers read only x-api-key
        headers |= {"anthropic-version": VERSION} | ({"x-api-key": key} if key else {})
    return headers


async def send(
    url: str,
    headers: Mapping[str, str],
    body: bytes | None,
    idle: float,
    proxies: list[str | None] | None,
) -> Response:
    """The response, if it is a success. No `proxies` means directly."""
    target, proxy = _route(url, *proxies or ())
    proxy = proxy if proxies else None
    timeout = _timeouts(idle)
    session, method = await pool.session(), "GET" if body is None else "POST"
    for may_resend in (True, False):
        try:
            answer = await session.request(
                method,
                target,
                data=body,
                headers=headers,
                proxy=proxy,
                timeout=timeout,
                allow_redirects=False,
            )
            break
        except (aiohttp.ClientError, OSError, ValueError) as error:
            # Servers close idle connections unannounced, as llama.cpp does after each stream.
            if not (may_resend and isinstance(error, _DISCONNECTS) and pool.was_just_reused()):
                raise _transport_error(error, target, proxy is not None) from None
    response = Response(answer, idle)
    if response.status < 300:
        return response
    try:
        content = await response.read_all(_MAX_ERROR_BYTES)
    except ProviderError:
        content = b""
    raise from_response(response.status, content, response.headers)


def _transport_error(error: Exception, url: URL, proxied: bool) -> TransportError:
    """aiohttp's own text can hold the whole URL and the request's headers."""
    where = f"{url.host}:{url.port}" + (" through the proxy in the environment" if proxied else "")
    if isinstance(error, aiohttp.SocketTimeoutError):
        return TransportError(f"{where} stalled: it sent nothing for the whole timeout.", 504)
    if isinstance(
        error,
        aiohttp.ClientConnectorError
        | aiohttp.ConnectionTimeoutError
        | aiohttp.ClientHttpProxyError,
    ):
        cause = getattr(error, "strerror", None) or type(error).__name__
        failure = TransportError(
            f"Cannot connect to {where} ({cause}). Check base_url and the network."
        )
        failure.sent = False
        return failure
    return TransportError(f"The connection to {where} broke ({type(error).__name__}).")


async def receive(
    response: Response, reader: ReplyDecoder, show: Callable[[list[Piece]], Awaitable[None] | None]
) -> Reply:
    """Read a reply to its end, showing its words as they come, and release the response."""
    try:
        while not reader.ended and (chunk := await response.read(reader)):
            if (pieces := reader.feed(chunk)) and (showing := show(pieces)):
                await showing
        pieces, reply = reader.finish()
        if pieces and (showing := show(pieces)):
            await showing
        await response.drain()
    finally:
        response.release()
    return reply
