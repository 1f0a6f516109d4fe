"""One tenant, one receiver or one removal cannot take a process from the rest."""

import asyncio
import threading
import time

import pytest

from support.system import eventually
from toolpost import Agent, Limits, Principal, UsageError, tool
from toolpost.journal import removal
from toolpost.machine.access import Access
from toolpost.runtime.agent import engine_of
from toolpost.runtime.new_runs import new_call
from toolpost.runtime.scheduler import Scheduler
from toolpost.system.threads import Pool
from toolpost.testing import ScriptedModel
from toolpost.tools import execution

NOISY, QUIET = Principal("n", tenant="noisy"), Principal("q", tenant="quiet")


@pytest.fixture
def gate():
    yield (event := threading.Event())
    event.set()


@tool(effect="read")
async def count(numbers: list[int]) -> int:
    """Count them."""
    return len(numbers)


@pytest.mark.parametrize("pool", ["hook_threads", "read_threads"])
async def test_one_tenants_hung_threads_leave_another_its_own(pool, gate, monkeypatch):
    monkeypatch.setattr(execution, pool, Pool(4, each=3))

    def hang(ctx, where):
        return where != pool or ctx.principal == QUIET or gate.wait()

    @tool(effect="read", check=lambda ctx: hang(ctx, "hook_threads"), timeout=0.5)
    def look(ctx: execution.Context) -> bool:
        """Look."""
        return hang(ctx, "read_threads")

    agent = Agent(None, [look], store=":memory:")
    hung = await asyncio.gather(*[agent.call(look, {}, NOISY) for _ in range(8)])
    assert not [call for call in hung if call.status == "done" or "permitted" in call.result]
    assert (await agent.call(look, {}, QUIET)).status == "done"


async def test_a_quiet_tenant_gets_a_place_while_another_holds_all_and_has_more_waiting(store):
    began, may_end = [], asyncio.Event()

    @tool(effect="read")
    async def work(ctx: execution.Context) -> None:
        """Work."""
        began.append(ctx.principal.tenant)
        await may_end.wait()

    agent = Agent(None, [work], store=store)
    engine = engine_of(agent)
    scheduler = Scheduler(engine, places=4)
    for _ in range(20):
        await engine.submit(new_call(engine.config, work, {}, {"principal": NOISY}))
    scheduler.start()
    await asyncio.to_thread(eventually, lambda: len(began) == 4)
    await engine.submit(new_call(engine.config, work, {}, {"principal": QUIET}))
    await asyncio.to_thread(eventually, lambda: "quiet" in began)
    assert began.count("noisy") == 4
    may_end.set()
    await asyncio.to_thread(eventually, lambda: len(agent.sync.runs("done")) == 21)
    await scheduler.stop()


def test_arguments_with_too_many_values_are_refused_unless_the_limit_is_raised():
    arguments = {"numbers": [1] * 20_001}
    with pytest.raises(UsageError, match="more than 20000 values"):
        Agent(None, [count]).sync.call(count, arguments)
    roomy = Agent(None, [count], limits=Limits(argument_values=30_000))
    assert roomy.sync.call(count, arguments).result == "20001"


def test_one_batch_purges_many_turns_and_erasing_takes_several(store, monkeypatch):
    monkeypatch.setattr(removal, "_BATCH", 4)
    agent = Agent(ScriptedModel("Hello.", repeat=True), store=store)
    for number in range(10):
        agent.sync.run(f"Message {number}", principal=QUIET, conversation="ticket")
    assert agent.sync.erase(QUIET) == 10
    assert {run.messages[0].text for run in agent.sync.runs()} == {"[erased]"}
    access, database = Access.of_whole_store(), engine_of(agent).database
    batches = [
        database.write_now(lambda t: removal.purge(t, access, time.time() + 9)) for _ in "abcd"
    ]
    assert batches == [4, 4, 2, 0]


def test_a_hung_receiver_holds_back_no_other_and_gets_all_in_the_end(gate):
    slow, quick = set(), set()
    receivers = [lambda notice: gate.wait() and slow.add(notice.id), lambda n: quick.add(n.id)]
    agent = Agent(None, [count], notify=receivers)
    for _ in range(60):
        agent.sync.call(count, {"numbers": []})
    eventually(lambda: len(quick) == 60)
    assert not slow
    gate.set()
    eventually(lambda: slow == quick)


def test_a_dead_receiver_is_not_offered_every_notice():
    offered, taken = [], set()

    def dead(notice):
        offered.append(notice.id)
        raise ConnectionError

    agent = Agent(None, [count], notify=[dead, lambda notice: taken.add(notice.id)])
    for _ in range(150):
        agent.sync.call(count, {"numbers": []})
    eventually(lambda: len(taken) == 150)
    assert len(offered) < 75
