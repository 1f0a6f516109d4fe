"""Turning an MCP server's tools into ours."""

import asyncio
import logging
import os
import time
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from mcp import types
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError

from toolpost.basics.credentials import (
    long_enough,
    secrets_among,
    secrets_in_headers,
    secrets_in_query,
)
from toolpost.basics.errors import ToolError, UpstreamError, UsageError
from toolpost.basics.json_text import Json, to_text
from toolpost.basics.redact import Masker, printable
from toolpost.mcp.config import Address, ConfigFile
from toolpost.mcp.connection import (
    Connection,
    UnfinishedError,
    call_headers,
    cause_of,
    was_never_sent,
)
from toolpost.mcp.content import original_of, read_result
from toolpost.mcp.raw_replies import StatusError, schema_of
from toolpost.protocols.encode_request import legal_name
from toolpost.system.threads import block_on
from toolpost.tools.allow import options_by_name
from toolpost.tools.context import Context, Hook, Relayed
from toolpost.tools.execution import DoubtError
from toolpost.tools.headers import headers_from
from toolpost.tools.policy import ToolOptions
from toolpost.tools.schema.signature import SchemaSignature
from toolpost.tools.schema.validation import same_schema
from toolpost.tools.tool import Tool

Allowed = Iterable[str] | Mapping[str, ToolOptions]

_MOST_SESSIONS = 256  # of people who each have their own
_HOOK_SHARE = 0.9  # of the timeout: a call must end as "not sent" before it is put in doubt
_LATE_SECONDS = 300  # past its timeout, a write's reply can still settle the doubt

_log = logging.getLogger("toolpost")


def connect(
    *,
    allow: Allowed,
    command: str | None = None,
    args: Iterable[str] = (),
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    url: str | None = None,
    headers: Mapping[str, str] | Hook | None = None,
    listing_headers: Mapping[str, str] | None = None,
    prefix: str = "",
) -> list[Tool]:
    """The allowed tools of one server, reached by `command` (stdio) or `url` (streamable HTTP).

    `allow` lists their names, or maps each name to tool options. Each is a write unless its options
    say otherwise. A tool whose schema cannot be used is left out, with a warning in the log.

    `headers` may be a function of the call's Context. Each person then has a session of their own,
    and `listing_headers` are those with which the tools are listed at the start.
    """
    if isinstance(args, str):
        raise UsageError('args is a list of words, such as ["-y", "some-server"].')
    if bool(command) == bool(url):
        raise UsageError("An MCP server has either a command or a url.")
    address = Address(
        command=command,
        args=list(args),
        env=dict(env or {}),
        cwd=os.fspath(cwd) if cwd else None,
        url=url,
        headers=dict((listing_headers if callable(headers) else headers) or {}),
    )
    if callable(headers) and command:
        raise UsageError("headers are for a server that has a url.")
    hook = headers if callable(headers) else None
    return _Server(address, command or "at that url", hook).tools(allow, prefix)


def load(path: str | os.PathLike[str], *, allow: Mapping[str, Allowed]) -> list[Tool]:
    """The allowed tools of the servers in a config file, each named `server_tool`.

    The file has `mcpServers`, or is VS Code's `mcp.json`. Other servers are not started.
    """
    config = ConfigFile(path)
    if not isinstance(allow, Mapping):
        raise UsageError('allow maps each server to its tools, as in {"git": ["git_status"]}.')
    tools = []
    for name, allowed in allow.items():
        if address := config.address(name):
            tools += _Server(address, name).tools(allowed, f"{name}_")
    return tools


def offered_by(address: Address, label: str) -> list[types.Tool]:
    return _Server(address, label).survey()


class _Server:
    def __init__(self, address: Address, label: str, headers: Hook | None = None) -> None:
        self._headers = headers
        self._personal: OrderedDict[object, Connection] = OrderedDict()  # least recent first
        self._label = f"The MCP server {label}"
        self._secrets = secrets_in(address)
        self._connection = Connection(address)

    def tools(self, allow: Allowed, prefix: str) -> list[Tool]:
        try:
            return self._declare(options_by_name(allow, "the names of the server's tools"), prefix)
        except BaseException:
            self._connection.close()
            raise

    def survey(self) -> list[types.Tool]:
        try:
            return self._listed()
        finally:
            self._connection.close()

    def _listed(self) -> list[types.Tool]:
        try:
            return block_on(self._connection.list_tools())
        except Exception as error:
            raise UpstreamError(f"{self._label} cannot be used ({self._cause(error)}).") from None

    def _declare(self, wanted: dict[str, ToolOptions], prefix: str) -> list[Tool]:
        offered = {tool.name: tool for tool in self._listed()}
        if unknown := ", ".join(sorted(wanted.keys() - offered.keys())):
            names = self._safe(", ".join(offered))
            raise UsageError(f"{self._label} has no tool {unknown}. It has: {names}.")

        tools, problems = [], []
        for name, options in wanted.items():
            if problem := _problem_with(offered[name]):
                problems.append(f"{self._label} cannot offer {name}: {self._safe(problem)}.")
                continue
            defaults: ToolOptions = {"effect": "write", "name": legal_name(prefix + name)}
            tools.append(self._tool(offered[name], defaults | options))
        if problems and not tools:
            raise UsageError("\n".join(problems))
        for problem in problems:
            _log.warning("%s Its other tools are loaded.", problem)
        return tools

    def _tool(self, remote: types.Tool, options: ToolOptions) -> Tool:
        async def handler(ctx: Context, arguments: Json) -> Any:
            seconds = min(ctx.deadline - time.time(), tool.policy.timeout)
            send_by = time.time() + seconds * _HOOK_SHARE
            connection = await self._connection_for(ctx, tool, seconds * _HOOK_SHARE)
            if tool.effect != "read":
                await self._check_unchanged(connection, remote, send_by)
            return await self._call(connection, remote, arguments, tool.effect == "read", seconds)

        # The server's hints about its own safety are left out: they are not trusted.
        definition = {"description": remote.description, "input_schema": _schema(remote)}
        tool = Tool.from_schema(definition, handler, **options)
        tool.secrets.update(self._secrets)
        return tool

    async def _connection_for(self, ctx: Context, tool: Tool, seconds: float) -> Connection:
        if self._headers is None:
            return self._connection
        headers = await headers_from(self._headers, ctx, seconds)
        tool.remember_secrets(secrets_in_headers(headers) - {ctx.idempotency_key})
        call_headers.set(headers)
        person = (ctx.principal.tenant, ctx.principal.id)
        address = replace(self._connection.address, headers=headers)
        connection = self._personal.pop(person, None) or Connection(address)
        connection.address, self._personal[person] = address, connection
        if len(self._personal) > _MOST_SESSIONS and next(iter(self._personal.values())).is_idle:
            self._personal.popitem(last=False)[1].close(seconds=0)
        return connection

    async def _call(
        self,
        connection: Connection,
        remote: types.Tool,
        arguments: Json,
        is_read: bool,
        seconds: float,
    ) -> Any:
        if not is_read:
            seconds += _LATE_SECONDS
        try:
            result = await connection.call(remote.name, arguments, is_read, seconds)
        except UnfinishedError as error:
            raise _failure(str(error), is_read) from None
        except Exception as error:
            cause = cause_of(error)
            if _was_turned_away(cause) or was_never_sent(cause):
                raise self._unreachable(cause) from None
            if (reported := _reported(cause)) is None:
                raise
            raise _failure(reported, is_read) from None
        text, attachments = read_result(result)
        if result.is_error:
            raise _failure(text, is_read)
        value: Any = [*filter(None, [text]), *attachments] if attachments else text
        original = original_of(result)
        return Relayed(value, original) if original else value

    async def _check_unchanged(
        self, connection: Connection, remote: types.Tool, until: float
    ) -> None:
        """It ends before the call's deadline, so that nothing is first sent after that."""
        try:
            current = await asyncio.wait_for(connection.list_tools(), until - time.time())
        except Exception as error:
            raise self._unreachable(cause_of(error)) from None
        if not any(_is_same(remote, tool) for tool in current):
            raise ToolError("Not run: its server has changed this tool, so any approval is void.")

    def _unreachable(self, cause: BaseException) -> ToolError:
        _log.warning("%s cannot be used (%s).", self._label, self._cause(cause))
        if _was_turned_away(cause):
            return ToolError(f"Not run: its server answered {cause}.")
        return ToolError("Not run: its server cannot be reached.")

    def _cause(self, error: BaseException) -> str:
        cause = cause_of(error)
        if isinstance(cause, StatusError):
            return self._safe(str(cause))
        return self._safe(f"{type(cause).__name__}: {cause}")

    def _safe(self, text: str) -> str:
        return printable(Masker(self._secrets)(text))


def _was_turned_away(cause: BaseException) -> bool:
    return isinstance(cause, StatusError) and (cause.is_unauthorized or cause.is_rate_limit)


def secrets_in(address: Address) -> list[str]:
    words = [word for argument in address.args for word in argument.split("=", 1)]
    flags = [(flag, value) for flag, value in pairwise(words) if flag.startswith("-")]
    # As in `mcp-remote --header "X-Api-Key: ..."`.
    headers = [argument.partition(":")[::2] for argument in address.args]
    settings = [*address.env.items(), *flags, *headers]
    urls = [address.url or "", *address.args]
    in_urls = [secret for url in urls for secret in secrets_in_query(url)]
    named = [*secrets_among(settings), *secrets_in_headers(address.headers)]
    return named + in_urls + long_enough(address.passwords)


def _schema(remote: types.Tool) -> Any:
    """Servers leave out the type, or the whole schema, of a tool that takes nothing."""
    schema = schema_of(remote) or {}
    if isinstance(schema, dict) and "type" not in schema:
        return {"type": "object"} | schema
    return schema


def _problem_with(remote: types.Tool) -> str | None:
    try:
        SchemaSignature(_schema(remote), "", lambda arguments: None)
    except UsageError as error:
        return str(error)
    return None


def _is_same(known: types.Tool, listed: types.Tool) -> bool:
    if (known.name, known.description) != (listed.name, listed.description):
        return False
    return same_schema(_schema(known), _schema(listed))


def _reported(error: BaseException) -> str | None:
    """What the server said of a call that it answered with an error. None if it gave no answer."""
    if isinstance(error, StatusError):
        return str(error)
    if isinstance(error, ConnectionClosedError | RequestTimeoutError):
        return None
    if not isinstance(error, MCPError):
        return None
    if error.data is None:
        return error.message
    return f"{error.message}\n{to_text(error.data)}"


def _failure(text: str, is_read: bool) -> Exception:
    """No error code proves that nothing happened: some call a bad result "invalid params" too."""
    if is_read:
        return ToolError(text or "Its server reported an error.")
    return DoubtError(f"The MCP server reported an error: {text}")
