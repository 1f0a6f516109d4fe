"""Turning Python values into plain JSON values, and no more of them than will be sent."""

import codecs
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set, ValuesView
from copy import copy
from enum import Enum
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError, to_jsonable_python

from toolpost.basics.json_text import Number

LEFT_OUT = "[left out: a value of the type "

_LARGE_ARRAY = 10_000
_BINARY = (bytes, bytearray, memoryview)
_COLLECTIONS = (Sequence, Set, ValuesView, Iterator)
_LONGEST_IN_HEX = 64  # bytes: enough for an id or a checksum


class Converter:
    """Converts values until their JSON would be longer than `room` characters.

    What it gives then still starts with the first `room` characters of the whole value's JSON.
    """

    def __init__(self, room: int | None) -> None:
        self._room = sys.maxsize if room is None else room + 1

    @property
    def is_full(self) -> bool:
        return self._room < 0

    def convert(self, value: Any) -> Any:
        self._room -= 1  # the bracket, comma or colon before it
        kind = type(value)
        if kind is str:
            return self._text(value)
        if kind is int or kind is bool or value is None:
            return value
        if (kind is float or kind is Number) and math.isfinite(value):
            return value
        if kind is dict:
            return self._object(value.items())
        if kind is list:
            return self._array(value)
        return self._other(value)

    def _other(self, value: Any) -> Any:
        if isinstance(value, _BINARY):
            return self._text(_readable(value, max(self._room, 0) + 1))
        if not (isinstance(value, str | Enum) or _is_record(value)):
            if (columns := columns_of(value)) is not None:
                return self._object(columns)
            if isinstance(value, _COLLECTIONS):
                return self._array(value)
            if hasattr(type(value), "tolist"):  # NumPy's arrays and scalars, and their like
                return self.convert(_as_list(value))
        self._room += 1  # it is about to be counted again
        converted = dump_with_bytes(value, _jsonable)
        if isinstance(converted, float):
            return converted
        return self.convert(converted)

    def _text(self, text: str) -> str:
        start = text[: max(self._room, 0)]
        self._room -= len(text)
        return start

    def _array(self, items: Iterable[Any]) -> list[Any]:
        converted = []
        for item in items:
            converted.append(self.convert(item))
            if self.is_full:
                break
        return converted

    def _object(self, members: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
        converted: dict[str, Any] = {}
        for key, item in members:
            if type(key) is not str:
                [key] = _jsonable({key: None})
            name = self._text(key)
            if self.is_full and name in converted:  # cut short, it would replace an earlier member
                name = key
            converted[name] = self.convert(item)
            if self.is_full:
                break
        return converted


def _is_record(value: object) -> bool:
    return isinstance(value, BaseModel) or dataclasses.is_dataclass(type(value))


def _jsonable(value: object) -> Any:
    return to_jsonable_python(value, inf_nan_mode="null", fallback=as_json_like)


def as_json_like(value: Any) -> Any:
    """For pydantic to call with a value that it does not know. Its insides are never shown."""
    if (columns := columns_of(value)) is not None:
        return dict(columns)
    if isinstance(value, memoryview):
        return _readable(value)
    if hasattr(type(value), "tolist"):
        return value.tolist()
    return f"{LEFT_OUT}{type(value).__name__}]"


def _as_list(value: Any) -> Any:
    """A large array is converted only as far as it is read."""
    return (
        iter(value) if getattr(value, "ndim", 0) and value.size > _LARGE_ARRAY else value.tolist()
    )


def columns_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """The names and values of a mapping, a named tuple or a database driver's row."""
    kind = type(value)
    if isinstance(value, Mapping):
        return value.items()
    if hasattr(kind, "_asdict") and hasattr(kind, "_fields"):
        return zip(_distinct(value._fields), value, strict=False)
    if not (hasattr(kind, "keys") and hasattr(kind, "__getitem__")):
        return None
    names = list(value.keys())
    if len(set(names)) == len(names):
        return ((name, value[name]) for name in names)
    return ((name, value[index]) for index, name in enumerate(_distinct(names)))


def _distinct(names: Iterable[str]) -> list[str]:
    """A join can give two columns one name. The second `id` becomes `id_2`."""
    distinct: dict[str, None] = {}
    for name in names:
        unique, count = name, 1
        while unique in distinct:
            count += 1
            unique = f"{name}_{count}"
        distinct[unique] = None
    return list(distinct)


def _readable(data: bytes | bytearray | memoryview, characters: int = sys.maxsize) -> str:
    """UTF-8 as at least that many characters of its text, and other data as hex or as its size."""
    start = bytes(data[: 4 * characters + 4])
    try:
        return codecs.getincrementaldecoder("utf-8")().decode(start, final=len(start) >= len(data))
    except UnicodeDecodeError:
        if len(data) <= _LONGEST_IN_HEX:
            return "0x" + data.hex()
        return f"[{len(data)} bytes of binary data]"


def dump_with_bytes(value: Any, dump: Callable[[Any], Any]) -> Any:
    """`dump(value)`, even where a field holds bytes that pydantic cannot write."""
    try:
        return dump(value)
    except (UnicodeDecodeError, TypeError, PydanticSerializationError):
        replaced = []

        def readable(item: Any) -> Any:
            if not isinstance(item, _BINARY):
                return item
            replaced.append(item)
            return _readable(item).encode()

        mended = map_parts(value, readable)
        if not replaced:
            raise
    return dump(mended)


def map_parts(value: Any, change: Callable[[Any], Any], into_records: bool = True) -> Any:
    """A copy of a value, with `change` applied to the copy of each of its parts and of itself."""
    if not into_records and _is_record(value):
        return value
    if isinstance(value, BaseModel):
        fields = {name: map_parts(item, change) for name, item in vars(value).items()}
        value = value.model_copy(update=fields)
    elif dataclasses.is_dataclass(type(value)):
        value = copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, map_parts(getattr(value, field.name), change))
    elif type(value) is dict:
        value = {key: map_parts(item, change, into_records) for key, item in value.items()}
    elif type(value) in (list, tuple):
        value = type(value)([map_parts(item, change, into_records) for item in value])
    return change(value)
