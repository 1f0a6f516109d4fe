from decimal import Decimal

from support.machine import CALL, VALUES, held, with_call
from toolpost.machine import events as ev
from toolpost.machine.replay_assumptions import as_recorded, what_follows

STARTED, REFUSED = ev.Started(CALL), ev.Refused(CALL, "no")


def follows(recorded, today, status="done"):
    return what_follows(recorded, today, with_call(status)[1])


def test_a_call_that_is_newly_held_is_approved_at_once():
    draws = (ev.QuotaCharge("refunds", "tenant", Decimal(5)),)
    approval = [ev.Approved(CALL, ""), ev.Started(CALL, "", draws)]
    assert follows(STARTED, held(draws=draws)) == approval
    assert follows(REFUSED, held(draws=draws)) == [*approval, ev.Returned(CALL, "")]


def test_a_call_that_newly_runs_succeeds_unless_the_record_says_that_it_failed():
    assert follows(held(), STARTED) == [ev.Returned(CALL, "")]
    assert follows(held(), STARTED, "failed") == [ev.Failed(CALL, "")]


def test_nothing_is_supposed_where_the_record_can_say():
    assert follows(STARTED, STARTED) == follows(held(), held()) == follows(held(), REFUSED) == []


def test_a_call_that_cannot_be_judged_keeps_its_values_and_its_verdict():
    assert as_recorded(STARTED, with_call("running")[1]) == [ev.Admitted(CALL, VALUES), STARTED]
    assert as_recorded(REFUSED, with_call()[1])[0].values == ev.Values()
