"""Approvers by hook, several approvers, edits and changed tools, on both databases."""

import json
from decimal import Decimal
from typing import Literal

import pytest

from support.shop import by_order, fail, statuses
from support.system import toolpost
from support.wire import calls
from toolpost import Agent, ConflictError, ForbiddenError, Principal, Quota, Tool, UsageError, tool

ANA = Principal("ana", {"support", "finance"}, tenant="acme")
SUPPORT = Principal("li", {"support"}, tenant="acme")
FINANCE, MORE_FINANCE = (Principal(id, {"finance"}, tenant="acme") for id in ("mo", "bo"))

RULES = {
    "approver": lambda ctx: "finance" if ctx.arguments["amount"] > 100 else "support",
    "approvals": lambda ctx: 2 if ctx.arguments["amount"] > 400 else 1,
    "summary": lambda ctx: f"Refund {ctx.arguments['amount']}",
    "check": lambda ctx: ctx.arguments["amount"] <= 1000,
    "editable": {"amount"},
    "key": by_order,
}


def waiting(shop, agent, amount):
    run = shop.waiting(agent, ("refund", {"order": "A1", "amount": amount}), principal=ANA)
    return run.pending[0]


def test_the_amount_chooses_the_approver_and_the_summary_is_shown(shop):
    agent = shop.agent(**RULES)
    call = waiting(shop, agent, 200)
    assert call.summary == "Refund 200"
    with pytest.raises(ForbiddenError, match="finance"):
        agent.sync.approve(call.id, by=SUPPORT)
    assert statuses(agent.sync.approve(call.id, by=FINANCE)) == ["approved"]
    with pytest.raises(ConflictError, match="already approved by mo"):
        agent.sync.approve(call.id, by=MORE_FINANCE)


def test_two_approvals_take_two_people_and_neither_is_the_requester(shop):
    agent = shop.agent(approvals=2)
    call = waiting(shop, agent, 5)
    with pytest.raises(ForbiddenError):
        agent.sync.approve(call.id, by=ANA)
    for _ in range(2):
        assert statuses(agent.sync.approve(call.id, by=FINANCE)) == ["waiting"]
    assert (agent.sync.resume(call.run_id).status, shop.paid) == ("waiting", [])
    agent.sync.approve(call.id, by=MORE_FINANCE)
    assert statuses(agent.sync.resume(call.run_id)) == ["done"]


def test_one_denial_ends_it(shop):
    agent = shop.agent(**RULES)
    call = waiting(shop, agent, 500)
    agent.sync.approve(call.id, by=FINANCE)
    assert statuses(agent.sync.deny(call.id, by=MORE_FINANCE)) == ["denied"]


def test_an_edit_runs_and_the_model_and_the_audit_are_told(shop, provider):
    agent = shop.agent(**RULES)
    call = waiting(shop, agent, 90)
    for _ in range(2):  # a retried request
        agent.sync.approve(call.id, by=SUPPORT, arguments={"amount": Decimal("20.10")})
    agent.sync.resume(call.run_id)
    assert shop.paid == [("A1", Decimal("20.10"))]
    assert (
        "changed the arguments" in provider.last.results[0] and "20.10" in provider.last.results[0]
    )
    (record,) = json.loads(toolpost("audit", "--json", "--store", shop.store).stdout)
    amounts = [record[name]["amount"] for name in ("original_arguments", "arguments")]
    assert (amounts, record["edited_by"], record["summary"]) == (
        ["90", "20.10"],
        "li",
        "Refund 20.10",
    )


def test_an_edit_makes_earlier_approvals_lapse(shop):
    agent = shop.agent(**RULES)
    call = waiting(shop, agent, 500)
    agent.sync.approve(call.id, by=FINANCE)
    assert statuses(agent.sync.approve(call.id, by=MORE_FINANCE, arguments={"amount": 600})) == [
        "waiting"
    ]
    assert statuses(agent.sync.approve(call.id, by=FINANCE)) == ["approved"]


def test_an_edit_cannot_get_round_the_approver_of_the_new_amount(shop):
    agent = shop.agent(**RULES)
    call = waiting(shop, agent, 50)
    run = agent.sync.approve(call.id, by=SUPPORT, arguments={"amount": 300})
    assert (agent.sync.resume(run.id).status, shop.paid) == ("waiting", [])
    agent.sync.approve(call.id, by=FINANCE)
    agent.sync.resume(run.id)
    assert shop.paid == [("A1", 300)]


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        ({"order": "B2"}, "order cannot be edited"),
        ({"typo": 1}, "typo cannot be edited"),
        ({"amount": "lots"}, "Invalid arguments"),
        ({"amount": 5000}, "not permitted"),
        ({"amount": 99}, "'refunds' is 95"),
        ({"amount": float("inf")}, "finite"),
        ([20], "must be a dict"),
    ],
)
def test_a_bad_edit_changes_nothing(shop, edit, words):
    quota = Quota("refunds", 95, amount=lambda ctx: ctx.arguments["amount"])
    agent = shop.agent(**RULES, quotas=[quota])
    call = waiting(shop, agent, 90)
    with pytest.raises(UsageError, match=words):
        agent.sync.approve(call.id, by=SUPPORT, arguments=edit)
    assert agent.sync.get(call.run_id).pending == [call]


def test_arguments_sent_back_unchanged_are_no_edit(shop):
    agent = shop.agent()
    call = waiting(shop, agent, 90)
    assert statuses(agent.sync.approve(call.id, by="boss", arguments=call.arguments)) == [
        "approved"
    ]


@pytest.mark.parametrize("hook", ["check", "confirm", "key", "approver", "approvals", "summary"])
def test_a_hook_that_crashes_refuses_the_call_and_the_note_says_so(shop, provider, hook):
    provider.by_results({0: calls(("refund", {"order": "A1", "amount": 1}))})
    (call,) = shop.agent(**{hook: fail}).sync.run("Go").calls
    assert call.status == "refused" and f"{hook} hook fail raised RuntimeError" in call.note
    assert "line dropped" not in call.note + call.result


def test_a_charge_by_a_hook_that_refuses_is_in_every_report(shop, provider):
    provider.by_results({0: calls(("refund", {"order": "A1", "amount": 1}))})
    run = shop.agent(check=lambda ctx: bool(ctx.charge("0.5"))).sync.run("Go")
    (total,) = json.loads(toolpost("costs", "--json", "--store", shop.store).stdout)
    assert (run.cost.tools, run.calls[0].cost, total["tool_cost"]) == (0.5, 0.5, "0.5")


def test_approving_a_call_that_no_longer_fits_says_so(shop):
    call = waiting(shop, shop.agent(), 5)
    deployed = shop.agent(effect="idempotent")
    with pytest.raises(ConflictError, match="is refused"):
        deployed.sync.approve(call.id, by="boss")
    assert statuses(deployed.sync.resume(call.run_id)) == ["refused"]
    assert "no longer available" in shop.provider.last.results[0]


def test_a_reordered_required_or_enum_is_no_change(provider, store):
    def agent(order):
        properties = {"a": {"enum": ["x", "y"][::order]}, "b": {"type": "integer"}}
        schema = {"type": "object", "properties": properties, "required": ["a", "b"][::order]}
        made = Tool.from_schema(
            {"name": "act", "parameters": schema}, lambda given: 1, effect="write"
        )
        return Agent(provider.model(), [made], store=store)

    provider.by_results({0: calls(("act", {"a": "x", "b": 1}))})
    run = agent(1).sync.run("Go")
    agent(-1).sync.approve(run.pending[0].id, by="boss")
    assert statuses(agent(-1).sync.resume(run.id)) == ["done"]


def test_a_call_is_judged_by_the_schema_that_its_model_was_shown(provider, store):
    ran = []
    pause = tool(effect="write", name="pause")(lambda: None)

    @tool(effect="read", name="ship")
    def before(speed: Literal["slow", "fast"]): ...

    @tool(effect="read", name="ship")
    def after(speed: Literal["slow", "rocket"]):
        ran.append(speed)

    made = [("ship", {"speed": speed}) for speed in ("rocket", "fast", "slow")]
    provider.by_results({0: calls(("pause", {})), 1: calls(*made)})
    run = Agent(provider.model(), [pause, before], store=store).sync.run("Go")
    deployed = Agent(provider.model(), [pause, after], store=store)
    deployed.sync.approve(run.pending[0].id, by="boss")
    unshown, outgrown, _ = deployed.sync.resume(run.id).calls[1:]
    assert "Invalid arguments" in unshown.result and "has changed" in outgrown.result
    assert ran == ["slow"]
