from decimal import Decimal

import pytest
from msgspec.structs import replace

from support.machine import (
    CALL,
    NOW,
    SECOND,
    apply,
    direct_run,
    held,
    new_run,
    reply,
    way_to,
    with_call,
)
from toolpost import Limits, Usage
from toolpost.machine import decide as steps
from toolpost.machine import events as ev
from toolpost.machine.calls.quotas import Use
from toolpost.machine.decide import Ask, Execute, Judge, Reconcile, Record, Rest, Review, decide

THIRD = "call_a_1_3"
BUDGET = ev.QuotaCharge("monthly", "tenant", Decimal(10))


def step(state, now=NOW):
    """The step's kind, then the ids of its calls. Steps are tuples, so == would miss the kind."""
    found = decide(state, now)
    calls = getattr(found, "calls", None) or ([found.call] if hasattr(found, "call") else [])
    return type(found), *(call.id for call in calls)


def recorded(state, now=NOW):
    found = decide(state, now)
    assert isinstance(found, Record)
    apply(state, *found.events, at=now)
    return found.events


def stopped(reason, cause=None):
    return ev.Ended("stopped", reason, cause)


def test_a_run_asks_runs_the_calls_asks_again_and_ends():
    state = new_run()
    assert step(state) == (Ask,)
    assert step(reply(state, "look")) == (Execute, CALL)
    assert step(apply(state, *way_to("done"))) == (Ask,)
    assert recorded(reply(state, text="Done.", detail="A note.")) == [ev.Ended("done", "A note.")]
    assert step(state) == (Rest,)


def test_a_direct_call_ends_with_no_model():
    state = direct_run()
    assert recorded(apply(state, *way_to("done", "call_a_0_1"))) == [ev.Ended("done")]


def test_a_typed_answer_is_judged_and_corrected_twice_at_most():
    state = reply(new_run(typed=True), text="{}")
    assert (step(state), steps.judged(state, None)) == ((Judge,), [ev.Ended("done")])
    advice = "Your answer does not fit the schema: no id. Answer again, with the JSON alone."
    for _ in range(2):
        assert steps.judged(state, "no id") == [ev.Noted(advice)]
        assert step(apply(state, ev.Noted(advice))) == (Ask,)
    reason = "The answer does not fit the output type: no id."
    assert steps.judged(state, "no id") == [stopped(reason)]


@pytest.mark.parametrize("ending", ["missing_calls", "prose", "empty"])
def test_a_useless_reply_is_corrected_twice_at_most(ending):
    state = new_run()
    kinds = [type(recorded(reply(state, ending=ending))[0]) for _ in range(3)]
    assert (kinds, state.status) == ([ev.Noted, ev.Noted, ev.Ended], "stopped")


@pytest.mark.parametrize("ending", ["length", "refusal", "unknown", "oversized"])
def test_nothing_runs_from_a_reply_that_did_not_end_properly(ending):
    skipped, ended = recorded(reply(new_run(), "look", ending=ending, detail="why."))
    assert (type(skipped), ended.status, ended.reason[-6:]) == (ev.Skipped, "stopped", ": why.")
    assert recorded(reply(new_run(), text="Half", ending=ending))[0].status == "stopped"


def test_a_reason_ends_with_one_full_stop_and_keeps_its_last_word():
    (ended,) = recorded(reply(new_run(), ending="refusal", detail="See policy X."))
    assert ended.reason.endswith("the reply: See policy X.")


def test_one_broken_call_refuses_every_call_of_its_reply():
    state = reply(new_run(), "look", "pay", ending="broken", detail="it is not JSON")
    words = "Not run: it is not JSON. No call of this reply ran. Send them again with valid JSON."
    assert recorded(state) == [ev.Refused(id, words, "schema") for id in (CALL, SECOND)]
    assert step(state) == (Ask,)


def test_a_truncated_answer_is_asked_for_again_on_a_resume():
    state = reply(new_run(), text="Half", ending="length")
    assert recorded(state) == [stopped("The reply was truncated by the output token limit.")]
    advice = "Your last reply did not finish. Give the whole answer again."
    assert recorded(apply(state, ev.Resumed(Limits()))) == [ev.Noted(advice)]


@pytest.mark.parametrize(
    ("reached", "with_room", "reason"),
    [
        ({"rounds": 1}, {"rounds": 2}, "he limit of 1 rounds was reached."),
        ({"calls": 0}, {"calls": 1}, "he model asked for more than the limit of 0 calls."),
        ({"seconds": 5}, {"seconds": 5.5}, "he time limit of 5 seconds was reached."),
        ({"tokens": 15}, {"tokens": 16}, "he limit of 15 tokens was reached."),
        ({"cost": 1}, {"cost": 2}, "he cost limit of 1 was reached."),
    ],
)
def test_a_limit_stops_the_calls_that_no_round_could_deliver(reached, with_room, reason):
    def run(limits):
        return reply(new_run(limits=Limits(**limits)), "look", cost=Decimal(1), at=NOW + 2)

    assert step(run(with_room), NOW + 5) == (Execute, CALL)
    events = [ev.Skipped(CALL, f"Not run: t{reason}"), stopped(f"T{reason}", *reached)]
    assert recorded(run(reached), NOW + 5) == events
    assert recorded(apply(run(reached), *way_to("done"), at=NOW + 2), NOW + 5) == events[1:]


def test_a_clock_that_goes_back_gives_a_run_no_more_time():
    assert steps.seconds_left(new_run(), NOW - 50) == 300


def test_a_limit_that_cannot_be_kept_without_usage_stops_the_run():
    def unmetered(*events, **limits):
        return reply(apply(new_run(limits=Limits(**limits)), *events), "look", usage=Usage())

    reason = "The provider reported no usage, so the limit on tokens or cost cannot be kept."
    budgeted = unmetered(ev.Prepared(budgets=(BUDGET,)))
    for state in (unmetered(tokens=9), unmetered(cost=9), budgeted):
        assert recorded(state)[-1] == stopped(reason)
    assert step(unmetered()) == (Execute, CALL)


def test_calls_may_reach_the_cost_limit_and_not_pass_it():
    assert step(reply(new_run(limits=Limits(cost=5)), "scan", "scan", cost=1))[0] is Execute
    events = recorded(reply(new_run(limits=Limits(cost=4)), "scan", "scan", cost=1))
    assert events[-1] == stopped("The next call would pass the cost limit of 4.", "cost")


def test_only_neighbouring_parallel_reads_run_together():
    assert step(reply(new_run(), "scan", "scan", "look", "scan")) == (Execute, CALL, SECOND)
    assert step(reply(new_run(), "look", "scan")) == (Execute, CALL)
    assert step(reply(new_run(), "scan", "unknown")) == (Execute, CALL)
    state, _ = with_call("approved", "scan", "scan", "scan")
    assert step(apply(state, held(THIRD))) == (Execute, CALL, SECOND)


@pytest.mark.parametrize("status", ["waiting", "deferred"])
def test_all_confirmations_of_a_reply_are_asked_for_before_the_run_rests(status):
    state, _ = with_call(status, "pay", "mail", "pay", "unknown")
    assert step(state) == (Review, THIRD)
    assert step(apply(state, held(THIRD))) == (Rest,)


def test_an_approved_call_waits_for_the_one_before_it():
    state, _ = with_call("waiting", "pay", "pay")
    assert step(apply(state, *way_to("approved", SECOND))) == (Rest,)


def test_a_request_expires_at_its_deadline():
    state, _ = with_call("waiting")
    assert step(state, NOW + 99) == (Rest,)
    assert isinstance(recorded(state, NOW + 100)[0], ev.Expired)


def test_a_deferred_call_outlasts_the_runs_time_limit():
    state, _ = with_call("deferred", limits=Limits(seconds=1))
    assert step(state, NOW + 50) == (Rest,)


def test_after_a_crash_a_write_is_in_doubt_and_nothing_behind_it_runs():
    state, _ = with_call("running", "pay", "look")
    assert isinstance(recorded(state)[0], ev.Doubted)
    assert step(state) == (Reconcile, CALL)


def test_after_a_crash_other_calls_are_tried_again_while_there_is_time():
    state, _ = with_call("running", "put", limits=Limits(seconds=5))
    assert step(state, NOW + 4.5) == (Execute, CALL)
    assert isinstance(recorded(state, NOW + 5)[0], ev.Doubted)


def test_a_reply_that_arrives_after_a_cancel_runs_nothing():
    state = reply(apply(new_run(), ev.Cancelled()), "pay")
    assert recorded(state) == [ev.Skipped(CALL, "Not run: the run was cancelled.")]
    assert step(state) == (Rest,)


def test_a_call_in_doubt_is_never_abandoned():
    state, _ = with_call("in_doubt", "pay", "look")
    assert [event.call for event in steps.abandon(state, "why")] == [SECOND]
    assert step(apply(state, ev.Cancelled())) == (Reconcile, CALL)


@pytest.mark.parametrize("status", ["failed", "refused", "denied"])
def test_a_write_that_did_not_succeed_can_skip_the_later_writes(status):
    assert step(with_call(status, "pay", "mail")[0]) == (Execute, SECOND)
    state, _ = with_call(status, "pay", "look", "mail", skips_after_failure=True)
    words = "Not run: pay, an earlier call of this reply, did not succeed."
    assert recorded(state) == [ev.Skipped(THIRD, words)]
    assert step(state) == (Execute, SECOND)


def test_nothing_is_skipped_for_a_success_a_read_or_a_later_write():
    for first in (("done", "pay"), ("failed", "look")):
        assert step(with_call(*first, "mail", skips_after_failure=True)[0]) == (Execute, SECOND)
    state, _ = with_call("approved", "pay", "pay", skips_after_failure=True)
    assert step(apply(state, *way_to("denied", SECOND))) == (Execute, CALL)


def test_budgets_are_checked_before_whatever_costs_money_but_not_before_a_retry():
    state, call = with_call()
    apply(state, ev.Prepared(budgets=(BUDGET,)))
    assert steps.budgets_for(state, Ask()) == [BUDGET]
    assert steps.budgets_for(state, Execute([call])) == [replace(BUDGET, amount=3)]
    assert steps.budgets_for(state, Review(call)) == []
    assert steps.budgets_for(apply(state, ev.Started(CALL)), Execute([call])) == []


def test_a_spent_budget_stops_the_run():
    state, _ = with_call()
    assert steps.over_budget(state, [BUDGET], {"monthly": Use(Decimal(9))}) == []
    skipped, ended = steps.over_budget(state, [BUDGET], {"monthly": Use(Decimal(10))})
    assert skipped == ev.Skipped(CALL, "Not run: the budget 'monthly' is used up.")
    assert (ended.status, ended.cause) == ("stopped", "budget")
    assert ended.reason.startswith("There is too little to spend: the budget 'monthly' is 10")


def test_no_reply_fails_the_run_unless_the_context_was_full():
    assert steps.unanswered(["a: 500", "b: 429"], False) == [ev.Ended("failed", "a: 500\nb: 429")]
    assert steps.unanswered(["a: too long"], True) == [ev.Overflowed()]


@pytest.mark.parametrize("status", ["running", "deferred"])
def test_a_failed_set_up_hides_no_write_whose_outcome_is_missing(status):
    state, call = with_call(status)
    state.apply(ev.Resumed(at=call.deadline or NOW))
    assert apply(state, *steps.unprepared(state, "It raised", 0)).status == "in_doubt"


def test_a_failed_set_up_leaves_a_deferred_call_its_time():
    state, call = with_call("deferred")
    apply(state, *steps.unprepared(state, "It raised", 0))
    assert call.status == "deferred"


def test_a_run_that_cannot_be_set_up_fails_with_its_calls_as_they_are():
    state, _ = with_call("approved")
    failure = ev.Ended("failed", "It raised. Resume the run to try again.", "setup")
    assert steps.unprepared(state, "It raised", 0) == [failure]
    assert step(apply(state, failure)) == (Rest,)
    for over in (state, apply(new_run(), ev.Cancelled()), with_call("in_doubt")[0]):
        assert steps.unprepared(over, "It raised", 0) == []
    assert step(apply(state, ev.Resumed())) == (Execute, CALL)
