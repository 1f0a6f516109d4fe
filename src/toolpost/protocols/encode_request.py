"""What the three request writers share: a dialect, and a history that is encoded once."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from msgspec import Raw, Struct

from toolpost.basics.json_text import Json, digest, dumps
from toolpost.basics.messages import (
    Attachment,
    File,
    Message,
    Options,
    Part,
    Role,
    Text,
    ToolCall,
    ToolResult,
    ToolSpec,
)
from toolpost.protocols import documents, think_tags
from toolpost.protocols.prompt_caching import Marks

_SAYS_ERROR = re.compile(r"\s*\w{0,40}error\s?[:：]", re.IGNORECASE)


class Dialect(Struct, frozen=True):
    """How one endpoint departs from its protocol."""

    origin: str = ""
    max_tokens_field: str = "max_tokens"  # Chat: or max_completion_tokens
    call_ids: str | None = None  # a pattern, where the protocol's own rule is too loose
    # Chat: a member that every assistant message needs; "" sends none.
    reasoning_field: str | None = None
    foreign_signature: str | None = None  # Chat: Gemini's stand-in for calls that it did not sign
    stream_usage: bool = True  # Chat: whether stream_options is accepted
    developer_role: bool = False
    # The role of a system message after the conversation's start.
    inline_system: Literal["keep", "user"] | None = None
    cache: bool = True  # whether to ask for prompt caching, where it must be asked for
    cached_models: tuple[str, ...] = ()  # Chat: prefixes of the names that take cache_control
    document_part: Literal["file", "image_url", "document_url"] = "file"  # Chat
    deferring_models: str | None = None  # a pattern of those that load tools in mid-conversation
    most_tokens: int | None = None  # the highest output limit that it takes
    refused: frozenset[str] = frozenset()  # what `downgrades` has found that it does not take


class RequestEncoder(ABC):
    """A conversation in one endpoint's wire form. It only grows, so turns keep their bytes."""

    CALL_IDS: str
    INLINE_SYSTEM: Literal["keep", "user"] = "keep"
    OPEN_ITEMS = 1  # the last stays open, since a message may yet join it

    def __init__(self, dialect: Dialect, marks: Marks | None = None) -> None:
        self.dialect = dialect
        self.marks = marks if marks and dialect.cache else Marks()
        self.held: set[str] = set()  # what the request holds that an endpoint might refuse
        self.dropped: set[str] = set()
        self.length = 0
        self.system: list[Text] = []
        self.items: list[Any] = []  # objects, and before them the bytes of those that are settled
        self._settled = 0
        self._specs: list[ToolSpec] = []
        self._tools: list[Any] = []  # as `items`
        self._is_legal = re.compile(dialect.call_ids or self.CALL_IDS).fullmatch
        self._used: set[str] = set()
        self._open: list[str] = []
        self._found: dict[str, ToolSpec] = {}  # that a result can bring
        self._brought: set[str] = set()

    @abstractmethod
    def body(self, options: Options) -> Json: ...

    @abstractmethod
    def _add_input(self, message: Message) -> None: ...

    @abstractmethod
    def _add_assistant(self, message: Message, own: bool) -> None: ...

    @abstractmethod
    def _add_results(self, results: list[tuple[str, ToolResult]]) -> None: ...

    def cap(self, options: Options) -> int | None:
        """The output limit that is sent."""
        return options.max_tokens

    def unsent(self, options: Options) -> list[str]:
        """The options that this protocol has no place for."""
        return []

    def expect(self, options: Options) -> None:
        """Before messages are added: note the tools that they may bring, if the model can."""
        pattern = self.dialect.deferring_models
        if pattern and re.match(pattern, options.model):
            found = (spec for spec in options.tools if spec.was_found)
            self._found = {spec.name: spec for spec in found if spec.name != options.forced_tool}

    def _tools_brought_by(self, result: ToolResult) -> list[ToolSpec]:
        specs = [self._found[name] for name in result.tools if name in self._found]
        self._brought.update(spec.name for spec in specs)
        return specs

    def add(self, message: Message) -> None:
        """Add the next message. Results must follow their calls, in the same order."""
        self.length += 1
        if message.role == "assistant":
            self._open = []
            own = message.origin == self.dialect.origin
            self._add_assistant(self._with_thoughts(message) if own else message, own)
        elif message.role == "tool":
            self._add_results(self._labelled(message))
        elif message.role == "user" or self.items:
            parts = [self._input(part) for part in message.parts]
            self._add_input(Message(self._input_role(message.role), tuple(parts)))
        else:
            self.system += [
                part for part in message.parts if isinstance(part, Text) and part.text.strip()
            ]

    def settle(self) -> None:
        """Encode the items and tools once, for all later requests. The last may get a mark."""
        fresh = slice(self._settled, max(0, len(self.items) - self.OPEN_ITEMS))
        self.items[fresh] = [Raw(dumps(item)) for item in self.items[fresh]]
        self._settled = fresh.stop
        if self._tools and isinstance(self._tools[0], dict):
            self._tools[:-1] = [Raw(dumps(tool)) for tool in self._tools[:-1]]

    def _offered(self, specs: list[ToolSpec], write: Callable[[ToolSpec], Json]) -> list[Any]:
        """The tools in wire form, which are written anew only when they change."""
        if specs != self._specs:
            self._specs, self._tools = list(specs), list(map(write, specs))
        return self._tools

    def _instructions(self) -> str:
        return "\n\n".join([part.text for part in self.system])

    def _input_role(self, role: Role) -> Role:
        if role == "user" or (self.dialect.inline_system or self.INLINE_SYSTEM) == "user":
            return "user"
        self.held.add("late_system")
        return role if self.dialect.developer_role else "system"

    def _takes(self, file: File) -> bool:
        """Whether the protocol has a place for this document."""
        return True

    def _input(self, part: Part) -> Part:
        """An attachment in the form that the endpoint reads, or else a note that it is missing."""
        if not isinstance(part, Attachment):
            return part
        sent = documents.simplest(part)
        if not isinstance(sent, Text):
            kind = "documents" if isinstance(sent, File) else "images"
            if kind in self.dialect.refused or (isinstance(sent, File) and not self._takes(sent)):
                self.dropped.add(kind)
                sent = documents.left_out(sent)
            else:
                self.held.add(kind)
        self.marks.share(part, sent)
        return sent

    def _labelled(self, message: Message) -> list[tuple[str, ToolResult]]:
        """Each result in the form that is sent, with the label of its call."""
        results = []
        for label, part in zip(self._open, message.parts, strict=True):
            if isinstance(part, ToolResult):
                results.append((label, self._with_attachments(part) if part.images else part))
        return results

    def _with_attachments(self, result: ToolResult) -> ToolResult:
        parts = [self._input(attachment) for attachment in result.images]
        texts = [result.text, *(part.text for part in parts if isinstance(part, Text))]
        attachments = tuple([part for part in parts if isinstance(part, Attachment)])
        sent = ToolResult(result.id, "\n".join(filter(None, texts)), attachments, result.is_error)
        self.marks.share(result, sent)
        return sent

    def _with_thoughts(self, message: Message) -> Message:
        if self.dialect.reasoning_field != "":
            return think_tags.rejoined(message)
        parts = [part for part in message.parts if not think_tags.is_inline(part)]
        return Message(message.role, tuple(parts), message.origin)

    def _label(self, call: ToolCall, own: bool) -> str:
        """The call's id on this wire: legal there, unused so far, and the same every time."""
        label = call.id
        if not (own or self._is_legal(label)):
            label = ""
        while not label or label in self._used:
            # Nine letters and digits pass everywhere.
            label = digest(call.id, label, len(self._used))[:9]
        self._used.add(label)
        self._open.append(label)
        return label


def legal_name(name: str) -> str:
    """A tool name that every provider takes. One that changes gets a hash, to stay distinct."""
    legal = re.sub(r"[^A-Za-z0-9_-]", "_", name)
    return (
        name if legal == name and 0 < len(name) <= 64 else f"{legal[:55]}_{digest(ascii(name))[:8]}"
    )


def flagged(result: ToolResult) -> str:
    """A result's text for a protocol that has no error flag."""
    if result.is_error and not _SAYS_ERROR.match(result.text):
        return f"Error: {result.text}"
    return result.text


def present(**members: object) -> Json:
    return {name: value for name, value in members.items() if value is not None}


def object_schema(schema: Json) -> Json:
    """Providers refuse a schema that does not say that it is an object with properties."""
    if schema.get("type") == "object" and "properties" in schema:
        return schema
    return {**schema, "type": "object", "properties": schema.get("properties", {})}
