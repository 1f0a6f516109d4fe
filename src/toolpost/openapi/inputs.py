"""What goes into a request, and who gives each piece: the model, or `bind`."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json
from toolpost.openapi.description import UnsupportedError
from toolpost.openapi.operation import Body, Operation, Parameter, Style
from toolpost.openapi.schemas import Converter, types_of

FIELD = "body"  # the place of one of the body's fields
WHOLE_BODY = "whole_body"  # the place of a body that has no fixed fields

# Headers that say how a request travels, where it goes or who sent it.
_RESERVED_HEADER = re.compile(
    r"accept(-encoding)?|content-(type|length|encoding)|transfer-encoding|connection|upgrade|expect"
    r"|te|trailer|host|cookie|idempotency-key|forwarded|x-forwarded-.*|x-real-ip|proxy-.*"
    r"|x-(http-)?method(-override)?|x-(original|rewrite)-ur[il]|authorization|(x-)?token"
    r"|(.*[-_])?(api[-_]?key|secret|password|(access|api|auth|private|session)[-_]?token)",
    re.IGNORECASE,
)
RESERVED_NAME = re.compile(r"api[-_]?key|access[-_]?token|session([-_]?id)?|_method", re.I)
_LONGEST_NAME = 64


@dataclass(frozen=True)
class Input:
    """A parameter, a field of the body, or the whole body."""

    name: str  # as the API knows it
    place: str
    schema: Json
    required: bool
    style: Style = field(default_factory=Style)
    is_credential: bool = False  # by the description's security schemes

    def answers_to(self, name: str) -> bool:
        """Whether `bind` means this input. A bare name means it in every place that has one."""
        names = [self.name, _legal(self.name), f"{self.place}_{self.name}"]
        if self.place == "header":
            return name.lower() in [each.lower() for each in names]
        return name in names


Values = list[tuple[Input, Any]]


@dataclass(frozen=True)
class Inputs:
    every: list[Input]
    offered: dict[str, Input]  # by the name of the tool's argument
    bound: Values  # each with its value or hook
    schema: Json  # of the tool's arguments

    def values_of(self, arguments: Json) -> Values:
        """The names are checked here for a hook that calls the tool directly, with no schema."""
        if unknown := arguments.keys() - self.offered.keys():
            known = ", ".join(self.offered) or "none"
            raise UsageError(f"There is no argument {min(unknown)!r}. The tool has: {known}.")
        if missing := set(self.schema.get("required", [])) - arguments.keys():
            raise UsageError(f"The argument {min(missing)!r} is required.")
        return [(self.offered[name], value) for name, value in arguments.items()]


def arrange(
    operation: Operation, converter: Converter, bind: Mapping[str, Any], headers: Collection[str]
) -> Inputs:
    """`headers` are the lower-case names of those that the application is known to send."""
    every = list(_parameters(operation, converter))
    if operation.body:
        every += _body_inputs(operation.body, converter)
    for name in bind:
        if not any(each.answers_to(name) for each in every):
            known = ", ".join(dict.fromkeys(each.name for each in every)) or "none"
            raise UsageError(f"bind names {name!r}, which is not one of its parameters: {known}")
    bound, free = [], []
    for each in every:
        if names := [name for name in bind if each.answers_to(name)]:
            given = bind[max(names, key=len)]  # the name with its place wins
            if given is None and each.required:
                raise UsageError(f"{each.name} is required, so it cannot be bound to None")
            bound.append((each, given))
        elif _is_for_the_model(each, headers):
            free.append(each)
        elif each.required and each.place == "query":  # nothing else could give it
            raise UnsupportedError(
                f"it requires {each.name}, which is a credential or is named like one. "
                "A model is not offered it, so give it in bind"
            )
    offered = _named(free)
    root = {
        "type": "object",
        "properties": {name: each.schema for name, each in offered.items()},
        "required": [name for name, each in offered.items() if each.required],
        "additionalProperties": False,
    }
    if not root["required"]:
        del root["required"]
    return Inputs(every, offered, bound, converter.as_document(root))


def _parameters(operation: Operation, converter: Converter) -> Iterator[Input]:
    keys = {_identity(key): key for key in operation.api_keys}
    for each in operation.parameters:
        schema = _described(converter.convert(each.schema), each.description)
        is_credential = keys.pop(_identity(each), None) is not None
        yield Input(each.name, each.place, schema, each.required, each.style, is_credential)
    for key in keys.values():
        yield Input(key.name, key.place, {}, False, key.style, is_credential=True)


def _identity(parameter: Parameter) -> tuple[str, str]:
    return parameter.place, parameter.name.lower()


def _described(schema: Json, description: str) -> Json:
    return schema | {"description": description} if description else schema


def _is_for_the_model(each: Input, headers: Collection[str]) -> bool:
    if each.is_credential:
        return False
    if each.place == "header":
        return not (each.name.lower() in headers or _RESERVED_HEADER.fullmatch(each.name))
    if each.place in ("query", "cookie"):
        return not RESERVED_NAME.fullmatch(each.name)
    return True


def _body_inputs(body: Body, converter: Converter) -> Iterator[Input]:
    schema = converter.convert(body.schema)
    if body.kind == "text" and "string" not in types_of(schema):
        if schema.keys() & {"type", "properties", "anyOf"}:
            raise UnsupportedError(f"its body is {body.media_type}, and its schema is not a string")
        schema = schema | {"type": "string"}
    if _is_file(schema):
        raise UnsupportedError("its body is a file, which a model cannot give")
    record = _record(schema)
    if record is None:
        if body.kind in ("form", "multipart"):
            schema = schema | {"type": "object"}
        yield Input("body", WHOLE_BODY, _described(schema, body.description), body.required)
        return
    required = record.get("required", [])
    fields = {name: {} for name in required} | record["properties"]
    files = [name for name in fields if body.kind != "json" and _is_file(fields[name])]
    if files and (set(files) & set(required) or len(files) == len(fields)):
        raise UnsupportedError(f"it uploads a file ({', '.join(files)}), which a model cannot give")
    for name in dict.fromkeys([*record["properties"], *required]):
        if name not in files:
            yield Input(name, FIELD, fields[name], name in required)


def _is_file(schema: Json) -> bool:
    """Whether it is a file, a list of files, or either of those or null."""
    forms = [schema, *schema.get("anyOf", [])]
    forms += [form["items"] for form in forms if form.get("items")]
    return any(form.get("format") == "binary" for form in forms)


def _record(schema: Json) -> Json | None:
    """The object whose fields can be arguments, if the body is always that one object."""
    branches = [each for each in schema.get("anyOf", []) if each.get("type") != "null"]
    if "properties" not in schema and len(branches) == 1:  # an optional body, as FastAPI writes it
        schema = branches[0]
        branches = schema.get("anyOf", [])
    if "properties" not in schema or set(types_of(schema)) - {"object", "null"}:
        return None
    if not schema["properties"] and schema.get("additionalProperties"):  # a mapping
        return None
    rules = [*branches, *schema.get("allOf", []), schema.get("then", {}), schema.get("else", {})]
    rules += [branch for rule in rules for branch in rule.get("anyOf", [])]
    if any(rule.get("properties", {}).keys() - schema["properties"].keys() for rule in rules):
        return None
    return schema


def _legal(name: str) -> str:
    """A name that every provider takes for an argument."""
    return "_".join(re.findall(r"[A-Za-z0-9_.-]+", name))[:_LONGEST_NAME]


def _named(inputs: list[Input]) -> dict[str, Input]:
    """Each input keeps its own name if it can. Of two with one name, the later gets its place."""
    owners: dict[str, Input] = {}
    for each in inputs:
        if each.name and each.name == _legal(each.name):
            owners.setdefault(each.name, each)
    named = {}
    for each in inputs:
        name = each.name
        if owners.get(name) is not each:
            name = next(name for name in _other_names(each) if name and name not in owners)
            owners[name] = each
            note = f"The API calls this {each.name!r}. {each.schema.get('description', '')}"
            each = replace(each, schema=_described(each.schema, note.strip()))
        named[name] = each
    return named


def _other_names(each: Input) -> Iterator[str]:
    yield _legal(each.name)
    placed = _legal(f"{each.place}_{each.name}").rstrip("_")
    yield placed
    number = 2
    while True:
        yield f"{placed[: _LONGEST_NAME - 8]}_{number}"
        number += 1
