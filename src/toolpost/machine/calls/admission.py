"""Whether a call may run. Each rule of the way is one function here, in the order that it applies.

    allowlist → schema → scopes → check → switched off? → repeat? → quotas → confirm

The runtime gathers `Facts` from the tool and its hooks, and the journal reads `Claims` inside the
transaction that stores the verdict, so nothing can change between the look and the start. A call
that was held comes the whole way again when it is approved, under the tool as it then is.

To learn why a call was held or refused, read the `rule` of its `Held` or `Refused` event:

    allowlist         _by_allowlist        scopes   _by_scopes
    schema, changed   _by_schema           repeat   _by_repeats, or _done_before if it was held
    check, hook       _by_hooks            quota    _by_quotas, or _hold_for if it was held
    confirm           _hold_for            restored, withdrawn   _warnings
    disabled          switches.when_off
"""

from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec import Struct, field
from msgspec.structs import replace

from toolpost.basics.text import cut_to_bytes
from toolpost.machine import events as ev
from toolpost.machine.calls import quotas, switches
from toolpost.machine.calls.actions import is_covered_by_action
from toolpost.machine.calls.identity import (
    Action,
    HandedOnKey,
    are_same_previews,
    are_same_values,
    idempotency_key_from,
)
from toolpost.machine.calls.switches import Switch
from toolpost.machine.calls.transitions import OPEN, UNDECIDED, CallState, CallStatus
from toolpost.machine.state import RunState
from toolpost.machine.toolset import Effect

IMPORTED = "history"  # stands for the id of a write that only imported history shows

REPEAT_SECONDS = 3600

_NOT_PERMITTED = "Not run: this call is not permitted."
_NOT_JUDGED = "Not run: this call could not be checked just now. It can be tried again later."
_LONGEST_NOTE = 500

ClaimT = TypeVar("ClaimT", bound=ev.Claimed)


class HookFailure(NamedTuple):
    """A hook raised, hung, or gave something that cannot be used."""

    hook: str
    note: str = ""  # for a person
    message: str | None = None  # of a ToolError, which the model may read


class Facts(Struct, frozen=True, kw_only=True):
    """What today's tool and its hooks say of a call. The defaults stand for no objection."""

    effect: Effect | None  # None if the agent no longer has the tool
    scopes: frozenset[str] = frozenset()
    invalid: str | None = None  # how the arguments miss the schema that the run was offered
    outgrown: bool = False  # they fit that schema, and today's tool does not take them
    values: ev.Values = field(default_factory=ev.Values)
    action: Action | None = None  # None if the call has no repeats to be recognised by
    definition: str = ""  # a digest of the tool
    has_receipt: bool = False
    is_action: bool = False
    names: Sequence[str] = ()  # all that the tool has had
    failure: HookFailure | None = None
    allowed: bool = True  # by `check`
    refused_by: str = "check hook"  # with its function's name
    confirm: bool = False
    request: ev.ApprovalRequest = field(default_factory=ev.ApprovalRequest)
    draws: tuple[ev.QuotaCharge, ...] = ()
    imported: str | None = None  # the result of the same write in imported history


class Peer(NamedTuple):
    """Another call that asks for the same action, or for one that may be the same."""

    id: str
    status: CallStatus
    same_turn: bool = False  # of this run, or of direct calls that count as one run
    same_arguments: bool = True  # otherwise it has only the key in common
    has_key: bool = False
    order: int = 0  # among the conversation's started writes, from 1
    expires: float | None = None  # of its request for approval, or of its approval
    deployed: float = 0  # when the process that asked for that approval had loaded its agent
    started: float | None = None
    arguments: str | None = None  # these four are left out where the asker may not read them
    result: str | None = None
    own_result: str | None = None
    idempotency_key: str | None = None


class Claims(Struct, frozen=True, kw_only=True):
    """What other calls hold. Repeats and released calls hold nothing, and are left out."""

    key_holders: Sequence[Peer] = ()  # anywhere in the tenant. Only late evidence makes two.
    peers: Sequence[Peer] = ()  # anywhere in the conversation, on any branch
    similar: Sequence[Peer] = ()  # with the key spelt otherwise, or of a tool that may be renamed
    last_write: int = 0  # the order of the conversation's latest write that may have happened
    handed_on: HandedOnKey | None = None
    uses: Mapping[str, quotas.Use] = field(default_factory=dict)
    has_later_turn: bool = False  # read only for a run that was reopened
    switches: Sequence[Switch] = ()  # those that are off
    restored: float = 0  # when the store last found that it had been restored


class Moment(NamedTuple):
    """The circumstances of one verdict."""

    now: float
    attempt: str | None = None  # an id for the attempt, if it is the call's turn to start
    patient: bool = False  # the driver will wait a moment for the same action to finish elsewhere
    deployed: float = 0  # when this process loaded its agent


def screen(state: RunState, call: CallState, facts: Facts) -> ev.Event | None:
    """The rules that concern this call alone. Once one refuses, no further hook is run."""
    refusal = (
        _by_allowlist(state, call, facts)
        or _by_schema(call, facts)
        or _by_scopes(state, call, facts)
        or _by_hooks(state, call, facts)
    )
    if call.awaits_receipt and (refusal or not facts.has_receipt):
        return ev.Postponed(call.id, 0, is_last=True)
    if refusal and call.attempts and call.has_effect:  # an earlier attempt may have happened
        return ev.Doubted(call.id, "It was interrupted, and is no longer permitted to run again.")
    return refusal


def needs_claims(call: CallState, facts: Facts) -> bool:
    """Most reads depend on no other call, and another attempt already holds its claims."""
    return not call.attempts and bool(call.has_effect or facts.draws or facts.action)


def may_start_unwritten(state: RunState, call: CallState, facts: Facts) -> bool:
    """Whether it is a free read, which holds nothing and can simply run again after a crash.

    After one, every attempt is stored first and so counted, in case a read is what kills it.
    """
    if state.was_cut_off:
        return False
    is_first_look = call.status == "queued" and not call.has_effect and call.parent is None
    is_free = call.offer is not None and not call.offer.cost
    return is_first_look and is_free and not (facts.confirm or needs_claims(call, facts))


def verdict(
    state: RunState, call: CallState, facts: Facts, claims: Claims, moment: Moment
) -> list[ev.Event]:
    """The whole way. No events means: wait a moment, and ask again."""
    if refusal := screen(state, call, facts):
        return [refusal]
    switch = switches.covering(claims.switches, state, call, facts.names)
    if switch and not (call.edit and call.status == "queued"):  # an edit is only held again
        return [switches.when_off(call, switch)]
    if call.attempts:  # another try of a call that already holds its claims
        return [ev.Started(call.id, moment.attempt or "")]
    claims = _without_old_writes(state, _without_fellow_steps(call, claims), moment.now)
    # Whoever decides an action also settles its steps and its undos.
    approver = facts.request.approver or (call.parent.approver if call.parent else None)
    admitted = ev.Admitted(call.id, facts.values, approver)
    if _has_twin_ahead(state, call, claims):  # it is judged again when that one has finished
        return [admitted]
    is_running_elsewhere = any(peer.status == "running" for peer in _rivals(call, claims))
    if is_running_elsewhere and moment.patient:
        return []
    if result := _by_repeats(state, call, claims, moment.now) or _by_quotas(call, facts, claims):
        return [result]
    hold = _hold_for(state, call, facts, claims, moment)
    if hold and not (call.status == "approved" and _was_granted(call, hold, moment.now)):
        return [hold]
    if moment.attempt is None:  # nothing stands in its way, but its turn has not come
        return [admitted]
    draws = quotas.as_met(facts.draws, claims.uses)
    started = ev.Started(call.id, moment.attempt, draws, facts.has_receipt)
    if call.has_effect:
        started = with_idempotency_key(started, facts.values.key, claims.handed_on)
    if call.status == "approved" and call.values == facts.values:
        return [started]
    return [admitted, started]


def review(
    state: RunState, call: CallState, facts: Facts, moment: Moment, ran_hooks: bool
) -> list[ev.Event]:
    """What a deploy means for a call that is waiting or approved.

    One that no longer fits is refused, and a person is not left to answer a question that today's
    tool would not ask. Everything else is judged when the call comes to run.
    """
    if refusal := _by_allowlist(state, call, facts) or _by_schema(call, facts):
        return [refusal]
    shown = call.hold
    has_answers = ran_hooks and screen(state, call, facts) is None
    if shown is None or call.status != "waiting" or not has_answers:
        return []
    today = replace(
        shown,
        values=facts.values,
        request=facts.request,
        expires=_expiry(state, facts, moment),
        definition=facts.definition,
        deployed=moment.deployed,
    )
    is_same_need = _need_of(today) == _need_of(shown)
    is_unchanged = is_same_need and has_same_values(call, shown.values, facts.values)
    return [] if is_unchanged or _was_granted(call, today, moment.now) else [today]


def with_idempotency_key(claim: ClaimT, key: str | None, handed_on: HandedOnKey | None) -> ClaimT:
    """An action keeps its idempotency key from one try to the next. `key` is its business key."""
    if handed_on is None:
        return replace(claim, idempotency_key=idempotency_key_from(key or claim.call))
    return replace(
        claim,
        idempotency_key=handed_on.key,
        key_from=handed_on.call_id,
        key_was_sent=handed_on.was_sent,
    )


# allowlist → schema → scopes → check


def _by_allowlist(state: RunState, call: CallState, facts: Facts) -> ev.Refused | None:
    if call.offer is None and call.parent:
        words = "Not run: this step was not among those of its action when that began."
        return ev.Refused(call.id, words, "allowlist")
    if call.offer is None:
        tools = ", ".join(spec.name for spec in state.toolset.specs_with(state.found)) or "none"
        words = f"There is no tool named {call.tool[:64]!r}. The tools are: {tools}."
        return ev.Refused(call.id, words, "allowlist", _lacking_scopes(state, facts))
    if state.opened.tool_choice == "none":
        words = "Not run: tools are turned off for this run. Answer in words."
    elif facts.effect != call.offer.effect or facts.is_action != call.is_action:
        words = "Not run: this tool is no longer available."
    else:
        return None
    return ev.Refused(call.id, words, "allowlist")


def _by_schema(call: CallState, facts: Facts) -> ev.Refused | None:
    was_valid = call.status != "queued"
    has_other_values = (
        call.attempts > 0
        and call.values is not None
        and facts.failure is None
        and not has_same_values(call, call.values, facts.values)
    )
    if facts.outgrown or (was_valid and facts.invalid is not None) or has_other_values:
        words = "Not run: the tool has changed since this run began, and no longer takes these"
        note = "The tool changed, and this call no longer fits it."
        return ev.Refused(call.id, f"{words} arguments. It needs a new turn.", "changed", note)
    if facts.invalid is not None:
        words = f"Invalid arguments: {facts.invalid}. Correct them and call again."
        return ev.Refused(call.id, words, "schema")
    return None


def has_same_values(call: CallState, before: ev.Values, today: ev.Values) -> bool:
    """Whether today's tool would be given what a person was shown, or what was started."""
    is_bound_alike = before.bound in (None, today.bound)
    is_comparable = bool(before.fingerprints and today.fingerprints)
    if is_comparable and set(before.fingerprints).isdisjoint(today.fingerprints):
        return False
    shown, given = before.arguments or call.given, today.arguments or call.given
    return is_bound_alike and are_same_values(shown, given)


def _by_scopes(state: RunState, call: CallState, facts: Facts) -> ev.Refused | None:
    if note := _lacking_scopes(state, facts):
        return ev.Refused(call.id, _NOT_PERMITTED, "scopes", note)
    return None


def _lacking_scopes(state: RunState, facts: Facts) -> str:
    missing = ", ".join(sorted(facts.scopes.difference(state.scopes)))
    return missing and f"The principal lacks the scope {missing}."


def _by_hooks(state: RunState, call: CallState, facts: Facts) -> ev.Refused | None:
    failure = facts.failure
    if failure and failure.message is not None:
        words = cut_to_bytes(f"Not run: {failure.message}", state.limits.result_bytes)
        note = f"Its {failure.hook} refused it. {failure.note}".strip()
        return ev.Refused(call.id, words, "check", note)
    if failure:
        return ev.Refused(call.id, _NOT_JUDGED, "hook", f"Its {failure.hook} {failure.note}.")
    if not facts.allowed:
        return ev.Refused(call.id, _NOT_PERMITTED, "check", f"Its {facts.refused_by} gave False.")
    return None


def reason_in(refusal: str) -> str:
    """A refusal's own words, without their beginning for the model."""
    return refusal.removeprefix("Not run: ")


# repeat?


def _without_fellow_steps(call: CallState, claims: Claims) -> Claims:
    """Two equal steps of one action are both meant, unless they have a key."""
    if call.parent is None:
        return claims
    fellows = {step.id for step in call.parent.steps}
    return replace(claims, peers=[p for p in claims.peers if p.id not in fellows])


def _without_old_writes(state: RunState, claims: Claims, now: float) -> Claims:
    """Calls from MCP have no conversation, so a person's last hour stands for one."""
    if state.opened.repeat_scope is None:
        return claims
    since = now - REPEAT_SECONDS
    peers = [p for p in claims.peers if p.status != "done" or (p.started or now) > since]
    return replace(claims, peers=peers)


def _has_twin_ahead(state: RunState, call: CallState, claims: Claims) -> bool:
    """Whether an unfinished call before this one, in the same reply, is the same write."""
    if not (call.has_effect and claims.peers) or call.parent:
        return False
    ahead = {other.id for other in state.batch[: state.batch.index(call)]}
    return any(peer.id in ahead and peer.status in OPEN for peer in claims.peers)


def _rivals(call: CallState, claims: Claims) -> list[Peer]:
    """The calls that this write must not duplicate."""
    if not call.has_effect:
        return []
    return [*claims.key_holders, *claims.peers]


def _by_repeats(state: RunState, call: CallState, claims: Claims, now: float) -> ev.Event | None:
    """The repeats that need no person. `_done_before` has those that do."""
    for peer in _rivals(call, claims):
        if peer.status in UNDECIDED:
            words = "Not run: an earlier attempt at this action has no known outcome yet."
            return ev.Refused(call.id, f"{words} Do not try again.", "repeat", repeat_of=peer.id)
    for peer in _rivals(call, claims):
        is_latest_write = peer.same_turn and peer.order == claims.last_write
        is_same_write = peer.same_arguments and (peer in claims.key_holders or is_latest_write)
        if peer.status == "done" and is_same_write:
            told = _told_of(state, peer, "Repeat: this was already done, so it was not run again.")
            original = peer.own_result if call.is_step else None
            return ev.Repeated(call.id, told, peer.id, peer.idempotency_key, original)
    for peer in claims.key_holders:
        words = "Not run: this can be done only once, and it was already done with other arguments."
        return ev.Refused(call.id, _told_of(state, peer, words), "repeat", repeat_of=peer.id)
    for peer in claims.peers:
        if peer.status == "denied" and peer.same_turn and peer.same_arguments:
            words = f"Already denied in this run. {peer.result or ''}".strip()
            return ev.Denied(call.id, words, peer.id)
    if queued := _queued_elsewhere(state, call, claims, now):
        words = "Not queued again: the same call is already waiting for a person's approval."
        return ev.Refused(call.id, words, "repeat", repeat_of=queued.id)
    return None


def unreviewed_rival(
    state: RunState, call: CallState, claims: Claims, moment: Moment, reviewed: Container[str]
) -> str | None:
    """A call that an older process queued must be reviewed before it can refuse this one."""
    rival = _queued_elsewhere(state, call, claims, moment.now)
    if rival is None or rival.deployed >= moment.deployed or rival.id in reviewed:
        return None
    return rival.id


def _queued_elsewhere(state: RunState, call: CallState, claims: Claims, now: float) -> Peer | None:
    """A named conversation goes on while a turn waits, and must not queue its write twice."""
    if state.opened.name is None or call.hold is not None:
        return None
    for peer in _rivals(call, claims):
        has_expired = peer.expires is not None and peer.expires <= now
        if peer.status in ("waiting", "approved") and not (has_expired or peer.id in state.calls):
            return peer
    return None


def _told_of(state: RunState, peer: Peer, words: str) -> str:
    if peer.arguments is None:
        return words
    words += f" It was done with the arguments {peer.arguments[:1000]}, "
    return cut_to_bytes(f"{words}and the result was: {peer.result}", state.limits.result_bytes)


def _done_before(call: CallState, facts: Facts, claims: Claims) -> Peer | None:
    """The latest time that the same write was done, where doing it again may be meant.

    That is in this run before another write (on, off, on), in another turn, or in imported
    history. Outside its own run, a write with a new key is new unless the earlier one had none.
    """
    if not call.has_effect:
        return None
    done = [peer for peer in claims.peers if peer.status == "done" and peer.same_arguments]
    if facts.values.key:
        done = [peer for peer in done if peer.same_turn or not peer.has_key]
    if done:
        return max(done, key=lambda peer: peer.order)
    if facts.imported is not None:
        return Peer(IMPORTED, "done", result=facts.imported)
    return None


# quotas → confirm


def _by_quotas(call: CallState, facts: Facts, claims: Claims) -> ev.Refused | None:
    for draw in quotas.exceeded(facts.draws, claims.uses):
        if not draw.asks:
            why = quotas.explain(draw, claims.uses[draw.name])
            met = quotas.as_met(facts.draws, claims.uses)
            return ev.Refused(call.id, f"Not run: {why}", "quota", draws=met)
    return None


def _hold_for(
    state: RunState, call: CallState, facts: Facts, claims: Claims, moment: Moment
) -> ev.Held | None:
    """What a person must be asked, if anything. The first reason that applies names the rule."""
    earlier = _done_before(call, facts, claims)
    warnings = _warnings(state, call, claims)
    over = quotas.exceeded(facts.draws, claims.uses)
    reasons: list[tuple[ev.Rule, str]] = []
    if earlier:
        when = "in the last hour" if state.opened.repeat_scope else "earlier in this conversation"
        words = f"The same call was done {when} ({earlier.id}): "
        reasons.append(("repeat", f"{words}{earlier.result or ''}"))
    reasons += warnings.values()
    for draw in over:
        why = quotas.explain(draw, claims.uses[draw.name])
        reasons.append(("quota", f"It goes over a limit: {why}"))
    if (facts.confirm and not is_covered_by_action(call, facts.request)) or call.edit:
        reasons.append(("confirm", ""))
    if not reasons:
        return None
    approved = call.grants[-1].hold.request if call.grants else facts.request
    if not are_same_previews(approved.preview, facts.request.preview):
        reasons.append(("confirm", "What it would change is no longer what was approved."))
    shown = earlier or next(iter(claims.similar), None)
    start = with_idempotency_key(ev.Started(call.id), facts.values.key, claims.handed_on)
    return ev.Held(
        call.id,
        facts.values,
        expires=_expiry(state, facts, moment),
        rule=reasons[0][0],
        request=facts.request,
        earlier=shown.id if shown else None,
        warnings=tuple(warnings),
        draws=quotas.as_met(facts.draws, claims.uses),
        over=tuple(draw.name for draw in over),
        note=" ".join(note[:_LONGEST_NOTE] for _, note in reasons if note),
        idempotency_key=start.idempotency_key if call.has_effect else None,
        definition=facts.definition,
        deployed=moment.deployed,
    )


def _expiry(state: RunState, facts: Facts, moment: Moment) -> float:
    return moment.now + (facts.request.seconds or state.limits.approval_seconds)


def _warnings(state: RunState, call: CallState, claims: Claims) -> dict[str, tuple[ev.Rule, str]]:
    """Why a write may already have been made, or no longer be wanted."""
    warnings: dict[str, tuple[ev.Rule, str]] = {}
    if not call.has_effect:
        return warnings
    if call.is_undo and call.parent:
        if (call.parent.started or 0) < claims.restored and not call.was_cleared:
            words = "The store was restored, copied or failed over after the call that this undoes"
            warnings["restored"] = ("restored", f"{words}, so it may already have been undone.")
        return warnings
    for peer in claims.similar:
        standing = "was done" if peer.status == "done" else "has no known outcome yet"
        words = (
            f"It may repeat {peer.id}, which {standing}. That call spelt its key in another way, "
            "or was of a tool that may since have been renamed."
        )
        if peer.status == "failed":
            words = f"It repeats {peer.id}, which was left half done. Some of its steps may stand."
        details = f"Its arguments were {peer.arguments}" if peer.arguments else ""
        warnings[peer.id] = ("repeat", f"{words} {details}".strip())
    if state.opened.at < claims.restored and not call.was_cleared:
        words = "The store was restored, copied or failed over after this run began"
        warnings["restored"] = ("restored", f"{words}, so the run may already have made this call.")
    if (state.is_superseded or claims.has_later_turn) and not call.is_step:
        words = "The conversation has moved on since this turn"
        warnings["withdrawn"] = ("withdrawn", f"{words}, so the request may have been withdrawn.")
    return warnings


def _was_granted(call: CallState, needed: ev.Held, now: float) -> bool:
    """An approval counts only if the approver was shown all that would be asked now.

    Any that has not expired will do, so two versions of a tool cannot ask in a loop.
    """
    shown = [grant.hold for grant in call.grants if grant.expires > now]
    return any(_covers(call, each, needed) for each in shown)


def _covers(call: CallState, shown: ev.Held, needed: ev.Held) -> bool:
    return (
        has_same_values(call, shown.values, needed.values)
        and was_warned(shown, needed)
        and are_same_previews(needed.request.preview, shown.request.preview)
        and needed.request.approver == shown.request.approver
        and needed.request.approvals <= shown.request.approvals
    )


def was_warned(shown: ev.Held, needed: ev.Held) -> bool:
    """Whether the request that was shown named every possible repeat and every limit passed."""
    return (
        needed.earlier in (None, shown.earlier, *shown.warnings)
        and set(needed.warnings) <= set(shown.warnings)
        and set(needed.over) <= set(shown.over)
    )


def _need_of(hold: ev.Held) -> tuple[str | None, int]:
    return hold.request.approver, hold.request.approvals
