"""The only two changes that are ever made to a call's arguments before they are checked.

Both functions take a value from `loads_strict`, leave it untouched, and return that very object
when there is nothing to change. Whatever they return must still be checked against the schema.
"""

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import jsonschema_rs

from toolpost.basics.json_text import Json, StrictError, dumps, loads_strict

_MOST_DEPTH = 200
_STARTS_LIKE_JSON = re.compile(r"\s*(?:[-0-9\[{]|true|false|null)")


def without_nulls(schema: Json, given: Any) -> Any:
    """Leave out each null that was given for an optional property which allows none."""
    if not _holds(given, lambda leaf: leaf is None):
        return given
    return _Fitting(schema, decodes=False).fit("#", given, _MOST_DEPTH)


def decode_json_strings(schema: Json, given: Any, depth: int = _MOST_DEPTH) -> Any:
    """Read each string as JSON, where the schema allows no string and the decoded value is valid.

    `given` may itself be a string that holds the arguments. Nulls are left out as by
    `without_nulls`, since a decoded value may hold some. Decoding never nests past `depth` levels.
    """
    if isinstance(given, str):
        return _decoded_whole(schema, given, depth)
    if not _holds(given, lambda leaf: leaf is None or _may_be_json(leaf)):
        return given
    return _Fitting(schema, decodes=True).fit("#", given, depth)


def _decoded_whole(schema: Json, text: str, depth: int) -> Any:
    """Arguments are always an object, even where the schema does not say so."""
    value = _Fitting(schema, decodes=True).decode("#", text, depth)
    return value if isinstance(value, dict) else text


def _may_be_json(value: object) -> bool:
    return isinstance(value, str) and _STARTS_LIKE_JSON.match(value) is not None


def _holds(value: Any, wanted: Callable[[object], bool]) -> bool:
    unseen = [value]
    while unseen:
        item = unseen.pop()
        if isinstance(item, dict):
            unseen.extend(item.values())
        elif isinstance(item, list):
            unseen.extend(item)
        elif wanted(item):
            return True
    return False


@lru_cache(maxsize=512)
def _validators(schema: bytes) -> jsonschema_rs.ValidatorMap:
    return jsonschema_rs.validator_map_for(schema.decode(), validate_formats=False, offline=True)


def _below(pointer: str, *steps: str | int) -> str:
    escaped = [str(step).replace("~", "~0").replace("/", "~1") for step in steps]
    return "/".join([pointer, *escaped])


class _Fitting:
    """One walk of a value beside its schema, whose parts are named by JSON pointers."""

    def __init__(self, schema: Json, decodes: bool) -> None:
        self._schema = schema
        self._decodes = decodes
        self._validators = _validators(dumps(schema))
        # Without this, unions within recursive unions would take exponential time.
        self._fitted: dict[tuple[str, int], tuple[Any, Any]] = {}

    def fit(self, pointer: str, value: Any, depth: int) -> Any:
        """The value as that part of the schema would have it, or else the value itself."""
        if self._accepts(pointer, value):
            return value
        if isinstance(value, str) and self._decodes and not self._allows_text(pointer):
            return self.decode(pointer, value, depth)
        if not isinstance(value, dict | list):
            return value
        key = (pointer, id(value))
        if key not in self._fitted:
            self._fitted[key] = (value, value)  # holding the value keeps its id from being reused
            self._fitted[key] = (value, self._fit_container(pointer, value, depth))
        return self._fitted[key][1]

    def decode(self, pointer: str, text: str, depth: int) -> Any:
        try:
            value = loads_strict(text, max(depth, 0))
        except StrictError:
            return text
        if isinstance(value, dict | list):
            value = self.fit(pointer, value, depth)
        return value if self._accepts(pointer, value) else text

    def _fit_container(self, pointer: str, value: Any, depth: int) -> Any:
        parts = self._together(pointer)
        required = {name for part in parts.values() for name in part.get("required", ())}
        for place, part in parts.items():
            if isinstance(value, dict):
                value = self._fit_object(place, part, required, value, depth - 1)
            else:
                value = self._fit_array(place, part, value, depth - 1)
        for place, part in parts.items():
            for branches in _unions(place, part):
                value = self._fit_union(branches, value, depth)
        return value

    def _fit_object(
        self, pointer: str, part: Json, required: set[str], value: Json, depth: int
    ) -> Json:
        fitted = {}
        for name, item in value.items():
            if name in part.get("properties", ()):
                place = _below(pointer, "properties", name)
                if item is None and name not in required and not self._accepts(place, None):
                    continue
                fitted[name] = self.fit(place, item, depth)
            elif "patternProperties" in part:
                fitted[name] = self._fit_by_pattern(pointer, part, name, item, depth)
            else:
                fitted[name] = self.fit(_below(pointer, "additionalProperties"), item, depth)
        if len(fitted) == len(value) and all(fitted[name] is value[name] for name in value):
            return value
        return fitted

    def _fit_by_pattern(self, pointer: str, part: Json, name: str, item: Any, depth: int) -> Any:
        for pattern in part["patternProperties"]:
            if jsonschema_rs.is_valid({"pattern": pattern}, name):
                return self.fit(_below(pointer, "patternProperties", pattern), item, depth)
        return self.fit(_below(pointer, "additionalProperties"), item, depth)

    def _fit_array(self, pointer: str, part: Json, value: list[Any], depth: int) -> list[Any]:
        leading, others = "prefixItems", "items"
        if isinstance(part.get("items"), list):  # as drafts before 2020 write a tuple
            leading, others = "items", "additionalItems"
        places = [_below(pointer, leading, index) for index in range(len(part.get(leading, ())))]
        places += [_below(pointer, others)] * (len(value) - len(places))
        fitted = [self.fit(place, item, depth) for place, item in zip(places, value, strict=False)]
        if all(new is old for new, old in zip(fitted, value, strict=True)):
            return value
        return fitted

    def _fit_union(self, branches: list[str], value: Any, depth: int) -> Any:
        if any(self._accepts(branch, value) for branch in branches):
            return value
        for branch in branches:
            fitted = self.fit(branch, value, depth)
            if self._accepts(branch, fitted):
                return fitted
        return value

    def _accepts(self, pointer: str, value: Any) -> bool:
        """Where the schema has no such part, it asks for nothing."""
        validator = self._validators.get(pointer)
        return validator is None or validator.is_valid(value)

    def _allows_text(self, pointer: str, within: tuple[str, ...] = ()) -> bool:
        """Whether any string at all could be valid here."""
        if pointer in within:
            return False
        for place, part in self._together(pointer).items():
            if _rules_out_text(part):
                return False
            for branches in _unions(place, part):
                if not any(self._allows_text(branch, (*within, pointer)) for branch in branches):
                    return False
        return True

    def _together(self, pointer: str) -> dict[str, Json]:
        """A part of the schema, and the parts that `$ref` and `allOf` make hold with it."""
        parts: dict[str, Json] = {}
        unseen = [pointer]
        while unseen:
            place = unseen.pop()
            part = self._at(place)
            if place in parts or not isinstance(part, dict):
                continue
            parts[place] = part
            unseen += [_below(place, "allOf", index) for index in range(len(part.get("allOf", ())))]
            if "$ref" in part:
                unseen.append(unquote(part["$ref"]))
        return parts

    def _at(self, pointer: str) -> Any:
        """None for a reference by anchor or by URI, below which nothing is changed."""
        root, *steps = pointer.split("/")
        if root != "#":
            return None
        part: Any = self._schema
        for step in steps:
            if isinstance(part, list):
                part = part[int(step)]
            elif isinstance(part, dict):
                part = part.get(step.replace("~1", "/").replace("~0", "~"))
        return part


def _unions(pointer: str, part: Json) -> list[list[str]]:
    return [
        [_below(pointer, word, index) for index in range(len(part[word]))]
        for word in ("anyOf", "oneOf")
        if word in part
    ]


def _rules_out_text(part: Json) -> bool:
    if "const" in part:
        return not isinstance(part["const"], str)
    if "enum" in part and not any(isinstance(member, str) for member in part["enum"]):
        return True
    types = part.get("type", "string")
    return types != "string" and "string" not in types
