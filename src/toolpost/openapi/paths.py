"""Filling in a path, so that no value can lead the request to another operation."""

import glob
import re
from collections.abc import Collection
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any
from urllib.parse import quote, unquote

from toolpost.basics.errors import ToolError
from toolpost.openapi.inputs import Input, Values
from toolpost.openapi.operation import VARIABLE
from toolpost.openapi.parameter_styles import as_text, percent_encoded

_AS_WRITTEN = "/{}%:@!$&'()*+,;="  # what the description's own path can hold
_SLASH = re.compile(r"[/\\]")
_ANY_VALUE = "?*"

# A path's segments, as patterns for fnmatch.
Shape = list[str]


class PathTemplate:
    """Encoding a value is not enough, since many servers decode a path before they route it."""

    def __init__(self, path: str, siblings: list[str], slashes: Collection[str]) -> None:
        """`siblings` are the paths with the same method. `slashes` name values that may hold /."""
        self._template, _, self.fixed_query = path.partition("?")
        self._siblings = siblings
        self._slashes = slashes

    def fill(self, values: Values) -> str:
        """Raises `ToolError` for an unsafe value."""
        texts = {
            each.name: self._text(each, value) for each, value in values if each.place == "path"
        }
        pieces = VARIABLE.split(self._template)  # text and names, in turn
        pieces[::2] = [quote(piece, safe=_AS_WRITTEN) for piece in pieces[::2]]
        pieces[1::2] = [texts[name] for name in pieces[1::2]]
        path = "".join(pieces)
        decoded = _segments(unquote(path))
        if any(_matches(rival, decoded) for rival in self._rivals):
            raise ToolError("Not sent: with these values, its path is that of another operation.")
        return path

    def _text(self, each: Input, value: Any) -> str:
        text = as_text(each.name, value, each.style, percent_encoded)
        decoded = unquote(text)
        steps = {step.partition(";")[0] for step in _segments(decoded)}
        if value is None or not steps or steps & {".", ".."}:
            raise ToolError(
                f"Not sent: {each.name} cannot be empty, or hold . or .. as a path's step."
            )
        if _SLASH.search(decoded) and not any(map(each.answers_to, self._slashes)):
            raise ToolError(
                f"Not sent: {each.name} cannot hold a slash, "
                "unless the application names it in the option `slashes`."
            )
        return text

    @cached_property
    def _rivals(self) -> list[Shape]:
        """The other paths that a server might choose, if they matched too."""
        own = _shape(self._template)
        others = [shape for shape in map(_shape, self._siblings) if shape != own]
        return [shape for shape in others if _precedence(shape) >= _precedence(own)]


def _segments(path: str) -> list[str]:
    return [segment for segment in _SLASH.split(path) if segment]


def _shape(template: str) -> Shape:
    path = re.split(r"[?#]", template)[0]
    return [VARIABLE.sub(_ANY_VALUE, glob.escape(segment)) for segment in _segments(path)]


def _precedence(shape: Shape) -> tuple[int, int, int]:
    """A server prefers more segments, then more fixed ones, then more such as `{id}:cancel`."""
    fixed = sum(_ANY_VALUE not in segment for segment in shape)
    partly_fixed = sum(segment != _ANY_VALUE for segment in shape)
    return len(shape), fixed, partly_fixed


def _matches(shape: Shape, segments: list[str]) -> bool:
    return len(shape) == len(segments) and all(map(fnmatchcase, segments, shape))
