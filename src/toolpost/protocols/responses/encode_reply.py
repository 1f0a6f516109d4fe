"""Writing a Responses reply."""

import time

from toolpost.basics.json_text import Json, loads
from toolpost.basics.messages import Reply, ToolCall, Usage
from toolpost.protocols import provider_state, sse
from toolpost.protocols.decode_reply import Piece
from toolpost.protocols.decode_request import Request
from toolpost.protocols.encode_reply import ReplyEncoder, freeform_input, new_id, openai_usage
from toolpost.protocols.encode_request import present
from toolpost.protocols.errors import ProviderError

_INCOMPLETE = {"length": "max_output_tokens", "refusal": "content_filter"}
# For each kind of words: the names of its events, and the member that numbers its parts.
_EVENTS = {
    "text": ("content_part", "output_text", "content_index"),
    "refusal": ("content_part", "refusal", "content_index"),
    "reasoning": ("reasoning_summary_part", "reasoning_summary_text", "summary_index"),
}
_CALL_EVENTS = {
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class ResponsesReplyEncoder(ReplyEncoder):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._head = {"id": new_id("resp_"), "object": "response", "created_at": int(time.time())}
        self._output: list[Json] = []
        self._sequence = -1
        self._open: str | None = None
        self._place: Json = {}
        self._words: list[str] = []

    def whole(self, reply: Reply) -> Json:
        if sealed := provider_state.seal(reply.message):
            self._output.append(_item("reasoning", new_id("rs_"), reply.message.reasoning, sealed))
        for kind, words in (("text", reply.message.text), ("refusal", reply.refusal)):
            if words:
                self._output.append(_item(kind, new_id("msg_"), words))
        self._output += [self._call(call) for call in reply.message.calls]
        return self._ending(reply)

    def start(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.heartbeat()

    def piece(self, piece: Piece) -> bytes:
        return self._write(*piece)

    def heartbeat(self) -> bytes:
        """Codex's idle timer counts events, not comments."""
        return self._event("in_progress", response=self._response("in_progress") | {"output": []})

    def end(self, reply: Reply) -> bytes:
        calls = [self._call(call) for call in reply.message.calls]
        frames = [self._write("refusal", reply.refusal)] if reply.refusal else []
        sealed = provider_state.seal(reply.message)
        if sealed and self._open != "reasoning":
            frames += [
                self._close(),
                self._whole_item(_item("reasoning", new_id("rs_"), "", sealed)),
            ]
        frames.append(self._close(sealed))
        frames += [self._whole_item(call) for call in calls]
        response = self._ending(reply)
        return b"".join([*frames, self._event(response["status"], response=response)])

    def fail(self, error: ProviderError) -> bytes:
        """Codex reads only `response.failed`, and the SDK raises only on an `error` member."""
        problem = self.error(error)["error"]
        failure = {"code": problem["code"] or "server_error", "message": problem["message"]}
        return self._event(
            "failed", response=self._response("failed") | {"error": failure}, error=problem
        )

    def _write(self, kind: str, words: str) -> bytes:
        opening = b"" if self._open == kind else self._close() + self._begin(kind)
        self._words.append(words)
        return opening + self._event(f"{_EVENTS[kind][1]}.delta", **self._place, delta=words)

    def _begin(self, kind: str) -> bytes:
        part, _, number = _EVENTS[kind]
        id, index = new_id("rs_" if kind == "reasoning" else "msg_"), len(self._output)
        self._open, self._words = kind, []
        self._place = {"item_id": id, "output_index": index, number: 0} | (
            {"logprobs": []} if kind == "text" else {}
        )
        added = self._event(
            "output_item.added",
            output_index=index,
            item=_item(kind, id, "") | {"status": "in_progress"},
        )
        return added + self._event(f"{part}.added", **self._place, part=_part(kind, ""))

    def _close(self, sealed: str | None = None) -> bytes:
        kind, self._open = self._open, None
        if kind is None:
            return b""
        words, (part, content, _) = "".join(self._words), _EVENTS[kind]
        return (
            self._event(
                f"{content}.done",
                **self._place,
                **{"refusal" if kind == "refusal" else "text": words},
            )
            + self._event(f"{part}.done", **self._place, part=_part(kind, words))
            + self._done(_item(kind, self._place["item_id"], words, sealed))
        )

    def _whole_item(self, item: Json) -> bytes:
        index = len(self._output)
        if item["type"] not in _CALL_EVENTS:
            return self._event("output_item.added", output_index=index, item=item) + self._done(
                item
            )
        name, member = _CALL_EVENTS[item["type"]]
        place = {"item_id": item["id"], "output_index": index}
        return (
            self._event(
                "output_item.added",
                output_index=index,
                item=item | {member: "", "status": "in_progress"},
            )
            + self._event(f"{name}.delta", **place, delta=item[member])
            + self._event(f"{name}.done", **place, name=item["name"], **{member: item[member]})
            + self._done(item)
        )

    def _done(self, item: Json) -> bytes:
        self._output.append(item)
        return self._event("output_item.done", output_index=len(self._output) - 1, item=item)

    def _call(self, call: ToolCall) -> Json:
        tool = self.request.client_tool(call.name)
        common = {"call_id": call.id, "status": "completed"}
        if tool.kind == "tool_search":
            search = {"execution": "client", "arguments": loads(call.arguments)}
            return {"type": "tool_search_call", "id": new_id("tsc_"), **common, **search}
        common |= present(name=tool.name, namespace=tool.namespace)
        if tool.kind == "custom":
            return {
                "type": "custom_tool_call",
                "id": new_id("ctc_"),
                **common,
                "input": freeform_input(call),
            }
        return {"type": "function_call", "id": new_id("fc_"), **common, "arguments": call.arguments}

    def _ending(self, reply: Reply) -> Json:
        reason = None if reply.refusal else _INCOMPLETE.get(reply.stop)
        ending = {"incomplete_details": reason and {"reason": reason}, "usage": _usage(reply.usage)}
        return self._response("incomplete" if reason else "completed") | ending

    def _response(self, status: str) -> Json:
        options = self.request.options
        return {
            **self._head,
            "status": status,
            "model": options.model,
            "output": self._output,
            "error": None,
            "incomplete_details": None,
            "parallel_tool_calls": options.parallel is not False,
            "tool_choice": options.tool_choice or "auto",
            "tools": [],
        }

    def _event(self, name: str, /, **members: object) -> bytes:
        self._sequence += 1
        kind = f"response.{name}"
        return sse.frame({"type": kind, "sequence_number": self._sequence, **members}, kind)


def _part(kind: str, words: str) -> Json:
    if kind == "text":
        return {"type": "output_text", "text": words, "annotations": []}
    return (
        {"type": "refusal", "refusal": words}
        if kind == "refusal"
        else {"type": "summary_text", "text": words}
    )


def _item(kind: str, id: str, words: str, sealed: str | None = None) -> Json:
    parts = [_part(kind, words)] if words else []
    if kind == "reasoning":
        return {
            "type": "reasoning",
            "id": id,
            "summary": parts,
            "encrypted_content": sealed or provider_state.PREFIX,
        }
    return {
        "type": "message",
        "id": id,
        "role": "assistant",
        "status": "completed",
        "content": parts,
    }


def _usage(usage: Usage) -> Json | None:
    counts = openai_usage(usage, "input_tokens", "output_tokens")
    return counts and counts | {
        "output_tokens_details": {"reasoning_tokens": 0}
    }  # required, and not known
