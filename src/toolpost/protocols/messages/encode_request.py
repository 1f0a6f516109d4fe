"""Writing a Messages request."""

from collections import Counter
from typing import TypeGuard

from msgspec import Raw

from toolpost.basics.json_text import Json, is_json
from toolpost.basics.messages import (
    Attachment,
    File,
    Message,
    Opaque,
    Options,
    Reasoning,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
    inline_data,
)
from toolpost.protocols import documents
from toolpost.protocols.encode_request import RequestEncoder, object_schema, present
from toolpost.protocols.prompt_caching import THINKING, with_breakpoints

VERSION = "2023-06-01"
DEFAULT_MAX_TOKENS = 8192  # the protocol requires a limit

_EFFORTS = {"minimal": "low", "none": None}
_COMBINATORS = ("anyOf", "oneOf", "allOf")


class MessagesRequestEncoder(RequestEncoder):
    CALL_IDS = r"[A-Za-z0-9_-]{1,64}"
    INLINE_SYSTEM = "user"  # only the newest models take a system role, and only in some places
    OPEN_ITEMS = 3  # breakpoints go on copies of these

    def cap(self, options: Options) -> int:
        return options.max_tokens or DEFAULT_MAX_TOKENS

    def unsent(self, options: Options) -> list[str]:
        unsent = []
        if (options.temperature or 0) > 1:
            unsent.append("temperature_above_1")
        if options.temperature is not None and options.top_p is not None:
            unsent.append("top_p")
        if options.effort == "none":
            unsent.append("reasoning_effort")
        return unsent

    def body(self, options: Options) -> Json:
        system, form = self.system, options.format
        if form and form.schema is None:  # there is no JSON mode without a schema
            system = [*system, Text("Answer with one JSON object and nothing else.")]
        config = present(
            format={"type": "json_schema", "schema": form.schema}
            if form and form.schema is not None
            else None,
            effort=options.effort and _EFFORTS.get(options.effort, options.effort),
        )
        body = present(
            model=options.model,
            max_tokens=self.cap(options),
            system=self._system(system) or None,
            messages=self.items,
            stream=options.stream,
            temperature=options.temperature and min(options.temperature, 1),
            top_p=options.top_p if options.temperature is None else None,  # never both
            stop_sequences=options.stop,
            output_config=config or None,
        )
        if options.tools:
            # Deferred ones are no part of the cached prefix, and the last tool may need a mark.
            specs = sorted(options.tools, key=lambda spec: spec.name not in self._brought)
            tools = self._offered(specs, self._definition)
            body |= present(tools=tools, tool_choice=_choice(options))
        if not self.dialect.cache:
            return body
        self.held.add("cache_control")
        if self.marks.whole:
            self.held.add("own_marks")
            return body | {"cache_control": self.marks.whole}
        return body if "own_marks" in self.held else with_breakpoints(body)

    def _definition(self, spec: ToolSpec) -> Json:
        if spec.name in self._brought:
            return _tool(spec) | {"defer_loading": True}
        return self._marked(_tool(spec), spec.name)

    def _system(self, texts: list[Text]) -> object:
        if not self.dialect.cache:
            return "\n\n".join([part.text for part in texts])
        return [self._marked(_block(part), part) for part in texts]

    def _marked(self, block: Json, owner: object) -> Json:
        """The block, with the breakpoint that the client put on it, if any."""
        if mark := self.marks.on(owner):
            self.held.add("own_marks")
            return block | {"cache_control": mark}
        return block

    def _takes(self, file: File) -> bool:
        return documents.media_type(file) in (documents.PDF, documents.LINK)

    def _add_input(self, message: Message) -> None:
        blocks = [
            self._marked(_block(part), part)
            for part in message.parts
            if isinstance(part, Attachment) or _has_words(part)
        ]
        self._append(message.role if message.role == "user" else "system", blocks)

    def _add_assistant(self, message: Message, own: bool) -> None:
        blocks: list[Json] = []
        for part in message.parts:
            if isinstance(part, ToolCall):
                label = self._label(part, own)
                use = {"type": "tool_use", "id": label, "name": part.name, "input": _input(part)}
                if own and part.native:
                    use |= part.native
                blocks.append(self._marked(use, part))
            elif _has_words(part):
                blocks.append(self._marked(_block(part), part))
            elif own and isinstance(part, Reasoning):
                blocks.append({"type": "thinking", "thinking": part.text, **part.native})
            elif own and isinstance(part, Opaque):
                blocks.append(part.native)
        only_thinks = not self._open and all(block.get("type") in THINKING for block in blocks)
        if not only_thinks:
            self._append("assistant", blocks)

    def _add_results(self, results: list[tuple[str, ToolResult]]) -> None:
        blocks = []
        for label, result in results:
            content: object = result.text or ("Failed." if result.is_error else "")
            if result.images:
                words = [_block(Text(result.text))] if result.text.strip() else []
                content = [*words, *map(_block, result.images)]
            if result.tools and (
                found := self._tools_brought_by(result)
            ):  # and no text beside them
                content = [{"type": "tool_reference", "tool_name": spec.name} for spec in found]
            block: Json = {"type": "tool_result", "tool_use_id": label, "content": content}
            if result.is_error:
                block["is_error"] = True
            blocks.append(self._marked(block, result))
        self._append("user", blocks)

    def _append(self, role: str, blocks: list[Json]) -> None:
        if not blocks:
            return
        # Compatible servers insist that roles alternate.
        if self.items and self.items[-1]["role"] == role:
            earlier = self.items.pop()["content"]
            earlier = [{"type": "text", "text": earlier}] if isinstance(earlier, str) else earlier
            earlier += blocks
            blocks = earlier
        content: object = blocks
        may_be_plain = not self.dialect.cache and role != "assistant"  # only blocks hold marks
        if may_be_plain and len(blocks) == 1 and blocks[0]["type"] == "text":
            content = blocks[0]["text"]
        self.items.append({"role": role, "content": content})


def _has_words(part: object) -> TypeGuard[Text]:
    return isinstance(part, Text) and bool(part.text) and not part.text.isspace()


def _block(part: Text | Attachment) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, File):
        if link := documents.link_of(part):
            source = {"type": "url", "url": link}
        else:
            data = documents.encoded(part)
            source = {"type": "base64", "media_type": documents.PDF, "data": data}
        return present(type="document", source=source, title=part.name or None)
    if inline := inline_data(part):
        return {
            "type": "image",
            "source": {"type": "base64", "media_type": inline[0], "data": inline[1]},
        }
    return {"type": "image", "source": {"type": "url", "url": part.url}}


def _input(call: ToolCall) -> object:
    if call.arguments.lstrip().startswith("{") and is_json(call.arguments):
        return Raw(call.arguments)
    # From an imported history: the protocol allows only an object.
    return {"unparsed_arguments": call.arguments}


def _tool(tool: ToolSpec) -> Json:
    schema = tool.schema
    if any(word in schema for word in _COMBINATORS):
        schema = _flattened(schema)
    return present(
        name=tool.name,
        description=tool.description or None,
        input_schema=object_schema(schema),
        strict=tool.strict or None,
    )


def _flattened(schema: Json) -> Json:
    """Combinators are refused at the root. This copy allows a little more than the original."""
    flat = {key: value for key, value in schema.items() if key not in _COMBINATORS}
    forms: dict[str, list[object]] = {}
    required = list(schema.get("required", ()))
    for word in _COMBINATORS:
        branches = [_resolved(branch, schema) for branch in schema.get(word, ())]
        for branch in branches:
            for name, form in branch.get("properties", {}).items():
                forms.setdefault(name, []).append(form)
        needs = Counter(name for branch in branches for name in branch.get("required", ()))
        required += [
            name for name, count in needs.items() if word == "allOf" or count == len(branches)
        ]
    properties = {
        name: same[0] if same.count(same[0]) == len(same) else {"anyOf": same}
        for name, same in forms.items()
    }
    flat["properties"] = properties | schema.get("properties", {})
    return flat | present(required=list(dict.fromkeys(required)) or None)


def _resolved(branch: object, root: Json) -> Json:
    if not isinstance(branch, dict):
        return {}
    section, _, name = str(branch.get("$ref", "")).removeprefix("#/").partition("/")
    found: Json = root.get(section, {}).get(name, branch)
    return found


def _choice(options: Options) -> Json | None:
    if options.tool_choice == "none":
        return {"type": "none"}
    serial = None if options.parallel is None else not options.parallel
    if options.forced_tool:
        return present(type="tool", name=options.forced_tool, disable_parallel_tool_use=serial)
    if options.tool_choice is None and serial is None:
        return None
    return present(
        type="any" if options.tool_choice == "required" else "auto",
        disable_parallel_tool_use=serial,
    )
