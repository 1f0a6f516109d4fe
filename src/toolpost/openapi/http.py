"""Sending one request, at most once.

Each request has a connection of its own. A kept connection can die unnoticed, and a write sent into
it would be in doubt for no good reason. It also leaves nothing to close, or to cross a fork.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from http.client import responses

import aiohttp
from yarl import URL

from toolpost.basics.errors import UsageError
from toolpost.client.retries import retry_after
from toolpost.system.proxies import proxy_for

_NEVER_CONNECTED = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp.ClientHttpProxyError,
)
_FAILURES = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError)


@dataclass(frozen=True)
class Request:
    method: str
    url: URL = field(repr=False)
    headers: Mapping[str, str] = field(repr=False)
    body: bytes | aiohttp.Payload | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Reply:
    status: int
    media_type: str
    charset: str
    body: bytes = field(repr=False)
    unread: str  # why the body is missing, if it is
    retry_after: float | None = None  # seconds

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def status_line(self) -> str:
        return f"{self.status} {responses.get(self.status, '')}".strip()


class NoReplyError(Exception):
    """No status came back. The message is a clause, and holds nothing of the request."""

    def __init__(self, message: str, *, sent: bool) -> None:
        super().__init__(message)
        self.sent = sent  # whether the server may have got the request


def web_address(text: str, what: str) -> URL:
    """The message never quotes the text, which may hold a credential."""
    try:
        url = URL(text.strip())
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise UsageError(f"{what} must be a whole http:// or https:// address.")
    if url.user or url.password:
        raise UsageError(f"{what} cannot hold a user or a password. Put them in headers.")
    return url


async def exchange(
    request: Request,
    *,
    connect_seconds: float,
    total_seconds: float,
    limit: int,
    follow_redirects: bool = False,
) -> Reply:
    """The reply, with up to `limit` bytes of body. Raises `NoReplyError`."""
    timeout = aiohttp.ClientTimeout(total=total_seconds, connect=connect_seconds)
    async with aiohttp.ClientSession(
        timeout=timeout, middlewares=[_without_retry], headers={"user-agent": "toolpost"}
    ) as session:
        try:
            response = await session.request(
                request.method,
                request.url,
                headers=request.headers,
                data=request.body,
                proxy=proxy_for(str(request.url)),
                allow_redirects=follow_redirects,
                skip_auto_headers=["content-type"],
            )
        except _FAILURES as error:
            raise _no_reply(error) from None
        async with response:
            body, unread = await _read(response, limit)
    charset, wait = response.charset or "utf-8", retry_after(response.headers)
    return Reply(response.status, response.content_type, charset, body, unread, wait)


async def _without_retry(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """aiohttp resends a PUT or a DELETE when its connection breaks, unless the error is ours."""
    try:
        return await send(request)
    except _FAILURES as error:
        raise _no_reply(error) from None


def _no_reply(error: Exception) -> NoReplyError:
    """aiohttp's own text can hold the whole URL and the request's headers."""
    kind = type(error).__name__
    if isinstance(error, (*_NEVER_CONNECTED, aiohttp.InvalidURL, aiohttp.NonHttpUrlClientError)):
        return NoReplyError(f"no connection could be made ({kind})", sent=False)
    if isinstance(error, TimeoutError):
        return NoReplyError("no reply came in time", sent=True)
    return NoReplyError(f"the connection was lost before a reply came ({kind})", sent=True)


async def _read(response: aiohttp.ClientResponse, limit: int) -> tuple[bytes, str]:
    body = bytearray()
    try:
        async for chunk in response.content.iter_any():
            body += chunk
            if len(body) > limit:
                return b"", f"the reply is larger than {limit >> 20} MiB"
    except _FAILURES:
        return b"", "the reply broke off"
    return bytes(body), ""
