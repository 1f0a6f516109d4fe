"""Hooks that are written in CEL."""

import re
from collections.abc import Collection
from typing import Any

from toolpost.appfile.cel_arithmetic import STRING, Calculation
from toolpost.basics.errors import UsageError
from toolpost.system.extras import needs
from toolpost.tools.context import Context, Hook

with needs("file"):
    import cel

_VARIABLES = ("arguments", "principal", "idempotency_key")
_OF_PRINCIPAL = ("id", "tenant", "scopes", "attributes")
_TYPES = ("int", "uint", "double", "bool", "string", "bytes", "list", "map", "null_type", "type")
_STEP = r"""\s*(?:\.\s*(\w+)\b(?!\s*\()|\[\s*["']([^"'\\]*)["']\s*\])"""
_FIELD = re.compile(rf"(?:{'|'.join(_VARIABLES)})(?:{_STEP})*")
_TRIALS = ("{}(0)", "{}('a')", "'a'.{}('a')", "'a'.{}()", "timestamp('2000-01-01T00:00:00Z').{}()")
_LOOP_VARIABLE = re.compile(r"\.\s*(?:all|exists|exists_one|map|filter)\(\s*(\w+)\s*,")


def hook_from(text: str, place: str) -> Hook:
    """Raises UsageError for what can be seen to be wrong before any call."""
    text = text.strip()
    program = _compiled(text)
    calculation = Calculation(text)
    used = [name for name in _VARIABLES if name in program.variables()]
    is_field = _FIELD.fullmatch(text) is not None
    path = [dotted or quoted for dotted, quoted in re.findall(_STEP, text)]
    wanted = members_named(text, "arguments")
    needs_all = len(re.findall(r"\barguments\b", text)) > len(_uses(text, "arguments"))

    async def hook(ctx: Context) -> Any:
        if is_field:  # its exact value, which passes through no float
            value = _variable(ctx, used[0])
            for name in path:
                value = value[name]
            return value
        values = {name: _variable(ctx, name) for name in used}
        if "arguments" in values and not needs_all:
            values["arguments"] = {k: v for k, v in ctx.arguments.items() if k in wanted}
        return _in_order(calculation.result(values), text)

    hook.__name__ = f"at {place}"  # which a refusal's note shows. The text may hold a secret.
    return hook


def _in_order(value: Any, text: str) -> Any:
    """CEL's maps come in a new order each time. Their keys are put as the expression has them."""
    if isinstance(value, list):
        return [_in_order(item, text) for item in value]
    if not isinstance(value, dict):
        return value

    def place(key: object) -> tuple[int, str]:
        return max(text.find(f"'{key}'"), text.find(f'"{key}"')), str(key)

    return {key: _in_order(value[key], text) for key in sorted(value, key=place)}


def members_named(text: str, variable: str) -> set[str]:
    return set(_uses(text, variable))


def _uses(text: str, variable: str) -> list[str]:
    found = re.findall(rf"{STRING}|(?<![\w.]){variable}{_STEP}", text)
    return [dotted or quoted for dotted, quoted in found if dotted or quoted]


def check_arguments(text: str, known: Collection[str]) -> None:
    if unknown := members_named(text, "arguments").difference(known):
        listed = ", ".join(known) or "none"
        raise UsageError(f"the tool has no argument {min(unknown)}. It has: {listed}")


def _compiled(text: str) -> Any:
    try:
        program = cel.compile(text)
    except ValueError as error:
        place = re.search(r"<input>:\d+:(\d+)", str(error))
        where = f", at character {place[1]}" if place else ""
        raise UsageError(f"it is not valid CEL{where}") from None
    known = {*_VARIABLES, *_TYPES, *_LOOP_VARIABLE.findall(text)}
    if unknown := set(program.variables()) - known:
        raise UsageError(f"there is no {min(unknown)}. An expression has {', '.join(_VARIABLES)}")
    if unknown := members_named(text, "principal").difference(_OF_PRINCIPAL):
        raise UsageError(f"a principal has no {min(unknown)}, only {', '.join(_OF_PRINCIPAL)}")
    for function in filter(str.isidentifier, program.functions()):
        if all(_is_undefined(trial.format(function)) for trial in _TRIALS):
            raise UsageError(f"CEL has no function {function}")
    return program


def _is_undefined(trial: str) -> bool:
    try:
        cel.evaluate(trial)
    except Exception as error:
        return "Undefined" in str(error)
    return False


def _variable(ctx: Context, name: str) -> Any:
    if name != "principal":
        return getattr(ctx, name)
    who = ctx.principal
    return {
        "id": who.id,
        "tenant": who.tenant,
        "scopes": sorted(who.scopes),
        "attributes": who.attributes,
    }
