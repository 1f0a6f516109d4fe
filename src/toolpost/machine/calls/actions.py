"""Actions of several steps, and undoing. Each step and each undo is an ordinary call."""

from collections.abc import Sequence
from typing import Any

from toolpost.basics.json_text import loads, loads_strict
from toolpost.basics.text import cut_to_bytes
from toolpost.machine import events as ev
from toolpost.machine.calls import outcomes
from toolpost.machine.calls.identity import are_same_values, by_value
from toolpost.machine.calls.outcomes import Outcome
from toolpost.machine.calls.transitions import OPEN, CallState
from toolpost.machine.state import RunState

MOST_STEPS = 100
WHOLE_RESULT_BYTES = 2**22  # that an action or an undo is given

_LONGEST_CAUSE = 1000
_OTHER_STEPS = "Its function now asks for other steps than those recorded, so nothing more was run."


def value_of(call: CallState) -> Any:
    """A done call's result as a JSON value. None if it repeated a call whose words are gone."""
    text = call.own_result
    if text is None or call.is_text:
        return text
    try:
        return loads(text)
    except (ValueError, RecursionError):
        return text


def needs_whole_result(call: CallState) -> bool:
    """Whether the application's own code reads it, which a cut would break."""
    return call.is_step or (call.offer is not None and call.offer.can_undo)


def standing_of_steps(action: CallState) -> str:
    """What stands and what was undone, as people and the model are both told."""
    groups = {
        "These steps stand": [step.tool for step in action.steps if step.stands],
        "These steps were undone": [
            step.tool for step in action.steps if step.status == "undone" or step.release
        ],
    }
    told = [f"{words}: {', '.join(tools)}." for words, tools in groups.items() if tools]
    return " ".join(told) or "No step had any effect."


def is_covered_by_action(step: CallState, request: ev.ApprovalRequest) -> bool:
    """Whether the approval of a step's action also confirms the step."""
    if not (step.is_step and step.parent and step.parent.grants):
        return False
    granted = step.parent.grants[-1].hold.request
    return request.approver in (None, granted.approver) and request.approvals <= granted.approvals


# Going forward


def asked_for(
    action: CallState, number: int, names: Sequence[str], arguments: str
) -> list[ev.Event]:
    """The function asks for a step, counted from 0, of the tool that has had these `names`.

    With no events, it is given the recorded result.
    """
    if number == len(action.steps):
        offered = [each.spec.name for each in action.offer.steps] if action.offer else []
        tool = next((name for name in names if name in offered), names[-1])
        if number < MOST_STEPS:
            return [ev.Stepped(action.id, tool, arguments)]
        return [ev.Aborted(action.id, f"It asked for more than {MOST_STEPS} steps.")]
    step = action.steps[number]
    recorded = step.first_given or step.given
    if step.tool in names and by_value(loads_strict(recorded)) == by_value(loads_strict(arguments)):
        return []
    return [_doubt(action, _OTHER_STEPS)]


def ended(action: CallState, steps_asked_for: int, outcome: Outcome) -> list[ev.Event]:
    """The function has returned or raised."""
    if outcome.kind not in ("returned", "unreadable"):
        words = outcome.text if outcome.kind == "declined" else "The tool failed."
        return [ev.Aborted(action.id, words, outcome.note)]
    if steps_asked_for < len(action.steps):
        return [_doubt(action, _OTHER_STEPS)]
    return outcomes.happened(action, outcomes.HAPPENED, outcome=outcome if outcome.text else None)


def cannot_go_on(action: CallState, why: str) -> ev.Event:
    """Its tool, or the application's deps, are not there to be had."""
    return _doubt(action, why)


def _doubt(action: CallState, why: str) -> ev.Doubted:
    return ev.Doubted(action.id, f"{why} {standing_of_steps(action)}")


def after_step(state: RunState, action: CallState) -> list[ev.Event]:
    """For a running action with no open step. With no events, its function goes on."""
    if action.abort:
        return _undo_next_step(action) or [_end_aborted(state, action, action.abort.why)]
    if step := next((each for each in action.steps if each.status != "done"), None):
        result = (step.result or "")[:_LONGEST_CAUSE]
        return [ev.Aborted(action.id, f"Its step {step.tool} is {step.status}. {result}")]
    return []


# Going back


def can_undo(call: CallState) -> bool:
    if call.is_action:
        return all(can_undo(step) for step in call.steps if step.stands)
    return call.offer is not None and call.offer.can_undo


def _undo_next_step(action: CallState) -> list[ev.Event]:
    """Last first. A step that cannot be undone stops that, since it may rest on those before."""
    step = next((each for each in reversed(action.steps) if each.stands), None)
    if step is None or step.was_undo_tried or not can_undo(step):
        return []
    return [ev.UndoAsked(step.id)]


def _end_aborted(state: RunState, action: CallState, why: str) -> ev.Event:
    if any(step.stands for step in action.steps):
        return _doubt(action, f"{why} It could not be undone whole.")
    words = cut_to_bytes(f"{why} {standing_of_steps(action)}", state.limits.result_bytes)
    return ev.Failed(action.id, words)


def undo_further(call: CallState) -> list[ev.Event]:
    """For a call that is being undone, and has no open undo."""
    if call.is_action and (events := _undo_next_step(call)):
        return events
    if call.is_action:
        return give_up_undoing(call) if any(s.stands for s in call.steps) else [ev.Undone(call.id)]
    undo = call.undos[-1]
    if undo.status == "done":
        return [ev.Undone(call.id)]
    cause = (undo.note or undo.result or "")[:_LONGEST_CAUSE]
    return [ev.UndoFailed(call.id, f"Its undo is {undo.status}, so it still stands. {cause}")]


def give_up_undoing(call: CallState) -> list[ev.Event]:
    why = "It could not be undone whole."
    failed = ev.UndoFailed(call.id, f"{why} {standing_of_steps(call)}" if call.steps else why)
    is_half_done = any(step.status == "undone" for step in call.steps)
    return [failed, _doubt(call, why)] if is_half_done else [failed]


def is_wanted(step: CallState) -> bool:
    """Whether a step that has not started still should."""
    action = step.parent
    return action is not None and action.status == "running" and action.abort is None


def is_partly_done(state: RunState) -> bool:
    """Whether one of a run's writes stands, and a later one did not succeed at any try."""
    writes = [call for call in state.calls.values() if call.has_effect and call.parent is None]
    has_one_done, missing = False, list[CallState]()
    for call in writes:
        if call.is_half_done or (has_one_done and _was_not_made(call)):
            missing.append(call)
        elif call.status in (*OPEN, "done"):
            has_one_done |= call.stands
            missing = [each for each in missing if not _is_another_try(each, call)]
    return bool(missing)


def _was_not_made(call: CallState) -> bool:
    """A call that was only written wrongly, or was a repeat, leaves nothing undone."""
    is_turned_away = call.status == "refused" and call.rule not in ("schema", "repeat")
    return is_turned_away or call.status in ("failed", "denied", "expired")


def _is_another_try(first: CallState, second: CallState) -> bool:
    has_same_key = first.key is not None and first.key == second.key
    return first.tool == second.tool and (
        has_same_key or are_same_values(first.given, second.given)
    )
