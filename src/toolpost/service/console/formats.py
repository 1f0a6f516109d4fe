"""How values are written on a page."""

from collections.abc import Callable
from datetime import UTC, date, datetime, timedelta, tzinfo
from decimal import ROUND_HALF_UP, Context, Decimal
from functools import partial
from typing import Any
from zoneinfo import ZoneInfo

from babel import Locale, dates, lists

from toolpost.basics.json_text import Json, columns_of, loads, to_text
from toolpost.basics.redact import printable, prose

_ROUNDING = Context(prec=200, rounding=ROUND_HALF_UP)
_TELLING_DIGITS = 3
_LONGEST_TABLE = 600


def filters(language: str) -> dict[str, Callable[..., Any]]:
    locale = Locale(language)
    return {
        "prose": prose,
        "printable": printable,
        "exact": exact,
        "folded": folded,
        "columns": columns_of,
        "as_fields": as_fields,
        "money": money,
        "number": "{:,}".format,
        "moment": moment,
        "day": partial(_day, locale),
        "span": partial(_span, locale),
        "names": lambda names: lists.format_list(list(names), locale=locale),
    }


def zone_named(name: str) -> tzinfo:
    """The name comes from the browser."""
    try:
        return ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        return UTC


def exact(value: object) -> str:
    """Nothing invisible hides, and text is quoted where its ends could not be seen."""
    if isinstance(value, str) and value and value == value.strip():
        return printable(value, keep="\n")
    return printable(to_text(value))


def folded(text: str, length: int) -> tuple[str, str]:
    """The start of a long text and the rest, parted between words where it has spaces."""
    if len(text) <= length:
        return text, ""
    space = max(text.rfind(blank, length // 2, length + 1) for blank in " \n")
    place = space + 1 if space > 0 else length
    return text[:place], text[place:]


def as_fields(result: str) -> Json | None:
    """A short result that is a JSON object reads better as a table."""
    if not result.startswith("{") or len(result) > _LONGEST_TABLE:
        return None
    try:
        fields: Json = loads(result)
    except ValueError:
        return None
    return fields


def money(amount: Decimal | str) -> str:
    """Two places, or three telling digits of a small amount, so that only nothing reads as 0."""
    amount = Decimal(amount)
    places = 2
    if amount:
        places = max(places, _TELLING_DIGITS - 1 - amount.adjusted())
    rounded = _ROUNDING.quantize(amount, Decimal(1).scaleb(-places))
    whole, _, fraction = f"{rounded:,f}".partition(".")
    return f"{whole}.{fraction.rstrip('0').ljust(2, '0')}"


def moment(time: float | str, zone: tzinfo) -> datetime:
    if isinstance(time, str):
        return datetime.fromisoformat(time).astimezone(zone)
    return datetime.fromtimestamp(time, zone)


def _day(locale: Locale, day: date) -> str:
    """The year is left out while it is this one."""
    skeleton = "MMMd" if day.year == datetime.now(UTC).year else "yMMMd"
    return dates.format_date(day, locale.datetime_skeletons[skeleton].pattern, locale)


def _span(locale: Locale, seconds: float) -> str:
    return dates.format_timedelta(timedelta(seconds=seconds), threshold=1, locale=locale)
