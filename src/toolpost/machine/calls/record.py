"""The one record of a call, which the library, the API, notices and the audit all give."""

from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, Literal

from toolpost.basics.json_text import Json, loads, to_text
from toolpost.basics.money import format_amount
from toolpost.basics.redact import MASK
from toolpost.machine import events as ev
from toolpost.machine.calls.transitions import CallState, CallStatus
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.privacy import (
    Arguments,
    Holds,
    Name,
    StaffWords,
    Structure,
    Words,
    members_of,
)
from toolpost.machine.toolset import Effect


@dataclass(frozen=True)
class Call:
    """One call of a tool, as it was when this value was made. Sensitive values are masked.

    Attributes:
        time: When it was asked for.
        arguments: As JSON values. They are exact in `Run.pending`, for whoever must decide.
        approver: The scope that its approvers must hold.
        expires: When its request for approval, its approval or its deferral lapses.
        reason: Why it was denied. The model is told, so the customer may read it.
        result: The tool's own result, or why there is none, as the model reads it.
        repeat_of: The earlier call that it repeats, or may repeat.
        note: For staff: why it is in doubt or was refused, or what to know before approving.
        flagged: Later evidence contradicted its outcome.
        rule: The rule that held or refused it.
        version: It changes when what a decider is shown does. Pass it to `approve`.
        summary: The tool's own sentence for an approver.
        approvals: How many different people must approve.
        original_arguments: As they were before an approver edited them.
        idempotency_key: What its tool is given to name the action, once it is held or started.
        bound: What the application adds to its arguments, out of the model's sight.
        parent: Of a step, the call of its action.
        undoes: Of an undo, the call that it reverses. Its `tool` is that one's, after "undo:".
        step_tools: Of an action, the tools that it may use.
        preview: What it would change, as its approver is shown.
        earlier_preview: What was shown before, if it is asked again because that changed.
        escalated_to: The scope that may also decide it, now that it is overdue.
        switched_off: It keeps its approvals and its time until its tool is switched on.
        reopened_as: The run in which it was asked again, after it had expired.
        approval_reasons: For staff: what its approvers wrote.
        labels: Those of its run.
    """

    id: Structure[str]
    run_id: Structure[str]
    time: Structure[datetime]
    agent: Structure[str]
    principal: Name[str]
    tool: Words[str]
    effect: Structure[Effect | None]
    arguments: Arguments[dict[str, Any]]
    status: Structure[CallStatus]
    approver: Structure[str | None]
    expires: Structure[datetime | None]
    decision: Structure[Literal["approved", "denied"] | None]
    decided_by: Name[str | None]
    decided_at: Structure[datetime | None]
    reason: Words[str | None]
    settled_by: Name[str | None]
    result: Words[str | None]
    repeat_of: Structure[str | None]
    attempts: Structure[int]
    seconds: Structure[float | None]
    cost: Structure[Decimal]
    currency: Structure[str]
    note: StaffWords[str | None]
    flagged: Structure[bool]
    tenant: Name[str | None]
    rule: Structure[str | None]
    version: Structure[int]
    summary: Words[str | None]
    approvals: Structure[int | None]
    approved_by: Name[list[str]]
    editable: Structure[list[str]]
    edited_by: Name[str | None]
    original_arguments: Arguments[dict[str, Any] | None]
    completed_by: Name[str | None]
    released_by: Name[str | None]
    idempotency_key: Structure[str | None]
    bound: StaffWords[dict[str, Any] | None]
    started: Structure[datetime | None]
    finished: Structure[datetime | None]
    parent: Structure[str | None]
    undoes: Structure[str | None]
    undone_by: Name[str | None]
    step_tools: Structure[list[str]]
    preview: StaffWords[Any]
    earlier_preview: StaffWords[Any]
    escalated_to: Structure[str | None]
    switched_off: Structure[bool]
    reopened_as: Structure[str | None]
    approval_reasons: StaffWords[list[str] | None]
    labels: StaffWords[dict[str, str] | None]

    def __repr__(self) -> str:
        shown = ("id", "tool", "arguments", "bound", "status", "result", "repeat_of", "note")
        members = [
            f"{name}={value!r}" for name in shown if (value := getattr(self, name)) is not None
        ]
        return f"Call({', '.join(members)})"


_TIMES = ("time", "expires", "decided_at", "started", "finished")
_DECIDED_ON = ("summary", "bound")  # which are shown as exactly as the arguments are
_WORDS = [
    name for name, holds in members_of(Call).items() if holds in (Holds.WORDS, Holds.STAFF_WORDS)
]
STAFF_ONLY = [name for name, holds in members_of(Call).items() if holds is Holds.STAFF_WORDS]


def call_record(loaded: LoadedRun, call: CallState, exact: bool = False) -> Json:
    """A `Call` as JSON. `exact` is for someone who must decide it, and so see its values whole."""
    members = _members(loaded, call, exact)
    times = {name: timestamp(members[name]) for name in _TIMES}
    return members | times | {"cost": format_amount(call.cost)}


def call_of(loaded: LoadedRun, call: CallState, exact: bool = False) -> Call:
    members = _members(loaded, call, exact)
    times: Json = {
        name: members[name] and datetime.fromtimestamp(members[name], UTC) for name in _TIMES
    }
    return Call(**members | times)


def values_in(record: Json) -> list[tuple[str, Any]]:
    """All that its tool is given. An argument and a bound value can have one name."""
    return [*record["arguments"].items(), *(record["bound"] or {}).items()]


def previews_in(record: Json) -> list[tuple[str, Any]]:
    """Each with the words that introduce it."""
    labelled = {
        "It would change": record["preview"],
        "Before, it showed": record["earlier_preview"],
    }
    return [(label, preview) for label, preview in labelled.items() if preview is not None]


def call_from(record: Json) -> Call:
    times: Json = {name: record[name] and datetime.fromisoformat(record[name]) for name in _TIMES}
    members: Json = record | times | {"cost": Decimal(record["cost"])}
    return Call(**members)


def _members(loaded: LoadedRun, call: CallState, exact: bool) -> Json:
    run, decision, unedited = loaded.run, call.decision, call.unedited
    denial = decision if isinstance(decision, ev.Objected) else None
    request = call.hold and call.hold.request
    bound = call.values and call.values.bound
    members: Json = {
        "id": call.id,
        "run_id": run.id,
        "time": call.asked,
        "agent": run.opened.agent,
        "principal": run.opened.principal,
        "tool": call.tool,
        "effect": call.offer and call.offer.effect,
        "arguments": arguments_of(loaded, call, exact),
        "status": call.status,
        "approver": call.approver,
        "expires": call.deadline,
        "decision": decision and ("approved" if isinstance(decision, ev.Approved) else "denied"),
        "decided_by": decision and decision.by,
        "decided_at": decision and decision.at,
        "reason": denial and (denial.reason or None),
        "settled_by": call.settlement and call.settlement.by,
        "result": _without_edit(loaded, call),
        "repeat_of": call.repeat_of,
        "attempts": call.attempts,
        "seconds": seconds_between(call.started, call.finished),
        "cost": call.cost,
        "currency": run.opened.currency,
        "note": call.note or None,
        "flagged": call.flagged,
        "tenant": run.opened.tenant,
        "rule": call.rule,
        "version": call.version,
        "summary": request and (request.summary or None),
        "approvals": request and request.approvals,
        "approved_by": [vote.by for vote in call.votes if not isinstance(vote, ev.Objected)],
        "editable": list(request.editable) if request else [],
        "edited_by": call.edit and call.edit.by,
        "original_arguments": unedited and _shown(loaded, call, unedited, exact),
        "completed_by": call.completion and call.completion.by,
        "released_by": call.release and call.release.by,
        "idempotency_key": call.idempotency_key,
        "bound": loads(bound) if bound else None,
        "started": call.started,
        "finished": call.finished,
        "approval_reasons": [v.reason for v in call.votes if v.reason and v is not denial],
        "labels": dict(run.opened.labels),
        "preview": loads(request.preview) if request and request.preview else None,
        "earlier_preview": loads(call.earlier_preview) if call.earlier_preview else None,
        "escalated_to": call.escalated_to,
        "switched_off": call.halted_at is not None,
        "reopened_as": call.reopening and call.reopening.run,
        "parent": call.parent.id if call.parent and call.is_step else None,
        "undoes": call.parent.id if call.parent and call.is_undo else None,
        "undone_by": call.undo_request.by
        if call.undo_request and call.status == "undone"
        else None,
        "step_tools": [each.spec.name for each in call.offer.steps] if call.offer else [],
    }
    masked = [name for name in _WORDS if not (exact and name in _DECIDED_ON)]
    members |= {name: loaded.masker.deep(members[name]) for name in masked}
    return members | {"tool": call.tool} if call.offer else members  # else a model made it up


def arguments_of(loaded: LoadedRun, call: CallState, exact: bool = False) -> Json:
    if loaded.run.opened.erased and call.values and call.values.kept:
        return dict(loads(call.values.kept))
    return _shown(loaded, call, call.arguments, exact)


def _shown(loaded: LoadedRun, call: CallState, text: str, exact: bool) -> Json:
    arguments: Json = loads(text)
    if exact:
        return arguments
    if call.sensitive:
        hidden = set(call.sensitive)
        if call.values is None:  # a refused call may hold the value under a misspelt name
            declared = call.offer.spec.schema.get("properties", {}) if call.offer else {}
            hidden |= arguments.keys() - declared.keys()
        arguments |= dict.fromkeys(hidden & arguments.keys(), MASK)
    masked: Json = loaded.masker.deep(arguments)
    return masked


def result_of(loaded: LoadedRun, call: CallState) -> str | None:
    result = _without_edit(loaded, call)
    return result and loaded.masker.known(result)


def _without_edit(loaded: LoadedRun, call: CallState) -> str | None:
    """A result may quote edited arguments, with values too short for the masker to know."""
    if not (call.result and call.edit and call.sensitive):
        return call.result
    return call.result.replace(call.edit.arguments, to_text(arguments_of(loaded, call)))


def timestamp(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")


def seconds_between(start: float | None, end: float | None) -> float | None:
    if start is None or end is None:
        return None
    return round(max(0, end - start), 3)
