"""Rewriting the older and looser dialects of JSON Schema in the one that providers accept.

A schema that is already standard comes out equal to what went in.
"""

from copy import deepcopy

from toolpost.basics.json_text import Json
from toolpost.tools.schema.regex_patterns import strict_pattern
from toolpost.tools.schema.subschemas import subschemas

_OLD_DRAFTS = ("draft-03", "draft-04")
_DRAFTS_WITHOUT_PREFIX_ITEMS = ("draft-06", "draft-07", "2019-09")
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_MAY_BE_NULL = ("const", "default")
# Each of these can refuse a null, whatever `type` allows.
_APPLY_TO_NULL = frozenset({"$ref", "allOf", "anyOf", "oneOf", "not", "const"})
_STAY_OUTSIDE = ("description", "title", "default", "$defs", "definitions")


def to_standard_schema(schema: Json) -> Json:
    """A copy that allows the same values, without draft-04, OpenAPI 3.0 or JavaScript's forms."""
    schema = deepcopy(schema)
    draft = str(schema.get("$schema"))
    if any(old in draft for old in _OLD_DRAFTS):
        del schema["$schema"]
    has_prefix_items = not any(older in draft for older in _DRAFTS_WITHOUT_PREFIX_ITEMS)
    for part in subschemas(schema):
        _drop_unset_keywords(part)
        rewrite_bounds(part)
        _rewrite_required(part)
        _rewrite_patterns(part)
        if has_prefix_items:
            _rewrite_tuple(part)
        if part is not schema:  # arguments are an object, and never null
            _rewrite_nullable(part)
    return schema


def _drop_unset_keywords(part: Json) -> None:
    """Some serialisers write null for each keyword that was not set, or [] for an empty map."""
    for word in [word for word, value in part.items() if value is None]:
        if word not in _MAY_BE_NULL:
            del part[word]
    if part.get("properties") == []:
        part["properties"] = {}


def rewrite_bounds(part: Json) -> None:
    """In draft-04, `exclusiveMinimum` is a flag on `minimum`."""
    for exclusive, inclusive in _BOUNDS.items():
        if isinstance(part.get(exclusive), bool):
            is_exclusive = part.pop(exclusive)
            if is_exclusive and inclusive in part:
                part[exclusive] = part.pop(inclusive)


def _rewrite_required(part: Json) -> None:
    """In draft-03, `required` is a flag on the property itself."""
    if isinstance(part.get("required"), bool):
        del part["required"]
    required = part.get("required", [])
    properties = part.get("properties", {})
    if not (isinstance(required, list) and isinstance(properties, dict)):
        return
    flagged = [
        name
        for name, member in properties.items()
        if isinstance(member, dict) and member.get("required") is True
    ]
    names = [*required, *flagged]
    if names and all(isinstance(name, str) for name in names):
        part["required"] = list(dict.fromkeys(names))


def _rewrite_patterns(part: Json) -> None:
    if isinstance(part.get("pattern"), str):
        part["pattern"] = strict_pattern(part["pattern"])
    if isinstance(part.get("patternProperties"), dict):
        members = part["patternProperties"].items()
        part["patternProperties"] = {strict_pattern(key): member for key, member in members}


def _rewrite_tuple(part: Json) -> None:
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part.pop("items")
        if "additionalItems" in part:
            part["items"] = part.pop("additionalItems")


def _rewrite_nullable(part: Json) -> None:
    if not isinstance(part.get("nullable"), bool) or not part.pop("nullable"):
        return
    if part.keys() & _APPLY_TO_NULL:
        inside = {word: part.pop(word) for word in list(part) if word not in _STAY_OUTSIDE}
        part["anyOf"] = [inside, {"type": "null"}]
        return
    if isinstance(part.get("type"), str) and part["type"] != "null":
        part["type"] = [part["type"]]
    if isinstance(part.get("type"), list) and "null" not in part["type"]:
        part["type"] = [*part["type"], "null"]
    if isinstance(part.get("enum"), list) and None not in part["enum"]:
        part["enum"] = [*part["enum"], None]
