"""Having the database itself keep a query read-only, short and small."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from toolpost.tools.transactions.databases import Link, wait_for

_SQLITE_STEPS = 10_000  # between looks at the clock


@contextmanager
def read_only(link: Link, seconds: float, most_rows: int) -> Iterator[None]:
    """Each setting is put back, since the connection returns to the application's pool."""
    milliseconds = max(1, math.ceil(min(seconds, 86_400) * 1000))
    if link.dialect == "postgresql":
        link.run("SET TRANSACTION READ ONLY")
        link.run(f"SET LOCAL statement_timeout = {milliseconds}")
        yield
    elif link.dialect == "sqlite":
        with _on_sqlite(link, time.monotonic() + seconds):
            yield
    else:
        with _on_mysql(link, milliseconds, most_rows):
            yield


@contextmanager
def _on_sqlite(link: Link, deadline: float) -> Iterator[None]:
    (before,) = link.run("PRAGMA query_only").rows
    link.run("PRAGMA query_only = 1")
    wait_for(link.driver().set_progress_handler(lambda: time.monotonic() > deadline, _SQLITE_STEPS))
    try:
        yield
    finally:
        with suppress(Exception):  # a cancelled call has closed its connection
            wait_for(link.driver().set_progress_handler(None, 0))
            link.run(f"PRAGMA query_only = {before['query_only']}")


@contextmanager
def _on_mysql(link: Link, milliseconds: int, most_rows: int) -> Iterator[None]:
    (server,) = link.run("SELECT version() AS version").rows
    limits: dict[str, float] = {"sql_select_limit": most_rows, "max_execution_time": milliseconds}
    if "MariaDB" in server["version"]:
        limits = {"sql_select_limit": most_rows, "max_statement_time": milliseconds / 1000}
    (before,) = link.run(f"SELECT {', '.join(f'@@{name} AS {name}' for name in limits)}").rows
    link.run("START TRANSACTION READ ONLY")
    link.run(_setting(limits))
    try:
        yield
    finally:
        with suppress(Exception):  # the connection may be gone
            link.run(_setting(before))


def _setting(values: dict[str, float]) -> str:
    return "SET SESSION " + ", ".join(f"{name} = {value}" for name, value in values.items())
