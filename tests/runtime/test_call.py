"""`agent.call`: one call through the whole way, with no model."""

import asyncio
from contextlib import contextmanager
from decimal import Decimal

import pytest

from support.shop import LOOKUP, REFUND, by_order, fail
from toolpost import Agent, ConflictError, Context, Principal, UsageError, tool
from toolpost.runtime.agent import engine_of
from toolpost.runtime.new_runs import new_call

ANA = Principal("ana", tenant="acme")
OTHER = ("refund", {"order": "A2", "amount": 5})


async def in_turn(agent, turn, call):
    engine = engine_of(agent)
    new = new_call(engine.config, *call, {"conversation": "chat"}, turn=turn)
    (made,) = (await engine.start(new)).run.calls.values()
    return made


def test_an_agent_with_no_model_takes_calls_alone(store):
    @tool(effect="read")
    def double(amount: Decimal) -> str:
        return str(amount * 2)

    agent = Agent(None, [double], store=store)
    call = agent.sync.call(double, {"amount": Decimal("0.10000000000000000001")})
    assert (call.status, call.result) == ("done", "0.20000000000000000002")
    assert agent.sync.get(call.run_id).calls == [call]
    with pytest.raises(UsageError, match="no model"):
        agent.sync.run("Hello")


def test_a_refusal_is_a_call_and_arguments_that_are_no_json_object_raise(shop):
    agent = shop.agent(confirm=False, scopes={"refunds"}, check=lambda ctx: by_order(ctx) == "A1")
    clerk = Principal("li", {"refunds"})
    made = [
        agent.sync.call("nothing", {}, clerk),
        agent.sync.call("refund", {"order": "A1"}, clerk),
        agent.sync.call(*OTHER, clerk),
        agent.sync.call(*REFUND, ANA),
    ]
    assert [call.status for call in made] == ["refused"] * 4
    for arguments in ('{"order": ', "[1]", [1], {"amount": float("nan")}):
        with pytest.raises(UsageError, match="arguments"):
            agent.sync.call("refund", arguments, clerk)
    assert shop.paid == [] and len(agent.sync.runs()) == 4


def test_a_key_finds_the_call_again_and_advances_it(shop):
    call = shop.agent().sync.call(*REFUND, key="k")
    assert call.status == "waiting" and shop.agent().sync.call(*REFUND, key="k") == call
    shop.agent().sync.approve(call.id, by="boss")
    for _ in range(2):
        again = shop.agent().sync.call("refund", {"amount": 5, "order": "A1"}, key="k")
        assert (again.id, again.status, again.result) == (call.id, "done", "paid")
    with pytest.raises(ConflictError, match="another call"):
        shop.agent().sync.call(*OTHER, key="k")
    assert len(shop.paid) == 1 and shop.provider.requests == []


def test_a_key_belongs_to_one_person_of_one_tenant(shop):
    agent = shop.agent(confirm=False)
    people = [ANA, Principal("ana", tenant="other"), Principal("bo", tenant="acme"), ANA]
    assert len({agent.sync.call(*REFUND, who, key="k").id for who in people}) == 3
    assert len(shop.paid) == 3


async def test_many_at_once_with_one_key_are_one_call(shop):
    agents = [shop.agent(confirm=False) for _ in range(2)] * 4
    made = await asyncio.gather(*(agent.call(*REFUND, key="k") for agent in agents))
    assert {(call.id, call.status) for call in made} == {(made[0].id, "done")}
    assert len(shop.paid) == 1


def test_a_tools_own_key_holds_between_calls_that_share_nothing_else(shop):
    agent = shop.agent(confirm=False, key=by_order)
    first, second = agent.sync.call(*REFUND), agent.sync.call(*REFUND)
    assert second.repeat_of == first.id and len(shop.paid) == 1


def test_the_same_write_in_a_conversation_is_queued_once_and_then_asks(shop):
    agent = shop.agent(confirm=False)
    first, second, third = (agent.sync.call(*REFUND, conversation="chat") for _ in range(3))
    assert (second.status, second.repeat_of) == ("waiting", first.id)
    assert (third.status, third.repeat_of) == ("refused", second.id)
    assert agent.sync.call(*REFUND, conversation="another").status == "done"
    assert len(shop.paid) == 2


def test_a_write_in_doubt_blocks_its_conversation_until_it_is_settled(shop):
    agent = shop.agent(fail, confirm=False)
    call = agent.sync.call(*REFUND, key="k", conversation="chat")
    assert call.status == "in_doubt"
    assert agent.sync.call(*REFUND, conversation="chat").status == "refused"
    agent.sync.settle(call.id, happened=True, result="it went through", by="boss")
    assert agent.sync.call(*REFUND, key="k", conversation="chat").result == "it went through"
    assert len(shop.paid) == 1


async def test_calls_of_one_turn_count_as_one_run(shop):
    agent = shop.agent(confirm=False)
    first = await in_turn(agent, "1", REFUND)
    await in_turn(agent, "1", LOOKUP)
    repeat = await in_turn(agent, "1", REFUND)
    assert (repeat.status, repeat.repeat_of) == ("done", first.id) and "paid" in repeat.result
    await in_turn(agent, "1", OTHER)
    assert (await in_turn(agent, "1", REFUND)).status == "waiting"  # on, off, on
    assert (await in_turn(agent, "2", OTHER)).status == "waiting"
    assert len(shop.paid) == 2


async def test_a_denial_lasts_for_its_turn(shop):
    agent = shop.agent()
    await agent.deny((await in_turn(agent, "1", REFUND)).id, by="boss")
    assert (await in_turn(agent, "1", REFUND)).status == "denied"
    assert (await in_turn(agent, "2", REFUND)).status == "waiting"


def test_deps_come_from_the_caller_or_the_factory(store):
    closed = []

    @contextmanager
    def open_shop(principal):
        yield principal.tenant
        closed.append(principal.id)

    @tool(effect="read")
    def where(ctx: Context) -> str:
        return ctx.deps

    agent = Agent(None, [where], store=store, deps_factory=open_shop)
    assert agent.sync.call(where, principal=ANA).result == "acme"
    assert agent.sync.call(where, principal=ANA, deps="mine").result == "mine"
    assert closed == ["ana"]


def test_a_sensitive_value_is_masked_in_the_conversations_other_calls(shop):
    agent = shop.agent(confirm=False, sensitive={"order"})
    agent.sync.call("refund", {"order": "card-4111-1111", "amount": 5}, conversation="chat")
    call = agent.sync.call("lookup", {"order": "about card-4111-1111"}, conversation="chat")
    assert "4111" not in repr(call) and shop.looked == ["about card-4111-1111"]
