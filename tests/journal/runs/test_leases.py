from concurrent.futures import ThreadPoolExecutor

import pytest

from support.journal import Journal
from toolpost.journal.runs import leases
from toolpost.journal.runs.append import EventBuffer, MovedError
from toolpost.journal.runs.read import events_of, load_run
from toolpost.machine import events as ev

RUN = "run_a"


@pytest.fixture
def journal(store):
    """A store with one run, which its creator holds at epoch 1."""
    made = Journal(":memory:" if store.endswith(".db") else store)
    made.open(RUN, held=True)
    return made


def lapse(journal):
    journal.execute("UPDATE toolpost_runs SET lease_until = clock() - 1")
    journal.execute("UPDATE toolpost_attempts SET alive_until = clock() - 1")


def pause(journal, epoch):
    """A driver's draft, with one event that it has not yet written."""
    draft = EventBuffer(journal(load_run, RUN), epoch)
    draft.record([ev.Paused()], 0)
    return draft


def jobs_enqueued(journal, function, *arguments):
    jobs = []

    def work(transaction):
        transaction.enqueue = lambda *job: jobs.append(job)
        function(transaction, *arguments)
        del transaction.enqueue

    journal(work)
    return jobs


def test_a_lease_cannot_be_taken_until_it_lapses(journal):
    assert (journal(leases.is_held, RUN), journal(leases.acquire, RUN)) == (True, None)
    lapse(journal)
    assert (journal(leases.is_held, RUN), journal(leases.acquire, RUN)) == (False, 2)
    assert journal(leases.is_held, RUN)


def test_of_many_drivers_one_takes_the_lease(journal):
    lapse(journal)
    with ThreadPoolExecutor(6) as pool:
        epochs = list(pool.map(lambda _: journal(leases.acquire, RUN), range(6)))
    assert [epoch for epoch in epochs if epoch] == [2]


def test_a_driver_whose_lease_was_taken_cannot_append_though_nothing_else_has_changed(journal):
    frozen = pause(journal, epoch=1)
    lapse(journal)
    successor = pause(journal, journal(leases.acquire, RUN))
    with pytest.raises(MovedError):
        journal(frozen.flush)
    assert [journal(leases.head_if_held, RUN, epoch) for epoch in (1, 2)] == [None, 1]
    journal(successor.flush)
    assert len(journal(events_of, RUN)) == 2


def test_a_driver_that_missed_an_event_must_decide_again(journal):
    stale = pause(journal, epoch=1)
    journal.append(RUN, ev.Cancelled())
    with pytest.raises(MovedError):
        journal(stale.flush)


def test_only_the_holder_lets_go_and_its_heartbeat_cannot_take_the_lease_back(journal):
    assert jobs_enqueued(journal, leases.release, RUN, 7) == []
    assert journal(leases.is_held, RUN)
    assert jobs_enqueued(journal, leases.release, RUN, 1) == [("desk", RUN, 0)]
    journal(leases.renew, [(RUN, 1)])
    assert not journal(leases.is_held, RUN)


def test_a_heartbeat_renews_only_the_leases_that_it_holds(journal):
    runs = [RUN, *(journal.open(id, held=True) for id in ("run_b", "run_c", "run_d"))]
    lapse(journal)
    journal(leases.renew, [(RUN, 1), ("run_b", 1), ("run_c", 7)])
    assert [journal(leases.is_held, id) for id in runs] == [True, True, False, False]


def test_a_heartbeat_keeps_more_runs_than_fit_in_one_statement(journal):
    held = [(journal.open(f"run_{number}", held=True), 1) for number in range(600)]
    lapse(journal)
    journal(leases.renew, held)
    assert list(journal(leases.due_runs, "desk", 9)) == [RUN]
    assert journal(leases.disturbed, held) == []


def test_a_holder_learns_of_a_cancel_a_takeover_and_a_purge(journal):
    journal.append(journal.open("run_b", held=True), ev.Cancelled())
    journal.open("run_c", held=True)
    gone = [("run_b", 1), ("run_c", 0), ("run_d", 1)]
    assert sorted(journal(leases.disturbed, [(RUN, 1), *gone])) == gone


def test_a_worker_is_given_its_own_agents_due_runs_that_nobody_holds(journal):
    for id in ("run_b", "run_c"):
        journal.open(id)
    journal.open("run_d", agent="other")
    journal.append(journal.open("run_e"), ev.Ended("done"))
    assert sorted(journal(leases.due_runs, "desk", 9)) == ["run_b", "run_c"]
    assert len(journal(leases.due_runs, "desk", 1)) == 1


def test_an_attempt_is_alive_then_silent_and_over_only_when_declared_dead(journal):
    call_id = journal.ask(RUN)
    assert journal(leases.liveness, call_id) == "over"
    journal.judge(call_id)
    journal(leases.declare_dead, call_id)
    assert journal(leases.liveness, call_id) == "alive"
    lapse(journal)
    assert journal(leases.liveness, call_id) == "silent"
    journal(leases.declare_dead, call_id)
    assert journal(leases.liveness, call_id) == "over"
    journal(leases.vouch_for, ["attempt 1"])
    assert journal(leases.liveness, call_id) == "alive"


def test_a_call_may_act_while_any_of_its_attempts_may(journal):
    call_id = journal.ask(RUN, "put")
    journal.judge(call_id)
    journal.judge(call_id)
    journal(leases.end_attempt, "attempt 2")
    assert journal(leases.liveness, call_id) == "alive"
    journal(leases.end_attempt, "attempt 1")
    assert journal(leases.liveness, call_id) == "over"


def test_a_probe_is_a_real_write_that_takes_no_room(journal):
    journal(leases.probe)
    first = journal.column("at", "toolpost_health")
    journal(leases.probe)
    (second,) = journal.column("at", "toolpost_health")
    assert [second] > first
