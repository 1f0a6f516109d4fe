"""From a description's schemas to the JSON Schema that a model is given.

There are two steps. `Converter` follows `$ref` and merges `allOf`, which gives a graph: a schema
that is used twice is one dict, and a recursive one holds itself. `as_document` then writes the
graph as a tree, with what it shares under `$defs`.
"""

import re
from collections import Counter
from collections.abc import Callable
from typing import Any

from pydantic_core import to_jsonable_python

from toolpost.basics.json_text import Json
from toolpost.openapi.description import Description, UnsupportedError
from toolpost.tools.schema.dialects import rewrite_bounds
from toolpost.tools.schema.subschemas import children, with_children

MOST_SCHEMAS = 20_000  # in one operation

_MEMBER_SCHEMAS = ("items", "additionalProperties", "propertyNames", "contains")
_SCHEMA_MAPS = ("properties", "patternProperties", "dependentSchemas")
_NOTES = ("description", "default", "format")
# Where merged schemas both set a bound, the tighter one holds.
_BOUNDS: dict[str, Callable[[list[Any]], Any]] = {
    **dict.fromkeys(("minimum", "exclusiveMinimum"), max),
    **dict.fromkeys(("maximum", "exclusiveMaximum"), min),
    **dict.fromkeys(("minLength", "minItems", "minProperties", "minContains"), max),
    **dict.fromkeys(("maxLength", "maxItems", "maxProperties", "maxContains"), min),
}
_OTHER_RULES = ("const", "pattern", "multipleOf", "uniqueItems", "dependentRequired")
_NOTHING: Json = {"not": {}}


class Converter:
    """Converts the schemas of one operation. Words that are not named here are left out."""

    def __init__(self, description: Description) -> None:
        self._description = description
        self._converted: dict[tuple[int, ...], Json] = {}
        self._names: dict[int, str] = {}
        self._visits = 0

    def convert(self, *written: Any) -> Json:
        """The schema of a value that fits all of these."""
        parts = self._parts(written)
        key = tuple(map(id, parts))
        if key not in self._converted:
            schema = self._converted[key] = {}  # filled afterwards, so that it can hold itself
            if isinstance(written[0], dict) and "$ref" in written[0]:
                self._names[id(schema)] = written[0]["$ref"].rpartition("/")[2]
            self._fill(schema, parts)
        return self._converted[key]

    def as_document(self, root: Json) -> Json:
        uses = _count_uses(root)
        names: dict[int, str] = {}
        definitions: Json = {}

        def write(schema: Json) -> Json:
            is_shared = uses[id(schema)] > 1 and children(schema)
            if not is_shared:
                return with_children(schema, write)
            if id(schema) not in names:
                name = re.sub(r"[^A-Za-z0-9_.-]", "_", self._names.get(id(schema), "Shared"))
                while name in definitions:
                    name += str(len(definitions))
                names[id(schema)] = name
                definitions[name] = None  # taken, while its members are written
                definitions[name] = with_children(schema, write)
            return {"$ref": f"#/$defs/{names[id(schema)]}"}

        document = write(root)
        if definitions:
            document["$defs"] = definitions
        return document

    def _parts(self, written: Any) -> list[Json]:
        """The schemas that `$ref` and `allOf` join to these, the outermost first."""
        found: dict[int, Json] = {}
        waiting = list(reversed(written))
        while waiting:
            node = waiting.pop()
            self._visits += 1
            if self._visits > MOST_SCHEMAS:
                raise UnsupportedError(f"its arguments have more than {MOST_SCHEMAS:,} schemas")
            if node is False:
                node = _NOTHING
            if node is True or node is None or id(node) in found:
                continue
            if not isinstance(node, dict):
                raise UnsupportedError(f"it has a {type(node).__name__} where a schema belongs")
            if "$dynamicRef" in node:
                raise UnsupportedError("it uses $dynamicRef")
            found[id(node)] = node
            waiting += reversed(_member(node, "allOf", list))
            if "$ref" in node:
                waiting.append(self._description.lookup(node["$ref"]))
        return [part for part in found.values() if part.keys() != {"$ref"}]

    def _fill(self, schema: Json, parts: list[Json]) -> None:
        schema |= _own_rules(parts)
        self._fill_properties(schema, parts)
        self._fill_members(schema, parts)
        for part in parts:
            if "if" in part:
                words = [word for word in ("if", "then", "else") if word in part]
                _add_rule(schema, {word: self.convert(part[word]) for word in words})
            if "not" in part:
                _add_rule(schema, {"not": self.convert(part["not"])})
            # Alternatives often overlap in real descriptions, and `oneOf` would refuse them all.
            for word in ("anyOf", "oneOf"):
                branches = _member(part, word, list)
                if branches and not any(self._is_among(branch, parts) for branch in branches):
                    _add_rule(schema, {"anyOf": [self.convert(branch) for branch in branches]})
        if "array" in types_of(schema):
            schema.setdefault("items", {})  # OpenAI refuses an array without it
        if True in (_first(parts, "nullable"), _first(parts, "x-nullable")):
            _allow_null(schema)

    def _is_among(self, branch: Any, parts: list[Json]) -> bool:
        """Whether an alternative is chosen already, as in a Cat that is a Pet, a Cat or a Dog."""
        if not (isinstance(branch, dict) and "$ref" in branch):
            return False
        target = self._description.lookup(branch["$ref"])
        return any(target is part for part in parts)

    def _fill_properties(self, schema: Json, parts: list[Json]) -> None:
        """A read-only property is no part of a request, even if it is required."""
        read_only = set()
        for word in _SCHEMA_MAPS:
            versions: dict[str, list[Any]] = {}
            for part in parts:
                for name, written in _member(part, word, dict).items():
                    versions.setdefault(str(name), []).append(written)
            for name, written in versions.items():
                if _first(self._parts(written), "readOnly") is True:
                    read_only.add(name)
                else:
                    schema.setdefault(word, {})[name] = self.convert(*written)
        # In a Swagger parameter, and in many a mistaken schema, `required` is true or false.
        listed = [names for names in _all(parts, "required") if isinstance(names, list)]
        required = [str(name) for names in listed for name in names if str(name) not in read_only]
        if required:
            schema["required"] = list(dict.fromkeys(required))
        if read_only and "properties" not in schema:
            schema["properties"] = {}

    def _fill_members(self, schema: Json, parts: list[Json]) -> None:
        for word in _MEMBER_SCHEMAS:
            written = [value for value in _all(parts, word) if not isinstance(value, list)]
            if any(value is False for value in written):
                schema[word] = False
            elif written:
                schema[word] = self.convert(*written)
        for positions in (_first(parts, "items"), _first(parts, "prefixItems")):
            if isinstance(positions, list) and positions:
                schema["prefixItems"] = [self.convert(position) for position in positions]


def types_of(schema: Json) -> list[str]:
    declared = schema.get("type", [])
    return declared if isinstance(declared, list) else [declared]


def _count_uses(root: Json) -> Counter[int]:
    uses: Counter[int] = Counter()
    waiting = [root]
    while waiting:
        schema = waiting.pop()
        uses[id(schema)] += 1
        if uses[id(schema)] == 1:
            waiting += children(schema)
    return uses


def _member(part: Json, word: str, kind: type) -> Any:
    value = part.get(word) or kind()
    if not isinstance(value, kind):
        raise UnsupportedError(f"the `{word}` of one of its schemas is not a {kind.__name__}")
    return value


def _all(parts: list[Json], word: str) -> list[Any]:
    return [part[word] for part in parts if part.get(word) is not None]


def _first(parts: list[Json], word: str) -> Any:
    return next(iter(_all(parts, word)), None)


def _own_rules(parts: list[Json]) -> Json:
    """The words that hold no schemas."""
    schema = _type(parts)
    for word in _NOTES:
        if (note := _first(parts, word)) is not None:
            schema[word] = _as_json(note) if word == "default" else str(note).strip()
    if any(part.get("type") == "file" or _is_media(part) for part in parts):
        schema["format"] = "binary"
    if choices := [_as_json(_member(part, "enum", list)) for part in parts if part.get("enum")]:
        schema["enum"] = choices[0]
        for others in choices[1:]:
            schema["enum"] = [value for value in schema["enum"] if value in others]
    bounded = [_with_numeric_bounds(part) for part in parts]
    for word, tighter in _BOUNDS.items():
        if bounds := _all(bounded, word):
            if not all(type(bound) in (int, float) for bound in bounds):
                raise UnsupportedError(f"the `{word}` of one of its schemas is not a number")
            schema[word] = tighter(bounds)
    for part in parts:
        for word in _OTHER_RULES:
            if word in part and (part[word] is not None or word == "const"):
                _add_rule(schema, {word: _as_json(part[word])})
    return schema


def _is_media(part: Json) -> bool:
    """Whether this is how OpenAPI 3.1 describes a file."""
    media_type = str(part.get("contentMediaType", "text/plain"))
    return "contentEncoding" not in part and not re.search(r"^text/|json|xml", media_type)


def _as_json(value: Any) -> Any:
    """A description given as a dict may hold dates, if it was read as YAML 1.1."""
    try:
        return to_jsonable_python(value)
    except ValueError:
        raise UnsupportedError("one of its schemas holds a value that is not JSON") from None


def _type(parts: list[Json]) -> Json:
    allowed: list[str] | None = None
    for part in parts:
        if not part.get("type"):
            continue
        # In YAML, the type `null` is often left without its quotes.
        names = [str(name or "null").replace("file", "string") for name in types_of(part)]
        allowed = names if allowed is None else _common_types(allowed, names)
    if allowed == []:
        raise UnsupportedError("it joins schemas of different types, which no value can fit")
    if allowed is None:
        return {}
    return {"type": allowed[0] if len(allowed) == 1 else allowed}


def _common_types(first: list[str], second: list[str]) -> list[str]:
    common = [name for name in first if name in second]
    if not common and all({"integer", "number"} & set(names) for names in (first, second)):
        return ["integer"]
    return common


def _with_numeric_bounds(part: Json) -> Json:
    copy = dict(part)  # the description's own is shared between operations
    rewrite_bounds(copy)
    return copy


def _add_rule(schema: Json, rule: Json) -> None:
    if schema.keys() & rule.keys():
        schema.setdefault("allOf", []).append(rule)
    else:
        schema |= rule


def _allow_null(schema: Json) -> None:
    if schema.keys() & {"const", "allOf", "not", "if"}:
        rules = {word: schema.pop(word) for word in list(schema) if word != "description"}
        schema["anyOf"] = [rules, {"type": "null"}]
        return
    if "type" in schema and "null" not in types_of(schema):
        schema["type"] = [*types_of(schema), "null"]
    if "enum" in schema and None not in schema["enum"]:
        schema["enum"].append(None)
    if "anyOf" in schema:
        schema["anyOf"].append({"type": "null"})
