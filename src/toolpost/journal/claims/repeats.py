"""What makes a write unique: its key in its tenant, and its arguments in its conversation.

Claims are read and taken in the transaction that stores "started".
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from toolpost.basics.errors import NotFoundError
from toolpost.basics.json_text import to_text
from toolpost.journal.claims import keys, quotas, switches, tool_history
from toolpost.journal.database.base import Row, Transaction, marks
from toolpost.journal.runs import leases
from toolpost.journal.runs.read import DamagedError, load_each, load_run
from toolpost.machine import events as ev
from toolpost.machine.calls.admission import Claims, Facts, Peer
from toolpost.machine.calls.identity import Action, checksums
from toolpost.machine.calls.record import arguments_of, result_of
from toolpost.machine.calls.transitions import OPEN, UNDECIDED, CallState, run_of
from toolpost.machine.deploys import possible_former_names
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState

_PEER = "id, status, turn, key, serial, expires, deployed, spent_at"
_CHANGE_CLAIMS = (
    *(ev.Claimed, ev.Deferred, ev.Doubted, ev.Cleared),
    *(ev.Result, ev.Released, ev.Contradicted, ev.Undone),
)
_UNNUMBER = "UPDATE toolpost_calls SET serial = NULL WHERE run_id = ? AND id = ?"
_LAST_RESTORE = "SELECT restored FROM toolpost_origin"
_LAST_WRITE = """
    SELECT coalesce(max(serial), 0) AS serial FROM toolpost_calls
    WHERE conversation = ? AND serial IS NOT NULL
"""


def depend_on(unwritten: Sequence[ev.Event], facts: Facts) -> bool:
    """Whether a run must be flushed before `read`. A reply alone claims nothing.

    A quota's total is always locked after the run, which a flush locks.
    """
    return bool(facts.draws) or any(isinstance(event, ev.CallEvent) for event in unwritten)


def lock_claims(transaction: Transaction, state: RunState, facts: Facts) -> None:
    """One verdict at a time in a conversation, and on a key. Take this before the run's own lock.

    The key's lock is the same for every spelling and every tool, since those are compared too.
    """
    transaction.serialise(f"conversation {state.repeat_scope}")
    for name in facts.action.folded_key_digests([""]) if facts.action else ():
        transaction.serialise(f"key {name}")


def read_claims(
    transaction: Transaction, loaded: LoadedRun, call: CallState, facts: Facts, now: float
) -> Claims:
    state = loaded.run
    if call.has_effect:
        transaction.read_ahead(_LAST_RESTORE)
        transaction.read_ahead(tool_history.ROSTERS, (state.opened.agent,))
    found = Claims(
        switches=switches.off(transaction),
        uses=quotas.uses(transaction, state, "quota", facts.draws, now),
        has_later_turn=call.has_effect
        and state.was_reopened
        and _has_later_turn(transaction, state),
        restored=last_restore(transaction) if call.has_effect else 0,
    )
    return _with_rivals(transaction, loaded, call, facts.action, found)


def _has_later_turn(transaction: Transaction, state: RunState) -> bool:
    """A call from outside is no turn: it follows none, and is never a name's latest."""
    sql = """
        SELECT 1 FROM toolpost_runs later WHERE conversation = ? AND created > ? AND (
            after_run IS NOT NULL OR EXISTS (
                SELECT 1 FROM toolpost_conversations named
                WHERE named.id = later.conversation AND named.latest = later.id
            )
        ) LIMIT 1
    """
    return transaction.row(sql, (state.opened.conversation, state.opened.at)) is not None


def last_restore(transaction: Transaction) -> float:
    return max(transaction.column("restored", _LAST_RESTORE), default=0.0)


def _with_rivals(
    transaction: Transaction,
    loaded: LoadedRun,
    call: CallState,
    action: Action | None,
    found: Claims,
) -> Claims:
    if action is None:
        return found
    state, others = loaded.run, []
    if call.has_effect:
        known = tool_history.of_agent(transaction, state.opened.agent, action.roster)
        others = possible_former_names(action.names, known)
    fingerprints, own_keys = action.fingerprints(action.names), action.key_digests(action.names)
    peers = _peers(transaction, loaded, call, fingerprints, own_keys)
    holders, similar = _key_holders(transaction, loaded, action, others)
    for peer in _peers(transaction, loaded, call, action.fingerprints(others), []):
        if peer.status in ("done", *UNDECIDED):
            similar.setdefault(peer.id, peer)
    last_write = 0
    if peers:
        (last_write,) = transaction.column("serial", _LAST_WRITE, (state.repeat_scope,))
    actions = own_keys or keys.keyless_actions(state, fingerprints)
    return replace(
        found,
        key_holders=holders,
        peers=peers,
        similar=list(similar.values()),
        last_write=last_write,
        handed_on=keys.handed_on(transaction, actions) if call.has_effect else None,
    )


def _peers(
    transaction: Transaction,
    loaded: LoadedRun,
    call: CallState,
    fingerprints: Sequence[str],
    key_digests: Sequence[str],
) -> list[Peer]:
    """The conversation's other calls that have one of these."""
    state = loaded.run
    first = state.repeat_scope
    found: dict[str, Peer] = {}
    if key_digests:
        where = f"conversation = ? AND key IN ({marks(key_digests)})"
        sql = f"SELECT {_PEER} FROM toolpost_calls WHERE {where}"
        for row in transaction.rows(sql, (first, *key_digests)):
            found[row["id"]] = _peer(row, state, same_arguments=False)
    if fingerprints:
        sql = f"""
            SELECT {_PEER} FROM toolpost_fingerprints own
            JOIN toolpost_calls call ON call.run_id = own.run_id AND call.id = own.call_id
            WHERE own.conversation = ? AND fingerprint IN ({marks(fingerprints)}) AND is_rival = 1
        """
        for row in transaction.rows(sql, (first, *fingerprints)):
            found[row["id"]] = _peer(row, state, same_arguments=True)
    peers = [found[id] for id in sorted(found) if id != call.id]
    latest = max(peers, key=lambda peer: peer.order, default=None)
    return [
        _with_words(transaction, loaded, peer) if peer is latest or peer.same_turn else peer
        for peer in peers
    ]


def _peer(row: Row, state: RunState, same_arguments: bool) -> Peer:
    return Peer(
        row["id"],
        row["status"],
        same_turn=row["turn"] == state.turn,
        same_arguments=same_arguments,
        has_key=row["key"] is not None,
        order=row["serial"] or 0,
        expires=row["expires"],
        deployed=row["deployed"],
        started=row["spent_at"],
    )


def _key_holders(
    transaction: Transaction, loaded: LoadedRun, action: Action, others: Sequence[str]
) -> tuple[list[Peer], dict[str, Peer]]:
    """Those that hold this very key, and by id those that hold one that may be the same."""
    names = [*action.names, *others]
    own_keys = action.key_digests(action.names)
    exact, similar = [], {}
    spellings = [*action.key_digests(names), *action.respelt_key_digests(names)]
    for row in keys.holders(transaction, spellings, action.folded_key_digests(names)):
        stored, own = set(row.checksums.split()), checksums(action.fingerprints(action.names))
        peer = Peer(row.call_id, row.status, same_arguments=not stored or bool(stored & own))
        if row.principal == loaded.run.opened.principal:
            peer = _with_words(transaction, loaded, peer)
        if row.key in own_keys and row.status != "failed":
            exact.append(peer)
        else:
            similar[peer.id] = peer
    return exact, similar


def _with_words(transaction: Transaction, loaded: LoadedRun, peer: Peer) -> Peer:
    """The peer with its masked arguments and result, unless those are gone."""
    if peer.status in OPEN:
        return peer
    if peer.id not in loaded.run.calls:
        try:
            loaded = load_run(transaction, run_of(peer.id))
        except (NotFoundError, DamagedError):
            return peer
    call = loaded.run.calls.get(peer.id)  # a restore may have lost it, and kept its key
    if call is None or call.status != peer.status or loaded.run.opened.erased:
        return peer
    return peer._replace(
        arguments=to_text(arguments_of(loaded, call)),
        result=result_of(loaded, call),
        own_result=call.own_result and loaded.masker.known(call.own_result),
        idempotency_key=call.idempotency_key,
    )


def update_claims(transaction: Transaction, state: RunState, events: Sequence[ev.Event]) -> None:
    """Take and free claims as these events require."""
    judged = {event.call for event in events if isinstance(event, ev.Admitted | ev.Held)}
    add_fingerprints(transaction, state, [state.calls[id] for id in sorted(judged)])
    for event in events:
        if not (isinstance(event, ev.CallEvent) and state.calls[event.call].has_effect):
            continue
        if isinstance(event, ev.Started) and not state.calls[event.call].is_action:
            leases.begin_attempt(transaction, event.attempt, event.call)
        if isinstance(event, _CHANGE_CLAIMS):
            _update_claim(transaction, state, state.calls[event.call], event)


def add_fingerprints(transaction: Transaction, state: RunState, calls: Iterable[CallState]) -> None:
    place = {"conversation": state.repeat_scope, "run_id": state.id}
    rows = [
        place | {"fingerprint": fingerprint, "call_id": call.id}
        for call in calls
        for fingerprint in sorted(call.fingerprints)
    ]
    transaction.insert("toolpost_fingerprints", rows, "ON CONFLICT DO NOTHING")


def _update_claim(
    transaction: Transaction, state: RunState, call: CallState, event: ev.Event
) -> None:
    if call.claim is None and not call.was_cleared:
        return
    if call.claim is None or not call.counts:
        transaction.execute(_UNNUMBER, (state.id, call.id))
        if call.is_half_done:  # so that whoever approves another try is warned
            keys.hold(transaction, state, call)
        else:
            keys.free(transaction, call)
        keys.hand_on(transaction, state, call)
        if call.parent and call.parent.status == "failed" and not call.parent.is_half_done:
            keys.free(transaction, call.parent)
        return
    keys.hold(transaction, state, call)
    is_end_of_action = call.is_action and isinstance(event, ev.Result)
    if is_end_of_action:  # it counts as made after its steps
        transaction.execute(_UNNUMBER, (state.id, call.id))
    if is_end_of_action or isinstance(event, ev.Claimed | ev.Contradicted):
        number_write(transaction, state, call)
    if isinstance(event, ev.Contradicted):
        keys.take_back(transaction, call.id)
    if call.claim.key_from and not call.is_suspended:
        keys.take_back(transaction, call.claim.key_from)


def number_write(transaction: Transaction, state: RunState, call: CallState) -> None:
    sql = f"""
        UPDATE toolpost_calls SET serial = 1 + ({_LAST_WRITE})
        WHERE run_id = ? AND id = ? AND serial IS NULL
    """
    transaction.execute(sql, (state.repeat_scope, state.id, call.id))


def side_effects(transaction: Transaction, state: RunState) -> list[CallState]:
    """The conversation's writes that happened or still may, on every branch, oldest first."""
    sql = f"""
        SELECT id, run_id FROM toolpost_calls
        WHERE run_id IN (SELECT id FROM toolpost_runs WHERE conversation = ?)
        AND effect <> 'read' AND (serial IS NOT NULL OR status IN {OPEN}) ORDER BY at, id
    """
    rows = transaction.rows(sql, (state.opened.conversation,))
    calls: dict[str, CallState] = {}
    for turn in load_each(transaction, [row["run_id"] for row in rows]):
        calls |= turn.run.calls
    found = [calls[row["id"]] for row in rows if row["id"] in calls]
    return [call for call in found if call.parent is None]
