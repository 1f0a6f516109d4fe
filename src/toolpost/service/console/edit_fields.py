"""The fields in which an approver changes arguments, and reading what they typed."""

import re
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from toolpost.basics.json_text import Json, StrictError, loads_strict, to_text
from toolpost.machine.calls.record import arguments_of
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun

Kind = Literal["text", "number", "integer", "choice", "json"]

_FORMS = {"number": r"-?[0-9]+(\.[0-9]+)?", "integer": r"-?[0-9]+"}
_LEADING_ZEROS = re.compile(r"^0+(?=[0-9])")
# As a Chinese keyboard types them.
_FROM_FULL_WIDTH = str.maketrans("０１２３４５６７８９－．。", "0123456789-..")


class Field(NamedTuple):
    name: str
    kind: Kind
    before: Any
    typed: str
    choices: dict[str, Any]  # by the text that stands for each
    may_be_empty: bool
    is_sensitive: bool

    @property
    def is_changed(self) -> bool:
        return self.typed.splitlines() != _as_typed(self.before).splitlines()  # browsers send CRLF

    @property
    def is_wrong(self) -> bool:
        try:
            return self.is_changed and self.value() is NotImplemented
        except StrictError:
            return True

    def value(self) -> Any:
        """NotImplemented if it is not of the field's kind."""
        text = self.typed.replace("\r\n", "\n")
        if self.kind == "text":
            return text
        if self.may_be_empty and not text.strip():
            return None
        if self.kind == "choice":
            return self.choices.get(text, NotImplemented)
        if self.kind == "json":
            return loads_strict(text)
        text = _LEADING_ZEROS.sub("", text.translate(_FROM_FULL_WIDTH).strip())
        if not re.fullmatch(_FORMS[self.kind], text):
            return NotImplemented
        return text if isinstance(self.before, str) else loads_strict(text)


def fields_of(loaded: LoadedRun, call: CallState, form: Mapping[str, Any]) -> list[Field]:
    arguments = arguments_of(loaded, call, exact=True)
    root = call.offer.spec.schema if call.offer else {}
    fields = []
    for name in call.hold.request.editable if call.hold else ():
        before = arguments.get(name)
        branches = _branches(root.get("properties", {}).get(name), root)
        types = {type_ for branch in branches for type_ in _types(branch)}
        choices = [each for branch in branches for each in branch.get("enum", ())]
        choices = [True, False] if types - {"null"} == {"boolean"} else choices
        fields.append(
            Field(
                name,
                "choice" if choices else _kind(types - {"null"}, before),
                before,
                typed=str(form.get(f"argument.{name}", _as_typed(before))),
                choices={_as_typed(each): each for each in choices if each is not None},
                may_be_empty="null" in types or name not in arguments,
                is_sensitive=name in call.sensitive,
            )
        )
    return fields


def _kind(types: set[str], before: Any) -> Kind:
    """A decimal is offered as a number or as its text."""
    if types == {"integer"}:
        return "integer"
    is_decimal = isinstance(before, str) and re.fullmatch(_FORMS["number"], before)
    if types == {"number"} or (types == {"number", "string"} and (is_decimal or before is None)):
        return "number"
    return "text" if isinstance(before, str) or types == {"string"} else "json"


def _branches(schema: Any, root: Json, depth: int = 0) -> list[Json]:
    """A schema's alternatives, with references to the tool's own definitions followed."""
    if not isinstance(schema, dict) or depth > 3:
        return []
    defined = root.get("$defs", {}).get(schema.get("$ref", "").rpartition("/")[2])
    inner = [defined, *schema.get("anyOf", ())]
    return [schema, *(each for one in inner for each in _branches(one, root, depth + 1))]


def _types(schema: Json) -> list[str]:
    types = schema.get("type", [])
    return [types] if isinstance(types, str) else list(types)


def _as_typed(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else to_text(value)
