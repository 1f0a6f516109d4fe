"""What an attempt did, as events.

An outcome can arrive late, and can be offered twice when the store's answer was lost. So each
function looks at where the call stands now, and gives only what is still news.
"""

from collections.abc import Iterable
from decimal import Decimal
from typing import Literal, NamedTuple

from toolpost.basics.messages import Attachment
from toolpost.machine import events as ev
from toolpost.machine.calls.transitions import MAY_HAVE_RUN, UNDECIDED, UNSTARTED, CallState
from toolpost.machine.state import RunState

MAX_ATTEMPTS = 3  # of a read or an idempotent call
MAX_ATTEMPTS_WITH_RECEIPT = 5  # unless its database could not be reached

DID_NOT_HAPPEN = (
    "This call did not happen: it was interrupted, and had no effect. Another try is a new call."
)
NOTHING_CHANGED = "The tool failed, and changed nothing."
HAPPENED = "This call happened, but its result was lost."
# Such a call counts as done, and so holds its key, unless its completion says otherwise.
STARTED_AFTER_ALL = "This call was started after all, and may have happened. Do not try it again."

# For whoever settles the call. An exception's own text can hold anything, and is left out.
_AFTER_RAISING = {
    "timeout": "The other system did not answer in time, and may have acted.",
    "connection": "The connection to the other system failed, perhaps after it had acted.",
    "error": "It stopped part of the way through. The log has the traceback.",
}

# Whether any attempt at a call may still act. A silent one has missed its heartbeat, which
# proves nothing until someone has watched it stay silent while the store could be reached.
Liveness = Literal["alive", "silent", "over"]


class Outcome(NamedTuple):
    kind: Literal[
        "returned",  # text is the result
        "unreadable",  # it returned something that cannot be sent
        "deferred",
        "declined",  # it raised ToolError, and text is the message
        "doubtful",  # it says that it cannot know, and text is why
        "raised",  # text is the exception's type
        "timed_out",
        "unreachable",  # the database that has its receipt
    ]
    text: str = ""
    attachments: tuple[Attachment, ...] = ()
    until: float = 0
    cause: ev.DoubtCause = "error"  # what kind of exception it raised
    is_conflict: bool = False  # it was declined with HTTP's 409
    is_text: bool = False  # it returned a string
    note: str = ""  # for staff
    original: str | None = None
    whole: str | None = None
    repeat_of: str | None = None
    idempotency_key: str | None = None
    found: tuple[str, ...] = ()  # the tools that a search gave


def charged(call: CallState, charges: Iterable[tuple[str, Decimal]]) -> list[ev.Event]:
    return [ev.Charged(call.id, amount, id) for id, amount in charges if id not in call.charges]


def happened(
    call: CallState,
    result: str,
    by: str | None = None,
    outcome: Outcome | None = None,
    whole: str | None = None,
) -> list[ev.Event]:
    """Evidence that a write took effect. Every kind comes this way, and none is thrown away.

    `by` is whoever says so, or None for the tool itself.
    """
    if call.status in ("done", "undone"):
        return []
    returned = _returned(call, outcome) if outcome else ev.Returned(call.id, result, whole=whole)
    if call.status in UNDECIDED:
        return [returned]
    if call.status in UNSTARTED:  # a restore lost its start
        return [ev.Suspended(call.id, idempotency_key=call.idempotency_key), returned]
    return [ev.Contradicted(call.id, result or HAPPENED, by, returned.whole)]


def _returned(call: CallState, outcome: Outcome) -> ev.Returned:
    return ev.Returned(
        call.id,
        outcome.text,
        outcome.attachments,
        outcome.is_text,
        outcome.original,
        outcome.whole,
        outcome.repeat_of,
        outcome.idempotency_key,
    )


def after_attempt(
    state: RunState, call: CallState, attempt: int, outcome: Outcome
) -> list[ev.Event]:
    """`attempt` counts from 1. With no events, an idempotent call stays running for another try."""
    if not call.has_effect:
        return _after_read(state, call, attempt, outcome)
    if outcome.kind == "returned":
        return happened(call, outcome.text, outcome=outcome)
    if outcome.kind == "unreadable":
        return happened(call, "This call happened, but its result cannot be shown.")
    if call.completion and call.completion.happened:  # whatever became of the attempt afterwards
        completion = call.completion
        return happened(call, completion.result, completion.by, whole=completion.whole)
    if call.awaits_receipt:
        return _after_transaction(call, attempt, outcome)
    if call.status not in UNDECIDED:
        return _against_settlement(call, outcome)
    if outcome.kind == "deferred":
        return _deferral(state, call, outcome.until)
    if attempt < call.attempts or call.was_deferred:  # its failure says nothing of the later one
        return []
    if outcome.kind == "declined" and _proves_nothing_happened(call, outcome):
        return [ev.Failed(call.id, outcome.text, _may_mean_key_in_use(call, outcome), outcome.note)]
    may_retry = call.effect == "idempotent" and outcome.kind in ("raised", "timed_out")
    if may_retry or call.status == "in_doubt":
        return []
    return [_doubt(call, outcome)]


def _after_transaction(call: CallState, attempt: int, outcome: Outcome) -> list[ev.Event]:
    """Such an attempt raises only once its database has shut every attempt at the call out.

    The next try keeps the idempotency key, so that a journal which is lost would make the same.
    """
    if outcome.kind in ("declined", "raised"):
        words = outcome.text if outcome.kind == "declined" else NOTHING_CHANGED
        return [ev.Failed(call.id, words, keeps_key=True, note=outcome.note)]
    if attempt < call.attempts or outcome.kind == "timed_out":
        return []
    return [ev.Postponed(call.id, outcome.until)]


def seconds_to_next_look(call: CallState, now: float) -> float:
    """At a database that cannot be reached: a tenth of the outage so far, up to a minute."""
    return min(max(1, (now - (call.started or now)) / 10), 60)


def _after_read(state: RunState, call: CallState, attempt: int, outcome: Outcome) -> list[ev.Event]:
    if call.status not in UNDECIDED:
        return []
    if outcome.kind == "returned" and outcome.found and call.status == "running":
        return [ev.Found(call.id, outcome.found), _returned(call, outcome)]
    if outcome.kind == "returned":
        return [_returned(call, outcome)]
    if outcome.kind == "deferred":
        return _deferral(state, call, outcome.until)
    if attempt < call.attempts or call.was_deferred:
        return []
    words = {"declined": outcome.text, "timed_out": "The tool timed out."}
    return [ev.Failed(call.id, words.get(outcome.kind, "The tool failed."), note=outcome.note)]


def _may_mean_key_in_use(call: CallState, refusal: Outcome) -> bool:
    names_key = call.idempotency_key is not None and call.idempotency_key in refusal.text
    return refusal.is_conflict or names_key or "idempoten" in refusal.text.lower()


def _proves_nothing_happened(call: CallState, refusal: Outcome) -> bool:
    """A refusal speaks for its own attempt, and an earlier one may be the very reason for it."""
    key_was_sent = call.claim is not None and call.claim.key_was_sent
    return call.attempts <= 1 and not (key_was_sent and _may_mean_key_in_use(call, refusal))


def _deferral(state: RunState, call: CallState, until: float) -> list[ev.Event]:
    if call.was_deferred:
        return []
    deferred = ev.Deferred(call.id, until)
    if call.completion:
        return [deferred, completed(call.completion)]
    if state.cancelled:
        return [deferred, given_up(call, "the run was cancelled")]
    return [deferred]


def completed(completion: ev.Completed) -> ev.Event:
    if completion.happened:
        return ev.Returned(completion.call, completion.result, whole=completion.whole)
    return ev.Failed(completion.call, completion.result)


def _doubt(call: CallState, outcome: Outcome) -> ev.Doubted:
    if outcome.kind == "declined":
        why = f"One attempt gave no result, and the next said: {outcome.text}"
        return ev.Doubted(call.id, why[:1000])
    if outcome.kind == "doubtful":
        return ev.Doubted(call.id, outcome.text[:1000])
    if outcome.kind == "timed_out":
        return ev.Doubted(call.id, "It timed out, and may yet finish.", "timeout")
    why = f"It raised {outcome.text[:200]}. {_AFTER_RAISING[outcome.cause]}"
    return ev.Doubted(call.id, why, outcome.cause)


def _against_settlement(call: CallState, outcome: Outcome) -> list[ev.Event]:
    """The call has its result. A late outcome matters only if it shows that to be wrong."""
    if outcome.kind == "deferred" and not call.completion:
        return happened(call, STARTED_AFTER_ALL)
    if outcome.kind == "deferred" and call.completion:  # which says that nothing happened
        outcome = Outcome("declined", call.completion.result)
    is_only_settled = call.status == "done" and call.settlement and not call.flagged
    if is_only_settled and outcome.kind == "declined" and _proves_nothing_happened(call, outcome):
        return [ev.Contradicted(call.id, outcome.text)]
    return []


def without_its_database(call: CallState) -> ev.Doubted:
    return ev.Doubted(call.id, "It was interrupted, and its tool no longer has a transaction.")


def never_began(call: CallState, attempt: str) -> list[ev.Event]:
    """The store failed as "started" was written, so the tool was not run. It may be on record."""
    if call.attempt == attempt and call.attempts == 1 and call.status in UNDECIDED:
        return [ev.Failed(call.id, DID_NOT_HAPPEN, keeps_key=True)]
    return []


def may_try_again(call: CallState) -> bool:
    if call.awaits_receipt:
        has_tries = call.status == "deferred" or call.attempts < MAX_ATTEMPTS_WITH_RECEIPT
        return call.may_run_again and has_tries
    return call.effect != "write" and call.attempts < MAX_ATTEMPTS


def lost(call: CallState) -> ev.Event:
    """The call was started, no result came, and it is not tried again."""
    if call.completion and call.completion.happened:  # it came before the tool could defer
        return completed(call.completion)
    if call.effect == "read":
        return ev.Failed(call.id, "The tool was interrupted, and gave no result.")
    if call.effect == "idempotent":
        return ev.Doubted(call.id, f"It gave no result in {call.attempts} attempts.")
    return ev.Doubted(call.id, "Its process stopped while it was running.", "crash")


def overdue(call: CallState) -> ev.Event:
    """The call's deadline has passed."""
    if call.status != "deferred":
        return ev.Expired(call.id, "Not run: its confirmation expired.")
    if call.has_effect:
        return ev.Doubted(
            call.id, "It was deferred, and its outcome did not come in time.", "overdue"
        )
    return ev.Failed(call.id, "The tool's result did not come in time.")


def given_up(call: CallState, why: str) -> ev.Event:
    """The run will not go on with this call. `why` is a clause, such as "the run was cancelled"."""
    if call.completion and call.completion.happened:
        return completed(call.completion)
    if call.is_action and call.status == "running":
        return ev.Aborted(call.id, f"It was stopped, since {why}.")
    if call.awaits_receipt:
        return ev.Postponed(call.id, 0, is_last=True)
    if call.counts and call.has_effect:
        return ev.Doubted(call.id, f"It was running when {why}.")
    if call.attempts:
        return ev.Skipped(call.id, f"No result: {why}.")
    return ev.Skipped(call.id, f"Not run: {why}.")


def settled_as_done(
    call: CallState, result: str | None, by: str, whole: str | None
) -> list[ev.Event]:
    if call.status == "in_doubt":
        return [ev.SettledDone(call.id, result or HAPPENED, by, whole)]
    return happened(call, result or HAPPENED, by, whole=whole)


def settled_as_not_done(state: RunState, call: CallState, words: str, by: str) -> ev.Event:
    """A call that only a restore put in doubt goes back to where it was."""
    if not call.is_suspended or state.cancelled or call.is_undo:
        return ev.SettledFailed(call.id, words, by)
    if isinstance(call.decision, ev.Approved):
        return ev.Reinstated(call.id, by)
    return ev.Cleared(call.id, by)


def reconciled(
    state: RunState,
    call: CallState,
    found: bool | None,
    result: str | None,
    liveness: Liveness,
    whole: str | None = None,
) -> list[ev.Event]:
    """`liveness` is from before the hook looked: an attempt could act after it had looked."""
    if found:
        return settled_as_done(call, result, "reconcile", whole)
    if found is False and liveness == "over" and call.status == "in_doubt":
        return [settled_as_not_done(state, call, DID_NOT_HAPPEN, "reconcile")]
    return []


def after_restore(state: RunState) -> list[ev.Event]:
    """Each write that was pending may have gone on in the time that the store has lost."""
    events: list[ev.Event] = []
    for call in state.open_calls:
        if (call.has_effect and call.status in ("waiting", "approved")) or (
            call.is_undo and call.status == "queued"
        ):
            events.append(ev.Suspended(call.id))
        elif call.awaits_receipt or call.is_action:  # their receipts and their steps will tell
            continue
        elif call.has_effect and call.status == "running":
            events.append(ev.Doubted(call.id, MAY_HAVE_RUN, "restored"))
    return events


def escalations(state: RunState, now: float) -> list[ev.Event]:
    """For the waiting calls that have become overdue."""
    events: list[ev.Event] = []
    for call in state.open_calls:
        escalation = call.hold and call.hold.request.escalation
        if escalation and (call.escalates_at or float("inf")) <= now and not call.has_expired(now):
            events.append(ev.Escalated(call.id, escalation[1]))
    return events
