"""Writing a Chat Completions request."""

from toolpost.basics.json_text import Json
from toolpost.basics.messages import (
    Content,
    File,
    Format,
    Message,
    Opaque,
    Options,
    Part,
    Reasoning,
    Text,
    ToolResult,
    ToolSpec,
)
from toolpost.protocols import documents
from toolpost.protocols.encode_request import (
    Dialect,
    RequestEncoder,
    flagged,
    object_schema,
    present,
)
from toolpost.protocols.prompt_caching import DEFAULT_MARK


class ChatRequestEncoder(RequestEncoder):
    CALL_IDS = r"(?s).{1,40}"

    # The endpoint has sent reasoning_content, so it wants the member on every later turn.
    _thinks = False

    def body(self, options: Options) -> Json:
        system = [{"role": "system", "content": self._instructions()}] if self.system else []
        body = present(
            model=options.model,
            messages=system + self.items,
            stream=options.stream,
            stream_options={"include_usage": True}
            if options.stream and self.dialect.stream_usage
            else None,
            temperature=options.temperature,
            top_p=options.top_p,
            stop=options.stop,
            response_format=options.format and _format(options.format),
            reasoning_effort=options.effort,
            **{self.dialect.max_tokens_field: options.max_tokens},
        )
        if options.tools:
            forced = options.forced_tool and {
                "type": "function",
                "function": {"name": options.forced_tool},
            }
            body["tools"] = self._offered(options.tools, _tool)
            body |= present(
                tool_choice=forced or options.tool_choice, parallel_tool_calls=options.parallel
            )
        if self.dialect.cache and options.model.startswith(self.dialect.cached_models):
            body["cache_control"] = self.marks.whole or DEFAULT_MARK
            self.held.add("cache_control")
        return body

    def _takes(self, file: File) -> bool:
        return documents.link_of(file) is None

    def _add_input(self, message: Message) -> None:
        parts = [part for part in message.parts if isinstance(part, Content)]
        # Chat templates that refuse a late system message also insist that roles alternate.
        joins = self.dialect.inline_system == "user" and self.items
        if joins and self.items[-1]["role"] == "user":
            self.items.pop()
            parts = self._last_input + parts
        self._last_input: list[Content] = parts
        texts = [part.text for part in parts if isinstance(part, Text)]
        content: object = "\n\n".join(texts)
        if len(texts) < len(parts):
            content = [_content(part, self.dialect) for part in parts]
        self.items.append({"role": message.role, "content": content})

    def _add_assistant(self, message: Message, own: bool) -> None:
        text = message.text
        calls: list[Json] = []
        for call in message.calls:
            function = {"name": call.name, "arguments": call.arguments}
            calls.append({"id": self._label(call, own), "type": "function", "function": function})
            if own and call.native:
                calls[-1]["extra_content"] = call.native
        if not (text or calls):
            return
        item: Json = {"role": "assistant", "content": text or None}
        if calls:
            item["tool_calls"] = calls
            if self.dialect.foreign_signature and not own:
                calls[0]["extra_content"] = {
                    "google": {"thought_signature": self.dialect.foreign_signature}
                }
        if own and self.dialect.reasoning_field != "":
            for part in message.parts:
                self._replay(part, item)
        self._thinks = self._thinks or "reasoning_content" in item
        if required := self.dialect.reasoning_field or (self._thinks and "reasoning_content"):
            item.setdefault(required, "")
        self.items.append(item)

    def _replay(self, part: Part, item: Json) -> None:
        if isinstance(part, Opaque):
            item |= {
                name: part.native[name]
                for name in ("reasoning_details", "extra_content")
                if name in part.native
            }
        elif isinstance(part, Reasoning):
            field = self.dialect.reasoning_field or part.native.get("field")
            if field == "content":  # Mistral's thinking chunks
                answer = [{"type": "text", "text": item["content"]}] if item["content"] else []
                item["content"] = [
                    {"type": "thinking", "thinking": [{"type": "text", "text": part.text}]},
                    *answer,
                ]
            elif field:
                item[field] = part.text

    def _add_results(self, results: list[tuple[str, ToolResult]]) -> None:
        attached: list[Part] = []
        for label, result in results:
            text = flagged(result)
            if result.images:  # a tool message holds text alone
                has_file = any(isinstance(part, File) for part in result.images)
                kind = "document" if has_file else "image"
                text = text or f"The result is the {kind} in the next message."
                heading = Text(f"{kind.title()} from the result of call {label}:")
                attached += [heading, *result.images]
            self.items.append({"role": "tool", "tool_call_id": label, "content": text})
        if attached:
            self._add_input(Message("user", tuple(attached)))


def _content(part: Content, dialect: Dialect) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if not isinstance(part, File):
        return {"type": "image_url", "image_url": {"url": part.url}}
    url = documents.data_url(part)
    forms = {
        "file": {"filename": documents.file_name(part), "file_data": url},
        "image_url": {"url": url},
        "document_url": url,
    }
    return {"type": dialect.document_part, dialect.document_part: forms[dialect.document_part]}


def _tool(tool: ToolSpec) -> Json:
    function = present(
        name=tool.name,
        description=tool.description or None,
        parameters=object_schema(tool.schema),
        strict=tool.strict or None,
    )
    return {"type": "function", "function": function}


def _format(form: Format) -> Json:
    if form.schema is None:
        return {"type": "json_object"}
    schema = present(
        name=form.name, description=form.description, schema=form.schema, strict=form.strict
    )
    return {"type": "json_schema", "json_schema": schema}
