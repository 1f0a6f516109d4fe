"""Quotas and budgets, on both databases."""

import asyncio
import json
import time
from datetime import timedelta
from decimal import Decimal

import pytest

from support.shop import LOOKUP, fail, statuses
from support.system import toolpost
from support.wire import calls
from toolpost import Agent, Context, Price, Principal, Quota, ToolError, UsageError, tool

DAY = timedelta(days=1)
ANA = Principal("ana", tenant="acme")


def by_amount(ctx):
    return ctx.arguments["amount"]


def cap(limit=100, **options):
    return [Quota("refunds", limit, amount=by_amount, **options)]


def pay(agent, amount, principal=ANA, order="A1", **options):
    return agent.sync.call("refund", {"order": order, "amount": amount}, principal, **options)


@pytest.fixture
def clock(monkeypatch):
    skew, now = [0], time.time
    monkeypatch.setattr(time, "time", lambda: now() + skew[0])
    monkeypatch.setattr("toolpost.journal.database.base.Database.set_clock", lambda *_: None)
    return skew


async def test_concurrent_calls_reach_the_limit_and_never_pass_it(shop):
    agent = shop.agent(confirm=False, quotas=cap(1))
    arguments = {"order": "A1", "amount": Decimal("0.1")}
    made = await asyncio.gather(*[agent.call("refund", arguments, ANA) for _ in range(25)])
    assert sorted(call.status for call in made) == ["done"] * 10 + ["refused"] * 15
    assert sum(amount for _, amount in shop.paid) == 1


def test_the_window_slides_and_the_model_is_told_when(shop, clock):
    agent = shop.agent(confirm=False, quotas=cap(window=DAY))
    pay(agent, 60)
    frees = time.strftime("%Y-%m-%d %H", time.gmtime(time.time() + 86_401))
    clock[0] = 43_200
    pay(agent, 30)
    refused = pay(agent, 20)
    assert "'refunds' is 100 in any day, with 10 left" in refused.result
    assert f"frees up at {frees}" in refused.result
    assert "never fit" in pay(agent, 101).result

    clock[0] = 86_500
    assert [pay(agent, amount).status for amount in (71, 70)] == ["refused", "done"]
    longer = shop.agent(confirm=False, quotas=cap(160, window=7 * DAY))
    assert "with 0 left" in pay(longer, 1).result


def test_calls_in_doubt_count_and_those_that_did_not_happen_do_not(shop):
    def decline(ctx):
        raise ToolError("declined")

    agent = shop.agent(confirm=False, quotas=cap())
    assert pay(shop.agent(decline, confirm=False, quotas=cap()), 100).status == "failed"
    doubted = pay(shop.agent(fail, confirm=False, quotas=cap()), 100)
    assert (doubted.status, pay(agent, 1).status) == ("in_doubt", "refused")
    agent.sync.settle(doubted.id, happened=False, by="boss")
    paid = pay(agent, 100)
    assert (paid.status, pay(agent, 1).status) == ("done", "refused")
    agent.sync.release(paid.id, by="boss")
    assert pay(agent, 100).status == "done"


@pytest.mark.parametrize(
    ("per", "expected"),
    [
        ("principal", "refused refused done done"),
        ("conversation", "refused done done done"),
        ("tenant", "refused refused refused done"),
        (lambda ctx: ctx.arguments["order"], "done refused refused done"),
    ],
)
def test_whose_total_it_is(shop, per, expected):
    agent = shop.agent(confirm=False, quotas=cap(per=per))
    pay(agent, 100, conversation="first")
    others = [
        pay(agent, 1, order="B2", conversation="first"),
        pay(agent, 2, conversation="second"),
        pay(agent, 3, Principal("li", tenant="acme")),
        pay(agent, 4, Principal("ana", tenant="zenith")),
    ]
    assert [call.status for call in others] == expected.split()


def test_tools_that_share_a_name_share_the_total_and_reads_can_have_one(store):
    tools = [tool(effect="read", name=name, quotas=[Quota("looks", 2)])(lambda: 1) for name in "ab"]
    agent = Agent(None, tools, store=store)
    assert [agent.sync.call(name).status for name in "aba"] == ["done", "done", "refused"]


def test_over_confirm_asks_a_person_who_may_then_pass_the_limit(shop):
    agent = shop.agent(confirm=False, quotas=cap(over="confirm"))
    assert pay(agent, 90).status == "done"
    held = pay(agent, 20, key="second")
    assert (held.status, "with 10 left" in held.note) == ("waiting", True)
    agent.sync.approve(held.id, by="boss")
    assert pay(agent, 20, key="second").status == "done"


def test_a_quota_is_checked_again_after_an_approval(shop):
    agent = shop.agent(quotas=cap())
    held = [pay(agent, 80, key=key) for key in "ab"]
    for call in held:
        agent.sync.approve(call.id, by="boss")
    assert [pay(agent, 80, key=key).status for key in "ab"] == ["done", "refused"]


@pytest.mark.parametrize("amount", [-1, "many", None, True, float("nan"), [1]])
def test_an_amount_that_is_no_amount_refuses_the_call(shop, amount):
    agent = shop.agent(confirm=False, quotas=[Quota("refunds", 9, amount=lambda ctx: amount)])
    call = pay(agent, 1)
    assert (call.status, shop.paid) == ("refused", [])
    assert "amount for 'refunds' must be a number" in call.result


def test_the_command_shows_use_and_no_sensitive_subject(shop):
    pay(shop.agent(confirm=False, quotas=cap(window=DAY)), Decimal("12.50"))
    by_card = cap(per=lambda ctx: ctx.arguments["order"])
    pay(shop.agent(confirm=False, quotas=by_card, sensitive=["order"]), 1, order="4111-1111")

    def shown(*flags):
        totals = json.loads(toolpost("quotas", "--json", "--store", shop.store, *flags).stdout)
        return sorted((total["subject"], total["used"], total["limit"]) for total in totals)

    assert shown() == [("[masked]", "1", "100"), ("principal ana", "12.5", "100")]
    assert shown("--tenant", "zenith") == []
    assert "1 day" in toolpost("quotas", "--store", shop.store).stdout


def test_a_budget_stops_runs_until_it_frees_up(provider, store, clock):
    @tool(effect="read", cost=2)
    def lookup(ctx: Context, order: str):
        ctx.charge(1)

    provider.by_results({0: calls(LOOKUP)})
    model = provider.model(price=Price(10**5, 0))  # each request costs 1
    agent = Agent(model, [lookup], store=store, budgets=[Quota("daily", 7, window=DAY)])
    assert agent.sync.run("Go", principal=ANA).status == "done"
    stopped = agent.sync.run("Go", principal=ANA)
    assert (stopped.status, statuses(stopped)) == ("stopped", ["skipped"])
    assert "budget 'daily' is 7 in any day, with 1 left" in stopped.reason
    assert agent.sync.run("Go", principal=Principal("li", tenant="acme")).status == "done"

    clock[0] = 86_500
    assert agent.sync.resume(stopped.id).status == "done"


def test_a_budget_needs_a_price(shop):
    with pytest.raises(UsageError, match="budget needs the price"):
        shop.agent(agent={"budgets": [Quota("daily", 1)]}).sync.run("Go")
