"""Walking the parts of a JSON Schema."""

from collections.abc import Callable, Iterator
from typing import Any

from toolpost.basics.json_text import Json

_SCHEMA_MAPS = ("properties", "$defs", "definitions", "patternProperties", "dependentSchemas")
_SCHEMA_MEMBERS = (
    "items",
    "prefixItems",
    "additionalProperties",
    "propertyNames",
    "anyOf",
    "oneOf",
    "allOf",
    "not",
    "if",
    "then",
    "else",
    "contains",
    "additionalItems",
    "unevaluatedItems",
    "unevaluatedProperties",
)


def subschemas(schema: Any) -> Iterator[Json]:
    """A schema and all of its parts, outermost first. A part may be changed when it is given."""
    if isinstance(schema, dict):
        yield schema
        for child in children(schema):
            yield from subschemas(child)


def children(schema: Json) -> list[Json]:
    found: list[Any] = []
    for word in _SCHEMA_MAPS:
        if isinstance(schema.get(word), dict):
            found += schema[word].values()
    for word in _SCHEMA_MEMBERS:
        found += schema[word] if isinstance(schema.get(word), list) else [schema.get(word)]
    return [child for child in found if isinstance(child, dict)]


def with_children(schema: Json, change: Callable[[Json], Json]) -> Json:
    """A copy, in which `change` has replaced each child."""

    def changed(member: Any) -> Any:
        if isinstance(member, list):
            return list(map(changed, member))
        return change(member) if isinstance(member, dict) else member

    copy = dict(schema)
    for word, value in schema.items():
        if word in _SCHEMA_MAPS and isinstance(value, dict):
            copy[word] = {name: changed(member) for name, member in value.items()}
        elif word in _SCHEMA_MEMBERS:
            copy[word] = changed(value)
    return copy
