"""What templates are given of calls and runs. All of it is masked, and fit for its reader."""

import time
from collections.abc import Sequence

from toolpost.basics.json_text import Json
from toolpost.basics.messages import File, Image, Message
from toolpost.journal.index.indexing import ACTS
from toolpost.machine import events as ev
from toolpost.machine import views, visibility
from toolpost.machine.access import Access
from toolpost.machine.calls.actions import is_partly_done
from toolpost.machine.calls.transitions import PENDING, CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import UNFINISHED, RunState

# The events that a call's history leaves out, since a neighbour says the same.
_UNTOLD = (ev.Admitted, ev.Charged, ev.Denied, ev.Found, ev.Stepped)
# What can be done to a call that is over, and so waits for nobody.
_AFTERWARDS = ("release", "undo", "reopen")


def sees_run(access: Access, run: RunState) -> bool:
    return access.sees_run(run.opened.agent, run.principal)


# Calls


def actions(access: Access, run: RunState, call: CallState) -> list[visibility.CallAction]:
    # A second ahead, since a decision that is offered must still be possible when it is tried.
    return visibility.call_actions(access, run, call, time.time() + 1)


def call_view(access: Access, loaded: LoadedRun, call: CallState, to_decide: bool = False) -> Json:
    """`to_decide` shows a pending call's sensitive arguments to someone who can act on it."""
    run = loaded.run
    view = visibility.call_for(access, loaded, call, to_decide)
    possible = actions(access, run, call)
    allowed = [action for action in possible if action not in _AFTERWARDS]
    view |= {
        "actions": allowed,
        "needs_me": bool({"approve", "settle", "complete"}.intersection(allowed)),
        "stamp": f"{call.version} {' '.join(allowed)}" if allowed else "",
        "is_pending": call.status in PENDING,
        "may_release": "release" in possible,
        "may_undo": "undo" in possible,
        "may_reopen": "reopen" in possible and not _is_in_last_second(call),
        "needs_own_decision": visibility.needs_own_decision(call),
        "expires_soon": _expires_soon(call),
        "editors": call.editors,
        "is_being_undone": call.is_being_undone,
        "undo_failed": call.stands and bool(call.undos) and not call.is_being_undone,
        "has_undone_steps": any(step.status == "undone" or step.release for step in call.steps),
        "standing_steps": [step.tool for step in call.steps if step.stands],
        "refusal": visibility.refusal_for_customer(loaded, call),
        "parts": [
            call_view(access, loaded, part, to_decide) for part in (*call.steps, *call.undos)
        ],
        "is_staff": visibility.is_staff(access, run),
        "sees_run": sees_run(access, run),
        "over": call.hold.over if call.hold else (),
        "warnings": call.hold.warnings if call.hold else (),
        "doubt": call.doubt or "",
    }
    if call.status == "waiting" and call.has_expired(time.time() + 1):
        view["status"] = "expired"
    return view


def _is_in_last_second(call: CallState) -> bool:
    return call.status != "expired" and not call.has_expired(time.time())


def _expires_soon(call: CallState) -> bool:
    """Whether it has waited for three quarters of its time."""
    if call.status != "waiting" or call.hold is None or call.deadline is None:
        return False
    return call.deadline - time.time() < (call.hold.expires - call.hold.at) / 4


def history(
    access: Access, loaded: LoadedRun, call: CallState, events: Sequence[ev.Event]
) -> list[Json]:
    """Everything that happened to a call, with who did it."""
    steps: list[Json] = [{"kind": "asked", "at": call.asked}]
    for event in events[: loaded.run.head]:
        if isinstance(event, ev.CallEvent) and event.call == call.id:
            is_echo = isinstance(event, ev.Denied) and event.repeat_of
            if is_echo or not isinstance(event, _UNTOLD):
                steps.append(_step(loaded, event, visibility.is_staff(access, loaded.run)))
    return steps


def _step(loaded: LoadedRun, event: ev.Event, is_staff: bool) -> Json:
    step: Json = {"kind": type(event).__name__.lower(), "at": event.at}
    if isinstance(event, (*ACTS, ev.UndoAsked)):
        step["by"] = event.by
    if isinstance(event, ev.Vote | ev.Released | ev.UndoAsked) and (
        is_staff or isinstance(event, ev.Objected)
    ):
        step["reason"] = views.text_of(loaded, event.reason)
    return step


# Runs


def run_view(access: Access, loaded: LoadedRun) -> Json:
    run = loaded.run
    cost, currency = views.model_cost(run)
    return {
        "id": run.id,
        "title": views.title_of(loaded),
        "principal": run.opened.principal,
        "tenant": run.opened.tenant,
        "labels": loaded.masker.deep(run.opened.labels) if visibility.is_staff(access, run) else {},
        "status": run.status,
        "created": run.opened.at,
        "head": run.head,
        "cause": run.ended and run.ended.cause,
        "cancelled_by": run.cancelled and run.cancelled.by,
        "detail": views.reason_of(loaded) if access.is_operator else None,
        "actions": visibility.run_actions(access, run),
        "calls": [{"tool": call.tool, "status": _outcome(call)} for call in _own_calls(run)],
        "was_resumed": run.was_reopened and not any(call.undos for call in run.calls.values()),
        "outcome": _outcome_of_run(run),
        "usage": views.usage_of(run),
        "model_cost": cost,
        "model_currency": currency,
        "tool_cost": views.tool_cost(run),
        "currency": run.opened.currency,
    }


def _own_calls(run: RunState) -> list[CallState]:
    """Steps and undos are shown beneath the calls that they are part of."""
    return [call for call in run.calls.values() if call.parent is None]


def _outcome(call: CallState) -> str:
    """A call is `done` though it only repeats another, or was undone by hand."""
    if call.status == "done" and call.release:
        return "released"
    return "repeat" if call.status == "done" and call.repeat_of else call.status


def _outcome_of_run(run: RunState) -> str:
    """A run is `done` whatever became of its calls, so its last write speaks for it."""
    if run.status not in UNFINISHED and is_partly_done(run):
        return "partly_done"
    calls = _own_calls(run)
    writes = [call for call in calls if call.has_effect]
    telling = [
        call for call in writes if call.claim or not (call.repeat_of or call.rule == "schema")
    ]
    telling = telling or writes or calls
    return _outcome(telling[-1]) if telling and run.status == "done" else run.status


def timeline(access: Access, loaded: LoadedRun, events: Sequence[ev.Event]) -> list[Json]:
    """A run's own events in order, with each call under the reply that made it."""
    run = loaded.run
    of_call: dict[str, list[ev.Event]] = {}
    for event in events[: run.head]:
        if isinstance(event, ev.CallEvent):
            of_call.setdefault(event.call, []).append(event)
    made_by: dict[int, list[Json]] = {}
    for call in _own_calls(run):
        steps = history(access, loaded, call, of_call.get(call.id, []))
        view = call_view(access, loaded, call) | {"history": steps}
        made_by.setdefault(call.request, []).append(view)

    prompt = _line(loaded, run.prompt)
    entries: list[Json] = [
        {"kind": "opened", "at": run.opened.at, "line": prompt, "calls": made_by.get(-1, [])}
    ]
    ending = None
    for event in events[: run.head]:
        entry: Json = {"kind": type(event).__name__.lower(), "at": event.at}
        if isinstance(event, ev.Replied | ev.Unanswered):
            request = views.request_record(loaded, run.requests[event.request])
            request = visibility.request_for(access, request)
            entries.append(entry | {"request": request, "calls": made_by.pop(event.request, [])})
        elif isinstance(event, ev.Ended) and ending is None:
            entries.append(entry | {"status": event.status})
            ending = event.status
        elif isinstance(event, ev.Cancelled):
            entries.append(entry | {"by": event.by})
        elif isinstance(event, ev.Compacted):
            entries.append(entry)
        elif isinstance(event, ev.Resumed) and ending in ("failed", "stopped"):
            entries.append(entry)  # a run that is done wakes only for an undo
            ending = None
    return entries


# Conversations


def turn_view(
    access: Access,
    loaded: LoadedRun,
    until: CallState | None = None,
    to_decide: bool = False,
) -> Json:
    """What was said in one run. With `until`, as far as the reply that made that call."""
    run = loaded.run
    lines = [
        _line(loaded, message)
        for message in run.opened.messages
        if message.role in ("user", "assistant")
    ]
    made_by: dict[int, list[Json]] = {}
    for call in run.calls.values():
        if call.parent is None or call.status in PENDING:
            line = {"role": "call", "call": call_view(access, loaded, call, to_decide)}
            made_by.setdefault(call.request, []).append(line)
    lines += made_by.get(-1, [])
    last = until.request if until else len(run.requests)
    for number, request in enumerate(run.requests[: last + 1]):
        if request.message and not request.summary:
            lines.append(_line(loaded, request.message))
        lines += made_by.get(number, [])
    said = [line for line in lines if line["role"] == "call" or line["text"] or line["attachments"]]
    return {"run": run_view(access, loaded), "lines": said}


def _line(loaded: LoadedRun, message: Message) -> Json:
    return {
        "role": message.role,
        "text": views.text_of(loaded, message.text.strip()),
        "attachments": sum(isinstance(part, Image | File) for part in message.parts),
    }
