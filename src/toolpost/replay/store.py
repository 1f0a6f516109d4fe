"""Reading runs from a store that must stay as it is."""

import logging
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NoReturn, Protocol, TypeVar

from toolpost.basics.errors import ConflictError, NotFoundError, StoreError, UsageError
from toolpost.journal.database import conditions, tables
from toolpost.journal.database.base import Database, Row, Transaction, marks
from toolpost.journal.database.sqlite import LOCK_WAIT_SECONDS, Sqlite
from toolpost.journal.runs.read import (
    DamagedError,
    events_of,
    find_run,
    fold_stored,
    hidden_in,
    imported_history,
)
from toolpost.machine.access import Access
from toolpost.replay.recording import Recording

T = TypeVar("T")

_PAGE = 500
_IN_RECENT_CONVERSATION = """(
    created >= ? OR EXISTS (
        SELECT 1 FROM toolpost_runs later
        WHERE later.conversation = toolpost_runs.conversation AND later.created >= ?
    )
)"""

logger = logging.getLogger("toolpost")


class Reader(Protocol):
    def read_now(self, work: Callable[[Transaction], T]) -> T: ...


class StoredRuns:
    """Whole conversations, since whether a write is a repeat depends on the turns before it."""

    def __init__(
        self, reader: Reader, access: Access, *, of: Sequence[str] = (), since: float | None = None
    ) -> None:
        """Those of the runs named in `of`, or those with a run that began `since`."""
        self._reader = reader
        self._access = access
        self._since = since
        self._conversations = sorted({self._conversation_of(run_id) for run_id in of})

    def __iter__(self) -> Iterator[Recording]:
        last = ""
        while page := self._ids_after(last):
            last = page[-1]
            for run_id in page:
                try:
                    recording = self.get(run_id)
                except NotFoundError:  # it was purged just now
                    continue
                except DamagedError as error:
                    if self._conversations:
                        raise
                    logger.error("%s", error)
                    continue
                opened = recording.final.opened
                if not opened.erased:
                    yield replace(recording, is_background=opened.at < (self._since or 0))

    def get(self, run_id: str) -> Recording:
        return self._reader.read_now(lambda transaction: _load(transaction, run_id))

    def _conversation_of(self, run_id: str) -> str:
        of_any_agent = replace(self._access, agent=None)
        found = self._reader.read_now(lambda t: find_run(t, of_any_agent, run_id))
        opened = found.run.opened
        if self._access.agent not in (None, opened.agent):
            raise UsageError(
                f"{run_id} belongs to the agent {opened.agent!r}, not {self._access.agent!r}."
            )
        if opened.erased:
            raise ConflictError(f"{run_id} was erased, so its words are gone.")
        return opened.conversation

    def _ids_after(self, last: str) -> list[str]:
        where = conditions.of_runs(self._access, {"id > ?": last})
        if self._conversations:
            where.add(f"conversation IN ({marks(self._conversations)})", *self._conversations)
        if self._since is not None:
            where.add(_IN_RECENT_CONVERSATION, self._since, self._since)
        sql = f"SELECT id FROM toolpost_runs WHERE {where} ORDER BY id LIMIT {_PAGE}"
        return self._reader.read_now(lambda t: t.column("id", sql, where.values))


def _load(transaction: Transaction, run_id: str) -> Recording:
    stored = events_of(transaction, run_id)
    final = fold_stored(transaction, run_id, stored)
    imported = imported_history(transaction, final)
    hidden = hidden_in(transaction, final.opened.conversation)
    return Recording(final=final, events=stored[1:], hidden=hidden, imported=imported)


@contextmanager
def untouched(database: Database) -> Iterator[Reader]:
    """Opening SQLite in the usual way can create the file, change its mode, or migrate it."""
    if not isinstance(database, Sqlite):
        yield database
        return
    with closing(_ReadOnly(Path(database.name))) as file:
        version = file.read_now(tables.version_of)
        tables.check_not_newer(version, database.name)
        if version == tables.VERSION:
            yield file
            return
        with TemporaryDirectory(prefix="toolpost-", ignore_cleanup_errors=True) as folder:
            copy = f"{folder}/runs.db"
            file.copy_to(copy)
            yield Sqlite(copy)


class _ReadOnly(Transaction):
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise UsageError(f"There is no store at {path}.")
        self._path = path
        # On closing, "rw" would fold a log into the file, and "ro" would leave a new one behind.
        mode = "ro" if Path(f"{path}-wal").exists() else "rw"
        with self._as_store_errors():
            self._connection = sqlite3.connect(
                f"{path.as_uri()}?mode={mode}",
                uri=True,
                timeout=LOCK_WAIT_SECONDS,
                check_same_thread=False,
            )
            self._connection.row_factory = sqlite3.Row
            self._connection.text_factory = lambda data: data.decode(errors="surrogateescape")
            self._connection.execute("PRAGMA query_only = ON")

    def read_now(self, work: Callable[[Transaction], T]) -> T:
        with self._as_store_errors():
            return work(self)

    def copy_to(self, path: str) -> None:
        with self._as_store_errors(), closing(sqlite3.connect(path)) as copy:
            self._connection.backup(copy)

    def close(self) -> None:
        self._connection.close()

    def rows(self, sql: str, values: Sequence[Any] = ()) -> list[Row]:
        return self._connection.execute(sql, values).fetchall()

    def has_table(self, name: str) -> bool:
        return self.row("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)) is not None

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise StoreError("A replay does not write to its store.")

    execute = count_changed = serialise = enqueue = _refuse

    @contextmanager
    def _as_store_errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise StoreError(f"The store {self._path} cannot be read: {error}.") from None
