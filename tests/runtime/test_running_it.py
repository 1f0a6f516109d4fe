"""The stop switch, previews, and approvals that are overdue or have expired."""

import sys
import time
from contextlib import ExitStack
from datetime import timedelta

import pytest

from support.system import Process, eventually, toolpost
from toolpost import Agent, ConflictError, Context, ForbiddenError, Principal, UsageError, tool
from toolpost.service import OPERATOR
from toolpost.testing import sandbox

ANA, LI = Principal("ana", tenant="acme"), Principal("li", {"finance"}, "acme")
BOSS, OPS = Principal("bo", {"boss"}, "acme"), Principal("ops", {OPERATOR}, "acme")
DAY = timedelta(days=1)


@tool(effect="read")
def look() -> str:
    """Look."""
    return "seen"


def agent_with(store=None, notify=(), **options):
    @tool(effect="write", approver="finance", **options)
    def pay(n: int) -> str:
        """Pay."""
        return "paid"

    return Agent(None, [look, pay], store=store, notify=notify)


def pay(agent, n=1, who=ANA):
    return agent.sync.call("pay", {"n": n}, who)


def status(agent, call):
    return agent.sync.resume(call.run_id).calls[0].status


def test_new_calls_are_refused_and_held_ones_keep_their_approvals_and_their_time(store, clock):
    agent = agent_with(store)
    waiting, approved, late = (pay(agent, n) for n in range(3))
    agent.sync.approve(approved.id, by=LI)
    agent.sync.disable(by=OPS, reason="Wrong amounts")
    refused = pay(agent_with(store), 4)
    assert (refused.rule, refused.note) == ("disabled", "ops switched it off. Wrong amounts")
    assert agent.sync.call(look, {}, ANA).status == "done"
    assert pay(agent, who=Principal("ana", tenant="globex")).status == "waiting"
    clock.ahead = 3 * 86_400
    agent.sync.approve(waiting.id, by=LI)
    assert [status(agent, call) for call in (waiting, approved, late)] == [
        *["approved"] * 2,
        "waiting",
    ]
    agent.sync.enable(by=OPS)
    assert [status(agent, call) for call in (waiting, approved, late)] == [
        "done",
        "done",
        "waiting",
    ]
    clock.ahead += 86_401
    assert status(agent, late) == "expired"


def test_only_operators_switch_and_a_switch_that_does_nothing_says_so():
    agent = agent_with()
    for by, tenant in ((LI, None), (OPS, "globex")):
        with pytest.raises(ForbiddenError):
            agent.sync.disable("pay", tenant, by=by)
    with pytest.raises(UsageError, match="no tool 'pya'"):
        agent.sync.disable("pya", by="li")
    agent.sync.call(look)
    assert "look is off for every tenant" in toolpost("disable", "look", "--by", "mo").stdout
    assert agent.sync.call(look).status == "refused"
    with pytest.raises(ConflictError, match="mo switched off look for every tenant"):
        agent.sync.enable(look, by=OPS)
    assert "Everything is on" in toolpost("enable", "look", "--by", "jo").stdout
    assert '"enabled_by": "jo"' in toolpost("audit", "--switches", "--json").stdout


CALLER = """
import itertools, sys
from toolpost import Agent, tool
pay = tool(effect="write", confirm=False, name="pay")(lambda: None)
agent = Agent(None, [pay], store=sys.argv[1])
for status, _ in itertools.groupby(agent.sync.call(pay).status for _ in itertools.count()):
    print(status, flush=True)
"""


@pytest.mark.slow
def test_no_call_starts_in_any_of_eight_processes_once_disable_has_returned(store):
    agent = agent_with(store)
    with ExitStack() as stack:
        callers = [
            stack.enter_context(Process(sys.executable, "-c", CALLER, store)) for _ in range(8)
        ]
        for each in callers:
            each.wait_for("done")
        agent.sync.disable("pay", by="li")
        returned = time.time()
        for each in callers:
            each.wait_for("refused")
    assert max(call.started.timestamp() for call in agent.sync.audit() if call.started) < returned


def test_a_preview_is_part_of_what_is_approved(store):
    orders = [{"id": 1, "password": "hunter2hunter2"}]
    agent = agent_with(store, preview=lambda ctx: orders)
    call = pay(agent)
    assert call.preview == [{"id": 1, "password": "[masked]"}]
    agent.sync.approve(call.id, by=LI)
    orders.append({"id": 2})
    (again,) = agent.sync.resume(call.run_id).pending
    assert (len(again.preview), again.earlier_preview) == (2, call.preview)
    assert "Before, it showed" in toolpost("pending", "--store", store).stdout
    agent.sync.approve(call.id, by=LI, version=again.version)
    assert status(agent, call) == "done"
    assert pay(agent_with(store, preview=lambda ctx: 1 / 0), 2).rule == "hook"


def test_an_overdue_call_is_escalated_once(store, clock):
    notices = []
    agent = agent_with(store, [notices.append], expires=4 * DAY, escalate=(DAY, "boss"))
    call = pay(agent)
    with pytest.raises(ForbiddenError):
        agent.sync.approve(call.id, by=BOSS)
    clock.ahead = 3 * 86_400
    agent.sync.approve(call.id, by=BOSS)
    assert status(agent, call) == "done"
    eventually(lambda: len(notices) == 3)
    assert sorted(each.type for each in notices) == ["call.overdue", "call.waiting", "run.ended"]


def test_an_expired_call_is_asked_again_once_by_whoever_could_have_decided_it():
    box = sandbox(agent_with())
    call = pay(box)
    with pytest.raises(ConflictError, match="not expired"):
        box.sync.reopen(call.id, by=LI)
    box.advance(2 * DAY)
    with pytest.raises(ForbiddenError):
        box.sync.reopen(call.id, by=ANA)
    again = box.sync.reopen(call.id, by=LI)
    assert (again.status, again.principal, again.arguments) == ("waiting", "ana", {"n": 1})
    assert box.sync.reopen(call.id, by=LI).id == again.id != call.id


def test_the_command_decides_several_and_answers_for_each():
    agent = agent_with()
    ids = [pay(agent, n).id for n in range(3)]
    agent.sync.deny(ids[1], by=LI)
    done = toolpost("approve", *ids, "--scope", "finance", "--reason", "Fine", expect=1)
    assert (done.stdout.count("Approved."), f"{ids[1]} was already denied" in done.stderr) == (
        2,
        True,
    )
    assert '"Fine"' in toolpost("show", ids[2]).stdout


def test_a_preview_whose_members_come_in_another_order_is_the_same():
    orders = iter([{"before": 1, "after": 2}, {"after": 2, "before": 1}])
    agent = agent_with(preview=lambda ctx: next(orders))
    agent.sync.approve((call := pay(agent)).id, by=LI)
    assert status(agent, call) == "done"


def test_a_switch_stops_the_time_to_escalation_too():
    agent = sandbox(agent_with(escalate=(DAY / 4, "boss")))
    call = pay(agent)
    agent.sync.disable(by=OPS)
    agent.advance(DAY)
    agent.sync.enable(by=OPS)
    assert agent.sync.resume(call.run_id).calls[0].escalated_to is None
    agent.advance(DAY / 3)
    assert agent.sync.resume(call.run_id).calls[0].escalated_to == "boss"


def test_an_expired_call_is_not_asked_again_while_its_tool_is_off():
    agent = sandbox(agent_with())
    call = pay(agent)
    agent.advance(2 * DAY)
    agent.sync.disable("pay", by=OPS)
    with pytest.raises(ConflictError, match="switched off"):
        agent.sync.reopen(call.id, by=LI)
    agent.sync.enable("pay", by=OPS)
    assert agent.sync.reopen(call.id, by=LI).status == "waiting"


def test_a_switch_and_the_audit_follow_a_tool_through_a_rename(store):
    old, new = agent_with(store), agent_with(store, name="pay_out", formerly=["pay"])
    waiting = pay(old)
    old.sync.disable("pay", by=OPS)
    new.sync.enable("pay_out", by=OPS)
    new.sync.disable("pay_out", by=OPS)
    assert pay(agent_with(store), 3).rule == "disabled"
    new.sync.enable("pay", by=OPS)
    assert new.sync.call("pay_out", {"n": 2}, ANA).status == "waiting"
    toolpost("disable", "pay_out", "--store", store)
    assert new.sync.get(waiting.run_id).calls[0].switched_off
    listed = toolpost("audit", "--tool", "pay_out", "--format", "jsonl", "--store", store).stdout
    assert len(listed.splitlines()) == 3


def test_one_agents_rename_does_not_reach_anothers_tool(store):
    @tool(effect="write", confirm=False, name="pay")
    def theirs(n: int) -> None: ...

    other = Agent(None, [theirs], store=store, name="other")
    agent_with(store, name="pay_out", formerly=["pay"]).sync.call("pay_out", {"n": 1}, ANA)
    toolpost("disable", "pay_out", "--store", store)
    assert pay(other).status == "done"
    other.sync.disable("pay", by="li")
    toolpost("enable", "pay_out", "--store", store)
    assert pay(other, 2).rule == "disabled"
    listed = toolpost("audit", "--tool", "pay_out", "--format", "jsonl", "--store", store).stdout
    assert len(listed.splitlines()) == 1


def test_an_action_that_is_switched_off_while_it_pauses_takes_no_further_step():
    made = []

    @tool(effect="write", confirm=False, undo=lambda ctx: made.append("released"))
    def reserve(ctx: Context) -> str:
        return ctx.defer()

    @tool(effect="write", confirm=False)
    def charge() -> None:
        made.append("charged")

    @tool(effect="write", confirm=False, steps=[reserve, charge])
    def exchange(ctx: Context) -> None:
        ctx.step(reserve)
        ctx.step(charge)

    agent = Agent(None, [exchange])
    call = agent.sync.call(exchange)
    agent.sync.disable(exchange, by="li")
    agent.sync.complete(f"{call.id}_s1", result="Held.", by="bank")
    assert (status(agent, call), made) == ("failed", ["released"])
