"""Doubt, repeats and keys, on both databases."""

import asyncio
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from support.provider import Raw, error
from support.shop import LOOKUP, REFUND, by_order, fail, statuses
from support.system import eventually
from support.wire import calls
from toolpost import Agent, ConflictError, Limits, Principal, ToolError, tool
from toolpost.journal.runs.append import amend
from toolpost.machine import events
from toolpost.runtime.steps import admit


def decline(ctx):
    raise ToolError("card declined")


def test_a_write_that_raises_is_in_doubt_until_a_person_settles_it(shop, provider):
    agent = shop.agent(fail)
    run = shop.approved(agent)
    assert (run.status, agent.sync.resume(run.id).status, len(provider.requests)) == (
        "in_doubt",
        "in_doubt",
        1,
    )
    agent.sync.settle(run.pending[0].id, happened=True, result={"id": "r1"}, by="boss")
    with pytest.raises(ConflictError):
        agent.sync.settle(run.pending[0].id, happened=False, by="boss")
    assert (agent.sync.resume(run.id).status, provider.last.results, len(shop.paid)) == (
        "done",
        ['{"id":"r1"}'],
        1,
    )


def test_after_did_not_happen_another_try_needs_a_new_confirmation(shop, provider):
    agent = shop.agent(fail, key=by_order)
    run = shop.approved(agent)
    agent.sync.settle(run.pending[0].id, happened=False, by="boss")
    provider.script(calls(REFUND))
    assert statuses(agent.sync.resume(run.id)) == ["failed", "waiting"]
    assert "did not happen" in provider.last.results[0]


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (True, "done"),
        ({"id": 1}, "done"),
        (False, "failed"),
        (None, "in_doubt"),
        ("no", "in_doubt"),
        ({}, "in_doubt"),
        (fail, "in_doubt"),
    ],
)
def test_reconcile_decides_only_when_it_knows(shop, answer, status):
    keys = []

    def body(ctx):
        keys.append(ctx.idempotency_key)
        fail(ctx)

    def reconcile(ctx):
        keys.append(ctx.idempotency_key)
        return answer(ctx) if callable(answer) else answer

    assert statuses(shop.approved(shop.agent(body, reconcile=reconcile))) == [status]
    assert (len(shop.paid), len(keys), len(set(keys))) == (1, 2, 1)


def test_a_timed_out_write_cannot_be_called_not_happened_and_its_late_result_settles_it(
    shop, provider
):
    gate = threading.Event()
    agent = shop.agent(lambda ctx: gate.wait() and "late", timeout=0.2, reconcile=lambda ctx: False)
    run = shop.approved(agent)
    assert run.status == "in_doubt"
    with pytest.raises(ConflictError, match="still running"):
        shop.agent().sync.settle(run.pending[0].id, happened=False, by="boss")
    gate.set()
    eventually(lambda: agent.sync.get(run.id).status == "running")
    assert (agent.sync.resume(run.id).status, provider.last.results) == ("done", ["late"])


def test_a_late_result_that_contradicts_a_settlement_is_flagged(shop):
    gate = threading.Event()
    agent = shop.agent(lambda ctx: gate.wait() and decline(ctx), timeout=0.2)
    run = shop.approved(agent)
    agent.sync.settle(run.pending[0].id, happened=True, by="boss")
    told = agent.sync.resume(run.id).messages
    gate.set()
    eventually(lambda: "contradicts" in agent.sync.get(run.id).calls[0].note)
    assert agent.sync.get(run.id).messages == told


def test_in_doubt_outranks_stopped_and_cancelled(shop, provider):
    gate = threading.Event()
    provider.script(calls(REFUND, LOOKUP))
    agent = shop.agent(lambda ctx: gate.wait(), confirm=False)
    run = agent.sync.run("Go", limits=Limits(seconds=3))
    assert (run.status, agent.sync.cancel(run.id).status) == ("in_doubt", "in_doubt")
    gate.set()
    eventually(lambda: agent.sync.get(run.id).status == "cancelled")
    assert statuses(agent.sync.get(run.id)) == ["done", "skipped"]


@pytest.mark.parametrize(
    ("outcomes", "status"),
    [
        ([fail, fail, str], "done"),
        ([fail, fail, fail], "in_doubt"),
        ([fail, decline], "in_doubt"),
        ([decline], "failed"),
    ],
)
def test_an_idempotent_call_is_tried_a_bounded_number_of_times_under_one_key(
    shop, outcomes, status
):
    keys = []

    def body(ctx):
        keys.append(ctx.idempotency_key)
        return outcomes[len(keys) - 1](ctx)

    assert statuses(shop.approved(shop.agent(body, effect="idempotent"))) == [status]
    assert (len(keys), len(set(keys))) == (len(outcomes), 1)


def test_a_write_whose_result_cannot_be_serialised_still_happened(shop):
    (call,) = shop.approved(shop.agent(lambda ctx: object())).calls
    assert (call.status, "happened" in call.result) == ("done", True)


def test_the_same_write_in_one_run_is_a_repeat_by_value(shop, provider):
    same = [
        ("refund", f'{{"amount": {amount}, "order": "A1"}}') for amount in ("5", "5.0", '"5.00"')
    ]
    provider.script(calls(*same[:2]), calls(same[2]), "Done.")
    agent = shop.agent()
    run = agent.sync.run("Go")
    (call,) = run.pending
    agent.sync.approve(call.id, by="boss")
    done = agent.sync.resume(run.id)
    assert ([each.repeat_of for each in done.calls], len(shop.paid)) == (
        [None, call.id, call.id],
        1,
    )
    assert all("Repeat" in result and "paid" in result for result in provider.last.results[1:])


def test_repeat_allow_opts_out(shop):
    shop.approved(shop.agent(repeat="allow"), REFUND, REFUND)
    assert len(shop.paid) == 2


def test_a_denied_action_stays_denied_in_its_run(shop, provider):
    agent = shop.agent(key=by_order)
    run = shop.waiting(agent, REFUND, REFUND)
    agent.sync.deny(run.pending[0].id, by="boss")
    provider.script(calls(REFUND), calls(("refund", {"order": "A1", "amount": 1})))
    assert statuses(agent.sync.resume(run.id)) == ["denied", "denied", "denied", "waiting"]


def test_the_same_write_in_a_later_turn_always_asks_and_shows_the_earlier_one(shop, provider):
    agent = shop.agent(confirm=False)
    provider.script(calls(REFUND), "Done.", "Hello.", calls(REFUND))
    first = agent.sync.run("Refund")
    (call,) = agent.sync.run("Again", after=agent.sync.run("Hi", after=first)).pending
    assert call.repeat_of == first.calls[0].id and "paid" in call.note
    assert len(shop.paid) == 1


def test_a_key_holds_across_runs_and_tells_other_principals_little(shop, provider):
    agent, owner = shop.agent(key=by_order), Principal("owner")
    first = shop.approved(agent, principal=owner)
    provider.by_results({0: calls(("refund", {"order": "A1", "amount": 9}))})
    (again,), (other,) = agent.sync.run("Go", principal=owner).calls, agent.sync.run("Go").calls
    assert (
        again.repeat_of == first.calls[0].id
        and '"amount":"5"' in again.result
        and "paid" in again.result
    )
    assert other.result == (
        "Not run: this can be done only once, and it was already done with other arguments."
    )
    assert statuses(
        shop.agent(key=by_order, check=lambda ctx: False).sync.run("Go", principal=owner)
    ) == ["refused"]
    assert len(shop.paid) == 1


def test_a_tool_error_leaves_the_key_free(shop):
    assert statuses(shop.approved(shop.agent(decline, key=by_order))) == ["failed"]
    assert shop.approved(shop.agent(key=by_order)).calls[0].result == "paid"


def test_a_key_is_held_while_its_call_runs_or_is_in_doubt(shop, provider, monkeypatch):
    monkeypatch.setattr(admit, "RIVAL_WAIT_SECONDS", 0.1)
    gate = threading.Event()
    agent = shop.agent(lambda ctx: gate.wait() and fail(ctx), key=by_order, confirm=False)
    provider.by_results({0: calls(REFUND)})
    with ThreadPoolExecutor() as pool:
        first = pool.submit(agent.sync.run, "Go")
        eventually(lambda: shop.paid)
        while_running = agent.sync.run("Go")
        gate.set()
    assert first.result().status == "in_doubt"
    for run in (while_running, agent.sync.run("Go")):
        assert (statuses(run), "Do not try again" in run.calls[0].result) == (["refused"], True)
    assert len(shop.paid) == 1


def test_a_start_key_gives_one_run_for_each_principal(shop, provider):
    agent = shop.agent()
    with ThreadPoolExecutor(6) as pool:
        runs = list(pool.map(lambda _: agent.sync.run("Go", key="k"), range(6)))
    assert (len({run.id for run in runs}), {run.text for run in runs}, len(provider.requests)) == (
        1,
        {"Done."},
        1,
    )
    assert agent.sync.run("Go", key="k", principal=Principal("other")).id != runs[0].id
    with pytest.raises(ConflictError, match="another prompt"):
        agent.sync.run("Stop", key="k")


async def test_cancelling_the_task_lets_a_started_write_finish(provider, store):
    started, finish = asyncio.Event(), asyncio.Event()

    @tool(effect="write", confirm=False)
    async def pay():
        started.set()
        await finish.wait()
        return "paid"

    provider.script(calls(("pay", {})), "Done.")
    agent = Agent(provider.model(), [pay], store=store)
    task = asyncio.create_task(agent.run("Go"))
    await started.wait()
    task.cancel()
    await asyncio.sleep(0.05)
    finish.set()
    with pytest.raises(asyncio.CancelledError):
        await task
    (run,) = await agent.runs()
    assert (run.status, statuses(run), len(provider.requests)) == ("running", ["done"], 1)
    assert (await agent.resume(run.id)).text == "Done."


def test_closing_a_stream_closes_the_request_and_it_still_counts(shop, provider):
    provider.script(Raw(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\n', then="hang"), "Done.")
    agent = shop.agent()
    stream = agent.sync.stream("Go")
    next(stream)
    stream.close()
    assert provider.last.left.wait(30)
    run = agent.sync.resume(agent.sync.runs()[0].id)
    assert (run.text, run.usage.total_tokens) == ("Done.", None)


def test_a_cancel_from_elsewhere_closes_the_request(shop, provider):
    provider.script(Raw(then="hang"))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(shop.agent().sync.run, "Go")
        eventually(lambda: provider.requests)
        shop.agent().sync.cancel(shop.agent().sync.runs()[0].id)
    assert (running.result().status, provider.last.left.wait(30)) == ("cancelled", True)


def test_a_cancel_during_a_write_keeps_its_result_and_stops_the_next(shop, provider):
    other = shop.agent()
    provider.script(calls(REFUND, ("refund", {"order": "B2", "amount": 1})))
    run = shop.agent(lambda ctx: other.sync.cancel(ctx.run_id).status, confirm=False).sync.run("Go")
    assert (run.status, statuses(run), run.calls[0].result) == (
        "cancelled",
        ["done", "skipped"],
        "in_doubt",
    )


def test_tool_costs_are_kept_apart_and_repeats_are_free(shop):
    run = shop.approved(shop.agent(lambda ctx: ctx.charge(0.1), cost="0.2"), REFUND, REFUND)
    assert ([call.cost for call in run.calls], run.cost.tools, run.cost.model) == (
        [Decimal("0.3"), 0],
        Decimal("0.3"),
        None,
    )


def test_the_same_write_on_another_branch_of_a_conversation_asks_too(shop, provider):
    agent = shop.agent(confirm=False)
    provider.script(error(500), calls(REFUND), "Done.", calls(REFUND))
    failed = agent.sync.run("Refund")
    agent.sync.run("Try again", after=failed)
    assert [
        run.status
        for run in (agent.sync.run("Once more", after=failed), agent.sync.resume(failed.id))
    ] == ["waiting"] * 2
    assert len(shop.paid) == 1


@pytest.mark.parametrize("key", [lambda ctx: object(), lambda ctx: "\ud800"])
def test_a_key_that_cannot_be_compared_refuses_the_call(shop, provider, key):
    provider.script(calls(REFUND), "Done.")
    assert (statuses(shop.agent(key=key, confirm=False).sync.run("Go")), shop.paid) == (
        ["refused"],
        [],
    )


def test_a_cancel_ends_a_slow_hook_and_a_slow_reconcile_still_settles(shop, provider):
    other, checks, known = shop.agent(), [], []

    def check(ctx):
        checks.append(other.sync.cancel(ctx.run_id))
        time.sleep(30)

    provider.script(calls(REFUND))
    assert (shop.agent(check=check).sync.run("Go").status, len(checks)) == ("cancelled", 1)
    agent = shop.agent(
        fail, reconcile=lambda ctx: (time.sleep(1.5) or True) if known else sys.exit()
    )
    run = agent.sync.cancel(shop.approved(agent).id)
    known.append(True)
    assert statuses(agent.sync.resume(run.id)) == ["done"]


def test_the_model_is_sent_what_the_journal_holds_after_a_conflict(shop, provider):
    checks = []

    def check(ctx):
        checks.append(ctx)
        if len(checks) == 1:  # something else is appended while the first check fails
            agent._engine.database.write_now(
                lambda t: amend(t, ctx.run_id, lambda _: [events.Charged(ctx.call_id, 1)])
            )
        return len(checks) > 1

    provider.script(calls(REFUND), "Done.")
    agent = shop.agent(check=check, confirm=False)
    assert (agent.sync.run("Go").calls[0].result, provider.last.results) == ("paid", ["paid"])
