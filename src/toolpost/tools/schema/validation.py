"""JSON Schema: checking values against it, and generating it from Python types."""

import re
from itertools import islice
from typing import Any

import jsonschema_rs
from pydantic import TypeAdapter, ValidationError
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ErrorDetails

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, Number, digest, dumps, loads
from toolpost.tools.schema.subschemas import subschemas as subschemas

_MOST_PROBLEMS = 5
# Python's times may have no offset, which RFC 3339 requires. Pydantic checks the rest.
_NAIVE_TIMES = {
    "date-time": lambda text: bool(re.match(r"\d{4}-\d\d-\d\d[Tt ]\d\d:\d\d", text)),
    "time": lambda text: bool(re.match(r"\d\d:\d\d", text)),
}


class InvalidError(Exception):
    """Values do not fit. The message is for the model, and quotes none of them."""


class Checker:
    def __init__(self, schema: Json, generated: bool) -> None:
        try:
            self._validator = jsonschema_rs.validator_for(
                schema,
                formats=_NAIVE_TIMES if generated else None,
                validate_formats=True,
                offline=True,
                mask="the value",
            )
        except (ValueError, TypeError, jsonschema_rs.ReferencingError) as error:
            raise UsageError(
                f"its schema is not valid JSON Schema: {str(error).splitlines()[0]}"
            ) from None

    def check(self, value: object) -> None:
        if not self._validator.is_valid(value):
            errors = islice(self._validator.iter_errors(value), _MOST_PROBLEMS)
            raise InvalidError(
                "; ".join(_problem(error.instance_path, _wording(error)) for error in errors)
            )


def _wording(error: jsonschema_rs.ValidationError) -> str:
    branches = getattr(error.kind, "context", None)
    if error.kind.name != "anyOf" or not branches:
        return error.message
    # A branch of another type says nothing about what is wrong with a value of the right type.
    of_its_type = [branch for branch in branches if not _is_of_other_type(error, branch[0])]
    return ", or ".join(
        _problem(branch[0].instance_path[len(error.instance_path) :], _wording(branch[0]))
        for branch in of_its_type or branches
    )


def _is_of_other_type(error: jsonschema_rs.ValidationError, cause: Any) -> bool:
    return bool(cause.kind.name == "type" and cause.instance_path == error.instance_path)


def _problem(path: Any, message: str) -> str:
    if not path:
        return message[:300]
    place = ".".join(map(str, path))
    return f"{place[:100]}: {message[:300]}"


def normal_form(schema: Json) -> Json:
    """A copy in which every list whose order means nothing is sorted, for comparing or hashing."""
    normal: Json = loads(dumps(schema))
    for part in subschemas(normal):
        for word in ("required", "enum", "type"):
            if isinstance(part.get(word), list):
                part[word].sort(key=digest)
    return normal


def same_schema(first: Json, second: Json) -> bool:
    """Whether two schemas differ at most in the order of keys, `required`, `enum` or `type`."""
    # Digests are compared because Python holds True equal to 1.
    return digest(normal_form(first)) == digest(normal_form(second))


class _Generator(GenerateJsonSchema):
    def decimal_schema(self, schema: Any) -> Json:
        """As text, a Decimal is plain digits.

        Python would also read "1e999999999", "1_0" and other scripts' digits.
        """
        made = super().decimal_schema(schema)
        for branch in made.get("anyOf", ()):
            if branch.get("type") == "string":
                branch["pattern"] = r"^-?[0-9]+(\.[0-9]+)?$"
        return made


def generate(adapter: TypeAdapter[Any]) -> Json:
    """A schema that forbids unknown fields at every depth, and spends no tokens on titles."""
    schema = adapter.json_schema(schema_generator=_Generator)
    for part in subschemas(schema):
        part.pop("title", None)
        if "properties" in part:
            part["additionalProperties"] = False
    return schema


def build(adapter: TypeAdapter[Any], value: object) -> Any:
    """Python values from JSON that has passed the schema, which is where strictness lies."""
    # Decimals become floats that keep their text, so that Decimal fields stay exact.
    floats = loads(dumps(value))
    try:
        return adapter.validate_python(_whole_numbers(floats), strict=False)
    except ValidationError as error:
        details = error.errors(include_input=False, include_url=False)[:_MOST_PROBLEMS]
    raise InvalidError("; ".join(_problem(item["loc"], _safe_wording(item)) for item in details))


def _safe_wording(detail: ErrorDetails) -> str:
    """A validator's own exception is not meant for the model. It raises ToolError to be heard."""
    if "error" in detail.get("ctx", {}):
        return "the value is not allowed"
    return detail["msg"]


def _whole_numbers(value: Any) -> Any:
    """Past 2**53 a float cannot hold an integer that was written with a point."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    if isinstance(value, Number) and abs(value) >= 2**53 and re.fullmatch(r"-?\d+\.0+", value.text):
        return int(value.text.partition(".")[0])
    return value
