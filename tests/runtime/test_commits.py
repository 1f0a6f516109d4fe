"""Which events share a transaction, and what is on disk while a tool runs."""

import asyncio
from functools import partial
from itertools import count

import pytest

from support.system import python
from toolpost import Agent, Context, tool
from toolpost.journal.database.base import Database
from toolpost.runtime.agent import engine_of
from toolpost.runtime.steps import execute
from toolpost.testing import ScriptedModel, call


@pytest.fixture
def patient(monkeypatch):
    """No machine is so slow that a read then counts as a slow one."""
    monkeypatch.setattr(execute, "UNWRITTEN_SECONDS", 60)


def counted_writes(agent, monkeypatch):
    database, made = engine_of(agent).database, []
    monkeypatch.setattr(
        database, "write_with_others", partial(Database.write_with_others, database)
    )
    write = database.write
    monkeypatch.setattr(database, "write", lambda *args, **kw: made.append(1) or write(*args, **kw))
    return made


@pytest.mark.parametrize(("options", "each"), [({}, 1), ({"cost": "0.1"}, 2)])
async def test_a_round_with_a_free_read_is_one_commit(store, monkeypatch, patient, options, each):
    look = tool(effect="read", name="look", **options)(lambda: "seen")
    agent = Agent(ScriptedModel(*[call("look")] * 5, "Done."), [look], store=store)
    made = counted_writes(agent, monkeypatch)
    run = await agent.run("Look")
    assert len(made) == 3 + 5 * each
    assert [(one.status, one.attempts) async for one in agent.audit()] == [("done", 1)] * 5
    assert run.status == "done"


async def test_a_direct_write_ends_its_run_in_the_commit_of_its_result(store, monkeypatch):
    agent = Agent(None, [tool(effect="write", confirm=False, name="pay")(lambda: 1)], store=store)
    made = counted_writes(agent, monkeypatch)
    paid = await agent.call("pay")
    assert (len(made), (await agent.get(paid.run_id)).status) == (3, "done")


async def test_a_slow_read_is_stored_while_it_runs(store):
    @tool(effect="read")
    async def look() -> str:
        """Wait to see itself in the store."""
        while not any(each.calls for each in await agent.runs()):
            await asyncio.sleep(0.01)
        return (await agent.runs())[0].calls[0].status

    agent = Agent(ScriptedModel(call("look"), "Done."), [look], store=store)
    assert (await agent.run("Look")).calls[0].result == "running"


async def test_a_read_during_which_its_run_is_cancelled_is_still_in_the_audit(store, patient):
    @tool(effect="read")
    async def look() -> str:
        """Cancel its own run."""
        await agent.cancel((await agent.runs())[0].id)
        return "seen"

    agent = Agent(ScriptedModel(call("look"), "Done."), [look], store=store)
    run = await agent.run("Look")
    assert (run.status, [each.attempts async for each in agent.audit()]) == ("cancelled", [1])


async def test_a_read_that_defers_can_be_completed_before_it_has_returned(store, patient):
    @tool(effect="read")
    async def look(ctx: Context) -> str:
        """Ask a browser, which answers at once."""
        await agent.complete(ctx.call_id, result="seen", by="browser")
        return ctx.defer()

    agent = Agent(None, [look], store=store)
    assert (await agent.call(look)).result == "seen"


KILLED_BY_ITS_READ = """
import os
from toolpost import Agent, tool
from toolpost.journal.runs import leases
from toolpost.testing import ScriptedModel, call

leases.LEASE_SECONDS = 0.3

async def look():
    os._exit(0)

agent = Agent(ScriptedModel(call("look"), "Done."), [tool(effect="read")(look)], store="runs.db")
print(agent.sync.run("Look", key="only").calls[0].status)
"""


@pytest.mark.slow
def test_a_read_that_kills_its_process_is_given_up():
    for starts in count(1):
        assert starts <= 5
        if status := python("-c", KILLED_BY_ITS_READ).stdout.strip():
            break
    assert status == "failed"
