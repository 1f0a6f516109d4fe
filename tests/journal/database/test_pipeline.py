"""Statements that go to PostgreSQL together."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.faults import connect
from support.journal import Journal
from toolpost import Agent, StoreError, tool, worker
from toolpost.journal.database.pipeline import Pipeline
from toolpost.journal.runs import leases
from toolpost.journal.store import open_store

ADD = "INSERT INTO notes (id, body) VALUES (?, ?)"


@pytest.fixture
def journal(postgres):
    journal = Journal(postgres.database())
    journal.execute("CREATE TABLE notes (id INTEGER PRIMARY KEY, body TEXT)")
    return journal


def add(transaction, *ids, body=""):
    for id in ids:
        transaction.execute(ADD, (id, body))


def test_changes_go_with_the_commit(journal, monkeypatch):
    sent, send = [], Pipeline.send
    monkeypatch.setattr(Pipeline, "send", lambda self, some: sent.append(some) or send(self, some))

    def read_and_add(transaction):
        assert transaction.rows("SELECT id FROM notes") == []
        add(transaction, 1, 2, 3)

    journal(read_and_add)
    assert len(sent) == 2
    assert journal.column("id", "notes") == [1, 2, 3]


def test_a_read_sees_the_changes_that_were_waiting(journal):
    def add_and_read(transaction):
        add(transaction, *range(120))
        return transaction.column("notes", "SELECT count(*) AS notes FROM notes")

    assert journal(add_and_read) == [120]


@pytest.mark.parametrize("bad", ["INSERT INTO notes VALUES (1, 'twice')", "DELETE FROM nowhere"])
def test_one_that_fails_takes_the_others_with_it_and_they_work_afterwards(journal, bad):
    def work(transaction, middle):
        add(transaction, 1)
        transaction.execute(middle)
        transaction.execute("UPDATE notes SET body = ?", ("changed",))

    for _ in range(2):
        with pytest.raises(StoreError, match=r"duplicate key|does not exist"):
            journal(work, bad)
    assert journal.column("id", "notes") == []
    journal(work, "SELECT 1")
    assert journal.column("body", "notes") == ["changed"]


def test_large_values_and_large_answers_do_not_block_each_other(journal):
    body = "é" * 2_000_000

    def echo(transaction):
        for _ in range(8):
            transaction.execute("SELECT ?::text", (body,))
        return transaction.column("body", "SELECT ?::text AS body", (body,))

    assert journal(echo) == [body]


def test_a_connection_does_not_gather_prepared_statements_for_ever(journal):
    for number in range(600):
        assert journal(lambda t, n=number: t.column("n", f"SELECT {n} AS n")) == [number]
    assert 0 < len(journal.column("name", "pg_prepared_statements")) <= 256


def test_a_deadlock_among_the_last_changes_is_tried_again(journal):
    journal(add, 1, 2)
    both_hold_one, tries = threading.Barrier(2, timeout=60), []

    def change_both(transaction, first, second):
        tries.append(first)
        transaction.count_changed("UPDATE notes SET body = body || 'x' WHERE id = ?", (first,))
        if tries.count(first) == 1:
            both_hold_one.wait()
        transaction.execute("UPDATE notes SET body = body || 'x' WHERE id = ?", (second,))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda ids: journal(change_both, *ids), [(1, 2), (2, 1)]))
    assert len(tries) > 2
    assert journal.column("body", "notes") == ["xx", "xx"]


def test_changes_that_need_no_answer_still_wait_for_a_restore_to_be_dealt_with(journal):
    journal.execute("UPDATE toolpost_origin SET place = 'elsewhere'")
    copy = "INSERT INTO notes SELECT count(*), max(restored) FROM toolpost_origin"
    journal(lambda transaction: transaction.execute(copy))
    (restored,) = journal.column("body", "notes")
    assert float(restored) > 0


def test_a_writer_that_freezes_in_the_middle_of_a_large_batch_is_ended(journal, monkeypatch):
    monkeypatch.setattr(leases, "LEASE_SECONDS", 1.5)
    journal(add, 1)
    is_frozen, thawed, queue = threading.Event(), threading.Event(), Pipeline._queue

    def freeze_at_first_commit(pipeline, statement):
        if statement.signature[0] == b"COMMIT" and not is_frozen.is_set():
            is_frozen.set()
            thawed.wait(60)
        return queue(pipeline, statement)

    def change(transaction, body):
        transaction.count_changed("UPDATE notes SET body = ?", (body,))
        add(transaction, 2, 3, body=body)

    monkeypatch.setattr(Pipeline, "_queue", freeze_at_first_commit)
    with ThreadPoolExecutor(1) as pool:
        frozen = pool.submit(journal, change, "x" * 20_000)
        is_frozen.wait(60)
        try:
            journal(change, "mine")
        finally:
            thawed.set()
        assert isinstance(frozen.exception(), StoreError)
    assert journal.column("body", "notes") == ["mine"] * 3


def test_a_databases_own_timeouts_do_not_cut_a_wait_for_other_writers(postgres):
    url = postgres.database()
    with connect(url) as connection:
        for setting in ("statement_timeout", "lock_timeout"):
            connection.execute(f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting} = 300")
    journal, is_excluding = Journal(url), threading.Event()

    def exclude(transaction):
        transaction.exclude_other_writers()
        transaction.rows("SELECT 1")
        is_excluding.set()
        transaction.rows("SELECT pg_sleep(1)")

    with ThreadPoolExecutor(1) as pool:
        pool.submit(journal, exclude)
        is_excluding.wait(60)
        assert journal(lambda t: t.column("one", "SELECT 1 AS one")) == [1]


def test_a_database_holds_any_text_or_is_refused_when_it_is_prepared(postgres):
    @tool(effect="write", confirm=False)
    def pay() -> str:
        return "付了 5 €"

    url = postgres.database(migrated=False)
    with connect(url) as connection:
        for encoding in ("sql_ascii", "latin1"):
            name = url.rpartition("/")[2] + encoding
            connection.execute(f"CREATE DATABASE {name} ENCODING '{encoding}' TEMPLATE template0")
    with pytest.raises(StoreError, match="encoding LATIN1"):
        worker.migrate(open_store(f"{url}latin1").database)
    worker.migrate(open_store(f"{url}sql_ascii").database)
    agent = Agent(None, [pay], store=f"{url}sql_ascii")
    assert agent.sync.get(agent.sync.call(pay).run_id).calls[0].result == "付了 5 €"
