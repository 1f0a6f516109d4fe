"""Console sessions that were ended before their time, so that every server refuses them."""

from toolpost.journal.database.base import Transaction


def add(transaction: Transaction, session: str, seconds: float) -> None:
    """`seconds` is the longest that the session could still have lasted."""
    transaction.execute("DELETE FROM toolpost_signouts WHERE until < clock()")
    sql = "INSERT INTO toolpost_signouts VALUES (?, clock() + ?) ON CONFLICT DO NOTHING"
    transaction.execute(sql, (session, seconds))


def has(transaction: Transaction, session: str) -> bool:
    sql = "SELECT 1 FROM toolpost_signouts WHERE session = ?"
    return transaction.row(sql, (session,)) is not None
