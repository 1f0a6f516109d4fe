"""What the three reply readers share: framing, assembling calls, and judging the ending."""

import re
from abc import ABC, abstractmethod
from codecs import BOM_UTF8
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from typing import Any, Literal

from toolpost.basics.json_text import (
    Json,
    escape_lone_surrogates,
    fix_surrogates,
    is_json,
    loads,
    loads_exact,
    to_text,
)
from toolpost.basics.messages import (
    UNKNOWN_USAGE,
    Message,
    Part,
    Reply,
    Stop,
    Text,
    ToolCall,
    Usage,
)
from toolpost.protocols import sse, think_tags
from toolpost.protocols.error_patterns import INTERRUPTIONS
from toolpost.protocols.errors import (
    HTML_PAGE,
    ProtocolError,
    ProviderError,
    from_document,
    reports_failure,
)

Piece = think_tags.Piece

MAX_REPLY_SIZE = 64 * 2**20
MAX_PARTS = 10_000

# Every stop reason that we know. Any other runs nothing.
STOPS: dict[str, Stop] = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos", "completed"), "end"),
    **dict.fromkeys(("tool_calls", "tool_call", "tool_use", "function_call"), "calls"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), "length"),
    "model_context_window_exceeded": "length",
    **dict.fromkeys(("content_filter", "refusal", "sensitive"), "refusal"),
    **dict.fromkeys(("SAFETY", "PROHIBITED_CONTENT", "RECITATION", "BLOCKLIST", "SPII"), "refusal"),
    **dict.fromkeys(("guardrail_intervened", "content_filtered"), "refusal"),
    "pause_turn": "pause",
}

HIDDEN_TRUNCATION = "truncation reported as success"
CALL_AS_PROSE = "a call written as prose"
_CALL_MARKUP = re.compile(
    r"<tool_call>|<function_calls>|<function=|<invoke name=|\[TOOL_CALLS\]"
    r"|<\|tool_calls?_(section_)?begin\|>"
    r"|<\uff5c+DSML\uff5c|<\uff5ctool\u2581calls?\u2581begin|<\|python_tag\|>"
)
_ERROR_KINDS = ("error", "response.error", "response.failed")
# What a document of the wrong shape makes the readers raise.
MISSHAPEN = (ValueError, TypeError, AttributeError, LookupError, RecursionError, OverflowError)


def string(value: object) -> str:
    """A member that should be text. Null and absent are the same as empty."""
    if isinstance(value, str):
        return value
    if value is None:
        return ""
    raise TypeError("not a string")


def is_interruption(reason: str) -> bool:
    """Gemini's reasons may come after a prefix, as in "function_call_filter: REASON"."""
    return reason.rpartition(":")[2].strip().lower() in INTERRUPTIONS


def count(value: object) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**40 else None


def tier_of(name: object) -> str:
    is_special = isinstance(name, str) and name not in ("default", "auto", "standard")
    return fix_surrogates(str(name)[:32]) if is_special else ""


def openai_usage(usage: Json, inputs: str, outputs: str, tier: object = None) -> Usage:
    details = usage.get(f"{inputs}_details") or {}
    read = (
        details.get("cached_tokens")
        or usage.get("prompt_cache_hit_tokens")
        or usage.get("cached_tokens")
    )
    written = details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens")
    read = read or usage.get("cache_read_input_tokens") or usage.get("num_cached_tokens")
    given, made = count(usage.get(inputs)), count(usage.get(outputs))
    unlisted = (
        0
        if given is None or made is None
        else max(0, (count(usage.get("total_tokens")) or 0) - given - made)
    )
    return Usage(given, made, count(read) or 0, count(written) or 0, unlisted, 0, tier_of(tier))


class PartialCall:
    """A call whose pieces are still arriving."""

    def __init__(self, id: str = "", name: str = "", native: Json | None = None) -> None:
        self.id = id
        self.name = name
        self.native = native
        self.fragments: list[str] = []
        self.echoes: PartialCall | None = None  # the call before it, if this may be that one again
        self._looks_left = 32  # each look parses all fragments, so their number is bounded

    def is_whole(self) -> bool:
        if (
            not self.fragments
            or not self._looks_left
            or not self.fragments[-1].rstrip().endswith("}")
        ):
            return False
        self._looks_left -= 1
        return is_json(self.arguments(set()))

    def arguments(self, quirks: set[str]) -> str:
        """The plain join if that is JSON. Only otherwise, the readings that providers need."""
        joined = escape_lone_surrogates("".join(self.fragments))
        if len(self.fragments) > 1 and not is_json(joined):
            for reading in map(escape_lone_surrogates, _other_readings(self.fragments)):
                if is_json(reading):
                    quirks.add("arguments repeated or cumulative")
                    return reading
        return joined


def _other_readings(fragments: list[str]) -> Iterator[str]:
    if fragments[0].strip() == "{}":  # a placeholder
        fragments = fragments[1:]
        yield "".join(fragments)
    if all(later.startswith(earlier) for earlier, later in pairwise(fragments)):
        yield fragments[-1]
    if fragments[-1] == "".join(fragments[:-1]):
        yield fragments[-1]
    if fragments[0] == "".join(fragments[1:]):
        yield fragments[0]


class ReplyDecoder(ABC):
    """Reads one reply, streamed or whole, whichever the bytes turn out to be."""

    # Gateways add Chat's sentinel to the other protocols, where it is no ending.
    ENDS_WITH_DONE = False

    def __init__(self, origin: str | None = None, cap: int | None = None) -> None:
        self.ended = False  # the terminal event has come
        self.raw_stop = ""
        self.usage = UNKNOWN_USAGE
        self.word_bytes = 0  # of its text, reasoning and arguments so far
        self.refusal = ""
        self.quirks: set[str] = set()
        self.streamed = False
        self.shown_is_final = False  # text that was shown can no longer turn out to be reasoning
        self._origin = origin
        self._cap = cap
        self._start = bytearray()  # the whole body, unless it is a stream
        self._is_whole = False
        self._is_watching = False
        self._parser = sse.Parser()
        self._pieces: list[Piece] = []
        self._shown = {"text": 0, "reasoning": 0}
        self._splitter = think_tags.Splitter()
        self._half = ""
        self._size = 0

    @abstractmethod
    def _read_whole(self, document: Json) -> None: ...

    @abstractmethod
    def _read_event(self, event: Json, name: bytes, data: bytes) -> None: ...

    @abstractmethod
    def _parts(self) -> list[Part]: ...

    def feed(self, chunk: bytes) -> list[Piece]:
        """Take the next bytes, and give the text and reasoning in them."""
        if not self.streamed:
            chunk = self._sniff(chunk)
        try:
            for name, data in self._parser.feed(chunk):
                self._dispatch(name, data)
        except MISSHAPEN:
            raise ProtocolError("an event of the stream is malformed") from None
        pieces, self._pieces = self._pieces, []
        return pieces

    def watch(self, chunk: bytes) -> None:
        """As `feed`, for a stream that is passed on. Its client may read what we cannot."""
        self.streamed = self._is_watching = True
        for name, data in self._parser.feed(chunk):
            try:
                self._dispatch(name, data)
            except (ProtocolError, *MISSHAPEN):
                self._grow(0)  # only a reply that is too large is still a failure

    def finish(self) -> tuple[list[Piece], Reply]:
        """The reply, after any of its text and reasoning that `feed` has not given."""
        try:
            if self.streamed:
                self.close_stream()
            elif self._is_whole:
                document = loads_exact(bytes(self._start).removeprefix(BOM_UTF8))
                if isinstance(document, dict) and reports_failure(document):
                    raise from_document(document)
                self._read_whole(document)
            else:
                raise ProtocolError("it is empty")
            self._raise_if_interrupted()
            lone_closing = not (self.shown_is_final and self._shown["text"])
            reply = self._judge(think_tags.separated(self._parts(), lone_closing))
        except MISSHAPEN:
            raise ProtocolError("it is cut short or malformed") from None
        rest: list[Piece] = [
            ("reasoning", reply.message.reasoning[self._shown["reasoning"] :]),
            ("text", reply.message.text[self._shown["text"] :]),
        ]
        return self._pieces + [piece for piece in rest if piece[1]], reply

    def _raise_if_interrupted(self) -> None:
        if is_interruption(self.raw_stop):
            problem = f"The provider gave up on the reply, with the reason {self.raw_stop!r}."
            raise ProviderError(problem, 503, "interrupted")

    def _sniff(self, chunk: bytes) -> bytes:
        """Servers mislabel content, so the first character tells a stream from a whole reply."""
        self._start += chunk
        if len(self._start) > MAX_REPLY_SIZE:
            raise ProtocolError(f"it is larger than {MAX_REPLY_SIZE >> 20} MiB")
        if self._is_whole or not chunk.strip() or BOM_UTF8.startswith(self._start):
            return b""
        start = bytes(self._start).removeprefix(BOM_UTF8)
        first = start.lstrip()[:1]
        if first == b"<":
            raise ProtocolError(
                "it is an HTML page, so base_url is probably not the API's address", HTML_PAGE
            )
        self._is_whole = first in (b"{", b"[")
        self.streamed = bool(first) and not self._is_whole
        return start if self.streamed else b""

    def _dispatch(self, name: bytes, data: bytes) -> None:
        if self.ended or not data:
            return
        if data.startswith(b"[DONE]"):
            self.ended = self.ENDS_WITH_DONE
        elif name == b"error":
            text = data.decode(errors="replace")
            raise from_document(loads(text) if is_json(text) else text)
        elif name != b"ping":
            event = loads(data)
            kind = event.get("type") or event.get("object")
            unusual = kind is None or "base_resp" in event
            if kind in _ERROR_KINDS or event.get("error") or (unusual and reports_failure(event)):
                if kind == "response.failed":
                    self._read_event(event, name, data)  # it holds usage too
                raise from_document(event)
            self._read_event(event, name, data)

    def close_stream(self) -> None:
        """Raise unless the stream reached its stop signal."""
        for name, data in self._parser.close():
            with suppress(*MISSHAPEN):  # half an event
                self._dispatch(name, data)
        if not (self.raw_stop or self.ended):
            raise ProtocolError("the stream ended before the reply did")

    def _show(self, kind: Literal["text", "reasoning"], text: str) -> None:
        self._count_words(text)
        if self._is_watching:
            return
        # JavaScript servers cut between the halves of a surrogate pair.
        if self._half or not text.isascii():
            text, self._half = self._half + text, ""
            if "\ud800" <= text[-1:] <= "\udbff":
                text, self._half = text[:-1], text[-1]
            text = fix_surrogates(text)
        pieces = self._splitter.feed(text) if kind == "text" else [(kind, text)]
        for piece in pieces:
            if piece[1]:
                self._shown[piece[0]] += len(piece[1])
                self._pieces.append(piece)

    def _count_words(self, text: str) -> None:
        self.word_bytes += len(text) if text.isascii() else len(text.encode(errors="replace"))
        self._grow(len(text))

    def _grow(self, size: int) -> None:
        self._size += size
        if self._size > MAX_REPLY_SIZE:
            raise ProtocolError(f"it is larger than {MAX_REPLY_SIZE >> 20} MiB")

    def _count_part(self) -> None:
        self._grow(MAX_REPLY_SIZE // MAX_PARTS)

    def _add_arguments(self, draft: PartialCall, fragment: Any) -> None:
        if not isinstance(fragment, str) and fragment is not None:
            fragment = to_text(fragment)
        if fragment:
            self._count_words(fragment)
            draft.fragments.append(fragment)

    def _note_stop(self, reason: object) -> None:
        """A later reason replaces only a good one: `stop` after `length` is still `length`."""
        if reason and (not self.raw_stop or STOPS.get(self.raw_stop) in ("end", "calls")):
            self.raw_stop = fix_surrogates(string(reason))[:100]

    def _resume_calls(self) -> None:
        """More of a call came after a good stop reason, so that reason was not the ending."""
        if STOPS.get(self.raw_stop) in ("end", "calls"):
            self.raw_stop = ""

    def _call(self, draft: PartialCall) -> ToolCall:
        return ToolCall(
            fix_surrogates(draft.id),
            fix_surrogates(draft.name),
            draft.arguments(self.quirks),
            draft.native,
        )

    def _judge(self, parts: list[Part]) -> Reply:
        calls = [part for part in parts if isinstance(part, ToolCall)]
        stop = self._stop(calls)
        if stop == "calls":
            if not all(call.name for call in calls):
                raise ProtocolError("a call has no name")
            parts = [_with_empty_arguments(part) for part in parts]
        if len({call.id for call in calls} - {""}) < len(calls):
            self.quirks.add("call ids empty or repeated")
        if not calls and any(
            isinstance(part, Text) and _CALL_MARKUP.search(part.text) for part in parts
        ):
            self.quirks.add(CALL_AS_PROSE)
        message = Message("assistant", tuple(parts), self._origin)
        return Reply(
            message,
            stop,
            self.raw_stop,
            self.usage,
            fix_surrogates(self.refusal),
            frozenset(self.quirks),
        )

    def _stop(self, calls: list[ToolCall]) -> Stop:
        if not self.raw_stop:
            self.quirks.add("no stop reason")
            if not all(is_json(call.arguments) for call in calls):
                raise ProtocolError("it has no stop reason, and a call's arguments are unfinished")
        stop = STOPS.get(self.raw_stop or "stop", "unknown")
        if self.raw_stop.startswith("content_filter:"):  # Gemini adds its own reason
            stop = "refusal"
        if stop not in ("end", "calls"):
            return stop
        spent = self.usage.output_tokens or 0
        # Some providers count reasoning outside the cap, so text alone is suspect only when it
        # ends just on it.
        if self._cap and (spent >= self._cap if calls else spent == self._cap):
            self.quirks.add(HIDDEN_TRUNCATION)
            return "length"
        if self.refusal:
            return "refusal"
        if calls:
            return "calls"
        return "missing_calls" if stop == "calls" else "end"


def _with_empty_arguments(part: Part) -> Part:
    if (
        isinstance(part, ToolCall)
        and len(part.arguments) < 16
        and part.arguments.strip() in ("", "null")
    ):
        return ToolCall(part.id, part.name, "{}", part.native)
    return part
