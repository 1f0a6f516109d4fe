"""The store in PostgreSQL."""

import math
import os
import time
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress
from functools import lru_cache
from typing import Any

from toolpost.basics.errors import StoreError
from toolpost.basics.redact import Masker
from toolpost.journal.database import restores, tables
from toolpost.journal.database.base import Database, Row, T, Transaction, Work
from toolpost.journal.database.migrations import migrate
from toolpost.journal.runs import leases
from toolpost.system.extras import needs
from toolpost.system.threads import after_fork

with needs("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict
    from psycopg.rows import DictRow, dict_row

ADVANCE = "toolpost.advance"
ANSWER_SECONDS = 15.0  # for each statement, after which its connection counts as lost

_CONNECT_SECONDS = 5
_MOST_IDLE = 12
_TRIES = 4
_WRITERS = "hashtext('toolpost writers'), 0"  # the lock that every write shares

# What a standby, or a primary that was made read-only, answers to a write.
_READ_ONLY = (psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.FeatureNotSupported)

_WAITING_JOB = f"status = 'todo' AND task_name = '{ADVANCE}'"
_JOB_INDEX = f"""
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


def is_pooled(info: psycopg.ConnectionInfo, serving_pid: int) -> bool:
    """A pooler gives its clients ids of its own, and may keep no session for them."""
    return info.backend_pid != serving_pid


def queue_of(agent: str) -> str:
    """Each agent has its own queue, so a worker is never handed another agent's run."""
    return f"toolpost.{agent}"


# A dump that is loaded makes new tables, a copy is a new database, and a promotion or a recovery
# from an archive begins a new timeline.
_PLACE = """concat_ws(
    ' ',
    (SELECT system_identifier FROM pg_control_system()),
    left(pg_walfile_name(pg_current_wal_lsn()), 8),
    (SELECT oid FROM pg_database WHERE datname = current_database()),
    'toolpost_runs'::regclass::oid
)"""
_LOOK = f"""
    SELECT date_part('epoch', clock_timestamp()) AS now, {_PLACE} AS place,
        (SELECT place FROM toolpost_origin) AS stored
"""


def _begin(idle_seconds: float) -> str:
    """All that a transaction relies on, since a server or a pooler may have any defaults.

    A frozen process loses its row locks before its lease, and others wait that long for them.
    """
    return f"""
        BEGIN ISOLATION LEVEL READ COMMITTED READ WRITE;
        SELECT set_config('idle_in_transaction_session_timeout', '{idle_seconds * 1000:.0f}', true),
            set_config('lock_timeout', '{leases.LEASE_SECONDS * 800:.0f}', true),
            set_config('statement_timeout', '0', true), pg_advisory_xact_lock_shared({_WRITERS}),
            set_config('extra_float_digits', '1', true),
            set_config('synchronous_commit', CASE current_setting('synchronous_commit')
                WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END, true)
    """


@lru_cache(maxsize=512)
def _translate(sql: str) -> bytes:
    now = "date_part('epoch', clock_timestamp())"
    return sql.replace("%", "%%").replace("?", "%s").replace("clock()", now).encode()


class _SilenceError(psycopg.OperationalError):
    pass


class _Connection(psycopg.Connection[DictRow]):
    """A connection that gives up on a server which has gone silent."""

    seconds: float | None = ANSWER_SECONDS

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.seconds)
        except psycopg.errors._WaitTimeout:  # noqa: SLF001
            self.close()
            raise _SilenceError(f"it gave no answer in {self.seconds:g} seconds") from None


class _Transaction(Transaction):
    skip_locked = "FOR UPDATE SKIP LOCKED"

    def __init__(self, connection: _Connection, database: Database) -> None:
        self._cursor = connection.cursor()
        self._database = database
        self._unsent: dict[str, tuple[str, Sequence[Any]]] = {}  # by table

    def now(self) -> float:
        return self._database.now()

    def begin(self) -> Row:
        """In one round trip, with a look at the server's clock and at where the store is."""
        asked = time.time()
        self._cursor.execute(
            f"{_begin(leases.LEASE_SECONDS * 2 / 3)}; {_LOOK}".encode(), prepare=False
        )
        (look,) = self._cursor.set_result(-1).fetchall()
        self._database.set_clock(look["now"], asked)
        return look

    def execute(self, sql: str, values: Sequence[Any] = ()) -> int:
        self.send_changes()
        return self._cursor.execute(_translate(sql), values).rowcount

    def rows(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        self.send_changes()
        return list(self._cursor.execute(_translate(sql), values).fetchall())

    def change(self, table: str, sql: str, values: Sequence[Any]) -> None:
        """Neighbouring changes to different tables go as one statement, in one round trip."""
        if table in self._unsent:
            self.send_changes()
        self._unsent[table] = sql, values

    def send_changes(self) -> None:
        if not self._unsent:
            return
        changes, self._unsent = list(self._unsent.values()), {}
        *first, last = [sql for sql, _ in changes]
        ahead = ", ".join(f"change{number} AS ({sql})" for number, sql in enumerate(first))
        whole = f"WITH {ahead} {last}" if first else last
        self._cursor.execute(_translate(whole), [each for _, values in changes for each in values])

    def has_table(self, name: str) -> bool:
        return self.column("found", "SELECT to_regclass(?) AS found", (name,)) != [None]

    def serialise(self, name: str) -> None:
        self.execute("SELECT pg_advisory_xact_lock(hashtext('toolpost'), hashtext(?))", (name,))

    def exclude_other_writers(self) -> None:
        self.execute(f"SELECT pg_advisory_xact_lock({_WRITERS})")

    def enqueue(self, agent: str, run_id: str, due: float | None) -> None:
        self.execute(_DEQUEUE, (run_id,))
        if due is not None:
            self.execute(_ENQUEUE, (queue_of(agent), ADVANCE, run_id, due))


class Postgres(Database):
    """Connections open when they are needed, so the store is back as soon as its server is."""

    has_workers = True

    def __init__(self, url: str) -> None:
        super().__init__(readers=4, writers=8)
        try:
            parts = conninfo_to_dict(url)
        except psycopg.Error:
            raise StoreError(
                "The store's URL is malformed. Write postgresql://USER:PASSWORD@HOST/DATABASE."
            ) from None
        self.url = url
        self.name = f"postgresql://{parts.get('host', '')}/{parts.get('dbname', '')}"
        self._mask = Masker([str(parts.get("password") or "")])
        self._is_checked = False
        self._idle: list[_Connection] = []
        self._all: weakref.WeakSet[_Connection] = weakref.WeakSet()
        weakref.finalize(self, _close_all, self._idle)
        after_fork(self._disown_connections)

    def read_now(self, work: Work[T], seconds: float | None = None) -> T:
        return self._run(work, seconds, in_transaction=False)

    def write_now(self, work: Work[T], durable: bool = True, seconds: float | None = None) -> T:
        """Always durable: the server can restart alone, and drivers would outlive what it lost."""
        return self._run(work, seconds, in_transaction=True)

    def scrub(self) -> None:
        """Rewriting tables locks them, so that is left to the operator, as the manual says."""

    def migrate(self, queue_schema: str) -> None:
        try:
            with closing(self._connect(None)) as connection:
                connection.seconds = None
                transaction = _Transaction(connection, self)
                transaction.execute(f"{_begin(idle_seconds=0)}; SET LOCAL lock_timeout = 0")
                transaction.serialise("")
                migrate.migrate(transaction, self.name, tables.POSTGRES)
                if not transaction.has_table("procrastinate_jobs"):
                    connection.execute(queue_schema.encode())
                self._check_job_tables(transaction)
                transaction.execute(_JOB_INDEX)
                self._note_origin(transaction)
                transaction.execute("COMMIT")
        except psycopg.Error as error:
            raise self._failure(error) from None

    def _check_job_tables(self, transaction: Transaction) -> None:
        """Tables that were there before are the application's, and so are not ours to migrate."""
        sql = "SELECT to_regproc('procrastinate_defer_jobs_v1') AS found"
        if transaction.column("found", sql) == [None]:
            raise StoreError(
                f"The store {self.name} has the tables of an older Procrastinate. Apply that "
                "library's migrations first, or give toolpost a database of its own."
            )

    def _run(self, work: Work[T], seconds: float | None, in_transaction: bool) -> T:
        for tries_left in reversed(range(_TRIES)):
            connection, was_idle, is_committing = None, False, False
            try:
                connection, was_idle = self._take(seconds)
                transaction = _Transaction(connection, self)
                if in_transaction:
                    self._begin(connection, transaction)
                result = work(transaction)
                transaction.send_changes()
                if not in_transaction:
                    return result
                is_committing = True
                transaction.execute("COMMIT")
                return result
            except psycopg.Error as error:
                failure = self._failure(error)
                if connection and isinstance(error, _READ_ONLY):  # the address may have moved on
                    connection.close()
                is_lost = connection is not None and connection.closed
                if is_lost:  # the others most likely went with it
                    _close_all(self._idle)
                was_stale = was_idle and is_lost and not isinstance(error, _SilenceError)
                may_retry = was_stale or isinstance(error, psycopg.errors.DeadlockDetected)
                if is_committing or not (may_retry and tries_left):
                    break
            finally:
                if connection:
                    self._give_back(connection)
        raise failure  # outside the handler, whose exception may quote a row

    def _begin(self, connection: _Connection, transaction: _Transaction) -> None:
        """A restore is dealt with before any other work, and whatever becomes of that."""
        look = transaction.begin()
        if look["place"] != look["stored"]:
            seconds, connection.seconds = connection.seconds, None  # it may read a large table
            self._note_origin(transaction)
            transaction.execute("COMMIT")
            connection.seconds = seconds
            transaction.begin()

    def _note_origin(self, transaction: Transaction) -> None:
        (place,) = transaction.column("place", f"SELECT {_PLACE} AS place")
        restores.move_to(transaction, restores.Origin(place), self.name)

    def _take(self, seconds: float | None) -> tuple[_Connection, bool]:
        with suppress(IndexError):
            connection = self._idle.pop()
            connection.seconds = seconds or ANSWER_SECONDS
            return connection, True
        connection = self._connect(seconds)
        try:
            if not self._is_checked:
                self._check(connection)
        except BaseException:
            connection.close()
            raise
        return connection, False

    def _give_back(self, connection: _Connection) -> None:
        try:
            connection.rollback()
        except psycopg.Error:
            connection.close()
        if connection.closed or len(self._idle) >= _MOST_IDLE:
            connection.close()
        else:
            self._idle.append(connection)

    def _connect(self, seconds: float | None) -> _Connection:
        connection = _Connection.connect(
            self.url,
            autocommit=True,
            row_factory=dict_row,
            connect_timeout=math.ceil(seconds or _CONNECT_SECONDS),
        )
        self._all.add(connection)
        connection.seconds = seconds or ANSWER_SECONDS
        (server,) = connection.execute("SELECT pg_backend_pid() AS pid").fetchall()
        if is_pooled(connection.info, server["pid"]):
            connection.prepare_threshold = None
        return connection

    def _check(self, connection: _Connection) -> None:
        transaction = _Transaction(connection, self)
        version = tables.version_of(transaction)
        tables.check_not_newer(version, self.name)
        if version < tables.VERSION:
            problem = f"has the older format {version}" if version else "is not prepared"
            raise StoreError(f"The store {self.name} {problem}. Run: toolpost migrate --store URL")
        with suppress(*_READ_ONLY, psycopg.errors.InsufficientPrivilege):  # reports can use those
            self._begin(connection, transaction)
        connection.rollback()
        self._is_checked = True

    def _disown_connections(self) -> None:
        """A child closes its copies of the sockets, and says nothing on them."""
        for connection in self._all:
            if not connection.closed:
                os.close(connection.fileno())
                _inherited.append(connection)
        self._all.clear()
        self._idle.clear()

    def _failure(self, error: psycopg.Error) -> StoreError:
        cause = self._mask(str(error).partition("\n")[0])  # later lines quote the row
        return StoreError(f"The store {self.name} cannot be used: {cause}")


_inherited: list[_Connection] = []  # kept, so that nothing ever tries to close them properly


def _close_all(connections: list[_Connection]) -> None:
    with suppress(IndexError):
        while True:
            connections.pop().close()
