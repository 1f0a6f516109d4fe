"""Business keys that are held, and the idempotency keys that one try hands on to the next.

Both outlive their runs, so neither keeps any of a call's words.
"""

from collections.abc import Sequence
from typing import NamedTuple

from toolpost.basics.json_text import digest
from toolpost.journal.database.base import Transaction, marks, updating
from toolpost.machine.calls.identity import HandedOnKey, checksums, idempotency_key_from
from toolpost.machine.calls.transitions import CallState, CallStatus, run_of
from toolpost.machine.state import RunState


class Holder(NamedTuple):
    key: str
    call_id: str
    principal: str
    status: CallStatus
    checksums: str  # of its arguments, with spaces between. Empty if they are not known.


def holders(transaction: Transaction, exact: Sequence[str], folded: Sequence[str]) -> list[Holder]:
    if not exact:
        return []
    columns = f"SELECT {', '.join(Holder._fields)} FROM toolpost_keys"
    sql = f"""
        {columns} WHERE key IN ({marks(exact)})
        UNION {columns} WHERE folded_key IN ({marks(folded)}) ORDER BY call_id
    """
    return [Holder(**row) for row in transaction.rows(sql, [*exact, *folded])]


def hold(transaction: Transaction, state: RunState, call: CallState) -> None:
    """A call that happened holds its key even beside another, so that releasing one frees none."""
    if call.values is None or call.values.key is None:
        return
    row = {
        "key": call.values.key,
        "call_id": call.id,
        "folded_key": call.values.folded_key,
        "principal": state.opened.principal,
        "status": call.status,
        "checksums": " ".join(sorted(checksums(call.fingerprints))),
    }
    transaction.insert("toolpost_keys", [row], updating("key, call_id", "status"))


def hold_for_lost_call(transaction: Transaction, state: RunState, call: CallState) -> None:
    """The write happened, and a restore took its call out of the journal."""
    hold(transaction, state, call)
    sql = "UPDATE toolpost_keys SET status = 'done' WHERE key = ? AND call_id = ?"
    transaction.execute(sql, (call.key, call.id))


def free(transaction: Transaction, call: CallState) -> None:
    if call.key:
        sql = "DELETE FROM toolpost_keys WHERE key = ? AND call_id = ?"
        transaction.execute(sql, (call.key, call.id))


# Idempotency keys


def keyless_actions(state: RunState, fingerprints: Sequence[str]) -> list[str]:
    """A write with no key is the same action only within its conversation."""
    return [digest(state.repeat_scope, each) for each in fingerprints]


def handed_on(transaction: Transaction, actions: Sequence[str]) -> HandedOnKey | None:
    """`actions` are digests of a business key, or `keyless_actions`."""
    if not actions:
        return None
    sql = f"""
        SELECT idempotency_key, call_id, was_sent FROM toolpost_idempotency_keys
        WHERE action IN ({marks(actions)}) ORDER BY call_id DESC
    """
    row = transaction.row(sql, actions)
    return (
        HandedOnKey(row["idempotency_key"], row["call_id"], bool(row["was_sent"])) if row else None
    )


def hand_on(transaction: Transaction, state: RunState, call: CallState) -> None:
    """Leave the next try its idempotency key, now that this call has failed or been released."""
    key = call.idempotency_key
    if key is None or call.claim is None:
        return
    if call.status == "failed" and call.release:  # a later try may have taken its place by now
        was_still_there = take_back(transaction, call.id)
        if not was_still_there:
            return
    if not (call.key or call.keeps_key):  # the next call's own id gives it a new one
        return
    actions = [call.key] if call.key else keyless_actions(state, sorted(call.fingerprints))
    was_sent = call.keeps_key and (call.settlement is not None or call.claim.key_was_sent)
    row = {
        "idempotency_key": key if call.keeps_key else idempotency_key_from(key),
        "run_id": state.id,
        "call_id": call.id,
        "was_sent": int(was_sent),
        "is_keyed": int(call.key is not None),
    }
    rows = [{"action": action} | row for action in actions]
    transaction.insert("toolpost_idempotency_keys", rows, updating("action", *row))


def take_back(transaction: Transaction, call_id: str) -> bool:
    """Remove what that call handed on. False if there was nothing."""
    sql = "DELETE FROM toolpost_idempotency_keys WHERE run_id = ? AND call_id = ?"
    return transaction.count_changed(sql, (run_of(call_id), call_id)) > 0


def forget_keyless(transaction: Transaction, run_ids: Sequence[str]) -> None:
    """For runs that are being purged or erased, since these rows are made from their arguments."""
    sql = f"DELETE FROM toolpost_idempotency_keys WHERE run_id IN ({marks(run_ids)})"
    transaction.execute(f"{sql} AND is_keyed = 0", run_ids)
