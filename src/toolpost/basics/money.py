"""Amounts of money, which are always Decimals."""

from decimal import Decimal, InvalidOperation

from toolpost.basics.errors import UsageError

Amount = Decimal | int | float | str

_LARGEST = 10**15
_PLACES = 100


def amount(value: Amount, what: str) -> Decimal:
    try:
        number = Decimal(str(value))
    except InvalidOperation:
        number = Decimal("NaN")
    if not (number.is_finite() and 0 <= number <= _LARGEST and number.adjusted() > -_PLACES):
        raise UsageError(
            f"{what} must be a number that is not negative, and at most 10**15, not {value!r}."
        )
    return number


def format_amount(value: Decimal) -> str:
    """With no exponent and no trailing zeros."""
    return f"{value.normalize():f}"
