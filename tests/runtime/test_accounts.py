import csv
import io
import random
import time
from collections import Counter
from datetime import datetime, timedelta
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

from support.system import toolpost
from toolpost import Agent, Context, Principal, ToolError, UsageError, tool
from toolpost.testing import sandbox

ZONE = ZoneInfo("Asia/Shanghai")
LI = Principal("li", {"finance"})


def test_what_happened_adds_up_to_the_outside_ledger_for_each_period(store, clock):
    ledger, chance = {}, random.Random(7)
    clock.ahead = datetime(2031, 3, 15, 23, tzinfo=ZONE).timestamp() - time.time()

    def take_back(ctx):
        del ledger[ctx.result]

    rules = {"key": lambda ctx: ctx.arguments["order"], "keep": {"order", "amount"}}

    @tool(effect="write", approver="finance", editable={"amount"}, undo=take_back, **rules)
    def refund(ctx: Context, order: int, amount: Decimal, why: str) -> str:
        """Refund."""
        ledger[ctx.call_id] = (datetime.fromtimestamp(time.time(), ZONE).strftime("%Y-%m"), amount)
        return ctx.call_id

    agent, fates = Agent(None, [refund], store=store), Counter()
    for _ in range(62):
        order, person = chance.randrange(35), Principal(chance.choice(["ana", "bo"]))
        call = agent.sync.call(refund, {"order": order, "amount": "9.90", "why": "private"}, person)
        clock.ahead += 12 * 3600  # half of them cross midnight
        fate = chance.choice(["paid", "paid", "edit", "undo", "release"])
        fates[fate if call.status == "waiting" else "repeat"] += 1
        if call.status == "waiting":
            agent.sync.approve(
                call.id, by=LI, arguments={"amount": "4.05"} if fate == "edit" else None
            )
            agent.sync.resume(call.run_id)
            if fate == "undo":
                agent.sync.undo(call.id, by=LI)
            elif fate == "release":
                del ledger[call.id]
                agent.sync.release(call.id, by=LI)
    assert len(fates) == 5

    def check():
        for month in ("2031-03", "2031-04"):
            period = ("--month", month, "--timezone", "Asia/Shanghai", "--store", store)
            text = toolpost(
                "audit", "--happened", "--tool", "refund", "--format", "csv", *period
            ).stdout
            paid = [Decimal(row["arguments.amount"]) for row in csv.DictReader(io.StringIO(text))]
            assert sum(paid) == sum(amount for when, amount in ledger.values() if when == month) > 0
        return text

    agent.sync.erase(Principal("ana"))
    assert "private" in check()
    toolpost("purge", "--older-than", "2040-01-01", "--store", store)
    assert not agent.sync.runs()
    assert "private" not in check()


def not_blocked(ctx):
    if ctx.arguments["n"] == 1:
        raise ToolError("That cannot be done.", note="Fraud score 97")
    return 1 / (ctx.arguments["n"] - 2) > 0


@tool(effect="write", check=not_blocked, approver="finance")
def pay(n: int) -> None:
    """Pay."""


def test_a_refusal_names_its_hook_to_staff_alone():
    told, refused, broken = (Agent(None, [pay]).sync.call(pay, {"n": n}) for n in (1, 0, 2))
    assert all("check hook not_blocked" in call.note for call in (told, refused, broken))
    assert "Fraud score 97" in told.note and told.result == "Not run: That cannot be done."


def test_labels_select_and_are_erased(store):
    agent, label = Agent(None, [pay], store=store), ("customer", "ana")
    about_ana = agent.sync.call(pay, {"n": 7}, Principal("clerk"), labels=dict([label]))
    agent.sync.call(pay, {"n": 8}, Principal("clerk"), labels={"customer": "bo"})
    agent.sync.approve(about_ana.id, by=LI)
    assert [call.id for call in agent.sync.audit(label=label)] == [about_ana.id]
    assert [call.id for call in agent.sync.audit(approver="li", effect="write")] == [about_ana.id]
    assert [run.labels for run in agent.sync.runs(label=label)] == [dict([label])]
    assert agent.sync.erase(label=label) == 1
    assert [(c.arguments, len(c.labels)) for c in agent.sync.audit()] == [({}, 0), ({"n": 8}, 1)]
    with pytest.raises(UsageError, match="at most 16"):
        agent.sync.call(pay, {"n": 9}, labels=dict.fromkeys("abcdefghijklmnopq", "x"))
    with pytest.raises(UsageError, match="sensitive"):
        tool(effect="write", keep={"n"}, sensitive={"n"})(pay.function)


def test_a_sandbox_touches_neither_the_store_nor_the_receivers_and_raises_a_hooks_error():
    notices = []
    agent = Agent(None, [pay], notify=[notices.append])
    box = sandbox(agent)
    assert box.sync.call(pay, {"n": 5}).approver == "finance"
    with pytest.raises(ZeroDivisionError):
        box.sync.call(pay, {"n": 2})
    assert (agent.sync.runs(), notices) == ([], [])


@pytest.mark.parametrize("how", ["erase", "purge"])
def test_a_kept_argument_stays_masked_where_a_later_call_made_it_sensitive(store, how):
    @tool(effect="write", confirm=False, keep={"memo"})
    def note(memo: str) -> None: ...

    @tool(effect="write", confirm=False, sensitive={"card"})
    def charge(card: str) -> None: ...

    agent, ana = Agent(None, [note, charge], store=store), Principal("ana")
    agent.sync.call(note, {"memo": "card 4111111111111111"}, ana, conversation="c")
    agent.sync.call(charge, {"card": "4111111111111111"}, ana, conversation="c")
    if how == "erase":
        agent.sync.erase(ana)
    else:
        toolpost("purge", "--older-than", "0s", "--store", store)
    (kept,) = agent.sync.audit(tool="note")
    assert kept.arguments == {"memo": "card [masked]"}


def test_a_label_keeps_no_secret_and_a_sandboxs_clock_gives_ages():
    @tool(effect="read")
    def look() -> None: ...

    box = sandbox(Agent(None, [look], secrets=["hunter2-hunter2"]))
    assert box.sync.call(look, labels={"by": "hunter2-hunter2"}).labels == {"by": "[masked]"}
    box.advance(timedelta(hours=2))
    found = [len(list(box.sync.audit(since=timedelta(hours=hours)))) for hours in (1, 3)]
    assert found == [0, 1]
