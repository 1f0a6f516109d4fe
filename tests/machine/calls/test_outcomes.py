from decimal import Decimal

import pytest

from support.machine import CALL, NOW, apply, with_call
from toolpost import Image
from toolpost.machine import events as ev
from toolpost.machine.access import Access
from toolpost.machine.calls import commands, outcomes
from toolpost.machine.calls.outcomes import DID_NOT_HAPPEN, HAPPENED, Outcome, after_attempt

IMAGE = Image("https://example.com/a.png")
RETURNED = Outcome("returned", "paid", (IMAGE,))
UNREADABLE = Outcome("unreadable")
DEFERRED = Outcome("deferred", until=NOW + 5)
DECLINED = Outcome("declined", "No such order.")
DOUBTFUL = Outcome("doubtful", "The gateway gave a 504.")
RAISED = Outcome("raised", "KeyError")
TIMED_OUT = Outcome("timed_out")

SUCCESS = [ev.Returned(CALL, "paid", (IMAGE,))]
UNSHOWN = [ev.Returned(CALL, "This call happened, but its result cannot be shown.")]
NOTHING_DONE = [ev.Failed(CALL, "No such order.")]
FAILURE = [ev.Failed(CALL, "The tool failed.")]
DEFERRAL = ev.Deferred(CALL, NOW + 5)
STOPPED = "It stopped part of the way through. The log has the traceback."


def after(outcome, tool="pay", status="running", *since, attempt=1):
    """The events, which must also be ones that the call can take."""
    state, call = with_call(status, tool)
    events = after_attempt(apply(state, *since), call, attempt, outcome)
    apply(state, *events)
    return events


def doubt(why, cause=None):
    return [ev.Doubted(CALL, why, cause)]


@pytest.mark.parametrize(
    ("outcome", "read", "idempotent", "write"),
    [
        (RETURNED, SUCCESS, SUCCESS, SUCCESS),
        (UNREADABLE, FAILURE, UNSHOWN, UNSHOWN),
        (DEFERRED, [DEFERRAL], [DEFERRAL], [DEFERRAL]),
        (DECLINED, NOTHING_DONE, NOTHING_DONE, NOTHING_DONE),
        (DOUBTFUL, FAILURE, doubt(DOUBTFUL.text), doubt(DOUBTFUL.text)),
        (RAISED, FAILURE, [], doubt(f"It raised KeyError. {STOPPED}", "error")),
        (
            TIMED_OUT,
            [ev.Failed(CALL, "The tool timed out.")],
            [],
            doubt("It timed out, and may yet finish.", "timeout"),
        ),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_what_a_first_attempt_means_depends_on_the_effect(outcome, read, idempotent, write):
    assert [after(outcome, tool) for tool in ("look", "put", "pay")] == [read, idempotent, write]


def test_a_second_attempt_that_declines_says_nothing_of_the_first():
    why = "One attempt gave no result, and the next said: No such order."
    assert after(DECLINED, "put", "running", ev.Started(CALL), attempt=2) == doubt(why)
    assert after(DECLINED, "look", "running", ev.Started(CALL), attempt=2) == NOTHING_DONE


def test_of_an_earlier_attempt_only_success_counts():
    assert after(DECLINED, "put", "running", ev.Started(CALL)) == []
    assert after(RETURNED, "put", "running", ev.Started(CALL)) == SUCCESS


@pytest.mark.parametrize("kind", ["declined", "doubtful", "raised"])
def test_the_reason_for_doubt_is_short(kind):
    (event,) = after(Outcome(kind, "x" * 2000), "pay", "running", ev.Started(CALL), attempt=2)
    assert len(event.why) <= 1000


def test_a_late_outcome_ends_the_doubt_if_it_is_certain():
    assert after(RETURNED, "pay", "in_doubt") == SUCCESS
    assert after(DECLINED, "pay", "in_doubt") == NOTHING_DONE
    assert after(DEFERRED, "pay", "in_doubt") == [DEFERRAL]
    assert after(RAISED, "pay", "in_doubt") == []


@pytest.mark.parametrize(
    "outcome", [RETURNED, UNREADABLE, DEFERRED, DECLINED, DOUBTFUL, RAISED, TIMED_OUT]
)
def test_an_outcome_that_is_offered_twice_is_news_once(outcome):
    for tool in ("look", "put", "pay"):
        assert after(outcome, tool, "running", *after(outcome, tool)) == []


def test_a_deferred_call_is_not_failed_by_an_attempt():
    assert after(DECLINED, "put", "deferred") == []


def test_a_completion_that_came_first_counts_when_the_tool_defers():
    early = ev.Completed(CALL, False, "hook", "Bounced.")
    assert after(DEFERRED, "pay", "running", early) == [DEFERRAL, ev.Failed(CALL, "Bounced.")]


def test_a_call_that_defers_after_a_cancel_is_not_waited_for():
    events = after(DEFERRED, "pay", "in_doubt", ev.Cancelled())
    assert events == [DEFERRAL, *doubt("It was running when the run was cancelled.")]


def test_a_late_outcome_that_shows_a_settlement_wrong_is_recorded_once():
    not_done, done = ev.SettledFailed(CALL, "no", "li"), ev.SettledDone(CALL, "yes", "li")
    assert after(RETURNED, "pay", "in_doubt", not_done) == [ev.Contradicted(CALL, "paid")]
    assert type(*after(UNREADABLE, "pay", "in_doubt", not_done)) is ev.Contradicted
    assert after(DECLINED, "pay", "in_doubt", done) == [ev.Contradicted(CALL, DECLINED.text)]
    assert after(DECLINED, "pay", "in_doubt", not_done, ev.Contradicted(CALL, "paid")) == []


def test_a_late_outcome_that_agrees_or_proves_nothing_is_dropped():
    not_done, done = ev.SettledFailed(CALL, "no", "li"), ev.SettledDone(CALL, "yes", "li")
    assert after(RETURNED, "pay", "in_doubt", done) == []
    assert after(RAISED, "pay", "in_doubt", done) == []
    assert after(DECLINED, "pay", "in_doubt", not_done) == []
    assert after(DECLINED, "put", "running", ev.Started(CALL), *doubt("why"), done) == []
    assert after(RETURNED, "look", "failed") == []


def test_a_charge_is_written_once():
    state, call = with_call("running")
    apply(state, ev.Charged(CALL, Decimal(1), "first"))
    charges = [("first", Decimal(1)), ("second", Decimal(2))]
    assert outcomes.charged(call, charges) == [ev.Charged(CALL, Decimal(2), "second")]


def test_an_attempt_that_never_began_fails_only_if_it_was_the_calls_one_attempt():
    state, call = with_call("running", "put")
    assert outcomes.never_began(call, "first") == [ev.Failed(CALL, DID_NOT_HAPPEN, keeps_key=True)]
    assert outcomes.never_began(call, "another driver's") == []
    apply(state, ev.Started(CALL, "second"))
    assert outcomes.never_began(call, "second") == []
    assert outcomes.never_began(with_call("failed")[1], "first") == []


def test_a_write_is_never_tried_again_and_other_calls_three_times():
    assert not outcomes.may_try_again(with_call("running")[1])
    state, call = with_call("running", "put")
    assert outcomes.may_try_again(apply(state, ev.Started(CALL)).batch[0])
    assert not outcomes.may_try_again(apply(state, ev.Started(CALL)).batch[0])
    assert outcomes.lost(call) == ev.Doubted(CALL, "It gave no result in 3 attempts.")


@pytest.mark.parametrize(("happened", "kind"), [(True, ev.Returned), (False, ev.Doubted)])
def test_an_early_completion_settles_a_lost_write_only_as_having_happened(happened, kind):
    state, call = with_call("running")
    apply(state, ev.Completed(CALL, happened, "bank", "paid"))
    assert type(outcomes.lost(call)) is kind


@pytest.mark.parametrize(
    ("completed", "settlement", "is_contradicted"),
    [
        (False, ev.SettledFailed, False),
        (True, ev.SettledFailed, True),
        (False, ev.SettledDone, True),
        (True, ev.SettledDone, False),
    ],
)
def test_a_late_deferral_is_judged_by_its_completion(completed, settlement, is_contradicted):
    state, call = with_call("running")
    apply(state, ev.Completed(CALL, completed, "bank", "The bank's words."), ev.Doubted(CALL, ""))
    apply(state, settlement(CALL, "", "boss"))
    found = [(type(event), event.result) for event in after_attempt(state, call, 1, DEFERRED)]
    assert found == [(ev.Contradicted, "The bank's words.")] * is_contradicted


def test_a_deferral_that_overturns_a_settlement_holds_until_its_completion_denies_it():
    state, call = with_call("in_doubt")
    apply(state, ev.SettledFailed(CALL, "", "boss"))
    apply(state, *after_attempt(state, call, 1, DEFERRED))
    assert (call.counts, call.flagged, call.result) == (True, True, outcomes.STARTED_AFTER_ALL)
    assert commands.complete(state, call, Access.of_whole_store(), True, "Paid.") == []
    apply(
        state, *commands.complete(state, call, Access.of_whole_store(), False, "No such account.")
    )
    assert (call.counts, call.result) == (False, "No such account.")


def test_a_lost_write_is_in_doubt_and_a_lost_read_has_failed():
    assert [outcomes.lost(with_call("running", tool)[1]) for tool in ("pay", "look")] == [
        ev.Doubted(CALL, "Its process stopped while it was running.", "crash"),
        ev.Failed(CALL, "The tool was interrupted, and gave no result."),
    ]


def test_a_deadline_expires_a_request_and_puts_a_deferred_write_in_doubt():
    late = [("approved", "pay"), ("deferred", "pay"), ("deferred", "look")]
    assert [outcomes.overdue(with_call(*each)[1]) for each in late] == [
        ev.Expired(CALL, "Not run: its confirmation expired."),
        ev.Doubted(CALL, "It was deferred, and its outcome did not come in time.", "overdue"),
        ev.Failed(CALL, "The tool's result did not come in time."),
    ]


def test_a_read_that_is_given_up_is_not_said_never_to_have_run():
    _, call = with_call("running", "look")
    assert outcomes.given_up(call, "time ran out") == ev.Skipped(CALL, "No result: time ran out.")


@pytest.mark.parametrize(
    ("happened", "result", "liveness", "events"),
    [
        (True, "paid", "alive", [ev.SettledDone(CALL, "paid", "reconcile")]),
        (True, None, "over", [ev.SettledDone(CALL, HAPPENED, "reconcile")]),
        (False, None, "over", [ev.SettledFailed(CALL, DID_NOT_HAPPEN, "reconcile")]),
        (False, None, "silent", []),
        (False, None, "alive", []),
        (None, None, "over", []),
    ],
)
def test_reconcile_says_no_only_of_an_attempt_that_is_over(happened, result, liveness, events):
    assert outcomes.reconciled(*with_call("in_doubt"), happened, result, liveness) == events
    assert outcomes.reconciled(*with_call("done"), happened, result, liveness) == []
