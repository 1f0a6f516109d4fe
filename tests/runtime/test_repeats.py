"""A keyless write is recognised in its whole conversation, on both databases."""

import asyncio
import json
import time

import pytest

from support.shop import REFUND, by_order, fail, statuses
from support.wire import calls
from toolpost import Agent, ConflictError, Principal, tool
from toolpost.machine.access import Access


def refund_when_asked(seen):
    last = seen.body["messages"][-1]
    return calls(REFUND) if last["role"] == "user" and "Refund" in last["content"] else "Done."


async def test_the_same_turn_started_four_times_at_once_pays_once(shop, provider):
    provider.answer = refund_when_asked
    agent = shop.agent(lambda ctx: time.sleep(0.1), confirm=False)
    first = await agent.run("Hello")
    runs = await asyncio.gather(*[agent.run("Refund it", after=first) for _ in range(4)])
    assert sorted(run.status for run in runs) == ["done", "waiting", "waiting", "waiting"]
    (paid,) = [run.calls[0].id for run in runs if run.status == "done"]
    assert {call.repeat_of for run in runs for call in run.pending} == {paid}
    assert len(shop.paid) == 1


def test_a_write_in_doubt_on_another_branch_stops_the_same_write(shop, provider):
    provider.answer = refund_when_asked
    agent = shop.agent(fail, confirm=False)
    first = agent.sync.run("Hello")
    (doubted,) = agent.sync.run("Refund it", after=first).pending
    (retried,) = agent.sync.run("Refund it", after=first).calls
    assert (retried.status, retried.repeat_of, len(shop.paid)) == ("refused", doubted.id, 1)

    agent.sync.settle(doubted.id, happened=False, by="boss")
    assert statuses(shop.agent(confirm=False).sync.run("Refund it", after=first)) == ["done"]


def test_on_off_on_asks_and_then_leaves_the_lamp_on(provider, store):
    lamp = []

    @tool(effect="write", confirm=False)
    def switch(on: bool):
        lamp.append(on)

    on, off = ("switch", {"on": True}), ("switch", {"on": False})
    provider.script(calls(on), calls(off), calls(on), calls(on), "Done.")
    agent = Agent(provider.model(), [switch], store=store)
    run = agent.sync.run("Flash it")
    assert (lamp, run.pending[0].repeat_of) == ([True, False], run.calls[0].id)

    agent.sync.approve(run.pending[0].id, by="boss")
    done = agent.sync.resume(run.id)
    assert (lamp, done.calls[3].repeat_of) == ([True, False, True], done.calls[2].id)


def test_an_approval_from_before_the_other_call_started_does_not_count(shop, provider):
    provider.answer = refund_when_asked
    agent = shop.agent()
    first = agent.sync.run("Hello")
    one, two = (agent.sync.run("Refund it", after=first) for _ in range(2))
    for run in (one, two):
        agent.sync.approve(run.pending[0].id, by="boss")
    agent.sync.resume(one.id)
    (asked_again,) = agent.sync.resume(two.id).pending
    assert (asked_again.repeat_of, len(shop.paid)) == (one.calls[0].id, 1)

    agent.sync.approve(asked_again.id, by="boss")
    assert (agent.sync.resume(two.id).status, len(shop.paid)) == ("done", 2)


@pytest.mark.parametrize("turns_between", [0, 2])
def test_a_write_in_imported_history_asks_a_person(shop, provider, turns_between):
    arguments = json.dumps({"amount": "5.00", "order": "A1"})
    asked = {"id": "a", "type": "function", "function": {"name": "refund", "arguments": arguments}}
    options = {
        "history": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": None, "tool_calls": [asked]},
            {"role": "tool", "tool_call_id": "a", "content": "paid as r-77"},
        ]
    }
    provider.answer = refund_when_asked
    agent = shop.agent(confirm=False)
    for _ in range(turns_between):
        options = {"after": agent.sync.run("Hello", **options)}
    (call,) = agent.sync.run("Refund it", **options).pending
    assert ("paid as r-77" in call.note, shop.paid) == (True, [])


def test_two_conversations_do_not_share_keyless_writes(shop, provider):
    provider.answer = refund_when_asked
    agent = shop.agent(confirm=False)
    assert [statuses(agent.sync.run("Refund it")) for _ in range(2)] == [["done"], ["done"]]
    assert len(shop.paid) == 2


def test_a_key_holds_inside_its_tenant_alone(shop, provider):
    provider.answer = refund_when_asked
    agent = shop.agent(confirm=False, key=by_order)
    people = [Principal("ana", tenant=tenant) for tenant in ("acme", "zenith", None, "acme")]
    runs = [agent.sync.run("Refund it", principal=who, key=str(n)) for n, who in enumerate(people)]
    assert [run.calls[0].repeat_of for run in runs] == [None, None, None, runs[0].calls[0].id]


def test_release_frees_a_key_once(shop, provider):
    provider.answer = refund_when_asked
    agent = shop.agent(confirm=False, key=by_order)
    (paid,), (repeat,) = (agent.sync.run("Refund it").calls for _ in range(2))
    with pytest.raises(ConflictError, match=f"Release {paid.id}"):
        agent.sync.release(repeat.id, by="boss")

    assert "bounced" in agent.sync.release(paid.id, by="boss", reason="It bounced.").calls[0].note
    assert agent.sync.run("Refund it").calls[0].repeat_of is None
    agent.sync.release(paid.id, by="boss")  # a retried request must not free the new call's key
    assert agent.sync.run("Refund it").calls[0].repeat_of is not None
    assert len(shop.paid) == 2


def test_purge_keeps_a_branch_that_wrote_while_its_conversation_is_in_use(shop, provider):
    provider.answer = refund_when_asked
    agent = shop.agent(confirm=False)
    first = agent.sync.run("Hello")
    agent.sync.run("Refund it", after=first)
    moment = time.time()
    latest = agent.sync.run("Hello again", after=first)
    assert agent._engine.purge(Access.of_whole_store(), moment) == 0
    assert agent.sync.run("Refund it", after=latest).status == "waiting"
