"""All that the server takes from a chat request: a new message, and decisions."""

import base64
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, StrictError, loads_unique
from toolpost.basics.messages import Attachment, File, Image
from toolpost.machine.access import validate_name
from toolpost.machine.calls.transitions import CallState
from toolpost.service.schemas import MAX_PROMPT_LENGTH

T = TypeVar("T")

MAX_ANSWERS = 200


@dataclass(frozen=True)
class Said:
    """A user's message, under the client's own id."""

    id: str
    content: list[str | Attachment]
    again: bool = False  # another reply is wanted, though the message is the same

    def __post_init__(self) -> None:
        validate_name(self.id, "A message's id")
        if len(self.text) > MAX_PROMPT_LENGTH:
            raise UsageError(f"A message can have {MAX_PROMPT_LENGTH} characters at most.")

    @property
    def text(self) -> str:
        return "".join(item for item in self.content if isinstance(item, str))


@dataclass(frozen=True)
class Answer:
    """A decision on one request for approval."""

    approval_id: str
    approved: bool
    reason: str | None = None
    arguments: Json | None = None

    @property
    def call_id(self) -> str:
        return self.approval_id.partition(".")[0]

    @property
    def version(self) -> int:
        suffix = self.approval_id.partition(".")[2] or "1"
        return int(suffix) if suffix.isdecimal() and len(suffix) < 9 else 0


def approval_id(call: CallState) -> str:
    """A call that is asked about again gets a new id, so an old answer does not count for it."""
    return call.id if call.version == 1 else f"{call.id}.{call.version}"


@dataclass(frozen=True)
class Ask:
    conversation: str
    said: Said | None
    answers: list[Answer]

    def __post_init__(self) -> None:
        validate_name(self.conversation, "A conversation's id")
        if len(self.answers) > MAX_ANSWERS:
            raise UsageError(f"A request can hold {MAX_ANSWERS} decisions at most.")


def parse(body: bytes, kind: type[T], what: str) -> T:
    try:
        value = loads_unique(body)
    except StrictError as error:
        raise UsageError(f"The body is ambiguous, since {error}.") from None
    except (ValueError, RecursionError):
        raise UsageError("The body is not JSON.") from None
    return convert(value, kind, what)


def convert(value: object, kind: type[T], what: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise UsageError(f"This is not {what}: {str(error)[:200]}.") from None


def attachment(url: str, media_type: str, name: str | None = None) -> Attachment:
    """The server fetches nothing: a link to an image goes to the provider as it is."""
    if media_type.startswith("image/"):
        if not url.startswith(("https://", "data:")):
            raise UsageError("An image must be an https: or data: URL.")
        return Image(url)
    header, _, data = url.partition(",")
    if not (header.startswith("data:") and header.endswith(";base64")):
        raise UsageError("A document must be sent in the message, as base64.")
    try:
        content = base64.b64decode(data, validate=True)
    except ValueError:
        raise UsageError("A document's data is not base64.") from None
    return File(content, media_type, name)
