import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from apps.exchange import ANA, FORWARD, LI, Market
from support.system import APPS, eventually, toolpost
from toolpost import (
    Agent,
    ConflictError,
    Context,
    ForbiddenError,
    Principal,
    ToolError,
    UsageError,
    tool,
)
from toolpost.diagnose.check import review
from toolpost.runtime.agent import engine_of
from toolpost.testing import ScriptedModel, call

BACK = ["reserve", "charge", "refund", "release-S"]
NO = ToolError("No.")


def approved(agent, order="A"):
    waiting = agent.sync.call("exchange", {"order": order}, ANA)
    assert waiting.step_tools == FORWARD
    return agent.sync.approve(waiting.id, by=LI).id


def statuses(run):
    return [(each.tool, each.status) for each in run.calls]


def test_one_approval_covers_the_steps_and_the_model_gets_one_result(store):
    market, model = Market(), ScriptedModel(call("exchange", order="A"), "Done.")
    agent = market.agent(store, model)
    run = agent.sync.resume(agent.sync.approve(agent.sync.run("Go").pending[0].id, by=LI).id)
    assert (run.status, market.effects, market.function_runs) == ("done", FORWARD, 1)
    assert [each.parent for each in run.calls] == [None, *[run.calls[0].id] * 3]
    assert [m["content"] for m in model.requests[1]["messages"] if m["role"] == "tool"] == [
        '["17","Labelled."]'
    ]
    assert [each["function"]["name"] for each in model.requests[0]["tools"]] == ["exchange"]
    assert agent.sync.call("charge", {"order": "B", "amount": 1}).status == "refused"


def test_a_failed_step_undoes_those_before_it_last_first_and_frees_the_key(store):
    market = Market(failing={"label": NO})
    agent = market.agent(store)
    action = agent.sync.resume(approved(agent)).calls[0]
    assert (action.status, market.effects) == ("failed", BACK)
    assert "label is failed" in action.result and "undone: reserve, charge." in action.result
    market.failing.clear()
    assert agent.sync.resume(approved(agent)).calls[0].status == "done"


@pytest.mark.parametrize("error", [NO, TimeoutError()])
def test_an_undo_that_fails_or_is_in_doubt_goes_to_a_person(store, error):
    market, notices = Market(failing={"label": NO, "refund": error}), []
    agent = market.agent(store, notify=[notices.append])
    run = agent.sync.resume(approved(agent))
    assert (run.status, market.effects) == ("in_doubt", ["reserve", "charge"])
    eventually(lambda: "call.in_doubt" in [each.type for each in notices])
    if error is not NO:
        assert run.pending[0].undoes == run.calls[2].id
        agent.sync.settle(run.pending[0].id, happened=False, by=LI)
        run = agent.sync.resume(run.id)
    assert "These steps stand: reserve, charge." in run.pending[0].note
    del market.failing["refund"]
    run = agent.sync.undo(run.calls[0].id, by=LI)
    assert (run.status, run.calls[0].status, market.effects) == ("done", "failed", BACK)


@pytest.mark.parametrize("ending", ["approve", "deny", "cancel", "other steps"])
def test_a_step_that_needs_another_approver_holds_no_process(store, ending):
    market = Market()
    agent = market.agent(store, charging={"approver": "finance"})
    run = agent.sync.resume(approved(agent))
    (step,) = run.pending
    assert (run.status, step.tool, market.effects) == ("waiting", "charge", ["reserve"])
    if ending == "cancel":
        assert agent.sync.cancel(run.id).status == "cancelled"
    else:
        market.failing = {"sku": "T"} if ending == "other steps" else {}
        (agent.sync.deny if ending == "deny" else agent.sync.approve)(step.id, by=LI)
    undone = ("failed", ["reserve", "release-S"])
    expected = {"approve": ("done", FORWARD), "other steps": ("in_doubt", FORWARD[:2])}
    assert (agent.sync.resume(run.id).calls[0].status, market.effects) == expected.get(
        ending, undone
    )


def test_a_done_action_is_undone_once_by_whoever_may_release(store):
    market = Market()
    agent = market.agent(store)
    action = agent.sync.resume(approved(agent)).calls[0]
    with pytest.raises(ForbiddenError):
        agent.sync.undo(action.id, by=ANA)
    for _ in range(2):
        run = agent.sync.undo(action.id, by=LI, reason="A mistake")
    assert market.effects == [*FORWARD, "void", "refund", "release-S"]
    assert (run.status, run.calls[0].status, run.calls[0].undone_by) == ("done", "undone", "li")
    with pytest.raises(ConflictError, match="already undone"):
        agent.sync.undo(action.id, by=Principal("mo", {"support"}))
    assert '"used": "0"' in toolpost("quotas", "--json", "--store", store).stdout
    again = agent.sync.resume(approved(agent)).calls[0]
    assert (again.status, again.repeat_of) == ("done", None)
    assert again.idempotency_key != action.idempotency_key


async def test_equal_steps_are_both_meant_and_a_repeat_is_not_undone():
    log = []

    def step(name, **options):
        def function() -> dict:
            log.append(name)
            return {"id": len(log)}

        undo = {"undo": lambda ctx: log.append(f"un{name}")}
        return tool(effect="write", name=name, confirm=False, **undo, **options)(function)

    once, twice = step("once", key=lambda ctx: "k"), step("twice")

    @tool(effect="write", steps=[once, twice], confirm=False)
    async def both(ctx: Context) -> None:
        log.append([await ctx.step(each) for each in (once, twice, twice)])
        raise ToolError("No.")

    agent = Agent(None, [once, both])
    await agent.call(once)
    assert (await agent.call(both)).status == "failed"
    assert log == ["once", "twice", "twice", [{"id": n} for n in (1, 2, 3)], "untwice", "untwice"]


def test_misuse_is_named_and_check_finds_a_step_with_no_undo():
    first, last = (tool(effect="write", name=name)(lambda: None) for name in ("first", "last"))

    def function(ctx: Context) -> None:
        ctx.step("other")

    action = tool(effect="write", steps=[first, last], confirm=False)(function)
    agent = Agent(None, [action])
    assert "other is not among the steps" in agent.sync.call(action).note
    assert ["first" in f.problem for f in review(engine_of(agent).config) if f.kind == "undo"] == [
        True
    ]
    with pytest.raises(UsageError, match="cannot nest"):
        tool(effect="write", steps=[action])(function)
    with pytest.raises(UsageError, match="steps="):
        function(Context())


def test_a_run_says_when_one_write_stands_and_a_later_one_failed():
    market, notices = Market(failing={"b": NO}), []
    tools = [tool(effect="write", name=n, confirm=False)(partial(market.do, n, None)) for n in "ab"]
    agent = Agent(ScriptedModel(call("a"), call("b"), "Done."), tools, notify=[notices.append])
    run = agent.sync.run("Go")
    assert eventually(lambda: notices)[0].partly_done
    assert "partly done" in toolpost("show", run.id).stdout


@pytest.mark.slow
@pytest.mark.parametrize("failing", ["nothing", "label"])
def test_a_kill_at_every_boundary_repeats_no_step_and_no_undo(store, failing):
    def survives(point):
        number, side = point
        market = Market(f"effects-{number}-{side}.txt", {failing: NO})
        agent = market.agent(store)
        person = Principal("ana", tenant=f"{number} {side}")
        waiting = agent.sync.call("exchange", {"order": "A"}, person)
        agent.sync.approve(waiting.id, by=Principal("li", {"support"}, person.tenant))
        arguments = [store, market.path, waiting.run_id, failing, str(number), side]
        code = subprocess.run([sys.executable, APPS / "exchange.py", *arguments]).returncode
        run, whole = agent.sync.resume(waiting.run_id), FORWARD if failing == "nothing" else BACK
        assert market.effects == whole[: len(market.effects)]
        if run.status == "in_doubt":
            (doubted,) = run.pending
            assert doubted.parent or doubted.undoes, statuses(run)
        else:
            assert market.effects == whole, statuses(run)
        return code == 0

    with ThreadPoolExecutor(4) as pool:
        for start in itertools.count(1, 2):
            points = itertools.product((start, start + 1), ("before", "after"))
            if all(list(pool.map(survives, points))):
                break
    assert start > 6


@pytest.mark.parametrize(("orders", "expected"), [("ABC", True), ("ABB", False), ("AX", True)])
def test_only_another_try_at_the_same_write_makes_up_for_one_that_failed(orders, expected):
    failing = {"B"}

    @tool(effect="write", confirm=False, check=lambda ctx: ctx.arguments["order"] != "X")
    def refund(order: str) -> None:
        if order in failing:
            failing.clear()
            raise NO

    model = ScriptedModel(*[call("refund", order=order) for order in orders], "Done.")
    assert Agent(model, [refund]).sync.run("Go").partly_done is expected


def test_whoever_approves_another_try_at_a_half_done_action_is_warned(store):
    market = Market(failing={"label": NO, "refund": NO})
    agent = market.agent(store)
    first = agent.sync.resume(approved(agent)).calls[0]
    assert agent.sync.settle(first.id, happened=False, by=LI).partly_done
    again = agent.sync.call("exchange", {"order": "A"}, ANA)
    assert (again.status, again.repeat_of) == ("waiting", first.id)
    assert "left half done" in again.note
    agent.sync.cancel(again.run_id)
    for step in agent.sync.get(first.run_id).calls[1:3]:
        agent.sync.release(step.id, by=LI)
    assert agent.sync.call("exchange", {"order": "A"}, ANA).note is None


def test_an_action_and_an_undo_get_a_long_result_whole_and_pass_no_mask_on():
    undone = []

    @tool(effect="write", confirm=False, undo=lambda ctx: undone.append(len(ctx.result["text"])))
    def reserve(secret: str = "") -> dict:
        return {"text": "x" * 50_000, "client_secret": "pi_1_secret_2"}

    @tool(effect="write", confirm=False, steps=[reserve])
    def exchange(ctx: Context) -> None:
        ctx.step(reserve, secret=ctx.step(reserve)["client_secret"])

    made = Agent(None, [exchange]).sync.call(exchange)
    assert (made.status, undone) == ("failed", [50_000])
    assert "was masked" in made.note


@pytest.mark.parametrize("how", ["reconcile", "complete", "settle", "correction"])
def test_an_undo_gets_a_long_result_whole_however_it_came(store, how):
    long, undone = {"text": "x" * 50_000}, []
    hooks = {"reconcile": lambda ctx: long} if how == "reconcile" else {}

    @tool(effect="write", confirm=False, undo=lambda ctx: undone.append(ctx.result), **hooks)
    def reserve(ctx: Context) -> dict:
        if how == "complete":
            return ctx.defer()
        raise ConnectionError

    agent = Agent(None, [reserve], store=store).sync
    made = agent.call(reserve)
    if how == "correction":
        agent.settle(made.id, happened=False, by="li")
    if how == "complete":
        agent.complete(made.id, result=long, by="li")
    elif how != "reconcile":
        agent.settle(made.id, happened=True, result=long, by="li")
    assert len(agent.resume(made.run_id).calls[0].result) < 50_000
    agent.resume(agent.undo(made.id, by="li").id)
    assert undone == [long]


@pytest.mark.parametrize("how", ["undo", "release"])
def test_the_next_turn_alone_tells_the_model_that_a_call_was_reversed(store, how):
    @tool(effect="write", confirm=False, undo=lambda ctx: None)
    def refund() -> None: ...

    model = ScriptedModel(call("refund"), *["Done."] * 4)
    agent = Agent(model, [refund], store=store)
    paid = agent.sync.run("Go", conversation="c").calls[0]
    agent.sync.run("Thanks", conversation="c")
    getattr(agent.sync, how)(paid.id, by="li")
    for prompt in ("And now?", "Really?"):
        agent.sync.run(prompt, conversation="c")
    assert [str(request).count("undone") for request in model.requests] == [0, 0, 0, 1, 1]


def test_the_model_is_told_nothing_of_a_released_actions_steps():
    model = ScriptedModel(call("exchange", order="A"), "Done.", "Yes.")
    agent = Market().agent(None, model)
    action = agent.sync.run("Go", conversation="c").pending[0]
    agent.sync.resume(agent.sync.approve(action.id, by=LI).id)
    agent.sync.release(action.id, by=LI)
    agent.sync.run("And now?", conversation="c")
    assert str(model.requests[-1]).count("has since been undone") == 1
