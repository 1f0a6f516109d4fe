"""Reading a Messages request."""

from typing import Any

from toolpost.basics.json_text import Json, to_text
from toolpost.basics.messages import Image, Message, Part, Text, ToolCall
from toolpost.protocols import documents, provider_state
from toolpost.protocols.decode_reply import string
from toolpost.protocols.decode_request import (
    ClientTool,
    Request,
    each,
    output_format,
    typed,
    untranslatable,
)
from toolpost.protocols.history_repair import RequestError

# What hosted tools left in the history, and markers for tools that are offered anyway.
_HOSTED = ("server_tool_use", "mcp_tool_use", "tool_addition")


class MessagesRequest(Request):
    READ = frozenset(
        {"model", "messages", "system", "stream", "tools", "tool_choice", "max_tokens"}
        | {"temperature", "top_p", "stop_sequences", "thinking", "output_config", "output_format"}
        | {"cache_control"}
    )
    REFUSED = {"container": "it names state that Anthropic keeps"}

    def __init__(self, body: Json) -> None:
        super().__init__(body)
        each(body, "tools", self._read_tool)
        self._read_choice(typed(body, "tool_choice", dict) or {})
        self.messages.append(Message("system", tuple(read_content(self, body.get("system")))))
        each(body, "messages", self._read_message)
        options, config = self.options, typed(body, "output_config", dict) or {}
        options.max_tokens = typed(body, "max_tokens", int)
        options.stop = typed(body, "stop_sequences", list)
        options.format = output_format(
            typed(config, "format", dict) or typed(body, "output_format", dict)
        )
        options.effort = self._effort(
            typed(config, "effort", str), typed(body, "thinking", dict) or {}
        )
        if self.messages[-1].role == "assistant":  # other protocols take it as a finished turn
            self.dropped.add("prefill")
        if options.max_tokens == 0:
            raise RequestError(
                "max_tokens of 0 cannot be translated to another protocol: it only warms a cache."
            )

    def _effort(self, effort: str | None, thinking: Json) -> str | None:
        if effort:
            return effort
        if budget := typed(thinking, "budget_tokens", int):
            return "low" if budget < 4096 else "medium" if budget < 16384 else "high"
        if thinking:
            self.dropped.add("thinking")
        return None

    def _read_tool(self, tool: Json) -> None:
        if tool.get("type") in (None, "custom"):
            self.offer(ClientTool(string(tool["name"])), tool, "input_schema")
            self.dropped.update({"input_examples"} & tool.keys())
        else:
            self.drop_hosted(tool["type"])

    def _read_choice(self, choice: Json) -> None:
        if choice.get("type") == "tool":
            self.force(ClientTool(string(choice["name"])))
        elif choice:
            self.options.tool_choice = "required" if choice["type"] == "any" else choice["type"]
            if self.options.tool_choice not in ("auto", "none", "required"):
                raise RequestError("tool_choice.type must be auto, any, tool or none.")
        if "disable_parallel_tool_use" in choice:
            self.options.parallel = not choice["disable_parallel_tool_use"]

    def _read_message(self, message: Json) -> None:
        if message["role"] not in ("user", "assistant", "system"):
            raise RequestError(f"The role {str(message['role'])[:80]!r} cannot be translated.")
        parts = read_content(self, message["content"])
        self.messages.append(Message(message["role"], tuple(parts)))


def read_content(request: Request, content: Any) -> list[Part]:
    if isinstance(content, str):
        return [Text(content)]
    parts: list[Part] = []
    for block in content or ():
        read = read_block(request, block)
        if read and "cache_control" in block:
            request.marks.note(read[-1], block)
        parts += read
    return parts


def read_block(request: Request, block: Json) -> list[Part]:
    kind = block["type"]
    if kind == "text":
        return [Text(string(block["text"]))]
    if kind == "tool_use":
        name = request.name(ClientTool(string(block["name"])))
        id = provider_state.unwrap_id(string(block["id"]))
        return [ToolCall(id, name, to_text(block.get("input") or {}))]
    if kind == "tool_result":
        failed = bool(block.get("is_error")) or block.get("status") == "failed"
        id = provider_state.unwrap_id(string(block["tool_use_id"]))
        return [request.result(id, read_content(request, block.get("content")), failed)]
    if kind in ("thinking", "redacted_thinking"):
        if not (carried := provider_state.carrier(block.get("signature") or block.get("data"))):
            request.dropped.add("foreign_reasoning")
        return carried
    if kind == "tool_addition" and (added := (block.get("tool") or block).get("name")):
        request.show(ClientTool(string(added)))
    if kind in _HOSTED or kind.endswith("_tool_result"):
        request.dropped.add(f"content.{kind}")
        return []
    if kind == "tool_reference":
        request.find(tool := ClientTool(string(block["tool_name"])))
        return [Text(f"The tool {request.name(tool)} is available.")]
    return _media(request, block)


def _media(request: Request, block: Json) -> list[Part]:
    kind, origin = block["type"], block.get("source") or {}
    title = string(block.get("title")) or None
    request.dropped.update(f"{kind}.{name}" for name in ("citations", "context") if block.get(name))
    match kind, origin.get("type"):
        case "image", "base64":
            return [Image(f"data:{origin['media_type']};base64,{origin['data']}")]
        case "image", "url":
            return [Image(origin["url"])]
        case "document", "text":
            return [Text(string(origin["data"]))]
        case "document", "content":
            return read_content(request, origin["content"])
        case "document", "base64":
            return [documents.decoded(origin["data"], origin.get("media_type"), title)]
        case "document", "url":
            return [documents.linked(origin["url"], title)]
    raise untranslatable(f"{kind} ({origin['type']})" if origin else kind)
