"""Numbers in CEL, which has only doubles and 64-bit integers, and never mixes the two.

JSON has one kind of number, so by CEL's own rules 199 / 100 would be 1, and 19.99 * 100 an error.
"""

import re
from decimal import Decimal
from typing import Any

from toolpost.system.extras import needs

with needs("file"):
    import cel

STRING = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""

_ARITHMETIC = {"_+_", "_-_", "_*_", "_/_"}
_NUMBER = re.compile(rf"{STRING}|\[\s*\d+\s*\]|(?<![\w.])(\d[\w.]*(?:(?<=[eE])[+-]\d+)?)")
_REPLACED_FUNCTION = re.compile(rf"{STRING}|\b(size|int|string)(?=\s*\()")


class Calculation:
    """An expression, all of whose numbers are doubles if it divides or meets a fraction."""

    def __init__(self, text: str) -> None:
        text = _REPLACED_FUNCTION.sub(lambda found: f"_{found[0]}" if found[1] else found[0], text)
        self._as_written = cel.compile(text)
        self._in_doubles = cel.compile(_NUMBER.sub(_as_double, text))
        functions = set(self._as_written.functions())
        self._calculates = not functions.isdisjoint(_ARITHMETIC)
        has_fraction = any("." in number for number in _NUMBER.findall(text))
        self._needs_doubles = has_fraction or not functions.isdisjoint(("_/_", "double"))

    def result(self, values: dict[str, Any]) -> Any:
        uses_doubles = self._calculates and (self._needs_doubles or _has_fraction(values))
        number = float if uses_doubles else int
        context = cel.Context(_for_cel(values, uses_doubles))
        context.add_function("_size", lambda value: number(len(value)))  # CEL's own counts bytes
        context.add_function("_int", lambda value: number(_converted("int", value)))
        context.add_function("_string", lambda value: _converted("string", value))
        return _from_cel((self._in_doubles if uses_doubles else self._as_written).execute(context))


def _as_double(found: re.Match[str]) -> str:
    return f"{found[0]}.0" if found[0].isdecimal() else found[0]


def _has_fraction(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_fraction, value.values() if isinstance(value, dict) else value))
    return isinstance(value, float | Decimal)


def _for_cel(value: Any, uses_doubles: bool) -> Any:
    """A number that CEL would change is refused."""
    if isinstance(value, dict):
        return {name: _for_cel(item, uses_doubles) for name, item in value.items()}
    if isinstance(value, list):
        return [_for_cel(item, uses_doubles) for item in value]
    if type(value) is int and uses_doubles:
        value = Decimal(value)
    is_inexact = isinstance(value, Decimal) and Decimal(repr(float(value))) != value
    if is_inexact or (isinstance(value, int) and abs(value) >= 2**63):
        raise ValueError("A number has more digits than CEL can compare.")
    if isinstance(value, Decimal):
        return float(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def _rounded(number: float) -> float:
    """Without the error of binary fractions, which shows from the sixteenth digit."""
    return number if number.is_integer() else float(f"{number:.15g}")


def _converted(function: str, value: Any) -> Any:
    return cel.evaluate(f"{function}(x)", {"x": _rounded(value) if type(value) is float else value})


def _from_cel(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _from_cel(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_from_cel, value))
    if not isinstance(value, float):
        return value
    rounded = _rounded(value)
    return int(rounded) if rounded.is_integer() else Decimal(repr(rounded))
