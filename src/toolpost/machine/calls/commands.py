"""What people may do to a run. Each command gives the events to append, or raises.

The first decision wins. The same person repeating it changes nothing, so that a request can be
retried, and anyone else is told who decided, and what.
"""

from collections.abc import Iterable

from toolpost.basics.errors import ConflictError, ForbiddenError, UsageError
from toolpost.basics.text import cut_to_bytes
from toolpost.machine import events as ev
from toolpost.machine.access import ANONYMOUS, EVERY_APPROVER, OPERATOR, Access, Principal
from toolpost.machine.calls import actions, outcomes
from toolpost.machine.calls.admission import has_same_values, was_warned
from toolpost.machine.calls.transitions import OPEN, UNDECIDED, CallState
from toolpost.machine.decide import abandon
from toolpost.machine.state import RunState


class BadEditError(UsageError):
    """The edited call would not pass this `rule`. `result` is what the model would be told."""

    def __init__(self, message: str, rule: ev.Rule | None, result: str = "") -> None:
        super().__init__(message)
        self.rule, self.result = rule, result


# Who may act


def _person(access: Access) -> Principal:
    return access.person or ANONYMOUS


def _is_in_charge(access: Access) -> bool:
    """Code that holds the store, or an operator."""
    return access.trusted or access.is_operator


def _is_outsider(state: RunState, access: Access) -> bool:
    """An operator of no tenant is not the tenant's own person of the same id."""
    if access.trusted and not access.is_operator:
        return False  # a bare name, as in by="li", means the person in the run's own tenant
    return _person(access).tenant != state.opened.tenant


def _is_requester(state: RunState, access: Access) -> bool:
    return _person(access).id == state.opened.principal and not _is_outsider(state, access)


def _passes_approver(state: RunState, call: CallState, access: Access) -> bool:
    """A call with an approver needs that scope, and someone other than the person who asked."""
    if call.approver is None:
        return _is_in_charge(access) or _may_confirm(state, call, access)
    scopes = _person(access).scopes
    has_scope = not scopes.isdisjoint(call.deciders) or {OPERATOR, EVERY_APPROVER} <= scopes
    return has_scope and not _is_requester(state, access)


def _may_confirm(state: RunState, call: CallState, access: Access) -> bool:
    """Seeing a call, as an auditor or an earlier approver does, is not enough to decide it."""
    is_asked = not _person(access).scopes.isdisjoint(call.deciders)
    return is_asked or access.as_owner(state.principal) is not None


def may_deny(state: RunState, call: CallState, access: Access) -> bool:
    return _passes_approver(state, call, access)


def may_approve(state: RunState, call: CallState, access: Access) -> bool:
    """The requester never counts as one of several approvers."""
    needs_several = call.hold is not None and call.hold.request.approvals > 1
    if needs_several and _is_requester(state, access):
        return False
    return _passes_approver(state, call, access)


def may_settle(state: RunState, call: CallState, access: Access) -> bool:
    """Who may settle may release. A visitor must be an operator, or the call's approver."""
    if call.approver is None:
        return _is_in_charge(access)
    return _passes_approver(state, call, access)


def may_complete(state: RunState, call: CallState, access: Access) -> bool:
    """A browser may answer its own read. Nobody reports on their own write but an operator."""
    if _is_in_charge(access):
        return True
    if _is_requester(state, access):
        return not call.has_effect
    return may_settle(state, call, access)


def may_act(state: RunState, call: CallState, access: Access) -> bool:
    """Whether this person can move a pending call on, and so may see its exact arguments."""
    if call.status == "in_doubt":
        return may_settle(state, call, access)
    if call.status == "deferred":
        return may_complete(state, call, access)
    return may_approve(state, call, access)


def _forbidden(call: CallState, access: Access, action: str) -> ForbiddenError:
    if call.approver:
        needs = f"the scope {call.approver!r}, and someone other than the person who asked"
    elif action == "decide":
        needs = "people other than the person who asked"
    else:
        needs = "an operator"
    return ForbiddenError(f"{_person(access).id} may not {action} {call.id}: that takes {needs}.")


# Approving and denying


def check_version(call: CallState, shown: int | None) -> None:
    """A decision names what its maker was shown, where the caller can say so."""
    if shown is not None and shown != call.version:
        raise ConflictError(f"{call.id} has changed since it was shown. Look at it again.")


def approve(
    state: RunState, call: CallState, access: Access, now: float, reason: str = ""
) -> list[ev.Event]:
    if not may_approve(state, call, access):
        raise _forbidden(call, access, "decide")
    by, outsider = _person(access).id, _is_outsider(state, access)
    was_denied = isinstance(call.decision, ev.Objected)
    has_lapsed = call.status == "expired" or call.is_suspended
    if _is_among(call.votes, by, outsider) and not (was_denied or has_lapsed):
        return []
    hold = _open_hold(call, now)
    if len(call.votes) + 1 < hold.request.approvals:
        return [ev.Endorsed(call.id, by, outsider, reason)]
    return [ev.Approved(call.id, by, outsider, reason)]


def deny(
    state: RunState, call: CallState, access: Access, reason: str, now: float
) -> list[ev.Event]:
    """One denial ends it, however many have approved."""
    if not may_deny(state, call, access):
        raise _forbidden(call, access, "decide")
    by, outsider = _person(access).id, _is_outsider(state, access)
    if isinstance(call.decision, ev.Objected) and _is_among([call.decision], by, outsider):
        return []
    _open_hold(call, now)
    words = "Not run: a person denied this call."
    if reason:
        words += f" Reason: {reason}"
    return [ev.Objected(call.id, by, outsider, reason), ev.Denied(call.id, words)]


def _is_among(votes: Iterable[ev.Vote], by: str, outsider: bool) -> bool:
    return any((vote.by, vote.outsider) == (by, outsider) for vote in votes)


def _open_hold(call: CallState, now: float) -> ev.Held:
    """The request that a decision answers. Raises if there is none to answer."""
    if call.is_suspended or (call.status == "refused" and call.hold and not call.decision):
        raise ConflictError(f"{call.id} is {_in_words(call)}. {call.note or call.result}")
    if call.status == "expired" or (call.status == "waiting" and call.has_expired(now)):
        raise ConflictError(f"The confirmation of {call.id} has expired. Reopen it, to ask again.")
    if isinstance(call.decision, ev.Objected):
        raise ConflictError(f"{call.id} was already denied by {call.decision.by}.")
    if call.decision:
        people = " and ".join(vote.by for vote in call.votes)
        raise ConflictError(f"{call.id} was already approved by {people}.")
    if call.status != "waiting" or call.hold is None:
        raise ConflictError(f"{call.id} is not waiting for a decision: it is {call.status}.")
    return call.hold


def _in_words(call: CallState) -> str:
    return call.status.replace("_", " ")


def check_unchanged_by_review(
    state: RunState, shown: CallState, call: CallState, access: Access
) -> None:
    """A review on the way to an approval may have asked anew, for what its maker has not seen."""
    if call.version == shown.version or not (shown.values and call.values):
        return
    if not has_same_values(call, shown.values, call.values):
        raise ConflictError(f"A deploy has changed the values of {call.id}. Look at it again.")
    if not may_approve(state, call, access):
        raise ConflictError(f"Since a deploy, {call.id} needs the approval of someone else.")


def check_edit(
    state: RunState, call: CallState, access: Access, names: Iterable[str], now: float
) -> ev.Held:
    """Raises unless this person may now change these arguments. Gives the request they answer."""
    if not may_approve(state, call, access):
        raise _forbidden(call, access, "decide")
    hold = _open_hold(call, now)
    editable = hold.request.editable
    if outside := set(names).difference(editable):
        allowed = ", ".join(editable) or "none"
        raise UsageError(
            f"{', '.join(sorted(outside))[:200]} cannot be edited. "
            f"The editable arguments of {call.tool} are: {allowed}."
        )
    return hold


def changes_no_value(shown: CallState, edited: ev.Values) -> bool:
    """Whether an edit only spells the same values in another way, as 2000.00 does 2000."""
    before = shown.values.fingerprints if shown.values else ()
    return not set(before).isdisjoint(edited.fingerprints)


def edit(call: CallState, access: Access, arguments: str) -> list[ev.Event]:
    """The call goes back to the start of the way. `after_edit` takes its new verdict."""
    return [ev.Edited(call.id, _person(access).id, arguments)]


def editors_approval(
    state: RunState, call: CallState, shown: ev.Held, access: Access, now: float, reason: str = ""
) -> list[ev.Event]:
    """It is the first of the new ones, unless those need another approver or bring a new warning.

    `shown` is the request that the editor had before them.
    """
    counts = may_approve(state, call, access) and was_warned(shown, _open_hold(call, now))
    return approve(state, call, access, now, reason) if counts else []


def after_edit(call: CallState, verdict: list[ev.Event]) -> list[ev.Event]:
    """An edited call is held afresh. Any other verdict makes it a bad edit, which is not kept."""
    match verdict:
        case [ev.Held()]:
            return verdict
        case [ev.Result(result=why) as result]:
            words = f"{call.id} still waits, since the edited call could not run. {why}"
            raise BadEditError(
                words, result.rule if isinstance(result, ev.Refused) else "repeat", why
            )
    words = f"{call.id} still waits: the edit would make it the same as another call."
    raise BadEditError(words, "repeat")


# Outcomes that come from outside


def settle(
    state: RunState,
    call: CallState,
    access: Access,
    happened: bool,
    result: str,
    liveness: outcomes.Liveness,
    whole: str | None = None,
) -> list[ev.Event]:
    if not may_settle(state, call, access):
        raise _forbidden(call, access, "settle")
    by, earlier = _person(access).id, call.settlement
    result = cut_to_bytes(result, state.limits.result_bytes)
    if happened and _may_have_happened_after_all(call):
        return outcomes.settled_as_done(call, result, by, whole)
    if earlier:
        was_done = isinstance(earlier, ev.SettledDone)
        if (earlier.by, was_done) == (by, happened) and not call.flagged:
            return []
        if happened and call.flagged:
            return []
        what = "happened" if was_done else "not happened"
        raise ConflictError(f"{call.id} was already settled as {what} by {earlier.by}.")
    if call.status == "running":
        raise ConflictError(
            f"{call.id} is marked as running. "
            "If its process is gone, resume or cancel the run first."
        )
    if call.status != "in_doubt":
        raise ConflictError(f"{call.id} is not in doubt: it is {call.status}.")
    if any(step.status in OPEN or step.is_being_undone for step in call.steps):
        raise ConflictError(f"A step of {call.id} has no outcome yet. Settle that first.")
    if happened:
        return outcomes.settled_as_done(call, result, by, whole)
    if call.is_action:
        result = f"{actions.standing_of_steps(call)} {result}"
    if liveness != "over":
        raise ConflictError(
            f"{call.id} is still running, so it may yet happen. Its result will settle it."
        )
    finding = "This action was not finished." if call.is_action else outcomes.DID_NOT_HAPPEN
    words = cut_to_bytes(f"{finding} {result}".strip(), state.limits.result_bytes)
    return [outcomes.settled_as_not_done(state, call, words, by)]


def _may_have_happened_after_all(call: CallState) -> bool:
    """Whether "it happened" would correct the outcome of a write that could have run."""
    could_have_run = call.has_effect and (call.claim is not None or call.was_cleared)
    return could_have_run and call.status not in (*UNDECIDED, "done", "undone")


def complete(
    state: RunState,
    call: CallState,
    access: Access,
    happened: bool,
    result: str,
    whole: str | None = None,
) -> list[ev.Event]:
    """A completion that comes while the tool still runs is kept, and counts once it defers."""
    if not may_complete(state, call, access):
        raise _forbidden(call, access, "complete")
    result = cut_to_bytes(result, state.limits.result_bytes)
    by, earlier = _person(access).id, call.completion
    if happened and _may_have_happened_after_all(call):
        return outcomes.happened(call, result, by, whole=whole)
    if earlier and (earlier.happened, earlier.result) == (happened, result):
        return []
    corrects_earlier = earlier and happened and not earlier.happened and call.status in UNDECIDED
    if earlier and not corrects_earlier:
        raise ConflictError(f"{call.id} was already completed by {earlier.by}, in another way.")
    completion = ev.Completed(call.id, happened, by, result, whole)
    if call.awaits_receipt:
        raise ConflictError(f"{call.id} is decided by its own database, once that answers.")
    if call.status in UNDECIDED:
        is_final = call.was_deferred or (happened and call.status == "in_doubt")
        return [completion, outcomes.completed(completion)] if is_final else [completion]
    if call.flagged and call.result == outcomes.STARTED_AFTER_ALL:
        return [] if happened else [ev.Contradicted(call.id, result, by)]
    if happened and call.flagged and call.status == "done":
        return []
    if call.settlement:
        raise ConflictError(f"{call.id} was already settled by {call.settlement.by}.")
    raise ConflictError(f"{call.id} is not deferred: it is {call.status}.")


def release(state: RunState, call: CallState, access: Access, reason: str) -> list[ev.Event]:
    if not may_settle(state, call, access):
        raise _forbidden(call, access, "release")
    by = _person(access).id
    if call.release:
        if call.release.by == by:
            return []
        raise ConflictError(f"{call.id} was already released by {call.release.by}.")
    if why := why_not_released(call):
        raise ConflictError(f"{call.id} {why}.")
    standing = [step for step in call.steps if step.stands]
    return [ev.Released(each.id, by, reason) for each in (*standing, call)]


def why_not_released(call: CallState) -> str | None:
    # A database that shows that nothing happened has no stored failure to get past.
    has_key_to_drop = call.keeps_key and (call.settlement or not call.has_receipt)
    if call.status != "done" and not has_key_to_drop:
        only = "Only a call that is done, or that was settled as not having happened,"
        return f"is {call.status}. {only} can be released"
    if any(each.is_being_undone for each in (call, *call.steps)):
        return "is being undone"
    if call.repeat_of and call.claim is None:  # otherwise it holds the key of a call that is lost
        return f"was a repeat, and did not run. Release {call.repeat_of}"
    return None


def undo(state: RunState, call: CallState, access: Access, reason: str) -> list[ev.Event]:
    """Whoever may release may undo. An action in doubt can be undone too, as far as it stands."""
    if not may_settle(state, call, access):
        raise _forbidden(call, access, "undo")
    by = _person(access).id
    if call.is_being_undone or call.status == "undone":
        if call.undo_request and call.undo_request.by == by:
            return []
        raise ConflictError(f"{call.id} is already undone, or being undone.")
    if problem := why_not_undone(state, call):
        raise ConflictError(f"{call.id} cannot be undone: {problem}.")
    if call.status == "in_doubt":
        return [ev.Aborted(call.id, f"{by} had it undone. {reason}".strip())]
    return [ev.UndoAsked(call.id, by, reason)]


def why_not_undone(state: RunState, call: CallState) -> str | None:
    family = [call, *call.steps, *(undo for each in (call, *call.steps) for undo in each.undos)]
    if state.opened.erased:
        return "its arguments were erased"
    if call.repeat_of and call.status == "done":
        return f"it was a repeat, and did not run. Undo {call.repeat_of}"
    if not (call.stands or (call.is_action and call.status == "in_doubt" and call.attempts)):
        return "it was released" if call.release else f"it is {_in_words(call)}"
    if any(each.is_being_undone for each in family) or any(e.status in OPEN for e in family[1:]):
        return "one of its steps or undos has no outcome yet"
    if call.parent and (call.parent.status == "running" or call.parent.is_being_undone):
        return f"its action, {call.parent.id}, is under way"
    if not actions.can_undo(call):
        return "its tool, or that of one of its steps, has no undo. Reverse it, and release it"
    return None


def check_may_steer(state: RunState, access: Access) -> None:
    """To cancel or resume a run. An auditor sees others' runs, and changes nothing."""
    if not may_steer(state, access):
        raise ForbiddenError(f"{_person(access).id} may read {state.id}, and not change it.")


def may_steer(state: RunState, access: Access) -> bool:
    return _is_in_charge(access) or access.as_owner(state.principal) is not None


def check_can_reopen(state: RunState, call: CallState, access: Access, now: float) -> None:
    """Whoever could have decided an expired call may ask it again."""
    if not may_deny(state, call, access):
        raise _forbidden(call, access, "reopen")
    if problem := why_not_reopened(state, call, now):
        raise ConflictError(f"{call.id} cannot be asked again: {problem}.")


def why_not_reopened(state: RunState, call: CallState, now: float) -> str | None:
    if not (call.status == "expired" or call.has_expired(now)):
        return f"it is {_in_words(call)}, and not expired"
    if state.opened.erased:
        return "its arguments were erased"
    return "it was a step, and its action was undone" if call.parent else None


def reopened(call: CallState, access: Access, run_id: str) -> list[ev.Event]:
    lapse = [] if call.status == "expired" else [outcomes.overdue(call)]
    return [*lapse, ev.Reopened(call.id, _person(access).id, run_id)]


def cancel(state: RunState, by: str | None) -> list[ev.Event]:
    if state.cancelled or (state.ended and state.ended.status == "done"):
        return []
    return [ev.Cancelled(by), *abandon(state, "the run was cancelled")]
