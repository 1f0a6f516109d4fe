"""Bringing a store up to today's format, in one transaction.

Each old event becomes exactly one new event, because later turns and clients of the event stream
name places in a run by number. A run that cannot be read is logged, and kept as it is.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping

from toolpost.basics.json_text import Json, loads, to_text
from toolpost.journal.database import tables
from toolpost.journal.database.base import Transaction
from toolpost.journal.database.migrations import format1, format2
from toolpost.journal.runs import toolsets
from toolpost.journal.runs.read import DAMAGE
from toolpost.machine import events as ev
from toolpost.machine.state import RunState
from toolpost.machine.toolset import Toolset

logger = logging.getLogger("toolpost")


def migrate(transaction: Transaction, store: str, dialect: Mapping[str, str]) -> None:
    version = tables.version_of(transaction)
    tables.check_not_newer(version, store)
    transaction.execute("CREATE TABLE IF NOT EXISTS toolpost_format (version INTEGER NOT NULL)")
    for number, script in enumerate(tables.SCRIPTS[version:], version + 1):
        for statement in script.format_map(dialect).split(";"):
            transaction.execute(statement)
        transaction.insert("toolpost_format", [{"version": number}])
    if 0 < version < tables.VERSION:
        convert_runs(transaction, version)


def convert_runs(transaction: Transaction, version: int) -> None:
    if version == 1:
        format1.name_conversations(transaction)
    agents: dict[str, set[str]] = defaultdict(set)
    for row in transaction.rows("SELECT id, conversation FROM toolpost_runs ORDER BY id"):
        if state := _convert_run(transaction, row["id"], row["conversation"], version):
            agents[state.opened.toolset].add(state.opened.agent)
    if version == 1:
        format1.finish(transaction)
    format2.fill_rosters(transaction, agents)
    format2.erase_stray_labels(transaction)
    format2.convert_notices(transaction)


def converted_events(
    run_id: str, old: Iterable[Json], toolset: Toolset, version: int
) -> tuple[RunState, list[ev.Event]]:
    """A run of an older format, from an opening that names its toolset. Raises one of DAMAGE."""
    first, *rest = old
    opened = ev.decode(to_text(first))
    if not isinstance(opened, ev.Opened):
        raise ValueError("a run's first event is missing")
    state = RunState(run_id, opened, toolset)
    events: list[ev.Event] = [opened]
    for fields in rest:
        if version == 1:
            fields = fields | format1.changes(fields, state)
        events.append(ev.decode(to_text(fields | format2.changes(fields, state))))
        state.apply(events[-1])
    return state, events


def converted_export(text: str) -> str:
    """An exported conversation whose events are those of format 2."""
    file = loads(text)
    for run in file["runs"]:
        toolset = Toolset.decode(to_text(file["toolsets"][run["events"][0]["toolset"]]))
        _, run["events"] = converted_events(run["id"], run["events"], toolset, version=2)
    return ev.encode(file)


def _convert_run(
    transaction: Transaction, run_id: str, conversation: str, version: int
) -> RunState | None:
    sql = "SELECT seq, body FROM toolpost_events WHERE run_id = ? ORDER BY seq"
    rows = transaction.rows(sql, (run_id,))
    try:
        if [row["seq"] for row in rows] != list(range(1, len(rows) + 1)):
            raise ValueError("an event is missing")
        old = [{**loads(row["body"])} for row in rows]
        if version == 1:
            toolset = format1.take_toolset(old[0], conversation)
        else:
            toolset = toolsets.load(transaction, old[0]["toolset"])
        state, events = converted_events(run_id, old, toolset, version)
    except DAMAGE:
        logger.error("The journal of %s is damaged. It is kept, and cannot be read.", run_id)
        if version == 1:
            format1.keep_damaged(transaction, run_id)
        return None
    for row, event in zip(rows, events, strict=True):
        if (body := ev.encode(event)) != row["body"]:
            sql = "UPDATE toolpost_events SET body = ? WHERE run_id = ? AND seq = ?"
            transaction.execute(sql, (body, run_id, row["seq"]))
    if version == 1:
        format1.fill_rows(transaction, state)
    format2.fill_rows(transaction, state)
    format2.find_labels(transaction, state, events)
    return state
