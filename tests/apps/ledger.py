"""A refund in the shop's own database. As a program, it meets a fault at one point of a write.

ledger.py SHOP STORE REF FAULT POINT
"""

import itertools
import os
import signal
import socket
import sys
from contextlib import suppress

import sqlalchemy

from toolpost import Agent, Context, tool
from toolpost.journal.runs import leases

TABLE = "CREATE TABLE refunds (ref VARCHAR(40), amount DECIMAL(20, 2), day DATE, who VARCHAR(40))"
INSERT = sqlalchemy.text("INSERT INTO refunds (ref, amount) VALUES (:ref, :amount)")
POINTS = ("begin", "receipt", "effect", "result", "commit", "committed", "tidy")


def by_ref(ctx):
    return ctx.arguments["ref"]


def make_agent(database, store=None, after=lambda ctx: None, **options):
    @tool(**{"effect": "write", "confirm": False, "transaction": database, "key": by_ref} | options)
    def refund(ctx: Context, ref: str, amount: int = 5) -> str:
        """Refund an order."""
        ctx.connection.execute(INSERT, {"ref": ref, "amount": amount})
        after(ctx)
        return f"Refunded {ref}."

    return Agent(None, [refund], store=store)


def plant(engine, point, strike):
    """Call `strike` once, with the connection, at that point of a write."""
    times, before, dialect = itertools.count(), {}, engine.dialect
    before["INSERT INTO toolpost_receipts"] = "begin"
    before["INSERT INTO refunds"] = "receipt"
    before["UPDATE toolpost_receipts SET result = NULL"] = "tidy"
    before["UPDATE toolpost_receipts"] = "effect"
    state = {"has_written": False}

    def reach(here, connection):
        if here == point and next(times) == 0:
            strike(connection)

    def name_of(statement):
        return next((name for text, name in before.items() if text in statement), None)

    @sqlalchemy.event.listens_for(engine, "before_cursor_execute")
    def before_statement(connection, cursor, statement, *rest):
        reach(name_of(statement), connection.connection)

    @sqlalchemy.event.listens_for(engine, "after_cursor_execute")
    def after_statement(connection, cursor, statement, *rest):
        if name_of(statement) == "effect":
            state["has_written"] = True
            reach("result", connection.connection)

    def commit(connection, real=dialect.do_commit):
        if state["has_written"]:
            reach("commit", connection)
        real(connection)
        if state["has_written"]:
            reach("committed", connection)
            if point == "committed":
                connection.cursor().execute("SELECT 1")  # a cut shows here, as a lost answer does

    dialect.do_commit = commit


def cut(connection):
    driver = connection.driver_connection
    if hasattr(driver, "set_trace_callback"):  # SQLite has no socket
        driver.close()
        return
    descriptor = driver.fileno() if hasattr(driver, "fileno") else driver._sock.fileno()
    with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as link:
        link.shutdown(socket.SHUT_RDWR)


FAULTS = {
    "kill": lambda connection: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda connection: os.kill(os.getpid(), signal.SIGSTOP),
    "cut": cut,
}

if __name__ == "__main__":
    shop, store, ref, fault, point = sys.argv[1:]
    leases.LEASE_SECONDS = 2
    engine = sqlalchemy.create_engine(shop)
    plant(engine, point, FAULTS[fault])
    make_agent(engine, store, timeout=3).sync.call("refund", {"ref": ref}, key=ref)
