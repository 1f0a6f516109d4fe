"""The shop's own database, in which a tool with `transaction=` keeps its receipts.

The SQL is real. One transaction is open at a time, with waits inside it at which its process can
die or freeze. As on a server, it is then rolled back: at once, or when it has been idle too long.
"""

import sqlite3
from contextlib import contextmanager

from sqlalchemy.util import greenlet_spawn

from simulation.shop import this_process
from toolpost.tools.transactions import databases
from toolpost.tools.transactions.databases import NoConnectionError, Rows, pause

_IDLE_SECONDS = 20
_BUSY_SECONDS = 5


class BusyError(Exception):
    sqlite_errorname = "SQLITE_BUSY"


class Link(databases.Link):
    dialect = "sqlite"

    def __init__(self, database, process, now):
        self.database, self.process, self.idle_until = database, process, now + _IDLE_SECONDS
        self.on_commit = []

    def execute(self, statement, values=None, most=None):
        self.check_is_open()
        cursor = self.driver().execute(statement.text, values or {})
        return Rows([dict(row) for row in cursor], cursor.rowcount)

    def driver(self):
        return self.database.connection

    def for_async_tool(self):
        return self

    def check_is_open(self):
        if self.database.holder is not self:
            raise NoConnectionError


class ShopDatabase(databases.Database):
    def __init__(self, world):
        self.identity, self.holder, self._world = self, None, world
        self.connection = sqlite3.connect(":memory:", isolation_level=None)
        self.connection.row_factory = sqlite3.Row
        self._down_until = 0.0

    async def run(self, work, threads, context):
        return await greenlet_spawn(work)

    @contextmanager
    def transaction(self):
        link = self._begin()
        try:
            yield link
            self._commit(link)
        finally:
            if self.holder is link:
                self._roll_back()

    def _begin(self):
        world = self._world
        if world.faults.at("shop's begin"):
            self._down_until = world.now + world.faults.seconds(0.05, 30)
        pause(world.random.random() * 0.004)
        if world.now < self._down_until:
            raise NoConnectionError
        give_up = world.now + _BUSY_SECONDS
        while self.holder and self.holder.process.is_alive and world.now < self.holder.idle_until:
            if world.now > give_up:
                raise BusyError
            pause(0.25)
        self._roll_back()
        self.connection.execute("BEGIN")
        self.holder = Link(self, this_process(), world.now)
        return self.holder

    def _commit(self, link):
        fault = self._world.faults.at("shop's commit")
        pause(self._world.random.random() * 0.004)
        link.check_is_open()
        if fault == "shop deadlocks":
            raise BusyError
        if fault == "shop's commit is lost":
            raise NoConnectionError
        self.connection.commit()
        self.holder = None
        for effect in link.on_commit:
            effect()
        pause(self._world.random.random() * 0.004)
        if fault == "shop's answer is lost":
            raise NoConnectionError

    def _roll_back(self):
        self.connection.rollback()
        self.holder = None


async def database_for(hook, context):
    return hook(context)
