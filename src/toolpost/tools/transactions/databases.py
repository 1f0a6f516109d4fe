"""One face for SQLAlchemy's engines and Django's connections.

Work on a database is written as plain code. For an `AsyncEngine` it runs in a greenlet, as
SQLAlchemy's own async layer does, and for the others in a thread.
"""

import asyncio
import inspect
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeVar

from toolpost.basics.errors import UsageError
from toolpost.machine.fairness import share_of
from toolpost.system.extras import needs
from toolpost.system.threads import Pool, block_on, running_loop
from toolpost.tools.context import Context
from toolpost.tools.execution import call_hook, in_thread
from toolpost.tools.quota import is_hook

with needs("sql"):
    import sqlalchemy
    from sqlalchemy.engine.default import DefaultDialect
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncEngine
    from sqlalchemy.util import await_only, greenlet_spawn

T = TypeVar("T")

# For an engine that commits each statement by itself, and so could keep no receipt with its work.
_USUAL_ISOLATION = {"postgresql": "READ COMMITTED", "mysql": "REPEATABLE READ"}
_CONFLICT_STATES = ("40001", "40P01", "55P03")
_MYSQL_CONFLICTS = (1020, 1205, 1213)
_MYSQL_LOSSES = (2003, 2006, 2013, 4031)
_statement = lru_cache(maxsize=64)(sqlalchemy.text)


class Rows(NamedTuple):
    rows: list[dict[str, Any]]
    changed: int


class NoConnectionError(Exception):
    pass


class Link(ABC):
    """An open transaction."""

    dialect: str  # postgresql, mysql or sqlite
    connection: Any
    reset = ""  # a statement that puts the session back as it was, once the transaction is over

    @abstractmethod
    def execute(
        self, statement: Any, values: Mapping[str, Any] | None = None, most: int | None = None
    ) -> Rows:
        """`statement` is a `sqlalchemy.text`. With `most`, no further row is loaded."""

    @abstractmethod
    def driver(self) -> Any:
        """The driver's own connection."""

    def run(self, sql: str, **values: Any) -> Rows:
        return self.execute(_statement(sql), values)

    @contextmanager
    def reset_afterwards(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self.reset:
                with suppress(Exception):  # the connection may be gone
                    self.run(self.reset)

    def before_each_commit(self, prepare: Callable[[], None]) -> AbstractContextManager[None]:
        """If `prepare` raises, the commit becomes a rollback. Django lets no tool commit."""
        return nullcontext()

    def for_async_tool(self) -> Any:
        raise UsageError("An async tool's transaction must be an AsyncEngine.")


class Database(ABC):
    identity: object  # the same object for as long as this is the same database

    @abstractmethod
    def transaction(self) -> AbstractContextManager[Link]:
        """It commits unless its block raises."""

    async def run(self, work: Callable[[], T], threads: Pool, context: Context) -> T:
        result: T = await threads.run(in_thread, work, owner=share_of(context.principal))
        return result


class _EngineLink(Link):
    def __init__(self, connection: sqlalchemy.Connection, engine: AsyncEngine | None) -> None:
        self.connection, self._async_engine = connection, engine
        self.dialect = connection.dialect.name.replace("mariadb", "mysql")

    def execute(
        self, statement: Any, values: Mapping[str, Any] | None = None, most: int | None = None
    ) -> Rows:
        options = {} if most is None else {"stream_results": True, "max_row_buffer": most}
        with self.connection.execute(statement, values, execution_options=options) as result:
            if not result.returns_rows:
                return Rows([], result.rowcount)
            found = result.all() if most is None else result.fetchmany(most)
            return _rows_from(list(result.keys()), found)

    def driver(self) -> Any:
        return self.connection.connection.driver_connection

    @contextmanager
    def before_each_commit(self, prepare: Callable[[], None]) -> Iterator[None]:
        def listener(connection: sqlalchemy.Connection) -> None:
            try:
                prepare()
            except Exception:
                if not connection.invalidated:  # SQLAlchemy would pool it with the work still open
                    connection.dialect.do_rollback(connection.connection)
                raise

        sqlalchemy.event.listen(self.connection, "commit", listener)
        try:
            yield
        finally:
            sqlalchemy.event.remove(self.connection, "commit", listener)

    def for_async_tool(self) -> Any:
        if self._async_engine is None:
            return super().for_async_tool()
        return AsyncConnection(self._async_engine, self.connection)


def _rows_from(names: list[str], found: Any) -> Rows:
    if len(set(names)) < len(names):
        raise UsageError("The statement gives two columns of one name. Rename one with AS.")
    return Rows([dict(zip(names, row, strict=True)) for row in found], len(found))


class _Engine(Database):
    def __init__(self, engine: sqlalchemy.Engine | AsyncEngine) -> None:
        self._async_engine = engine if isinstance(engine, AsyncEngine) else None
        self._engine = engine.sync_engine if isinstance(engine, AsyncEngine) else engine
        self.identity = self._engine

    @contextmanager
    def transaction(self) -> Iterator[Link]:
        try:
            connection = self._engine.connect()
        except Exception as error:  # each driver has its own
            raise NoConnectionError(type(error).__name__) from error
        with connection:
            link = _EngineLink(connection, self._async_engine)
            raw: Any = connection.connection.dbapi_connection
            if connection.dialect.detect_autocommit_setting(raw):
                level: Any = _USUAL_ISOLATION.get(link.dialect, "SERIALIZABLE")
                connection.execution_options(isolation_level=level)
            with link.reset_afterwards():
                yield link
                connection.commit()

    async def run(self, work: Callable[[], T], threads: Pool, context: Context) -> T:
        if self._async_engine:
            return await greenlet_spawn(work)
        return await super().run(work, threads, context)


class _DjangoLink(Link):
    def __init__(self, connection: Any) -> None:
        self.connection, self.dialect = connection, connection.vendor

    def execute(
        self, statement: Any, values: Mapping[str, Any] | None = None, most: int | None = None
    ) -> Rows:
        compiled = statement.compile(dialect=DefaultDialect(paramstyle="format"))
        expanded = compiled.construct_expanded_state(values or {})
        with self.connection.chunked_cursor() if most else self.connection.cursor() as cursor:
            cursor.execute(expanded.statement, expanded.positional_parameters)
            if cursor.description is None:
                return Rows([], cursor.rowcount)
            found = cursor.fetchall() if most is None else cursor.fetchmany(most)
            return _rows_from([column[0] for column in cursor.description], found)

    def driver(self) -> Any:
        return self.connection.connection


@dataclass(frozen=True)
class Django(Database):
    """One of Django's databases, as a tool's `transaction`. The tool uses the ORM as usual."""

    alias: str = "default"

    @property
    def identity(self) -> object:  # type: ignore[override]
        return self

    @contextmanager
    def transaction(self) -> Iterator[Link]:
        from django.db import Error, connections, transaction

        connection = connections[self.alias]
        try:
            connection.close_if_unusable_or_obsolete()
            connection.ensure_connection()
        except Error as error:
            raise NoConnectionError(type(error).__name__) from error
        link = _DjangoLink(connection)
        with link.reset_afterwards(), transaction.atomic(using=self.alias, durable=True):
            yield link


def link_of(connection: Any) -> Link:
    """For what a plain tool has as `ctx.connection`."""
    if isinstance(connection, sqlalchemy.Connection):
        return _EngineLink(connection, None)
    return _DjangoLink(connection)


def check_fits(given: object, is_async: bool) -> None:
    if not (isinstance(given, sqlalchemy.Engine | AsyncEngine | Django) or is_hook(given)):
        raise UsageError("its database must be an Engine, an AsyncEngine, sql.Django() or a hook")
    if is_async and isinstance(given, sqlalchemy.Engine | Django):
        raise UsageError("an async tool's transaction must be an AsyncEngine")


async def database_for(given: Any, context: Context) -> Database:
    found = await call_hook(given, context) if callable(given) else given
    if not isinstance(found, sqlalchemy.Engine | AsyncEngine | Django):
        raise UsageError(f"The hook gave a {type(found).__name__}, which is no database.")
    return found if isinstance(found, Django) else _Engine(found)


def wait_for(value: Any) -> Any:
    """Inside work on a database: the value, or what it gives if it is awaitable."""
    if not inspect.isawaitable(value):
        return value

    async def awaited() -> Any:
        return await value

    return await_only(value) if running_loop() else block_on(awaited())


def pause(seconds: float) -> None:
    if running_loop():
        await_only(asyncio.sleep(seconds))
    else:
        time.sleep(seconds)


# What an error means. A tool may have wrapped it, and SQLAlchemy and Django always have.


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _code(error: BaseException) -> object:
    """PostgreSQL's SQLSTATE, SQLite's name or MySQL's number."""
    if "mysql" in type(error).__module__.lower() and error.args:
        return error.args[0]
    codes = (getattr(error, name, None) for name in ("sqlstate", "pgcode", "sqlite_errorname"))
    return next(filter(None, codes), None)


def is_duplicate(error: BaseException) -> bool:
    return any(type(cause).__name__ == "IntegrityError" for cause in _causes(error))


def is_conflict(error: BaseException) -> bool:
    """A deadlock, a serialization failure or a lock that was not free in time."""
    return any(
        code in _CONFLICT_STATES or code in _MYSQL_CONFLICTS or str(code).startswith("SQLITE_BUSY")
        for code in map(_code, _causes(error))
    )


def is_lost(error: BaseException) -> bool:
    for cause in _causes(error):
        if isinstance(cause, NoConnectionError) or getattr(cause, "connection_invalidated", False):
            return True
        code, is_psycopg = _code(cause), type(cause).__module__.startswith("psycopg")
        if code in _MYSQL_LOSSES or str(code).startswith(("08", "57P", "25P03")):
            return True
        if is_psycopg and code is None and type(cause).__name__ == "OperationalError":
            return True
    return False
