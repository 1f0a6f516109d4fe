"""The neutral model of a conversation, which every protocol is read into and written from."""

import base64
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Literal, Self

from msgspec import Struct

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json
from toolpost.basics.text import estimate_tokens

Role = Literal["system", "developer", "user", "assistant", "tool"]
ProtocolName = Literal["chat", "messages", "responses"]

_MESSAGE_TOKENS = 8  # its role and its framing
_ATTACHMENT_TOKENS = 1500


class _Part(Struct, frozen=True, omit_defaults=True, tag_field="type"):
    """A part's `native` is what only its provider understands. It goes back there alone."""


class Text(_Part, frozen=True, tag="text"):
    text: str
    native: Json | None = None


class Image(_Part, frozen=True, tag="image"):
    """An image, for a prompt or a tool's result: an `https:` or `data:` URL."""

    url: str

    def __post_init__(self) -> None:
        if not isinstance(self.url, str) or not self.url.startswith(
            ("https://", "http://", "data:")
        ):
            raise UsageError(
                "Image takes an https: or data: URL. "
                "Use Image.from_file or Image.from_bytes otherwise."
            )

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str) -> Self:
        return cls(f"data:{media_type};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_file(cls, path: str | PathLike[str]) -> Self:
        kind = Path(path).suffix.lower().removeprefix(".").replace("jpg", "jpeg")
        if kind not in ("png", "jpeg", "gif", "webp"):
            raise UsageError(
                f"{path} is not a .png, .jpg, .gif or .webp file, which is what providers read."
            )
        return cls.from_bytes(Path(path).read_bytes(), f"image/{kind}")


def inline_data(image: Image) -> tuple[str, str] | None:
    """The media type and base64 text of an image that is not a link."""
    if not image.url.startswith("data:"):
        return None
    header, _, data = image.url.partition(",")
    return header[5:].partition(";")[0], data


class File(_Part, frozen=True, tag="file"):
    """A document such as a PDF, for a prompt or a tool's result."""

    data: bytes
    media_type: str
    name: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.data, bytes):
            raise UsageError("File takes the document's bytes, such as Path(...).read_bytes().")
        if not (isinstance(self.media_type, str) and "/" in self.media_type):
            raise UsageError('File needs a media type, such as "application/pdf".')


Attachment = Image | File
Content = Text | Attachment


class ToolCall(_Part, frozen=True, tag="tool_call"):
    id: str  # the provider's label, not an identity
    name: str
    arguments: str  # JSON text
    native: Json | None = None


class ToolResult(_Part, frozen=True, tag="tool_result"):
    id: str
    text: str
    images: tuple[Attachment, ...] = ()  # documents too: journals store them under this name
    is_error: bool = False
    tools: tuple[str, ...] = ()  # the deferred ones that it makes available


class Reasoning(_Part, frozen=True, tag="reasoning"):
    text: str
    native: Json


class Opaque(_Part, frozen=True, tag="opaque"):
    """Something that the provider did on its own side, such as a hosted tool's call and result."""

    native: Json


Part = Text | Image | File | ToolCall | ToolResult | Reasoning | Opaque


class Message(Struct, frozen=True, omit_defaults=True):
    """One turn. A `tool` message holds the results of all calls of the turn before it."""

    role: Role
    parts: tuple[Part, ...]
    origin: str | None = None  # the endpoint and model that wrote it

    @property
    def text(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def reasoning(self) -> str:
        return "".join([part.text for part in self.parts if isinstance(part, Reasoning)])

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self.parts if isinstance(part, ToolCall)]

    @property
    def results(self) -> list[ToolResult]:
        return [part for part in self.parts if isinstance(part, ToolResult)]


def text_message(role: Role, text: str) -> Message:
    return Message(role, (Text(text),))


def size_of(messages: Sequence[Message]) -> int:
    """An estimate, in tokens."""
    return sum(_MESSAGE_TOKENS + sum(map(size_of_part, message.parts)) for message in messages)


def size_of_part(part: Part) -> int:
    match part:
        case Text() | Reasoning():
            return estimate_tokens(part.text)
        case ToolCall():
            return _MESSAGE_TOKENS + estimate_tokens(part.name + part.arguments)
        case ToolResult():
            attached = _ATTACHMENT_TOKENS * len(part.images)
            return _MESSAGE_TOKENS + estimate_tokens(part.text) + attached
    return _ATTACHMENT_TOKENS


class Usage(Struct, frozen=True, omit_defaults=True):
    """Token counts. `input_tokens` includes cache reads and writes. None is unknown, not zero."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    # Reasoning that some providers bill as output, but report only in their total.
    unlisted_tokens: int = 0
    cache_write_1h_tokens: int = 0  # those of the cache writes that are kept for an hour
    tier: str = ""  # of one reply, where its provider names one that has prices of its own

    @property
    def total_tokens(self) -> int | None:
        return _add(_add(self.input_tokens, self.output_tokens), self.unlisted_tokens)

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            _add(self.input_tokens, other.input_tokens),
            _add(self.output_tokens, other.output_tokens),
            self.cache_read_tokens + other.cache_read_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.unlisted_tokens + other.unlisted_tokens,
            self.cache_write_1h_tokens + other.cache_write_1h_tokens,
        )


def _add(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b


UNKNOWN_USAGE = Usage()
NO_USAGE = Usage(0, 0)

# Calls may run only under "calls". "missing_calls" is a reply that announced calls and held none.
Stop = Literal["end", "calls", "missing_calls", "length", "refusal", "pause", "unknown"]


class Reply(Struct, frozen=True):
    message: Message
    stop: Stop
    raw_stop: str = ""
    usage: Usage = UNKNOWN_USAGE
    refusal: str = ""
    quirks: frozenset[str] = frozenset()


class ToolSpec(Struct, frozen=True, omit_defaults=True):
    name: str
    description: str
    schema: Json
    strict: bool = False
    was_found: bool = False  # by a search, whose result can bring it in place of the request's head


class Format(Struct, frozen=True):
    """Structured output: any JSON object if there is no schema."""

    schema: Json | None = None
    name: str = "output"
    strict: bool | None = None
    description: str | None = None


class Options(Struct):
    """All of a request but its messages. None is never sent."""

    model: str
    stream: bool = False
    tools: list[ToolSpec] = []
    tool_choice: Literal["auto", "none", "required"] | None = None
    forced_tool: str | None = None
    parallel: bool | None = None
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    stop: list[str] | None = None
    format: Format | None = None
    effort: str | None = None
