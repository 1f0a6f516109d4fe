"""Comparing validated arguments by value, and telling generated defaults from given values.

Stored digests of keys and repeats are made from `canonical`, so its output must not change.
"""

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from decimal import Decimal
from enum import Enum
from typing import Any, NamedTuple

from pydantic import AliasChoices, BaseModel, Secret, SecretBytes, SecretStr
from pydantic.fields import FieldInfo
from pydantic_core import to_jsonable_python

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, dumps, to_text
from toolpost.machine.calls.identity import number_by_value

_CONSTANT_FACTORIES = (None, list, dict, set, tuple, frozenset)


class _Field(NamedTuple):
    name: str  # in the canonical form
    key: str  # in the JSON that was given
    value: Any
    is_generated: bool  # its default may differ each time
    info: FieldInfo


def _fields(value: Any, given: Json) -> Iterator[_Field]:
    """The fields of a model or a dataclass."""
    infos: dict[str, FieldInfo] | None = getattr(type(value), "__pydantic_fields__", None)
    if infos is None:
        infos = {field.name: _info(field) for field in dataclasses.fields(value) if field.init}
    for attribute, info in infos.items():
        alias = info.validation_alias
        name = key = info.alias or attribute
        if isinstance(alias, str):
            name = key = alias
        elif isinstance(alias, AliasChoices):
            choices = [choice for choice in alias.choices if isinstance(choice, str)]
            present = [choice for choice in choices if choice in given]
            key = [*present, *choices, name][0]
        is_generated = info.default_factory not in _CONSTANT_FACTORIES
        yield _Field(name, key, getattr(value, attribute), is_generated, info)


def _info(field: dataclasses.Field[Any]) -> FieldInfo:
    if isinstance(field.default, FieldInfo):
        return field.default
    if field.default is not dataclasses.MISSING:
        return FieldInfo(default=field.default)
    if field.default_factory is dataclasses.MISSING:
        return FieldInfo()
    return FieldInfo(default_factory=field.default_factory)


def _has_fields(value: object) -> bool:
    if isinstance(value, BaseModel):
        return "root" not in type(value).model_fields
    return dataclasses.is_dataclass(value)


def _aligned(value: Any, given: Any) -> Iterator[tuple[Any, Any]]:
    """The items of a container beside the JSON that each came from, where that is known."""
    items = list(value.values() if isinstance(value, dict) else value)
    sources = list(given.values()) if isinstance(given, dict) else given
    if isinstance(value, dict) and isinstance(given, dict) and value.keys() >= given.keys():
        sources = [given.get(key) for key in value]
    if not (isinstance(sources, list) and len(sources) == len(items)):
        sources = [None] * len(items)
    return zip(items, sources, strict=True)


def fill_defaults(value: Any, given: Any) -> bool:
    """Write generated defaults into the JSON, so that building it again gives the same values.

    True if there were any.
    """
    filled = False
    if _has_fields(value) and isinstance(given, dict):
        for field in _fields(value, given):
            if field.key in given:
                filled |= fill_defaults(field.value, given[field.key])
            elif field.is_generated:
                given[field.key] = to_jsonable_python(field.value, by_alias=True)
                filled = True
    elif isinstance(value, dict | list | tuple | deque):
        for item, origin in _aligned(value, given):
            filled |= fill_defaults(item, origin)
    return filled


def canonical(value: Any, given: Any = None, defaults: bool = True) -> Any:
    """JSON that is equal for equal values.

    With `given`, generated defaults are left out. Without `defaults`, so is every field that has
    its default value, whether or not it was given.
    """
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Enum):
        return canonical(value.value)
    if isinstance(value, str):
        return value
    if isinstance(value, int | float | Decimal):
        return number_by_value(Decimal(str(value)))
    if isinstance(value, SecretStr | SecretBytes | Secret):
        return canonical(value.get_secret_value())
    if _has_fields(value):
        return _canonical_fields(value, given, defaults)
    if isinstance(value, dict | list | tuple | deque):
        items = [canonical(item, origin, defaults) for item, origin in _aligned(value, given)]
        if isinstance(value, dict):
            return dict(zip(map(str, value), items, strict=True))
        return ["list", *items]
    if isinstance(value, set | frozenset):
        return ["set", *sorted(map(canonical, value), key=dumps)]
    if isinstance(value, BaseModel):
        return canonical(value.root, given, defaults)  # type: ignore[attr-defined]
    if isinstance(value, datetime) and value.tzinfo:
        value = value.astimezone(UTC)
    return to_jsonable_python(value, bytes_mode="base64", serialize_unknown=True)


def _canonical_fields(value: Any, given: Any, defaults: bool) -> Json:
    if not isinstance(given, dict):
        return {field.name: canonical(field.value) for field in _fields(value, {})}
    return {
        field.name: canonical(field.value, given.get(field.key), defaults)
        for field in _fields(value, given)
        if (field.key in given or not field.is_generated) and (defaults or not _is_default(field))
    }


def _is_default(field: _Field) -> bool:
    if field.is_generated or field.info.is_required():
        return False
    return bool(
        canonical(field.value) == canonical(field.info.get_default(call_default_factory=True))
    )


def arguments_text(arguments: object) -> str:
    """The JSON of arguments that a program passed. Decimals stay exact numbers."""
    if not isinstance(arguments, Mapping):
        raise UsageError(f"arguments must be a dict, not a {type(arguments).__name__}.")
    try:
        return to_text(_as_json(arguments))
    except (TypeError, ValueError, RecursionError):
        raise UsageError("arguments must hold JSON-like values, with finite numbers.") from None


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _as_json(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if not isinstance(value, float | Decimal):
        return to_jsonable_python(value, by_alias=True)
    if not Decimal(str(value)).is_finite():
        raise ValueError("JSON has no such number")
    return value
