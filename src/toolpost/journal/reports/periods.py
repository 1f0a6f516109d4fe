"""Months and days in a time zone."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

from toolpost.basics.errors import UsageError


def zone_named(name: str | None) -> tzinfo:
    try:
        return ZoneInfo(name) if name else UTC
    except (LookupError, ValueError, OSError):
        raise UsageError(
            f"There is no time zone {name!r:.60}. Write one as Asia/Shanghai."
        ) from None


def seconds_of(moment: datetime | None, zone: tzinfo = UTC) -> float | None:
    """A time with no offset of its own is in `zone`."""
    return moment.replace(tzinfo=moment.tzinfo or zone).timestamp() if moment else None


def within_month(
    month: str | None, zone: tzinfo, since: float | None, until: float | None
) -> tuple[float | None, float | None]:
    """The part of the period that lies in the month, if one is given."""
    if not month:
        return since, until
    try:
        first = datetime.strptime(month.strip(), "%Y-%m").replace(tzinfo=zone)
        following = first.replace(year=first.year + first.month // 12, month=first.month % 12 + 1)
        start, end = first.timestamp(), following.timestamp()
    except (ValueError, OverflowError):
        raise UsageError(f"{month!r:.40} is no month. Write one as 2026-01.") from None
    return max(start, since or start), min(end, until or end)
