"""Workers on PostgreSQL."""

import asyncio
import time
from contextlib import ExitStack

from bench.common import HERE, print_table
from support.system import TOOLPOST, Postgres, Process
from toolpost import Agent, Model, Principal, tool
from toolpost.journal.reports import listings
from toolpost.machine.access import Access
from toolpost.runtime.agent import engine_of
from toolpost.runtime.new_runs import new_run

RUNS = 1000


def lookup(order_id: str) -> str:
    return "ok"


def runs_a_second(url, store, workers):
    agent = Agent(Model("m", base_url=url), [tool(effect="write")(lookup)], store=store)
    engine = engine_of(agent)

    async def submit():
        for number in range(RUNS):
            options = {"principal": Principal(f"user-{number % 10}")}
            await engine.submit(new_run(engine.config, "rounds=1", options))

    def left():
        return engine.read_now(listings.unfinished, Access.of_whole_store())["running"].runs

    asyncio.run(submit())
    command = (*TOOLPOST, "worker", HERE / "app.py", "--store", store)
    with ExitStack() as stack:
        for _ in range(workers):
            stack.enter_context(Process(*command, env={"PROVIDER": url}))
        marks, deadline = [], time.monotonic() + 600
        while (count := left()) and time.monotonic() < deadline:
            if count < RUNS * 0.9:  # every worker has started by now
                marks.append((time.perf_counter(), count))
            time.sleep(0.1)
        assert len(agent.sync.runs("done", limit=RUNS)) == RUNS
    (began, most), (ended, fewest) = marks[0], marks[-1]
    return (most - fewest) / (ended - began)


def run(url):
    with Postgres(durable=True) as server:
        rates = [runs_a_second(url, server.database(), workers) for workers in (1, 2)]
    print_table(
        ["On PostgreSQL", "1 worker", "2 workers"],
        [["Runs a second, each with two rounds and a write", *rates]],
    )
