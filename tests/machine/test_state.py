from decimal import Decimal

import pytest

from support.machine import (
    CALL,
    NOW,
    SECOND,
    TOOLS,
    USAGE,
    apply,
    direct_run,
    exchange,
    held,
    new_run,
    opened,
    reply,
    tool_calls,
    way_to,
    with_call,
)
from toolpost import Limits, Message, Principal, Usage
from toolpost.basics.messages import NO_USAGE, ToolCall, ToolResult, text_message
from toolpost.machine import events as ev
from toolpost.machine.state import RequestState, fold

SUMMARY = text_message("assistant", "So far.")


def test_a_new_run_has_done_nothing():
    state = new_run(trace="trace", instructions="Be brief.")
    assert (state.id, state.status, state.head, state.updated) == ("run_a", "running", 1, NOW)
    assert (state.trace, state.instructions, state.budgets) == ("trace", "Be brief.", ())
    assert (state.ended, state.cancelled, state.ending, state.compaction) == (None,) * 4
    assert (state.batch, state.detail, state.unmetered) == ([], "", False)
    counts = "forgotten compacted_at overflows unhandled_overflows rounds replies corrections"
    for name in (*counts.split(), "calls_made", "tokens", "spent", "place", "elapsed"):
        assert getattr(state, name) == 0, name


def test_folding_counts_the_events():
    events = [*exchange(new_run(), "pay"), ev.with_time(held(), NOW + 7)]
    state = fold("run_a", opened(), TOOLS, events)
    assert (state.head, state.updated, state.status) == (4, NOW + 7, "waiting")


def test_a_calls_identity_is_its_run_its_round_and_its_position():
    state, _ = with_call("done")
    reply(state, "look", "save", at=NOW + 3, coerce=True)
    assert (list(state.calls), state.calls_made) == ([CALL, "call_a_2_1", "call_a_2_2"], 3)
    call = state.batch[1]
    assert (call.label, call.request, call.asked, call.coerce) == ("id2", 1, NOW + 3, True)


def test_a_direct_call_has_no_request():
    state = direct_run()
    (call,) = state.batch
    assert (call.id, call.request, call.asked, call.coerce) == ("call_a_0_1", -1, NOW, False)
    assert state.ending == "calls"


def test_results_go_to_the_model_together_and_in_its_own_order():
    state, _ = with_call("waiting", "pay", "look")
    assert apply(state, ev.Refused(SECOND, "no")).messages[-1].role == "assistant"
    apply(state, ev.Approved(CALL, "li"), ev.Started(CALL), ev.Returned(CALL, ""))
    results = (ToolResult("id1", ""), ToolResult("id2", "no", is_error=True))
    assert (state.messages[-1], state.batch, state.ending) == (Message("tool", results), [], None)


@pytest.mark.parametrize(
    ("call", "event", "status"),
    [
        ("in_doubt", ev.Cancelled(), "in_doubt"),
        ("done", ev.Cancelled(), "cancelled"),
        ("deferred", ev.Ended("failed"), "waiting"),
        ("waiting", ev.Ended("failed"), "failed"),
        ("waiting", ev.Paused(), "waiting"),
        ("approved", ev.Paused(), "running"),
    ],
)
def test_a_runs_status_is_whatever_most_needs_attention(call, event, status):
    assert apply(with_call(call)[0], event).status == status


def test_time_spent_waiting_for_a_person_does_not_count():
    state = reply(new_run(), "pay", at=NOW + 2)
    apply(state, held(), ev.Paused(), at=NOW + 2.5)
    apply(state, ev.Approved(CALL, "li"), at=NOW + 50)
    apply(state, ev.Resumed(), at=NOW + 60)
    assert apply(state, ev.Started(CALL), at=NOW + 61).elapsed == 3.5
    assert apply(state, ev.Paused(), at=NOW).elapsed == 3.5


def test_replies_add_up():
    state = new_run()
    reply(state, text="One", cost=Decimal(1), currency="CNY", at=NOW + 1)
    message = state.messages[-1]
    assert state.requests == [
        RequestState("m", NOW + 1, "CNY", False, NOW + 1, USAGE, 1, None, message)
    ]
    assert not state.unmetered
    reply(reply(state, text="Two", usage=Usage()), text="Three", cost=Decimal(2))
    assert (state.rounds, state.replies, state.tokens, state.spent) == (3, 3, 30, 3)
    assert state.unmetered


def test_a_reply_that_is_offered_twice_is_taken_once():
    state = new_run()
    request, replied = exchange(state, "pay")
    assert len(apply(state, request, replied, replied).calls) == 1


def test_a_request_with_no_reply_is_no_round_and_is_free_only_if_it_used_nothing():
    state = apply(reply(new_run(), text="Hi"), ev.Requested("m", place=1))
    assert (state.place, state.ending, state.requests[1].currency) == (1, None, "USD")
    apply(state, ev.Unanswered(1, "500", NO_USAGE), ev.Requested("m"))
    assert (state.rounds, state.forgotten) == (2, 0)
    apply(state, ev.Unanswered(2, "cut", Usage(), forget=True))
    assert [(each.error, each.cost) for each in state.requests[1:]] == [("500", 0), ("cut", None)]
    assert (state.rounds, state.forgotten) == (1, 2)
    assert apply(new_run(), ev.Requested("m"), ev.Unanswered(0, "500", NO_USAGE)).rounds == 0


def test_a_summary_is_paid_for_and_is_no_round():
    state = new_run()
    apply(state, ev.Requested("m", summary=True), ev.Unanswered(0, "500", NO_USAGE))
    apply(state, ev.Requested("m", summary=True), ev.Replied(1, SUMMARY, "end", USAGE, Decimal(1)))
    assert (state.rounds, state.spent, state.messages) == (0, 1, [state.prompt])


def test_overflows_count_until_a_compaction_and_a_reply():
    state = apply(new_run(), ev.Requested("m"), ev.Unanswered(0, "no", NO_USAGE, forget=True))
    apply(state, ev.Overflowed(), ev.Overflowed())
    assert (state.overflows, state.unhandled_overflows) == (2, 2)
    apply(state, ev.Compacted((SUMMARY,)))
    assert (state.overflows, state.unhandled_overflows, state.forgotten) == (2, 0, 0)
    assert (state.compaction.messages, state.compacted_at) == ((SUMMARY,), 1)
    assert reply(state, text="Hi").overflows == 0


def test_a_skipped_call_does_not_count_towards_the_limit():
    assert with_call("skipped", "pay", "pay", "pay")[0].calls_made == 2


def test_a_note_is_sent_as_the_user():
    state = apply(reply(new_run(), ending="empty"), ev.Noted("Again."))
    assert (state.messages[-1], state.ending) == (text_message("user", "Again."), None)


def test_news_comes_just_before_the_prompt():
    state = new_run(messages=(SUMMARY, SUMMARY, text_message("user", "Go")), news="News")
    assert state.messages[2:] == [text_message("user", "News"), state.prompt]


def test_instructions_are_journaled_once():
    state = apply(new_run(instructions=None), ev.Prepared("First"), ev.Prepared("Second"))
    assert state.instructions == "First"


def test_a_resume_changes_only_what_it_brings():
    state = apply(new_run(tenant="acme", attributes={"a": 1}, trace="first"), ev.Resumed())
    assert (state.principal, state.trace) == (Principal("ana", "orders", "acme", {"a": 1}), "first")
    apply(state, ev.Resumed(Limits(rounds=3), (), "second"))
    assert state.principal == Principal("ana", (), "acme", {"a": 1})
    assert (state.limits.rounds, state.trace) == (3, "second")
    assert apply(state, ev.Resumed(scopes=(), attributes={"b": 2})).principal.attributes == {"b": 2}


def test_a_resume_gives_an_ended_run_a_fresh_start():
    state = apply(new_run(), ev.Noted("Again."), ev.Requested("m", place=1), ev.Overflowed())
    assert apply(state, ev.Resumed()).place == 1
    apply(state, ev.Ended("failed"), ev.Resumed())
    assert (state.ended, state.ending) == (None, None)
    assert (state.place, state.corrections, state.overflows, state.unhandled_overflows) == (0,) * 4


def test_sensitive_values_are_known_as_given_as_validated_and_as_edited():
    state, _ = with_call("queued", ("save", {"card": "given", "order": "plain"}))
    apply(state, held(values=ev.Values(arguments='{"card":"validated"}')))
    apply(state, ev.Edited(CALL, "li", '{"card":"edited"}'))
    assert state.hidden == {"given", "validated", "edited"}


def test_a_call_of_an_unknown_tool_may_hold_any_sensitive_argument():
    state, _ = with_call("queued", ("misspelt", {"card": "4111", "pin": "9876", "order": "A1"}))
    assert state.hidden == {"4111", "9876"}


def test_sensitive_values_in_imported_history_are_known_whatever_else_it_holds():
    made = tool_calls(("unknown", {"card": "plain"}), ("save", []), ("save", {"card": "4111"}))
    history = Message("assistant", (ToolCall("id", "save", "{broken"), *made))
    assert new_run(messages=(history, text_message("user", "Go"))).hidden == {"4111"}


def test_a_charge_after_the_run_has_ended_still_counts():
    state = apply(reply(new_run(), "pay"), *way_to("done"), ev.Ended("done"))
    assert apply(state, ev.Charged(CALL, Decimal(1))).spent == 4
