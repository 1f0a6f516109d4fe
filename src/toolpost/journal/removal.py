"""Purging old runs, and erasing a person. Keys and the totals of quotas outlive both."""

from collections.abc import Sequence
from contextlib import suppress

from toolpost.basics.json_text import to_text
from toolpost.basics.redact import Masker
from toolpost.journal.claims import keys
from toolpost.journal.database import conditions
from toolpost.journal.database.base import Row, Transaction, marks
from toolpost.journal.index import indexing
from toolpost.journal.runs import summary_rows
from toolpost.journal.runs.append import amend
from toolpost.journal.runs.read import DamagedError, events_of, fold_stored, hidden_in
from toolpost.machine import events as ev
from toolpost.machine.access import Access
from toolpost.machine.calls.record import call_record
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.history.erasure import ERASED, before_erasing, erase_event, mask_kept
from toolpost.machine.state import UNFINISHED

_BATCH = 25  # runs, since other writers wait for each batch
_TABLES_OF_RUNS = ("events", "calls", "requests", "attempts", "notices", "labels")
_IS_PURGEABLE = f"""
    status NOT IN {UNFINISHED} AND updated < ? AND lease_until <= clock()
    AND NOT EXISTS (SELECT 1 FROM toolpost_runs later WHERE later.after_run = toolpost_runs.id)
"""


def purge(transaction: Transaction, access: Access, before: float) -> int:
    """Remove one batch of finished runs that nothing continues. Repeat until it gives 0."""
    where = conditions.of_runs(access, {})
    where.add(_IS_PURGEABLE, before)
    where.add(_IS_NOT_NEEDED, before)
    candidates = f"SELECT id FROM toolpost_runs WHERE {where} LIMIT {_BATCH}"
    ids = transaction.column("id", candidates, where.values)
    removed: list[Row] = []
    while ids and len(removed) < _BATCH:  # a turn that is gone frees the one before it
        transaction.execute(f"UPDATE toolpost_runs SET head = head WHERE id IN ({marks(ids)})", ids)
        sql = f"""
            DELETE FROM toolpost_runs WHERE id IN ({marks(ids)}) AND {where}
            RETURNING id, conversation, after_run
        """
        gone = transaction.rows(sql, [*ids, *where.values])  # a second look, under the locks
        removed += gone
        ids = [row["after_run"] for row in gone if row["after_run"]]
    if removed:
        _keep_records(transaction, [row["id"] for row in removed])
        _delete_rows(transaction, [row["id"] for row in removed])
        _tidy_conversations(transaction, list({row["conversation"] for row in removed}))
    return len(removed)


# A branch that wrote stays while its conversation is in use, since it keeps that write from being
# repeated unasked. So does the turn that a name points at.
_IS_NOT_NEEDED = f"""
    NOT (
        (
            EXISTS (SELECT 1 FROM toolpost_calls WHERE run_id = toolpost_runs.id AND serial > 0)
            OR EXISTS (
                SELECT 1 FROM toolpost_conversations named
                WHERE named.id = toolpost_runs.conversation AND named.latest = toolpost_runs.id
            )
        ) AND EXISTS (
            SELECT 1 FROM toolpost_runs other WHERE other.conversation = toolpost_runs.conversation
            AND (other.updated >= ? OR other.status IN {UNFINISHED})
        )
    )
"""


def _keep_records(transaction: Transaction, run_ids: Sequence[str]) -> None:
    """Calls whose tools have keep= stay in the audit, as they would be after an erasure."""
    where = f"run_id IN ({marks(run_ids)}) AND is_kept = 1"
    sql = f"SELECT DISTINCT run_id FROM toolpost_calls WHERE {where}"
    for run_id in transaction.column("run_id", sql, run_ids):
        with suppress(DamagedError):
            state = fold_stored(transaction, run_id, _erased_events(transaction, run_id)[1])
            rows = [
                {"run_id": run_id, "id": call.id, **summary_rows.owner_columns(state)}
                | {"body": to_text(call_record(LoadedRun(state, None), call))}
                for call in state.calls.values()
                if call.values and call.values.kept
            ]
            transaction.insert("toolpost_kept", rows)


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
    _forget_hidden(transaction, ids)


def begin_erasing(
    transaction: Transaction, whose: Access, label: tuple[str, str] | None
) -> list[Sequence[str]]:
    """End what is unfinished of these runs, or raise. Gives them in batches, for `erase`."""
    where = conditions.of_runs(whose, {})
    where.add_label("id", label)
    sql = f"SELECT id, status FROM toolpost_runs WHERE {where} ORDER BY id DESC"
    runs = transaction.rows(sql, where.values)
    for run in runs:
        if run["status"] != "done":
            with suppress(DamagedError):
                amend(transaction, run["id"], before_erasing)
    theirs = f"SELECT conversation FROM toolpost_runs WHERE {where}"
    transaction.execute(f"DELETE FROM toolpost_conversations WHERE id IN ({theirs})", where.values)
    ids = [run["id"] for run in runs]
    return [ids[start : start + _BATCH] for start in range(0, len(ids), _BATCH)]


def erase(transaction: Transaction, run_ids: Sequence[str]) -> None:
    """Take the words out of these runs."""
    # A new epoch makes any driver let go, with whatever it has not yet written.
    sql = f"""
        UPDATE toolpost_runs SET title = ?, message_id = NULL,
            lease_epoch = lease_epoch + 1, lease_until = 0
        WHERE id IN ({marks(run_ids)}) RETURNING id, conversation
    """
    runs = transaction.rows(sql, (ERASED, *run_ids))
    for run_id in [run["id"] for run in runs]:
        try:
            amend(transaction, run_id, before_erasing)
            _rewrite(transaction, run_id)
        except DamagedError:
            transaction.execute("DELETE FROM toolpost_runs WHERE id = ?", (run_id,))
            _delete_rows(transaction, [run_id])
    indexing.forget(transaction, run_ids)
    for table in ("notices", "labels"):
        sql = f"DELETE FROM toolpost_{table} WHERE run_id IN ({marks(run_ids)})"
        transaction.execute(sql, run_ids)
    _forget_hidden(transaction, list({run["conversation"] for run in runs}))


def _forget_hidden(transaction: Transaction, conversations: Sequence[str]) -> None:
    """Sensitive values are masked for as long as any turn still has its words."""
    sql = f"""
        DELETE FROM toolpost_hidden WHERE conversation IN ({marks(conversations)}) AND NOT EXISTS (
            SELECT 1 FROM toolpost_runs run
            WHERE run.conversation = toolpost_hidden.conversation AND title <> ?
        )
    """
    if conversations:
        transaction.execute(sql, [*conversations, ERASED])


def _erased_events(transaction: Transaction, run_id: str) -> tuple[list[ev.Event], list[ev.Event]]:
    """A run's events as they are stored, and without their words."""
    stored = events_of(transaction, run_id)
    state = fold_stored(transaction, run_id, stored[:1])
    masker = Masker(sensitive=hidden_in(transaction, state.opened.conversation))
    return stored, [mask_kept(erase_event(each, state.toolset.offers), masker) for each in stored]


def _rewrite(transaction: Transaction, run_id: str) -> None:
    stored, events = _erased_events(transaction, run_id)
    for number, (old, new) in enumerate(zip(stored, events, strict=True), 1):
        if new != old:
            sql = "UPDATE toolpost_events SET body = ? WHERE run_id = ? AND seq = ?"
            transaction.execute(sql, (ev.encode(new), run_id, number))
    state = fold_stored(transaction, run_id, events)
    _forget_arguments(transaction, [run_id])
    summary_rows.rebuild(transaction, LoadedRun(state, None))
