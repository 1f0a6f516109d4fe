"""A call's life. `TRANSITIONS` is the only place where a call's status changes."""

from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Literal, NamedTuple, get_args

from toolpost.basics.messages import Attachment
from toolpost.machine import events as ev
from toolpost.machine.calls.identity import are_same_previews
from toolpost.machine.toolset import Effect, OfferedTool

CallStatus = Literal[
    "queued",
    "waiting",
    "approved",
    "running",
    "deferred",
    "in_doubt",
    "done",
    "failed",
    "refused",
    "denied",
    "expired",
    "skipped",
    "undone",
]

UNSTARTED = ("queued", "waiting", "approved")
UNDECIDED = ("running", "deferred", "in_doubt")  # started, with no known outcome
OPEN = (*UNSTARTED, *UNDECIDED)
PENDING = ("waiting", "deferred", "in_doubt")  # nothing happens until someone outside acts

MAY_HAVE_RUN = (
    "The store was restored, copied or failed over while this call was pending, "
    "so it may have run since."
)

_POSTPONED = "Its database has not yet said what became of it. It is decided once that answers."

TRANSITIONS: dict[tuple[CallStatus, type[ev.CallEvent]], CallStatus] = {
    ("queued", ev.Admitted): "queued",
    ("queued", ev.Held): "waiting",
    ("queued", ev.Started): "running",
    ("queued", ev.Repeated): "done",
    ("queued", ev.Refused): "refused",
    ("queued", ev.Denied): "denied",  # the same action was denied earlier in the run
    ("queued", ev.Skipped): "skipped",
    ("queued", ev.Suspended): "in_doubt",  # only as the result of its lost attempt arrives
    #
    ("waiting", ev.Endorsed): "waiting",
    ("waiting", ev.Objected): "waiting",  # `Denied` follows at once
    ("waiting", ev.Escalated): "waiting",
    ("waiting", ev.Halted): "waiting",
    ("waiting", ev.Continued): "waiting",
    ("waiting", ev.Edited): "queued",
    ("waiting", ev.Approved): "approved",
    ("waiting", ev.Denied): "denied",
    ("waiting", ev.Held): "waiting",  # a deploy changed what is asked
    ("waiting", ev.Refused): "refused",  # it no longer fits its tool
    ("waiting", ev.Suspended): "in_doubt",
    ("waiting", ev.Expired): "expired",
    ("waiting", ev.Skipped): "skipped",
    #
    ("approved", ev.Admitted): "approved",
    ("approved", ev.Halted): "approved",
    ("approved", ev.Continued): "approved",
    ("approved", ev.Started): "running",
    ("approved", ev.Held): "waiting",  # there is something that the approver was not shown
    ("approved", ev.Repeated): "done",
    ("approved", ev.Refused): "refused",
    ("approved", ev.Denied): "denied",
    ("approved", ev.Expired): "expired",
    ("approved", ev.Skipped): "skipped",
    ("approved", ev.Suspended): "in_doubt",
    #
    ("running", ev.Returned): "done",
    ("running", ev.Failed): "failed",
    ("running", ev.Deferred): "deferred",
    ("running", ev.Found): "running",
    ("running", ev.Stepped): "running",  # these two are for an action
    ("running", ev.Aborted): "running",
    ("running", ev.Postponed): "deferred",
    ("running", ev.Completed): "running",  # kept until the tool defers
    ("running", ev.Doubted): "in_doubt",
    ("running", ev.Started): "running",  # a read or an idempotent call is tried again
    ("running", ev.Refused): "refused",  # a read may not be tried again
    ("running", ev.Skipped): "skipped",  # a read is given up
    #
    ("deferred", ev.Completed): "deferred",  # `Returned` or `Failed` follows at once
    ("deferred", ev.Started): "running",  # these two are for a call with a receipt
    ("deferred", ev.Postponed): "deferred",
    ("deferred", ev.Returned): "done",
    ("deferred", ev.Failed): "failed",
    ("deferred", ev.Doubted): "in_doubt",
    ("deferred", ev.Skipped): "skipped",  # a read is given up
    #
    ("in_doubt", ev.SettledDone): "done",
    ("in_doubt", ev.SettledFailed): "failed",
    ("in_doubt", ev.Cleared): "waiting",
    ("in_doubt", ev.Reinstated): "approved",
    ("in_doubt", ev.Aborted): "running",  # a person has an action undone
    ("in_doubt", ev.Completed): "in_doubt",
    ("in_doubt", ev.Returned): "done",  # these three are late results
    ("in_doubt", ev.Failed): "failed",
    ("in_doubt", ev.Deferred): "deferred",
    #
    ("done", ev.UndoAsked): "done",
    ("done", ev.UndoFailed): "done",
    ("done", ev.Undone): "undone",
    ("done", ev.Doubted): "in_doubt",  # an action was undone only in part
    ("done", ev.Released): "done",
    ("done", ev.Contradicted): "failed",
    ("expired", ev.Reopened): "expired",
    ("failed", ev.Released): "failed",
    ("failed", ev.Contradicted): "done",
    ("refused", ev.Contradicted): "done",  # these four ran in the time that a restore lost
    ("denied", ev.Contradicted): "done",
    ("expired", ev.Contradicted): "done",
    ("skipped", ev.Contradicted): "done",
}
# A hook or a late attempt can add to a call's cost at any time.
TRANSITIONS |= {(status, ev.Charged): status for status in get_args(CallStatus)}


class IllegalTransitionError(Exception):
    """An event cannot follow the call's status. It is a fault of ours, or a damaged journal."""


class Grant(NamedTuple):
    """A request that had all its approvals."""

    hold: ev.Held
    expires: float


@dataclass(slots=True, eq=False)
class CallState:
    id: str
    label: str  # the provider's id
    tool: str
    given: str  # the model's arguments, with any edits
    offer: OfferedTool | None  # None if the run has no such tool
    request: int  # the number of the model request that made it, or -1
    asked: float
    sensitive: Collection[str] = ()
    coerce: bool = False
    status: CallStatus = "queued"

    # Of a step, its action. Of an undo, the call that it reverses.
    parent: "CallState | None" = field(default=None, repr=False)
    is_undo: bool = False
    steps: list["CallState"] = field(default_factory=list)
    abort: ev.Aborted | None = None
    undos: list["CallState"] = field(default_factory=list)  # each try
    undo_request: ev.UndoAsked | None = None  # the latest
    is_being_undone: bool = False
    was_undo_tried: bool = False  # since its action was last told to undo its steps

    values: ev.Values | None = None
    fingerprints: set[str] = field(default_factory=set)  # as first asked for, and as edited
    approver: str | None = None
    hold: ev.Held | None = None
    version: int = 0  # counts the times that a person has been asked about it
    votes: list[ev.Vote] = field(default_factory=list)  # on the latest hold
    grants: list[Grant] = field(default_factory=list)  # since the latest edit
    edit: ev.Edited | None = None
    editors: list[str] = field(default_factory=list)  # all, in order
    first_given: str | None = None  # as it was asked for, if it has been edited
    unedited: str | None = None  # the arguments before the first edit
    deadline: float | None = None  # of the request, the approval or the deferral
    earlier_preview: str | None = None  # what was shown last time, if that has changed
    escalated_to: str | None = None
    asked_scopes: set[str] = field(default_factory=set)  # all that were ever asked to decide it
    halted_at: float | None = None  # when its tool was switched off
    seconds_left: float = 0  # of its deadline, while it is halted
    seconds_halted: float = 0  # in all, since the latest hold
    reopening: ev.Reopened | None = None

    attempts: int = 0
    attempt: str = ""  # the id of the latest
    idempotency_key: str | None = None
    claim: ev.Claimed | None = None  # of its first attempt, or of a restore that put it in doubt
    keeps_key: bool = False  # it failed, and the next try has its idempotency key
    was_cleared: bool = False  # after a restore
    draws: tuple[ev.QuotaCharge, ...] = ()
    drawn: float = 0  # when those were taken from their quotas
    started: float | None = None
    was_deferred: bool = False
    may_run_again: bool = True
    doubt: ev.DoubtCause | None = None  # of the latest time that it was in doubt
    completion: ev.Completed | None = None
    settlement: ev.Settled | None = None
    release: ev.Released | None = None
    reversed_at: float | None = None  # when it was undone, or released

    finished: float | None = None
    result: str | None = None
    is_text: bool = False
    found: tuple[str, ...] = ()  # by a search
    original: str | None = None  # as `Returned` or `Repeated` has it
    whole: str | None = None  # as `Returned` has it
    attachments: tuple[Attachment, ...] = ()
    repeat_of: str | None = None
    rule: ev.Rule | None = None
    note: str = ""
    flagged: bool = False  # a late result contradicted its outcome
    cost: Decimal = ev.ZERO
    charges: set[str] = field(default_factory=set)

    @property
    def effect(self) -> Effect:
        return self.offer.effect if self.offer else "read"

    @property
    def has_effect(self) -> bool:
        return self.offer is not None and self.offer.effect != "read"

    @property
    def is_action(self) -> bool:
        return self.offer is not None and bool(self.offer.steps)

    @property
    def is_step(self) -> bool:
        return self.parent is not None and not self.is_undo

    @property
    def stands(self) -> bool:
        """Whether it had an effect of its own, which has not been reversed."""
        return self.status == "done" and self.has_effect and self.counts and not self.repeat_of

    @property
    def is_half_done(self) -> bool:
        """Of an action that a person settled as not finished, while some of its steps stand."""
        return self.status == "failed" and any(step.stands for step in self.steps)

    @property
    def arguments(self) -> str:
        """As validated, if they have been."""
        if self.values and self.values.arguments:
            return self.values.arguments
        return self.given

    @property
    def own_result(self) -> str | None:
        """What the tool itself gave, with no cut and no words of ours, if that is still known."""
        return self.original if self.repeat_of else self.whole or self.result

    @property
    def key(self) -> str | None:
        return self.values.key if self.values else None

    @property
    def decision(self) -> ev.Approved | ev.Objected | None:
        if self.votes and isinstance(self.votes[-1], ev.Approved | ev.Objected):
            return self.votes[-1]
        return None

    @property
    def counts(self) -> bool:
        """Whether it has or may have happened, and so holds its key and its share of quotas."""
        return self.claim is not None and self.status in (*UNDECIDED, "done") and not self.release

    @property
    def is_rival(self) -> bool:
        """Whether the same action, asked for again, must take this call into account."""
        if self.status == "denied":
            return self.repeat_of is None
        return self.status in OPEN or self.counts

    @property
    def has_receipt(self) -> bool:
        return isinstance(self.claim, ev.Started) and self.claim.has_receipt

    @property
    def awaits_receipt(self) -> bool:
        """Whether it has started, and its own database will say what became of it."""
        return self.status in ("running", "deferred") and self.has_receipt

    @property
    def is_suspended(self) -> bool:
        return self.status == "in_doubt" and isinstance(self.claim, ev.Suspended)

    @property
    def escalates_at(self) -> float | None:
        if self.status != "waiting" or self.escalated_to or not self.hold:
            return None
        escalation = self.hold.request.escalation if self.halted_at is None else None
        return escalation and self.hold.at + self.seconds_halted + escalation[0]

    @property
    def next_timer(self) -> float | None:
        return min(filter(None, (self.deadline, self.escalates_at)), default=None)

    @property
    def deciders(self) -> list[str]:
        """The scopes that may decide it."""
        return list(filter(None, (self.approver, self.escalated_to)))

    @property
    def seen_by(self) -> set[str]:
        """The scopes that reach it. People keep sight of what they were asked to decide."""
        return self.asked_scopes.union(self.deciders, self.parent.seen_by if self.parent else ())

    def has_expired(self, now: float) -> bool:
        """Whether its request or its approval has lapsed, though no driver may have said so yet."""
        is_held = self.status in ("waiting", "approved")
        return is_held and self.deadline is not None and self.deadline <= now


def advance(call: CallState, event: ev.CallEvent, approval_seconds: float) -> None:
    """Fold one event into its call."""
    status = TRANSITIONS.get((call.status, type(event)))
    if status is None or (isinstance(event, ev.Cleared) and call.attempts):
        name = type(event).__name__
        raise IllegalTransitionError(f"{name} cannot happen to {call.id}, which is {call.status}.")
    call.status = status
    match event:
        case ev.Admitted():
            call.values, call.approver = event.values, event.approver
            call.fingerprints.update(event.values.fingerprints)
        case ev.Held():
            _hold(call, event)
        case ev.Approved():
            own_seconds = call.hold and call.hold.request.seconds
            _approve(call, event, event.at + (own_seconds or approval_seconds))
        case ev.Escalated():
            call.escalated_to = event.scope
            call.asked_scopes.add(event.scope)
        case ev.Found():
            call.found = event.tools
        case ev.Halted():
            call.halted_at = event.at
        case ev.Continued():
            _continue(call, event.at)
        case ev.Reopened():
            call.reopening = event
        case ev.Vote():
            call.votes.append(event)
        case ev.Edited():
            call.unedited = call.unedited or call.arguments
            call.first_given = call.first_given or call.given
            call.edit, call.given, call.values = event, event.arguments, None
            call.grants, call.editors = [], list(dict.fromkeys([*call.editors, event.by]))
        case ev.Started():
            _start(call, event)
        case ev.Suspended():
            _claim(call, event, call.hold.draws if call.hold else ())
            call.note, call.doubt, call.deadline = MAY_HAVE_RUN, "restored", None
            call.version += 1
        case ev.Cleared():
            _clear(call)
        case ev.Charged():
            call.cost += event.amount
            call.charges.add(event.id)
        case ev.Deferred():
            call.was_deferred, call.deadline = True, event.until
        case ev.Postponed():
            call.deadline, call.note = event.until, _POSTPONED
            call.may_run_again &= not event.is_last
        case ev.Completed():
            call.completion = event
        case ev.Doubted():
            call.note, call.doubt, call.deadline = event.why, event.cause, None
            call.version += 1
        case ev.Aborted():
            call.abort, call.note = event, event.note
            _forget_undo_tries(call)
        case ev.UndoAsked():
            call.undo_request, call.is_being_undone, call.was_undo_tried = event, True, True
            _forget_undo_tries(call)
        case ev.Undone():
            call.is_being_undone, call.note, call.reversed_at = False, "", event.at
        case ev.UndoFailed():
            call.is_being_undone, call.note = False, event.why
        case ev.Released():
            call.release, call.keeps_key = event, False
            call.reversed_at = event.at if call.status == "done" else None
            what = "was undone" if call.status == "done" else "did not happen"
            call.note = f"It {what}, and {event.by} released it. {event.reason}".strip()
        case ev.Contradicted():
            _contradict(call, event)
        case ev.Result():
            _finish(call, event)
    if status not in UNSTARTED:
        call.halted_at = None
    elif call.halted_at is not None and call.deadline is not None:
        call.seconds_left, call.deadline = call.deadline - event.at, None


def _continue(call: CallState, now: float) -> None:
    paused = now - (call.halted_at or now)
    call.seconds_halted += paused
    call.grants = [Grant(grant.hold, grant.expires + paused) for grant in call.grants]
    call.halted_at, call.deadline = None, now + call.seconds_left


def _forget_undo_tries(action: CallState) -> None:
    for step in action.steps:
        step.was_undo_tried = False


def _hold(call: CallState, hold: ev.Held) -> None:
    shown = call.hold.request.preview if call.hold else None
    call.earlier_preview = None if are_same_previews(shown, hold.request.preview) else shown
    call.hold, call.escalated_to, call.seconds_halted = hold, None, 0
    call.asked_scopes.update(filter(None, [hold.request.approver]))
    call.version += 1
    call.votes = []
    call.values, call.approver, call.deadline = hold.values, hold.request.approver, hold.expires
    call.fingerprints.update(hold.values.fingerprints)
    call.idempotency_key = hold.idempotency_key
    call.rule, call.note, call.repeat_of = hold.rule, hold.note, hold.earlier


def _approve(call: CallState, approval: ev.Approved, expires: float) -> None:
    call.votes.append(approval)
    call.deadline = expires
    if call.hold:
        call.grants.append(Grant(call.hold, expires))


def _claim(call: CallState, claim: ev.Claimed, draws: tuple[ev.QuotaCharge, ...]) -> None:
    call.claim, call.draws, call.drawn = claim, draws, claim.at
    call.idempotency_key = claim.idempotency_key


def _clear(call: CallState) -> None:
    call.claim, call.was_cleared = None, True
    call.version += 1
    if call.hold:
        call.note = call.hold.note
        call.deadline = call.grants[-1].expires if call.status == "approved" else call.hold.expires


def _start(call: CallState, start: ev.Started) -> None:
    if not call.attempts:
        call.started = start.at
        _claim(call, start, start.draws)
    call.attempts += 1
    call.attempt = start.attempt
    call.repeat_of = call.deadline = None
    if call.offer:
        call.cost += call.offer.cost


def _finish(call: CallState, event: ev.Result) -> None:
    call.result, call.finished = event.result, event.at
    if call.status == "done" and call.claim:  # a restore may have lost its start
        call.started = call.started or call.claim.at
    call.repeat_of = call.deadline = None
    call.note = call.note.removeprefix(_POSTPONED)
    match event:
        case ev.Returned():
            call.attachments, call.is_text = event.attachments, event.is_text
            call.original, call.whole = event.original, event.whole
            call.idempotency_key = event.idempotency_key or call.idempotency_key
            if event.repeat_of:
                call.repeat_of, call.rule = event.repeat_of, "repeat"
        case ev.Failed():
            call.keeps_key, call.note = event.keeps_key, event.note or call.note
        case ev.Repeated():
            call.repeat_of, call.rule = event.repeat_of, "repeat"
            call.idempotency_key, call.original = event.idempotency_key, event.original
        case ev.Denied() if event.repeat_of:
            call.repeat_of, call.rule = event.repeat_of, "repeat"
        case ev.Refused():
            call.repeat_of, call.rule, call.note = event.repeat_of, event.rule, event.note
        case ev.Settled():
            call.settlement, call.keeps_key = event, isinstance(event, ev.SettledFailed)
            call.whole = event.whole if isinstance(event, ev.SettledDone) else None


def _contradict(call: CallState, event: ev.Contradicted) -> None:
    call.result, call.whole, call.flagged = event.result, event.whole, True
    call.release, call.reversed_at, call.repeat_of, call.keeps_key = None, None, None, False
    if call.claim is None:
        lost = ev.Suspended(call.id, idempotency_key=call.idempotency_key, at=event.at)
        _claim(call, lost, call.hold.draws if call.hold else ())
    outcome = f"the settlement by {call.settlement.by}" if call.settlement else "its outcome"
    evidence = f"The word of {event.by}" if event.by else "A late result"
    call.note = f"{evidence} ({call.status}) contradicts {outcome}."


def run_of(call_id: str) -> str:
    return "run_" + call_id.removeprefix("call_").partition("_")[0]
