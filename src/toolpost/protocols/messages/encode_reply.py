"""Writing a Messages reply."""

from msgspec import Raw

from toolpost.basics.json_text import Json
from toolpost.basics.messages import NO_USAGE, Reply, ToolCall, Usage
from toolpost.protocols import provider_state, sse
from toolpost.protocols.decode_reply import Piece
from toolpost.protocols.encode_reply import ReplyEncoder, new_id
from toolpost.protocols.errors import ProviderError

_STOP = {"end": "end_turn", "calls": "tool_use", "length": "max_tokens", "refusal": "refusal"}
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
    529: "overloaded_error",
}


class MessagesReplyEncoder(ReplyEncoder):
    _index = -1
    _open: str | None = None

    def whole(self, reply: Reply) -> Json:
        content: list[Json] = []
        if sealed := provider_state.seal(reply.message):
            content.append(
                {"type": "thinking", "thinking": reply.message.reasoning, "signature": sealed}
            )
        if text := reply.message.text + reply.refusal:
            content.append({"type": "text", "text": text})
        content += [self._call(call, Raw(call.arguments)) for call in reply.message.calls]
        return self._message(content, _STOP[reply.stop], reply.usage)

    def start(self) -> bytes:
        return _event("message_start", message=self._message([], None, NO_USAGE))

    def piece(self, piece: Piece) -> bytes:
        kind = "text" if piece[0] == "text" else "thinking"
        opening = b""
        if self._open != kind:
            opening = self._begin(
                {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
            )
        return opening + self._delta({"type": f"{kind}_delta", kind: piece[1]})

    def heartbeat(self) -> bytes:
        return _event("ping")

    def end(self, reply: Reply) -> bytes:
        frames = [self.piece(("text", reply.refusal))] if reply.refusal else []
        sealed = provider_state.seal(reply.message)
        if sealed and self._open == "thinking":
            frames.append(self._close(sealed))
        elif sealed:
            frames.append(self._begin({"type": "redacted_thinking", "data": sealed}))
        for call in reply.message.calls:
            frames.append(self._begin(self._call(call, {})))
            frames.append(self._delta({"type": "input_json_delta", "partial_json": call.arguments}))
        ending = {"stop_reason": _STOP[reply.stop], "stop_sequence": None}
        frames += [self._close(), _event("message_delta", delta=ending, usage=_usage(reply.usage))]
        return b"".join([*frames, _event("message_stop")])

    def fail(self, error: ProviderError) -> bytes:
        return sse.frame(self.error(error), "error")

    @staticmethod
    def error(error: ProviderError) -> Json:
        kind = _ERROR_TYPES.get(
            error.status, "api_error" if error.status >= 500 else "invalid_request_error"
        )
        message = error.message
        if error.overflow:  # Claude Code compacts its history only on these words
            kind, message = "invalid_request_error", f"prompt is too long: {message}"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def _message(self, content: list[Json], stop: str | None, usage: Usage) -> Json:
        head = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.request.options.model,
        }
        return {
            **head,
            "content": content,
            "stop_reason": stop,
            "stop_sequence": None,
            "usage": _usage(usage),
        }

    def _call(self, call: ToolCall, given: object) -> Json:
        return {
            "type": "tool_use",
            "id": provider_state.wrap_id(call.id),
            "name": self.request.client_tool(call.name).name,
            "input": given,
        }

    def _begin(self, block: Json) -> bytes:
        closing = self._close()
        self._index += 1
        self._open = block["type"]
        return closing + _event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Json) -> bytes:
        return _event("content_block_delta", index=self._index, delta=delta)

    def _close(self, signature: str = provider_state.PREFIX) -> bytes:
        kind, self._open = self._open, None
        if kind is None:
            return b""
        signed = (
            self._delta({"type": "signature_delta", "signature": signature})
            if kind == "thinking"
            else b""
        )
        return signed + _event("content_block_stop", index=self._index)


def _event(kind: str, **members: object) -> bytes:
    return sse.frame({"type": kind, **members}, kind)


def _usage(usage: Usage) -> Json:
    """The protocol has no way to say that usage is unknown."""
    return {
        "input_tokens": max(
            0, (usage.input_tokens or 0) - usage.cache_read_tokens - usage.cache_write_tokens
        ),
        "output_tokens": (usage.output_tokens or 0) + usage.unlisted_tokens,
        "cache_read_input_tokens": usage.cache_read_tokens,
        "cache_creation_input_tokens": usage.cache_write_tokens,
    }
