"""An agent's declared renames, and each set of writes that it has had, which suggest others."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from toolpost.basics.json_text import digest, loads, to_text
from toolpost.journal.database.base import Transaction
from toolpost.journal.database.conditions import Conditions

ANY_AGENT = ""
ROSTERS = f"SELECT tools FROM toolpost_rosters WHERE agent IN (?, '{ANY_AGENT}')"
OTHER_NAMES = """
    toolpost_renames own JOIN toolpost_renames other
    ON other.agent = own.agent AND other.first_name = own.first_name AND other.name <> own.name
"""


def register(transaction: Transaction, agent: str, tools: Collection[str]) -> None:
    names = sorted(tools)
    row = {"agent": agent, "digest": digest(names), "tools": to_text(names)}
    transaction.insert("toolpost_rosters", [row], "ON CONFLICT DO NOTHING")


def of_agent(transaction: Transaction, agent: str, today: frozenset[str]) -> list[frozenset[str]]:
    """Today's is among them, and is stored if it was not."""
    rosters = [_parsed(text) for text in transaction.column("tools", ROSTERS, (agent,))]
    if today not in rosters:
        register(transaction, agent, today)
        rosters.append(today)
    return rosters


def note_renames(transaction: Transaction, agent: str, renames: Sequence[Sequence[str]]) -> None:
    """Each is one tool's names, oldest first. None is forgotten, since old processes run on."""
    sql = "SELECT first_name FROM toolpost_renames WHERE agent = ? AND name = ?"
    for names in renames:
        (first,) = transaction.column("first_name", sql, (agent, names[0])) or names[:1]
        rows = [{"agent": agent, "name": name, "first_name": first} for name in names]
        transaction.insert("toolpost_renames", rows, "ON CONFLICT DO NOTHING")


def other_names(transaction: Transaction, agent: str | None, tool: str) -> list[tuple[str, str]]:
    """Each with the agent in which the tool has had it."""
    where = Conditions({"own.agent = ?": agent, "own.name = ?": tool})
    rows = transaction.rows(
        f"SELECT other.agent, other.name FROM {OTHER_NAMES} WHERE {where}", where.values
    )
    return [(row["agent"], row["name"]) for row in rows]


@lru_cache(maxsize=256)
def _parsed(text: str) -> frozenset[str]:
    return frozenset(loads(text))
