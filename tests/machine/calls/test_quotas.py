import time
from decimal import Decimal

import pytest

from support.machine import new_run
from toolpost.machine.calls import quotas
from toolpost.machine.calls.quotas import Use
from toolpost.machine.events import QuotaCharge


def draw(amount=0, window=None, limit=100):
    return QuotaCharge("refunds", "tenant", Decimal(limit), window, Decimal(amount))


def test_a_total_belongs_to_a_person_a_conversation_or_the_tenant():
    subjects = [
        quotas.subject_of(new_run(), per) for per in ("principal", "conversation", "tenant")
    ]
    assert subjects == ["principal ana", "conversation run_a", "tenant"]


def test_a_draw_may_reach_the_limit_and_no_excess_is_rounded_away():
    assert quotas.fits(draw(1), Decimal(99))
    assert not quotas.fits(draw("1e-90"), Decimal(100))


def test_a_budget_needs_room_for_a_request_of_unknown_cost():
    assert quotas.is_spent(draw(), Decimal(100))
    assert quotas.is_spent(draw(2), Decimal(99))
    assert not quotas.is_spent(draw(1), Decimal(99))


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (86_400, "day"),
        (604_800, "7 days"),
        (3600, "hour"),
        (7200, "2 hours"),
        (60, "minute"),
        (5400, "90 minutes"),
        (61, "61 seconds"),
    ],
)
def test_a_window_is_said_in_its_largest_whole_unit(seconds, words):
    explained = quotas.explain(draw(window=seconds), Use(Decimal(120)))
    assert explained == f"the limit 'refunds' is 100 in any {words}, with 0 left."


def test_the_model_is_told_when_a_limit_frees_up():
    explained = quotas.explain(draw(100, 60), Use(Decimal(1), frees_at=59.5))
    assert explained.endswith("needs 100. Enough of it frees up at 1970-01-01 00:01:00 UTC.")
    assert quotas.explain(draw(101, 60), Use()).endswith("needs 101, which can never fit.")
    assert quotas.explain(draw(1), Use(Decimal(100))).endswith("It does not free up with time.")


def test_that_time_is_in_utc_wherever_the_server_is():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "CST-8")
        time.tzset()
        explained = quotas.explain(draw(1, 60), Use(Decimal(100), frees_at=0))
    time.tzset()
    assert explained.endswith("1970-01-01 00:00:01 UTC.")
