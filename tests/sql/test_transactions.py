import asyncio
import sqlite3
import threading

import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine
from sqlalchemy.orm import Session

from apps.ledger import INSERT, POINTS, cut, make_agent, plant
from support.system import eventually, python
from toolpost import Agent, ConflictError, Context, ToolError, UsageError, tool
from toolpost.runtime.agent import engine_of
from toolpost.tools.transactions import receipts

A = {"ref": "A"}
ASYNC_DRIVERS = {"sqlite": "aiosqlite", "postgresql": "asyncpg", "mysql": "aiomysql"}


def failing(*errors):
    left = list(errors)

    def after(ctx):
        if left:
            raise left.pop(0)

    return after


def test_a_write_commits_with_a_receipt_that_then_gives_up_its_result(database, column):
    assert make_agent(database).sync.call("refund", A).result == "Refunded A."
    assert (column(), column("SELECT result FROM toolpost_receipts")) == (["A"], [None])


@pytest.mark.parametrize("error", [ToolError("No."), TimeoutError()])
def test_a_raise_fails_and_a_key_holds_though_the_journal_is_deleted(database, column, error):
    agent = make_agent(database, ":memory:", failing(error))
    assert (agent.sync.call("refund", A).status, column()) == ("failed", [])
    assert agent.sync.call("refund", A).status == "done"
    again = make_agent(database, ":memory:").sync.call("refund", A)
    other = make_agent(database, ":memory:").sync.call("refund", A | {"amount": 9})
    assert (again.status, other.status, column()) == ("done", "failed", ["A"])
    assert "already done" in again.result and "other arguments" in other.result


@pytest.mark.parametrize("point", POINTS)
def test_a_connection_that_is_cut_anywhere_leaves_one_effect(database, column, point):
    plant(database, point, cut)
    call = make_agent(database).sync.call("refund", A)
    assert (call.status, call.result, column()) == ("done", "Refunded A.", ["A"])


def test_a_tool_that_commits_or_rolls_back_by_itself_is_not_doubled(database, column):
    def commit_and_raise(ctx):
        ctx.connection.commit()
        raise OSError

    def start_again(ctx):
        ctx.connection.rollback()
        ctx.connection.execute(INSERT, {"ref": "B", "amount": 5})

    for _ in range(2):
        assert (
            make_agent(database, ":memory:", commit_and_raise).sync.call("refund", A).status
            == "done"
        )
        make_agent(database, ":memory:", start_again).sync.call("refund", {"ref": "B"})
    assert column() == ["A", "B"]


def test_a_tool_that_rolls_back_and_then_commits_by_itself_commits_a_receipt(database, column):
    def start_again_and_fail(ctx):
        with Session(bind=ctx.connection) as session:
            session.execute(INSERT, {"ref": "dropped", "amount": 5})
            session.rollback()
            session.execute(INSERT, {"ref": "B", "amount": 5})
            session.commit()
        raise OSError

    for _ in range(2):
        call = make_agent(database, ":memory:", start_again_and_fail).sync.call("refund", A)
    assert (call.status, column()) == ("done", ["B"])


def test_a_tool_cannot_commit_by_itself_once_another_attempt_has(database, column):
    def lose_the_race(ctx):
        ctx.connection.rollback()
        make_agent(database, ":memory:").sync.call("refund", A)
        ctx.connection.execute(INSERT, {"ref": "late", "amount": 5})
        ctx.connection.commit()

    call = make_agent(database, ":memory:", lose_the_race).sync.call("refund", A)
    assert (call.status, bool(call.repeat_of), column()) == ("done", True, ["A"])


def take_back(ctx):
    ctx.connection.execute(sqlalchemy.text("DELETE FROM refunds"))


def test_a_lost_journal_neither_loses_an_undo_nor_forgets_what_came_after(database, column):
    first = make_agent(database, ":memory:", undo=take_back)
    first.sync.undo(first.sync.call("refund", A).id, by="li")
    calls = [make_agent(database, ":memory:").sync.call("refund", A) for _ in range(2)]
    assert ([each.repeat_of for each in calls], column()) == ([None, calls[0].id], ["A"])


def test_a_release_follows_the_key_that_the_database_used_and_skips_none(database, column):
    first = make_agent(database, ":memory:", failing(ToolError("No.")), undo=take_back)
    with pytest.raises(ConflictError):
        first.sync.release(first.sync.call("refund", A).id, by="li")
    first.sync.undo(first.sync.call("refund", A).id, by="li")
    second = make_agent(database, ":memory:")
    second.sync.release(second.sync.call("refund", A).id, by="li")
    assert (second.sync.call("refund", A).repeat_of, column()) == (None, ["A", "A"])


def test_a_step_that_only_its_database_knows_as_a_repeat_is_not_undone(database, column):
    agent = make_agent(database, ":memory:", undo=take_back)
    agent.sync.call("refund", A)
    refund = engine_of(agent).config.tools["refund"]

    @tool(effect="write", confirm=False, steps=[refund])
    def exchange(ctx: Context) -> None:
        ctx.step(refund, **A)
        raise ToolError("No.")

    call = Agent(None, [exchange], store=":memory:").sync.call(exchange)
    assert (call.status, column()) == ("failed", ["A"])


def test_an_engine_in_autocommit_and_an_orm_session_stay_in_the_transaction(url, column):
    def through_the_orm(ctx):
        with Session(bind=ctx.connection) as session:
            session.execute(INSERT, {"ref": "B", "amount": 1})
            session.commit()
        raise ToolError("No.")

    engine = sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT")
    call = make_agent(lambda ctx: engine, after=through_the_orm).sync.call("refund", A)
    assert (call.status, column()) == ("failed", [])


async def test_serialization_failures_and_deadlocks_are_tried_again(url, column):
    engine = sqlalchemy.create_engine(url, isolation_level="SERIALIZABLE")
    column("INSERT INTO refunds (ref, amount) VALUES ('total', 0)")

    def add_one(ctx):
        run = ctx.connection.exec_driver_sql
        total = run("SELECT amount FROM refunds WHERE ref = 'total'").scalar()
        run(f"UPDATE refunds SET amount = {total + 1} WHERE ref = 'total'")

    agent = make_agent(engine, after=add_one)
    calls = await asyncio.gather(*[agent.call("refund", {"ref": str(n)}) for n in range(6)])
    assert {call.status for call in calls} == {"done"}
    assert column("SELECT amount FROM refunds WHERE ref = 'total'") == [6]


async def test_an_async_tool_gets_an_async_connection(database, column):
    name = database.dialect.name
    engine = create_async_engine(database.url.set(drivername=f"{name}+{ASYNC_DRIVERS[name]}"))

    @tool(effect="write", confirm=False, transaction=engine)
    async def refund(ctx: Context, ref: str) -> None:
        """Refund."""
        await ctx.connection.execute(INSERT, {"ref": ref, "amount": 1})
        if ref == "B":
            raise ToolError("No.")

    agent = Agent(None, [refund])
    assert [(await agent.call(refund, {"ref": ref})).status for ref in "AB"] == ["done", "failed"]
    assert column() == ["A"]
    await engine.dispose()
    with pytest.raises(UsageError, match="AsyncEngine"):
        tool(effect="write", transaction=database)(refund.function)


@pytest.mark.parametrize(("is_cancelled", "refs"), [(False, ["A"]), (True, [])])
def test_a_call_is_decided_by_itself_once_its_database_is_back(tmp_path, clock, is_cancelled, refs):
    path = tmp_path / "later" / "shop.db"
    agent = make_agent(sqlalchemy.create_engine(f"sqlite:///{path}"))
    call = agent.sync.call("refund", A)
    assert (call.status, agent.sync.get(call.run_id).status) == ("deferred", "waiting")
    if is_cancelled:
        agent.sync.cancel(call.run_id)
    path.parent.mkdir()
    shop = sqlite3.connect(path)
    shop.execute("CREATE TABLE refunds (ref, amount)")
    clock.ahead = 61
    run = agent.sync.resume(call.run_id)
    assert run.status == ("cancelled" if is_cancelled else "done")
    assert [ref for (ref,) in shop.execute("SELECT ref FROM refunds")] == refs


def test_an_attempt_that_wakes_after_its_call_has_failed_is_shut_out(database, column):
    release, ended = threading.Event(), threading.Event()
    plant(database, "begin", lambda connection: release.wait(60))
    sqlalchemy.event.listen(database, "rollback", lambda _: release.is_set() and ended.set())
    agent = make_agent(database, after=failing(ToolError("No.")), timeout=1)
    call = eventually(lambda: (c := agent.sync.call("refund", A, key="k")).status == "failed" and c)
    release.set()
    assert ended.wait(60)
    assert (column(), agent.sync.get(call.run_id).calls[0].status) == ([], "failed")


def test_keyless_receipts_are_pruned_and_keyed_ones_stay(database, column, monkeypatch):
    make_agent(database, key=None).sync.call("refund", A)
    keyed = make_agent(database).sync.call("refund", {"ref": "B"})
    column("UPDATE toolpost_receipts SET result = 'left behind by a crash', made = 1")
    monkeypatch.setattr(receipts, "SWEEP_SECONDS", 0)
    last = make_agent(database).sync.call("refund", {"ref": "C"})
    assert column("SELECT call_id FROM toolpost_receipts ORDER BY made") == [keyed.id, last.id]
    assert column("SELECT result FROM toolpost_receipts") == [None, None]


def test_a_role_that_may_not_create_tables_is_told_the_statement(tmp_path):
    sqlite3.connect(tmp_path / "shop.db").execute("CREATE TABLE refunds (ref, amount)")
    engine = sqlalchemy.create_engine(f"sqlite:///file:{tmp_path}/shop.db?mode=ro&uri=true")
    call = make_agent(engine).sync.call("refund", A)
    assert (call.status, "CREATE" in call.result) == ("failed", False)
    assert "CREATE TABLE toolpost_receipts" in call.note


DJANGO = """
import sys, django, pymysql, sqlalchemy
from django.conf import settings
url = sqlalchemy.make_url(sys.argv[1])
pymysql.install_as_MySQLdb()
backend = url.get_backend_name().replace("sqlite", "sqlite3")
place = {"NAME": url.database, "USER": url.username, "HOST": url.host or "", "PORT": url.port}
settings.configure(DATABASES={"default": {"ENGINE": f"django.db.backends.{backend}", **place}})
django.setup()
from django.db import models
from toolpost import Agent, ToolError, sql, tool

class Refund(models.Model):
    ref = models.CharField(primary_key=True)
    class Meta:
        app_label, db_table = "shop", "refunds"

@tool(effect="write", confirm=False, transaction=sql.Django(), key=lambda c: c.arguments["ref"])
def refund(ref: str) -> None:
    "Refund."
    Refund.objects.create(ref=ref)
    if ref == "B":
        raise ToolError("No.")

text = "SELECT ref FROM refunds WHERE ref IN :refs AND ref LIKE '%'"
find = sql.query(sql.Django(), text, name="f", description="F.", parameters={"refs": {}})
print([Agent(None, [refund], store=":memory:").sync.call(refund, {"ref": r}).status for r in "ABA"])
print(Agent(None, [find]).sync.call(find, {"refs": ["A", "B"]}).result)
"""


def test_djangos_orm_commits_with_the_receipt(url, column):
    lines = python("-c", DJANGO, url).stdout.splitlines()
    assert lines == ["['done', 'failed', 'done']", '{"rows":[{"ref":"A"}]}']
