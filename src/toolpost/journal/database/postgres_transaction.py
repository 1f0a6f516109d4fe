"""One transaction on PostgreSQL. Statements wait until an answer is needed, and go together."""

import time
from collections.abc import Sequence
from typing import Any

from psycopg.pq.abc import PGresult

from toolpost.journal.database.base import Database, Row, Transaction
from toolpost.journal.database.pipeline import Pipeline, Statement
from toolpost.journal.database.restores import MovedStoreError
from toolpost.journal.runs import leases

ADVANCE = "toolpost.advance"

_MOST_UNSENT = 50
_IDLE_SHARE = 2 / 3  # of a lease, after which a silent transaction is ended
_WRITERS = "hashtext('toolpost writers')"  # with 0, the lock that every write shares

_BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE"
# All that a transaction relies on, since a server or a pooler may have any defaults.
_SETTINGS = """
    SELECT set_config('idle_in_transaction_session_timeout', ?, true),
        set_config('lock_timeout', ?, true), set_config('statement_timeout', '0', true),
        set_config('extra_float_digits', '1', true),
        set_config('synchronous_commit', CASE current_setting('synchronous_commit')
            WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true)
"""
_JOIN_WRITERS = f"SELECT pg_advisory_xact_lock_shared({_WRITERS}, 0)"
# The server does not count a session as idle while it has only a part of what was being sent.
_END_STALLED = f"""
    SELECT pg_terminate_backend(pid) FROM pg_stat_activity
    WHERE usename = current_user AND datname = current_database()
    AND state = 'active' AND wait_event = 'ClientRead'
    AND state_change < clock_timestamp() - make_interval(secs => ?) AND pid IN (
        SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND objid = 0
        AND classid = {_WRITERS}::oid
    )
"""

# A dump that is loaded makes new tables, a copy is a new database, and a promotion or a recovery
# from an archive begins a new timeline.
PLACE = """concat_ws(
    ' ',
    (SELECT system_identifier FROM pg_control_system()),
    left(pg_walfile_name(pg_current_wal_lsn()), 8),
    (SELECT oid FROM pg_database WHERE datname = current_database()),
    'toolpost_runs'::regclass::oid
)"""
_LOOK = f"""
    {_JOIN_WRITERS}, clock() AS now, {PLACE} AS place,
        (SELECT place FROM toolpost_origin) AS stored
"""

_WAITING_JOB = f"status = 'todo' AND task_name = '{ADVANCE}'"
JOB_INDEX = f"""
    CREATE INDEX IF NOT EXISTS toolpost_jobs ON procrastinate_jobs ((args->>'run_id'))
    WHERE {_WAITING_JOB}
"""
_ENQUEUE = """
    SELECT procrastinate_defer_jobs_v1(ARRAY[ROW(
        ?, ?, 0, NULL, NULL,
        jsonb_build_object('run_id', ?::text), to_timestamp(nullif(?::float8, 0))
    )]::procrastinate_job_to_defer_v1[])
"""
# Timers that a decision made pointless would otherwise slow every fetch until they fired.
_DEQUEUE = f"""
    DELETE FROM procrastinate_jobs WHERE id IN (
        SELECT id FROM procrastinate_jobs WHERE {_WAITING_JOB} AND args->>'run_id' = ?
        FOR UPDATE SKIP LOCKED
    )
"""


def queue_of(agent: str) -> str:
    """Each agent has its own queue, so a worker is never handed another agent's run."""
    return f"toolpost.{agent}"


def end_stalled_writers(transaction: Transaction) -> bool:
    """Those of ours that froze or were cut off in the middle of a send. Whether there were any."""
    return bool(transaction.rows(_END_STALLED, (leases.LEASE_SECONDS * _IDLE_SHARE,)))


class PostgresTransaction(Transaction):
    """Until `begin`, the statements that go together are a transaction of their own."""

    skip_locked = "FOR UPDATE SKIP LOCKED"

    def __init__(self, pipeline: Pipeline, database: Database) -> None:
        self._pipeline = pipeline
        self._database = database
        self._unsent: list[Statement] = []
        self._required: dict[int, type[Exception]] = {}  # by place among the unsent
        self._ahead: dict[tuple[Any, ...], int] = {}  # the place of each query that is read ahead
        self._answers: dict[tuple[Any, ...], PGresult] = {}  # to those, each of which is used once
        self._is_looking = False  # the third of the unsent is _LOOK
        self._has_moved = False

    def begin(self, look: bool = False, patient: bool = False) -> None:
        """With `look`, the first answer sets the clock, and raises MovedStoreError after a restore.

        Unless it is `patient`, a frozen process loses its locks before its lease, and others wait
        that long for them.
        """
        lease_ms = 0 if patient else leases.LEASE_SECONDS * 1000
        limits = f"{lease_ms * _IDLE_SHARE:.0f}", f"{lease_ms * 0.8:.0f}"
        self._unsent.append(self._pipeline.statement(_BEGIN, prepare=False))
        self.execute(_SETTINGS, limits)
        self.execute(_LOOK if look else _JOIN_WRITERS)
        self._is_looking = look

    def limit_lock_waits(self, seconds: float) -> None:
        self.execute("SELECT set_config('lock_timeout', ?, true)", (f"{seconds * 1000:.0f}",))

    def finish_checks(self) -> None:
        """Raises whatever forbids the commit."""
        if self._is_looking or self._has_moved or self._required:
            self.send()

    def commit(self) -> None:
        self._unsent.append(self._pipeline.statement("COMMIT", prepare=False))
        self.send()

    def send(self) -> list[PGresult]:
        unsent, self._unsent, asked = self._unsent, [], time.time()
        required, self._required = self._required, {}
        ahead, self._ahead = self._ahead, {}
        results = self._pipeline.send(unsent) if unsent else []
        if self._is_looking:
            self._is_looking = False
            self._pipeline.check(results[:3])
            (look,) = self._pipeline.rows_of(results[2])
            self._database.set_clock(look["now"], asked)
            self._has_moved = look["place"] != look["stored"]
        if self._has_moved:
            raise MovedStoreError
        for place, error in required.items():  # which may be why a later statement failed
            if results[place].command_tuples == 0:
                raise error
        self._pipeline.check(results)
        self._answers |= {query: results[place] for query, place in ahead.items()}
        return results

    def now(self) -> float:
        if self._is_looking or self._has_moved:
            self.send()
        return self._database.now()

    def execute(self, sql: str, values: Sequence[Any] = ()) -> None:
        if len(self._unsent) >= _MOST_UNSENT:
            self.send()
        self._unsent.append(self._pipeline.statement(sql, values))

    def count_changed(self, sql: str, values: Sequence[Any] = ()) -> int:
        self.execute(sql, values)
        return self.send()[-1].command_tuples or 0

    def require_change(self, sql: str, values: Sequence[Any], otherwise: type[Exception]) -> None:
        self.execute(sql, values)
        self._required[len(self._unsent) - 1] = otherwise

    def rows(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        if self._answers and (answer := self._answers.pop((sql, *values), None)):
            return self._pipeline.rows_of(answer)
        self.execute(sql, values)
        return self._pipeline.rows_of(self.send()[-1])

    def read_ahead(self, sql: str, values: Sequence[Any] = ()) -> None:
        self.execute(sql, values)
        self._ahead[sql, *values] = len(self._unsent) - 1

    def has_table(self, name: str) -> bool:
        return self.column("found", "SELECT to_regclass(?) AS found", (name,)) != [None]

    def serialise(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtext('toolpost'), hashtext(?))", (name,))

    def exclude_other_writers(self) -> None:
        self.execute(f"SELECT pg_advisory_xact_lock({_WRITERS}, 0)")

    def enqueue(self, agent: str, run_id: str, due: float | None) -> None:
        self.execute(_DEQUEUE, (run_id,))
        if due is not None:
            self.execute(_ENQUEUE, (queue_of(agent), ADVANCE, run_id, due))
