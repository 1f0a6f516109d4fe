"""Named conversations: listing them, walking their turns, and saying a message again."""

from typing import NamedTuple

from msgspec.structs import replace

from toolpost.basics.errors import NotFoundError
from toolpost.basics.json_text import Json
from toolpost.journal.claims import repeats
from toolpost.journal.database import conditions
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs.append import amend
from toolpost.journal.runs.create import NewRun, create_run
from toolpost.journal.runs.read import hidden_in, load_run, load_state
from toolpost.machine.access import Access
from toolpost.machine.calls.record import timestamp
from toolpost.machine.history.conversation import LoadedRun, news_for_branch, withdraw_turn
from toolpost.machine.state import RunState

_NO_LIMIT = 2**31 - 1

# From a turn back towards the first, for at most so many turns, and no further than a given one.
_LINEAGE = """
    WITH RECURSIVE turns (id, after_run, message_id, depth) AS (
        SELECT id, after_run, message_id, 1 FROM toolpost_runs WHERE id = ? AND conversation = ?
        UNION ALL
        SELECT earlier.id, earlier.after_run, earlier.message_id, depth + 1
        FROM toolpost_runs earlier JOIN turns ON earlier.id = turns.after_run
        WHERE depth < ? AND turns.id <> ?
    )
    SELECT id, coalesce(message_id, id) AS message_id FROM turns ORDER BY depth DESC
"""


class Named(NamedTuple):
    id: str  # of its first run
    latest: str


class Turn(NamedTuple):
    message_id: str  # the client's own id for the prompt, or else the run's
    loaded: LoadedRun


def listing(transaction: Transaction, access: Access, before: str | None, limit: int) -> list[Json]:
    """Those with the newest turns first. `before` is the id of a latest turn."""
    where = conditions.of_runs(access, {"latest < ?": before})
    sql = f"""
        SELECT name, latest, run.status, run.updated, coalesce(origin.title, run.title) AS title
        FROM (
            SELECT name, id, latest FROM toolpost_conversations
            WHERE latest IS NOT NULL AND {where} ORDER BY latest DESC LIMIT ?
        ) named
        JOIN toolpost_runs run ON run.id = named.latest
        LEFT JOIN toolpost_runs origin ON origin.id = named.id
        ORDER BY latest DESC
    """
    return [
        {
            "id": row["name"],
            "title": row["title"],
            "status": row["status"],
            "latest": row["latest"],
            "updated": timestamp(row["updated"]),
        }
        for row in transaction.rows(sql, [*where.values, limit])
    ]


def named(transaction: Transaction, access: Access, name: str) -> Named | None:
    """`access` is one person's, since a name means nothing without its owner."""
    where = conditions.of_runs(access, {"name = ?": name})
    sql = f"SELECT id, latest FROM toolpost_conversations WHERE latest IS NOT NULL AND {where}"
    row = transaction.row(sql, where.values)
    return Named(row["id"], row["latest"]) if row else None


def find(transaction: Transaction, access: Access, name: str) -> Named:
    if found := named(transaction, access, name):
        return found
    raise absent(name)


def absent(name: str) -> NotFoundError:
    return NotFoundError(f"There is no conversation {name!r:.300}.")


def turns(
    transaction: Transaction,
    access: Access,
    name: str,
    until: str | None = None,
    limit: int | None = None,
) -> list[Turn]:
    """The turns that lead to the latest one, or to `until`, as they are now. Oldest first."""
    found = find(transaction, access, name)
    rows = transaction.rows(_LINEAGE, (until or found.latest, found.id, limit or _NO_LIMIT, ""))
    states = [load_state(transaction, row["id"]) for row in rows]
    hidden = hidden_in(transaction, found.id)
    return [
        Turn(row["message_id"], LoadedRun(state, None, hidden))
        for row, state in zip(rows, states, strict=True)
    ]


def current_turn(transaction: Transaction, access: Access, name: str) -> LoadedRun | None:
    """The newest turn that is running, or else the latest. An approval can wake an earlier one."""
    found = named(transaction, access, name)
    if found is None:
        return None
    sql = """
        SELECT id FROM toolpost_runs WHERE conversation = ? AND status = 'running' ORDER BY id DESC
    """
    for run_id in transaction.column("id", sql, (found.id,)):
        loaded = load_run(transaction, run_id)
        if not loaded.run.opened.direct:
            return loaded
    return load_run(transaction, found.latest)


def turn_of_message(
    transaction: Transaction, access: Access, name: str, message_id: str
) -> LoadedRun | None:
    """The newest turn that answered a client's message."""
    found = named(transaction, access, name)
    if found is None:
        return None
    sql = """
        SELECT id FROM toolpost_runs WHERE conversation = ? AND message_id = ?
        UNION SELECT id FROM toolpost_runs WHERE conversation = ? AND id = ? AND message_id IS NULL
        ORDER BY id DESC LIMIT 1
    """
    row = transaction.row(sql, (found.id, message_id) * 2)
    return load_run(transaction, row["id"]) if row else None


def branch(
    transaction: Transaction, access: Access, new: NewRun, replaced: RunState, most_unfinished: int
) -> LoadedRun:
    """Store a turn in place of `replaced` and those after it.

    Their requests for approval are withdrawn, and the model is told of what they did.
    """
    found = find(transaction, access, new.opened.name or "")
    rows = transaction.rows(_LINEAGE, (found.latest, found.id, _NO_LIMIT, replaced.id))
    dropped = [row["id"] for row in rows]
    if replaced.id not in dropped:  # an earlier branch has already left it behind
        dropped = [replaced.id]
    after = replaced.opened.after and replaced.opened.after[0]
    news = news_for_branch(repeats.side_effects(transaction, replaced), after)
    new = replace(new, opened=replace(new.opened, news=news), after=after, from_start=after is None)
    loaded = create_run(transaction, new, held=False, most_unfinished=most_unfinished)
    if loaded.run.id == new.id:
        for run_id in dropped:
            amend(transaction, run_id, withdraw_turn)
    return loaded
