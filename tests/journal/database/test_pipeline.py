"""Statements that go to PostgreSQL together."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.journal import Journal
from toolpost import StoreError
from toolpost.journal.database.pipeline import Pipeline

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
