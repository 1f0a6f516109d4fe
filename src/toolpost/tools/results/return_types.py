"""What a return annotation says about the fields that a result may have."""

import inspect
import operator
import typing
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from functools import reduce
from typing import Any

from pydantic import ConfigDict, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema
from typing_extensions import TypeAliasType

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json
from toolpost.basics.messages import File, Image
from toolpost.tools.schema.subschemas import subschemas
from toolpost.tools.schema.type_hints import is_union

_UNDECLARED = inspect.Parameter.empty
_OPEN = (_UNDECLARED, Any, object, dict, Mapping, MutableMapping)
_WITHOUT_FIELDS = (_UNDECLARED, Any, str, dict, list, int, float, bool, type(None))


def is_open(hint: Any) -> bool:
    """Whether a value of this type can hold any fields at all."""
    if (typing.get_origin(hint) or hint) in _OPEN:
        return True
    if members := typing.get_args(hint):
        return any(map(is_open, members))
    return hint in (list, tuple) or hasattr(hint, "keys")  # such as a database row


def result_adapter(hint: Any) -> TypeAdapter[Any] | None:
    """An adapter if the return type declares fields, which are then the only ones sent."""
    if hint in _WITHOUT_FIELDS:
        return None
    leaves = _leaves(hint)
    if Image in leaves or File in leaves:  # each item beside them is then limited by itself
        others = [leaf for leaf in leaves if leaf not in (Image, File, ...)]
        return result_adapter(reduce(operator.or_, others)) if others else None
    try:
        adapter = _adapter(hint)
        schema = adapter.json_schema(mode="serialization", schema_generator=_Tolerant)
    except PydanticUserError as error:
        if error.code == "typed-dict-version":
            raise UsageError(
                "before Python 3.12, its return type must use typing_extensions.TypedDict"
            ) from None
        raise UsageError(f"its return type cannot be read: {str(error).splitlines()[0]}") from None
    declares_fields = any("properties" in part for part in subschemas(schema))
    return adapter if declares_fields else None


def by_attributes(value: Any, returns: TypeAdapter[Any]) -> Any:
    """Each object as a dict of its declared fields. Pydantic does this for its own models alone."""
    root = returns.json_schema(by_alias=False, schema_generator=_Tolerant)

    def picked(item: Any, schema: Json) -> Any:
        if "$ref" in schema:
            return picked(item, root["$defs"][schema["$ref"].rpartition("/")[2]])
        if item is None or isinstance(item, str | bytes | int | float):
            return item
        for branch in schema.get("anyOf") or schema.get("oneOf") or ():
            if (found := picked(item, branch)) is not item:
                return found
        if "items" in schema and isinstance(item, Iterable) and not isinstance(item, dict):
            return [picked(each, schema["items"]) for each in item]
        if isinstance(values := schema.get("additionalProperties"), dict) and isinstance(
            item, dict
        ):
            return {name: picked(each, values) for name, each in item.items()}
        declared = schema.get("properties", {})
        present = _members(item, declared)
        if not declared or not present.keys() >= set(schema.get("required", ())):
            return item
        return {name: picked(each, declared[name]) for name, each in present.items()}

    return picked(value, root)


def _members(item: Any, names: Iterable[str]) -> Json:
    if isinstance(item, dict):
        return {name: item[name] for name in names if name in item}
    return {name: getattr(item, name) for name in names if hasattr(item, name)}


def _adapter(hint: Any) -> TypeAdapter[Any]:
    """One class that pydantic does not know must not switch off the limit on all other fields."""
    try:
        return TypeAdapter(hint)
    except PydanticUserError as error:
        if error.code != "schema-for-unknown-type":
            raise
    # A dataclass or a TypedDict takes a config only from a type around it.
    around = TypeAliasType("around", hint)
    return TypeAdapter(around, config=ConfigDict(arbitrary_types_allowed=True))


class _Tolerant(GenerateJsonSchema):
    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Json:
        return {}


def _leaves(hint: Any) -> list[Any]:
    if is_union(hint) or typing.get_origin(hint) in (list, tuple, Sequence):
        return [leaf for member in typing.get_args(hint) for leaf in _leaves(member)]
    return [hint]
