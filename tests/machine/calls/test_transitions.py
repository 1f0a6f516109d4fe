import random
from decimal import Decimal
from typing import get_args

import pytest

from support.machine import CALL, NOW, VALUES, apply, held, with_call
from toolpost import Image, Limits
from toolpost.machine import events as ev
from toolpost.machine.calls.transitions import (
    OPEN,
    TRANSITIONS,
    UNDECIDED,
    UNSTARTED,
    CallStatus,
    IllegalTransitionError,
    run_of,
)

STATUSES = get_args(CallStatus)
DRAW = ev.QuotaCharge("refunds", "tenant", Decimal(5))
EVENTS = [
    ev.Suspended(CALL),
    ev.Cleared(CALL, "li"),
    ev.Reinstated(CALL, "li"),
    ev.Admitted(CALL, VALUES),
    held(),
    ev.Endorsed(CALL, "li"),
    ev.Approved(CALL, "bo"),
    ev.Objected(CALL, "bo"),
    ev.Edited(CALL, "li", "{}"),
    ev.Started(CALL),
    ev.Charged(CALL, Decimal(1)),
    ev.Deferred(CALL, NOW),
    ev.Completed(CALL, True, "hook", "paid"),
    ev.Doubted(CALL, "why"),
    ev.Released(CALL, "li"),
    ev.Contradicted(CALL, "late"),
    ev.Repeated(CALL, "again", "call_b_1_1"),
    *(kind(CALL, "words", "li") for kind in (ev.SettledDone, ev.SettledFailed)),
    *(kind(CALL, "words") for kind in (ev.Returned, ev.Failed, ev.Refused)),
    *(kind(CALL, "words") for kind in (ev.Denied, ev.Expired, ev.Skipped)),
]
# These need an action, an undo, a switch or a receipt, and are tested with them.
PARTICULAR = {
    *(ev.Stepped, ev.Aborted, ev.UndoAsked, ev.Undone, ev.UndoFailed, ev.Postponed),
    *(ev.Escalated, ev.Halted, ev.Continued, ev.Reopened, ev.Found),
}
PARTLY_UNDONE = ("done", ev.Doubted)


def reachable_from(status):
    found, frontier = {status}, [status]
    for current in frontier:
        new = {after for (before, _), after in TRANSITIONS.items() if before == current} - found
        found |= new
        frontier += new
    return found


def test_the_table_has_every_status_and_every_event_of_a_call():
    of_calls = {kind for kind in get_args(ev.Event) if issubclass(kind, ev.CallEvent)}
    assert {kind for _, kind in TRANSITIONS} == of_calls == set(map(type, EVENTS)) | PARTICULAR
    assert reachable_from("queued") == set(STATUSES)


@pytest.mark.parametrize("status", STATUSES)
def test_an_event_moves_a_call_as_the_table_says_or_raises_and_changes_nothing(status):
    for event in EVENTS:
        state, call = with_call(status)
        if (status, type(event)) in TRANSITIONS and not isinstance(event, ev.Cleared):
            apply(state, event)
            assert call.status == TRANSITIONS[status, type(event)]
            continue
        before = repr(call), state.head
        words = f"{type(event).__name__} cannot happen to {CALL}, which is {status}"
        with pytest.raises(IllegalTransitionError, match=words):
            apply(state, event)
        assert (repr(call), state.head) == before


def test_only_a_queued_or_approved_call_can_begin():
    before_a_start = {status for status, kind in TRANSITIONS if kind is ev.Started}
    assert before_a_start == {"queued", "approved", "running", "deferred"}  # the last two try again


def test_a_finished_call_reopens_only_as_an_action_that_was_undone_in_part():
    reopening = {way: new for way, new in TRANSITIONS.items() if way[0] not in OPEN and new in OPEN}
    assert reopening == {PARTLY_UNDONE: "in_doubt"}


@pytest.mark.parametrize("back", [ev.Cleared, ev.Reinstated])
def test_only_a_call_that_never_started_comes_back_from_doubt(back):
    ways = {
        kind for (old, kind), new in TRANSITIONS.items() if old in UNDECIDED and new in UNSTARTED
    }
    assert ways == {ev.Cleared, ev.Reinstated}
    with pytest.raises(IllegalTransitionError):
        apply(with_call("in_doubt")[0], back(CALL, "li"))
    state, call = with_call("approved")
    apply(state, ev.Suspended(CALL), back(CALL, "li"))
    assert call.status in UNSTARTED and not call.counts


def test_any_legal_life_gives_the_model_one_result_and_bills_each_attempt():
    for seed in range(200):
        choose, life = random.Random(seed).choice, []
        state, call = with_call()
        for _ in range(12):
            ways = TRANSITIONS.keys() - {PARTLY_UNDONE}
            legal = [each for each in EVENTS if (call.status, type(each)) in ways]
            life.append(
                choose([e for e in legal if not (call.attempts and isinstance(e, ev.Cleared))])
            )
            apply(state, life[-1])
            kinds = [type(event) for event in life]
            results = sum(isinstance(event, ev.Result) for event in life)
            told = sum(message.role == "tool" for message in state.messages)
            assert results == told == (call.status not in OPEN), seed
            assert state.spent == call.cost == 3 * kinds.count(ev.Started) + kinds.count(ev.Charged)
            assert not call.counts or {ev.Started, ev.Suspended, ev.Contradicted} & set(kinds)


@pytest.mark.parametrize("status", STATUSES)
def test_a_call_counts_while_it_has_or_may_have_happened(status):
    _, call = with_call(status)
    assert call.counts == (status in ("running", "deferred", "in_doubt", "done"))


def test_a_repeat_does_not_count_and_names_its_rule():
    for kind, status in ((ev.Repeated, "done"), (ev.Denied, "denied")):
        state, call = with_call()
        apply(state, kind(CALL, "words", "call_b_1_1"))
        assert (call.status, call.repeat_of, call.rule) == (status, "call_b_1_1", "repeat")
        assert not call.counts


def test_a_released_call_no_longer_counts_and_says_who_released_it():
    state, call = with_call("done")
    apply(state, ev.Released(CALL, "li"))
    assert (call.counts, call.note) == (False, "It was undone, and li released it.")


def test_admission_sets_the_values_that_everyone_sees():
    state, call = with_call()
    assert (call.arguments, call.key) == ('{"order": "A1"}', None)
    apply(state, ev.Admitted(CALL, ev.Values(arguments="{}", key="key"), "finance"))
    assert (call.arguments, call.key, call.approver) == ("{}", "key", "finance")


def test_a_new_hold_makes_earlier_approvals_lapse():
    state, call = with_call("approved")
    assert (call.version, call.decision.by) == (1, "li")
    values = ev.Values(key="other")
    again = held(values=values, rule="repeat", note="Again?", earlier="call_b_1_1", approver="boss")
    apply(state, again)
    assert (call.version, call.votes, call.decision, call.deadline) == (2, [], None, NOW + 100)
    assert (call.rule, call.note, call.repeat_of) == ("repeat", "Again?", "call_b_1_1")
    assert (call.values, call.approver) == (values, "boss")


def test_only_the_last_approval_is_a_decision_and_it_has_its_own_deadline():
    state, call = with_call("waiting", limits=Limits(approval_seconds=7))
    apply(state, ev.Endorsed(CALL, "li"))
    assert (call.decision, call.deadline) == (None, NOW + 100)
    apply(state, ev.Approved(CALL, "bo"), at=NOW + 1)
    assert ([vote.by for vote in call.votes], call.deadline) == (["li", "bo"], NOW + 8)


def test_a_call_keeps_the_time_and_the_draws_of_its_first_attempt():
    state, call = with_call("queued", "put")
    apply(state, held(earlier="call_b_1_1"), ev.Approved(CALL, "li"))
    apply(state, ev.Started(CALL, "first", (DRAW,)))
    assert (call.deadline, call.repeat_of) == (None, None)
    apply(state, ev.Started(CALL, "second"), at=NOW + 5)
    assert (call.attempts, call.attempt, call.started, call.draws) == (2, "second", NOW, (DRAW,))


def test_an_edit_keeps_the_first_arguments_and_the_model_is_told_what_ran():
    state, call = with_call("waiting")
    apply(state, ev.Edited(CALL, "li", '{"order":"B2"}'))
    assert call.values is None
    apply(state, held(), ev.Edited(CALL, "bo", '{"order":"C3"}'))
    apply(state, ev.Started(CALL), ev.Returned(CALL, "paid"))
    assert (call.unedited, call.edit.by) == ('{"order": "A1"}', "bo")
    told = 'A person changed the arguments to {"order":"C3"}\npaid'
    assert (call.result, state.messages[-1].parts[0].text) == ("paid", told)


def test_a_result_ends_the_wait():
    state, call = with_call()
    apply(state, held(earlier="call_b_1_1"), ev.Expired(CALL, "late"), at=NOW + 9)
    assert (call.result, call.finished) == ("late", NOW + 9)
    assert (call.deadline, call.repeat_of) == (None, None)


def test_a_refusal_keeps_its_rule_and_its_note():
    state, call = with_call()
    apply(state, ev.Refused(CALL, "no", "repeat", "note", "call_b_1_1"))
    assert (call.rule, call.note, call.repeat_of) == ("repeat", "note", "call_b_1_1")


def test_a_persons_denial_keeps_the_rule_that_held_the_call():
    assert with_call("denied")[1].rule == "confirm"


def test_attachments_reach_the_model_with_the_result():
    state, _ = with_call("running")
    image = Image("https://example.com/a.png")
    apply(state, ev.Returned(CALL, "here", (image,)))
    assert state.messages[-1].parts[0].images == (image,)


def test_doubt_takes_the_place_of_a_deferrals_deadline_and_is_a_new_question():
    state, call = with_call()
    apply(state, held(), ev.Approved(CALL, "li"), ev.Started(CALL), ev.Deferred(CALL, NOW + 50))
    assert (call.was_deferred, call.deadline) == (True, NOW + 50)
    apply(state, ev.Doubted(CALL, "why"))
    assert (call.note, call.deadline, call.version) == ("why", None, 2)


def test_a_contradiction_flags_the_call_and_leaves_the_history_alone():
    state, call = with_call("in_doubt")
    apply(state, ev.SettledFailed(CALL, "did not happen", "li"), ev.Contradicted(CALL, "paid"))
    assert (call.status, call.result, call.flagged) == ("done", "paid", True)
    assert call.note == "A late result (done) contradicts the settlement by li."
    assert state.messages[-1].parts[0].text == "did not happen"

    state, call = with_call("done")
    apply(state, ev.Contradicted(CALL, "no"))
    assert call.note == "A late result (failed) contradicts its outcome."


def test_a_tool_that_the_run_lacks_has_no_effect():
    assert not with_call("queued", "unknown")[1].has_effect


def test_a_calls_id_names_its_run():
    assert run_of("call_1k3g_12_3") == "run_1k3g"
