import pytest

from support.machine import CALL, NOW, SECOND, apply, held, new_run, reply, with_call
from toolpost import ConflictError, ForbiddenError, Limits, Principal, UsageError
from toolpost.machine import events as ev
from toolpost.machine.access import EVERY_APPROVER, OPERATOR, Access
from toolpost.machine.calls import commands
from toolpost.machine.calls.outcomes import DID_NOT_HAPPEN, HAPPENED

LI, BO, ANA = (Access.of_decider(name) for name in ("li", "bo", "ana"))
SHORT = Limits(result_bytes=99)


def visitor(id, *scopes, tenant="acme"):
    return Access.of_visitor(Principal(id, scopes, tenant), "desk")


def waiting(tenant=None, **request):
    state, call = with_call(tenant=tenant)
    return apply(state, held(**request)), call


def refusal(kind, command, *arguments):
    with pytest.raises(kind) as raised:
        command(*arguments)
    return str(raised.value)


def conflict(command, *arguments):
    return refusal(ConflictError, command, *arguments)


# Who may act

PEOPLE = {
    "code": LI,
    "requester": visitor("ana"),
    "requester with the scope": visitor("ana", "finance"),
    "requester as operator": visitor("ana", OPERATOR, EVERY_APPROVER),
    "requester by bare name": ANA,
    "namesake of no tenant": Access.of_decider(Principal("ana", {OPERATOR, "finance"})),
    "finance": visitor("li", "finance"),
    "operator": visitor("li", OPERATOR),
    "every approver": visitor("li", OPERATOR, EVERY_APPROVER),
    "pretender": visitor("li", EVERY_APPROVER),
}
REQUESTERS = {name for name in PEOPLE if name.startswith("requester")}
APPROVERS = {"namesake of no tenant", "finance", "every approver"}
OPERATORS = {"requester as operator", "namesake of no tenant", "operator", "every approver"}
IN_CHARGE = OPERATORS | {"code", "requester by bare name"}
CONCERNED = IN_CHARGE | REQUESTERS  # with a call that has no approver


def who(may, state, call):
    return {name for name, access in PEOPLE.items() if may(state, call, access)}


@pytest.mark.parametrize("may", [commands.may_approve, commands.may_deny, commands.may_settle])
def test_a_call_with_an_approver_needs_that_scope_and_another_person(may):
    assert who(may, *waiting("acme", approver="finance")) == APPROVERS


def test_the_requester_may_confirm_alone_but_is_never_one_of_several():
    assert who(commands.may_approve, *waiting("acme")) == CONCERNED
    several = waiting("acme", approvals=2)
    assert who(commands.may_approve, *several) == CONCERNED - REQUESTERS
    assert who(commands.may_deny, *several) == CONCERNED


def test_a_visitor_settles_a_call_with_no_approver_only_as_an_operator():
    assert who(commands.may_settle, *with_call("in_doubt", tenant="acme")) == IN_CHARGE


def test_a_requester_may_complete_their_own_read_and_not_their_write():
    assert who(commands.may_complete, *with_call("deferred", tenant="acme")) == IN_CHARGE
    read = with_call("deferred", "look", tenant="acme")
    assert who(commands.may_complete, *read) == IN_CHARGE | REQUESTERS
    assert who(commands.may_complete, *waiting("acme", approver="finance")) == IN_CHARGE | APPROVERS


def test_who_can_act_on_a_pending_call_depends_on_what_it_waits_for():
    assert who(commands.may_act, *waiting("acme", approvals=2)) == CONCERNED - REQUESTERS
    assert who(commands.may_act, *with_call("in_doubt", "put", tenant="acme")) == IN_CHARGE
    read = with_call("deferred", "look", tenant="acme")
    assert who(commands.may_act, *read) == IN_CHARGE | REQUESTERS
    state, call = waiting("acme", approver="finance")
    apply(state, ev.Approved(CALL, "bo"), ev.Started(CALL), ev.Doubted(CALL, "why"))
    assert who(commands.may_act, state, call) == APPROVERS


@pytest.mark.parametrize(
    ("command", "arguments", "action"),
    [
        (commands.approve, [NOW], "decide"),
        (commands.deny, ["", NOW], "decide"),
        (commands.check_edit, [[], NOW], "decide"),
        (commands.settle, [True, "", "over"], "settle"),
        (commands.complete, [True, ""], "complete"),
        (commands.release, [""], "release"),
    ],
)
def test_each_command_says_what_it_takes(command, arguments, action):
    run = waiting("acme", approver="finance")
    assert refusal(ForbiddenError, command, *run, visitor("li"), *arguments) == (
        f"li may not {action} {CALL}: that takes the scope 'finance', "
        "and someone other than the person who asked."
    )


def test_a_refusal_names_what_is_missing_where_there_is_no_approver():
    run = waiting("acme", approvals=2)
    words = refusal(ForbiddenError, commands.approve, *run, visitor("ana"), NOW)
    assert words.endswith("that takes people other than the person who asked.")
    words = refusal(ForbiddenError, commands.release, *run, visitor("ana"), "")
    assert words.endswith("that takes an operator.")


# Approving and denying


def test_two_approvals_take_two_people():
    state, call = waiting(approvals=2)
    assert commands.approve(state, call, LI, NOW) == [ev.Endorsed(CALL, "li")]
    apply(state, ev.Endorsed(CALL, "li"))
    assert commands.approve(state, call, LI, NOW) == []
    assert commands.approve(state, call, BO, NOW) == [ev.Approved(CALL, "bo")]


def test_an_operator_of_no_tenant_is_not_the_tenants_person_of_that_id():
    outsider = Access.of_decider(Principal("li", {OPERATOR}))
    state, call = waiting("acme", approvals=2)
    assert commands.approve(state, call, outsider, NOW) == [ev.Endorsed(CALL, "li", True)]
    assert commands.deny(state, call, outsider, "", NOW)[0] == ev.Objected(CALL, "li", True)
    apply(state, ev.Endorsed(CALL, "li"))
    assert commands.approve(state, call, outsider, NOW) == [ev.Approved(CALL, "li", True)]


def test_one_denial_ends_it_and_the_model_is_told_the_reason():
    state, call = waiting(approvals=2)
    apply(state, ev.Endorsed(CALL, "li"))
    words = "Not run: a person denied this call."
    assert commands.deny(state, call, LI, "", NOW)[1] == ev.Denied(CALL, words)
    assert commands.deny(state, call, BO, "Too soon", NOW) == [
        ev.Objected(CALL, "bo", reason="Too soon"),
        ev.Denied(CALL, f"{words} Reason: Too soon"),
    ]


def test_whoever_comes_second_is_told_who_decided_and_what():
    state, call = waiting(approvals=2)
    apply(state, ev.Endorsed(CALL, "li"), ev.Approved(CALL, "bo"))
    words = f"{CALL} was already approved by li and bo."
    assert conflict(commands.approve, state, call, Access.of_decider("cy"), NOW) == words
    assert conflict(commands.deny, state, call, BO, "", NOW) == words

    words = f"{CALL} was already denied by li."
    assert conflict(commands.approve, *with_call("denied"), LI, NOW) == words
    assert conflict(commands.deny, *with_call("denied"), BO, "", NOW) == words


def test_a_person_who_repeats_their_decision_changes_nothing():
    assert commands.approve(*with_call("approved"), LI, NOW) == []
    assert commands.deny(*with_call("denied"), LI, "", NOW) == []


def test_a_request_cannot_be_decided_from_the_moment_that_it_expires():
    words = f"The confirmation of {CALL} has expired. Reopen it, to ask again."
    assert commands.approve(*waiting(), LI, NOW + 99) == [ev.Approved(CALL, "li")]
    assert conflict(commands.approve, *waiting(), LI, NOW + 100) == words
    assert conflict(commands.deny, *waiting(), LI, "", NOW + 100) == words
    assert conflict(commands.check_edit, *waiting(), LI, [], NOW + 100) == words
    state, call = with_call("approved")
    apply(state, ev.Expired(CALL, "expired"))
    assert conflict(commands.approve, state, call, LI, NOW) == words


@pytest.mark.parametrize("status", ["queued", "deferred", "done", "refused"])
def test_only_a_waiting_call_can_be_decided(status):
    words = f"{CALL} is not waiting for a decision: it is {status}."
    assert conflict(commands.approve, *with_call(status), LI, NOW + 999) == words


def test_the_request_of_a_cancelled_run_cannot_be_approved():
    state, call = waiting()
    apply(state, *commands.cancel(state, None))
    assert "it is skipped" in conflict(commands.approve, state, call, LI, NOW)


def test_a_decision_names_the_version_that_was_shown():
    _, call = waiting()
    commands.check_version(call, None)
    commands.check_version(call, 1)
    assert "has changed since it was shown" in conflict(commands.check_version, call, 0)


def test_only_the_editable_arguments_can_be_edited():
    run = waiting(editable=("amount", "note"))
    commands.check_edit(*run, LI, ["amount"], NOW)
    assert refusal(UsageError, commands.check_edit, *run, LI, ["to", "note", "order"], NOW) == (
        "order, to cannot be edited. The editable arguments of pay are: amount, note."
    )
    assert refusal(UsageError, commands.check_edit, *waiting(), LI, ["x" * 999], NOW) == (
        f"{'x' * 200} cannot be edited. The editable arguments of pay are: none."
    )


def test_an_edit_is_kept_only_if_the_call_is_held_again():
    _, call = waiting()
    assert commands.edit(call, LI, "{}") == [ev.Edited(CALL, "li", "{}")]
    assert commands.after_edit(call, [held()]) == [held()]
    words = refusal(UsageError, commands.after_edit, call, [ev.Refused(CALL, "Too much.")])
    assert words == f"{CALL} still waits, since the edited call could not run. Too much."
    twin = [ev.Admitted(CALL, ev.Values())]
    assert "the same as another call" in refusal(UsageError, commands.after_edit, call, twin)


# Outcomes that come from outside


def test_a_settlement_tells_the_model_what_happened():
    def settled(happened, result, **options):
        return commands.settle(*with_call("in_doubt", **options), LI, happened, result, "over")

    assert settled(True, "paid") == [ev.SettledDone(CALL, "paid", "li")]
    assert settled(True, "") == [ev.SettledDone(CALL, HAPPENED, "li")]
    assert settled(False, "") == [ev.SettledFailed(CALL, DID_NOT_HAPPEN, "li")]
    assert settled(False, "Bounced.")[0].result == f"{DID_NOT_HAPPEN} Bounced."
    for happened in (True, False):
        assert len(settled(happened, "x" * 999, limits=SHORT)[0].result) == 99


@pytest.mark.parametrize("liveness", ["alive", "silent"])
def test_nobody_can_say_that_a_call_did_not_happen_while_it_still_may(liveness):
    run = with_call("in_doubt")
    assert "may yet happen" in conflict(commands.settle, *run, LI, False, "", liveness)
    assert isinstance(commands.settle(*run, LI, True, "", liveness)[0], ev.SettledDone)


def test_only_a_call_in_doubt_can_be_settled():
    assert conflict(commands.settle, *with_call("running"), LI, True, "", "over") == (
        f"{CALL} is marked as running. If its process is gone, resume or cancel the run first."
    )
    words = f"{CALL} is not in doubt: it is deferred."
    assert conflict(commands.settle, *with_call("deferred"), LI, True, "", "over") == words


@pytest.mark.parametrize(("happened", "what"), [(True, "happened"), (False, "not happened")])
def test_the_first_settlement_wins_over_any_but_that_it_happened(happened, what):
    state, call = with_call("in_doubt")
    apply(state, *commands.settle(state, call, LI, happened, "", "over"))
    words = f"{CALL} was already settled as {what} by li."
    assert commands.settle(state, call, LI, happened, "", "over") == []
    assert conflict(commands.settle, state, call, BO, happened, "", "over") == words
    if happened:
        assert conflict(commands.settle, state, call, LI, False, "", "over") == words
    else:
        correction = [ev.Contradicted(CALL, "paid", "bo")]
        assert commands.settle(state, call, BO, True, "paid", "over") == correction
        assert commands.complete(state, call, BO, True, "paid") == correction


@pytest.mark.parametrize(("happened", "result"), [(True, ev.Returned), (False, ev.Failed)])
def test_a_completion_ends_a_deferral_even_when_it_is_late(happened, result):
    state, call = with_call("deferred")
    events = [ev.Completed(CALL, happened, "li", "words"), result(CALL, "words")]
    assert commands.complete(state, call, LI, happened, "words") == events
    apply(state, ev.Doubted(CALL, "overdue"))
    assert commands.complete(state, call, LI, happened, "words") == events


def test_a_completion_that_comes_early_is_kept_and_capped():
    (completion,) = commands.complete(*with_call("running", limits=SHORT), LI, True, "x" * 999)
    assert (type(completion), len(completion.result)) == (ev.Completed, 99)


def test_a_webhook_may_be_delivered_twice_but_not_change_its_mind():
    state, call = with_call("deferred")
    apply(state, *commands.complete(state, call, LI, True, "paid"))
    assert commands.complete(state, call, BO, True, "paid") == []
    for other in ((False, "paid"), (True, "other")):
        assert "already completed by li" in conflict(commands.complete, state, call, LI, *other)


@pytest.mark.parametrize("status", ["waiting", "done"])
def test_a_call_that_never_deferred_takes_no_completion(status):
    words = f"{CALL} is not deferred: it is {status}."
    assert conflict(commands.complete, *with_call(status), LI, True, "") == words


def test_a_done_call_is_released_once():
    state, call = with_call("done")
    assert commands.release(state, call, LI, "Reversed") == [ev.Released(CALL, "li", "Reversed")]
    apply(state, ev.Released(CALL, "li"))
    assert commands.release(state, call, LI, "") == []
    assert "already released by li" in conflict(commands.release, state, call, BO, "")


def test_only_a_call_that_ran_and_is_done_can_be_released():
    assert "is in_doubt" in conflict(commands.release, *with_call("in_doubt"), LI, "")
    state, call = with_call()
    apply(state, ev.Repeated(CALL, "again", "call_b_1_1"))
    assert "Release call_b_1_1" in conflict(commands.release, state, call, LI, "")


def test_cancelling_leaves_a_running_write_in_doubt_and_skips_the_rest():
    state, _ = with_call("running", "pay", "look")
    events = commands.cancel(state, "li")
    assert events == [
        ev.Cancelled("li"),
        ev.Doubted(CALL, "It was running when the run was cancelled."),
        ev.Skipped(SECOND, "Not run: the run was cancelled."),
    ]
    assert commands.cancel(apply(state, *events), "bo") == []


def test_a_done_run_cannot_be_cancelled():
    assert commands.cancel(apply(reply(new_run(), text="Hi"), ev.Ended("done")), "li") == []


def test_the_requester_is_refused_by_every_command_that_needs_the_approver():
    run, ana = waiting("acme", approver="finance"), visitor("ana", "finance")
    refusal(ForbiddenError, commands.deny, *run, ana, "", NOW)
    refusal(ForbiddenError, commands.check_edit, *run, ana, [], NOW)
    refusal(ForbiddenError, commands.settle, *run, ana, True, "", "over")
    refusal(ForbiddenError, commands.release, *run, ana, "")
