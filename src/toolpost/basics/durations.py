"""Lengths of time, as commands and files write them."""

import re
from datetime import timedelta

from toolpost.basics.errors import UsageError

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


def duration_in(text: str) -> timedelta | None:
    found = re.fullmatch(r"(\d{1,7}(?:\.\d+)?)\s*([smhdw])", text.strip().lower())
    return timedelta(seconds=float(found[1]) * _UNITS[found[2]]) if found else None


def duration(text: str) -> timedelta:
    if found := duration_in(text):
        return found
    raise UsageError(f"{text!r:.40} is no length of time. Write one as 90s, 15m, 12h, 30d or 2w")
