"""A connection to one MCP server.

It lives on the background loop, so that its tools work from any loop or thread.
"""

import asyncio
import atexit
import os
import sys
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from typing import Any, NamedTuple, TypeVar

import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from toolpost.basics.json_text import Json
from toolpost.mcp.config import Address
from toolpost.mcp.raw_replies import StatusError, raise_for_status, tolerate
from toolpost.system.threads import background_loop

T = TypeVar("T")

_CONNECT_SECONDS = 60
_CLOSE_SECONDS = 5
_MOST_PAGES = 1000
_LONGEST_EVENT = 32 * 2**20


class _Session(NamedTuple):
    owner: asyncio.Task[None]
    client: asyncio.Future[Client]


class Connection:
    """Connects when it is first used in a process, and again whenever the server has gone."""

    def __init__(self, address: Address) -> None:
        self._address = address
        # By process. A forked child leaves its parent's entry alone: to close that session, or
        # even to let it be collected, would end the parent's server.
        self._sessions: dict[int, _Session] = {}
        atexit.register(self.close)

    async def list_tools(self) -> list[types.Tool]:
        """Every page. A session that has died is replaced once."""
        return await _on_background(self._list_tools())

    async def call(self, name: str, arguments: Json, may_repeat: bool) -> types.CallToolResult:
        """Send a call once, or with `may_repeat`, once more if its session turns out to be gone."""
        return await _on_background(self._call(name, arguments, may_repeat))

    def close(self) -> None:
        atexit.unregister(self.close)
        if session := self._sessions.get(os.getpid()):
            closing = asyncio.run_coroutine_threadsafe(self._end(session), background_loop())
            with suppress(Exception):
                closing.result(_CLOSE_SECONDS)

    async def _call(self, name: str, arguments: Json, may_repeat: bool) -> types.CallToolResult:
        client = await asyncio.shield(self._session().client)
        try:
            return await client.session.call_tool(name, arguments)  # `client`'s own may repeat it
        except Exception as error:
            # This replaces a dead session, and spares a live one, on which other calls may wait.
            with suppress(Exception):
                await self._list_tools()
            if not (may_repeat and _is_gone(error)):
                raise
        return await self._call(name, arguments, may_repeat=False)

    async def _list_tools(self) -> list[types.Tool]:
        session = self._session()
        client = await asyncio.shield(session.client)
        try:
            return await _pages(client)
        except Exception:
            await self._end(session)
        return await _pages(await asyncio.shield(self._session().client))

    def _session(self) -> _Session:
        session = self._sessions.get(os.getpid())
        if session is None or session.owner.done():
            client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
            session = _Session(asyncio.create_task(self._own(client)), client)
            self._sessions[os.getpid()] = session
        return session

    async def _end(self, session: _Session) -> None:
        """Of several calls that find one session dead, only the first ends anything."""
        if self._sessions.get(os.getpid()) is session:
            del self._sessions[os.getpid()]
            session.owner.cancel()
            await asyncio.wait([session.owner])

    async def _own(self, ready: asyncio.Future[Client]) -> None:
        """One task must enter and leave the SDK's context managers."""
        failure: Exception = ConnectionError("it was closed")
        try:
            async with AsyncExitStack() as stack:
                async with asyncio.timeout(_CONNECT_SECONDS):
                    transport = await self._transport(stack)
                    client = Client(
                        transport, cache=None, validate_tool_results=False, middleware=[tolerate]
                    )
                    ready.set_result(await stack.enter_async_context(client))
                await asyncio.Future()
        except Exception as error:
            failure = error
        finally:
            if not ready.done():
                ready.set_exception(failure)

    async def _transport(self, stack: AsyncExitStack) -> Any:
        address = self._address
        if address.command:
            started = StdioServerParameters(
                command=address.command, args=address.args, env=address.env, cwd=address.cwd
            )
            errors = sys.__stderr__ or sys.stderr  # a notebook's own stderr is no real file
            return stdio_client(started, errors)
        http = httpx2.AsyncClient(
            headers=address.headers,
            timeout=httpx2.Timeout(30, read=None),
            event_hooks={"response": [raise_for_status]},
        )
        return streamable_http_client(
            address.url or "",
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=_LONGEST_EVENT,
            keep_open_on_network_error=True,
        )


def cause_of(error: BaseException) -> BaseException:
    """The error inside the SDK's task groups, or the HTTP status behind it."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error.__cause__, StatusError):
        return error.__cause__
    return error


def _is_gone(error: Exception) -> bool:
    cause = cause_of(error)
    if isinstance(cause, StatusError):
        return cause.lost_session
    return isinstance(cause, ConnectionClosedError)


async def _pages(client: Client) -> list[types.Tool]:
    tools, cursor = [], None
    async with asyncio.timeout(_CONNECT_SECONDS):
        for _ in range(_MOST_PAGES):
            page = await client.list_tools(cursor=cursor)
            tools += page.tools
            if not (cursor := page.next_cursor):
                return tools
    raise ConnectionError("its list of tools never ends")


async def _on_background(coroutine: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, background_loop()))
