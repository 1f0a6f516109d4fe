"""Reasoning that a server leaves at the start of the text, between tags such as <think>."""

import re
from typing import Literal

from toolpost.basics.messages import Message, Part, Reasoning, Text

Piece = tuple[Literal["text", "reasoning"], str]

# Not <thinking>, which applications ask for in their prompts and parse themselves.
_TAGS = {
    "<think>": "</think>",
    "<thought>": "</thought>",  # Gemini, Gemma
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Magistral
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi
}
_MOST_BLANKS = 32
_OPENING = re.compile(rf"\s{{0,{_MOST_BLANKS}}}({'|'.join(map(re.escape, _TAGS))})")
# Some chat templates write the opening tag into the prompt, so the reply holds only this.
_LONE_CLOSING = "\n</think>\n"


class Splitter:
    """Tells reasoning from text as they stream. What may be part of a tag is held back."""

    def __init__(self) -> None:
        self._place: Literal["start", "thought", "gap", "answer"] = "start"
        self._held = ""
        self._closing = ""

    def feed(self, text: str) -> list[Piece]:
        if self._place == "answer":
            return [("text", text)]
        text, self._held = self._held + text, ""
        if self._place == "start":
            return self._start(text)
        if self._place == "thought":
            return self._thought(text)
        if answer := text.lstrip():
            self._place = "answer"
            return [("text", answer)]
        return []

    def _start(self, text: str) -> list[Piece]:
        if opening := _OPENING.match(text):
            self._place, self._closing = "thought", _TAGS[opening[1]]
            return self._thought(text[opening.end() :])
        words = text.lstrip()
        if len(text) - len(words) <= _MOST_BLANKS and any(tag.startswith(words) for tag in _TAGS):
            self._held = text
            return []
        self._place = "answer"
        return [("text", text)]

    def _thought(self, text: str) -> list[Piece]:
        thought, closed, rest = text.partition(self._closing)
        if closed:
            self._place = "gap"
            return [("reasoning", thought), *self.feed(rest)]
        start = text.rfind(self._closing[0])
        if start >= 0 and self._closing.startswith(text[start:]):
            thought, self._held = text[:start], text[start:]
        return [("reasoning", thought)]


def separated(parts: list[Part], lone_closing: bool) -> list[Part]:
    """The parts of a reply, with the first text's leading thought as reasoning."""
    result: list[Part] = []
    first, in_gap = True, False
    for part in parts:
        if not isinstance(part, Text):
            result.append(part)
            continue
        text = part.text
        if first and (found := _split(text, lone_closing)):
            thought, text = found
            result.append(thought)
            in_gap = True
        if in_gap:
            text = text.lstrip()
        if text:
            result.append(Text(text, part.native))
            in_gap = False
        first = False
    return result


def _split(text: str, lone_closing: bool) -> tuple[Reasoning, str] | None:
    if opening := _OPENING.match(text):
        before = opening[0]
        thought, closing, rest = text[opening.end() :].partition(_TAGS[opening[1]])
    else:
        before = ""
        thought, closing, rest = text.partition(_LONE_CLOSING)
        is_quoted = "<think>" in thought or thought.count("```") % 2
        if not (lone_closing and closing) or is_quoted:
            return None
    answer = rest.lstrip()
    after = closing + rest.removesuffix(answer)
    return Reasoning(thought, {"between": [before, after]}), answer


def is_inline(part: Part) -> bool:
    return isinstance(part, Reasoning) and "between" in part.native


def rejoined(message: Message) -> Message:
    """The message as its model wrote it, which is how such models want it back."""
    parts = list(message.parts)
    for index, part in enumerate(parts):
        if isinstance(part, Reasoning) and is_inline(part):
            before, after = part.native["between"]
            written = before + part.text + after
            following = parts[index + 1 : index + 2]
            if following and isinstance(answer := following[0], Text):
                parts[index : index + 2] = [Text(written + answer.text, answer.native)]
            else:
                parts[index] = Text(written)
            return Message(message.role, tuple(parts), message.origin)
    return message
