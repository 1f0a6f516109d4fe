"""Runs with writes on three workers, while two are killed, one is frozen and PostgreSQL crashes.

python tests/chaos.py [RUNS]
"""

import asyncio
import json
import os
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing
from unittest.mock import patch

import psycopg

from apps.bank import effects, make_agent
from support.provider import Provider
from support.system import APPS, TOOLPOST, Postgres, Process, eventually
from support.wire import calls
from toolpost import Principal
from toolpost.runtime.agent import engine_of
from toolpost.runtime.new_runs import new_run

TAKEOVER_SECONDS = 60


async def answer(seen):
    """Run n books and pays n, then asks to pay its neighbour's n too, so keys are contested."""
    await asyncio.sleep(0.2)
    n = int(seen.body["messages"][0]["content"])
    first = calls(("book", {"n": n}), ("look", {"n": n}), ("pay", {"n": n}))
    return {0: first, 3: calls(("pay", {"n": n ^ 1}))}.get(len(seen.exchanges), "Done.")


def chaos(server, count, lease=15):
    store = server.database()

    def query(sql, *values):
        with psycopg.connect(store) as connection:
            return connection.execute(sql, values).fetchall()

    def finished():
        return query("SELECT count(*) FROM toolpost_runs WHERE status <> 'running'")[0][0]

    with ExitStack() as stack:
        provider, folder = (
            stack.enter_context(closing(Provider())),
            stack.enter_context(tempfile.TemporaryDirectory()),
        )
        with psycopg.connect(store) as connection:
            connection.execute("CREATE TABLE books (n INTEGER)")
        shop = {"SHOP": store.replace("postgresql:", "postgresql+psycopg:")}
        stack.enter_context(patch.dict(os.environ, shop))
        all_are_hired = threading.Event()

        async def answer_when_all_are_hired(seen):
            """Or the first worker could finish every run before any fault."""
            while not all_are_hired.is_set():
                await asyncio.sleep(0.1)
            return await answer(seen)

        provider.answer = answer_when_all_are_hired
        env = {
            "PROVIDER": provider.url,
            "STORE": store,
            "FOLDER": folder,
            "LEASE": str(lease),
            "UNATTENDED": "1",
            "PAY_SECONDS": "0.3",
        }

        def hire():
            return stack.enter_context(
                Process(
                    *TOOLPOST,
                    "worker",
                    APPS / "bank.py",
                    "--concurrency",
                    min(32, count // 20),
                    env=env,
                )
            )

        def kill(worker):
            worker.kill()
            worker.wait()
            held = query(
                "SELECT id FROM toolpost_runs WHERE lease_until > date_part('epoch', now())"
            )
            kills.append((time.time(), [id for (id,) in held]))

        async def submit():
            engine = engine_of(make_agent(provider.url, store, folder))
            for n in range(count):
                person = Principal(f"user-{n // 2 % 10}")
                await engine.submit(new_run(engine.config, str(n), {"principal": person}))

        asyncio.run(submit())
        workers = [hire() for _ in range(3)]
        for worker in workers:
            worker.wait_for("Advancing runs")
        all_are_hired.set()
        first, second, third = (worker.popen for worker in workers)
        began, kills = time.time(), []
        steps = [
            lambda: (kill(first), hire()),
            lambda: second.send_signal(signal.SIGSTOP),
            server.restart,
            lambda: (kill(third), hire()),
        ]
        for number, step in enumerate(steps, 1):
            eventually(lambda number=number: finished() >= count * number // 10, 300)
            step()
        time.sleep(lease * 2)
        second.send_signal(signal.SIGCONT)
        eventually(lambda: finished() == count, 600)
        time.sleep(2)  # late results reopen runs that were in doubt
        eventually(lambda: finished() == count, 120)
        return verdict(
            make_agent(provider.url, store, folder).sync.runs(), effects(folder), kills, query
        ) | {"seconds": round(time.time() - began)}


def verdict(runs, paid, kills, query):
    calls = {call.id: call for run in runs for call in run.calls if call.tool == "pay"}
    recorded = {id for id, call in calls.items() if call.status == "done" and not call.repeat_of}
    doubted, real = (
        {id for id, call in calls.items() if call.status == "in_doubt"},
        {id for _, id in paid},
    )
    booked = Counter(n for (n,) in query("SELECT n FROM books"))
    bookings = [run.calls[0] for run in runs]
    waits = []
    for at, held in kills:
        for run_id in held:
            times = [
                json.loads(body)["at"]
                for (body,) in query("SELECT body FROM toolpost_events WHERE run_id = %s", run_id)
            ]
            waits += [
                min(later) - at for later in [[moment for moment in times if moment > at]] if later
            ]
    return {
        "statuses": dict(Counter(run.status for run in runs)),
        "effects": len(paid),
        "doubled": len(paid) - len({n for n, _ in paid}),
        "unaccounted": len(real - recorded - doubted) + len(recorded - real),
        "bookings": len(bookings),
        "not booked exactly once": sum(
            call.status != "done" or booked[call.arguments["n"]] != 1 for call in bookings
        ),
        "bookings tried again": sum(call.attempts > 1 for call in bookings),
        "taken over": len(waits),
        "slowest takeover": round(max(waits, default=0), 1),
    }


def holds(report):
    return (
        report["statuses"].keys() <= {"done", "in_doubt"}
        and report["doubled"] == report["unaccounted"] == 0 < report["effects"]
        and report["not booked exactly once"] == 0
        and report["taken over"] > 0
    )


if __name__ == "__main__":
    with Postgres(durable=True) as postgres:
        result = chaos(postgres, int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
    print(json.dumps(result))
    sys.exit(not (holds(result) and result["slowest takeover"] <= TAKEOVER_SECONDS))
