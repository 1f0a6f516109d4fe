"""A store that is down, full, silent or locked, or that loses an answer."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager

import pytest

from support.faults import Relay, connect, is_postgres, refusing_rows
from support.shop import REFUND, Shop, by_order
from support.system import eventually, python
from support.wire import calls
from toolpost import Agent, StoreError
from toolpost.journal.database import postgres as postgres_module
from toolpost.journal.runs import leases
from toolpost.journal.runs.read import load_run
from toolpost.runtime.agent import engine_of
from toolpost.runtime.steps import execute


@pytest.fixture
def relay(postgres):
    with closing(Relay(postgres.database())) as relay:
        yield relay


@pytest.fixture
def background():
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


@contextmanager
def relayed(store):
    """Gives a location of the store, and the relay on the way to it if it is PostgreSQL."""
    if not is_postgres(store):
        yield store, None
        return
    with closing(Relay(store)) as relay:
        yield relay.url, relay


def test_an_outage_is_not_taken_for_the_death_of_a_slow_write(shop, monkeypatch, background):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 3)
    began, bank_answers, ledger = threading.Event(), threading.Event(), []

    def pay_slowly(ctx):
        began.set()
        bank_answers.wait(60)
        ledger.append(ctx.call_id)
        return "paid"

    def look_in_ledger(ctx):
        if relay:  # the holder finds the store again only after someone else has
            relay.is_down = False
        return bool(ledger)

    options = {"confirm": False, "key": by_order, "reconcile": look_in_ledger}
    shop.provider.by_results({0: calls(REFUND), 1: calls(REFUND)})
    with relayed(shop.store) as (location, relay):
        holder = Shop(shop.provider, location).agent(pay_slowly, **options)
        other = shop.agent(**options)
        holding = background(holder.sync.run, "Refund it")
        began.wait(60)
        (run,) = other.sync.runs()
        with connect(shop.store) as connection:
            if relay:
                relay.go_down()
            else:
                connection.execute("BEGIN IMMEDIATE")
            time.sleep(leases.LEASE_SECONDS)
        threading.Timer(leases.LEASE_SECONDS * 2 / 3, bank_answers.set).start()
        other.sync.resume(run.id)
        bank_answers.set()
        holding.result()
    run = other.sync.resume(run.id)
    assert (len(ledger), shop.paid, run.calls[0].status) == (1, [], "done")


@pytest.mark.parametrize("driver_waits", [True, False], ids=["brief", "longer than the driver"])
def test_a_known_result_outlasts_a_full_disk(shop, monkeypatch, driver_waits):
    monkeypatch.setattr(execute, "STORE_WAIT_SECONDS", 30 if driver_waits else 0.1)
    monkeypatch.setattr(execute, "_POLL_SECONDS", 0.02)
    shop.provider.by_results({0: calls(REFUND)})
    with ExitStack() as full_disk:

        def fill_disk(ctx):
            full_disk.enter_context(refusing_rows(shop.store, "toolpost_events"))
            if driver_waits:
                threading.Timer(0.5, full_disk.close).start()
            return "receipt 7"

        agent = shop.agent(fill_disk, confirm=False)
        if driver_waits:
            agent.sync.run("Refund it")
        else:
            with pytest.raises(StoreError):
                agent.sync.run("Refund it")
    eventually(lambda: agent.sync.runs()[0].calls[0].status == "done")
    run = agent.sync.resume(agent.sync.runs()[0].id)
    assert (run.status, run.calls[0].result, len(shop.paid)) == ("done", "receipt 7", 1)


def test_a_lost_answer_to_any_commit_doubles_no_charge_and_no_effect(relay, provider):
    provider.by_results({0: calls(REFUND)})
    for lost in range(100):
        shop, commits = Shop(provider, relay.url), iter(range(1000))
        agent = shop.agent(lambda ctx: ctx.charge(3), confirm=False)
        relay.loses_commit_answer = lambda commits=commits, lost=lost: next(commits) == lost
        try:
            run = agent.sync.run("Refund it", key=str(lost))
        except StoreError:  # nobody was told of the run, or of its lease
            assert (lost, shop.paid) == (0, [])
            continue
        assert (run.status, run.cost.tools, len(shop.paid)) == ("done", 3, 1)
        if next(commits) <= lost:
            break
    assert 4 < lost < 99


def test_a_process_frozen_in_a_transaction_loses_its_locks(postgres, provider, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.5)
    shop = Shop(provider, postgres.database())
    run = shop.waiting(agent := shop.agent())
    is_locked, thawed = threading.Event(), threading.Event()

    def freeze(transaction):
        leases.lock(transaction, run.id)
        load_run(transaction, run.id)
        is_locked.set()
        thawed.wait(60)

    with ThreadPoolExecutor(1) as pool:
        frozen = pool.submit(engine_of(agent).database.write_now, freeze)
        is_locked.wait(60)
        try:
            assert agent.sync.approve(run.pending[0].id, by="boss").calls[0].status == "approved"
        finally:
            thawed.set()
        assert isinstance(frozen.exception(), StoreError)


async def test_a_silent_connection_gives_an_error_and_is_replaced(relay, monkeypatch):
    agent = Agent(None, store=relay.url)
    await asyncio.gather(*[agent.runs() for _ in range(20)])
    relay.silence_open_connections()
    with monkeypatch.context() as patch, pytest.raises(StoreError, match="no answer"):
        patch.setattr(postgres_module, "ANSWER_SECONDS", 0.3)
        await agent.runs()
    assert await agent.runs() == []


async def test_the_first_use_after_an_outage_works(relay):
    agent = Agent(None, store=relay.url)
    await agent.runs()
    relay.go_down()
    for _ in range(20):
        with pytest.raises(StoreError):
            await agent.runs()
    relay.is_down = False
    assert await agent.runs() == []


async def test_a_store_that_reads_and_takes_no_write_is_not_healthy(store):
    engine = engine_of(agent := Agent(None, store=store))
    await agent.runs()
    with refusing_rows(store, "toolpost_health"), pytest.raises(StoreError):
        assert await agent.runs() == []
        await engine.check_writable()
    await engine.check_writable()


LEAVING = """
import sys, time
from toolpost.journal.store import open_store

def outcome(transaction):
    time.sleep(0.2)
    transaction.insert("toolpost_health", [{"id": 1, "at": 7}])

heartbeat = open_store(sys.argv[1]).heartbeat
heartbeat.vouch_for("attempt", "call")
heartbeat.store_eventually("attempt", outcome)
"""


def test_a_process_stores_a_late_result_before_it_exits(store):
    python("-c", LEAVING, store)
    with connect(store) as connection:
        assert connection.execute("SELECT at FROM toolpost_health").fetchall() == [(7,)]
