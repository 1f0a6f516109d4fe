"""The lists of tools that runs were offered. Each is stored once, under its digest."""

from toolpost.journal.database.base import Transaction
from toolpost.machine.toolset import Toolset

_MOST_REMEMBERED = 256

_remembered: dict[str, Toolset] = {}  # a digest means the same in every store


def store(transaction: Transaction, toolset: Toolset) -> None:
    sql = "SELECT 1 FROM toolpost_toolsets WHERE digest = ?"
    if transaction.row(sql, (toolset.digest,)) is None:
        row = {"digest": toolset.digest, "body": toolset.text}
        transaction.insert("toolpost_toolsets", [row], "ON CONFLICT DO NOTHING")
    _remember(toolset.digest, toolset)


def load(transaction: Transaction, digest: str) -> Toolset:
    if toolset := _remembered.get(digest):
        return toolset
    sql = "SELECT body FROM toolpost_toolsets WHERE digest = ?"
    (text,) = transaction.column("body", sql, (digest,))
    return _remember(digest, Toolset.decode(text))


def _remember(digest: str, toolset: Toolset) -> Toolset:
    if len(_remembered) >= _MOST_REMEMBERED:
        _remembered.clear()
    _remembered[digest] = toolset
    return toolset
