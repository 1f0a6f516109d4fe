"""The tool server over streamable HTTP, for callers who have already been identified."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from toolpost.basics.credentials import fingerprint
from toolpost.basics.json_text import digest
from toolpost.mcp import exact_numbers
from toolpost.mcp.server import Caller, ToolServer
from toolpost.runtime.engine import Engine

_CALLER = "toolpost.caller"


def _caller_of(context: Any) -> Caller:
    caller: Caller = context.request.scope[_CALLER]
    return caller


class Endpoint:
    """An ASGI app. `identify` gives a request's caller, or the response that turns it away."""

    def __init__(
        self, engine: Engine, identify: Callable[[Request], Awaitable[Caller | Response]]
    ) -> None:
        self._server = ToolServer(engine, _caller_of).server
        self._identify = identify
        self._running: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        caller = await self._identify(Request(scope, receive))
        if isinstance(caller, Response):
            await caller(scope, receive, send)
            return
        # The SDK keeps a session to the user who began it. The caller's own token stops here.
        person = digest(caller.principal.tenant, caller.principal.id)
        user = AuthenticatedUser(AccessToken(token="", client_id=person, scopes=[]))
        scope = {**scope, _CALLER: caller, "user": user}
        sessions = await self._sessions()
        await sessions.handle_request(scope, exact_numbers.request_body(receive), send)

    async def stop(self) -> None:
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])

    async def _sessions(self) -> StreamableHTTPSessionManager:
        """They start with the first request, since a mounted app has no lifespan."""
        if self._running is None or self._running.done():
            self._manager, self._ready = StreamableHTTPSessionManager(self._server), asyncio.Event()
            self._running = asyncio.create_task(self._run(), context=Context())
        await self._ready.wait()
        return self._manager

    async def _run(self) -> None:
        async with self._manager.run():
            self._ready.set()
            await asyncio.Future()


def for_one_token(engine: Engine, caller: Caller, token: str) -> Endpoint:
    async def identify(request: Request) -> Caller | Response:
        given = request.headers.get("authorization", "")
        if fingerprint(given) == fingerprint(f"Bearer {token}"):
            return caller
        return Response("Send the token as Authorization: Bearer.", 401)

    return Endpoint(engine, identify)
