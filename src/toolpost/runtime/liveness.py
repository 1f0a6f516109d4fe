"""Telling a dead attempt from one whose process could not reach the store.

A missed heartbeat proves nothing after an outage. So before anyone acts on "it did not happen",
they watch the attempt stay silent for half a lease, in which the store takes their own writes.
"""

import asyncio
import time

from toolpost.journal.database.base import Database, Transaction
from toolpost.journal.runs import leases
from toolpost.machine.calls.outcomes import Liveness

_LOOKS = 15


async def of(database: Database, call_id: str) -> Liveness:
    return await database.read(lambda transaction: leases.liveness(transaction, call_id))


async def watched(database: Database, call_id: str) -> Liveness:
    """It stays "silent" if the store is too slow for the silence to mean anything."""

    def look(transaction: Transaction) -> Liveness:
        leases.probe(transaction)
        return leases.liveness(transaction, call_id)

    def conclude(transaction: Transaction) -> Liveness:
        leases.declare_dead(transaction, call_id)
        return leases.liveness(transaction, call_id)

    pause = leases.LEASE_SECONDS / 2 / _LOOKS
    for _ in range(_LOOKS):
        began = time.monotonic()
        await asyncio.sleep(pause)
        found = await database.write(look, durable=False)
        was_prompt = time.monotonic() - began < pause + max(2 * pause, 1)
        if found != "silent" or not was_prompt:
            return found
    return await database.write(conclude)
