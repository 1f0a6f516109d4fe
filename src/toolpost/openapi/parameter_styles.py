"""Writing values as text, in OpenAPI's styles."""

from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any
from urllib.parse import quote

from toolpost.basics.json_text import to_text
from toolpost.openapi.operation import Style

Escape = Callable[[str], str]

_DELIMITERS = {"spaceDelimited": " ", "pipeDelimited": "|", "tabDelimited": "\t"}


def percent_encoded(text: str) -> str:
    return quote(text, safe="")


def text_of(value: Any) -> str:
    """A string as it is, a number with no exponent, and anything else as JSON."""
    if isinstance(value, str):
        return value
    if isinstance(value, float):
        return format(Decimal(str(value)), "f")
    return to_text(value)


def as_text(name: str, value: Any, style: Style, escape: Escape) -> str:
    """A value in a path or a header."""
    if style.name == "matrix":
        pairs = as_pairs(name, value, Style("form", style.explode), escape)
        return "".join(f";{escape(key)}={text}" for key, text in pairs)
    if style.name == "json":
        return escape(to_text(value))
    if style.explode and isinstance(value, dict):
        pieces = [f"{escape(key)}={escape(text_of(item))}" for key, item in value.items()]
    else:
        pieces = [escape(text_of(item)) for item in _flattened(value)]
    if style.name == "label":
        return "." + ("." if style.explode else ",").join(pieces)
    if style.name in _DELIMITERS:
        return escape(_DELIMITERS[style.name]).join(pieces)
    return ",".join(pieces)


def as_pairs(name: str, value: Any, style: Style, escape: Escape) -> Iterator[tuple[str, str]]:
    """A value in a query, a cookie or a form. The texts are escaped, and the names are not."""
    if value is None:
        return
    if style.name == "deepObject":
        yield from _bracketed(name, value, escape)
    elif style.explode and isinstance(value, dict):
        for key, member in value.items():
            yield from _repeated(key, member, escape)
    elif style.explode:
        yield from _repeated(name, value, escape)
    else:
        yield name, as_text(name, value, style, escape)


def _flattened(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [item for pair in value.items() for item in pair]
    return value if isinstance(value, list) else [value]


def _repeated(name: str, value: Any, escape: Escape) -> Iterator[tuple[str, str]]:
    for item in value if isinstance(value, list) else [value]:
        if item is not None:
            yield name, escape(text_of(item))


def _bracketed(name: str, value: Any, escape: Escape) -> Iterator[tuple[str, str]]:
    """OpenAPI defines one level. Deeper ones follow the usual `a[b][0]`."""
    if isinstance(value, dict | list):
        for key, member in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _bracketed(f"{name}[{key}]", member, escape)
    elif value is not None:
        yield name, escape(text_of(value))
