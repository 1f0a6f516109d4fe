from decimal import Decimal

import pytest
from msgspec.structs import asdict

from support.machine import (
    CALL,
    NOW,
    SECOND,
    USAGE,
    apply,
    direct_run,
    held,
    new_run,
    reply,
    way_to,
    with_call,
)
from toolpost import Principal
from toolpost.basics.messages import NO_USAGE, ToolSpec, text_message
from toolpost.machine import events as ev
from toolpost.machine import views, visibility
from toolpost.machine.access import Access
from toolpost.machine.calls.record import arguments_of, call_record, result_of
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.toolset import OfferedTool, Toolset

CARD, MASK = "4111-1111", "[masked]"
SAVE = ("save", {"card": CARD, "order": f"for {CARD}"})


def at(seconds):
    return f"1970-01-01T00:16:{40 + seconds:06.3f}+00:00"


def seen(state):
    """As if another turn had the card as a sensitive argument."""
    return LoadedRun(state, hidden=[CARD])


def record_of(state, call, exact=False):
    return call_record(seen(state), call, exact)


def test_a_calls_record_tells_its_whole_story_with_nothing_sensitive():
    state = reply(new_run(tenant="acme"), ("pay", {"order": CARD}))
    asked = {"approver": "finance", "approvals": 2, "summary": CARD, "editable": ("order",)}
    apply(state, held(**asked), ev.Edited(CALL, "li", '{"order":"B2"}'))
    apply(state, held(**asked), ev.Endorsed(CALL, "li"), ev.Approved(CALL, "bo"), at=NOW + 1)
    apply(state, ev.Started(CALL), ev.Completed(CALL, True, "hook", ""), at=NOW + 2)
    apply(state, ev.Doubted(CALL, "why"), ev.SettledDone(CALL, CARD, "cy"), at=NOW + 3.2346)
    apply(state, ev.Released(CALL, "di", CARD))
    expected = {
        "id": CALL,
        "run_id": "run_a",
        "time": at(0),
        "agent": "desk",
        "principal": "ana",
        "tenant": "acme",
        "tool": "pay",
        "effect": "write",
        "status": "done",
        "rule": "confirm",
        "arguments": {"order": "B2"},
        "original_arguments": {"order": MASK},
        "edited_by": "li",
        "approver": "finance",
        "approvals": 2,
        "summary": MASK,
        "editable": ["order"],
        "decision": "approved",
        "decided_by": "bo",
        "decided_at": at(1),
        "reason": None,
        "approved_by": ["li", "bo"],
        "expires": None,
        "version": 3,
        "repeat_of": None,
        "attempts": 1,
        "seconds": 1.235,
        "cost": "3",
        "currency": "USD",
        "flagged": False,
        "settled_by": "cy",
        "completed_by": "hook",
        "released_by": "di",
        "result": MASK,
        "note": f"It was undone, and di released it. {MASK}",
    }
    record = call_record(seen(state), state.calls[CALL])
    assert {name: record[name] for name in expected} == expected
    exact = record_of(state, state.calls[CALL], exact=True)
    assert (exact["summary"], exact["original_arguments"]) == (CARD, {"order": CARD})


def test_a_call_that_nothing_has_happened_to_has_the_same_fields():
    empty, full = record_of(*with_call("queued", "unknown")), record_of(*with_call("denied"))
    assert empty.keys() == full.keys()
    assert (empty["approved_by"], empty["editable"], empty["seconds"]) == ([], [], None)
    assert record_of(*with_call("running"))["seconds"] is None
    assert record_of(*with_call("done"))["seconds"] == 0


def test_a_denial_shows_its_reason_and_a_request_its_deadline():
    state, call = with_call("waiting")
    assert record_of(state, call)["expires"] == "1970-01-01T00:18:20.000+00:00"
    apply(state, ev.Objected(CALL, "li", reason=f"Not {CARD}"), ev.Denied(CALL, "no"))
    record = record_of(state, call)
    assert (record["decision"], record["reason"]) == ("denied", f"Not {MASK}")
    assert (record["decided_by"], record["approved_by"]) == ("li", [])


def test_a_sensitive_argument_is_masked_however_short_and_wherever_it_is_repeated():
    state, call = with_call("waiting", SAVE)
    assert arguments_of(LoadedRun(state), call) == {"card": MASK, "order": f"for {MASK}"}
    apply(state, ev.Edited(CALL, "li", '{"card":7}'), ev.Started(CALL))
    assert arguments_of(seen(state), call) == {"card": MASK}


def test_a_refused_call_may_hold_a_sensitive_value_under_any_other_name():
    def shown(status, tool):
        state, call = with_call(status, (tool, {"order": "A1", "crad": "7"}))
        return arguments_of(seen(state), call)

    assert shown("refused", "save") == {"order": "A1", "crad": MASK}
    assert shown("refused", "unknown") == {"order": MASK, "crad": MASK}
    assert shown("done", "save") == shown("refused", "pay") == {"order": "A1", "crad": "7"}


def test_exact_arguments_are_only_for_someone_who_can_act_on_a_pending_call():
    def card_seen_by(person, *events):
        state, call = with_call("queued", SAVE)
        apply(state, held(approver="finance"), *events)
        access = Access.of_visitor(person, "desk")
        return visibility.call_for(access, seen(state), call)["arguments"]["card"]

    assert card_seen_by(Principal("li", "finance")) == CARD
    assert card_seen_by(Principal("ana")) == MASK
    assert card_seen_by(Principal("li", "finance"), ev.Approved(CALL, "li")) == MASK


def test_a_runs_record_adds_it_all_up_with_nothing_sensitive():
    prompt = text_message("user", f"Use {CARD}")
    state = new_run(messages=(prompt,), tenant="acme", name="chat", after=("run_0", 4))
    apply(reply(state, "pay", cost=Decimal(1), currency="CNY"), *way_to("done"))
    apply(state, ev.Requested("other"))
    apply(state, ev.Unanswered(1, f"Bad {CARD}", NO_USAGE), at=NOW + 1)
    reply(state, text=f"Used {CARD}", cost=Decimal("0.5"), currency="CNY")
    apply(state, ev.Ended("done", f"See {CARD}"), at=NOW + 2)
    record = views.run_record(seen(state))
    _, failed, last = record["requests"]
    expected = {
        "id": "run_a",
        "agent": "desk",
        "principal": "ana",
        "tenant": "acme",
        "status": "done",
        "prompt": f"Use {MASK}",
        "text": f"Used {MASK}",
        "reason": f"See {MASK}",
        "after": "run_0",
        "conversation": "chat",
        "created": at(0),
        "updated": at(2),
        "pending": [],
        "calls": [record_of(state, state.calls[CALL])],
        "usage": counts(USAGE + USAGE),
        "cost": {"model": "1.5", "model_currency": "CNY", "tools": "3", "tools_currency": "USD"},
    }
    assert {name: record[name] for name in expected} == expected
    assert failed == {
        "model": "other",
        "time": at(0),
        "seconds": 1,
        "text": None,
        "error": f"Bad {MASK}",
        "usage": counts(NO_USAGE),
        "cost": "0",
        "currency": "USD",
        "summary": False,
    }
    assert last["text"] == f"Used {MASK}"
    assert views.timeline(state, record) == [
        {"request": request, "calls": calls}
        for request, calls in zip(record["requests"], (record["calls"], [], []), strict=True)
    ]


def test_an_unfinished_run_has_pending_calls_and_no_answer():
    state, call = with_call("waiting", "pay", "look")
    record = views.run_record(seen(state))
    assert (record["pending"], record["text"]) == ([record_of(state, call)], None)


def test_a_direct_call_has_a_timeline_and_a_title():
    state = direct_run()
    record = views.run_record(seen(state))
    assert views.timeline(state, record) == [{"request": None, "calls": record["calls"]}]
    assert views.title_of(seen(state)) == "pay"


def test_a_cost_that_is_partly_unknown_or_in_two_currencies_is_not_a_number():
    def priced():
        return reply(new_run(), text="One", cost=Decimal(1), currency="CNY")

    assert views.model_cost(reply(priced(), text="Two")) == (None, "USD")
    assert views.model_cost(reply(priced(), text="Two", cost=Decimal(1))) == (None, "USD")
    assert views.model_cost(new_run()) == (0, "USD")
    assert isinstance(views.model_cost(new_run())[0], Decimal)
    assert isinstance(views.tool_cost(new_run()), Decimal)


def test_an_answer_that_the_provider_paused_is_joined_up():
    state = reply(reply(with_call("done")[0], text="One ", ending="pause"), text="two")
    assert views.answer_of(state) == "One two"


def test_a_title_is_one_short_masked_line():
    prompt = text_message("user", f"Use\n  {CARD} " + "x" * 200)
    assert views.title_of(seen(new_run(messages=(prompt,)))) == f"Use {MASK} " + "x" * 107


@pytest.mark.parametrize(
    ("status", "events", "reason"),
    [
        ("queued", [], None),
        ("done", [ev.Cancelled()], "It was cancelled."),
        ("done", [ev.Cancelled("li")], "It was cancelled by li."),
        ("waiting", [held(SECOND)], f"A person must confirm pay ({CALL}), mail ({SECOND})."),
        (
            "deferred",
            [held(SECOND)],
            f"A person must confirm mail ({SECOND}). The outcome of pay ({CALL}) is still to come.",
        ),
        (
            "running",
            [ev.Doubted(CALL, f"Lost {CARD}")],
            f"Nobody knows whether pay ({CALL}) happened. Lost {MASK}",
        ),
    ],
)
def test_a_run_says_why_it_rests(status, events, reason):
    assert views.reason_of(seen(apply(with_call(status, "pay", "mail")[0], *events))) == reason


def test_what_a_run_was_offered_can_be_shown():
    state = new_run(instructions=f"Charge {CARD}")
    record = views.offer_record(seen(state))
    look = {"name": "look", "effect": "read", "description": "About look."}
    assert record["instructions"] == f"Charge {MASK}"
    assert record["tools"][0] == look | {"schema": state.toolset.specs[0].schema}


@pytest.mark.parametrize(
    ("status", "event", "kind"),
    [
        ("queued", held(), "admitted"),
        ("waiting", ev.Approved(CALL, "li"), "decided"),
        ("approved", ev.Started(CALL), "started"),
        ("running", ev.Returned(CALL, "paid"), "finished"),
        ("in_doubt", ev.SettledDone(CALL, "paid", "li"), "settled"),
        ("done", ev.Contradicted(CALL, "no"), "finished"),
    ],
)
def test_the_event_stream_keeps_its_released_names(status, event, kind):
    state, call = with_call(status)
    record = views.event_record(seen(apply(state, event)), ev.with_time(event, NOW))
    call = record_of(state, call)
    assert record == {"type": kind, "time": at(0), "status": state.status, "call": call}


def test_the_event_stream_carries_requests_and_the_answer():
    state, ended = reply(new_run(), text=CARD), ev.Ended("done", CARD)
    record = views.event_record(seen(state), ev.Unanswered(0, "", NO_USAGE))
    assert record["request"] == views.request_record(seen(state), state.requests[0])
    record = views.event_record(seen(apply(state, ended)), ended)
    assert (record["type"], record["reason"], record["text"]) == ("ended", MASK, MASK)


def test_edited_arguments_are_masked_wherever_the_result_quotes_them():
    state, call = with_call("waiting", SAVE)
    apply(state, ev.Edited(CALL, "li", '{"card":7}'), ev.Started(CALL))
    apply(state, ev.Returned(CALL, 'Saved {"card":7}'))
    assert result_of(seen(state), call) == f'Saved {{"card":"{MASK}"}}'
    assert record_of(state, call)["result"] == f'Saved {{"card":"{MASK}"}}'


def test_a_refused_call_of_a_tool_that_declares_no_properties_shows_no_values():
    state = new_run()
    state.toolset = Toolset([OfferedTool(ToolSpec("save", "", {}), "write", sensitive=("card",))])
    (call,) = reply(state, "save").batch
    assert arguments_of(seen(state), call) == {"order": MASK}


def counts(usage):
    return {name: count for name, count in asdict(usage).items() if name != "tier"}
