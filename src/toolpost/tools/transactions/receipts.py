"""Receipts: rows that commit with a tool's effects, and so say for certain what happened.

A receipt is the first row that its transaction writes. Its call's id and its idempotency key are
each unique, so of any attempts at one action, only one can commit. A row with no key is a fence:
it shuts out every attempt at a call that has failed, even one whose process is frozen. An undo
marks the receipt that it reverses, and the action's next key follows from it, as in the journal.
"""

import json
import logging
import math
import random
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from toolpost.basics.errors import ToolError, UsageError
from toolpost.machine.calls.identity import idempotency_key_from
from toolpost.machine.calls.outcomes import HAPPENED, NOTHING_CHANGED, Outcome
from toolpost.tools.context import Context, Deferral
from toolpost.tools.execution import UnreachableError, is_async
from toolpost.tools.tool import Tool
from toolpost.tools.transactions.databases import (
    Database,
    Link,
    is_conflict,
    is_duplicate,
    is_lost,
    pause,
    wait_for,
)

KEPT_SECONDS = 30 * 86_400  # for the receipts of writes that have no business key
SWEEP_SECONDS = 3600

_MOST_LOSSES = 3  # of the connection, after which the call is tried again later
_RETRY_SHARE = 0.8  # of the tool's timeout, for which deadlocks and their like are tried again
_TABLE = """CREATE TABLE toolpost_receipts (
    call_id VARCHAR(96) NOT NULL PRIMARY KEY, idempotency_key VARCHAR(96) UNIQUE,
    checksums VARCHAR(96), is_keyed SMALLINT NOT NULL, made BIGINT NOT NULL, result {text},
    is_undone SMALLINT NOT NULL DEFAULT 0
){options}"""
_INSERT = """
    INSERT INTO toolpost_receipts (call_id, idempotency_key, checksums, is_keyed, made)
    VALUES (:call_id, :key, :checksums, :is_keyed, :made)
"""
_GIVEN_UP = (HAPPENED, False, None)
_RESTORE_WAIT = "SET SESSION wait_timeout = @toolpost_wait"
_REPEAT = "Repeat: its database shows that this was already done, so it was not run again."
_OTHER_ARGUMENTS = (
    "Not run: this can be done only once, and its database shows that it was already done with "
    "other arguments."
)

# The databases that are known to have the table, and when each was last swept.
_swept: WeakKeyDictionary[object, float] = WeakKeyDictionary()

logger = logging.getLogger("toolpost")


class NoTableError(UsageError):
    pass


class _BlockedError(Exception):
    """Another transaction kept the receipt from being written, so the tool has had no turn."""


class _TakenError(Exception):
    """A receipt or a fence is already there."""


@dataclass(frozen=True)
class Receipt:
    """One call's receipt. Its methods block, and are for `Database.run`."""

    database: Database
    call_id: str
    key: str
    checksums: frozenset[str]  # of the call's arguments
    is_keyed: bool
    undoes: str | None = None  # a call's id
    # In microseconds, so that it also tells this attempt's row from another's.
    _made: int = field(default_factory=lambda: time.time_ns() // 1000)

    def transact(
        self, tool: Tool, context: Context, outcome_of: Callable[[object], Outcome]
    ) -> Outcome:
        """Run the tool, unless it has run. Raises UnreachableError, or else nothing happened."""
        give_up = time.time() + (context.deadline - time.time()) * _RETRY_SHARE
        losses, longest_pause = 0, 0.01
        while True:
            try:
                _prepare(self.database)
                return self._attempt(tool, context, outcome_of)
            except NoTableError:
                raise
            except Exception as error:
                if isinstance(error, _TakenError) and (after_undo := self._after_undo()):
                    return after_undo.transact(tool, context, outcome_of)
                losses += is_lost(error)
                can_wait = losses < _MOST_LOSSES and time.time() < give_up
                if (is_lost(error) or isinstance(error, _BlockedError)) and not can_wait:
                    raise UnreachableError from error
                if not (can_wait and (is_lost(error) or is_conflict(error))):
                    return self._after_failure(error)
            longest_pause = min(longest_pause * 2, 1)
            pause(random.random() * longest_pause)

    def close(self) -> Outcome:
        """Shut out every attempt that has not committed, and say whether one has."""
        with _as_unreachable(self.database):
            _prepare(self.database)
            with suppress(_TakenError), self.database.transaction() as link:
                self._insert(link, key=None)
            return self.find() or Outcome("declined", NOTHING_CHANGED)

    def find(self) -> Outcome | None:
        key, row = self._standing()
        if row is None:
            return None
        if row["call_id"] == self.call_id:
            text, is_text, whole = json.loads(row["result"]) if row["result"] else _GIVEN_UP
            return Outcome("returned", text, is_text=is_text, whole=whole, idempotency_key=key)
        theirs = set(row["checksums"].split())
        if theirs and self.checksums and theirs.isdisjoint(self.checksums):
            return Outcome("declined", _OTHER_ARGUMENTS)
        return Outcome("returned", _REPEAT, repeat_of=row["call_id"], idempotency_key=key)

    def _standing(self) -> tuple[str, dict[str, Any] | None]:
        """The action's key, past those of other calls that were undone, and its receipt if any."""
        sql, key = "SELECT * FROM toolpost_receipts WHERE idempotency_key = :key", self.key
        _prepare(self.database)
        with self.database.transaction() as link:
            while row := next(iter(link.run(sql, key=key).rows), None):
                if row["call_id"] == self.call_id or not row["is_undone"]:
                    break
                key = idempotency_key_from(key)
        return key, row

    def _after_undo(self) -> "Receipt | None":
        """Only a journal that has lost an undo gives a key that was undone."""
        with _as_unreachable(self.database):
            key, _ = self._standing()
        return None if key == self.key else replace(self, key=key)

    def give_up_result(self, unfinished: Callable[[Sequence[str]], set[str]]) -> None:
        """The journal has it now. Once an hour this also tidies what other calls have left."""
        forget = "UPDATE toolpost_receipts SET result = NULL WHERE call_id = :id"
        with self.database.transaction() as link:
            link.run(forget, id=self.call_id)
        if time.time() - _swept.get(self.database.identity, math.inf) < SWEEP_SECONDS:
            return
        _swept[self.database.identity] = time.time()
        with self.database.transaction() as link:
            sql = "SELECT call_id FROM toolpost_receipts WHERE result IS NOT NULL LIMIT 500"
            left = [row["call_id"] for row in link.run(sql).rows]
        finished = sorted(set(left) - unfinished(left))
        with self.database.transaction() as link:
            for call_id in finished:
                link.run(forget, id=call_id)
            old = "is_keyed = 0 AND result IS NULL AND made < :before"
            before = int(time.time() - KEPT_SECONDS) * 10**6
            link.run(f"DELETE FROM toolpost_receipts WHERE {old}", before=before)

    def _attempt(
        self, tool: Tool, context: Context, outcome_of: Callable[[object], Outcome]
    ) -> Outcome:
        with self.database.transaction() as link:
            _end_if_idle(link, tool.policy.timeout)
            self._begin(link)
            connection = link.for_async_tool() if is_async(tool.function) else link.connection
            with link.before_each_commit(partial(self._put_back, link)):
                value = wait_for(tool.call_with(replace(context, _connection=connection)))
            if isinstance(value, Deferral):
                raise UsageError("A tool with transaction= cannot defer its outcome.")
            outcome = outcome_of(value)
            sql = "UPDATE toolpost_receipts SET result = :result WHERE call_id = :id"
            result = json.dumps([outcome.text or HAPPENED, outcome.is_text, outcome.whole])
            own = f"{sql} AND made = :made"
            if not link.run(own, result=result, id=self.call_id, made=self._made).changed:
                self._begin(link)  # the tool rolled the first one back
                link.run(sql, result=result, id=self.call_id)
        return outcome._replace(idempotency_key=self.key)

    def _begin(self, link: Link) -> None:
        self._insert(link, self.key)
        if self.undoes:
            sql = "UPDATE toolpost_receipts SET is_undone = 1 WHERE call_id = :id"
            link.run(sql, id=self.undoes)

    def _put_back(self, link: Link) -> None:
        """A tool that rolls back and then commits by itself must commit a receipt too."""
        sql = "SELECT 1 AS one FROM toolpost_receipts WHERE call_id = :id AND made = :made"
        if not link.run(sql, id=self.call_id, made=self._made).rows:
            self._begin(link)

    def _insert(self, link: Link, key: str | None) -> None:
        row: dict[str, Any] = {"call_id": self.call_id, "key": key, "made": self._made}
        row["checksums"] = " ".join(sorted(self.checksums)[:13])
        try:
            link.run(_INSERT, is_keyed=int(bool(key) and self.is_keyed), **row)
        except Exception as error:
            if is_duplicate(error):
                raise _TakenError from None
            if is_conflict(error):
                raise _BlockedError from error
            raise

    def _after_failure(self, error: Exception) -> Outcome:
        found = self.close()
        if isinstance(error, _TakenError):
            return found
        if found.kind == "declined":
            raise error
        if not isinstance(error, ToolError):
            logger.error("%s raised %s, and has committed.", self.call_id, type(error).__name__)
        return found


@contextmanager
def _as_unreachable(database: Database) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        _swept.pop(database.identity, None)  # its table may be what is missing
        raise UnreachableError from error


def _end_if_idle(link: Link, seconds: float) -> None:
    """A frozen process loses its transaction, for which the next attempt is waiting."""
    limit = math.ceil(min(seconds, 86_400))
    if link.dialect == "postgresql":
        link.run(f"SET LOCAL idle_in_transaction_session_timeout = {limit * 1000}")
    elif link.dialect == "mysql":  # it has no setting for one transaction
        link.run(f"SET @toolpost_wait = @@SESSION.wait_timeout, SESSION wait_timeout = {limit}")
        link.reset = _RESTORE_WAIT


def _prepare(database: Database) -> None:
    if database.identity in _swept:
        return
    statement = ""
    if not _has_table(database):
        try:
            with database.transaction() as link:
                statement = table_statement(link.dialect)
                link.run(statement)
        except Exception as error:
            _raise_if_passing(error)
            if not _has_table(database):  # another process may have made it just now
                raise NoTableError(
                    "The table of receipts cannot be made or read. Run this, and let the "
                    f"application's role select, insert, update and delete in it: {statement};"
                ) from None
    _swept[database.identity] = 0


def _has_table(database: Database) -> bool:
    try:
        with database.transaction() as link:
            link.run("SELECT call_id FROM toolpost_receipts WHERE 1 = 0")
    except Exception as error:
        _raise_if_passing(error)
        return False
    return True


def _raise_if_passing(error: Exception) -> None:
    if is_conflict(error):
        raise _BlockedError from error
    if is_lost(error):
        raise error


def table_statement(dialect: str) -> str:
    if dialect == "mysql":
        return _TABLE.format(text="LONGTEXT", options=" ENGINE=InnoDB")
    return _TABLE.format(text="TEXT", options="")
