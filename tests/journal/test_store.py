import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from support.shop import REFUND, Shop, by_order, statuses
from support.system import toolpost
from support.wire import calls
from toolpost import Agent, StoreError, UsageError
from toolpost.journal.database import sqlite


@pytest.fixture
def approved(provider, tmp_path):
    shop = Shop(provider, tmp_path / "runs.db")
    shop.current = shop.agent()
    shop.run = shop.waiting(shop.current)
    shop.current.sync.approve(shop.run.pending[0].id, by="boss")
    return shop


def test_a_locked_journal_stops_the_tool_and_says_why(approved, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_WAIT_SECONDS", 0.2)
    with closing(sqlite3.connect(approved.store)) as other:
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="holds its lock"):
            approved.current.sync.resume(approved.run.id)
    assert approved.paid == []
    assert statuses(approved.current.sync.resume(approved.run.id)) == ["done"]


def test_a_full_journal_stops_the_tool_and_says_why(provider):
    shop = Shop(provider, "runs.db")
    agent = shop.agent(confirm=False)
    agent.sync.run("Hi")
    agent._engine.database.write_now(
        lambda t: t.execute(f"PRAGMA max_page_count = {t.row('PRAGMA page_count')[0] + 3}")
    )
    provider.script(calls(("refund", {"order": "A" * 30_000, "amount": 1})))
    with pytest.raises(StoreError, match="disk is full"):
        agent.sync.run("Go")
    assert (shop.paid, len(provider.requests)) == ([], 2)


def test_a_file_that_is_no_store_is_left_as_it_is(provider):
    Path("runs.db").write_text("precious " * 200)
    with pytest.raises(StoreError, match="damaged or is no store"):
        Agent(provider.model(), store="runs.db").sync.run("Go")
    assert (Path("runs.db").read_text(), provider.requests) == ("precious " * 200, [])


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE toolpost_events SET body = '{' WHERE seq = 3",
        "DELETE FROM toolpost_events WHERE seq = 5",
    ],
)
def test_a_damaged_run_does_not_run(approved, damage):
    approved.current._engine.database.write_now(lambda t: t.execute(damage))
    with pytest.raises(StoreError, match="damaged"):
        approved.current.sync.resume(approved.run.id)
    assert approved.paid == []


def test_a_newer_format_is_refused(shop):
    shop.agent()._engine.database.write_now(
        lambda t: t.execute("INSERT INTO toolpost_format VALUES (99)")
    )
    refusal = toolpost("runs", "--store", shop.store, expect=1).stderr  # checked on opening
    assert "has format 99" in refusal and "Upgrade toolpost" in refusal


def test_postgresql_must_be_migrated_and_keeps_its_password_out_of_errors(postgres, provider):
    url = postgres.database(migrated=False).replace("test@", "test:PLANTED@")
    with pytest.raises(StoreError, match="toolpost migrate"):
        Agent(provider.model(), store=url).sync.run("Go")
    outputs = [toolpost("migrate", "--store", url).stdout for _ in range(2)] + [
        toolpost("runs", "--store", url + "x", expect=1).stderr
    ]
    assert "is ready" in outputs[1] and "PLANTED" not in "".join(outputs)
    assert Agent(provider.model(), store=url).sync.run("Go").text == "Done."


def test_any_text_survives_the_store(shop, provider):
    text = "\0 ' \" ? %s \u2028 😀"
    run = shop.approved(
        shop.agent(lambda ctx: text, key=by_order),
        ("refund", {"order": text, "amount": 1}),
        (text, {}),
        key=text,
    )
    assert (shop.paid[0][0], shop.agent().sync.get(run.id).calls[0].result) == (text, text)
    assert shop.agent().sync.run(text).messages[0].text == text


def test_another_agent_or_one_without_the_tool_leaves_the_run_alone(approved, provider):
    for agent, words in (
        (approved.agent(agent={"name": "other"}), "belongs to"),
        (Agent(provider.model(), store=approved.store), "lacks"),
    ):
        with pytest.raises(UsageError, match=words):
            agent.sync.resume(approved.run.id)
    assert statuses(approved.current.sync.resume(approved.run.id)) == ["done"]


def test_purge_keeps_keys_unfinished_runs_and_their_earlier_turns(shop, provider):
    agent = shop.agent(key=by_order)
    paid = shop.approved(agent)
    provider.script("Done.")
    agent.sync.run("Gone", after=agent.sync.run("Gone too"))
    earlier = agent.sync.run("Kept")
    waiting = shop.waiting(agent, ("refund", {"order": "B2", "amount": 1}), after=earlier)
    assert (
        toolpost("purge", "--older-than", "1d", "--store", shop.store).stdout == "Removed 0 runs.\n"
    )
    assert (
        toolpost("purge", "--older-than", "0s", "--store", shop.store).stdout == "Removed 3 runs.\n"
    )
    assert [run.id for run in agent.sync.runs()] == [waiting.id, earlier.id]
    provider.by_results({0: calls(REFUND)})
    assert agent.sync.run("Again").calls[0].repeat_of == paid.calls[0].id
