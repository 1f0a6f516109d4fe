"""Noticing that the store was restored, copied or failed over, and what follows from that.

The store keeps a note of where it lives. Every write begins by comparing that with what its
database can see from outside the tables, which a backup does not bring back.
"""

import logging
from typing import NamedTuple

from toolpost.basics.errors import NotFoundError
from toolpost.journal.claims import keys
from toolpost.journal.database.base import Transaction, updating
from toolpost.journal.runs import leases
from toolpost.journal.runs.append import amend
from toolpost.journal.runs.read import DamagedError
from toolpost.machine import events as ev
from toolpost.machine.calls import outcomes
from toolpost.machine.calls.admission import with_idempotency_key
from toolpost.machine.state import RunState

logger = logging.getLogger("toolpost")


class MovedStoreError(Exception):
    """The store is not where it last was. Call `move_to`, in a transaction of its own."""


class Origin(NamedTuple):
    place: str | None = None  # None until the store is first written
    stamp: int = 0  # of the latest durable write, where the database keeps one outside itself

    def is_still(self, seen: "Origin") -> bool:
        return self.place is not None and not self.was_left_for(seen)

    def was_left_for(self, seen: "Origin") -> bool:
        return self.place not in (None, seen.place) or seen.stamp > self.stamp


def stored_origin(transaction: Transaction) -> Origin:
    row = transaction.row("SELECT place, stamp FROM toolpost_origin")
    return Origin(row["place"], row["stamp"]) if row else Origin()


def move_to(transaction: Transaction, seen: Origin, store: str) -> None:
    """Note where the store is now. If it was elsewhere, no pending write goes on by itself."""
    transaction.serialise("origin")
    stored = stored_origin(transaction)
    row = {"id": 1, "place": seen.place, "stamp": max(seen.stamp, stored.stamp)}
    transaction.insert("toolpost_origin", [row], updating("id", "place", "stamp"))
    if not stored.was_left_for(seen):
        return
    transaction.execute("UPDATE toolpost_origin SET restored = ?", (transaction.now(),))
    leases.revoke_all(transaction)
    sql = """
        SELECT DISTINCT run_id FROM toolpost_calls
        WHERE effect <> 'read' AND status IN ('waiting', 'approved', 'running') ORDER BY run_id
    """
    run_ids = transaction.column("run_id", sql)
    for run_id in run_ids:
        try:
            amend(transaction, run_id, lambda state: _doubts(transaction, state))
        except (DamagedError, NotFoundError) as error:
            logger.error("%s", error)
    if run_ids:
        words = "The store %s was restored, copied or failed over. Runs now in doubt: %d."
        logger.warning(words, store, len(run_ids))


def _doubts(transaction: Transaction, state: RunState) -> list[ev.Event]:
    """Each suspended call gets the idempotency key that it would have run with, for `reconcile`."""
    events = outcomes.after_restore(state)
    for position, event in enumerate(events):
        if isinstance(event, ev.Suspended):
            call = state.calls[event.call]
            actions = keys.keyless_actions(state, sorted(call.fingerprints))
            handed_on = keys.handed_on(transaction, [call.key] if call.key else actions)
            events[position] = with_idempotency_key(event, call.key, handed_on)
            leases.suspect_attempt(transaction, call.id)
    return events
