import pytest

from support.machine import CALL, apply, held, with_call
from toolpost.machine import events as ev
from toolpost.machine.notices import notice_causes


def notices(status, *events, before=(), notifies=True):
    state, _ = with_call(status, notifies=notifies)
    status_before = apply(state, *before).status
    found = notice_causes(apply(state, *events), events, status_before)
    return [(each.id, each.type, each.call and each.call.id) for each in found]


@pytest.mark.parametrize(
    ("status", "event", "notice"),
    [
        ("queued", held(), ("notice_a_5", "call.waiting", CALL)),
        ("waiting", ev.Expired(CALL, "late"), ("notice_a_6", "call.expired", CALL)),
        ("running", ev.Doubted(CALL, "why"), ("notice_a_7", "call.in_doubt", CALL)),
        ("done", ev.Ended("done"), ("notice_a_8_end", "run.ended", None)),
    ],
)
def test_a_notice_is_named_by_its_place_in_the_journal(status, event, notice):
    assert notices(status, ev.Paused(), event) == [notice]
    assert notices(status, event, notifies=False) == []


def test_a_wait_that_is_over_by_the_time_it_is_written_is_not_told():
    assert notices("queued", held(), ev.Approved(CALL, "li")) == []


def test_a_run_is_said_to_end_once_for_each_time_that_it_does():
    failure = ev.Ended("failed")
    assert notices("done", ev.Released(CALL, "li"), before=[failure]) == []
    assert len(notices("done", ev.Resumed(), failure, before=[failure])) == 1


def test_a_cancelled_run_ends_when_its_doubt_does():
    assert notices("in_doubt", ev.Cancelled()) == []
    ((_, kind, _),) = notices("in_doubt", ev.Returned(CALL, "paid"), before=[ev.Cancelled()])
    assert kind == "run.ended"
