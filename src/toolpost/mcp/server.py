"""Serving an agent's tools to MCP clients. Each call is a call from outside, as in `Agent.call`."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from mcp import stdio_server, types
from msgspec.structs import replace

from toolpost.basics.errors import ToolpostError, UsageError
from toolpost.basics.json_text import digest
from toolpost.journal.runs.create import CrowdedError, free_key
from toolpost.machine.access import Access, Principal
from toolpost.machine.calls.identity import Action
from toolpost.machine.calls.transitions import OPEN
from toolpost.machine.history.conversation import LoadedRun
from toolpost.mcp import approvals, exact_numbers
from toolpost.mcp.list_changes import ListChanges
from toolpost.mcp.served_results import error, result_of_call, standing
from toolpost.protocols.encode_request import object_schema
from toolpost.runtime.engine import Engine
from toolpost.runtime.new_runs import new_call
from toolpost.tools.schema.arguments import Arguments, check_schema, parse_arguments

WAIT_SECONDS = 25.0

_POLL_SECONDS = 0.25
_PROGRESS_SECONDS = 5

logger = logging.getLogger("toolpost")


class Caller(NamedTuple):
    principal: Principal
    console_url: str | None = None
    wait: float | None = None  # for a decision. None waits only for a client that shows progress.
    most_unfinished: int | None = None


class ToolServer:
    def __init__(self, engine: Engine, caller_of: Callable[[Any], Caller]) -> None:
        """`caller_of` is given the SDK's context of a request."""
        self._engine, self._caller_of = engine, caller_of
        self._changes = ListChanges(engine)
        self.server = self._changes.server(on_list_tools=self._list, on_call_tool=self._call)

    async def serve_stdio(self) -> None:
        async with stdio_server(exact_numbers.standard_input()) as (reader, writer):
            await self.server.run(reader, writer, self.server.create_initialization_options())

    async def _list(self, context: Any, params: object) -> types.ListToolsResult:
        config = self._engine.config
        self._changes.note_listing(context.session, config.unavailable)
        mask = config.masker()
        tools = [
            types.Tool(
                name=tool.name,
                description=mask.known(tool.description),
                input_schema=object_schema(mask.deep(tool.schema)),
                # A second equal call of an idempotent tool is a new action, with a new key.
                annotations=types.ToolAnnotations(
                    read_only_hint=tool.effect == "read",
                    idempotent_hint=tool.effect == "read",
                    destructive_hint=tool.effect != "read",
                ),
            )
            for tool in config.allowed(self._caller_of(context).principal)
        ]
        return types.ListToolsResult(tools=tools)

    async def _call(
        self, context: Any, params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.name in self._engine.config.unavailable:
            return error(
                "Its server cannot be reached. An earlier call is kept, so ask again later."
            )
        exact = dict(params.meta or {}).get(exact_numbers.ARGUMENTS_TEXT)
        text = str(exact or json.dumps(params.arguments or {}))
        caller, keys = self._caller_of(context), self._keys(params.name, text)
        asked = self._engine.database.now()
        try:
            loaded = await self._start(caller, params.name, text, keys)
            if question := approvals.question_for(context, loaded, caller.principal):
                if not (context.session.can_send_request or params.input_responses):
                    return question.as_result()
                await question.settle(self._engine, context, params)
                loaded = await self._resume(caller, loaded)
            loaded = await self._wait(context, caller, loaded)
        except (UsageError, CrowdedError) as refusal:
            logger.warning("An MCP call was refused: %s", ascii(str(refusal)))
            return error(str(refusal))
        except ToolpostError as failure:
            logger.error("%s", failure)
            return error("Its outcome is not known. Call again with the same arguments to get it.")
        call = loaded.run.first_call
        if call.status in OPEN:
            return error(standing(loaded, caller.console_url))
        if keys:  # its outcome is delivered, so the next is a new call
            await self._engine.database.write(partial(free_key, run_id=loaded.run.id))
        return result_of_call(call, asked)

    async def _start(self, caller: Caller, tool: str, text: str, keys: list[str]) -> LoadedRun:
        who, key = caller.principal, keys[0] if keys else None
        new = new_call(self._engine.config, tool, text, {"principal": who, "key": key})
        if keys:
            scope = digest("mcp", new.opened.agent, who.tenant, who.id)
            new = replace(new, opened=replace(new.opened, repeat_scope=scope))
        new = replace(new, trusts_key=True, other_keys=tuple(keys[1:]))
        return await self._engine.start(new, most_unfinished=caller.most_unfinished)

    async def _wait(self, context: Any, caller: Caller, loaded: LoadedRun) -> LoadedRun:
        seconds = caller.wait
        if seconds is None:
            seconds = WAIT_SECONDS if "progress_token" in (context.meta or {}) else 0
        began, told = time.monotonic(), -float("inf")
        while loaded.run.status == "waiting" and (waited := time.monotonic() - began) < seconds:
            if waited - told >= _PROGRESS_SECONDS:
                told, words = waited, standing(loaded, caller.console_url)
                await context.session.report_progress(waited, message=words)
            await asyncio.sleep(_POLL_SECONDS)
            loaded = await self._resume(caller, loaded)
        return loaded

    async def _resume(self, caller: Caller, loaded: LoadedRun) -> LoadedRun:
        return await self._engine.resume(Access.of_whole_store(), loaded.run.id, caller.principal)

    def _keys(self, name: str, text: str) -> list[str]:
        """Asking again with the same values finds the same call, until its outcome is delivered."""
        config = self._engine.config
        tool = config.tools.get(name)
        if tool is None or not (tool.effect != "read" or tool.policy.may_ask):
            return []
        with suppress(Exception):  # the call's own way says what is wrong with the arguments
            given = parse_arguments(tool.schema, text, False, config.limits.argument_depth)
            check_schema(tool, given, tool.schema)
            action = Action(names=tool.names, forms=Arguments(tool, given).forms())
            return [f"\0mcp {config.name} {each}" for each in action.fingerprints(tool.names)]
        return []
