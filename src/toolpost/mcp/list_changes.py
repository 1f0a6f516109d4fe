"""Telling MCP clients that an upstream which was down has brought its tools."""

import asyncio
from collections import deque
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from mcp.server.lowlevel import NotificationOptions, Server
from mcp.server.session import ServerSession
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, ToolsListChanged

from toolpost.runtime.engine import Engine

_POLL_SECONDS = 0.5
_SEND_SECONDS = 5
_MOST_SESSIONS = 1024


class ListChanges:
    """Newer clients hear of it on a stream that they open, and older ones in their session."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._bus = InMemorySubscriptionBus()
        self._sessions: deque[ServerSession] = deque(maxlen=_MOST_SESSIONS)
        self._watching: asyncio.Task[None] | None = None

    def server(self, **handlers: Any) -> Server[Any]:
        """It promises news only if some tools are missing now, since none go missing later."""
        name = self._engine.config.name
        if not self._engine.config.unavailable:
            return Server(name, **handlers)
        server = Server(name, on_subscriptions_listen=ListenHandler(self._bus), **handlers)
        # The SDK's HTTP transport takes no options, and calls this for them.
        server.create_initialization_options = partial(  # type: ignore[method-assign]
            server.create_initialization_options, NotificationOptions(tools_changed=True)
        )
        return server

    def note_listing(self, session: ServerSession, missing: frozenset[str]) -> None:
        if not missing:
            return
        self._sessions.append(session)
        if self._watching is None or self._watching.done():
            self._watching = asyncio.create_task(self._watch(missing), context=Context())

    async def _watch(self, missing: frozenset[str]) -> None:
        while missing:
            await asyncio.sleep(_POLL_SECONDS)
            if self._engine.config.unavailable != missing:
                missing, sessions = self._engine.config.unavailable, list(self._sessions)
                self._sessions.clear()
                await asyncio.gather(self._bus.publish(ToolsListChanged()), *map(_tell, sessions))


async def _tell(session: ServerSession) -> None:
    with suppress(Exception):  # its client has gone
        async with asyncio.timeout(_SEND_SECONDS):
            await session.send_tool_list_changed()
