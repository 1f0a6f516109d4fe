"""Making the events of format 1 those of format 2, and filling the tables that format 2 added."""

from functools import lru_cache

from toolpost.basics.json_text import Json, to_text
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs import summary_rows, toolsets
from toolpost.journal.runs.read import load_each
from toolpost.machine.calls.transitions import OPEN, CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState
from toolpost.machine.toolset import Toolset
from toolpost.machine.views import title_of

_VALUES = ("arguments", "source", "identity", "key")

# A damaged run keeps its old rows, so that what it spent still counts.
_FILL_OLD_CALLS = """
    UPDATE toolpost_calls SET agent = run.agent, principal = run.principal, spent_at = at
    FROM toolpost_runs run WHERE run.id = ? AND run_id = run.id
"""
# Runs are rewritten one by one, but the writes of different branches can alternate in time.
_ORDER_WRITES = """
    UPDATE toolpost_calls SET serial = ordered.place FROM (
        SELECT run_id, id,
            row_number() OVER (PARTITION BY conversation ORDER BY spent_at, serial) AS place
        FROM toolpost_calls WHERE serial IS NOT NULL
    ) AS ordered
    WHERE toolpost_calls.run_id = ordered.run_id AND toolpost_calls.id = ordered.id
        AND serial <> ordered.place
"""
_TURNS_WITH_SECRETS = """
    SELECT id FROM toolpost_runs WHERE conversation IN (SELECT conversation FROM toolpost_hidden)
"""


def name_conversations(transaction: Transaction) -> None:
    for run_id, first in _first_turns(transaction).items():
        sql = "UPDATE toolpost_runs SET conversation = ? WHERE id = ?"
        transaction.execute(sql, (first, run_id))


def take_toolset(opening: Json, conversation: str) -> Toolset:
    """Format 1 kept a run's tools in its first event, which is changed to name them."""
    toolset = _toolset(to_text([opening.pop("tools"), opening.pop("sensitive", [])]))
    opening |= {"toolset": toolset.digest, "conversation": conversation}
    return toolset


def fill_rows(transaction: Transaction, state: RunState) -> None:
    toolsets.store(transaction, state.toolset)
    summary_rows.rebuild(transaction, LoadedRun(state, None))


def keep_damaged(transaction: Transaction, run_id: str) -> None:
    transaction.execute(_FILL_OLD_CALLS, (run_id,))


def finish(transaction: Transaction) -> None:
    transaction.execute(_ORDER_WRITES)
    _mask_titles(transaction)


def _first_turns(transaction: Transaction) -> dict[str, str]:
    """For each run, oldest first, the run that began its conversation."""
    rows = transaction.rows("SELECT id, after_run FROM toolpost_runs ORDER BY id")
    parents = {row["id"]: row["after_run"] for row in rows}
    firsts: dict[str, str] = {}
    for run_id in parents:
        first = run_id
        while parents.get(first):
            first = firsts.get(parents[first], parents[first])
        firsts[run_id] = first
    return firsts


def _mask_titles(transaction: Transaction) -> None:
    """Format 1 did not mask a sensitive value in earlier turns, or on other branches."""
    for turn in load_each(transaction, transaction.column("id", _TURNS_WITH_SECRETS)):
        sql = "UPDATE toolpost_runs SET title = ? WHERE id = ?"
        transaction.execute(sql, (title_of(turn), turn.run.id))


@lru_cache(maxsize=16)
def _toolset(text: str) -> Toolset:
    return Toolset.decode(text)


_NOTHING: Json = {"type": "charged", "amount": "0"}  # in place of an event that format 1 ignored


def changes(old: Json, state: RunState) -> Json:
    """The members that make an old event a new one. Decoding passes over those left behind."""
    if "call" not in old:
        return {}
    call = state.calls[old["call"]]
    match old["type"]:
        case "admitted":
            return _admission(old)
        case "decided":
            return {"type": "approved" if old["approved"] else "objected"}
        case "settled":
            return {"type": "settleddone" if old["happened"] else "settledfailed"}
        case "finished":
            return _result(old, call)
        case "doubted" if call.status != "running":
            return _NOTHING
    return {}


def _admission(old: Json) -> Json:
    values = {name: old.get(name) for name in _VALUES}
    if not old.get("expires"):
        return {"values": values}
    return {"type": "held", "values": values, "rule": "repeat" if "earlier" in old else "confirm"}


def _result(old: Json, call: CallState) -> Json:
    is_done = old["outcome"] == "done"
    if call.status not in OPEN:
        is_news = call.settlement is not None and is_done != (call.status == "done")
        return {"type": "contradicted"} if is_news else _NOTHING
    if is_done and "repeat_of" in old:
        return {"type": "repeated"}
    if is_done:
        return {"type": "returned", "attachments": old.get("images", [])}
    return {"type": old["outcome"]}
