"""The store in PostgreSQL: its connections, and what is tried again when one fails."""

import math
import os
import weakref
from collections.abc import Sequence
from contextlib import closing, suppress

from toolpost.basics.errors import StoreError
from toolpost.basics.redact import Masker
from toolpost.journal.database import restores, tables
from toolpost.journal.database.base import Database, T, Transaction, Work
from toolpost.journal.database.group_commit import GroupCommit
from toolpost.journal.database.migrations import migrate
from toolpost.system.extras import needs
from toolpost.system.threads import after_fork

with needs("postgres"):
    import psycopg
    from psycopg.conninfo import conninfo_to_dict

    from toolpost.journal.database.pipeline import Connection, Pipeline, SilenceError
    from toolpost.journal.database.postgres_transaction import (
        JOB_INDEX,
        PLACE,
        PostgresTransaction,
        end_stalled_writers,
    )

ANSWER_SECONDS = 15.0  # for each round trip, after which its connection counts as lost

_CONNECT_SECONDS = 5
_MOST_IDLE = 12
_TRIES = 4
# For which one lock, or one silent connection, can hold up the writes that share a commit.
_GROUP_LOCK_SECONDS = 0.1
_GROUP_ANSWER_SECONDS = 2.0

# What a standby, or a primary that was made read-only, answers to a write.
_READ_ONLY = (psycopg.errors.ReadOnlySqlTransaction, psycopg.errors.FeatureNotSupported)


def is_pooled(info: psycopg.ConnectionInfo, serving_pid: int) -> bool:
    """A pooler gives its clients ids of its own, and may keep no session for them."""
    return info.backend_pid != serving_pid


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
        self._group_commit = GroupCommit()
        self._idle: list[Pipeline] = []
        self._all: weakref.WeakSet[Connection] = weakref.WeakSet()
        weakref.finalize(self, _close_all, self._idle)
        after_fork(self, Postgres._disown_connections)

    def read_now(self, work: Work[T], seconds: float | None = None) -> T:
        return self._run(work, seconds, in_transaction=False)

    def write_now(self, work: Work[T], durable: bool = True, seconds: float | None = None) -> T:
        """Always durable: the server can restart alone, and drivers would outlive what it lost."""
        return self._run(work, seconds, in_transaction=True)

    async def write_with_others(self, work: Work[None], durable: bool) -> None:
        if not await self._group_commit.write(work, self._write_together):
            await self.write(work, durable)

    def _write_together(self, works: Sequence[Work[None]]) -> None:
        def each(transaction: Transaction) -> None:
            transaction.limit_lock_waits(_GROUP_LOCK_SECONDS)
            for work in works:
                work(transaction)

        self.write_now(each, True, min(_GROUP_ANSWER_SECONDS, ANSWER_SECONDS))

    def scrub(self) -> None:
        """Rewriting tables locks them, so that is left to the operator, as the manual says."""

    def migrate(self, queue_schema: str) -> None:
        try:
            with closing(self._connect(None)) as pipeline:
                pipeline.connection.seconds = None
                transaction = PostgresTransaction(pipeline, self)
                transaction.begin(patient=True)
                transaction.serialise("")
                self._check_encoding(transaction)
                migrate.migrate(transaction, self.name, tables.POSTGRES)
                if not transaction.has_table("procrastinate_jobs"):
                    pipeline.connection.execute(queue_schema.encode())
                self._check_job_tables(transaction)
                transaction.execute(JOB_INDEX)
                self._note_origin(transaction)
                transaction.commit()
        except psycopg.Error as error:
            raise self._failure(error) from None

    def _check_encoding(self, transaction: Transaction) -> None:
        """A new store must hold any result. SQL_ASCII keeps whatever bytes it is given."""
        (encoding,) = transaction.column("server_encoding", "SHOW server_encoding")
        if encoding not in ("UTF8", "SQL_ASCII") and not tables.version_of(transaction):
            raise StoreError(
                f"The store {self.name} has the encoding {encoding}, which cannot hold all text. "
                "Give toolpost a database with ENCODING 'UTF8'."
            )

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
            pipeline, was_idle, is_committing = None, False, False
            try:
                pipeline, was_idle = self._take(seconds)
                if not in_transaction:
                    return self._read(pipeline, work)
                transaction, result = self._write_uncommitted(pipeline, work)
                is_committing = True
                transaction.commit()
                return result
            except psycopg.Error as error:
                failure = self._failure(error)
                if pipeline and isinstance(error, _READ_ONLY):  # the address may have moved on
                    pipeline.close()
                is_lost = pipeline is not None and pipeline.connection.closed
                if is_lost:  # the others most likely went with it
                    _close_all(self._idle)
                was_stale = was_idle and is_lost and not isinstance(error, SilenceError)
                may_retry = (was_stale and not is_committing) or self._is_way_clear(pipeline, error)
                if not (may_retry and tries_left):
                    break
            finally:
                if pipeline:
                    self._give_back(pipeline)
        raise failure  # outside the handler, whose exception may quote a row

    def _is_way_clear(self, pipeline: Pipeline | None, error: psycopg.Error) -> bool:
        """After a deadlock it is. After a long wait for a lock, a stalled holder is ended."""
        if pipeline and isinstance(error, psycopg.errors.LockNotAvailable):
            with suppress(psycopg.Error):
                pipeline.roll_back()
                return self._read(pipeline, end_stalled_writers)
        return isinstance(error, psycopg.errors.DeadlockDetected)

    def _read(self, pipeline: Pipeline, work: Work[T]) -> T:
        transaction = PostgresTransaction(pipeline, self)
        result = work(transaction)
        transaction.send()
        return result

    def _write_uncommitted(
        self, pipeline: Pipeline, work: Work[T]
    ) -> tuple[PostgresTransaction, T]:
        """After a restore the work is rolled back, and runs again when that is dealt with."""
        for _ in range(_TRIES):
            transaction = PostgresTransaction(pipeline, self)
            transaction.begin(look=True)
            with suppress(restores.MovedStoreError):
                result = work(transaction)
                transaction.finish_checks()
                return transaction, result
            pipeline.roll_back()
            self._deal_with_restore(pipeline)
        raise StoreError(
            f"The store {self.name} seems to be another one each time that it is used."
        )

    def _deal_with_restore(self, pipeline: Pipeline) -> None:
        connection, transaction = pipeline.connection, PostgresTransaction(pipeline, self)
        seconds, connection.seconds = connection.seconds, None  # it may read a large table
        transaction.begin()
        self._note_origin(transaction)
        transaction.commit()
        connection.seconds = seconds

    def _note_origin(self, transaction: Transaction) -> None:
        (place,) = transaction.column("place", f"SELECT {PLACE} AS place")
        restores.move_to(transaction, restores.Origin(place), self.name)

    def _take(self, seconds: float | None) -> tuple[Pipeline, bool]:
        with suppress(IndexError):
            pipeline = self._idle.pop()
            pipeline.connection.seconds = seconds or ANSWER_SECONDS
            return pipeline, True
        pipeline = self._connect(seconds)
        try:
            if not self._is_checked:
                self._check(pipeline)
        except BaseException:
            pipeline.close()
            raise
        return pipeline, False

    def _give_back(self, pipeline: Pipeline) -> None:
        try:
            pipeline.roll_back()
        except psycopg.Error:
            pipeline.close()
        if pipeline.connection.closed or pipeline.is_full or len(self._idle) >= _MOST_IDLE:
            pipeline.close()
        else:
            self._idle.append(pipeline)

    def _connect(self, seconds: float | None) -> Pipeline:
        connection = Connection.connect(
            self.url,
            autocommit=True,
            client_encoding="utf8",
            prepare_threshold=None,
            connect_timeout=math.ceil(seconds or _CONNECT_SECONDS),
        )
        self._all.add(connection)
        connection.seconds = seconds or ANSWER_SECONDS
        ((serving_pid,),) = connection.execute("SELECT pg_backend_pid()").fetchall()
        return Pipeline(connection, prepares=not is_pooled(connection.info, serving_pid))

    def _check(self, pipeline: Pipeline) -> None:
        version = self._read(pipeline, tables.version_of)
        tables.check_not_newer(version, self.name)
        if version < tables.VERSION:
            problem = f"has the older format {version}" if version else "is not prepared"
            raise StoreError(f"The store {self.name} {problem}. Run: toolpost migrate --store URL")
        with suppress(*_READ_ONLY, psycopg.errors.InsufficientPrivilege):  # reports can use those
            self._write_uncommitted(pipeline, lambda _: None)
        pipeline.roll_back()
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


_inherited: list[Connection] = []  # kept, so that nothing ever tries to close them properly


def _close_all(pipelines: list[Pipeline]) -> None:
    with suppress(IndexError):
        while True:
            pipelines.pop().close()
