"""One call's arguments, validated."""

import json
from copy import deepcopy
from functools import cached_property
from typing import Any

from toolpost.basics.json_text import Json, loads_strict, to_text
from toolpost.machine.calls.identity import by_value
from toolpost.tools.schema.canonical_values import canonical, fill_defaults
from toolpost.tools.schema.coercion import decode_json_strings, without_nulls
from toolpost.tools.schema.validation import Checker, InvalidError
from toolpost.tools.tool import Tool


class OutgrownError(Exception):
    """Arguments fit the schema that their run was offered, and the tool no longer takes them."""


def parse_arguments(schema: Json, text: str, coerce: bool, depth: int) -> Json:
    """The arguments with no meaningless nulls, and with `coerce` no JSON inside strings."""
    given = loads_strict(text)
    given = decode_json_strings(schema, given, depth) if coerce else without_nulls(schema, given)
    if not isinstance(given, dict):
        raise InvalidError("the arguments must be a JSON object")
    return given


def check_schema(tool: Tool, given: Json, offered: Json) -> None:
    """Raises InvalidError by the schema that the model was shown, and OutgrownError by today's."""
    if offered == tool.schema:
        tool.signature.checker.check(given)
        return
    with_plain_floats = json.loads(to_text(offered))  # the journal's floats keep their text
    Checker(with_plain_floats, generated=True).check(given)
    try:
        tool.signature.checker.check(given)
    except InvalidError:
        raise OutgrownError from None


class Arguments:
    def __init__(self, tool: Tool, given: Json, filled: Json | None = None) -> None:
        """For JSON that has passed `check_schema`. `filled` adds the defaults that it generated."""
        self._tool = tool
        self._given = given
        self._built, self.values = tool.signature.build(given if filled is None else filled)

    @cached_property
    def shown(self) -> Json:
        """The values as JSON, for the approver and the audit."""
        return self._tool.signature.show(self._built)

    def copy_of_values(self) -> dict[str, Any]:
        """For a hook, which must not alter what is approved or run."""
        return deepcopy(self.values)

    def with_defaults(self) -> str | None:
        """Text that builds these same values again, if the model's own would not."""
        is_flat = not any(isinstance(value, dict | list) for value in self._given.values())
        if is_flat and self._given.keys() == self.values.keys():  # nothing was left to a default
            return None
        filled = loads_strict(to_text(self._given))
        return to_text(filled) if fill_defaults(self._built, filled) else None

    def forms(self) -> list[Any]:
        """The arguments by value: without their defaults, with them, and as they were given."""
        built, given = self._built, self._given
        full = canonical(built, given)
        forms = [canonical(built, given, defaults=False), full, by_value(given)]
        if given.keys() < full.keys():
            forms.append({name: full[name] for name in given})
        return forms
