"""Sending several statements to PostgreSQL in one round trip.

psycopg's own pipeline sends each statement as it comes. A process that froze between two would keep
its locks, since the server counts a session as idle only after a pipeline's end. Here that can
happen only to a large batch, and `end_stalled_writers` deals with it.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import Any, NamedTuple

import psycopg
from psycopg import generators
from psycopg.abc import Buffer, PQGen
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ExecStatus, Format, TransactionStatus
from psycopg.pq.abc import PGresult

from toolpost.journal.database.base import Row

_MOST_PREPARED = 256  # on one connection, which is then replaced
_MOST_PREPARED_VALUES = 100  # longer statements come in too many sizes

_Signature = tuple[bytes, tuple[int, ...]]  # a statement, and the types of its values


class SilenceError(psycopg.OperationalError):
    """The server gave no answer in time."""


class Statement(NamedTuple):
    signature: _Signature
    values: Sequence[Buffer | None]
    formats: Sequence[Format] | None
    may_prepare: bool


@lru_cache(maxsize=512)
def _translate(sql: str) -> bytes:
    numbers = count(1)
    numbered = re.sub(r"\?", lambda _: f"${next(numbers)}", sql)
    return numbered.replace("clock()", "date_part('epoch', clock_timestamp())").encode()


class Connection(psycopg.Connection[Any]):
    """It gives up on a server which has gone silent."""

    seconds: float | None = None  # for each round trip

    def wait(self, gen: Any, interval: float = 0.1, timeout: float | None = None) -> Any:
        try:
            return super().wait(gen, interval, timeout or self.seconds)
        except psycopg.errors._WaitTimeout:  # noqa: SLF001
            self.close()
            raise SilenceError(f"it gave no answer in {self.seconds:g} seconds") from None


class Pipeline:
    def __init__(self, connection: Connection, prepares: bool) -> None:
        self.connection = connection
        self._prepares = prepares
        self._names: dict[_Signature, bytes] = {}  # of the prepared statements
        self._numbers = count()
        self._transformer = Transformer(connection)

    @property
    def is_full(self) -> bool:
        return len(self._names) >= _MOST_PREPARED

    def statement(self, sql: str, values: Sequence[Any] = (), prepare: bool = True) -> Statement:
        dumped = self._transformer.dump_sequence(values, [PyFormat.AUTO] * len(values))
        signature = _translate(sql), self._transformer.types or ()
        may_prepare = prepare and self._prepares and len(values) <= _MOST_PREPARED_VALUES
        return Statement(signature, dumped, self._transformer.formats, may_prepare)

    def send(self, statements: Sequence[Statement]) -> list[PGresult]:
        """A result for each. The server skips those after one that fails: see `check`."""
        try:
            results: list[PGresult] = self.connection.wait(self._exchange(statements))
        except BaseException:
            self.connection.close()  # some answers may be unread
            raise
        return results

    def roll_back(self) -> None:
        if self.connection.pgconn.transaction_status != TransactionStatus.IDLE:
            self.connection.rollback()

    def close(self) -> None:
        self.connection.close()

    def check(self, results: Sequence[PGresult]) -> None:
        for result in results:
            if result.status == ExecStatus.FATAL_ERROR:
                raise psycopg.errors.error_from_result(result, self._transformer.encoding)

    def rows_of(self, result: PGresult) -> list[Row]:
        if not result.ntuples:
            return []
        names = [(result.fname(number) or b"").decode() for number in range(result.nfields)]
        self._transformer.set_pgresult(result)
        rows = self._transformer.load_rows(0, result.ntuples, tuple)
        self._transformer.set_pgresult(None)
        return [dict(zip(names, row, strict=True)) for row in rows]

    def _exchange(self, statements: Sequence[Statement]) -> PQGen[list[PGresult]]:
        pgconn = self.connection.pgconn
        pgconn.enter_pipeline_mode()
        new_names = [self._queue(statement) for statement in statements]
        pgconn.pipeline_sync()
        yield from generators.send(pgconn)
        results: list[PGresult] = []
        try:
            for statement, name in zip(statements, new_names, strict=True):
                result = yield from self._next_result()
                if name and result.status == ExecStatus.COMMAND_OK:
                    self._names[statement.signature] = name
                    result = yield from self._next_result()
                elif name:
                    yield from self._next_result()
                results.append(result)
            end = yield from self._next_result()
        except psycopg.OperationalError:
            self.check(results)  # the server may have said why it hung up
            raise
        self.check([end])  # outside a transaction, the end of a pipeline is its commit
        pgconn.exit_pipeline_mode()
        return results

    def _queue(self, statement: Statement) -> bytes | None:
        """Gives the name under which it is being prepared, if it is new."""
        pgconn, (sql, types) = self.connection.pgconn, statement.signature
        name, new_name = self._names.get(statement.signature), None
        if name is None and statement.may_prepare and not self.is_full:
            name = new_name = b"toolpost_%d" % next(self._numbers)
            pgconn.send_prepare(name, sql, types)
        if name:
            pgconn.send_query_prepared(name, statement.values, statement.formats)
        else:
            pgconn.send_query_params(sql, statement.values, types, statement.formats)
        return new_name

    def _next_result(self) -> PQGen[PGresult]:
        pgconn = self.connection.pgconn
        result: PGresult | None = yield from generators.fetch(pgconn)
        if result is None:
            raise psycopg.OperationalError("the connection is lost")
        if result.status != ExecStatus.PIPELINE_SYNC:
            pgconn.get_result()  # the None that follows each statement's result
        return result
