import signal
from functools import partial

import psycopg
import pytest

from apps import payouts
from apps.bank import effects, make_agent
from chaos import chaos, holds
from support.provider import Raw
from support.shop import Shop
from support.system import APPS, TOOLPOST, Postgres, Process, eventually, toolpost
from support.wire import calls
from toolpost import Limits
from toolpost.runtime.agent import engine_of


@pytest.fixture
def store(postgres):
    return postgres.database()


def worker(provider, store, *flags, **env):
    return Process(
        *TOOLPOST,
        "worker",
        APPS / "bank.py",
        "--store",
        store,
        *flags,
        env={"PROVIDER": provider.url} | env,
    )


def start(service, prompt="Go"):
    return service("clerk", "POST", "/runs", {"prompt": prompt}).json()["id"]


def test_the_service_only_enqueues_and_waiting_runs_hold_no_place(provider, store, serve, tmp_path):
    provider.by_results({0: calls(("pay", {"n": 1}))})
    service = serve(agent := make_agent(provider.url, store, tmp_path))
    ids = [start(service) for _ in range(4)]
    assert provider.requests == []
    with worker(provider, store, "--concurrency", 1):
        eventually(lambda: len(agent.sync.runs("waiting")) == 4)
        toolpost("approve", agent.sync.get(ids[3]).pending[0].id, "--store", store)
        eventually(lambda: agent.sync.get(ids[3]).status == "done")
    timers = engine_of(agent).database.read_now(
        lambda t: t.column(
            "id", "SELECT args->>'run_id' AS id FROM procrastinate_jobs WHERE scheduled_at > now()"
        )
    )
    assert sorted(timers) == ids[:3]


def test_expiry_is_a_timed_job_and_a_run_with_an_unknown_tool_is_left(provider, store, tmp_path):
    shop = Shop(provider, store)
    foreign = shop.waiting(other := shop.agent())
    other.sync.approve(foreign.pending[0].id, by="boss")
    provider.by_results({0: calls(("pay", {"n": 1}))})
    agent = make_agent(provider.url, store, tmp_path)
    run = agent.sync.run("Go", limits=Limits(approval_seconds=2))
    with worker(provider, store) as process:
        eventually(lambda: agent.sync.get(run.id).status == "done")
        process.wait_for("which this agent lacks")
    assert (
        agent.sync.get(run.id).calls[0].status,
        other.sync.resume(foreign.id).calls[0].result,
    ) == (
        "expired",
        "paid",
    )


def test_a_worker_serves_each_shop_from_approval_to_deferred_result(
    provider, second_provider, store, serve_shops
):
    second_provider.script(Raw())
    refund, pay_out = ("refund", {"order": "1001", "amount": 90}), ("pay_out", {"account": "X"})
    provider.by_results({0: calls(refund), 1: calls(pay_out)})
    service = serve_shops(payouts.make_agent(store, provider.url, second_provider.url))
    shops = {"": ("acme", 20), "globex-": ("globex", 30)}

    def pending(who, status):
        inbox = service(who, "GET", "/calls").json()["calls"]
        return next((f"/calls/{call['id']}" for call in inbox if call["status"] == status), None)

    env = {"PAYOUTS_STORE": store, "PROVIDER": provider.url, "WEBHOOK": second_provider.url}
    with Process(*TOOLPOST, "worker", APPS / "payouts.py", env=env) as process:
        for prefix, (tenant, amount) in shops.items():
            run = service(f"{prefix}ana", "POST", "/runs", {"prompt": "Refund 1001"}).json()
            call = eventually(partial(pending, f"{prefix}li", "waiting"))
            service(f"{prefix}li", "POST", f"{call}/approve", {"arguments": {"amount": amount}})
            call = eventually(partial(pending, f"{prefix}ops", "deferred"))
            service(f"{prefix}ops", "POST", f"{call}/complete", {"result": "sent"})
            eventually(lambda run=run: service.agent.sync.get(run["id"]).status == "done")
            assert payouts.ledger_of(tenant) == [("1001", amount, process.popen.pid)]
            assert provider.last.body["messages"][0]["content"] == f"You work for {tenant}."
            assert str(amount) in provider.last.results[0] and provider.last.results[1] == "sent"
            (total,) = service(f"{prefix}ops", "GET", "/quotas").json()["quotas"]
            assert total["used"] == str(amount)

        def told():
            notices = [seen.body for seen in second_provider.requests]
            return {(notice["principal"]["tenant"], notice["type"]) for notice in notices}

        kinds = ("call.waiting", "run.ended")
        eventually(lambda: told() == {(shop, kind) for shop, _ in shops.values() for kind in kinds})


def test_sigterm_drains(provider, store, serve, tmp_path):
    provider.by_results({0: calls(("pay", {"n": 1}))})
    run_id = start(serve(agent := make_agent(provider.url, store, tmp_path)))
    with worker(provider, store, UNATTENDED="1", PAY_SECONDS="2") as process:
        eventually(lambda: effects(tmp_path))
        process.popen.send_signal(signal.SIGTERM)
        assert process.popen.wait(60) == 0
    assert agent.sync.get(run_id).status == "done"


@pytest.mark.timeout(600)
@pytest.mark.slow
def test_a_little_chaos_doubles_and_loses_no_effect(postgres):
    with Postgres() as own:  # it is restarted, so it is not the one that other tests share
        report = chaos(own, 80, lease=3)
    assert holds(report), report


def test_migrate_refuses_the_tables_of_an_older_job_engine(postgres):
    url = postgres.database(migrated=False)
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TABLE procrastinate_jobs (id bigint)")
    assert "older Procrastinate" in toolpost("migrate", "--store", url, expect=1).stderr
