"""The store in one SQLite file."""

import os
import random
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from toolpost.basics.errors import StoreError
from toolpost.journal.database import restores, tables
from toolpost.journal.database.base import Database, Row, T, Transaction, Work
from toolpost.journal.database.migrations import migrate
from toolpost.journal.database.sqlite_marker import MarkerFile, next_stamp

LOCK_WAIT_SECONDS = 10.0
OLDEST_VERSION = (3, 35)  # for RETURNING

_READERS = 4


class _Connection(Transaction):
    """One connection, opened on first use. Whoever uses or closes it holds `lock`."""

    def __init__(self, path: str) -> None:
        self.skew = 0.0  # only a sandbox's clock is not the machine's
        self.lock = threading.Lock()
        self._path = path
        self._open: sqlite3.Connection | None = None
        self._durable: bool | None = None

    def now(self) -> float:
        return time.time() + self.skew

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def raw(self) -> sqlite3.Connection:
        if self._open is None:
            raw = sqlite3.connect(
                self._path, timeout=0, isolation_level=None, check_same_thread=False
            )
            raw.row_factory = sqlite3.Row
            raw.text_factory = _text  # the default's error would quote a damaged row
            raw.create_function("clock", 0, self.now)
            self._open, self._durable = raw, None
        return self._open

    def execute(self, sql: str, values: Sequence[Any] = ()) -> None:
        self.raw.execute(sql, values)

    def count_changed(self, sql: str, values: Sequence[Any] = ()) -> int:
        return self.raw.execute(sql, values).rowcount

    def rows(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        return self.raw.execute(sql, values).fetchall()

    def has_table(self, name: str) -> bool:
        return self.row("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)) is not None

    def serialise(self, name: str) -> None:
        """There is one writer at a time anyway."""

    def enqueue(self, agent: str, run_id: str, due: float | None) -> None:
        """A server on SQLite finds due runs by looking."""

    def read(self, work: Work[T]) -> T:
        return self._transact("BEGIN", work)

    def write(self, work: Work[T], durable: bool) -> T:
        if not self.is_open or self._durable is None:
            self.execute("PRAGMA fullfsync = ON")
            self.execute("PRAGMA secure_delete = FAST")
        if self._durable != durable:
            self.execute("PRAGMA synchronous = FULL" if durable else "PRAGMA synchronous = NORMAL")
            self._durable = durable
        return self._transact("BEGIN IMMEDIATE", work)

    def close(self) -> None:
        if self._open:
            with suppress(sqlite3.Error):
                self._open.close()
        self._open = None

    def _transact(self, begin: str, work: Work[T]) -> T:
        self.execute(begin)
        try:
            result = work(self)
            self.execute("COMMIT")
        finally:
            if self.raw.in_transaction:
                self.execute("ROLLBACK")
        return result


def _text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


class Sqlite(Database):
    def __init__(self, location: str, before_opening: Callable[[], None] = lambda: None) -> None:
        super().__init__(readers=_READERS, writers=1)
        self._in_memory = location == ":memory:"
        self.name = location if self._in_memory else str(Path(location).expanduser().absolute())
        self._before_opening = before_opening
        self._is_prepared = False
        self._mark = None if self._in_memory else MarkerFile(self.name)
        self._writer = _Connection(self.name)
        self._read_connections = [_Connection(self.name) for _ in range(_READERS)]
        self._inline_readers = [] if self._in_memory else [self._writer, self._read_connections[0]]
        connections = [*self._read_connections, self._writer]
        weakref.finalize(self, _close_all, connections)
        with _forking:
            _connections.update(dict.fromkeys(connections, not self._in_memory))

    def read_now(self, work: Work[T], seconds: float | None = None) -> T:
        if self._in_memory:
            return self.write_now(work, durable=False)

        def attempt() -> T:
            free = [each for each in self._read_connections if not each.lock.locked()]
            connection = free[0] if free else random.choice(self._read_connections)
            with connection.lock:
                return connection.read(work)

        return self._patiently(attempt, seconds)

    def write_now(self, work: Work[T], durable: bool = True, seconds: float | None = None) -> T:
        def attempt() -> T:
            with self._writer.lock:
                return self._write(work, durable)

        return self._patiently(attempt, seconds)

    async def read_inline(self, work: Work[T]) -> T:
        # It is quicker than handing it to a thread, above all with the writer's warm cache.
        for connection in self._inline_readers if self._is_prepared else ():
            if connection.lock.acquire(blocking=False):
                try:
                    with suppress(sqlite3.Error):  # the patient way waits, or names the cause
                        return work(connection)
                finally:
                    connection.lock.release()
        return await self.read(work)

    async def write(self, work: Work[T], durable: bool = True) -> T:
        # With no sync and no wait for a lock, a write takes less time than handing it to a thread.
        if not durable and self._is_prepared and self._writer.lock.acquire(blocking=False):
            try:
                return self._write(work, durable)
            except (sqlite3.Error, OSError) as error:
                if not _is_busy(error):
                    raise self._failure(error) from None
            finally:
                self._writer.lock.release()
        return await super().write(work, durable)

    def move_clock(self, seconds: float) -> None:
        self.skew += seconds
        for connection in (self._writer, *self._read_connections):
            connection.skew = self.skew

    def scrub(self) -> None:
        """Deleted rows linger in free pages and in the write-ahead log, so both are rewritten."""

        def vacuum() -> None:
            with self._writer.lock:
                self._writer.execute("VACUUM")

        def empty_log() -> None:
            with self._writer.lock:
                (outcome,) = self._writer.rows("PRAGMA wal_checkpoint(TRUNCATE)")
            if outcome["busy"]:
                raise _BusyError("a reader keeps removed text in its log")

        self._patiently(vacuum, None)
        self._patiently(empty_log, None)

    def _write(self, work: Work[T], durable: bool) -> T:
        """For the holder of the writer's lock. A restore is dealt with before any other work."""
        mark, stamp = self._mark, 0
        if mark is None:
            return self._writer.write(work, durable)

        def unless_moved(transaction: Transaction) -> T:
            nonlocal stamp
            seen, stored = mark.look(), restores.stored_origin(transaction)
            if seen is None or not stored.is_still(seen):
                raise restores.MovedStoreError
            if durable:
                stamp = next_stamp(stored.stamp)
                transaction.execute("UPDATE toolpost_origin SET stamp = ?", (stamp,))
            return work(transaction)

        try:
            result = self._writer.write(unless_moved, durable)
        except restores.MovedStoreError:
            self._writer.write(partial(self._note_origin, mark), True)
            return self._write(work, durable)
        if durable:
            mark.set(stamp)
        return result

    def _note_origin(self, mark: MarkerFile, transaction: Transaction) -> None:
        was_missing = mark.look() is None
        while (seen := mark.look()) is None:
            mark.create()
        if was_missing:  # a new mark can have the number of the one that is gone
            transaction.execute("UPDATE toolpost_origin SET place = ''")
        restores.move_to(transaction, seen, self.name)

    def _patiently(self, attempt: Callable[[], T], seconds: float | None) -> T:
        deadline = time.monotonic() + (seconds or LOCK_WAIT_SECONDS)
        while True:
            try:
                if not self._is_prepared:
                    self._prepare()
                return attempt()
            except (sqlite3.Error, OSError) as error:
                if not _is_busy(error) or time.monotonic() > deadline:
                    raise self._failure(error) from None
            time.sleep(random.uniform(0.001, 0.01))

    def _prepare(self) -> None:
        """Only a store that is new, restored or of an older format needs the write lock."""
        if sqlite3.sqlite_version_info < OLDEST_VERSION:
            raise StoreError(f"toolpost needs SQLite 3.35 or later, not {sqlite3.sqlite_version}.")
        with self._writer.lock:
            if not self._in_memory:
                self._before_opening()
                _create_privately(Path(self.name))
            version = self._writer.read(tables.version_of)
            tables.check_not_newer(version, self.name)
            self._writer.execute("PRAGMA journal_mode = WAL")
            if version < tables.VERSION:
                self._writer.write(lambda t: migrate.migrate(t, self.name, tables.SQLITE), True)
            seen = self._mark.look() if self._mark else None  # before the store, which leads it
            if not (seen and self._writer.read(restores.stored_origin).is_still(seen)):
                self._write(lambda _: None, durable=True)
            self._is_prepared = True

    def _failure(self, error: Exception) -> StoreError:
        advice = "Check the disk, and the file's permissions."
        if _is_busy(error):
            advice = "Another process holds its lock."
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            advice = "The file is damaged or is no store: restore it from a backup."
        return StoreError(f"The store {self.name} cannot be used: {error}. {advice}")


class _BusyError(sqlite3.OperationalError):
    sqlite_errorname = "SQLITE_BUSY"


def _is_busy(error: Exception) -> bool:
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")


def _create_privately(path: Path) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(FileExistsError):  # closing an existing file would drop our locks on it
        os.close(os.open(path, os.O_CREAT | os.O_EXCL, 0o600))


def _close_all(connections: list[_Connection]) -> None:
    """Closing the last connection folds the write-ahead log into the file."""
    for connection in connections:
        if connection.lock.acquire(timeout=1):
            connection.close()
            connection.lock.release()


# A child inherits SQLite's belief that it holds the file's locks, but not the locks, and what it
# then writes can be lost. So every file is closed before a fork, and opens again on its next use.

_connections: weakref.WeakKeyDictionary[_Connection, bool] = weakref.WeakKeyDictionary()
_forking = threading.Lock()
_paused: list[_Connection] = []


def _before_fork() -> None:
    _forking.acquire()
    for connection, is_of_a_file in list(_connections.items()):
        connection.lock.acquire()
        _paused.append(connection)
        if is_of_a_file:
            connection.close()


def _after_fork() -> None:
    while _paused:
        _paused.pop().lock.release()
    _forking.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork
    )
