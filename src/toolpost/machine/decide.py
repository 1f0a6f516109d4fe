"""The next step of a run. Recovery after a crash is decided here like anything else."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

from msgspec.structs import replace

from toolpost.machine import events as ev
from toolpost.machine.calls import actions, outcomes, quotas
from toolpost.machine.calls.transitions import OPEN, UNSTARTED, CallState
from toolpost.machine.state import RunState

MAX_CORRECTIONS = 2


class Record(NamedTuple):
    """There is nothing to perform: these events follow from the state."""

    events: list[ev.Event]


class Ask(NamedTuple):
    """Send the conversation to the model."""


class Review(NamedTuple):
    """Admit a call ahead of its turn, so that a reply's confirmations are asked for together."""

    call: CallState


class Execute(NamedTuple):
    """Admit these calls, and run those that may start. Several at once are always reads."""

    calls: list[CallState]


class Reconcile(NamedTuple):
    """Ask the tool whether its call happened. If nobody knows, the run rests."""

    call: CallState


class ReadReceipt(NamedTuple):
    """End a call that does not run again: done if its receipt is there, and otherwise failed."""

    call: CallState


class Continue(NamedTuple):
    """Let an action's function ask for its next step, or end."""

    call: CallState


class Judge(NamedTuple):
    """Validate a typed answer."""


class Rest(NamedTuple):
    """The run is over, or waits for someone."""


Step = Record | Ask | Review | Execute | Reconcile | ReadReceipt | Continue | Judge | Rest

_STOPS = {
    "length": "The reply was truncated by the output token limit",
    "refusal": "The model refused, or a content filter stopped the reply",
    "unknown": "The reply did not end properly",
    "oversized": "A call's arguments are past a limit",
}
# What the model is told, and the reason for stopping if that does not help.
_CORRECTIONS = {
    "missing_calls": (
        "Your reply announced a tool call but held none. Make the call, or answer in words.",
        "The model announced tool calls and sent none",
    ),
    "prose": (
        "Your reply wrote a tool call as text, so nothing ran. "
        "Make a real tool call, or answer in words.",
        "The model wrote a tool call as text, which is never run",
    ),
    "empty": ("Your reply was empty. Give your answer in words.", "The model's answer was empty"),
}


def decide(state: RunState, now: float) -> Step:
    calls = state.open_calls
    if calls and (overdue := outcomes.escalations(state, now)):
        return Record(overdue)
    if (step := _for_actions(state, calls, now)) is not None:
        return step
    if calls:
        return _for_calls(state, calls, now)
    if state.ended or state.cancelled:
        return Rest()
    if state.ending == "end" and state.opened.typed:
        return Judge()
    if state.ending == "end" or state.opened.direct:
        return Record([ev.Ended("done", state.detail or None)])
    if state.ending in _STOPS:
        return Record(_stop(state, _why_cut_short(state)))
    if state.ending in _CORRECTIONS:
        return Record(_correct(state, *_CORRECTIONS[state.ending]))
    if limit := _limit_reached(state, now):
        return Record(_stop(state, *limit))
    if state.ending == "reopened":
        return Record([ev.Noted("Your last reply did not finish. Give the whole answer again.")])
    return Ask()


def ending_at_once(state: RunState, now: float) -> list[ev.Event]:
    """A call from outside is its whole run, which can end in the commit of its result."""
    match decide(state, now) if state.opened.direct else None:
        case Record([ev.Ended() as ended]):
            return [ended]
    return []


def _for_actions(state: RunState, calls: list[CallState], now: float) -> Step | None:
    """Undoing comes first, then an action's open step, and then the action itself."""
    for call in calls:
        if call.is_undo:
            return _for_step_or_undo(state, call, now)
    for call in state.being_undone:
        return Record(actions.undo_further(call))
    for call in calls:
        if call.is_step:
            return _for_step_or_undo(state, call, now)
    for call in calls:
        if call.is_action and call.status == "running":
            events = actions.after_step(state, call) or _when_time_is_up(state, now)
            return Record(events) if events else Continue(call)
    return None


def _for_step_or_undo(state: RunState, call: CallState, now: float) -> Step:
    if call.status == "in_doubt":
        return Reconcile(call)
    if call.awaits_receipt:
        return _for_receipt(state, call, now)
    if call.is_step and call.status in UNSTARTED and not actions.is_wanted(call):
        return Record([outcomes.given_up(call, "its action was stopped")])
    if call.deadline is not None and call.deadline <= now:
        return Record([outcomes.overdue(call)])
    if call.status == "running":
        return _recover(state, call, now)
    if call.status in ("waiting", "deferred") or call.halted_at is not None:
        return Rest()
    if call.is_undo:
        return Execute([call])
    events = _when_time_is_up(state, now)
    return Record(events) if events else _run_next(state, [call])


def _when_time_is_up(state: RunState, now: float) -> list[ev.Event]:
    if seconds_left(state, now) > 0:
        return []
    return _stop(
        state, f"The time limit of {state.limits.seconds:g} seconds was reached", "seconds"
    )


def _for_calls(state: RunState, calls: list[CallState], now: float) -> Step:
    first = calls[0]
    for call in calls:
        if call.status == "in_doubt":
            return Reconcile(call)
        if call.awaits_receipt:
            return _for_receipt(state, call, now)
    if state.cancelled:
        return Record(abandon(state, "the run was cancelled"))
    if late := [call for call in calls if call.deadline is not None and call.deadline <= now]:
        return Record([outcomes.overdue(call) for call in late])
    if state.ended or not state.batch:
        return Rest()
    for call in calls:
        if call.status == "running":
            return _recover(state, call, now)
    if events := _why_none_can_run(state, calls, now):
        return Record(events)
    if first.status in ("waiting", "deferred") or first.halted_at is not None:
        return _look_ahead(calls)
    return _run_next(state, calls)


def _for_receipt(state: RunState, call: CallState, now: float) -> Step:
    if call.deadline and call.deadline > now:
        return Rest()
    is_over = (not call.is_undo and (state.ended or state.cancelled)) or seconds_left(
        state, now
    ) <= 0
    return Execute([call]) if outcomes.may_try_again(call) and not is_over else ReadReceipt(call)


def _recover(state: RunState, call: CallState, now: float) -> Step:
    """The call was started, and no result came."""
    if outcomes.may_try_again(call) and seconds_left(state, now) > 0:
        return Execute([call])
    return Record([outcomes.lost(call)])


def _why_none_can_run(state: RunState, calls: list[CallState], now: float) -> list[ev.Event]:
    if state.ending in _STOPS:
        return _stop(state, _why_cut_short(state))
    if state.ending == "broken":
        advice = "No call of this reply ran. Send them again with valid JSON."
        words = f"Not run: {state.detail}. {advice}"
        return [ev.Refused(call.id, words, "schema") for call in calls]
    if calls[0].status != "deferred" and (limit := _limit_reached(state, now)):
        return _stop(state, *limit)
    return _skips_after_failure(state)


def _skips_after_failure(state: RunState) -> list[ev.Event]:
    """With after_failure="skip", a write that did not succeed skips its reply's later writes."""
    if not state.opened.skips_after_failure:
        return []
    writes = [call for call in state.batch if call.has_effect]
    for position, write in enumerate(writes):
        if write.status not in (*OPEN, "done"):
            why = f"{write.tool}, an earlier call of this reply, did not succeed"
            later = [call for call in writes[position:] if call.status in UNSTARTED]
            return [outcomes.given_up(call, why) for call in later]
    return []


def _look_ahead(calls: list[CallState]) -> Step:
    for call in calls:
        if call.values is None and call.offer and call.offer.asks:
            return Review(call)
    return Rest()


def _run_next(state: RunState, calls: list[CallState]) -> Step:
    group = calls[:1]
    for call in calls[1:]:
        if not (_is_parallel(group[0]) and _is_parallel(call)):
            break
        group.append(call)
    limit = state.limits.cost
    if limit is not None and state.spent + _price_of(group) > limit:
        return Record(_stop(state, f"The next call would pass the cost limit of {limit}", "cost"))
    return Execute(group)


def _is_parallel(call: CallState) -> bool:
    is_parallel = call.offer is not None and call.offer.parallel and call.halted_at is None
    return is_parallel and call.status in ("queued", "approved")


def _price_of(calls: Sequence[CallState]) -> Decimal:
    return sum((call.offer.cost for call in calls if call.offer), ev.ZERO)


def seconds_left(state: RunState, now: float) -> float:
    if state.is_undoing:
        return float("inf")
    return state.limits.seconds - state.elapsed - max(0, now - state.clock)


def _limit_reached(state: RunState, now: float) -> tuple[str, ev.EndCause | None] | None:
    """Why there can be no further round. Calls stop too, since no round could deliver them."""
    limits = state.limits
    if state.rounds >= limits.rounds:
        return f"The limit of {limits.rounds} rounds was reached", "rounds"
    if state.calls_made > limits.calls:
        return f"The model asked for more than the limit of {limits.calls} calls", "calls"
    if seconds_left(state, now) <= 0:
        return f"The time limit of {limits.seconds:g} seconds was reached", "seconds"
    if limits.tokens is not None and state.tokens >= limits.tokens:
        return f"The limit of {limits.tokens} tokens was reached", "tokens"
    if limits.cost is not None and state.spent >= limits.cost:
        return f"The cost limit of {limits.cost} was reached", "cost"
    if state.unmetered and (limits.tokens or limits.cost is not None or state.budgets):
        return "The provider reported no usage, so the limit on tokens or cost cannot be kept", None
    return None


def budgets_for(state: RunState, step: Step) -> list[ev.QuotaCharge]:
    """The budgets that must have room before this step, each with the step's known cost."""
    if isinstance(step, Ask):
        return list(state.budgets)
    if isinstance(step, Execute) and not (step.calls[0].attempts or step.calls[0].is_undo):
        return [replace(budget, amount=_price_of(step.calls)) for budget in state.budgets]
    return []


def over_budget(
    state: RunState, budgets: Sequence[ev.QuotaCharge], uses: Mapping[str, quotas.Use]
) -> list[ev.Event]:
    for budget in budgets:
        use = uses[budget.name]
        if quotas.is_spent(budget, use.used):
            reason = f"There is too little to spend: {quotas.explain(budget, use, 'budget')}"
            skipped = abandon(state, f"the budget {budget.name!r} is used up")
            return [*skipped, ev.Ended("stopped", reason, "budget")]
    return []


def judged(state: RunState, problem: str | None) -> list[ev.Event]:
    """What follows from validating a typed answer."""
    if problem is None:
        return [ev.Ended("done")]
    advice = f"Your answer does not fit the schema: {problem}. Answer again, with the JSON alone."
    return _correct(state, advice, f"The answer does not fit the output type: {problem}")


def unanswered(problems: Sequence[str], overflowed: bool) -> list[ev.Event]:
    """No model gave a reply. A full context is compacted, and anything else fails the run."""
    if overflowed:
        return [ev.Overflowed()]
    return [ev.Ended("failed", "\n".join(problems))]


def unprepared(state: RunState, problem: str, now: float) -> list[ev.Event]:
    """The application could not give the run its deps, instructions or budgets.

    The run fails with its calls as they are, so that a later resume goes on from the same place.
    A write whose outcome is missing is in doubt instead, since nobody is asked about a failed run.
    """
    for call in state.open_calls:
        if call.awaits_receipt:
            return [ev.Postponed(call.id, now + outcomes.seconds_to_next_look(call, now))]
    if events := _leave_actions_to_people(state, problem):
        return events
    if state.ended or state.cancelled or state.status == "in_doubt":
        return []
    for call in state.open_calls:
        if call.status == "running" and call.has_effect:
            return [outcomes.lost(call)]
        if call.status == "deferred" and (call.deadline or 0) <= state.clock:
            return [outcomes.overdue(call)]
    return [ev.Ended("failed", f"{problem}. Resume the run to try again.", "setup")]


def _leave_actions_to_people(state: RunState, problem: str) -> list[ev.Event]:
    """Nobody is asked about a failed run, so none may fail with an action half done."""
    events: list[ev.Event] = []
    for call in state.open_calls:
        if call.is_action and call.status == "running":
            events.append(actions.cannot_go_on(call, f"{problem}."))
        elif call.parent and call.status != "in_doubt":
            events.append(outcomes.given_up(call, "the application gave the run no deps"))
    for call in state.being_undone:
        if not any(undo.counts for undo in call.undos):
            events += actions.give_up_undoing(call)
        elif call.undos[-1].status == "done":
            events += actions.undo_further(call)
    return events


def _correct(state: RunState, advice: str, reason: str) -> list[ev.Event]:
    if state.corrections < MAX_CORRECTIONS:
        return [ev.Noted(advice)]
    return _stop(state, reason)


def _why_cut_short(state: RunState) -> str:
    reason = _STOPS[str(state.ending)]
    return f"{reason}: {state.detail}" if state.detail else reason


def _stop(state: RunState, reason: str, cause: ev.EndCause | None = None) -> list[ev.Event]:
    reason = reason.rstrip(".")
    clause = reason[0].lower() + reason[1:]
    return [*abandon(state, clause), ev.Ended("stopped", f"{reason}.", cause)]


def abandon(state: RunState, why: str) -> list[ev.Event]:
    """Give every open call its result. One that may have had an effect is in doubt instead."""
    calls = [call for call in state.open_calls if call.status != "in_doubt"]
    calls = [call for call in calls if not (call.is_undo or call.abort)]  # those go on to their end
    return [outcomes.given_up(call, why) for call in calls]
