"""Purging old runs, and erasing a person. Keys and the totals of quotas outlive both."""

from collections.abc import Sequence

from toolpost.journal.claims import keys
from toolpost.journal.database import conditions
from toolpost.journal.database.base import Transaction, marks
from toolpost.journal.index import indexing
from toolpost.journal.runs import summary_rows
from toolpost.journal.runs.append import amend
from toolpost.journal.runs.read import DamagedError, events_of, fold_stored
from toolpost.machine import events as ev
from toolpost.machine.access import NO_TENANT, Access, Principal
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.history.erasure import ERASED, before_erasing, erase_event
from toolpost.machine.state import UNFINISHED

_PURGE_BATCH = 500
_TABLES_OF_RUNS = ("events", "calls", "requests", "attempts", "notices")
_IS_PURGEABLE = f"""
    status NOT IN {UNFINISHED} AND updated < ? AND lease_until <= clock()
    AND NOT EXISTS (SELECT 1 FROM toolpost_runs later WHERE later.after_run = toolpost_runs.id)
"""


def purge(transaction: Transaction, access: Access, before: float) -> int:
    """Remove one batch of finished runs that nothing continues. Repeat until it gives 0."""
    where = conditions.of_runs(access, {})
    where.add(_IS_PURGEABLE, before)
    where.add(_IS_NOT_NEEDED, before)
    some = f"SELECT id FROM toolpost_runs WHERE {where} LIMIT {_PURGE_BATCH}"
    sql = f"UPDATE toolpost_runs SET head = head WHERE id IN ({some}) RETURNING id"
    locked = transaction.column("id", sql, where.values)
    if not locked:
        return 0
    sql = f"""
        DELETE FROM toolpost_runs WHERE id IN ({marks(locked)}) AND {where}
        RETURNING id, conversation, after_run
    """
    removed = transaction.rows(sql, [*locked, *where.values])  # a second look, under the locks
    if removed:
        _delete_rows(transaction, [row["id"] for row in removed])
        _tidy_conversations(transaction, list({row["conversation"] for row in removed}))
    return len(removed)


# A branch that wrote stays while its conversation is in use, since it keeps that write from being
# repeated unasked. So does the turn that a name points at.
_IS_NOT_NEEDED = f"""
    NOT (
        EXISTS (
            SELECT 1 FROM toolpost_runs other WHERE other.conversation = toolpost_runs.conversation
            AND (other.updated >= ? OR other.status IN {UNFINISHED})
        ) AND (
            EXISTS (SELECT 1 FROM toolpost_calls WHERE run_id = toolpost_runs.id AND serial > 0)
            OR EXISTS (
                SELECT 1 FROM toolpost_conversations named
                WHERE named.id = toolpost_runs.conversation AND named.latest = toolpost_runs.id
            )
        )
    )
"""


def _forget_arguments(transaction: Transaction, run_ids: Sequence[str]) -> None:
    """Labels that hooks made of them, and digests that guessing could undo."""
    sql = "UPDATE toolpost_totals SET subject = ?, labelled_by = NULL"
    transaction.execute(f"{sql} WHERE labelled_by IN ({marks(run_ids)})", [ERASED, *run_ids])
    keys.forget_keyless(transaction, run_ids)
    ids = marks(run_ids)
    sql = f"""
        DELETE FROM toolpost_fingerprints WHERE run_id IN ({ids})
        AND conversation IN (SELECT conversation FROM toolpost_calls WHERE run_id IN ({ids}))
    """
    transaction.execute(sql, [*run_ids, *run_ids])


def _delete_rows(transaction: Transaction, run_ids: Sequence[str]) -> None:
    _forget_arguments(transaction, run_ids)
    indexing.forget(transaction, run_ids)
    for table in _TABLES_OF_RUNS:
        sql = f"DELETE FROM toolpost_{table} WHERE run_id IN ({marks(run_ids)})"
        transaction.execute(sql, run_ids)


def _tidy_conversations(transaction: Transaction, ids: Sequence[str]) -> None:
    sql = f"""
        DELETE FROM toolpost_conversations WHERE id IN ({marks(ids)}) AND NOT EXISTS (
            SELECT 1 FROM toolpost_runs run WHERE run.conversation = toolpost_conversations.id
            AND run.id = coalesce(toolpost_conversations.latest, run.id)
        )
    """
    transaction.execute(sql, ids)
    sql = f"""
        DELETE FROM toolpost_hidden WHERE conversation IN ({marks(ids)}) AND NOT EXISTS (
            SELECT 1 FROM toolpost_runs run WHERE run.conversation = toolpost_hidden.conversation
        )
    """
    transaction.execute(sql, ids)


def erase(transaction: Transaction, principal: Principal) -> int:
    """Take the person's words out of all their runs, of every agent. Gives how many there were."""
    person = (principal.tenant or NO_TENANT, principal.id)
    theirs = "tenant = ? AND principal = ?"
    # A new epoch makes any driver let go, with whatever it has not yet written.
    sql = f"""
        UPDATE toolpost_runs SET title = ?, message_id = NULL,
            lease_epoch = lease_epoch + 1, lease_until = 0
        WHERE {theirs} RETURNING id
    """
    run_ids = transaction.column("id", sql, (ERASED, *person))
    for run_id in run_ids:
        try:
            amend(transaction, run_id, before_erasing)
            _rewrite(transaction, run_id)
        except DamagedError:
            transaction.execute("DELETE FROM toolpost_runs WHERE id = ?", (run_id,))
            _delete_rows(transaction, [run_id])
    indexing.forget(transaction, run_ids)
    conversations = f"SELECT conversation FROM toolpost_runs WHERE {theirs}"
    transaction.execute(
        f"DELETE FROM toolpost_hidden WHERE conversation IN ({conversations})", person
    )
    transaction.execute(f"DELETE FROM toolpost_conversations WHERE {theirs}", person)
    transaction.execute(f"DELETE FROM toolpost_notices WHERE {theirs}", person)
    return len(run_ids)


def _rewrite(transaction: Transaction, run_id: str) -> None:
    stored = events_of(transaction, run_id)
    offers = fold_stored(transaction, run_id, stored[:1]).toolset.offers
    events = [erase_event(event, offers) for event in stored]
    for number, (old, new) in enumerate(zip(stored, events, strict=True), 1):
        if new != old:
            sql = "UPDATE toolpost_events SET body = ? WHERE run_id = ? AND seq = ?"
            transaction.execute(sql, (ev.encode(new), run_id, number))
    state = fold_stored(transaction, run_id, events)
    _forget_arguments(transaction, [run_id])
    summary_rows.rebuild(transaction, LoadedRun(state, None))
