"""toolpost alone: durable writes, long runs, many runs, and large replies."""

import asyncio
import gc
import statistics
import subprocess
import tempfile
import time
import tracemalloc
from pathlib import Path

from bench.common import HERE, print_table, programs
from support import wire
from toolpost import Agent, Limits, Model, tool
from toolpost.protocols.client_side import PROTOCOLS


def lookup(order_id: str) -> str:
    """Say where an order is."""
    return f"Order {order_id} left the Shanghai center this morning, and should arrive tomorrow."


def make_agent(url, store, effect="read"):
    tools = [tool(effect=effect, confirm=False)(lookup)]
    return Agent(
        Model("m", base_url=url, stream=False),
        tools,
        store=store,
        limits=Limits(rounds=2000, calls=2000),
    )


async def timed(work):
    cpu, wall = time.process_time(), time.perf_counter()
    result = await work
    return result, time.process_time() - cpu, time.perf_counter() - wall


async def long_runs(url, folder):
    for effect in ("read", "write"):
        agent = make_agent(url, folder / f"{effect}.db", effect)
        await agent.run("rounds=2")
        run, cpu, wall = await timed(agent.run("rounds=100"))
        assert run.text == "done"
        yield (
            f"A round with a plain function as a {effect}",
            f"{cpu * 10:.2f} ms CPU, {wall * 10:.2f} ms in all",
        )
    store = folder / "long.db"
    run, cpu, _ = await timed(
        make_agent(url, store).run("rounds=1000", limits=Limits(rounds=1000, calls=1000))
    )
    resumed, _, wall = await timed(
        make_agent(url, store).resume(run.id, limits=Limits(rounds=1001, calls=1000))
    )
    assert (run.status, resumed.text) == ("stopped", "done")
    await asyncio.sleep(1)
    gc.collect()  # closes the store, which folds its log in
    yield (
        "A run of 1,000 rounds",
        f"{cpu:.2f} ms CPU a round, and a store of {store.stat().st_size / 1000:,.0f} KB",
    )
    yield "Resuming it for one more round", f"{wall * 1000:.0f} ms"


async def many_runs(url, folder):
    agent, lags = make_agent(url, folder / "many.db"), []

    async def tick():
        while True:
            began = time.perf_counter()
            await asyncio.sleep(0.01)
            lags.append(time.perf_counter() - began - 0.01)

    async def arrive(number):
        await asyncio.sleep(number / 500)
        return await agent.run("rounds=1 delay=3")

    await agent.run("rounds=1")
    ticking = asyncio.create_task(tick())
    runs, cpu, wall = await timed(asyncio.gather(*map(arrive, range(1000))))
    ticking.cancel()
    assert {run.text for run in runs} == {"done"}
    figures = f"{wall:.1f} s in all (8 s is the least possible), {cpu:.1f} s CPU"
    usual = statistics.quantiles(lags, n=100)[-1]
    lag = f"{usual * 1000:.0f} ms at the 99th percentile, {max(lags) * 1000:.0f} ms at worst"
    yield (
        "1,000 runs at once, begun over 2 s, each with two 3 s replies",
        f"{figures}; event loop lag {lag}",
    )


def read_large(protocol, body):
    reader = PROTOCOLS[protocol].reader()
    for start in range(0, len(body), 16384):
        reader.feed(body[start : start + 16384])
    assert reader.finish()[1].stop == "calls"


def large_replies():
    for protocol in PROTOCOLS:
        figures = []
        for size in (1, 10):
            body = wire.WRITE[protocol](
                wire.calls(("get", {"text": "x" * size * 10**6})), stream=True
            )
            began = time.process_time()
            read_large(protocol, body)
            seconds = time.process_time() - began
            tracemalloc.start()
            read_large(protocol, body)
            figures.append(
                f"{size} MB: {seconds:.2f} s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB"
            )
            tracemalloc.stop()
        yield f"Arguments in 7-byte fragments, on {protocol}", "; ".join(figures)


def help_time():
    times = []
    for _ in range(9):
        began = time.perf_counter()
        subprocess.run([programs() / "toolpost", "--help"], check=True, capture_output=True)
        times.append(time.perf_counter() - began)
    return "`toolpost --help`", f"{statistics.median(times) * 1000:.0f} ms"


def run(url):
    async def rows(folder):
        return [row for job in (long_runs, many_runs) async for row in job(url, folder)]

    with tempfile.TemporaryDirectory(dir=HERE.parent) as folder:
        print_table(
            ["", "Result"], [*asyncio.run(rows(Path(folder))), *large_replies(), help_time()]
        )
