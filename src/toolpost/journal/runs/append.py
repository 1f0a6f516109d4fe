"""Appending to a run, with every row that follows from the new events."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import NamedTuple

from toolpost.journal import outbox
from toolpost.journal.claims import quotas, repeats
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs import leases, summary_rows
from toolpost.journal.runs.read import DamagedError, load_run
from toolpost.machine import events as ev
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.history.erasure import erase_event
from toolpost.machine.resume import due
from toolpost.machine.state import RunState

# Gives the events that are still news to a run. It may be asked more than once.
Change = Callable[[RunState], list[ev.Event]]


class MovedError(Exception):
    """Someone else appended to the run, or took it. Reload, and decide again."""


class LeaseLostError(Exception):
    """Another driver has taken the run over."""


class Stored(NamedTuple):
    """What the store holds of a run."""

    head: int
    status: str
    due: float | None
    is_cancelled: bool
    spent: Decimal
    hidden: int

    @classmethod
    def of(cls, state: RunState) -> "Stored":
        is_cancelled = state.cancelled is not None
        return cls(
            state.head, state.status, due(state), is_cancelled, state.spent, len(state.hidden)
        )


class EventBuffer:
    """A run, with events that are folded in and not yet stored.

    It is worthless once a transaction that flushed it has failed.
    """

    def __init__(self, loaded: LoadedRun, epoch: int | None = None) -> None:
        """Only a driver has an epoch. Anyone else has locked the run."""
        self.loaded = loaded
        self.state = loaded.run
        self.stored = Stored.of(self.state)
        self.unwritten: list[ev.Event] = []
        self.flushed: list[ev.Event] = []
        self._epoch = epoch

    def record(self, events: Iterable[ev.Event], now: float) -> None:
        for event in events:
            event = ev.with_time(event, now)
            if self.state.opened.erased:
                event = erase_event(event, self.state.toolset.offers)
            self.state.apply(event)
            self.unwritten.append(event)

    def flush(self, transaction: Transaction) -> None:
        """Store what is unwritten, and keep the run locked. MovedError may come only later."""
        self.write(transaction)
        self.note_written()

    def write(self, transaction: Transaction) -> None:
        """The first half of `flush`. It leaves the buffer as it is, so it can be tried again."""
        state, events = self.state, self.unwritten
        before, after = self.stored, Stored.of(state)
        self._move_head(transaction, before, after)
        rows = [
            {"run_id": state.id, "seq": number, "body": ev.encode(event)}
            for number, event in enumerate(events, before.head + 1)
        ]
        transaction.insert("toolpost_events", rows)
        summary_rows.update(transaction, state, events)
        if after.hidden != before.hidden:
            summary_rows.hide(transaction, self.loaded)
        repeats.update_claims(transaction, state, events)
        quotas.update(transaction, state, events, spent=after.spent - before.spent)
        outbox.add(transaction, self.loaded, events, before.status)
        if self._epoch is None and after.due != before.due:
            transaction.enqueue(state.opened.agent, state.id, after.due)

    def note_written(self) -> None:
        if self.unwritten:
            self.flushed += self.unwritten
            self.stored, self.unwritten = Stored.of(self.state), []

    def _move_head(self, transaction: Transaction, before: Stored, after: Stored) -> None:
        changes: dict[str, object] = {"head": after.head, "updated": self.state.updated}
        summary = (after.status, after.due, after.is_cancelled)
        if summary != (before.status, before.due, before.is_cancelled):  # most rounds spare these
            changes |= {"status": after.status, "due": after.due}
            changes["cancelled"] = int(after.is_cancelled)
        if before.status != "running":  # a running run is always marked
            changes["is_stale"] = 1
        sql = f"""
            UPDATE toolpost_runs SET {" = ?, ".join(changes)} = ?
            WHERE id = ? AND head = ? AND lease_epoch = coalesce(?, lease_epoch)
        """
        values = [*changes.values(), self.state.id, before.head, self._epoch]
        if self._epoch is not None:
            transaction.require_change(sql, values, otherwise=MovedError)
        elif not transaction.count_changed(sql, values):
            raise DamagedError(self.state.id)


def amend(transaction: Transaction, run_id: str, change: Change) -> LoadedRun:
    """Append without the lease, as a late result does."""
    leases.lock(transaction, run_id)
    return append(transaction, load_run(transaction, run_id), change)


def append(transaction: Transaction, loaded: LoadedRun, change: Change) -> LoadedRun:
    """For a run that was locked before it was loaded."""
    buffer = EventBuffer(loaded)
    buffer.record(change(buffer.state), transaction.now())
    if buffer.unwritten:
        buffer.flush(transaction)
    return loaded
