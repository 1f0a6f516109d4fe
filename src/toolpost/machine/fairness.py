"""Sharing a process between its tenants, so that none can take it from the rest."""

import math
from collections.abc import Mapping

from toolpost.machine.access import Principal


def share_of(principal: Principal) -> str:
    """Whose share of threads and places a run uses: its tenant's, or with none its person's."""
    return f"tenant {principal.tenant}" if principal.tenant else f"person {principal.id}"


def with_reserve(places: int) -> int:
    """A quarter more, which only those who hold less than an equal part can use.

    Half of that is kept for those who hold none.
    """
    return places + math.ceil(places / 4)


def holding_their_part(held: Mapping[str, int], places: int) -> list[str]:
    """Those who hold an equal part or more, counting one share that has yet to come."""
    return [share for share, count in held.items() if count >= places / (len(held) + 1)]


def without_claim(held: Mapping[str, int], places: int) -> list[str]:
    """Those whose runs are looked at last, so that they hide nobody else's."""
    blocked = [share for share in held if not has_place(share, held, places)]
    return sorted({*blocked, *holding_their_part(held, places)})


def has_place(share: str, held: Mapping[str, int], places: int) -> bool:
    taken = sum(held.values())
    if taken < places:
        return True
    if not held.get(share):
        return taken < with_reserve(places)
    is_past_half_of_reserve = taken >= (places + with_reserve(places)) // 2
    return not is_past_half_of_reserve and share not in holding_their_part(held, places)
