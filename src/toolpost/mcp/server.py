"""Serving an agent's tools to MCP clients. Each call is a call from outside, as in `Agent.call`."""

import asyncio
import hmac
import json
import logging
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any
from urllib.parse import quote

from mcp import stdio_server, types
from mcp.server.lowlevel import Server
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from toolpost.basics.errors import UsageError
from toolpost.basics.messages import Attachment, File, inline_data
from toolpost.journal.runs.create import free_key
from toolpost.machine.access import Access, Principal
from toolpost.machine.calls.identity import Action
from toolpost.machine.calls.transitions import OPEN, CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.mcp import exact_numbers
from toolpost.protocols.documents import encoded
from toolpost.protocols.encode_request import object_schema
from toolpost.runtime.engine import Engine
from toolpost.runtime.new_runs import new_call
from toolpost.tools.schema.arguments import Arguments, check_schema, parse_arguments

_POLL_SECONDS = 0.25
_UNFINISHED = {
    "in_doubt": "The outcome of {} is unknown, and a person must settle it. "
    "Do not try another way.",
    "deferred": "{} was started, and its outcome will come later. "
    "Call again with the same arguments to get it.",
}
_PENDING = (
    "Not run yet: {} is pending a person's approval. Call again with the same arguments later."
)

logger = logging.getLogger("toolpost")


class ToolServer:
    def __init__(self, engine: Engine, principal: Principal, wait: float) -> None:
        self._engine, self._config = engine, engine.config
        self._principal, self._wait = principal, wait
        self.server: Server[Any] = Server(
            engine.config.name, on_list_tools=self._list, on_call_tool=self._call
        )

    async def serve_stdio(self) -> None:
        async with stdio_server(exact_numbers.standard_input()) as (reader, writer):
            await self.server.run(reader, writer, self.server.create_initialization_options())

    def http_app(self, token: str) -> ASGIApp:
        inner = self.server.streamable_http_app()

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            given = dict(scope.get("headers", ())).get(b"authorization", b"")
            if scope["type"] == "lifespan" or hmac.compare_digest(
                given, f"Bearer {token}".encode()
            ):
                await inner(scope, exact_numbers.request_body(receive), send)
            else:
                await PlainTextResponse("Send the token as Authorization: Bearer.", 401)(
                    scope, receive, send
                )

        return app

    async def _list(self, context: object, params: object) -> types.ListToolsResult:
        mask = self._config.masker()
        tools = [
            types.Tool(
                name=tool.name,
                description=mask.known(tool.description),
                input_schema=object_schema(mask.deep(tool.schema)),
                annotations=types.ToolAnnotations(
                    read_only_hint=tool.effect == "read", idempotent_hint=tool.effect == "read"
                ),
            )
            for tool in self._config.allowed(self._principal)
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(
        self, context: object, params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        exact = dict(params.meta or {}).get(exact_numbers.ARGUMENTS_TEXT)
        text = str(exact or json.dumps(params.arguments or {}))
        keys = self._keys(params.name, text)
        try:
            loaded = await self._start(params.name, text, keys)
        except UsageError as error:
            logger.warning("An MCP call was refused: %s", ascii(str(error)))
            return _error(str(error))
        give_up = time.monotonic() + self._wait
        while loaded.run.status == "waiting" and time.monotonic() < give_up:
            await asyncio.sleep(_POLL_SECONDS)
            loaded = await self._resume(loaded.run.id)
        call = loaded.run.first_call
        if keys and call.status not in OPEN:  # its outcome is delivered, so the next is a new call
            await self._engine.database.write(partial(free_key, run_id=loaded.run.id))
        if loaded.run.ended and call.status in OPEN:
            return _error(f"Not run yet: {loaded.run.ended.reason}")
        return _result(call)

    async def _start(self, tool: str, text: str, keys: list[str]) -> LoadedRun:
        key = keys[0] if keys else None
        new = new_call(self._config, tool, text, {"principal": self._principal, "key": key})
        return await self._engine.start(replace(new, trusts_key=True, other_keys=tuple(keys[1:])))

    async def _resume(self, run_id: str) -> LoadedRun:
        return await self._engine.resume(Access.of_whole_store(), run_id, self._principal)

    def _keys(self, name: str, text: str) -> list[str]:
        """Asking again with the same values finds the same call, until its outcome is delivered."""
        tool = self._config.tools.get(name)
        if tool is None or not (tool.effect != "read" or tool.policy.may_ask):
            return []
        with suppress(Exception):  # the call's own way says what is wrong with the arguments
            given = parse_arguments(tool.schema, text, False, self._config.limits.argument_depth)
            check_schema(tool, given, tool.schema)
            action = Action(names=tool.names, forms=Arguments(tool, given).forms())
            return [f"\0mcp {self._config.name} {each}" for each in action.fingerprints(tool.names)]
        return []


def _error(text: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=text)], is_error=True)


def _result(call: CallState) -> types.CallToolResult:
    if call.status in OPEN:
        return _error(_UNFINISHED.get(call.status, _PENDING).format(call.id))
    content = [types.TextContent(text=call.result or ""), *map(_block, call.attachments)]
    return types.CallToolResult(content=content, is_error=call.status != "done")


def _block(attachment: Attachment) -> types.ContentBlock:
    if isinstance(attachment, File):
        resource = types.BlobResourceContents(
            uri=f"file:///{quote(attachment.name or 'file')}",
            mime_type=attachment.media_type,
            blob=encoded(attachment),
        )
        return types.EmbeddedResource(resource=resource)
    if inline := inline_data(attachment):
        return types.ImageContent(mime_type=inline[0], data=inline[1])
    return types.TextContent(text=attachment.url)
