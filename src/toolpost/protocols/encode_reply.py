"""What the three reply writers share."""

import os
from abc import ABC, abstractmethod

from toolpost.basics.json_text import Json, loads
from toolpost.basics.messages import Reply, ToolCall, Usage
from toolpost.protocols.decode_reply import Piece
from toolpost.protocols.decode_request import Request
from toolpost.protocols.errors import ProtocolError, ProviderError


class ReplyEncoder(ABC):
    """Writes one reply for a client.

    That is `whole`, or else `start`, any number of `piece` and `heartbeat`, then `end` or `fail`.
    Calls are written at the end, one after another, when the reply is known to have ended properly.
    """

    def __init__(self, request: Request) -> None:
        self.request = request

    @abstractmethod
    def whole(self, reply: Reply) -> Json: ...

    @abstractmethod
    def start(self) -> bytes: ...

    @abstractmethod
    def piece(self, piece: Piece) -> bytes: ...

    @abstractmethod
    def heartbeat(self) -> bytes: ...

    @abstractmethod
    def end(self, reply: Reply) -> bytes: ...

    @abstractmethod
    def fail(self, error: ProviderError) -> bytes: ...

    @staticmethod
    def error(error: ProviderError) -> Json:
        """The body that goes with an error status. This is the shape of both OpenAI protocols."""
        kind = "server_error" if error.status >= 500 else "invalid_request_error"
        code = {401: "invalid_api_key", 429: "rate_limit_exceeded"}.get(error.status)
        if error.overflow:
            code = "context_length_exceeded"
        elif error.empty_account:
            code = "insufficient_quota"
        elif not code:
            code = error.code or None
        return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def openai_usage(usage: Usage, inputs: str, outputs: str) -> Json | None:
    if usage.total_tokens is None:
        return None
    details = {
        "cached_tokens": usage.cache_read_tokens,
        "cache_write_tokens": usage.cache_write_tokens,
    }
    counts = {
        inputs: usage.input_tokens,
        outputs: usage.output_tokens,
        "total_tokens": usage.total_tokens,
    }
    return {**counts, f"{inputs}_details": details}


def freeform_input(call: ToolCall) -> str:
    text = loads(call.arguments).get("input")
    if not isinstance(text, str):
        raise ProtocolError(f"the call of the freeform tool {call.name!r} has no text in `input`")
    return text
