"""How long a quiet tenant's turn takes, alone and then beside each kind of bad neighbour."""

import statistics
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import httpx2

from bench.common import HERE, print_table, target
from support.mcp_peer import Peer
from support.system import TOOLPOST, Postgres, Process, eventually, free_port
from toolpost import Agent, tool
from toolpost.runtime.agent import engine_of

NOISE = {
    "A tenant at all its limits": "slow",
    "Hung hooks": "unchecked",
    "A hung MCP server": "act",
    "A dead webhook": "look",
    "A large purge": None,
}
PEOPLE = {"quiet": "quiet", "n0": "noisy", "n1": "noisy", "n2": "noisy"}
TURNS = 30
OLD_RUNS = 3000


def start(http, person, prompt):
    headers = {"authorization": f"Bearer token-of-{person}"}
    return http.post("/runs", json={"prompt": prompt}, headers=headers).json()["id"], headers


def turn_seconds(http):
    """The median, from the request to the end of its event stream."""
    times = []
    for _ in range(TURNS):
        began = time.monotonic()
        run_id, headers = start(http, "quiet", "look")
        assert '"status":"done"' in http.get(f"/runs/{run_id}/events", headers=headers).text
        times.append(time.monotonic() - began)
    return statistics.median(times)


def fill(store):
    agent = Agent(None, [tool(effect="read", name="look")(lambda: 1)], store=store)
    for _ in range(OLD_RUNS):
        agent.sync.call("look")
    return agent


def count_runs(agent):
    sql = "SELECT count(*) AS runs FROM toolpost_runs"
    return engine_of(agent).database.read_now(lambda t: t.column("runs", sql))[0]


def serve(stack, store, folder, has_dead_webhook):
    peer = Peer()
    stack.callback(peer.close)
    peer.intercept = lambda _, request: (
        request["method"] == "tools/call" and threading.Event().wait()
    )
    config = Path(folder, "service.toml")
    entry = '[principals.{0}]\ntoken = "token-of-{0}"\ntenant = "{1}"\n'
    config.write_text("".join(entry.format(*person) for person in PEOPLE.items()))
    dead = f"http://127.0.0.1:{free_port()}" if has_dead_webhook else ""
    env = {"MCP_URL": peer.url, "WEBHOOKS": dead, "TOOLPOST_STORE": store}
    app = HERE / "neighbours_app.py"
    if "://" in store:
        stack.enter_context(Process(*TOOLPOST, "worker", app, env=env)).wait_for("Advancing")
    server = Process(*TOOLPOST, "serve", app, "--config", config, "--port", "0", env=env)
    url = stack.enter_context(server).url
    return stack.enter_context(httpx2.Client(base_url=url, timeout=60, trust_env=False))


def measure(postgres, name):
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        store = postgres.database() if postgres else f"{folder}/runs.db"
        old = fill(store) if NOISE[name] is None else None
        http = serve(stack, store, folder, name == "A dead webhook")
        turn_seconds(http)
        alone = turn_seconds(http)
        if old:
            before = count_runs(old)
            stack.enter_context(Process(*TOOLPOST, "purge", "--older-than", "1s", "--store", store))
            eventually(lambda: count_runs(old) < before)
        else:
            for number in range(300):
                start(http, f"n{number % 3}", NOISE[name])
            time.sleep(2)
        beside = turn_seconds(http)
        assert not old or count_runs(old) > 3 * TURNS, "the purge ended before the turns did"
        return [alone * 1000, beside / alone]


def run(url):
    with Postgres(durable=True) as postgres:
        rows = [[name, *measure(None, name), *measure(postgres, name)] for name in NOISE]
    worst = max(max(row[2], row[4]) for row in rows)
    target("A quiet tenant's turn beside its worst neighbour, over alone", worst, 2)
    print_table(
        ["Beside", "SQLite, alone (ms)", "Times that", "PostgreSQL (ms)", "Times that"], rows
    )
