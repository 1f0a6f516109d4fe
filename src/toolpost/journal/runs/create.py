"""Storing a new run: its key, its place in its conversation, and its first event."""

from msgspec import Struct
from msgspec.structs import replace

from toolpost.basics.errors import ConflictError, NotFoundError
from toolpost.basics.json_text import digest, to_text
from toolpost.journal.database.base import Row, Transaction, marks, updating
from toolpost.journal.runs import leases, summary_rows, toolsets
from toolpost.journal.runs.read import (
    events_of,
    find_run,
    fold_stored,
    hidden_in,
    load_each,
    load_run,
    load_state,
)
from toolpost.machine import events as ev
from toolpost.machine.access import NO_TENANT, Access, Principal
from toolpost.machine.calls.transitions import CallState, run_of
from toolpost.machine.history.conversation import (
    Followed,
    LoadedRun,
    check_can_follow,
    check_is_same_start,
    open_next_turn,
)
from toolpost.machine.resume import due
from toolpost.machine.state import UNFINISHED, RunState
from toolpost.machine.toolset import Toolset
from toolpost.machine.views import title_of

FIRST_EPOCH = 1


class CrowdedError(ConflictError):
    """A principal has too many unfinished runs."""


class NewRun(Struct, frozen=True, kw_only=True):
    id: str
    opened: ev.Opened  # as if it began a conversation
    toolset: Toolset
    key: str | None = None
    other_keys: tuple[str, ...] = ()  # which find the same run, and are not stored
    trusts_key: bool = False  # the key is made from the call, so the two need no comparing
    after: str | None = None  # in a named conversation, it branches from this turn
    from_start: bool = False  # it branches from before the named conversation's first turn
    message_id: str | None = None  # a chat client's own id for the prompt


def create_run(
    transaction: Transaction, new: NewRun, held: bool, most_unfinished: int | None = None
) -> LoadedRun:
    """Store the run, `held` by its creator or else due. A key that was used gives its run."""
    new = replace(new, opened=replace(new.opened, at=transaction.now()))
    opened = new.opened
    person = to_text([opened.tenant, opened.principal])
    if most_unfinished:
        transaction.serialise(f"runs of {person}")
    if new.key is not None:
        transaction.serialise(f"key {_stored_key(new.key, opened)} of {person}")
        if existing := started_by_key(transaction, new):
            return existing
    if most_unfinished:
        _check_room(transaction, opened, most_unfinished)
    opened = _placed(transaction, new)
    is_first = opened.conversation == new.id
    loaded = LoadedRun(
        RunState(new.id, opened, new.toolset),
        earlier=None if opened.after else (),
        hidden=() if is_first else hidden_in(transaction, opened.conversation),
    )
    _insert(transaction, loaded, new, held)
    return loaded


def free_key(transaction: Transaction, run_id: str) -> None:
    transaction.execute("UPDATE toolpost_runs SET start_key = NULL WHERE id = ?", (run_id,))


def _stored_key(key: str | None, opened: ev.Opened) -> str | None:
    if key is None:
        return None
    return digest(ascii(key)) if opened.tenant is None else digest(ascii(key), opened.tenant)


def started_by_key(transaction: Transaction, new: NewRun) -> LoadedRun | None:
    keys = [_stored_key(key, new.opened) for key in (new.key, *new.other_keys)]
    sql = f"SELECT id FROM toolpost_runs WHERE principal = ? AND start_key IN ({marks(keys)})"
    row = transaction.row(sql, (new.opened.principal, *keys))
    if row is None:
        return None
    existing = load_run(transaction, row["id"])
    if not new.trusts_key:
        check_is_same_start(existing.run, new.opened, new.after)
    return existing


def _check_room(transaction: Transaction, opened: ev.Opened, most: int) -> None:
    sql = f"""
        SELECT count(*) AS runs FROM toolpost_runs
        WHERE principal = ? AND tenant = ? AND status IN {UNFINISHED}
    """
    (count,) = transaction.column("runs", sql, (opened.principal, opened.tenant or NO_TENANT))
    if count >= most:
        raise CrowdedError(
            f"{opened.principal} has {most} unfinished runs, which is the limit. "
            "Decide or cancel some first."
        )


def _placed(transaction: Transaction, new: NewRun) -> ev.Opened:
    """The opening, with what it takes from the conversation that it joins."""
    opened, after = new.opened, new.after
    owner = Access.of_owner(Principal(opened.principal, tenant=opened.tenant))
    if after is not None:
        name = find_run(transaction, owner, after).run.opened.name
        if opened.name not in (None, name):
            raise ConflictError(f"{after} is not a turn of the conversation {opened.name!r}.")
        opened = replace(opened, name=name)
    if opened.name is not None and (named := _lock_name(transaction, opened)):
        opened = replace(opened, conversation=named["id"])
        if named["latest"] and not opened.direct:
            _check_latest(transaction, opened, named["latest"])
            after = after or (None if new.from_start else named["latest"])
    if after is None:
        return opened
    leases.lock(transaction, after)  # against a purge, an erasure and a resume
    previous = load_state(transaction, after)
    check_can_follow(previous, named=opened.name is not None)
    followed, undone = _followed(transaction, previous), _reversed_since(transaction, previous)
    return open_next_turn(opened, previous, followed, undone)


def _lock_name(transaction: Transaction, opened: ev.Opened) -> Row | None:
    """Two messages at once take turns here, so they never fork a named conversation."""
    naming = (opened.tenant or NO_TENANT, opened.principal, opened.agent, opened.name)
    transaction.serialise(f"name {to_text(naming)}")
    sql = """
        SELECT id, latest FROM toolpost_conversations
        WHERE tenant = ? AND principal = ? AND agent = ? AND name = ?
    """
    return transaction.row(sql, naming)


def _check_latest(transaction: Transaction, opened: ev.Opened, latest: str) -> None:
    if len(opened.messages) > 1:
        raise ConflictError(f"The conversation {opened.name!r} has begun, so it takes no history.")
    sql = "SELECT 1 FROM toolpost_runs WHERE id = ? AND status = 'running'"
    if transaction.row(sql, (latest,)):
        raise ConflictError(
            f"The conversation {opened.name!r} is busy: its latest turn, {latest}, is running. "
            "Wait for it, or resume or cancel it."
        )


def _followed(transaction: Transaction, previous: RunState) -> list[Followed]:
    followed = []
    for run_id, head in previous.opened.follows:
        try:
            events = events_of(transaction, run_id)
        except NotFoundError:
            continue
        told, now = (fold_stored(transaction, run_id, some) for some in (events[:head], events))
        followed.append(Followed(told, now))
    return followed


def _reversed_since(transaction: Transaction, previous: RunState) -> list[CallState]:
    """The conversation's calls that were undone or released after that turn began."""
    sql = "SELECT id FROM toolpost_calls WHERE conversation = ? AND reversed_at > ? ORDER BY id"
    ids = transaction.column("id", sql, (previous.repeat_scope, previous.opened.at))
    turns = [each.run for each in load_each(transaction, map(run_of, ids))]
    return [call for turn in turns for call in turn.calls.values() if call.id in ids]


def _insert(transaction: Transaction, loaded: LoadedRun, new: NewRun, held: bool) -> None:
    state = loaded.run
    opened = state.opened
    toolsets.store(transaction, state.toolset)
    row = summary_rows.owner_columns(state) | {
        "id": state.id,
        "conversation": opened.conversation,
        "after_run": opened.after and opened.after[0],
        "start_key": _stored_key(new.key, opened),
        "has_history": int(len(opened.messages) > 1),
        "message_id": new.message_id,
        "status": state.status,
        "title": title_of(loaded),
        "created": opened.at,
        "updated": opened.at,
        "head": state.head,
        "due": due(state),
    }
    if held:
        leases.insert_held(transaction, row, FIRST_EPOCH)
    else:
        transaction.insert("toolpost_runs", [row])
    transaction.insert(
        "toolpost_events", [{"run_id": state.id, "seq": 1, "body": ev.encode(opened)}]
    )
    summary_rows.write_calls(transaction, state, state.batch)
    labels = [{"label": digest(*pair), "run_id": state.id} for pair in opened.labels.items()]
    transaction.insert("toolpost_labels", labels)
    if state.hidden:
        summary_rows.hide(transaction, loaded)
    if opened.name is not None:
        _name(transaction, state)
    if not held:
        transaction.enqueue(opened.agent, state.id, due(state))


def _name(transaction: Transaction, state: RunState) -> None:
    """A call from outside joins a conversation, and is no turn of it."""
    row = summary_rows.owner_columns(state) | {
        "name": state.opened.name,
        "id": state.opened.conversation,
    }
    if state.opened.direct:
        transaction.insert("toolpost_conversations", [row], "ON CONFLICT DO NOTHING")
    else:
        change = updating("tenant, principal, agent, name", "latest")
        transaction.insert("toolpost_conversations", [row | {"latest": state.id}], change)
