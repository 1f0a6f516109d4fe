"""Writes that share a commit on PostgreSQL stay as independent as those that do not."""

import asyncio
import threading
from contextlib import closing
from functools import partial

import psycopg
import pytest

from support.faults import Relay
from toolpost import Agent, Context, Limits, StoreError, tool
from toolpost.journal.store import open_store
from toolpost.testing import ScriptedModel, call


@pytest.fixture
def url(postgres):
    with psycopg.connect(url := postgres.database()) as connection:
        connection.execute("CREATE TABLE notes (id integer PRIMARY KEY, edits integer DEFAULT 0)")
        connection.execute("INSERT INTO notes SELECT generate_series(1, 5)")
    return url


def edit(id):
    sql = "UPDATE notes SET edits = edits + 1 WHERE id = ?"
    return lambda transaction: transaction.require_change(sql, (id,), otherwise=LookupError)


async def as_one_group(url, *works):
    """Their tasks. They gather while an earlier write is under way."""
    database, is_under_way, may_end = open_store(url).database, threading.Event(), threading.Event()
    first = database.write_with_others(lambda _: (is_under_way.set(), may_end.wait()), True)
    first = asyncio.create_task(first)
    await asyncio.to_thread(is_under_way.wait)
    tasks = [asyncio.create_task(database.write_with_others(work, True)) for work in works]
    await asyncio.sleep(0)
    may_end.set()
    await first
    return tasks


def select(url, sql):
    with psycopg.connect(url) as connection:
        return [value for (value,) in connection.execute(sql)]


def edits(url):
    return select(url, "SELECT edits FROM notes ORDER BY id")


async def test_writes_that_wait_together_are_one_transaction(url):
    await asyncio.gather(*await as_one_group(url, *map(edit, range(1, 6))))
    assert edits(url) == [1] * 5
    assert select(url, "SELECT count(DISTINCT xmin::text) FROM notes") == [1]


@pytest.mark.parametrize(
    ("bad", "error"),
    [(edit(99), LookupError), (lambda t: t.execute("INSERT INTO notes VALUES (1)"), StoreError)],
)
async def test_a_write_that_fails_fails_alone_and_the_others_count_once(url, bad, error):
    tasks = await as_one_group(url, edit(1), bad, edit(2))
    outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert list(map(type, outcomes)) == [type(None), error, type(None)]
    assert edits(url) == [1, 1, 0, 0, 0]


async def test_a_write_that_waits_for_a_lock_holds_up_no_other(url):
    with psycopg.connect(url) as holder:
        holder.execute("SELECT FROM notes WHERE id = 2 FOR UPDATE")
        first, blocked, third = await as_one_group(url, edit(1), edit(2), edit(3))
        await asyncio.gather(first, third)
        assert edits(url) == [1, 0, 1, 0, 0]
    await blocked
    assert edits(url) == [1, 1, 1, 0, 0]


async def test_runs_lose_and_repeat_nothing_while_their_neighbours_are_cancelled(postgres):
    store, paid = postgres.database(), []

    @tool(effect="write", confirm=False)
    async def pay(ctx: Context, number: int) -> str:
        """Pay. An odd number cancels its own run, whose next commit then fails its group."""
        paid.append(number)
        if number % 2:
            await agents[number].cancel(ctx.run_id)
        return "paid"

    models = [ScriptedModel(call("pay", number=number), "Done.") for number in range(40)]
    agents = [Agent(model, [pay], store=store) for model in models]
    runs = await asyncio.gather(*[agent.run("Pay") for agent in agents])
    stored = [await agents[0].get(run.id) for run in runs]
    assert sorted(paid) == list(range(40))
    assert [run.status for run in stored] == ["done", "cancelled"] * 20
    assert {(run.calls[0].status, run.calls[0].result) for run in stored} == {("done", "paid")}
    assert {len(model.requests) for model in models[::2]} == {2}


@pytest.mark.parametrize("fault", ["cut", "lost answer"])
async def test_a_connection_that_breaks_fails_no_run_and_repeats_no_event(postgres, fault):
    started, all_have_started = [], asyncio.Event()

    def break_connections():
        if fault == "cut":
            relay.go_down()
            relay.is_down = False
        else:
            relay.loses_commit_answer = partial(next, iter([True, True]), False)

    @tool(effect="write", confirm=False)
    async def pay(ctx: Context) -> str:
        """Pay, at the same moment as every other run."""
        started.append(ctx.charge(3))
        if len(started) == len(agents):
            break_connections()
            all_have_started.set()
        await all_have_started.wait()
        return "paid"

    with closing(Relay(postgres.database())) as relay:
        models = [ScriptedModel(call("pay"), "Done.") for _ in range(20)]
        agents = [Agent(model, [pay], store=relay.url) for model in models]
        runs = await asyncio.gather(*[agent.run("Pay") for agent in agents])
    assert {(run.text, run.cost.tools) for run in runs} == {("Done.", 3)}
    assert len(started) == 20


def test_a_summary_is_kept_when_its_commit_finds_a_dead_connection(postgres):
    summaries = []

    def reply(messages):
        if "Summarise the conversation" in (messages[-1].text or ""):
            summaries.append(relay.go_down())
            relay.is_down = False
        return "Noted."

    with closing(Relay(postgres.database())) as relay:
        model, limits = ScriptedModel(reply, repeat=True), Limits(context_tokens=1500)
        agent = Agent(model, limits=limits, store=relay.url)
        while not summaries:
            run = agent.sync.run("The parcel is at the depot. " * 20, conversation="c")
    assert (run.status, len(summaries)) == ("done", 1)
