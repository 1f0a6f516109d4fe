import pytest

from support.machine import with_call
from toolpost.machine.calls import outcomes
from toolpost.machine.calls.outcomes import Outcome
from toolpost.runtime.steps.execute import _cause_of


def raised(error):
    return Outcome("raised", type(error).__name__, cause=_cause_of(error))


@pytest.mark.parametrize(
    ("outcome", "kind"),
    [
        (raised(ConnectionResetError()), "connection"),
        (raised(TimeoutError()), "timeout"),
        (raised(KeyError()), "error"),
        (Outcome("timed_out"), "timeout"),
        (Outcome("doubtful", "The bank said to ask again tomorrow."), None),
    ],
)
def test_each_failure_of_a_write_gets_its_plain_sentence(outcome, kind):
    state, call = with_call("running")
    [doubted] = outcomes.after_attempt(state, call, 1, outcome)
    assert doubted.cause == kind


def test_a_crash_and_a_missed_deadline_get_their_plain_sentences():
    _, running = with_call("running")
    _, deferred = with_call("deferred")
    crashed, late = outcomes.lost(running), outcomes.overdue(deferred)
    assert (crashed.cause, late.cause) == ("crash", "overdue")
