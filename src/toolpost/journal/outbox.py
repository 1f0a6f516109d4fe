"""Notices, written with the events that they tell of and kept until every receiver has them."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from toolpost.basics.json_text import Json, loads, to_text
from toolpost.journal.database import conditions
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs.summary_rows import owner_columns
from toolpost.machine import events as ev
from toolpost.machine.access import Access
from toolpost.machine.calls.actions import is_partly_done
from toolpost.machine.calls.record import call_record, timestamp
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.notices import NoticeCause, notice_causes


class OutboxEntry(NamedTuple):
    """A notice that this process has taken on."""

    id: str
    body: Json
    tries: int  # this one included
    received_by: list[str]


def add(
    transaction: Transaction,
    loaded: LoadedRun,
    events: Sequence[ev.Event],
    status_before: str,
) -> None:
    state = loaded.run
    rows = [
        {"id": cause.id, "run_id": state.id, "at": state.updated}
        | owner_columns(state)
        | {"body": to_text(_body(loaded, cause))}
        for cause in notice_causes(state, events, status_before)
    ]
    transaction.insert("toolpost_notices", rows)


def _body(loaded: LoadedRun, cause: NoticeCause) -> Json:
    state = loaded.run
    return {
        "id": cause.id,
        "type": cause.type,
        "timestamp": timestamp(state.updated),
        "run_id": state.id,
        "status": state.status,
        "partly_done": is_partly_done(state),
        "call": cause.call and call_record(loaded, cause.call),
        "principal": {
            "id": state.opened.principal,
            "tenant": state.opened.tenant,
            "scopes": state.scopes,
            "attributes": loaded.masker.deep(state.attributes),
        },
    }


def take(transaction: Transaction, agent: str, seconds: float, limit: int) -> list[OutboxEntry]:
    """Due notices, oldest first. If their taker dies they are due again in `seconds`."""
    sql = f"""
        UPDATE toolpost_notices SET due = clock() + ?, tries = tries + 1 WHERE id IN (
            SELECT id FROM toolpost_notices WHERE agent = ? AND due <= clock()
            ORDER BY due, at LIMIT ? {transaction.skip_locked}
        ) RETURNING id, at, body, tries, received_by
    """
    rows = sorted(transaction.rows(sql, (seconds, agent, limit)), key=lambda row: row["at"])
    return [
        OutboxEntry(row["id"], loads(row["body"]), row["tries"], loads(row["received_by"]))
        for row in rows
    ]


def remove(transaction: Transaction, id: str) -> None:
    transaction.execute("DELETE FROM toolpost_notices WHERE id = ?", (id,))


def put_off(
    transaction: Transaction, id: str, seconds: float, received_by: Collection[str]
) -> None:
    sql = "UPDATE toolpost_notices SET due = clock() + ?, received_by = ? WHERE id = ?"
    transaction.execute(sql, (seconds, to_text(sorted(received_by)), id))


def seconds_to_next(transaction: Transaction, agent: str) -> float | None:
    """None if nothing is left to deliver."""
    sql = "SELECT min(due) - clock() AS seconds FROM toolpost_notices WHERE agent = ?"
    (seconds,) = transaction.column("seconds", sql, (agent,))
    return None if seconds is None else max(0.0, float(seconds))


def backlog(transaction: Transaction, access: Access) -> tuple[int, float]:
    """How many notices are undelivered, and the age of the oldest in seconds."""
    where = conditions.of_runs(access, {})
    sql = (
        f"SELECT count(*) AS notices, clock() - min(at) AS age FROM toolpost_notices WHERE {where}"
    )
    (row,) = transaction.rows(sql, where.values)
    return row["notices"], row["age"] or 0.0
