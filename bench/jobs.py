"""What is timed inside a contender's process: python -m bench.jobs JOB CONTENDER URL STORE"""

import asyncio
import json
import os
import statistics
import sys
import time
from dataclasses import replace
from importlib import import_module

from bench import contenders
from bench.common import megabytes
from bench.contenders import Setting, looked_up
from bench.sampling import LOOP, sampled

CHUNKS = 500
AT_ONCE = 32  # a toolpost worker's default
RUNS = 400
ADAPTERS = {"langgraph": "langchain"}


async def time_rounds(loop, rounds, runs=1):
    """Milliseconds for each round, of CPU and by the clock. A run's own costs are shared out."""
    looked_up.clear()
    cpu, wall = time.process_time(), time.perf_counter()
    for _ in range(runs):
        assert await loop.run(f"rounds={rounds}") == "done"
    spent = (time.process_time() - cpu, time.perf_counter() - wall)
    assert len(looked_up) == rounds * runs
    return [seconds / len(looked_up) * 1000 for seconds in spent]


async def time_chunks(loop, count):
    began = time.process_time()
    words = [text or "" async for text in loop.stream(f"chunks={count} pace=0.001")]
    assert len("".join(words)) == count * len("word ")
    return (time.process_time() - began) / count * 1e6


async def plain(build, setting):
    loop = await build(setting)
    await time_rounds(loop, 1)
    figures = {"answered": time.time()}
    await time_rounds(loop, 5, runs=2)
    figures["long"], _ = await time_rounds(loop, 100)
    figures["short"], _ = await time_rounds(loop, 5, runs=10)
    figures["memory"] = megabytes(os.getpid(), "VmHWM")
    await time_chunks(loop, 10)
    figures["chunk"] = await time_chunks(loop, CHUNKS)
    return figures


async def durable(build, setting):
    loop = await build(replace(setting, durable=True))
    await time_rounds(loop, 5, runs=2)
    cpu, wall = await time_rounds(loop, 10, runs=5)
    return {"cpu": cpu, "wall": wall}


async def adapted(build, setting):
    """The framework with its own tool, and with ours as a read and as a write, taken in turn."""
    from toolpost import Agent

    adapter = import_module(f"toolpost.adapters.{ADAPTERS.get(build.__name__, build.__name__)}")
    loops = {"own": await build(setting)}
    for effect in ("read", "write"):
        store = f"{setting.store}-{effect}"
        agent = Agent(None, [contenders.guarded_lookup(effect == "write")], store=f"{store}-ours")
        loops[effect] = await build(replace(setting, store=store, tools=adapter.tools(agent)))
    turns = [
        {name: (await time_rounds(loop, 10))[0] for name, loop in loops.items()} for _ in range(21)
    ][1:]
    figures = {"own": statistics.median(turn["own"] for turn in turns)}
    for effect in ("read", "write"):
        figures[effect] = statistics.median(turn[effect] - turn["own"] for turn in turns)
    return figures


async def profiled(build, setting):
    """toolpost's own round, and the call that an adapter makes."""
    from toolpost import Agent
    from toolpost.adapters.guard import Guard, Place

    loop = await build(setting)
    await time_rounds(loop, 5)
    with sampled(LOOP) as of_round:
        await time_rounds(loop, 100, runs=25)
    guard = Guard(Agent(None, [contenders.guarded_lookup(False)], store=setting.store), None)
    with sampled(LOOP) as of_call:
        for number in range(2500):
            place = Place(str(number // 10), "turn", str(number), "call")
            assert not (await guard.call(None, place, "lookup", {"order_id": "A1"})).is_error
    return {"round": of_round, "call": of_call}


def progress():
    return len(looked_up), time.perf_counter(), time.process_time()


def rate_between(first, last):
    runs, seconds, cpu = (after - before for before, after in zip(first, last, strict=True))
    return {"rate": runs / seconds, "cpu": cpu / runs * 1000}


async def concurrent(build, setting):
    loop = await build(replace(setting, durable=True))

    async def client(runs):
        for _ in range(runs):
            assert await loop.run("rounds=1") == "done"

    await asyncio.gather(*[client(2) for _ in range(AT_ONCE)])
    looked_up.clear()
    began = progress()
    await asyncio.gather(*[client(RUNS // AT_ONCE) for _ in range(AT_ONCE)])
    return rate_between(began, progress())


async def queued(build, setting):
    """Fill the queue, and then start one worker. Its rate is taken once it is warm."""
    fill_and_work = toolpost_worker if build is contenders.toolpost else dbos_worker
    await fill_and_work(build, replace(setting, durable=True))
    times = []
    async with asyncio.timeout(200):
        for count in (RUNS // 5, RUNS):
            while len(looked_up) < count:
                await asyncio.sleep(0.01)
            times.append(progress())
    await asyncio.sleep(1)  # for the last runs to end
    return rate_between(*times)


async def toolpost_worker(build, setting):
    from toolpost import Agent, Model, worker
    from toolpost.runtime.agent import engine_of
    from toolpost.runtime.new_runs import new_run

    model = Model("m", base_url=setting.url, stream=False)
    engine = engine_of(Agent(model, [contenders.guarded_lookup(True)], store=setting.store))
    await asyncio.gather(
        *[engine.submit(new_run(engine.config, "rounds=1", {})) for _ in range(RUNS)]
    )
    setting.closing.callback(asyncio.create_task(worker.work(engine, AT_ONCE)).cancel)


async def dbos_worker(build, setting):
    from dbos import DBOS

    await build(setting)
    for _ in range(RUNS):  # they wait, since the queue is not yet registered
        options = {"queue_name": "runs", "workflow_name": "run"}
        await DBOS.enqueue_workflow_with_options_async(options, "rounds=1")
    assert not looked_up
    # At its default of one look a second, the looking would set the pace.
    await DBOS.register_queue_async("runs", worker_concurrency=AT_ONCE, polling_interval_sec=0.02)


async def main(job, contender, url, store):
    setting = Setting(url, store)
    async with setting.closing:
        print(json.dumps(await globals()[job](getattr(contenders, contender), setting)), flush=True)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
