"""The shops' database. A model gives values to these fixed queries, and never writes SQL."""

import re
import sqlite3
from contextlib import closing
from decimal import Decimal
from pathlib import Path
from typing import Any

import sqlalchemy

from toolpost import Principal

Row = dict[str, Any]

_ORDERS = """
    SELECT id, item, status, printf('%.2f', cents / 100.0) AS total, (
        SELECT printf('%.2f', total(refunds.cents) / 100) FROM refunds
        WHERE refunds.shop = orders.shop AND order_id = orders.id
    ) AS refunded
    FROM orders WHERE shop = :shop AND customer = :customer
"""


class Database:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "shop.db"
        self.engine = sqlalchemy.create_engine(f"sqlite:///{self._path}")

    def create(self) -> None:
        if not self._path.exists():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path)) as connection:
                connection.executescript(Path(__file__).with_name("data.sql").read_text())

    def query(self, sql: str, **values: object) -> list[Row]:
        with self.engine.begin() as connection:
            result = connection.execute(sqlalchemy.text(sql), values)
            return [dict(row) for row in result.mappings()] if result.returns_rows else []


class Shop:
    """What one customer can reach. Who they are comes from the sign-in, and not from the model."""

    def __init__(self, database: Database, customer: Principal) -> None:
        self.database = database
        self._owner = {"shop": customer.tenant, "customer": customer.id}

    def orders(self) -> list[Row]:
        return self._query(_ORDERS + "ORDER BY id")

    def order(self, order_id: str) -> Row | None:
        return next(iter(self._query(_ORDERS + "AND id = :id", id=order_id)), None)

    def articles(self, question: str) -> list[Row]:
        # Each word is quoted, so that none is read as the search's own syntax.
        words = " OR ".join(f'"{word}"' for word in re.findall(r"\w{4,}", question)[:20])
        sql = """
            SELECT title, body FROM articles WHERE articles MATCH :words AND shop = :shop
            ORDER BY rank LIMIT 3
        """
        return self._query(sql, words=words) if words else []

    def pay_back(self, order_id: str, amount: Decimal, reference: str) -> None:
        """This stands for a payment provider, which keeps each payment under our reference."""
        sql = "INSERT INTO refunds VALUES (:reference, :shop, :order_id, :cents)"
        self._query(sql, reference=reference, order_id=order_id, cents=int(amount * 100))

    def payment(self, reference: str) -> Row | None:
        sql = """
            SELECT order_id, printf('%.2f', cents / 100.0) AS refunded FROM refunds
            WHERE reference = :reference AND shop = :shop
        """
        return next(iter(self._query(sql, reference=reference)), None)

    def charge(self, cents: int, reference: str) -> None:
        """The payment provider again."""
        sql = "INSERT INTO charges VALUES (:reference, :shop, :cents)"
        self._query(sql, reference=reference, cents=cents)

    def cancel_charge(self, reference: str) -> None:
        self._query("DELETE FROM charges WHERE reference = :reference", reference=reference)

    def _query(self, sql: str, **values: object) -> list[Row]:
        return self.database.query(sql, **self._owner, **values)
