"""Reading a Responses request."""

from collections.abc import Callable
from functools import partial
from typing import Any

from toolpost.basics.json_text import Json
from toolpost.basics.messages import Image, Message, Part, Text, ToolCall, text_message
from toolpost.protocols import documents, provider_state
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

_STATE = "the gateway keeps no state, so send the whole conversation in input"
_HOSTED_ITEMS = {
    *("web_search_call", "file_search_call", "code_interpreter_call", "image_generation_call"),
    *("mcp_call", "mcp_list_tools", "tool_search_call", "tool_search_output"),
}
_SEARCH = ClientTool("tool_search", kind="tool_search")


class ResponsesRequest(Request):
    READ = frozenset(
        {"model", "input", "instructions", "stream", "tools", "tool_choice", "parallel_tool_calls"}
        | {"max_output_tokens", "temperature", "top_p", "text", "reasoning", "include", "store"}
        | {"cache_control"}
    )
    REFUSED = {
        "previous_response_id": _STATE,
        "conversation": _STATE,
        "background": "the gateway keeps no state",
        "prompt": "it names a template that OpenAI keeps",
        "top_logprobs": "the reply would have none",
    }

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        each(body, "tools", self._read_tool)
        if instructions := typed(body, "instructions", str):
            self.messages.append(text_message("system", instructions))
        if isinstance(body.get("input"), str):
            self.messages.append(text_message("user", body["input"]))
        else:
            each(body, "input", self._read_item)
        self.choose(body.get("tool_choice"), _identify)
        options, text, reasoning = (
            self.options,
            typed(body, "text", dict) or {},
            typed(body, "reasoning", dict) or {},
        )
        options.parallel = typed(body, "parallel_tool_calls", bool)
        options.max_tokens = typed(body, "max_output_tokens", int)
        options.format = output_format(typed(text, "format", dict))
        options.effort = typed(reasoning, "effort", str)
        self.dropped.update(
            f"text.{name}" for name, value in text.items() if value and name != "format"
        )
        self.dropped.update(
            f"reasoning.{name}" for name, value in reasoning.items() if value and name != "effort"
        )
        self.dropped.update(
            f"include.{name}" for name in body.get("include") or () if "encrypted" not in name
        )
        self.dropped.update(["store"] if body.get("store") else [])

    def _read_tool(
        self,
        tool: Json,
        namespace: str | None = None,
        bring: Callable[[ClientTool], None] | None = None,
    ) -> None:
        kind = tool["type"]
        if kind in ("function", "custom"):
            known = ClientTool(string(tool["name"]), namespace, kind)
            self.offer(known, tool)
            if bring:
                bring(known)
        elif kind == "namespace":
            for member in tool["tools"]:
                self._read_tool(member, string(tool["name"]), bring)
        elif kind == "tool_search" and tool.get("execution") == "client":
            self.offer(_SEARCH, tool)
        else:
            self.drop_hosted(kind)

    def _read_item(self, item: Json) -> None:
        kind = item.get("type") or "message"
        by_client = item.get("execution") == "client"
        if kind in ("additional_tools", "tool_search_output"):
            each(
                item, "tools", partial(self._read_tool, bring=self.find if by_client else self.show)
            )
        if kind == "message":
            if item["role"] not in ("system", "developer", "user", "assistant"):
                raise RequestError(f"The role {str(item['role'])[:80]!r} cannot be translated.")
            self.messages.append(Message(item["role"], tuple(self._content(item["content"]))))
        elif kind in ("function_call", "custom_tool_call") or (
            kind == "tool_search_call" and by_client
        ):
            tool = _identify(item)
            call = ToolCall(string(item["call_id"]), self.name(tool), call_arguments(item, tool))
            self.messages.append(Message("assistant", (call,)))
        elif kind in ("function_call_output", "custom_tool_call_output"):
            self.messages.append(
                Message("tool", (self.result(item["call_id"], self._content(item["output"])),))
            )
        elif kind == "tool_search_output" and by_client:
            found = ", ".join(string(tool.get("name")) for tool in item["tools"]) or "none"
            self.messages.append(
                Message(
                    "tool", (self.result(item["call_id"], [Text(f"Tools now available: {found}")]),)
                )
            )
        elif kind == "reasoning":
            if carried := provider_state.carrier(item.get("encrypted_content")):
                self.messages.append(Message("assistant", tuple(carried)))
            else:
                self.dropped.add("foreign_reasoning")
        elif kind in _HOSTED_ITEMS:
            self.dropped.add(f"input.{kind}")
        elif kind != "additional_tools":
            raise untranslatable(kind)

    def _content(self, content: Any) -> list[Part]:
        if isinstance(content, str):
            return [Text(content)]
        parts = []
        for members in content:
            parts.append(read_part(members))
            self.marks.note(parts[-1], members)
        return parts


def _identify(entry: Json) -> ClientTool:
    kind = entry["type"].removesuffix("_tool_call").removesuffix("_call")
    if kind not in ("function", "custom"):
        return ClientTool(kind, kind=kind)
    return ClientTool(string(entry["name"]), string(entry.get("namespace")) or None, kind)


def read_part(part: Json) -> Part:
    kind = part["type"]
    if kind in ("input_text", "output_text", "text", "refusal"):
        return Text(string(part["refusal" if kind == "refusal" else "text"]))
    if kind == "input_image" and part.get("image_url"):
        return Image(part["image_url"])
    if kind == "input_file" and (data := part.get("file_data") or part.get("file_url")):
        return documents.decoded(data, None, string(part.get("filename")) or None)
    raise untranslatable(f"{kind} (file_id)" if part.get("file_id") else kind)
