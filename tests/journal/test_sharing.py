"""What one store's users must not cost each other: connections, threads, locks and damage."""

import asyncio
import threading
from contextlib import closing

import pytest

from support.faults import Relay, connect
from support.shop import REFUND, Shop, anything
from support.system import eventually
from support.wire import calls
from toolpost import Agent, StoreError, tool
from toolpost.journal.reports import listings
from toolpost.machine.access import Access
from toolpost.runtime.agent import engine_of
from toolpost.runtime.steps import execute
from toolpost.system.threads import Pool
from toolpost.tools import execution


async def keep_fifteen_agents_busy(store):
    ran = []
    agents = [Agent(None, anything(["look"], ran), name=f"a{n}", store=store) for n in range(15)]
    await asyncio.gather(*[agent.call("look") for agent in agents for _ in range(4)])
    assert len(ran) == 60


async def test_fifteen_agents_share_one_pool(postgres):
    with closing(Relay(postgres.database())) as relay:
        await keep_fifteen_agents_busy(relay.url)
        assert len(relay.clients) <= 13


async def test_fifteen_agents_share_one_file():
    await keep_fifteen_agents_busy("runs.db")


async def test_a_write_waits_for_a_thread_before_it_is_started(store, monkeypatch):
    threads = Pool(2)
    monkeypatch.setattr(execution, "write_threads", threads)
    monkeypatch.setattr(execute, "write_threads", threads)
    began, may_finish = [], threading.Event()

    @tool(effect="write", confirm=False)
    def pay(n: int) -> None:
        """Pay."""
        began.append(n)
        may_finish.wait(60)

    def statuses():
        return sorted(run.calls[0].status for run in agent.sync.runs())

    agent = Agent(None, [pay], store=store)
    paying = asyncio.gather(*[agent.call(pay, {"n": n}) for n in range(5)])
    await asyncio.to_thread(eventually, lambda: len(began) == 2 and len(statuses()) == 5)
    await asyncio.sleep(0.3)
    assert statuses() == ["queued"] * 3 + ["running"] * 2
    may_finish.set()
    assert {call.status for call in await paying} == {"done"}


def test_a_new_process_reads_a_file_while_another_holds_its_write_lock(provider):
    shop = Shop(provider, "runs.db")
    run = shop.waiting(shop.agent())
    with connect("runs.db") as writer:
        writer.execute("BEGIN IMMEDIATE")
        assert [each.id for each in shop.agent().sync.runs()] == [run.id]


def test_a_damaged_run_hides_no_other_and_is_not_quoted(shop, caplog):
    agent = shop.agent()
    shop.provider.by_results({0: calls(REFUND)})
    damaged, whole = (agent.sync.run(prompt) for prompt in ("My private words", "Hello"))
    with connect(shop.store) as connection:
        cut_short = "body = substr(body, 1, length(body) - 9)"
        connection.execute(
            f"UPDATE toolpost_events SET {cut_short} WHERE run_id = '{damaged.id}' AND seq = 1"
        )
    inbox = engine_of(agent).read_now(listings.pending, Access.of_whole_store())
    assert [call.id for _, call in inbox.items] == [whole.pending[0].id]
    with pytest.raises(StoreError, match=damaged.id) as raised:
        agent.sync.get(damaged.id)
    assert "private" not in f"{raised.value} {raised.value.__context__!r} {caplog.text}"


def test_turns_share_one_stored_list_of_tools(provider, store):
    agent = Agent(provider.model(), anything([f"look_{n}" for n in range(20)], []), store=store)
    run = None
    for _ in range(4):
        run = agent.sync.run("Hello", after=run)
    with connect(store) as connection:
        sql = "SELECT count(*) FROM toolpost_{} WHERE body LIKE '%look_19%'"
        counts = [connection.execute(sql.format(t)).fetchone()[0] for t in ("toolsets", "events")]
    assert counts == [1, 0]
