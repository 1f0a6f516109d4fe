"""A run's id: microseconds, so that ids sort by time, then 55 random bits."""

import os
import time

_DIGITS = "0123456789abcdefghjkmnpqrstvwxyz"
_RANDOM_BITS = 55


def new_run_id() -> str:
    return _run_id(time.time_ns() // 1000, int.from_bytes(os.urandom(7)) >> 1)


def first_id_at(seconds: float) -> str:
    """Runs that began before this moment have lower ids, and no other run has."""
    return _run_id(min(max(0, int(seconds * 1_000_000)), 2**55 - 1), 0)


def _run_id(microseconds: int, random: int) -> str:
    number = microseconds << _RANDOM_BITS | random
    return "run_" + "".join([_DIGITS[number >> shift & 31] for shift in range(105, -5, -5)])
