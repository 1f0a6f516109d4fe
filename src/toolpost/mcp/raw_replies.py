"""Looking at a server's replies before the SDK does.

The SDK refuses a whole list of tools for one malformed schema, and a whole result for one unknown
block. It also forgets the status of an HTTP error.
"""

import zlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any

import httpx2
from mcp import types
from pydantic import TypeAdapter, ValidationError

from toolpost.basics.json_text import Json

_SCHEMA = "toolpost/schema"
_HINTS = "toolpost/hints"
_BLOCK: TypeAdapter[types.ContentBlock] = TypeAdapter(types.ContentBlock)
_UNAUTHORIZED = (401, 403)

LONGEST_REPLY = 32 * 2**20


class StatusError(httpx2.RequestError):
    """The server answered with an HTTP error. The SDK gives it as the cause of its own error."""

    def __init__(self, response: httpx2.Response, detail: str) -> None:
        status = response.status_code
        self.is_unauthorized = status in _UNAUTHORIZED
        self.is_rate_limit = status == 429
        # The protocol says 404 for a session that has ended, and many servers say 400.
        self.lost_session = status in (400, 404) and "mcp-session-id" in response.request.headers
        message = f"HTTP {status} {httpx2.codes.get_reason_phrase(status)}"
        if self.is_unauthorized:  # its own words might quote the credential
            message += ": the credentials in its headers are missing, wrong or not enough"
        elif detail:
            message += f": {detail}"
        super().__init__(message)


class _LimitedStream(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, is_packed: bool) -> None:
        self._stream, self._is_packed = stream, is_packed

    async def __aiter__(self) -> AsyncIterator[bytes]:
        size = 0
        unpack = zlib.decompressobj(zlib.MAX_WBITS | 32).decompress  # for gzip and deflate
        async for chunk in self._stream:
            size += len(unpack(chunk, LONGEST_REPLY + 1) if self._is_packed else chunk)
            if size > LONGEST_REPLY:
                raise httpx2.ReadError(f"its reply is larger than {LONGEST_REPLY >> 20} MiB")
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()


async def limit_size(response: httpx2.Response) -> None:
    """The SDK limits each server-sent event, and reads any other body whole."""
    is_stream = response.headers.get("content-type", "").startswith("text/event-stream")
    if not is_stream and isinstance(response.stream, httpx2.AsyncByteStream):
        is_packed = response.headers.get("content-encoding", "identity").lower() != "identity"
        response.stream = _LimitedStream(response.stream, is_packed)


async def raise_for_status(response: httpx2.Response) -> None:
    request = response.request
    is_probe = request.headers.get("mcp-method") == "server/discover"  # older servers refuse it
    if request.method != "POST" or not response.is_error or is_probe:
        return
    detail = ""
    if response.headers.get("content-type", "").startswith("application/json"):
        await response.aread()
        with suppress(ValueError, LookupError, TypeError):
            detail = str(response.json()["error"]["message"])
    error = StatusError(response, detail)
    is_protocol_error = detail and not (
        error.is_unauthorized or error.lost_session or error.is_rate_limit
    )
    if not is_protocol_error:
        raise error


async def tolerate(message: Any, send: Callable[[Any], Awaitable[Json]]) -> Json:
    """The SDK's middleware."""
    result = await send(message)
    if message.method == "tools/list" and isinstance(result.get("tools"), list):
        named = [tool for tool in result["tools"] if _has_name(tool)]
        return result | {"tools": list(map(_acceptable_tool, named))}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return _acceptable_result(result)
    return result


def schema_of(tool: types.Tool) -> Any:
    """The input schema as the server wrote it, which may be anything at all."""
    return (tool.meta or {}).get(_SCHEMA)


def hints_of(tool: types.Tool) -> Json:
    """What the server says of the tool's safety, which is shown to people and never trusted."""
    hints = (tool.meta or {}).get(_HINTS)
    return hints if isinstance(hints, dict) else {}


def _has_name(tool: object) -> bool:
    return isinstance(tool, dict) and isinstance(tool.get("name"), str)


def _acceptable_tool(tool: Json) -> Json:
    """The SDK keeps the properties, in which it looks for arguments to send as headers."""
    schema = tool.get("inputSchema")
    properties = {}
    if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
        properties = {
            name: part for name, part in schema["properties"].items() if isinstance(part, dict)
        }
    return {
        "name": tool["name"],
        "description": str(tool.get("description") or ""),
        "inputSchema": {"type": "object", "properties": properties},
        "_meta": {_SCHEMA: schema, _HINTS: tool.get("annotations")},
    }


def _acceptable_result(result: Json) -> Json:
    blocks = result.get("content") or []
    if not isinstance(blocks, list):
        return result
    acceptable = result | {"content": list(map(_acceptable_block, blocks))}
    data = result.get("structuredContent")
    if data is not None and not isinstance(data, dict):  # older revisions allow only an object
        acceptable["structuredContent"] = {"result": data}
    return acceptable


def _acceptable_block(block: Any) -> Any:
    if isinstance(block, dict) and block.get("type") == "resource_link":
        block = {"name": ""} | block
    try:
        _BLOCK.validate_python(block)
    except ValidationError:
        return {"type": "text", "text": "[content of an unknown form, which cannot be shown]"}
    return block
