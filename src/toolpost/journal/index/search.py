"""The console's lists: runs, the calls that wait, and the calls that someone has decided.

The index only proposes. Each run is loaded, and matched as its reader may see it today.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import NamedTuple, TypeVar

from toolpost.journal.database import conditions
from toolpost.journal.database.base import Row, Transaction
from toolpost.journal.database.conditions import Conditions
from toolpost.journal.index.indexing import tool_word
from toolpost.journal.reports.listings import HAS_NOT_EXPIRED, FoundCall, load_calls, pending_ids
from toolpost.journal.reports.pagination import Filters, Page
from toolpost.journal.runs.ids import first_id_at
from toolpost.journal.runs.read import load_each
from toolpost.machine.access import NO_TENANT, Access
from toolpost.machine.calls.transitions import OPEN, PENDING, run_of
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.search import matches, text_of_calls, text_of_run, words_in

T = TypeVar("T")

MANY = 1000  # counting stops here

_MOST_WORDS = 12  # that are looked up. The rest of a query is still matched.
_MOST_BATCHES = 10
_HAS_EXPIRED = f"""
    status IN ('waiting', 'expired') AND (status = 'expired' OR NOT {HAS_NOT_EXPIRED})
    AND is_reopened = 0
"""


class _Word(NamedTuple):
    runs: int
    text: str


# Runs


def runs(
    transaction: Transaction, access: Access, filters: Filters, start: str | None, size: int
) -> Page[LoadedRun]:
    """Newest first."""
    words = _rarest_first(transaction, filters, filters.tool)

    def propose(start: str | None, count: int) -> list[str]:
        where = conditions.of_runs(access, _equalities(filters))
        _bound_ids(where, "id", filters, start)
        if filters.status not in (None, "done"):
            where.add("status <> 'done'")  # the condition of an index
        source, order, others = "toolpost_runs", "id", words
        if words and _leads(transaction, words[0], where, bool(access.owner or filters.principal)):
            source, order, others = "toolpost_words CROSS JOIN toolpost_runs", "run", words[1:]
            where.add("word = ? AND id = run", words[0].text)
            _bound_ids(where, "run", filters, start)
        _require(where, "id", others)
        sql = f"SELECT id FROM {source} WHERE {where} ORDER BY {order} DESC LIMIT ?"
        return transaction.column("id", sql, [*where.values, count])

    def accept(ids: list[str]) -> Iterable[tuple[str, LoadedRun]]:
        for found in load_each(transaction, ids):
            if not filters.text or matches(filters.text, text_of_run(found)):
                yield found.run.id, found

    return _page(propose, accept, filters, start, size)


def _leads(
    transaction: Transaction, word: _Word, where: Conditions, is_of_one_person: bool
) -> bool:
    """Whether fewer runs have this word than pass the other filters."""
    if word.runs == MANY and is_of_one_person:
        return False
    return word.runs <= _count(transaction, "toolpost_runs", where)


def _bound_ids(where: Conditions, column: str, filters: Filters, start: str | None) -> None:
    if filters.since is not None:
        where.add(f"{column} >= ?", first_id_at(filters.since))
    highest = [start] if start else []
    if filters.until is not None:
        highest.append(first_id_at(filters.until))
    if highest:
        where.add(f"{column} <= ?", min(highest))


class Turns(NamedTuple):
    shown: list[LoadedRun]
    total: int = 0
    replaced: frozenset[str] = frozenset()  # the ids of those whose messages were edited away


def turns(
    transaction: Transaction, seen: LoadedRun, until: str | None, size: int, page: int | None
) -> Turns:
    """One page of the conversation of a run that was already reached.

    With `until`, it is what led to that run. Pages count from 0 at the start, and None gives the
    latest runs.
    """
    where = Conditions({"conversation = ?": seen.run.opened.conversation, "id <= ?": until})
    sql = f"SELECT id, after_run, message_id FROM toolpost_runs WHERE {where}"
    rows = {row["id"]: row for row in transaction.rows(sql, where.values)}
    replaced = frozenset(_left_behind(rows))
    ids = sorted(rows.keys() - replaced if until else rows)
    shown = ids[-size:] if page is None else ids[page * size : (page + 1) * size]
    return Turns(list(load_each(transaction, shown)), len(ids), replaced)


def count_turns(transaction: Transaction, seen: LoadedRun) -> int:
    sql = "SELECT count(*) AS runs FROM toolpost_runs WHERE conversation = ?"
    (count,) = transaction.column("runs", sql, (seen.run.opened.conversation,))
    return int(count)


def _left_behind(rows: Mapping[str, Row]) -> set[str]:
    """The turns that the newest one does not follow, since their messages were edited away.

    A call from outside has no message and follows nothing, so it is never among them.
    """
    turns = {id for id, row in rows.items() if row["after_run"] or row["message_id"]}
    followed = max(turns, default=None)
    while followed in turns:
        turns.remove(followed)
        followed = rows[followed]["after_run"]
    return turns


# Calls


def pending(
    transaction: Transaction, access: Access, filters: Filters, start: str | None, size: int
) -> Page[FoundCall]:
    """Oldest first. `filters.status` names the queue."""
    words = _rarest_first(transaction, filters)

    def propose(start: str | None, count: int) -> list[str]:
        where = _of_calls(access, filters, "at", words)
        return pending_ids(transaction, where, count, start=start)

    return _page(propose, _matching_calls(transaction, filters), filters, start, size)


def decided(
    transaction: Transaction, access: Access, filters: Filters, start: str | None, size: int
) -> Page[FoundCall]:
    """The calls that `access.person` has acted on, latest first."""
    words = _rarest_first(transaction, filters)
    person = access.person
    if person is None:
        return Page([], None)
    tenant = person.tenant or NO_TENANT

    def propose(start: str | None, count: int) -> list[str]:
        seen = _of_calls(access, filters, "decided", words)
        is_outsider = "CASE WHEN tenant = ? THEN 0 ELSE 1 END"
        seen.add(f"(is_outsider IS NULL OR is_outsider = {is_outsider})", tenant)
        seen.add("run_id = run AND id = call_id")
        where = Conditions({"decider = ?": person.id})
        if start is not None:
            place = """
                SELECT decided, call_id FROM toolpost_deciders
                WHERE run = ? AND call_id = ? AND decider = ?
            """
            where.add(f"(decided, call_id) <= ({place})", run_of(start), start, person.id)
        if words and words[0].runs < MANY:  # SQLite joins in the order that is written
            source = "toolpost_calls CROSS JOIN toolpost_deciders"
            where.add(str(seen), *seen.values)
        else:  # PostgreSQL would join all of a person's decisions before it took the latest
            source = "toolpost_deciders"
            where.add(f"(SELECT 1 FROM toolpost_calls WHERE {seen}) IS NOT NULL", *seen.values)
        sql = f"""
            SELECT call_id FROM {source} WHERE {where} ORDER BY decided DESC, call_id DESC LIMIT ?
        """
        return transaction.column("call_id", sql, [*where.values, count])

    return _page(propose, _matching_calls(transaction, filters), filters, start, size)


def past(
    transaction: Transaction, access: Access, filters: Filters, start: str | None, size: int
) -> Page[FoundCall]:
    """Latest first: the writes that are over, or with `filters.status` the calls that expired."""
    words = _rarest_first(transaction, filters)

    def propose(start: str | None, count: int) -> list[str]:
        where = _of_calls(access, replace(filters, status=None), "at", words)
        where.add(_HAS_EXPIRED if filters.status else f"effect <> 'read' AND status NOT IN {OPEN}")
        if start is not None:
            where.add("(run_id, id) <= (?, ?)", run_of(start), start)
        sql = f"SELECT id FROM toolpost_calls WHERE {where} ORDER BY run_id DESC, id DESC LIMIT ?"
        return transaction.column("id", sql, [*where.values, count])

    return _page(propose, _matching_calls(transaction, filters), filters, start, size)


def queue_lengths(transaction: Transaction, access: Access) -> dict[str, int]:
    """For each pending status, how many calls have it, up to `MANY`."""
    lengths = {}
    for status in PENDING:
        where = conditions.of_calls(access, {"status = ?": status})
        where.add(f"status IN {PENDING} AND {HAS_NOT_EXPIRED}")
        lengths[status] = _count(transaction, "toolpost_calls", where)
    return lengths


def _of_calls(access: Access, filters: Filters, time: str, words: list[_Word]) -> Conditions:
    dates = {f"{time} >= ?": filters.since, f"{time} < ?": filters.until}
    where = conditions.of_calls(access, _equalities(filters) | dates | {"tool = ?": filters.tool})
    if words and words[0].runs < MANY:
        where.add("run_id IN (SELECT run FROM toolpost_words WHERE word = ?)", words[0].text)
        words = words[1:]
    _require(where, "run_id", words)
    return where


def _matching_calls(
    transaction: Transaction, filters: Filters
) -> Callable[[list[str]], Iterable[tuple[str, FoundCall]]]:
    """An approver sees one call of a run, so its other calls are not matched."""

    def accept(ids: list[str]) -> Iterable[tuple[str, FoundCall]]:
        for loaded, call in load_calls(transaction, ids):
            if not filters.text or matches(filters.text, text_of_calls(loaded, [call])):
                yield call.id, (loaded, call)

    return accept


# What the lists share


def _page(
    propose: Callable[[str | None, int], list[str]],
    accept: Callable[[list[str]], Iterable[tuple[str, T]]],
    filters: Filters,
    start: str | None,
    size: int,
) -> Page[T]:
    """A page is cut short if very many proposals fail, and the next one goes on from there."""
    items: list[T] = []
    if filters.text and not words_in(filters.text):
        return Page(items, None)
    for _ in range(_MOST_BATCHES):
        ids = propose(start, size + 1)
        for id, item in accept(ids[:size]):
            if len(items) == size:
                return Page(items, id)
            items.append(item)
        start = ids[size] if len(ids) > size else None
        if start is None or len(items) == size:
            break
    return Page(items, start)


def _equalities(filters: Filters) -> dict[str, object]:
    return {
        "status = ?": filters.status,
        "lower(principal) = lower(?)": filters.principal,
        "tenant = ?": filters.tenant,
    }


def _rarest_first(
    transaction: Transaction, filters: Filters, tool: str | None = None
) -> list[_Word]:
    words = list(dict.fromkeys(words_in(filters.text)))[:_MOST_WORDS]
    if tool is not None:
        words.append(tool_word(tool))
    return sorted(
        _Word(_count(transaction, "toolpost_words", Conditions({"word = ?": word})), word)
        for word in words
    )


def _require(where: Conditions, column: str, words: Iterable[_Word]) -> None:
    for word in words:
        has_word = f"SELECT 1 FROM toolpost_words own WHERE own.word = ? AND own.run = {column}"
        where.add(f"EXISTS ({has_word})", word.text)


def _count(transaction: Transaction, table: str, where: Conditions) -> int:
    some = f"SELECT 1 FROM {table} WHERE {where} LIMIT {MANY}"
    (count,) = transaction.column("n", f"SELECT count(*) AS n FROM ({some}) AS few", where.values)
    return int(count)
