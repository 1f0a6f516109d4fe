"""A connection to one MCP server.

It lives on the background loop, so that its tools work from any loop or thread.
"""

import asyncio
import atexit
import os
import sys
from collections.abc import Coroutine
from contextlib import AsyncExitStack, suppress
from contextvars import Context, ContextVar
from typing import Any, NamedTuple, TypeVar

import httpx2
from mcp import Client, StdioServerParameters, stdio_client, types
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from toolpost.basics.json_text import Json
from toolpost.mcp.config import Address
from toolpost.mcp.raw_replies import (
    LONGEST_REPLY,
    StatusError,
    limit_size,
    raise_for_status,
    tolerate,
)
from toolpost.system.threads import background_loop

T = TypeVar("T")

_CONNECT_SECONDS = 60
_CLOSE_SECONDS = 5
_MOST_PAGES = 1000
_MOST_CONTINUATIONS = 100
_CONTINUE_SECONDS = 0.1

# The SDK sends each request in its caller's context, and gives no other way to time one out.
_reply_seconds: ContextVar[float | None] = ContextVar("toolpost_mcp_reply", default=None)
# Those of one call, in place of the ones that its session began with.
call_headers: ContextVar[dict[str, str] | None] = ContextVar("toolpost_mcp_headers", default=None)


class UnfinishedError(Exception):
    """The server began a call, and did not finish it. The message says why, as a sentence."""


class _Session(NamedTuple):
    owner: asyncio.Task[None]
    client: asyncio.Future[Client]


class Connection:
    """Connects when it is first used in a process, and again whenever the server has gone."""

    def __init__(self, address: Address) -> None:
        self.address = address
        # By process. A forked child leaves its parent's entry alone: to close that session, or
        # even to let it be collected, would end the parent's server.
        self._sessions: dict[int, _Session] = {}
        self._calls_under_way = 0
        atexit.register(self.close)

    async def list_tools(self) -> list[types.Tool]:
        """Every page. A session that has died is replaced once."""
        return await _on_background(self._list_tools())

    async def call(
        self, name: str, arguments: Json, may_repeat: bool, seconds: float
    ) -> types.CallToolResult:
        """Send a call once, or with `may_repeat`, once more if its session turns out to be gone."""

        async def in_time() -> types.CallToolResult:
            _reply_seconds.set(seconds + 1)  # frees the connection, which a cancel may not
            async with asyncio.timeout(seconds):
                return await self._call(name, arguments, may_repeat)

        return await _on_background(in_time())

    @property
    def is_idle(self) -> bool:
        return not self._calls_under_way

    def close(self, seconds: float = _CLOSE_SECONDS) -> None:
        atexit.unregister(self.close)
        if session := self._sessions.get(os.getpid()):
            closing = asyncio.run_coroutine_threadsafe(self._end(session), background_loop())
            with suppress(Exception):
                closing.result(seconds)

    async def _call(self, name: str, arguments: Json, may_repeat: bool) -> types.CallToolResult:
        client = await asyncio.shield(self._session().client)
        try:
            return await self._call_to_the_end(client, name, arguments)
        except Exception as error:
            # This replaces a dead session, and spares a live one, on which other calls may wait.
            with suppress(Exception):
                await self._list_tools()
            if not (may_repeat and _is_gone(error)):
                raise
        return await self._call(name, arguments, may_repeat=False)

    async def _call_to_the_end(
        self, client: Client, name: str, arguments: Json
    ) -> types.CallToolResult:
        """A server may hand back a state to go on from. `client`'s own method may repeat a call."""
        state = None
        self._calls_under_way += 1
        try:
            for _ in range(_MOST_CONTINUATIONS):
                result = await client.session.call_tool(
                    name, arguments, request_state=state, allow_input_required=True
                )
                if isinstance(result, types.CallToolResult):
                    return result
                if result.input_requests or result.request_state is None:
                    raise UnfinishedError("It needs input that nobody here can give.")
                state = result.request_state
                await asyncio.sleep(_CONTINUE_SECONDS)
        except Exception as error:
            if state is None or isinstance(error, UnfinishedError):
                raise
            raise UnfinishedError("It failed part of the way through.") from None
        finally:
            self._calls_under_way -= 1
        raise UnfinishedError("It kept asking to be called again.")

    async def _list_tools(self) -> list[types.Tool]:
        session = self._session()
        client = await asyncio.shield(session.client)
        try:
            return await _pages(client)
        except Exception as error:
            if self._calls_under_way and not _is_gone(error):  # they would be cut off
                raise
            await self._end(session)
        return await _pages(await asyncio.shield(self._session().client))

    def _session(self) -> _Session:
        session = self._sessions.get(os.getpid())
        if session is None or session.owner.done():
            client: asyncio.Future[Client] = asyncio.get_running_loop().create_future()
            session = _Session(asyncio.create_task(self._own(client), context=Context()), client)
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
        address = self.address
        if address.command:
            started = StdioServerParameters(
                command=address.command, args=address.args, env=address.env, cwd=address.cwd
            )
            errors = sys.__stderr__ or sys.stderr  # a notebook's own stderr is no real file
            return stdio_client(started, errors)
        http = httpx2.AsyncClient(
            headers={"accept-encoding": "identity"} | address.headers,  # so its size is known
            limits=httpx2.Limits(max_connections=None),
            timeout=httpx2.Timeout(30, read=None),
            event_hooks={"request": [_adapt_to_call], "response": [limit_size, raise_for_status]},
        )
        return streamable_http_client(
            address.url or "",
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=LONGEST_REPLY,
            keep_open_on_network_error=True,
        )


async def _adapt_to_call(request: httpx2.Request) -> None:
    request.headers.update(call_headers.get() or {})
    if request.method == "POST" and (seconds := _reply_seconds.get()):
        request.extensions["timeout"] = request.extensions["timeout"] | {"read": seconds}


def was_never_sent(error: BaseException) -> bool:
    return isinstance(error.__cause__, httpx2.ConnectError | httpx2.ConnectTimeout)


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
            if (cursor := page.next_cursor) is None:
                return tools
    raise ConnectionError("its list of tools never ends")


async def _on_background(coroutine: Coroutine[Any, Any, T]) -> T:
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, background_loop()))
