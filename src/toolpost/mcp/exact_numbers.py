"""Keeping a call's numbers exact. The MCP SDK parses every fraction as a float.

So the text of a call's arguments is copied into its `_meta` before the SDK sees the message.
"""

import os
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any

import anyio
from starlette.types import Message, Receive

from toolpost.basics.json_text import dumps, loads, to_text

ARGUMENTS_TEXT = "toolpost/arguments"

_LARGEST_BODY = 4 * 2**20  # the SDK refuses a larger one


def with_arguments_text(message: bytes) -> bytes:
    """Any message that is no well-formed call is left for the SDK to answer."""
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        request = loads(message)
        if request["method"] == "tools/call":
            params = request["params"]
            text = {ARGUMENTS_TEXT: to_text(params.get("arguments") or {})}
            params["_meta"] = (params.get("_meta") or {}) | text
            return dumps(request)
    return message


def standard_input() -> Any:
    """Its lines. As under the SDK's own reader, tools and their children read nothing from it."""
    wire = open(os.dup(sys.stdin.fileno()), "rb")  # noqa: SIM115 (it lasts as long as the process)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), sys.stdin.fileno())

    async def lines() -> AsyncIterator[str]:
        async for line in anyio.wrap_file(wire):
            yield with_arguments_text(line).decode(errors="replace")

    return lines()


def request_body(receive: Receive) -> Receive:
    async def whole() -> Message:
        message, body = await receive(), b""
        while message["type"] == "http.request":
            body += message.get("body", b"")
            if not message.get("more_body"):
                return {**message, "body": with_arguments_text(body)}
            if len(body) > _LARGEST_BODY:
                return {**message, "body": body}
            message = await receive()
        return message

    return whole
