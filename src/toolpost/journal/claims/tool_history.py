"""An agent's declared renames, and each set of writes that it has had, which suggest others."""

from collections.abc import Collection, Mapping
from functools import lru_cache

from toolpost.basics.json_text import digest, loads, to_text
from toolpost.journal.database.base import Transaction, updating
from toolpost.journal.database.conditions import Conditions

ANY_AGENT = ""


def register(transaction: Transaction, agent: str, tools: Collection[str]) -> None:
    names = sorted(tools)
    row = {"agent": agent, "digest": digest(names), "tools": to_text(names)}
    transaction.insert("toolpost_rosters", [row], "ON CONFLICT DO NOTHING")


def of_agent(transaction: Transaction, agent: str, today: frozenset[str]) -> list[frozenset[str]]:
    """Today's is among them, and is stored if it was not."""
    sql = "SELECT tools FROM toolpost_rosters WHERE agent IN (?, ?)"
    rosters = [_parsed(text) for text in transaction.column("tools", sql, (agent, ANY_AGENT))]
    if today not in rosters:
        register(transaction, agent, today)
        rosters.append(today)
    return rosters


def note_renames(transaction: Transaction, agent: str, today: Mapping[str, str]) -> None:
    """`today` leads from each name to its tool's. A name that is in use again is no former one."""
    sql = "SELECT former, name FROM toolpost_renames WHERE agent = ?"
    stored = {row["former"]: row["name"] for row in transaction.rows(sql, (agent,))}
    wanted = {former: today.get(name, name) for former, name in stored.items()} | dict(today)
    rows = [
        {"agent": agent, "former": former, "name": name}
        for former, name in sorted(wanted.items())
        if stored.get(former, former) != name
    ]
    transaction.insert("toolpost_renames", rows, updating("agent, former", "name"))


def names_of(transaction: Transaction, agent: str | None, tool: str) -> list[str]:
    """A tool's name, and those that it has had."""
    where = Conditions({"agent = ?": agent, "name = ?": tool})
    sql = f"SELECT former FROM toolpost_renames WHERE {where} AND former <> name"
    return [tool, *transaction.column("former", sql, where.values)]


@lru_cache(maxsize=256)
def _parsed(text: str) -> frozenset[str]:
    return frozenset(loads(text))
