"""What providers refuse in a tool's schema."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple

from toolpost.basics.json_text import Json
from toolpost.tools.schema.subschemas import subschemas

_DEEPEST = 10
_PROPERTY_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


class Flaw(NamedTuple):
    problem: str
    fix: str


def flaws_of(schema: Json) -> Iterator[Flaw]:
    if schema.keys() & {"anyOf", "oneOf", "allOf"}:
        yield Flaw(
            "Anthropic and OpenAI refuse anyOf, oneOf and allOf at the root.",
            "Put the alternatives inside one property.",
        )
    if any(part.get("type") == "array" and "items" not in part for part in subschemas(schema)):
        yield Flaw("OpenAI refuses an array with no items.", "Give the array's item type.")
    if not all(map(_PROPERTY_NAME.fullmatch, schema.get("properties", ()))):
        yield Flaw(
            "Anthropic refuses such a property name.",
            "Use 1 to 64 letters, digits, _ . or - in names.",
        )
    try:
        depth = _depth_through_references(schema)
    except CycleError:
        yield Flaw(
            "Gemini and strict modes refuse a recursive schema.", "Flatten it to a fixed depth."
        )
    else:
        if depth > _DEEPEST:
            problem = f"It nests past {_DEEPEST} levels, OpenAI's limit in strict mode."
            yield Flaw(problem, "Flatten it.")


def _depth_through_references(schema: Json) -> int:
    """Raises CycleError if a definition leads back to itself."""
    definitions = {"#": schema}
    for section in ("$defs", "definitions"):
        definitions |= {
            f"#/{section}/{name}": body for name, body in schema.get(section, {}).items()
        }
    uses = {name: _references_in(body) & definitions.keys() for name, body in definitions.items()}
    depths: dict[str, int] = {}
    for name in TopologicalSorter(uses).static_order():
        depths[name] = _depth(definitions[name], depths)
    return depths["#"]


def _references_in(schema: Any) -> set[str]:
    return {part["$ref"] for part in subschemas(schema) if "$ref" in part}


def _depth(schema: Any, of_references: dict[str, int]) -> int:
    """How many objects lie inside each other."""
    if not isinstance(schema, dict):
        return 0
    if "$ref" in schema:
        return of_references.get(schema["$ref"], 0)
    inner = [*schema.get("properties", {}).values(), schema.get("items")]
    inner += [branch for word in ("anyOf", "oneOf", "allOf") for branch in schema.get(word, ())]
    deepest = max(_depth(part, of_references) for part in inner)
    return deepest + 1 if "properties" in schema else deepest
