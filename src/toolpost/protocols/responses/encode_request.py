"""Writing a Responses request."""

from toolpost.basics.json_text import Json
from toolpost.basics.messages import (
    Attachment,
    Content,
    File,
    Format,
    Message,
    Opaque,
    Options,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from toolpost.protocols import documents
from toolpost.protocols.encode_request import RequestEncoder, flagged, object_schema, present

WITHOUT_REASONING = ("gpt-3", "gpt-4", "chatgpt")  # they refuse a request for encrypted reasoning
_LEAST_MAX_TOKENS = 16


class ResponsesRequestEncoder(RequestEncoder):
    CALL_IDS = r"(?s).{1,64}"

    def cap(self, options: Options) -> int | None:
        return options.max_tokens and max(options.max_tokens, _LEAST_MAX_TOKENS)

    def unsent(self, options: Options) -> list[str]:
        return ["stop"] if options.stop else []

    def body(self, options: Options) -> Json:
        body = present(
            model=options.model,
            instructions=self._instructions() or None,
            input=self.items,
            stream=options.stream,
            store=False,
            include=None
            if options.model.startswith(WITHOUT_REASONING)
            else ["reasoning.encrypted_content"],
            max_output_tokens=self.cap(options),
            temperature=options.temperature,
            top_p=options.top_p,
            text=options.format and {"format": _format(options.format)},
            reasoning=options.effort and {"effort": options.effort},
        )
        if options.tools:
            forced = options.forced_tool and {"type": "function", "name": options.forced_tool}
            body["tools"] = self._offered(
                [s for s in options.tools if s.name not in self._brought], _tool
            )
            body |= present(
                tool_choice=forced or options.tool_choice, parallel_tool_calls=options.parallel
            )
        return body

    def _add_input(self, message: Message) -> None:
        content = [_content(part) for part in message.parts if isinstance(part, Content)]
        self.items.append({"type": "message", "role": message.role, "content": content})

    def _add_assistant(self, message: Message, own: bool) -> None:
        # An item's id ties it to the reasoning before it, so ids go back only if all of that can.
        keep_ids = all(
            part.native.get("encrypted_content")
            for part in message.parts
            if isinstance(part, Reasoning)
        )
        items: list[Json] = []
        for part in message.parts:
            if isinstance(part, Attachment | ToolResult):
                continue
            native = dict(part.native) if own and part.native else {}
            if not keep_ids:
                native.pop("id", None)
            if isinstance(part, ToolCall):
                call = {
                    "call_id": self._label(part, own),
                    "name": part.name,
                    "arguments": part.arguments,
                }
                items.append({"type": "function_call", **call, **native})
            elif isinstance(part, Text) and part.text:
                issued = {
                    "content": [{"type": "output_text", "text": part.text, "annotations": []}],
                    "status": "completed",
                }
                content = issued if "id" in native else {"content": part.text}
                items.append({"type": "message", "role": "assistant", **content, **native})
            elif native and (
                isinstance(part, Opaque) or native.get("encrypted_content") or native.get("content")
            ):
                items.append(native)
        # Reasoning is refused without the item that it leads to.
        while items and items[-1].get("type") == "reasoning":
            items.pop()
        self.items += items

    def _add_results(self, results: list[tuple[str, ToolResult]]) -> None:
        for label, result in results:
            text = flagged(result)
            output: object = text
            if result.images:
                words = [_content(Text(text))] if text else []
                output = [*words, *map(_content, result.images)]
            self.items.append({"type": "function_call_output", "call_id": label, "output": output})
        known = set(self._brought)
        found = {
            spec.name: spec for _, result in results for spec in self._tools_brought_by(result)
        }
        if tools := [_tool(spec) for name, spec in found.items() if name not in known]:
            self.items.append({"type": "additional_tools", "role": "developer", "tools": tools})


def _content(part: Content) -> Json:
    if isinstance(part, Text):
        return {"type": "input_text", "text": part.text}
    if isinstance(part, File):
        if link := documents.link_of(part):
            return {"type": "input_file", "file_url": link}
        name, data = documents.file_name(part), documents.data_url(part)
        return {"type": "input_file", "filename": name, "file_data": data}
    return {"type": "input_image", "image_url": part.url, "detail": "auto"}


def _tool(tool: ToolSpec) -> Json:
    # Left out, `strict` means true here, and the model then fills optional fields with blanks.
    return present(
        type="function",
        name=tool.name,
        description=tool.description or None,
        parameters=object_schema(tool.schema),
        strict=tool.strict,
    )


def _format(form: Format) -> Json:
    if form.schema is None:
        return {"type": "json_object"}
    return present(
        type="json_schema",
        name=form.name,
        description=form.description,
        schema=form.schema,
        strict=bool(form.strict),
    )
