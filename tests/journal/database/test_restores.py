"""A store that was restored, copied or failed over notices, and nothing pending goes on unasked."""

import os
import shutil
import sqlite3
import subprocess
import threading
from contextlib import closing
from pathlib import Path

import psycopg
import pytest

from support.deploys import Versions, by_order
from support.system import Postgres, eventually
from support.wire import calls
from toolpost import Agent, ConflictError, Context, tool
from toolpost.journal.database import sqlite
from toolpost.journal.runs import leases

A1 = {"order": "A1"}


@pytest.fixture(autouse=True)
def short_leases(monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.5)


def backed_up(store):
    """A function that puts the backup back, as the manual says to, under any running process."""
    if not store.startswith("postgresql"):
        copy_database(store, "backup.sqlite")
        return lambda: copy_database("backup.sqlite", store)
    subprocess.run([Postgres.binaries() / "pg_dump", "-Fc", "-f", "backup", store], check=True)
    restore = [Postgres.binaries() / "pg_restore", "--clean", "-1", "-d", store, "backup"]
    return lambda: subprocess.run(restore, check=True)


def copy_database(source, target):
    with closing(sqlite3.connect(source)) as one, closing(sqlite3.connect(target)) as other:
        one.backup(other)


def approved(agent, order="A1"):
    call = agent.call("refund", {"order": order})
    agent.approve(call.id, by="li")
    return call


def test_a_restored_approval_waits_for_a_person_who_is_told_why(versions):
    agent = versions.deploy(key=by_order)
    paid, unpaid, waiting = (
        approved(agent),
        approved(agent, "A2"),
        agent.call("refund", {"order": 3}),
    )
    restore = backed_up(versions.store)
    agent.resume(paid.run_id)
    restore()
    for call in (paid, unpaid, waiting):
        (doubt,) = agent.resume(call.run_id).pending
        assert (doubt.status, "restored" in doubt.note) == ("in_doubt", True)
    with pytest.raises(ConflictError, match="restored"):
        agent.approve(waiting.id, by="li")
    assert agent.call("refund", A1).status == "refused"

    for call in (paid, unpaid, waiting):
        agent.settle(call.id, happened=call is paid, by="li")
    ends = [agent.resume(call.run_id).status for call in (paid, unpaid, waiting)]
    assert (ends, versions.orders) == (["done", "done", "waiting"], ["A1", "A2"])
    assert agent.call("refund", A1).repeat_of == paid.id


@pytest.mark.parametrize("key", [by_order, None])
def test_reconcile_decides_what_a_restore_left(versions, key):
    agent = versions.deploy(key=key, reconcile=lambda ctx: ctx.idempotency_key in versions.keys)
    paid, unpaid = approved(agent), approved(agent, "A2")
    restore = backed_up(versions.store)
    agent.resume(paid.run_id)
    restore()
    assert [agent.resume(call.run_id).status for call in (paid, unpaid)] == ["done", "done"]
    assert versions.orders == ["A1", "A2"]


def test_the_later_writes_of_a_run_from_before_a_restore_are_put_to_a_person(versions, provider):
    @tool(effect="read", confirm=True)
    def look():
        """Look."""

    agent = versions.deploy(look, model=provider.model("chat"), confirm=False)
    provider.by_results({0: calls(("look", {})), 1: calls(("refund", A1))})
    run = agent.run("Go")
    agent.approve(run.pending[0].id, by="li")
    restore = backed_up(versions.store)
    agent.resume(run.id)
    restore()
    (call,) = agent.resume(run.id).pending
    assert (call.status, "restored" in call.note, versions.orders) == ("waiting", True, ["A1"])
    assert agent.call("refund", {"order": "A2"}).status == "done"


@pytest.mark.parametrize("is_in_backup", [True, False])
def test_a_write_that_is_running_during_a_restore_keeps_its_key(store, is_in_backup):
    is_running, may_return, paid = threading.Event(), threading.Event(), []

    @tool(effect="write", key=by_order, timeout=0.2)
    def refund(ctx: Context, order: str):
        paid.append(order)
        is_running.set()
        may_return.wait()

    agent = Agent(None, [refund], store=store).sync
    agent.runs()
    call = approved(agent) if is_in_backup else None
    restore = backed_up(store)
    call = call or approved(agent)
    assert agent.resume(call.run_id).status == "in_doubt"
    restore()
    if is_in_backup:
        agent.resume(call.run_id)
        with pytest.raises(ConflictError, match="still running"):
            agent.settle(call.id, happened=False, by="li")
    may_return.set()
    eventually(lambda: agent.call("refund", A1).status == "done")
    assert paid == ["A1"]


def close_files():
    """As the end of a process does."""
    sqlite._before_fork()
    sqlite._after_fork()


def replace_file(folder):
    shutil.copyfile("old/runs.db", folder / "runs.db")


def replace_folder(folder):
    shutil.rmtree(folder)
    shutil.copytree("old", folder)


def copy_over_folder(folder):
    shutil.copytree("old", folder, dirs_exist_ok=True, copy_function=shutil.copyfile)


def remove_mark(folder):
    replace_file(folder)
    os.unlink(folder / "runs.db-mark")


@pytest.mark.parametrize("put_back", [replace_file, replace_folder, copy_over_folder, remove_mark])
def test_each_usual_way_of_putting_a_file_back_is_seen(put_back):
    versions = Versions("live/runs.db")
    call = approved(versions.deploy())
    close_files()
    shutil.copytree("live", "old")
    versions.deploy().resume(call.run_id)
    close_files()
    put_back(Path("live"))
    assert versions.deploy().get(call.run_id).status == "in_doubt"


def test_a_restart_a_move_or_a_vacuum_is_no_restore():
    versions = Versions("live/runs.db")
    call = approved(versions.deploy())
    close_files()
    os.rename("live", "moved")
    os.chmod("moved/runs.db-mark", 0o660)
    with closing(sqlite3.connect("moved/runs.db")) as connection:
        connection.execute("VACUUM")
    versions.store = "moved/runs.db"
    assert versions.deploy().resume(call.run_id).status == "done"


def test_a_crash_of_postgresql_is_no_restore_and_a_copy_is():
    with Postgres() as server:
        versions = Versions(url := server.database())
        first, second = approved(versions.deploy()), approved(versions.deploy(), "A2")
        server.restart()
        with psycopg.connect(url.rpartition("/")[0] + "/postgres", autocommit=True) as admin:
            admin.execute("CREATE DATABASE copy TEMPLATE db1")
        with psycopg.connect(url, autocommit=True) as admin:
            admin.execute("VACUUM FULL")
        assert versions.deploy().resume(first.run_id).status == "done"
        versions.store = url.replace("/db1", "/copy")
        assert versions.deploy().get(second.run_id).status == "in_doubt"


def test_an_undo_that_a_restore_may_have_lost_is_put_to_a_person(versions):
    undone = []
    agent = versions.deploy(confirm=False, undo=lambda ctx: undone.append(ctx.idempotency_key))
    call = agent.call("refund", A1)
    restore = backed_up(versions.store)
    agent.undo(call.id, by="li")
    restore()
    (asked,) = agent.undo(call.id, by="li").pending
    assert (asked.undoes, asked.rule, len(undone)) == (call.id, "restored", 1)
    agent.deny(asked.id, by="li")
    assert (agent.resume(call.run_id).calls[0].status, len(undone)) == ("done", 1)
