"""Permissions and confirmation, on both databases."""

import time
import uuid
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import AfterValidator, BaseModel, Field

from support.shop import LOOKUP, REFUND, fail, statuses
from support.wire import calls
from toolpost import (
    Agent,
    ConflictError,
    ForbiddenError,
    Limits,
    NotFoundError,
    Principal,
    ToolError,
    tool,
)

CLERK = Principal("clerk", {"refund"})


def test_a_write_waits_and_is_decided_and_resumed_elsewhere(shop):
    run = shop.waiting(shop.agent())
    assert (shop.paid, run.pending[0].arguments) == ([], {"order": "A1", "amount": "5"})
    with pytest.raises(ConflictError, match="approve or deny"):
        _ = run.text
    assert shop.agent().sync.resume(run.id).status == "waiting"
    shop.agent().sync.approve(run.pending[0].id, by="boss")
    *deltas, done = shop.agent().sync.stream_resume(run.id)
    assert ([delta.kind for delta in deltas], done.text) == (["call", "result", "text"], "Done.")
    assert shop.paid == [("A1", Decimal(5))]


def test_a_tool_outside_the_scopes_is_neither_offered_nor_run(shop, provider):
    provider.script(calls(REFUND), "Done.")
    run = shop.agent(scopes={"refund"}).sync.run("Go", principal=Principal("guest", {"other"}))
    assert (statuses(run), b"Refund an order" in provider.last.raw) == (["refused"], False)


def test_scopes_and_check_are_enforced_again_at_execution(shop):
    allowed = [True]
    agent = shop.agent(scopes="refund", check=lambda ctx: allowed[0] and ctx.principal == CLERK)
    first, second = (shop.waiting(agent, principal=CLERK) for _ in range(2))
    for run in (first, second):
        agent.sync.approve(run.pending[0].id, by="boss")
    assert statuses(agent.sync.resume(first.id, Principal("clerk"))) == ["refused"]
    allowed[0] = False
    assert statuses(agent.sync.resume(second.id)) == ["refused"]
    assert shop.paid == []


def explain(ctx):
    raise ToolError("not your order")


@pytest.mark.parametrize(
    "check",
    [
        lambda ctx: False,
        lambda ctx: None,
        lambda ctx: "not yours",
        fail,
        explain,
        lambda ctx: time.sleep(9),
    ],
)
def test_nobody_is_asked_about_a_call_that_its_check_refuses(shop, provider, check):
    provider.script(calls(REFUND), "Done.")
    run = shop.agent(check=check, timeout=1).sync.run("Go")
    assert (run.status, statuses(run)) == ("done", ["refused"])
    words = {"check": "is not permitted", "hook": "could not be checked"}[run.calls[0].rule]
    assert ("not your order" if check is explain else words) in run.calls[0].result


def test_confirm_can_be_a_hook_and_only_false_waives_it(shop, provider):
    async def large(ctx):
        return {5: False, 500: True}.get(ctx.arguments["amount"])

    provider.script(
        calls(*[("refund", {"order": "A1", "amount": amount}) for amount in (5, 500, 7)])
    )
    assert statuses(shop.agent(confirm=large).sync.run("Go")) == ["done", "waiting", "waiting"]


def test_a_waiting_call_holds_back_later_ones_and_confirmations_come_together(shop):
    agent = shop.agent()
    run = shop.waiting(
        agent, LOOKUP, REFUND, ("lookup", {"order": "B2"}), ("refund", {"order": "B2", "amount": 1})
    )
    assert statuses(run) == ["done", "waiting", "queued", "waiting"]
    agent.sync.approve(run.pending[1].id, by="boss")
    assert (agent.sync.resume(run.id).status, shop.paid, shop.looked) == ("waiting", [], ["A1"])
    agent.sync.deny(run.pending[0].id, by="boss", reason="太多了")
    assert statuses(agent.sync.resume(run.id)) == ["done", "denied", "done", "done"]
    assert shop.provider.last.results[1].endswith("Reason: 太多了")


def test_an_approver_is_another_principal_with_the_scope(shop):
    agent = shop.agent(approver="finance")
    call = shop.waiting(agent, principal=Principal("clerk", {"finance"})).pending[0]
    for by in ("boss", Principal("boss", {"other"}), Principal("clerk", {"finance"})):
        for decide in (agent.sync.approve, agent.sync.deny):
            with pytest.raises(ForbiddenError, match="finance"):
                decide(call.id, by=by)
    assert statuses(agent.sync.approve(call.id, by=Principal("boss", {"finance"}))) == ["approved"]


def test_the_first_decision_wins(shop):
    agent = shop.agent()
    call = shop.waiting(agent).pending[0]
    agent.sync.deny(call.id, by="first")
    assert statuses(agent.sync.deny(call.id, by="first")) == ["denied"]
    for decide in (agent.sync.approve, agent.sync.deny):
        with pytest.raises(ConflictError, match="already denied by first"):
            decide(call.id, by="second")
    for unknown in ("call_x_1_1", f"{call.id}9", "\0"):
        with pytest.raises(NotFoundError):
            agent.sync.approve(unknown, by="boss")


def test_approvals_expire_and_waiting_time_does_not_count(shop, clock):
    agent = shop.agent()
    late, unused, prompt = (
        shop.waiting(agent, limits=Limits(approval_seconds=s)) for s in (500, 500, 86400)
    )
    agent.sync.approve(unused.pending[0].id, by="boss")
    clock.ahead = 1000
    with pytest.raises(ConflictError, match="expired"):
        agent.sync.approve(late.pending[0].id, by="boss")
    agent.sync.approve(prompt.pending[0].id, by="boss")
    runs = [agent.sync.resume(run.id) for run in (late, unused, prompt)]
    assert [(run.status, *statuses(run)) for run in runs] == [
        ("done", "expired"),
        ("done", "expired"),
        ("done", "done"),
    ]
    assert len(shop.paid) == 1


@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"description": "In other words."}, "done"),
        ({"effect": "idempotent"}, "refused"),
        ({"approver": "finance"}, "waiting"),
        ({"approvals": 2}, "waiting"),
    ],
)
def test_an_approved_call_is_judged_by_todays_tool(shop, change, status):
    run = shop.waiting(shop.agent())
    shop.agent().sync.approve(run.pending[0].id, by="boss")
    assert statuses(shop.agent(**change).sync.resume(run.id)) == [status]
    assert len(shop.paid) == (status == "done")


def test_the_check_the_approver_and_the_tool_see_the_same_values(provider, store):
    seen = []

    class Order(BaseModel):
        reference: uuid.UUID = Field(default_factory=uuid.uuid4)
        cents: Annotated[int, AfterValidator(lambda whole: whole * 100)]
        tags: set[str]

    def check(ctx):
        seen.append(ctx.arguments["order"].model_copy())
        ctx.arguments["order"].cents = 0
        return True

    @tool(effect="write", check=check)
    def place(order: Order):
        seen.append(order)

    asked = ("place", {"order": {"cents": 5, "tags": ["a"]}})
    provider.script(calls(asked), calls(asked), "Done.")
    run = Agent(provider.model(), [place], store=store).sync.run("Go")
    agent = Agent(provider.model(), [place], store=store)
    agent.sync.approve(run.pending[0].id, by="boss")
    done = agent.sync.resume(run.id)
    assert seen[0] == seen[1] == seen[2] and seen[2].cents == 500
    assert run.pending[0].arguments == {"order": seen[2].model_dump(mode="json")}
    assert done.calls[1].repeat_of == done.calls[0].id  # although its generated default differs


def test_a_run_belongs_to_its_principal(shop):
    agent, other = shop.agent(), Principal("other")
    run = agent.sync.run("Hi", principal=CLERK)
    for method in (agent.sync.get, agent.sync.resume, agent.sync.cancel):
        with pytest.raises(NotFoundError):
            method(run.id, principal=other)
    for who in (other, None):
        with pytest.raises(NotFoundError):
            agent.sync.run("More", after=run.id, principal=who)
    assert (agent.sync.runs(principal=other), len(agent.sync.runs(principal=CLERK))) == ([], 1)


def test_a_conversation_cannot_go_past_a_waiting_run_until_it_is_cancelled(shop, provider):
    agent = shop.agent()
    run = shop.waiting(agent)
    with pytest.raises(ConflictError, match="is waiting"):
        agent.sync.run("More", after=run)
    assert statuses(agent.sync.cancel(run.id)) == ["skipped"]
    with pytest.raises(ConflictError):
        agent.sync.approve(run.pending[0].id, by="boss")
    assert agent.sync.resume(run.id).status == "cancelled"
    assert agent.sync.run("More", after=run).text == "Done."
    assert "cancelled" in provider.last.results[0]


def test_scopes_that_were_withdrawn_while_waiting_stay_withdrawn(shop):
    agent = shop.agent(scopes="refund")
    run = agent.sync.resume(shop.waiting(agent, principal=CLERK).id, Principal("clerk"))
    agent.sync.approve(run.pending[0].id, by="boss")
    assert statuses(agent.sync.resume(run.id)) == ["refused"]


def test_a_denied_read_stays_denied(shop, provider):
    agent = shop.agent(effect="read", confirm=True)
    run = agent.sync.deny(shop.waiting(agent).pending[0].id, by="boss")
    provider.script(calls(REFUND), "Done.")
    assert statuses(agent.sync.resume(run.id)) == ["denied", "denied"]


def test_a_denial_or_a_settlement_is_pinned_to_the_version_that_was_shown(shop):
    agent = shop.agent(fail)
    run = shop.waiting(agent)
    (call,) = run.pending
    with pytest.raises(ConflictError, match="changed since it was shown"):
        agent.sync.deny(call.id, by="boss", version=call.version + 1)
    agent.sync.approve(call.id, by="boss", version=call.version)
    (doubt,) = agent.sync.resume(run.id).pending
    with pytest.raises(ConflictError, match="changed since it was shown"):
        agent.sync.settle(call.id, happened=True, by="boss", version=doubt.version + 1)
    agent.sync.settle(call.id, happened=True, by="boss", version=doubt.version)
    assert statuses(agent.sync.resume(run.id)) == ["done"]
