"""Opening a store by its location."""

import os
from functools import partial
from weakref import WeakValueDictionary

from toolpost.basics.errors import UsageError
from toolpost.journal.database.base import Database
from toolpost.journal.database.sqlite import Sqlite
from toolpost.journal.default_location import of_command, of_program, take_in_stray_store
from toolpost.journal.runs.heartbeat import Heartbeat

Location = str | os.PathLike[str] | None


class Store:
    """A database, and this process's heartbeat on it."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self.heartbeat = Heartbeat(database)


_servers: WeakValueDictionary[str, Store] = WeakValueDictionary()


def open_commands_store(location: str | None) -> Store:
    """For a command that is given no agent."""
    return open_store(location or os.environ.get("TOOLPOST_STORE") or of_command())


def open_store(location: Location | Store) -> Store:
    """Nothing is created or connected until the first use. Agents share a server's connections."""
    if isinstance(location, Store):
        return location
    text = os.fspath(location or os.environ.get("TOOLPOST_STORE") or "")
    if not text:
        path = of_program()
        return Store(Sqlite(str(path), before_opening=partial(take_in_stray_store, path)))
    if text.startswith(("postgresql://", "postgres://")):
        from toolpost.journal.database.postgres import Postgres

        return _servers.get(text) or _servers.setdefault(text, Store(Postgres(text)))
    if "://" in text:
        scheme = text.partition("://")[0]
        raise UsageError(
            f"A store is a path, :memory: or a postgresql:// URL, not a {scheme}:// URL."
        )
    return Store(Sqlite(text))
