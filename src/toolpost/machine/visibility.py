"""What one person is shown of a run or a call, and what they can do to it.

The API, the console, chat and the command only draw what this gives them.
"""

from typing import Literal

from toolpost.basics.json_text import Json
from toolpost.machine import events as ev
from toolpost.machine import resume, views
from toolpost.machine.access import Access
from toolpost.machine.calls import commands
from toolpost.machine.calls.admission import reason_in
from toolpost.machine.calls.record import STAFF_ONLY, call_record, result_of
from toolpost.machine.calls.transitions import PENDING, CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState

CallAction = Literal["approve", "deny", "edit", "settle", "complete", "release", "undo", "reopen"]
Caution = Literal["repeat", "withdrawn", "quota", "preview"]
RunAction = Literal["resume", "cancel"]

_WITHOUT_STAFF_WORDS: Json = dict.fromkeys(STAFF_ONLY) | {"labels": {}, "approval_reasons": []}

# A provider's error names its address, and often an account or a key's prefix.
_REQUEST_FAILED = "The model gave no answer."
_RUN_FAILED = "The model gave no answer. Resume the run to try again."


def is_staff(access: Access, run: RunState) -> bool:
    """Staff read notes and a tool's own errors. Anyone else who reaches a call asked for it."""
    return access.trusted or access.is_operator or access.owner != run.opened.principal


def sees(access: Access, run: RunState, call: CallState) -> bool:
    return access.sees_call(run.opened.agent, run.principal, call.seen_by)


# What they can do


def call_actions(access: Access, run: RunState, call: CallState, now: float) -> list[CallAction]:
    if call.status == "in_doubt":
        return ["settle", *_undoing(run, call)] if commands.may_settle(run, call, access) else []
    if call.status == "deferred":
        may_complete = commands.may_complete(run, call, access) and not call.awaits_receipt
        return ["complete"] if may_complete else []
    holds_key = call.is_half_done or (call.status == "done" and call.has_effect and call.counts)
    if holds_key and not (call.is_undo or commands.why_not_released(call)):
        return ["release", *_undoing(run, call)] if commands.may_settle(run, call, access) else []
    if not (call.reopening or run.opened.own_deps or commands.why_not_reopened(run, call, now)):
        return ["reopen"] if commands.may_deny(run, call, access) else []
    if call.status != "waiting" or call.has_expired(now):
        return []
    actions: list[CallAction] = ["deny"] if commands.may_deny(run, call, access) else []
    if commands.may_approve(run, call, access):
        if commands.approve(run, call, access, now):  # nothing, if they have already approved
            actions.append("approve")
        if call.hold and call.hold.request.editable:
            actions.append("edit")
    return actions


def needs_own_decision(call: CallState) -> bool:
    """Whether its decider has a warning to read, so that it is never decided among others."""
    if call.status == "in_doubt":
        return call.is_action or call.is_undo
    return call.status == "waiting" and bool(cautions(call))


def cautions(call: CallState) -> list[Caution]:
    """What whoever approves a call must know, beyond its values."""
    if (hold := call.hold) is None:
        return []
    found: dict[Caution, object] = {
        "repeat": hold.earlier or set(hold.warnings) - {"withdrawn"},
        "withdrawn": "withdrawn" in hold.warnings,
        "quota": hold.over,
        "preview": call.earlier_preview,
    }
    return [caution for caution, applies in found.items() if applies]


def _undoing(run: RunState, call: CallState) -> list[CallAction]:
    return [] if commands.why_not_undone(run, call) or run.opened.own_deps else ["undo"]


def run_actions(access: Access, run: RunState) -> list[RunAction]:
    """Only an operator can give a stopped run new limits."""
    actions: list[RunAction] = []
    if not commands.may_steer(run, access):
        return actions
    can_reopen = resume.reopens(run, run.limits if access.is_operator else None)
    if run.status in ("failed", "stopped") and can_reopen and not run.opened.own_deps:
        actions.append("resume")
    if commands.cancel(run, None):
        actions.append("cancel")
    return actions


# What they are shown


def call_for(access: Access, loaded: LoadedRun, call: CallState, to_decide: bool = True) -> Json:
    """With `to_decide`, someone who can move a pending call on is shown its exact values."""
    run = loaded.run
    can_act = call.status in PENDING and commands.may_act(run, call, access)
    record = call_record(loaded, call, exact=to_decide and can_act)
    is_being_asked = can_act and call.status == "waiting"
    is_in_reach = sees(access, run, call)  # a reopened one may not be
    if (is_staff(access, run) and is_in_reach) or is_being_asked:
        return record
    return record | _WITHOUT_STAFF_WORDS


def refusal_for_customer(loaded: LoadedRun, call: CallState) -> str | None:
    """Why a call was not done, where a tool or a person said why.

    Every other result of such a call is advice for the model.
    """
    if isinstance(call.decision, ev.Objected):
        return views.text_of(loaded, call.decision.reason) or None
    is_refused_in_words = call.status == "refused" and call.rule == "check"
    is_declined = call.status == "failed" and not (call.settlement or call.is_action)
    if is_refused_in_words or is_declined:
        return reason_in(result_of(loaded, call) or "") or None
    return None


def run_for(access: Access, loaded: LoadedRun) -> Json:
    """Only operators see how the agent is set up."""
    run = loaded.run
    record: Json = views.run_record(loaded) | {
        "reason": reason_for(access, loaded),
        "pending": [call_for(access, loaded, call) for call in views.pending_calls(run)],
        "calls": [call_for(access, loaded, call, False) for call in run.calls.values()],
    }
    record["requests"] = [request_for(access, request) for request in record["requests"]]
    return record | views.offer_record(loaded) if access.is_operator else record


def request_for(access: Access, request: Json) -> Json:
    if access.is_operator or not request["error"]:
        return request
    return request | {"error": _REQUEST_FAILED}


def event_for(access: Access, loaded: LoadedRun, event: ev.Event) -> Json:
    record = views.event_record(loaded, event)
    if isinstance(event, ev.CallEvent):
        record["call"] = call_for(access, loaded, loaded.run.calls[event.call], False)
    if "request" in record:
        record["request"] = request_for(access, record["request"])
    if isinstance(event, ev.Ended) and _quotes_provider(event) and not access.is_operator:
        record["reason"] = _RUN_FAILED
    return record


def reason_for(access: Access, loaded: LoadedRun) -> str | None:
    run = loaded.run
    if run.status != "failed" or run.ended is None or access.is_operator:
        return views.reason_of(loaded, is_staff(access, run))
    if _quotes_provider(run.ended):
        return _RUN_FAILED
    return views.text_of(loaded, run.ended.reason)


def _quotes_provider(ended: ev.Ended) -> bool:
    """Every other failure has a cause, and a reason in our own words."""
    return ended.status == "failed" and ended.cause is None
