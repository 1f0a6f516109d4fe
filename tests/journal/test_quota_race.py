import os
from collections import Counter
from decimal import Decimal

import pytest

from apps.dying import RACERS, REFUNDS
from apps.payouts import CAP, ledger_of, make_agent
from support.system import ROOT, python
from toolpost.journal.claims import quotas
from toolpost.machine.access import Access
from toolpost.runtime.agent import engine_of


@pytest.mark.slow
def test_processes_that_race_for_one_cap_and_are_killed_never_pass_it(store):
    env = {"PAYOUTS_STORE": store, "LEASE": "1", "PYTHONPATH": str(ROOT / "tests")}
    kills = int(python("-m", "apps.dying", "race", env=os.environ | env).stdout)
    agent = make_agent(store)
    calls = [run.calls[0] for run in agent.sync.runs()]
    statuses = Counter(call.status for call in calls)
    assert kills >= RACERS and len(calls) == REFUNDS
    assert statuses.keys() == {"done", "in_doubt", "refused"}

    def amounts(*wanted):
        chosen = [call.arguments for call in calls if call.status in wanted]
        return {each["order"]: Decimal(each["amount"]) for each in chosen}

    ledger = ledger_of("acme")
    paid = {order: amount for order, amount, _ in ledger}
    assert len(paid) == len(ledger) and sum(paid.values()) <= CAP
    assert amounts("done").items() <= paid.items() <= amounts("done", "in_doubt").items()

    (total,) = engine_of(agent).read_now(quotas.report, Access.of_whole_store(), None)
    reserved = sum(amounts("done", "in_doubt").values())
    assert Decimal(total["used"]) == reserved <= CAP
    assert reserved + min(amounts("refused").values()) > CAP  # nothing that fitted was refused
