"""Each set of writes that an agent has had at one time, by which a rename is suspected."""

from collections.abc import Collection
from functools import lru_cache

from toolpost.basics.json_text import digest, loads, to_text
from toolpost.journal.database.base import Transaction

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


@lru_cache(maxsize=256)
def _parsed(text: str) -> frozenset[str]:
    return frozenset(loads(text))
