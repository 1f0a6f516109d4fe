"""Writing a Chat Completions reply."""

import time

from toolpost.basics.json_text import Json
from toolpost.basics.messages import Reply, Usage
from toolpost.protocols import provider_state, sse
from toolpost.protocols.decode_reply import Piece
from toolpost.protocols.decode_request import Request
from toolpost.protocols.encode_reply import ReplyEncoder, freeform_input, new_id, openai_usage
from toolpost.protocols.encode_request import present
from toolpost.protocols.errors import ProviderError

_FINISH = {"end": "stop", "calls": "tool_calls", "length": "length", "refusal": "content_filter"}
_MEMBERS = {"text": "content", "reasoning": "reasoning_content"}


class ChatReplyEncoder(ReplyEncoder):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._head = {
            "id": new_id("chatcmpl-"),
            "created": int(time.time()),
            "model": request.options.model,
        }

    def whole(self, reply: Reply) -> Json:
        calls = self._calls(reply)
        message = {
            "role": "assistant",
            "content": reply.message.text or (None if calls or reply.refusal else ""),
        }
        extras = present(
            tool_calls=calls or None,
            refusal=reply.refusal or None,
            reasoning_content=reply.message.reasoning or None,
        )
        choice = {
            "index": 0,
            "message": message | extras,
            "finish_reason": _FINISH[reply.stop],
            "logprobs": None,
        }
        return {
            **self._head,
            "object": "chat.completion",
            "choices": [choice],
            **present(usage=_usage(reply.usage)),
        }

    def start(self) -> bytes:
        return self._chunk({"role": "assistant"})

    def piece(self, piece: Piece) -> bytes:
        return self._chunk({_MEMBERS[piece[0]]: piece[1]})

    def heartbeat(self) -> bytes:
        return b": keep-alive\n\n"

    def end(self, reply: Reply) -> bytes:
        frames = [
            self._chunk({"tool_calls": [{"index": i, **call}]})
            for i, call in enumerate(self._calls(reply))
        ]
        if reply.refusal:
            frames.append(self._chunk({"refusal": reply.refusal}))
        frames.append(self._chunk({}, _FINISH[reply.stop]))
        if self.request.wants_usage and (usage := _usage(reply.usage)):
            frames.append(
                sse.frame(
                    {**self._head, "object": "chat.completion.chunk", "choices": [], "usage": usage}
                )
            )
        return b"".join([*frames, b"data: [DONE]\n\n"])

    def fail(self, error: ProviderError) -> bytes:
        return sse.frame(self.error(error))

    def _chunk(self, delta: Json, finish: str | None = None) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return sse.frame({**self._head, "object": "chat.completion.chunk", "choices": [choice]})

    def _calls(self, reply: Reply) -> list[Json]:
        calls: list[Json] = []
        for call in reply.message.calls:
            tool = self.request.client_tool(call.name)
            given = (
                {"input": freeform_input(call)}
                if tool.kind == "custom"
                else {"arguments": call.arguments}
            )
            calls.append(
                {"id": call.id, "type": tool.kind, tool.kind: {"name": tool.name, **given}}
            )
            if tool.kind == "custom" and self.request.flat_custom_tools:
                calls[-1]["function"] = {"name": tool.name, "arguments": given["input"]}
        if calls and (sealed := provider_state.seal(reply.message)):
            calls[0]["extra_content"] = {"toolpost": sealed}
        return calls


def _usage(usage: Usage) -> Json | None:
    return openai_usage(usage, "prompt_tokens", "completion_tokens")
