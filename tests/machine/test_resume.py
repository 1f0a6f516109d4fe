import pytest

from support.machine import CALL, NOW, SECOND, apply, held, new_run, reply, with_call
from toolpost import Limits, Principal, UsageError
from toolpost.machine import events as ev
from toolpost.machine import resume

MORE = Limits(rounds=20)
ANA = Principal("ana", {"refunds", "orders"}, attributes={"locale": "zh"})


def ended(status, cause=None, **options):
    return apply(new_run(**options), ev.Ended(status, cause=cause))


def has_work(state, now=NOW, principal=None, limits=None, reconcilable=()):
    return resume.has_work(state, now, principal, limits, reconcilable)


def test_a_run_is_due_at_once_at_its_first_deadline_or_when_someone_acts():
    assert resume.due(with_call("approved")[0]) == 0
    state, _ = with_call("waiting", "pay", "pay", "mail")
    assert resume.due(state) == 0
    assert resume.due(apply(state, held(SECOND, expires=NOW + 5))) == NOW + 5
    for resting in (with_call("in_doubt")[0], ended("done"), ended("failed")):
        assert resume.due(resting) is None


def test_no_worker_takes_a_run_that_has_its_own_deps():
    state = new_run(own_deps=True)
    assert resume.due(state) is None
    resume.check_deps(state, has_own_deps=True)
    resume.check_deps(new_run(), has_own_deps=False)
    with pytest.raises(UsageError, match=r"^run_a was started with its own deps.*\. Give.*runs\.$"):
        resume.check_deps(state, has_own_deps=False)
    with pytest.raises(UsageError):
        resume.reopened(ended("failed", own_deps=True), None)


def test_a_resume_reopens_a_failure_a_spent_budget_and_a_stop_with_new_limits():
    assert resume.reopens(ended("failed"), None)
    assert resume.reopens(ended("stopped", "budget"), None)
    assert resume.reopens(ended("stopped"), MORE)
    assert not resume.reopens(ended("stopped"), None)
    cancelled = apply(ended("failed"), ev.Cancelled())
    for state in (new_run(), ended("done"), cancelled, ended("failed", erased=True)):
        assert resume.reopened(state, MORE) == []


def test_a_principal_brings_current_scopes_and_attributes():
    assert resume.resumed(new_run(), None, MORE, "trace") == [ev.Resumed(MORE, trace="trace")]
    brought = ev.Resumed(MORE, ("orders", "refunds"), "trace", {"locale": "zh"})
    assert resume.resumed(ended("stopped"), ANA, MORE, "trace") == [brought]
    (event,) = resume.reopened(ended("stopped"), MORE, Principal("ana"))
    assert event == ev.Resumed(MORE, (), attributes={})


def test_a_stopped_run_that_is_resumed_to_reconcile_stays_stopped():
    state = apply(with_call("in_doubt")[0], ev.Ended("stopped"))
    apply(state, *resume.resumed(state, None, None), ev.SettledDone(CALL, "paid", "reconcile"))
    assert state.status == "stopped"


def test_a_waiting_run_has_work_only_if_something_has_changed():
    state, _ = with_call("waiting")
    assert not has_work(state, NOW + 99, Principal("ana", "orders"))
    assert has_work(state, NOW + 100)
    assert has_work(state, limits=MORE)
    assert has_work(state, principal=ANA)


def test_a_finished_run_has_no_work_unless_it_reopens():
    assert not has_work(ended("done"), principal=ANA, limits=MORE)
    assert has_work(ended("stopped"), limits=MORE)
    assert has_work(new_run())


def test_a_run_in_doubt_has_work_only_if_its_tool_can_reconcile():
    state, _ = with_call("in_doubt")
    assert has_work(state, reconcilable={"pay"})
    assert not has_work(state, reconcilable={"mail"})


def test_a_renewed_allowance_comes_on_top_of_what_was_used():
    state = reply(new_run(limits=Limits(result_bytes=99)), "pay", cost=1, at=NOW + 2)
    allowance = Limits(rounds=5, calls=6, seconds=7, tokens=80, cost=9)
    total = Limits(rounds=6, calls=7, seconds=9, tokens=95, cost=10, result_bytes=99)
    assert resume.renewed(state, allowance) == total
    unbounded = resume.renewed(state, Limits())
    assert (unbounded.tokens, unbounded.cost) == (None, None)
