"""Reading runs. Whatever an `Access` does not reach is absent."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import msgspec

from toolpost.basics.errors import NotFoundError, StoreError
from toolpost.basics.json_text import loads
from toolpost.basics.messages import Message
from toolpost.journal.database.base import Row, Transaction
from toolpost.journal.runs import toolsets
from toolpost.machine import events as ev
from toolpost.machine import visibility
from toolpost.machine.access import Access
from toolpost.machine.calls.transitions import CallState, IllegalTransitionError, run_of
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState, fold

# What decoding and folding raise when stored events are not as they were written.
DAMAGE = (msgspec.DecodeError, IllegalTransitionError, LookupError, ValueError, TypeError)

_LINEAGE = """
    WITH RECURSIVE turns (id, after_run) AS (
        SELECT id, after_run FROM toolpost_runs WHERE id = ?
        UNION ALL
        SELECT earlier.id, earlier.after_run FROM toolpost_runs earlier
        JOIN turns ON earlier.id = turns.after_run WHERE turns.id <> ?
    )
    SELECT run_id, seq, body FROM toolpost_events
    WHERE run_id IN (SELECT id FROM turns) ORDER BY run_id, seq
"""

logger = logging.getLogger("toolpost")


class DamagedError(StoreError):
    """One run's events cannot be read. The message quotes none of them."""

    def __init__(self, run_id: str) -> None:
        super().__init__(
            f"The journal of {run_id} is damaged: an event is missing or unreadable. "
            "Restore it from a backup."
        )


def is_id(value: object) -> bool:
    return isinstance(value, str) and value.isascii() and value.isprintable()


def no_run(run_id: str) -> NotFoundError:
    return NotFoundError(f"There is no run {run_id!r}.")


def events_of(transaction: Transaction, run_id: str, after: int = 0) -> list[ev.Event]:
    """The events past the first `after`."""
    if not is_id(run_id):
        raise no_run(run_id)
    sql = "SELECT seq, body FROM toolpost_events WHERE run_id = ? AND seq > ? ORDER BY seq"
    rows = transaction.rows(sql, (run_id, after))
    if not (rows or after):
        raise no_run(run_id)
    return _decoded(run_id, rows, after)


def imported_history(transaction: Transaction, state: RunState) -> list[Message]:
    """What any turn of the run's conversation brought in from elsewhere."""
    sql = "SELECT id FROM toolpost_runs WHERE conversation = ? AND has_history = 1 ORDER BY id"
    run_ids = transaction.column("id", sql, (state.opened.conversation,))
    return [message for id in run_ids for message in _opening_of(transaction, id).messages[:-1]]


def _opening_of(transaction: Transaction, run_id: str) -> ev.Opened:
    sql = "SELECT seq, body FROM toolpost_events WHERE run_id = ? AND seq = 1"
    rows = transaction.rows(sql, (run_id,))
    if not rows:
        raise no_run(run_id)
    (opened,) = _decoded(run_id, rows)
    if not isinstance(opened, ev.Opened):
        raise DamagedError(run_id)
    return opened


def _decoded(run_id: str, rows: Sequence[Row], after: int = 0) -> list[ev.Event]:
    if rows and rows[-1]["seq"] != after + len(rows):
        raise DamagedError(run_id)
    try:
        return [ev.decode(row["body"]) for row in rows]
    except DAMAGE:
        pass
    raise DamagedError(run_id)  # outside the handler, whose exception holds the text


def fold_stored(transaction: Transaction, run_id: str, events: Sequence[ev.Event]) -> RunState:
    try:
        if isinstance(opened := events[0], ev.Opened):
            return fold(run_id, opened, toolsets.load(transaction, opened.toolset), events[1:])
    except DAMAGE:
        pass
    raise DamagedError(run_id)


def load_state(transaction: Transaction, run_id: str, head: int | None = None) -> RunState:
    """With `head`, as it was after that many events."""
    return fold_stored(transaction, run_id, events_of(transaction, run_id)[:head])


def hidden_in(transaction: Transaction, conversation: str) -> list[str]:
    sql = "SELECT value FROM toolpost_hidden WHERE conversation = ?"
    return [loads(value) for value in transaction.column("value", sql, (conversation,))]


def load_run(transaction: Transaction, run_id: str) -> LoadedRun:
    """A run and what must be masked in it. `earlier_turns` gives the rest of its history."""
    state = load_state(transaction, run_id)
    earlier = None if state.opened.after else ()
    return LoadedRun(state, earlier, hidden_in(transaction, state.opened.conversation))


def find_run(transaction: Transaction, access: Access, run_id: str) -> LoadedRun:
    loaded = load_run(transaction, run_id)
    run = loaded.run
    if not access.sees_run(run.opened.agent, run.principal):
        raise no_run(run_id)
    return loaded


def find_call(
    transaction: Transaction, access: Access, call_id: str
) -> tuple[LoadedRun, CallState]:
    absent = NotFoundError(f"There is no call {call_id!r}.")
    try:
        loaded = load_run(transaction, run_of(call_id))
    except NotFoundError:
        raise absent from None
    call = loaded.run.calls.get(call_id)
    if call is None or not visibility.sees(access, loaded.run, call):
        raise absent
    return loaded, call


def load_each(transaction: Transaction, run_ids: Iterable[str]) -> Iterator[LoadedRun]:
    """For listings, which one damaged or just purged run must not empty."""
    for run_id in dict.fromkeys(run_ids):
        try:
            yield load_run(transaction, run_id)
        except DamagedError as error:
            logger.error("%s", error)
        except NotFoundError:
            continue


def earlier_turns(transaction: Transaction, state: RunState, whole: bool = False) -> list[RunState]:
    """Oldest first, each as it was when the conversation moved on.

    They go back to the latest compaction, or with `whole` to the conversation's start.
    """
    after = state.opened.after
    if after is None:
        return []
    base = None if whole else state.opened.base
    rows = transaction.rows(_LINEAGE, (after[0], base or ""))
    stored = {id: list(group) for id, group in groupby(rows, lambda row: row["run_id"])}
    turns = []
    while after:
        run_id, head = after
        turns.append(
            fold_stored(transaction, run_id, _decoded(run_id, stored.get(run_id, [])[:head]))
        )
        after = None if run_id == base else turns[-1].opened.after
    return turns[::-1]
