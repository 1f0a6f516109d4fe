"""When a failed request is worth another try."""

import random
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from toolpost.protocols.errors import ProviderError

_LONGEST_WAIT = 120


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if 0 <= (seconds := float(headers[name]) * unit) < float("inf"):
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


def retry_wait(error: ProviderError, failures: int) -> float | None:
    """Seconds to wait before another try, or None if there is no point in one."""
    if not error.retryable:
        return None
    told = retry_after(error.headers)
    if told is None:
        return min(0.5 * 2.0 ** min(failures - 1, 8), 8) * (1 - random.random() / 4)
    return told if told <= _LONGEST_WAIT else None
