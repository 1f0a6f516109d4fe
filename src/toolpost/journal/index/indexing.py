"""The console's index: each run's words, who decided its calls, and what it spent.

It trails the journal, so that a run pays nothing for it. An append only marks its run as stale, and
a server brings the index up to date in the background and before it reads from it.
"""

from collections.abc import Sequence
from typing import NamedTuple

from toolpost.basics.errors import NotFoundError
from toolpost.basics.json_text import digest, loads, to_text
from toolpost.journal.database.base import Row, Transaction, batches, marks, updating
from toolpost.journal.index import daily_costs
from toolpost.journal.runs.read import DamagedError, events_of, fold_stored, hidden_in
from toolpost.machine import events as ev
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.search import text_of_run, words_in

BATCH = 100

# What a person can do to a call.
ACTS = (ev.Vote, ev.Edited, ev.Settled, ev.Cleared, ev.Completed, ev.Released)

# A running run keeps its mark, which spares its driver from setting it in every round.
_STALE = """
    SELECT id, head, lease_epoch FROM toolpost_runs
    WHERE is_stale = 1 AND agent = ? AND id > ? AND (status <> 'running' OR NOT EXISTS (
        SELECT 1 FROM toolpost_indexed WHERE run = toolpost_runs.id AND events = toolpost_runs.head
    ))
    ORDER BY id LIMIT ?
"""


class Entry(NamedTuple):
    """What the index is to hold of a run, as it was at `head`."""

    run: str
    head: int
    epoch: int
    words: list[str]
    deciders: list[Row]


def tool_word(tool: str) -> str:
    """The word of the runs that called a tool. No text holds it."""
    return f"tool:{digest(tool)}"


def read_stale(transaction: Transaction, agent: str, after: str = "") -> list[Entry]:
    """The next batch, by id. This is the slow half, and it holds no lock."""
    return [_entry(transaction, row) for row in transaction.rows(_STALE, (agent, after, BATCH))]


def _entry(transaction: Transaction, row: Row) -> Entry:
    entry = Entry(row["id"], row["head"], row["lease_epoch"], [], [])
    try:
        events = events_of(transaction, entry.run)
        state = fold_stored(transaction, entry.run, events)
    except (DamagedError, NotFoundError):
        return entry
    loaded = LoadedRun(state, None, hidden_in(transaction, state.opened.conversation))
    words = set(words_in(text_of_run(loaded)))
    words.update(tool_word(call.tool) for call in state.calls.values())
    deciders = {
        (event.call, event.by): {
            "run": entry.run,
            "call_id": event.call,
            "decider": event.by,
            "decided": event.at,
            "is_outsider": int(event.outsider) if isinstance(event, ev.Vote) else None,
        }
        for event in events
        if isinstance(event, ACTS)
    }
    return entry._replace(words=sorted(words), deciders=list(deciders.values()))


def store(transaction: Transaction, entries: Sequence[Entry]) -> None:
    """A run that has moved on or been erased since it was read stays stale."""
    entries = entries and _lock_unchanged(transaction, entries)
    if not entries:
        return
    ids = [entry.run for entry in entries]
    sql = f"SELECT run, words, spent FROM toolpost_indexed WHERE run IN ({marks(ids)})"
    before = {row["run"]: row for row in transaction.rows(sql, ids)}
    _store_words(transaction, entries, {run: row["words"] for run, row in before.items()})
    deciders = [row for entry in entries for row in entry.deciders]
    change = updating("run, call_id, decider", "decided", "is_outsider")
    transaction.insert("toolpost_deciders", deciders, change)

    spent = daily_costs.of_runs(transaction, ids)
    added = [item for items in spent.values() for item in items]
    daily_costs.book(transaction, added, removed=_items_in(list(before.values())))
    rows = [
        {
            "run": entry.run,
            "events": entry.head,
            "words": digest(entry.words),
            "spent": to_text(spent[entry.run]),
        }
        for entry in entries
    ]
    transaction.insert("toolpost_indexed", rows, updating("run", "events", "words", "spent"))
    sql = f"UPDATE toolpost_runs SET is_stale = 0 WHERE id IN ({marks(ids)}) AND status <> ?"
    transaction.execute(sql, [*ids, "running"])


def forget(transaction: Transaction, run_ids: Sequence[str]) -> None:
    """For locked runs that are being purged or erased."""
    for ids in batches(run_ids):
        for table in ("toolpost_words", "toolpost_deciders"):
            transaction.execute(f"DELETE FROM {table} WHERE run IN ({marks(ids)})", ids)
        sql = f"DELETE FROM toolpost_indexed WHERE run IN ({marks(ids)}) RETURNING spent"
        daily_costs.book(transaction, [], removed=_items_in(transaction.rows(sql, ids)))
        sql = f"UPDATE toolpost_runs SET is_stale = 1 WHERE id IN ({marks(ids)})"
        transaction.execute(sql, ids)


def _lock_unchanged(transaction: Transaction, entries: Sequence[Entry]) -> list[Entry]:
    """An erasure keeps a run's head, and gives it a new epoch."""
    ids = [entry.run for entry in entries]
    sql = f"""
        SELECT id, head, lease_epoch FROM toolpost_runs WHERE id IN ({marks(ids)})
        {transaction.skip_locked}
    """
    now = {row["id"]: (row["head"], row["lease_epoch"]) for row in transaction.rows(sql, ids)}
    return [entry for entry in entries if now.get(entry.run) == (entry.head, entry.epoch)]


def _store_words(
    transaction: Transaction, entries: Sequence[Entry], digests: dict[str, str]
) -> None:
    changed = [entry for entry in entries if digests.get(entry.run) != digest(entry.words)]
    if outdated := [entry.run for entry in changed if entry.run in digests]:
        sql = f"DELETE FROM toolpost_words WHERE run IN ({marks(outdated)})"
        transaction.execute(sql, outdated)
    rows = [{"word": word, "run": entry.run} for entry in changed for word in entry.words]
    transaction.insert("toolpost_words", rows)


def _items_in(rows: Sequence[Row]) -> list[daily_costs.Item]:
    return [daily_costs.Item(*item) for row in rows for item in loads(row["spent"])]
