"""Reading a Chat Completions request, with the other protocols' forms that Cursor mixes in."""

from typing import Any

from toolpost.basics.json_text import Json
from toolpost.basics.messages import Image, Message, Part, Text, ToolCall
from toolpost.protocols import provider_state
from toolpost.protocols.decode_reply import string
from toolpost.protocols.decode_request import (
    ClientTool,
    Request,
    call_arguments,
    each,
    output_format,
    typed,
    untranslatable,
)
from toolpost.protocols.history_repair import RequestError
from toolpost.protocols.messages.decode_request import read_block
from toolpost.protocols.responses.decode_request import ResponsesRequest, read_part

_MESSAGES_BLOCKS = ("tool_use", "tool_result", "image", "document", "redacted_thinking")


class ChatRequest(Request):
    READ = frozenset(
        {"model", "messages", "stream", "stream_options", "tools", "tool_choice", "n", "stop"}
        | {"parallel_tool_calls", "max_tokens", "max_completion_tokens", "temperature", "top_p"}
        | {"response_format", "reasoning_effort", "cache_control", "system"}
    )
    REFUSED = {
        "audio": "only text and calls are answered",
        "functions": "use tools",
        "function_call": "use tool_choice",
        "logprobs": "the reply would have none",
        "web_search_options": "it forces a hosted tool",
    }

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        if (typed(body, "n", int) or 1) > 1:
            raise RequestError(
                "n above 1 cannot be translated to another protocol: it gives one answer."
            )
        each(body, "tools", self._read_tool)
        self.choose(body.get("tool_choice"), _identify)
        self.messages.append(Message("system", tuple(self._content(body.get("system")))))
        each(body, "messages", self._read_message)
        options, stop = self.options, body.get("stop")
        options.parallel = typed(body, "parallel_tool_calls", bool)
        options.max_tokens = typed(body, "max_completion_tokens", int) or typed(
            body, "max_tokens", int
        )
        options.stop = [stop] if isinstance(stop, str) else typed(body, "stop", list)
        options.format = output_format(typed(body, "response_format", dict))
        options.effort = typed(body, "reasoning_effort", str)
        self.wants_usage = _wants_usage(body)

    def _read_tool(self, tool: Json) -> None:
        kind = tool.get("type") or "function"
        if kind not in ("function", "custom"):
            self.drop_hosted(kind)
        elif "input_schema" in tool:
            self.offer(ClientTool(string(tool["name"])), tool, "input_schema")
        else:
            self.offer(_identify(tool), tool | (tool.get(kind) or {}))
            self.flat_custom_tools |= kind == "custom" and kind not in tool

    def _read_message(self, message: Json) -> None:
        role, parts = message["role"], self._content(message.get("content"))
        if role == "tool":
            parts = [self.result(message["tool_call_id"], parts)]
        elif role == "assistant":
            if (message.get("function_call") or {}).get("name"):
                raise untranslatable("function_call")
            if refusal := message.get("refusal"):
                parts += self._content(refusal)
            for call in message.get("tool_calls") or ():
                parts.append(self._call(call))
                if extra := call.get("extra_content"):
                    parts += provider_state.carrier(extra.get("toolpost"))
        elif role not in ("system", "developer", "user"):
            raise RequestError(f"The role {str(role)[:80]!r} cannot be translated.")
        if message.get("name") and role != "tool":
            self.dropped.add("messages.name")
        if parts and "cache_control" in message:
            self.marks.note(parts[-1], message)
        self.messages.append(Message(role, tuple(parts)))

    def _call(self, call: Json) -> ToolCall:
        tool = _identify(call)
        given = call[tool.kind]
        may_be_custom = self.flat_custom_tools and tool.kind == "function"
        if may_be_custom and self.client_tool(tool.name).kind == "custom":
            tool, given = self.client_tool(tool.name), {"input": given.get("arguments")}
        return ToolCall(string(call.get("id")), self.name(tool), call_arguments(given, tool))

    def _content(self, content: Any) -> list[Part]:
        if isinstance(content, str):
            return [Text(content)]
        parts: list[Part] = []
        for members in content or ():
            if read := self._part(members):
                self.marks.note(read[-1], members)
            parts += read
        return parts

    def _part(self, part: Json) -> list[Part]:
        kind = part["type"]
        if kind == "image_url":
            return [Image(part[kind] if isinstance(part[kind], str) else part[kind]["url"])]
        if kind == "file":
            return [read_part(part[kind] | {"type": "input_file"})]
        if kind == "thinking":
            return []
        if kind in _MESSAGES_BLOCKS:
            return read_block(self, part)
        return [read_part(part)]


class ResponsesBodyRequest(ResponsesRequest):
    """A whole Responses body on the Chat route. It is answered in Chat's form."""

    READ = ResponsesRequest.READ | {"stream_options"}

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        self.wants_usage = _wants_usage(body)
        self.flat_custom_tools = True


def _wants_usage(body: Json) -> bool:
    return bool((typed(body, "stream_options", dict) or {}).get("include_usage"))


def _identify(entry: Json) -> ClientTool:
    """A tool, a call or a forced choice. Its name is one level down, or else beside its type."""
    kind = entry.get("type") or "function"
    if kind == "tool":
        kind = "function"
    if kind not in ("function", "custom"):
        return ClientTool(kind, kind="hosted")
    return ClientTool(string((entry.get(kind) or entry)["name"]), kind=kind)
