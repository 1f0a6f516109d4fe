"""The journal relies on no setting that it did not make, and outlives a failover."""

import asyncio
import time
from contextlib import suppress

import psycopg
import pytest

from apps.bank import effects, make_agent
from support.deploys import Versions
from support.system import APPS, TOOLPOST, Postgres, Process, eventually, pgbouncer
from support.wire import calls
from toolpost import Agent, ConflictError, StoreError
from toolpost.journal.runs import leases
from toolpost.runtime.agent import engine_of
from toolpost.runtime.new_runs import new_run

UNUSUAL = {
    "default_transaction_isolation": "serializable",
    "default_transaction_read_only": "on",
    "synchronous_commit": "off",
}


def unusual(url, names=UNUSUAL):
    with psycopg.connect(url, autocommit=True) as admin:
        for name in names:
            admin.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET {name} = '{UNUSUAL[name]}'")
    return url


def worker(provider, store, **env):
    env = {"PROVIDER": provider.url, "LEASE": "3"} | env
    return Process(*TOOLPOST, "worker", APPS / "bank.py", "--store", store, env=env)


def pays_its_prompt(seen):
    return (
        "Done."
        if seen.results
        else calls(("pay", {"n": int(seen.body["messages"][-1]["content"])}))
    )


def submit(agent, prompt):
    engine = engine_of(agent)
    return asyncio.run(engine.submit(new_run(engine.config, prompt, {}))).run.id


async def test_each_transaction_names_its_isolation_and_its_durability(postgres):
    versions = Versions(unusual(postgres.database()))
    agent = Agent(None, [versions.tool(confirm=False)], store=versions.store)
    await asyncio.gather(
        *[agent.call("refund", {"order": n % 5}, key=str(n % 5)) for n in range(20)]
    )
    assert sorted(versions.orders) == [0, 1, 2, 3, 4]
    sql = "SELECT current_setting('synchronous_commit') AS setting"
    assert await engine_of(agent).database.write(lambda t: t.column("setting", sql)) == ["on"]


def test_expiry_follows_the_stores_clock(postgres, monkeypatch):
    agent = Versions(postgres.database()).deploy()
    call = agent.call("refund", {"order": "A1"})
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + 3 * 86_400)
    agent.approve(call.id, by="li")
    assert agent.resume(call.run_id).calls[0].status == "done"


def test_the_library_and_a_worker_work_through_a_pooler_in_transaction_mode(postgres, provider):
    provider.answer = pays_its_prompt
    with pgbouncer(unusual(postgres.database(), ["synchronous_commit"])) as url:
        agent = make_agent(provider.url, url, ".")
        with worker(provider, url, UNATTENDED="1") as process:
            ids = [submit(agent, str(n % 10)) for n in range(20)]
            eventually(lambda: all(agent.sync.get(id).status == "done" for id in ids))
            assert "stopped" not in process.output
    assert sorted(int(n) for n, _ in effects(".")) == list(range(10))


@pytest.mark.slow
def test_a_standby_that_is_promoted_under_running_workers_doubles_and_strands_nothing(
    provider, monkeypatch
):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 3)
    provider.answer = pays_its_prompt
    with Postgres() as primary:
        direct = primary.database()
        with Postgres(standby_of=primary) as standby:
            hosts = f"127.0.0.1:{primary.port},127.0.0.1:{standby.port}"
            url = f"postgresql://test@{hosts}/db1"
            agent = make_agent(provider.url, url, ".")
            with worker(provider, url, PAY_SECONDS="1"), worker(provider, url, PAY_SECONDS="1"):
                ids = [submit(agent, str(n)) for n in range(12)]
                eventually(lambda: len(agent.sync.runs("waiting")) == 12)
                stop_replicating(standby, direct.replace(str(primary.port), str(standby.port)))
                for id in ids[:8]:  # the standby never hears of these
                    agent.sync.approve(agent.sync.get(id).pending[0].id, by="boss")
                    time.sleep(0.2)
                eventually(lambda: len(effects(".")) >= 6)
                primary.stop()
                standby.promote()
                eventually(lambda: sum(attend_to(agent.sync, id) for id in ids) == 12, seconds=150)
    assert sorted(int(n) for n, _ in effects(".")) == list(range(12))


def stop_replicating(standby, url):
    with psycopg.connect(url, autocommit=True) as connection:
        waiting = "SELECT count(*) FROM toolpost_runs WHERE status = 'waiting'"
        eventually(lambda: connection.execute(waiting).fetchone() == (12,))
        connection.execute("ALTER SYSTEM SET primary_conninfo = ''")
        connection.execute("SELECT pg_reload_conf()")
        eventually(lambda: not connection.execute("SELECT 1 FROM pg_stat_wal_receiver").fetchall())


def attend_to(agent, run_id):
    """As an operator would, by the bank's statement. Gives whether the run is done."""
    with suppress(StoreError, ConflictError):
        run = agent.get(run_id)
        for call in run.pending:
            if call.status == "waiting":
                agent.approve(call.id, by="boss")
            else:
                agent.settle(call.id, happened=call.id in dict(effects(".")).values(), by="boss")
        return run.status == "done"
    return False
