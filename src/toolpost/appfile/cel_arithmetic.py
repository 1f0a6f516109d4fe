"""Decimal arithmetic in CEL, which has only doubles and 64-bit integers, and never mixes the two.

JSON has one kind of number. By CEL's own rules 199 / 100 is 1, 19.99 * 100 is an error, and
0.1 + 0.2 is more than 0.3. The library shows no syntax tree and lets no operator be replaced, so
each operator is rewritten as a function call. A double stands for the decimal that it prints as.
"""

import operator
import re
from collections.abc import Callable, Iterator
from decimal import Decimal
from fractions import Fraction
from functools import partial
from itertools import groupby
from typing import Any

from toolpost.basics.errors import UsageError
from toolpost.system.extras import needs

with needs("file"):
    import cel

STRING = (
    r"""(?s:[bB]?[rR](?:'{3}.*?'{3}|"{3}.*?"{3}|'.*?'|".*?")"""
    r"""|[bB]?(?:'{3}(?:\\.|.)*?'{3}|"{3}(?:\\.|.)*?"{3}|'(?:\\.|.)*?'|"(?:\\.|.)*?"))"""
)

_TOKEN = re.compile(
    rf"{STRING}|//.*|0[xX]\w+|\d*\.?\d+(?:[eE][+-]?\d+|[uU])?|\w+|[.\[]\?|[<>=!]=|&&|\|\||\S"
)
_SIZE_CALL = re.compile(rf"{STRING}|//.*|\b(size)(?=\s*\()")
_LOOSER_THAN_SUMS = {",", "?", ":", "&&", "||", "==", "!=", "<", "<=", ">", ">=", "in"}
_MOST_ROUNDING = Fraction(1, 1000)
_BY_PRECEDENCE = [("+", "-"), ("*", "/", "%")]
_OPERATIONS: dict[str, Callable[[Fraction, Fraction], Fraction]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "%": lambda left, right: left - right * int(left / right),  # it has the sign of the left
}


class Calculation:
    """An expression that is valid CEL."""

    def __init__(self, text: str) -> None:
        text = _SIZE_CALL.sub(lambda found: "_size" if found[1] else found[0], text)
        tokens = [token for token in _TOKEN.findall(text) if not token.startswith("//")]
        try:
            self._program = cel.compile(_with_calls(iter(tokens)))
        except (ValueError, RecursionError):
            raise UsageError("it has too many operators in a row") from None

    def result(self, values: dict[str, Any]) -> Any:
        context = cel.Context(_for_cel(values))
        context.add_function("_size", len)  # CEL's own counts bytes
        context.add_function("_calculate", partial(_calculate, {}))
        return _from_cel(self._program.execute(context))


def _calculate(exact: dict[float, Fraction], left: Any, sign: str, right: Any) -> Any:
    """`exact` has what each earlier result was before rounding, so that 13 / 3 * 3 is 13."""
    if not {type(left), type(right)} <= {int, float}:
        return cel.evaluate(f"left {sign} right", {"left": left, "right": right})
    result = _OPERATIONS[sign](*(exact.get(each) or Fraction(repr(each)) for each in (left, right)))
    number = _as_cel_number(result, _MOST_ROUNDING)
    if isinstance(number, float):
        exact[number] = result
    return number


def _with_calls(tokens: Iterator[str]) -> str:
    """The tokens as far as the bracket that closes them, with a call for each operator."""
    items, closing = [], ""
    for token in tokens:
        if token in (")", "]", "}"):
            closing = token
            break
        items.append(token + _with_calls(tokens) if token in ("(", "[", "[?", "{") else token)
    runs = groupby(items, key=_LOOSER_THAN_SUMS.__contains__)
    return " ".join(_as_call(list(run)) for _, run in runs) + closing


def _as_call(items: list[str]) -> str:
    """The last of the loosest operators is the outermost call. A sign after another is unary."""
    for signs in _BY_PRECEDENCE:
        for place in reversed(range(1, len(items))):
            if items[place] in signs and items[place - 1] not in _OPERATIONS:
                left, right = _as_call(items[:place]), _as_call(items[place + 1 :])
                return f"_calculate({left}, '{items[place]}', {right})"
    return " ".join(items)


def _as_cel_number(number: Fraction, most_rounding: Fraction = Fraction(0)) -> int | float:
    """A fraction never becomes a whole number."""
    if number.denominator == 1 and abs(number) < 2**63:
        return int(number)
    error = abs(Fraction(repr(double := float(number))) - number)
    if error > most_rounding or (error and double.is_integer()):
        raise ValueError("A number has more digits than CEL can compare.")
    return double


def _for_cel(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _for_cel(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_for_cel, value))
    if isinstance(value, str | bool | None):
        return value
    if isinstance(value, int | float | Decimal):
        return _as_cel_number(Fraction(str(value)))
    return str(value)


def _from_cel(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _from_cel(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_from_cel, value))
    if not isinstance(value, float):
        return value
    number = Decimal(repr(value))
    return int(number) if value.is_integer() else number
