"""Reading a Chat Completions reply."""

from typing import Any

from toolpost.basics.json_text import Json, fix_surrogates, loads_exact, to_text
from toolpost.basics.messages import Opaque, Part, Reasoning, Text
from toolpost.protocols.chat.call_fragments import Calls
from toolpost.protocols.decode_reply import (
    STOPS,
    PartialCall,
    ReplyDecoder,
    is_interruption,
    openai_usage,
    string,
)
from toolpost.protocols.errors import ProtocolError, from_document

_REASONING_FIELDS = ("reasoning_content", "reasoning")
_GOOD = ("end", "calls")


class ChatReplyDecoder(ReplyDecoder):
    ENDS_WITH_DONE = True

    def __init__(self, origin: str | None = None, cap: int | None = None) -> None:
        super().__init__(origin, cap)
        self._calls = Calls(self.quirks)
        self._text: list[str] = []
        self._refusal: list[str] = []
        self._thoughts: dict[str, list[str]] = {}  # by the member that they came in
        self._details: list[tuple[Json, list[str]]] = []
        self._extra: Any = None

    def _read_whole(self, document: Json) -> None:
        if isinstance(document, list) or (not document.get("choices") and "message" in document):
            raise from_document(document)
        choice = self._choice(document)
        if choice is None:
            raise ProtocolError("it has no choices")
        # Gemini sends no message with a reason that reports a failure or a filter.
        if choice.get("message") or STOPS.get(choice.get("finish_reason") or "stop") in _GOOD:
            self._read_delta(choice["message"], whole=True)
        self._read_finish(choice)

    def _read_event(self, event: Json, name: bytes, data: bytes) -> None:
        if (choice := self._choice(event)) is None:
            return
        if delta := choice.get("delta"):
            if delta.get("tool_calls") and any(
                _has_object_arguments(call) for call in delta["tool_calls"]
            ):
                delta = (self._choice(loads_exact(data)) or choice)[
                    "delta"
                ]  # the fast parser hides repeated keys
            self._read_delta(delta, whole=False)
        elif choice.get("message") and not (
            any(self._text) or self._calls.drafts
        ):  # a whole reply in one event
            self._read_delta((self._choice(loads_exact(data)) or choice)["message"], whole=True)
        if choice.get("finish_reason"):
            self._read_finish(choice)

    def _read_finish(self, choice: Json) -> None:
        self._note_stop(choice.get("finish_reason"))
        native = str(choice.get("native_finish_reason"))  # OpenRouter
        if native in ("length", "max_tokens", "max_output_tokens", "MAX_TOKENS"):
            self._note_stop("length")
        elif is_interruption(native):
            self._note_stop(native)
        if choice.get("usage"):  # Moonshot
            self.usage = openai_usage(choice["usage"], "prompt_tokens", "completion_tokens")

    def _choice(self, document: Json) -> Json | None:
        if usage := document.get("usage") or (
            "x_groq" in document and (document["x_groq"] or {}).get("usage")
        ):
            tier = document.get("service_tier")
            self.usage = openai_usage(usage, "prompt_tokens", "completion_tokens", tier)
        if document.get("error") or document.get("detail"):
            raise from_document(document)
        choices: list[Json] = document.get("choices") or []
        for choice in choices:
            if choice.get("index"):  # only the first of several answers is read
                continue
            if choice.get("error"):
                raise from_document(choice)
            return choice
        return None

    def _read_delta(self, delta: Json, whole: bool) -> None:
        content = delta.get("content")
        if len(delta) > 1 or content is None:
            self._read_reasoning(delta)
            self._read_calls(delta, whole)
            if refusal := delta.get("refusal"):
                self._grow(len(refusal))
                self._refusal.append(refusal)
        if isinstance(content, list):
            for chunk in content:
                if chunk.get("type") == "thinking":
                    self._think(
                        "content",
                        "".join([string(piece.get("text")) for piece in chunk["thinking"]]),
                    )
                else:
                    self._say(string(chunk.get("text")))
        elif content is not None:
            self._say(content if isinstance(content, str) else to_text(content))

    def _say(self, text: str) -> None:
        self._text.append(text)
        self._show("text", text)

    def _think(self, field: str, text: str) -> None:
        if text and not any(self._thoughts.values()):
            self._thoughts = {field: []}
        if next(iter(self._thoughts), field) == field:  # some send the same words in two members
            self._thoughts.setdefault(field, []).extend([text] if text else [])
            self._show("reasoning", text)

    def _read_reasoning(self, delta: Json) -> None:
        for field in _REASONING_FIELDS:
            if isinstance(text := delta.get(field), str) and (text or field == "reasoning_content"):
                self._think(field, text)
        for detail in delta.get("reasoning_details") or ():
            self._add_detail(detail)
        self._extra = delta.get("extra_content") or self._extra

    def _add_detail(self, detail: Json) -> None:
        """OpenRouter streams each readable block in pieces, and wants it back whole."""
        member = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(
            detail.get("type", "")
        )
        last = self._details[-1][0] if self._details else {}
        same = all(last.get(key) == detail.get(key) for key in ("type", "index"))
        if member and same and self.streamed and not last.get("signature"):
            last |= {key: value for key, value in detail.items() if value}
        else:
            self._count_part()
            self._details.append((dict(detail), []))
        if member and detail.get(member):
            self._grow(len(detail[member]))
            self._details[-1][1].append(detail[member])

    def _read_calls(self, delta: Json, whole: bool) -> None:
        calls = delta.get("tool_calls") or ()
        if (
            not calls
            and (old := delta.get("function_call"))
            and (old.get("name") or old.get("arguments"))
        ):
            calls = [{"index": 0, "function": old}]
        for call in calls:
            function = call.get("function") or {}
            id, name, arguments = (
                str(call.get("id") or ""),
                string(function.get("name")),
                function.get("arguments"),
            )
            if not (id or name or arguments or call.get("extra_content")):
                continue
            self._resume_calls()
            before = len(self._calls.drafts)
            if whole:
                self._calls.drafts.append(draft := PartialCall(id, name))
            else:
                draft = self._calls.place(call.get("index"), id, name, arguments)
            if len(self._calls.drafts) > before:
                self._count_part()
            if isinstance(arguments, dict):
                self.quirks.add("arguments sent as an object")
            self._add_arguments(draft, arguments)
            if isinstance(extra := call.get("extra_content"), dict):
                draft.native = extra

    def _parts(self) -> list[Part]:
        self.refusal = "".join(self._refusal)
        parts: list[Part] = [
            Reasoning(fix_surrogates("".join(text)), {"field": field})
            for field, text in self._thoughts.items()
        ]
        if self._details:
            details = [
                detail | {detail["type"].removeprefix("reasoning."): fix_surrogates("".join(text))}
                if text
                else detail
                for detail, text in self._details
            ]
            parts.append(Opaque({"reasoning_details": details}))
        if self._extra:
            parts.append(Opaque({"extra_content": self._extra}))
        if text := fix_surrogates("".join(self._text)):
            parts.append(Text(text))
        return parts + [self._call(draft) for draft in self._calls.finished()]


def _has_object_arguments(call: Json) -> bool:
    return isinstance((call.get("function") or {}).get("arguments"), dict)
