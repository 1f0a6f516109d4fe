"""What the store needs of a database."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeVar

from toolpost.basics.errors import StoreError
from toolpost.system.threads import NoThreadError, Pool

T = TypeVar("T")
Row = Mapping[str, Any]

_QUEUE_SECONDS = 20  # the longest that work waits for its turn
_ROWS_AT_ONCE = 500


class Transaction(ABC):
    """SQL is written once, with ? for values and `clock()` for the database's time in seconds."""

    skip_locked = ""  # ends a SELECT that locks its rows and passes over those locked by others

    @abstractmethod
    def execute(self, sql: str, values: Sequence[Any] = ()) -> None:
        """It may be sent with a later statement, and then takes its locks and raises there."""

    @abstractmethod
    def count_changed(self, sql: str, values: Sequence[Any] = ()) -> int:
        """Executes it now, and gives the number of rows that it changed."""

    def require_change(self, sql: str, values: Sequence[Any], otherwise: type[Exception]) -> None:
        """As `execute`, and it raises `otherwise` before the commit if no row was changed."""
        if not self.count_changed(sql, values):
            raise otherwise

    @abstractmethod
    def rows(self, sql: str, values: Sequence[Any] = ()) -> list[Row]: ...

    def read_ahead(self, sql: str, values: Sequence[Any] = ()) -> None:
        """Send a query with the next one. If `rows` is then asked for it, it has the answer."""
        return

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def serialise(self, name: str) -> None:
        """Wait for other transactions that gave the same name."""

    def limit_lock_waits(self, seconds: float) -> None:
        """For the rest of this transaction. On SQLite it already has the only lock."""
        return

    def exclude_other_writers(self) -> None:
        """Wait for those under way, and keep out new ones. SQLite has only one at a time."""
        return

    @abstractmethod
    def enqueue(self, agent: str, run_id: str, due: float | None) -> None:
        """Have a worker advance the locked run at that time, in place of any time set before."""

    def now(self) -> float:
        """The store's time, which is that of every event."""
        return time.time()

    def row(self, sql: str, values: Sequence[Any] = ()) -> Row | None:
        return next(iter(self.rows(sql, values)), None)

    def column(self, name: str, sql: str, values: Sequence[Any] = ()) -> list[Any]:
        return [row[name] for row in self.rows(sql, values)]

    def insert(self, table: str, rows: Sequence[Row], on_conflict: str = "") -> None:
        for some in batches(rows):
            values: list[Any] = []
            for row in some:
                values += row.values()
            self.execute(_insert_statement(table, tuple(some[0]), len(some), on_conflict), values)


@lru_cache(maxsize=256)
def _insert_statement(table: str, columns: tuple[str, ...], count: int, on_conflict: str) -> str:
    rows = ", ".join([f"({marks(columns)})"] * count)
    return f"INSERT INTO {table} ({', '.join(columns)}) VALUES {rows} {on_conflict}"


def updating(key: str, *columns: str) -> str:
    """The clause with which an insert changes these columns of a row that is already there."""
    changes = ", ".join(f"{column} = excluded.{column}" for column in columns)
    return f"ON CONFLICT ({key}) DO UPDATE SET {changes}"


def marks(values: Collection[object]) -> str:
    return ", ".join("?" * len(values))


def batches(items: Sequence[T]) -> list[Sequence[T]]:
    """Parts that are each small enough for one statement."""
    return [items[start : start + _ROWS_AT_ONCE] for start in range(0, len(items), _ROWS_AT_ONCE)]


Work = Callable[[Transaction], T]


class Database(ABC):
    """Runs functions in transactions. Every failure of the database itself is a StoreError.

    Work may be run again after a rollback. A write that raises StoreError may have committed.
    """

    name: str  # safe to show
    has_workers = False
    skew = 0.0  # how far the store's clock is ahead of this machine's, as last seen

    def __init__(self, readers: int, writers: int) -> None:
        self._readers, self._writers = Pool(readers), Pool(writers)

    @abstractmethod
    def read_now(self, work: Work[T], seconds: float | None = None) -> T: ...

    @abstractmethod
    def write_now(self, work: Work[T], durable: bool = True, seconds: float | None = None) -> T:
        """`seconds` shortens the time that the database has for each answer."""

    @abstractmethod
    def scrub(self) -> None:
        """Clear what was deleted out of the store's files, as far as the database allows."""

    def now(self) -> float:
        return time.time() + self.skew

    def set_clock(self, store_time: float, asked: float) -> None:
        """The store read its clock between `asked` and now. A skew that fits that is kept."""
        self.skew = min(max(self.skew, store_time - time.time()), store_time - asked)

    async def read(self, work: Work[T]) -> T:
        return await self._in_thread(self._readers, lambda: self.read_now(work))

    async def read_inline(self, work: Work[T]) -> T:
        """As `read`, for work that fetches a row or two by key, and needs no snapshot."""
        return await self.read(work)

    async def write(self, work: Work[T], durable: bool = True) -> T:
        """A write that is not durable outlives the process, but perhaps not the machine."""
        return await self._in_thread(self._writers, lambda: self.write_now(work, durable))

    async def write_with_others(self, work: Work[None], durable: bool) -> None:
        """As `write`, for work that seldom reads or waits for a lock. It may share its commit.

        It may be run again after a commit whose answer was lost, and must then change nothing.
        """
        await self.write(work, durable)

    async def _in_thread(self, pool: Pool, job: Callable[[], T]) -> T:
        give_up = time.monotonic() + _QUEUE_SECONDS

        def unless_late() -> T:
            if time.monotonic() > give_up:
                raise StoreError(f"The store {self.name} was busy for {_QUEUE_SECONDS} seconds.")
            return job()

        try:
            return await pool.run(unless_late)
        except NoThreadError as error:
            raise StoreError(f"The store {self.name} cannot be used. {error}") from None
