from decimal import Decimal

import pytest
from msgspec.structs import replace

from support.machine import (
    CALL,
    NOW,
    REQUEST,
    SECOND,
    VALUES,
    apply,
    held,
    new_run,
    reply,
    with_call,
)
from toolpost import Limits
from toolpost.machine import events as ev
from toolpost.machine.calls.admission import (
    IMPORTED,
    Claims,
    Facts,
    HookFailure,
    Moment,
    Peer,
    review,
    verdict,
)
from toolpost.machine.calls.quotas import Use
from toolpost.machine.toolset import Toolset

OTHER = "call_b_1_1"
KEYED = replace(VALUES, key="key")
OTHER_VALUES = replace(VALUES, arguments='{"order": "A1", "currency": "EUR"}')
ADMITTED, STARTED = ev.Admitted(CALL, VALUES), ev.Started(CALL, "attempt")
NOT_PERMITTED = "Not run: this call is not permitted."
DRAW = ev.QuotaCharge("refunds", "tenant", Decimal(100), amount=Decimal(30))
ASKING = replace(DRAW, asks=True)
WORDS = "the limit 'refunds' is 100 in all, with 29 left, and this needs 30."
WORDS += " It does not free up with time."


def judge(run=None, claims=None, attempt="attempt", patient=False, **facts):
    """The verdict, which must also be one that the call can take."""
    state, call = run or with_call()
    events = verdict(
        state, call, facts_of(call, facts), claims or Claims(), Moment(NOW, attempt, patient)
    )
    apply(state, *events)
    return [without_idempotency_key(event) for event in events]


def facts_of(call, facts):
    request = ev.ApprovalRequest(**{name: facts.pop(name) for name in REQUEST if name in facts})
    return Facts(**{"effect": call.effect, "values": VALUES, "request": request} | facts)


def without_idempotency_key(event):
    """tests/runtime/test_idempotency_keys.py has those."""
    return replace(event, idempotency_key=None) if hasattr(event, "idempotency_key") else event


def peers(*found, last_write=1, **more):
    return Claims(peers=found, last_write=last_write, **more)


def used(amount):
    return Claims(uses={"refunds": Use(Decimal(amount))})


def approved(tool="pay", **shown):
    state, call = with_call("queued", tool)
    apply(state, held(**shown), ev.Approved(CALL, "li"))
    return state, call


def test_a_call_that_nothing_objects_to_is_admitted_and_started_together():
    assert judge(approver="finance") == [ev.Admitted(CALL, VALUES, "finance"), STARTED]


def test_a_call_whose_turn_has_not_come_is_only_admitted():
    assert judge(attempt=None) == [ADMITTED]


def test_an_approved_call_whose_turn_has_not_come_stays_approved():
    state, call = approved("scan")
    judge((state, call), attempt=None, confirm=True)
    assert (call.status, call.decision.by) == ("approved", "li")


# allowlist → schema → scopes → check


def test_an_unknown_tool_is_refused_with_the_names_of_the_others():
    words = f"There is no tool named '{'x' * 64}'. The tools are: look, scan, put, mail, pay, save."
    assert judge(with_call("queued", "x" * 99)) == [ev.Refused(CALL, words, "allowlist")]

    state = new_run()
    state.toolset = Toolset()
    (refusal,) = judge((reply(state, "pay"), state.batch[0]))
    assert refusal.result.endswith("The tools are: none.")


def test_no_tool_runs_when_tools_are_turned_off():
    words = "Not run: tools are turned off for this run. Answer in words."
    assert judge(with_call(tool_choice="none")) == [ev.Refused(CALL, words, "allowlist")]


@pytest.mark.parametrize("effect", [None, "read", "idempotent"])
def test_a_tool_that_is_gone_or_has_another_effect_is_refused(effect):
    words = "Not run: this tool is no longer available."
    assert judge(effect=effect) == [ev.Refused(CALL, words, "allowlist")]


def test_invalid_arguments_are_explained_to_the_model():
    words = "Invalid arguments: order is missing. Correct them and call again."
    assert judge(invalid="order is missing") == [ev.Refused(CALL, words, "schema")]


def test_the_model_is_not_blamed_for_a_schema_that_it_was_not_shown():
    words = "Not run: the tool has changed since this run began, and no longer takes these "
    words += "arguments. It needs a new turn."
    note = "The tool changed, and this call no longer fits it."
    assert judge(outgrown=True) == [ev.Refused(CALL, words, "changed", note)]


@pytest.mark.parametrize("today", [{"invalid": ""}, {"outgrown": True}])
def test_an_approved_call_that_no_longer_fits_is_refused(today):
    assert judge(approved(), **today)[0].rule == "changed"


def test_other_values_than_were_approved_are_put_to_a_person():
    (hold,) = judge(approved(), values=OTHER_VALUES, confirm=True)
    assert hold.values == OTHER_VALUES


def test_a_new_parameter_that_is_null_keeps_an_approval():
    today = replace(VALUES, arguments='{"memo": null, "order": "A1"}')
    assert judge(approved(), values=today, confirm=True) == [ev.Admitted(CALL, today), STARTED]


def test_an_approval_under_either_of_two_policies_stays_good_under_that_one():
    state, call = approved(approver="support")
    judge((state, call), approver="finance", confirm=True)
    apply(state, ev.Approved(CALL, "mo"))
    assert judge((state, call), approver="support", confirm=True) == [STARTED]


@pytest.mark.parametrize(
    ("today", "becomes"),
    [
        ({}, "waiting"),
        ({"summary": "In new words"}, "waiting"),
        ({"allowed": False, "approver": "finance"}, "waiting"),
        ({"approver": "finance"}, "asked again"),
        ({"approvals": 2}, "asked again"),
        ({"values": OTHER_VALUES}, "asked again"),
        ({"outgrown": True}, "refused"),
        ({"effect": None}, "refused"),
    ],
)
def test_a_review_changes_a_waiting_call_only_if_its_question_has_changed(today, becomes):
    state, call = with_call("waiting")
    apply(state, *review(state, call, facts_of(call, dict(today)), Moment(NOW), ran_hooks=True))
    assert ("asked again" if call.version > 1 else call.status) == becomes


def test_a_call_that_nobody_was_shown_is_not_bound_to_its_old_values():
    state, call = with_call()
    apply(state, ADMITTED)
    assert judge((state, call), values=OTHER_VALUES)[-1] == STARTED


def test_a_validator_that_crashes_is_reported_and_voids_nothing():
    crash = HookFailure("validation", "raised KeyError")
    (refusal,) = judge(approved(), values=ev.Values(), failure=crash)
    assert (refusal.rule, refusal.note) == ("hook", "Its validation raised KeyError.")
    assert "could not be checked" in refusal.result


def test_missing_scopes_are_named_to_people_and_not_to_the_model():
    note = "The principal lacks the scope admin, refunds."
    refusal = ev.Refused(CALL, NOT_PERMITTED, "scopes", note)
    assert judge(scopes=frozenset({"orders", "refunds", "admin"})) == [refusal]
    assert judge(scopes=frozenset({"orders"})) == [ADMITTED, STARTED]


def test_a_scope_that_was_withdrawn_stops_an_approved_call():
    state, call = approved()
    apply(state, ev.Resumed(scopes=()))
    assert judge((state, call), scopes=frozenset({"orders"}))[0].rule == "scopes"


def test_check_refuses_even_an_approved_call():
    assert judge(approved(), allowed=False) == [
        ev.Refused(CALL, NOT_PERMITTED, "check", "Its check hook gave False.")
    ]


def test_a_hooks_tool_error_reaches_the_model_within_the_cap():
    failure = HookFailure("check", message="Too late.")
    assert judge(failure=failure) == [
        ev.Refused(CALL, "Not run: Too late.", "check", "Its check refused it.")
    ]
    small = with_call(limits=Limits(result_bytes=60))
    assert len(judge(small, failure=HookFailure("check", message="x" * 99))[0].result) == 60


def test_the_first_rule_of_the_way_that_objects_decides():
    objections = {
        "allowlist": {"effect": None},
        "schema": {"invalid": "wrong"},
        "scopes": {"scopes": frozenset({"admin"})},
        "check": {"allowed": False},
        "repeat": {"claims": Claims(key_holders=[Peer(OTHER, "running")], uses=used(99).uses)},
        "quota": {"draws": (DRAW,), "claims": used(99)},
        "confirm": {"confirm": True},
    }
    facts = {}
    for rule, objection in reversed(objections.items()):
        facts |= objection
        assert judge(**facts)[0].rule == rule


# Another attempt


def test_another_attempt_needs_no_claims_and_no_person():
    taken = Claims(key_holders=[Peer(CALL, "running")])
    assert judge(with_call("running", "put"), taken, confirm=True) == [STARTED]
    assert judge(with_call("running", "look"), attempt=None) == [ev.Started(CALL, "")]


@pytest.mark.parametrize("today", [{"allowed": False}, {"values": OTHER_VALUES}])
def test_a_write_that_may_not_be_tried_again_is_in_doubt_and_a_read_is_refused(today):
    why = "It was interrupted, and is no longer permitted to run again."
    assert judge(with_call("running", "put"), **today) == [ev.Doubted(CALL, why)]
    assert isinstance(judge(with_call("running", "look"), **today)[0], ev.Refused)


# repeat?


def test_a_done_key_gives_the_earlier_outcome():
    holder = Peer(OTHER, "done", arguments="x" * 1001, result="paid")
    words = "Repeat: this was already done, so it was not run again. "
    words += f"It was done with the arguments {'x' * 1000}, and the result was: paid"
    assert judge(claims=Claims(key_holders=[holder])) == [ev.Repeated(CALL, words, OTHER)]
    small = with_call(limits=Limits(result_bytes=99))
    assert len(judge(small, Claims(key_holders=[holder]))[0].result) == 99


def test_another_persons_outcome_is_not_quoted():
    words = "Repeat: this was already done, so it was not run again."
    taken = Claims(key_holders=[Peer(OTHER, "done")])
    assert judge(approved(), taken) == [ev.Repeated(CALL, words, OTHER)]


def test_the_latest_write_of_this_run_is_a_repeat():
    (event,) = judge(claims=peers(Peer(OTHER, "done", same_turn=True, order=1)))
    assert (type(event), event.repeat_of) == (ev.Repeated, OTHER)


@pytest.mark.parametrize(
    "claims",
    [
        peers(Peer(OTHER, "done", same_turn=True, order=1, result="paid"), last_write=2),
        peers(Peer(OTHER, "done", order=1, result="paid")),
        peers(Peer("z", "done", order=1), Peer(OTHER, "done", order=2, result="paid")),
    ],
    ids=["on, off, on", "another turn", "the latest of two"],
)
def test_a_write_that_may_be_meant_again_is_shown_to_a_person(claims):
    (hold,) = judge(claims=claims, confirm=True)
    assert (hold.rule, hold.earlier) == ("repeat", OTHER)
    assert hold.note == f"The same call was done earlier in this conversation ({OTHER}): paid"


def test_a_write_in_imported_history_is_shown_to_a_person():
    (hold,) = judge(imported="")
    assert (hold.earlier, hold.note[-11:]) == (IMPORTED, "(history): ")
    (hold,) = judge(imported="x" * 600)
    assert (len(hold.note), hold.note[-1]) == (500, "x")


def test_a_new_key_is_a_new_action_outside_its_own_run():
    assert judge(claims=peers(Peer(OTHER, "done", has_key=True)), values=KEYED)[-1] == STARTED
    assert judge(claims=peers(Peer(OTHER, "done")), values=KEYED)[0].earlier == OTHER
    own = peers(Peer(OTHER, "done", same_turn=True, order=1), last_write=2)
    assert judge(claims=own, values=KEYED)[0].earlier == OTHER


@pytest.mark.parametrize("status", ["running", "deferred", "in_doubt"])
def test_a_write_does_not_run_while_the_same_one_is_undecided(status):
    words = "Not run: an earlier attempt at this action has no known outcome yet. Do not try again."
    refusal = ev.Refused(CALL, words, "repeat", repeat_of=OTHER)
    done = Peer("z", "done", same_turn=True, order=1)
    assert judge(approved(), peers(done, Peer(OTHER, status))) == [refusal]
    assert judge(claims=Claims(key_holders=[Peer(OTHER, status)])) == [refusal]


def test_a_patient_driver_waits_only_for_a_rival_that_is_running():
    assert judge(claims=peers(Peer(OTHER, "running")), patient=True) == []
    assert judge(claims=peers(Peer(OTHER, "in_doubt")), patient=True)[0].rule == "repeat"


@pytest.mark.parametrize("tool", ["pay", "scan"])
def test_a_denial_stands_in_its_own_run(tool):
    for result, words in (("Too soon.", " Too soon."), (None, "")):
        denied = Peer(OTHER, "denied", same_turn=True, result=result)
        denial = ev.Denied(CALL, f"Already denied in this run.{words}", OTHER)
        assert judge(with_call("queued", tool), peers(denied)) == [denial]


@pytest.mark.parametrize(
    "peer", [Peer(OTHER, "denied"), Peer(OTHER, "denied", same_turn=True, same_arguments=False)]
)
def test_a_denial_binds_no_other_turn_and_no_other_arguments(peer):
    assert judge(claims=peers(peer)) == [ADMITTED, STARTED]


@pytest.mark.parametrize("status", ["done", "running"])
def test_a_read_is_never_a_repeat(status):
    claims = peers(Peer(OTHER, status, same_turn=True, order=1))
    assert judge(with_call("queued", "scan"), claims, imported="seen") == [ADMITTED, STARTED]


def test_a_write_behind_its_unfinished_twin_is_judged_later():
    def second(tool, *found):
        state, _ = with_call("waiting", tool, tool)
        return judge((state, state.batch[1]), peers(*found), attempt=None, confirm=True)

    assert second("pay", Peer(CALL, "waiting")) == [ev.Admitted(SECOND, VALUES)]
    assert isinstance(second("pay", Peer(OTHER, "waiting"))[0], ev.Held)
    assert isinstance(second("pay", Peer(CALL, "denied"))[0], ev.Held)
    assert isinstance(second("scan", Peer(CALL, "waiting"))[0], ev.Held)


@pytest.mark.parametrize("status", ["waiting", "approved"])
def test_a_named_conversation_does_not_queue_a_write_twice(status):
    words = "Not queued again: the same call is already waiting for a person's approval."
    claims = peers(Peer(OTHER, status))
    assert judge(with_call(name="chat"), claims) == [ev.Refused(CALL, words, "repeat", "", OTHER)]
    assert judge(with_call(), claims) == [ADMITTED, STARTED]
    assert judge(with_call("approved", name="chat"), claims) == [STARTED]


def test_a_twin_later_in_the_reply_does_not_stop_a_write():
    run = with_call("queued", "pay", "pay", name="chat")
    assert judge(run, peers(Peer(SECOND, "waiting"))) == [ADMITTED, STARTED]


# quotas → confirm


def test_a_call_may_reach_its_quota_and_its_start_reserves_the_draw():
    met = replace(DRAW, used=Decimal(70))
    assert judge(claims=used(70), draws=(DRAW,))[-1] == ev.Started(CALL, "attempt", (met,))


def test_a_call_past_its_quota_is_refused_even_if_approved():
    met = (replace(DRAW, used=Decimal(71)),)
    refusal = ev.Refused(CALL, f"Not run: {WORDS}", "quota", draws=met)
    assert judge(approved(), used(71), draws=(DRAW,)) == [refusal]


def test_a_quota_may_ask_a_person_in_place_of_refusing():
    (hold,) = judge(claims=used(71), draws=(ASKING,))
    assert (hold.rule, hold.over, hold.draws[0].used) == ("quota", ("refunds",), 71)
    assert hold.note == f"It goes over a limit: {WORDS}"


def test_a_person_is_given_every_reason_at_once():
    (hold,) = judge(claims=used(71), draws=(ASKING,), imported="paid", confirm=True)
    assert hold.note.endswith(f"(history): paid It goes over a limit: {WORDS}")


def test_a_request_for_approval_journals_all_that_the_approver_needs():
    asked = {"approver": "finance", "approvals": 2, "summary": "Pay A1", "editable": ("order",)}
    assert judge(confirm=True, **asked) == [held(expires=NOW + 86_400, **asked)]


def test_an_edited_call_is_always_held():
    state, call = with_call("waiting")
    apply(state, ev.Edited(CALL, "li", "{}"))
    assert judge((state, call), confirm=False)[0].rule == "confirm"


@pytest.mark.parametrize(
    ("shown", "today"),
    [
        ({"earlier": OTHER}, {"claims": peers(Peer(OTHER, "done"))}),
        ({"over": ("refunds",)}, {"claims": used(71), "draws": (ASKING,)}),
        ({"approver": "finance"}, {"approver": "finance"}),
        ({"approvals": 2}, {"approvals": 2}),
    ],
    ids=["an earlier write", "a quota", "an approver", "a second person"],
)
def test_an_approval_counts_only_if_its_maker_was_shown_all_that_is_now_asked(shown, today):
    assert isinstance(judge(approved(**shown), confirm=True, **today)[0], ev.Started)
    assert isinstance(judge(approved(), confirm=True, **today)[0], ev.Held)


def test_an_approval_still_counts_when_less_is_asked():
    shown = {"earlier": OTHER, "over": ("refunds",), "approvals": 2}
    assert judge(approved(**shown), confirm=True) == [STARTED]


def test_an_approval_of_one_repeat_does_not_cover_a_later_one():
    later = peers(Peer(OTHER, "done", order=1), Peer("later", "done", order=2))
    assert judge(approved(earlier=OTHER), later)[0].earlier == "later"


def test_a_write_of_a_turn_that_was_edited_away_goes_to_a_person():
    state, call = with_call("queued", "mail")
    apply(state, ev.Superseded())
    judge((state, call))
    assert (call.status, call.rule) == ("waiting", "withdrawn")
