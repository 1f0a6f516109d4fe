"""An idempotency key names an action, and evidence that the action happened is always kept."""

import itertools
import threading
from contextlib import suppress
from uuid import UUID

import pytest

from support.deploys import Versions, by_order
from support.system import eventually
from toolpost import Agent, ConflictError, Context, Principal, Quota, ToolError, tool
from toolpost.tools.execution import ConflictingRequestError

A1 = {"order": "A1"}


@pytest.fixture(params=[by_order, None], ids=["keyed", "keyless"])
def agent(request, versions):
    return versions.deploy(key=request.param, confirm=False)


def refund(agent):
    return agent.call("refund", A1, conversation="c")


def test_a_keyed_write_has_the_same_idempotency_key_in_any_store():
    def key_in(tenant, order):
        agent = Versions(":memory:").deploy(key=by_order, confirm=False)
        return agent.call(
            "refund", {"order": order}, Principal("ana", tenant=tenant)
        ).idempotency_key

    first = key_in("acme", "A1")
    assert first == key_in("acme", "A1") == str(UUID(first))
    assert len({first, key_in("zenith", "A1"), key_in("acme", "A2")}) == 3


def test_it_stays_after_a_settlement_and_changes_after_a_refusal_or_a_release(agent, versions):
    versions.answers = [TimeoutError(), ToolError("No."), None, TimeoutError()]
    agent.settle(refund(agent).id, happened=False, by="li")
    assert refund(agent).status == "failed"
    agent.release(refund(agent).id, by="li")
    settled = refund(agent)
    agent.settle(settled.id, happened=False, by="li")
    agent.release(settled.id, by="li")
    assert refund(agent).idempotency_key == versions.keys[-1]
    assert versions.keys[0] == versions.keys[1] and len(set(versions.keys)) == 4


@pytest.mark.parametrize(
    "busy", [ConflictingRequestError("409"), ToolError("Idempotency key in use")]
)
def test_an_answer_that_the_key_may_be_in_use_keeps_it(agent, versions, busy):
    versions.answers = [busy, TimeoutError(), busy]
    assert refund(agent).status == "failed"
    agent.settle(refund(agent).id, happened=False, by="li")
    assert refund(agent).status == "in_doubt"  # since the second try may be what is using it
    assert len(set(versions.keys)) == 1


# Evidence

EVIDENCE = {
    "completion": lambda agent, id: agent.complete(id, result="Paid.", by="bank"),
    "settlement": lambda agent, id: agent.settle(id, happened=True, by="mo"),
}
DENIALS = {
    "completion": lambda agent, id: agent.complete(id, error="Nothing was sent.", by="bank"),
    "settlement": lambda agent, id: agent.settle(id, happened=False, by="li"),
}


@pytest.mark.parametrize(("yes", "no"), list(itertools.product(EVIDENCE, DENIALS)))
@pytest.mark.parametrize("yes_comes_first", [True, False])
def test_it_happened_wins_in_any_order_and_holds_the_key_and_the_quota(
    versions, yes, no, yes_comes_first
):
    agent = versions.deploy(key=by_order, confirm=False, quotas=[Quota("refunds", 1)])
    versions.answers = [TimeoutError()]
    call = refund(agent)
    words = [EVIDENCE[yes], DENIALS[no]]
    for say in words if yes_comes_first else reversed(words):
        with suppress(ConflictError):
            say(agent, call.id)
    assert refund(agent).repeat_of == call.id
    assert agent.call("refund", {"order": "A2"}).status == "refused"
    (call,) = agent.get(call.run_id).calls
    was_overturned = no == "settlement" and not yes_comes_first
    assert (call.status, "contradicts" in call.note) == ("done", was_overturned)


@pytest.mark.parametrize("ending", [ConnectionResetError(), ToolError("No."), None])
def test_a_completion_that_overtakes_its_tool_stands_however_the_tool_ends(store, ending):
    @tool(effect="write", confirm=False, reconcile=lambda ctx: False)
    async def pay(ctx: Context):
        await agent.complete(ctx.call_id, result="Paid.", by="bank")
        if ending:
            raise ending
        return ctx.defer()

    agent = Agent(None, [pay], store=store)
    call = agent.sync.call(pay)
    assert (call.status, call.result) == ("done", "Paid.")


def test_a_completion_is_kept_while_a_slow_tool_is_in_doubt(store):
    may_return = threading.Event()

    @tool(effect="write", confirm=False, timeout=0.05)
    def pay(ctx: Context):
        may_return.wait()
        return ctx.defer()

    agent = Agent(None, [pay], store=store).sync
    call = agent.call(pay)
    assert agent.complete(call.id, error="No such account.", by="bank").status == "in_doubt"
    may_return.set()
    eventually(lambda: agent.get(call.run_id).calls[0].status == "failed")


def test_reconcile_overturns_a_settlement_that_was_made_while_it_looked(versions):
    def reconcile(ctx):
        agent.settle(ctx.call_id, happened=False, by="li")
        return True

    agent = versions.deploy(confirm=False, reconcile=reconcile)
    versions.answers = [TimeoutError()]
    assert refund(agent).status == "done"
