"""Dividing a docstring between a tool's description and its parameters.

Only the list of parameters is taken out. Every other section stays as it was written, since what
a tool returns, refuses or warns of is as much for the model as its first line.
"""

import re
from collections.abc import Collection
from typing import NamedTuple

_TITLES = (
    r"(?:keyword |other )?(?:args|arguments|params|parameters)"
    r"|(?:输入|请求)?参数(?:说明|列表|描述)?|入参|(?:輸入)?參數(?:說明)?"
)
_HEADING = re.compile(rf"[#*【 ]*(?:{_TITLES})[*】 ]*(?:[:：]\**\s*(?P<rest>.*))?", re.IGNORECASE)
_UNDERLINE = re.compile(r"-{3,}|={3,}")
# `name: text`, `name (type): text`, `- name - text`, or NumPy's `first, second : type`.
_ENTRY = re.compile(
    r"(?:[-*•]\s+|\d+[.、]\s*)?[`*]*(?P<names>\w+(?:, ?\w+)*)[`*]*\s*(?:[(（].*?[)）]\s*)?"
    r"(?:(?:[:：]|[-–—]+\s)\s*(?P<text>.*))?"
)
# Sphinx's `:param type name: text`, and Epydoc's `@param name: text`.
_FIELD = re.compile(
    r"[:@](?:param|parameter|arg|argument|key|keyword)\s+(?:[^:：]*\s)?(?P<name>\w+)\s*[:：]"
    r"\s*(?P<text>.*)"
)
_TYPE_FIELD = re.compile(r"[:@](?:type\s+\w+|rtype)\s*[:：].*")


class Documentation(NamedTuple):
    description: str
    parameters: dict[str, str]


def read_docstring(text: str, names: Collection[str]) -> Documentation:
    """Read the Google, NumPy or Sphinx style, in English or Chinese.

    `names` are all of the function's parameters, by which an entry is told from other text.
    """
    reader = _Reader(text, names)
    reader.read()
    description = re.sub(r"\n{3,}", "\n\n", "\n".join(reader.kept)).strip()
    return Documentation(description, reader.parameters)


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


class _Reader:
    def __init__(self, text: str, names: Collection[str]) -> None:
        self._lines = [line.rstrip() for line in text.splitlines()]
        self._names = names
        self._next = 0
        self.kept: list[str] = []
        self.parameters: dict[str, str] = {}

    def read(self) -> None:
        while self._next < len(self._lines):
            line = self._take()
            if heading := _HEADING.fullmatch(line.strip()):
                self._read_section(line, heading["rest"])
            elif field := _FIELD.fullmatch(line.strip()):
                self._describe(field["name"], [field["text"], *self._take_below(line)])
            elif _TYPE_FIELD.fullmatch(line.strip()):
                self._take_below(line)
            else:
                self.kept.append(line)

    def _read_section(self, heading: str, rest: str | None) -> None:
        if rest:  # the first entry shares the heading's line
            entry = _ENTRY.fullmatch(rest)
            if entry is None or not self._is_known(entry):
                self.kept.append(heading)
                return
            self._describe(entry["names"], [entry["text"] or ""])
        start = self._next
        is_numpy = _UNDERLINE.fullmatch(self._peek().strip()) is not None
        if is_numpy:
            self._take_line_of_text()
        entries = 0
        while self._read_entry(heading, is_numpy):
            entries += 1
        if not entries and not rest:
            self._next = start
            self.kept.append(heading)

    def _read_entry(self, heading: str, is_numpy: bool) -> bool:
        """False where the section ends."""
        line = self._peek()
        entry = _ENTRY.fullmatch(line.strip())
        if entry is None:
            return False
        is_indented = _indent(line) > _indent(heading) and entry["text"] is not None
        is_typed = is_numpy and " : " in line
        if not (is_indented or is_typed or self._is_known(entry)):
            return False
        self._take_line_of_text()
        below = self._take_below(line)
        if is_typed or (is_numpy and below):  # what follows the colon is a type
            self._describe(entry["names"], below)
        else:
            self._describe(entry["names"], [entry["text"] or "", *below])
        return True

    def _is_known(self, entry: re.Match[str]) -> bool:
        return entry["names"].partition(",")[0] in self._names

    def _describe(self, names: str, lines: list[str]) -> None:
        if text := "\n".join(lines).strip():
            for name in names.split(","):
                self.parameters[name.strip()] = text

    def _peek(self) -> str:
        """The next line that is not blank."""
        return next(filter(None, self._lines[self._next :]), "")

    def _take(self) -> str:
        self._next += 1
        return self._lines[self._next - 1]

    def _take_line_of_text(self) -> str:
        while not (line := self._take()):
            pass
        return line

    def _take_below(self, line: str) -> list[str]:
        """The lines that continue this one, being indented further."""
        below = []
        while _indent(self._peek()) > _indent(line):
            below.append(self._take().strip())
        return below
