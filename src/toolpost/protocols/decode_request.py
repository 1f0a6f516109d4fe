"""What the request readers share: the neutral request, its tools' names, and what was dropped."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from toolpost.basics.json_text import Json, to_text
from toolpost.basics.messages import (
    Attachment,
    Format,
    Message,
    Options,
    Part,
    Text,
    ToolResult,
    ToolSpec,
)
from toolpost.protocols import provider_state
from toolpost.protocols.decode_reply import MISSHAPEN, string
from toolpost.protocols.encode_request import legal_name
from toolpost.protocols.history_repair import RequestError, repair_history
from toolpost.protocols.prompt_caching import Marks

T = TypeVar("T")

_FREEFORM = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ClientTool(Struct, frozen=True):
    """A tool as the client knows it."""

    name: str
    namespace: str | None = None
    kind: str = "function"  # or "custom", which takes raw text, or "tool_search"


class Request:
    """A client's request, in neutral form."""

    READ: frozenset[str] = frozenset()  # the members that are translated
    REFUSED: Mapping[str, str] = {}  # those that would change the meaning, with the reason

    def __init__(self, body: Json) -> None:
        self.options = Options(string(body.get("model")), bool(body.get("stream")))
        self.options.temperature = typed(body, "temperature", float)
        self.options.top_p = typed(body, "top_p", float)
        self.messages: list[Message] = []
        self.dropped: set[str] = set()
        self.wants_usage = True
        self.flat_custom_tools = False  # Cursor's, which reads their calls as functions' calls
        self.marks = Marks()
        self.marks.whole = typed(body, "cache_control", dict)
        self._hosted: list[str] = []
        self._account(body)
        self._offered: dict[str, ToolSpec] = {}
        self._deferred: set[str] = set()  # until a result brings them
        self._found: dict[str, None] = {}
        self._just_found: list[str] = []  # by the result that is being read
        self._upstream_names: dict[ClientTool, str] = {}
        self._client_tools: dict[str, ClientTool] = {}

    def name(self, tool: ClientTool) -> str:
        """The flat, legal name that the upstream sees."""
        if (name := self._upstream_names.get(tool)) is None:
            name = legal_name(f"{tool.namespace}__{tool.name}" if tool.namespace else tool.name)
            while name in self._client_tools:
                name = legal_name(f"{name}.")
            self._upstream_names[tool], self._client_tools[name] = name, tool
        return name

    def client_tool(self, name: str) -> ClientTool:
        return self._client_tools.get(name) or ClientTool(name)

    def offer(self, tool: ClientTool, definition: Json, schema: str = "parameters") -> None:
        if not tool.name:
            raise RequestError("A tool has no name.")
        description = string(definition.get("description"))
        parameters = typed(definition, schema, dict) or {}
        if tool.kind == "custom":
            form = definition.get("format") or {}
            grammar = (form.get("grammar") or form).get("definition")
            description += "\n\nPut the raw text in `input`." + (
                f" Its grammar:\n{grammar}" if grammar else ""
            )
            parameters = _FREEFORM
        name = self.name(tool)
        self._offered[name] = ToolSpec(
            name, description, parameters, definition.get("strict") is True
        )
        if definition.get("defer_loading"):
            self._deferred.add(name)
        self.marks.note(name, definition)  # the name outlives changes to the tool

    def find(self, tool: ClientTool) -> None:
        """The next result makes this deferred tool available."""
        self._just_found.append(self.name(tool))
        self.show(tool)

    def show(self, tool: ClientTool) -> None:
        """A deferred tool is available from here on, with no result to bring it."""
        self._found[self.name(tool)] = None

    def _in_sight(self) -> list[ToolSpec]:
        """A hosted search cannot be translated, so without it every tool is shown."""
        if any("tool_search" in str(kind) for kind in self._hosted):
            return list(self._offered.values())
        hidden = self._deferred - {self.options.forced_tool}
        shown = [spec for name, spec in self._offered.items() if name not in hidden]
        found = [
            self._offered[name] for name in self._found if name in hidden and name in self._offered
        ]
        return shown + [replace(spec, was_found=True) for spec in found] or list(
            self._offered.values()
        )

    def drop_hosted(self, kind: str) -> None:
        self.dropped.add(f"tools.{kind}")
        self._hosted.append(kind)

    def result(self, id: object, parts: list[Part], is_error: bool = False) -> ToolResult:
        texts, attachments = [], []
        for part in parts:
            if isinstance(part, Text):
                texts.append(part.text)
            elif isinstance(part, Attachment):
                attachments.append(part)
        found, self._just_found = tuple(self._just_found), []
        result = ToolResult(string(id), "\n".join(texts), tuple(attachments), is_error, found)
        self.marks.move(parts, result)
        return result

    def force(self, tool: ClientTool) -> None:
        if self.name(tool) not in self._offered:
            raise RequestError(
                f"tool_choice forces {tool.name!r}, which is a hosted tool or not among the tools."
            )
        self.options.forced_tool = self.name(tool)

    def choose(self, choice: Any, identify: Callable[[Json], ClientTool]) -> None:
        """Read the `tool_choice` of either OpenAI protocol."""
        if isinstance(choice, dict) and choice.get("type") in ("auto", "none", "required", "any"):
            choice = choice["type"]  # Cursor's form
        choice = "required" if choice == "any" else choice  # Mistral's word
        if choice in (None, "auto", "none", "required"):
            self.options.tool_choice = choice
        elif not isinstance(choice, dict):
            raise RequestError("tool_choice must be auto, none, required or an object.")
        elif choice.get("type") == "allowed_tools":
            choice = choice.get("allowed_tools") or choice
            allowed = {self.name(identify(tool)) for tool in choice["tools"]}
            self._offered = {name: spec for name, spec in self._offered.items() if name in allowed}
            self.choose(string(choice.get("mode")) or "auto", identify)
        else:
            self.force(identify(choice))

    def _account(self, body: Json) -> None:
        """Refuse members that would change the meaning, and note each that is not translated."""
        for name, value in body.items():
            if name in self.REFUSED and (value or (name, value) == ("web_search_options", {})):
                raise RequestError(
                    f"{name} cannot be translated to another protocol: {self.REFUSED[name]}."
                )
            if name not in self.READ and value not in (None, [], {}):
                self.dropped.add(name)

    def close(self) -> None:
        self.options.tools = self._in_sight()
        if not self._offered and self.options.tool_choice == "required":
            raise RequestError(
                "tool_choice requires a call, but no tool is left: "
                "hosted tools cannot be translated."
            )
        if self._hosted and not self._offered and self.options.tool_choice != "none":
            # The model would answer from memory, and the client would show that as the tool's work.
            raise RequestError(
                f"The request's only tools are hosted ones ({str(self._hosted[0])[:80]}), "
                "which this model's upstream cannot run."
            )
        self.messages = [
            provider_state.unseal(m) if m.role == "assistant" else m
            for m in repair_history(self.messages)
        ]
        if not self.messages:
            raise RequestError("The request has no messages.")


def typed(members: Json, name: str, kind: type[T]) -> T | None:
    value = members.get(name)
    if value is None or (isinstance(value, (int, float) if kind is float else kind)):
        return value  # type: ignore[return-value]
    raise RequestError(f"{name} must be of type {kind.__name__}.")


def each(members: Json, name: str, read: Callable[[Any], None]) -> None:
    """Read every item of a list, naming the one that is malformed."""
    for index, item in enumerate(typed(members, name, list) or ()):
        try:
            read(item)
        except MISSHAPEN:
            raise RequestError(f"{name}[{index}] is malformed.") from None


def untranslatable(kind: object) -> RequestError:
    return RequestError(
        f"Content of type {str(kind)[:80]!r} cannot be translated to another protocol."
    )


def call_arguments(call: Json, tool: ClientTool) -> str:
    if tool.kind == "custom":
        return to_text({"input": string(call.get("input"))})
    arguments = call.get("arguments") or "{}"
    return arguments if isinstance(arguments, str) else to_text(arguments)


def output_format(form: Json | None) -> Format | None:
    if not form or form.get("type") == "text":
        return None
    if form.get("type") == "json_object":
        return Format()
    if form.get("type") != "json_schema":
        raise RequestError(
            f"The output format {str(form.get('type'))[:80]!r} cannot be translated."
        )
    form = form.get("json_schema") or form
    name = string(form.get("name")) or "output"
    return Format(
        typed(form, "schema", dict) or {},
        name,
        typed(form, "strict", bool),
        form.get("description"),
    )
