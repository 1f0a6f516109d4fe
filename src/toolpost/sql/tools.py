"""`query` and `change`. The model gives values, and never sees SQL or a database's error."""

import time
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, Unpack

from toolpost.basics.credentials import is_secret_name, long_enough
from toolpost.basics.errors import ToolError, UsageError
from toolpost.basics.json_text import Json, dumps, loads
from toolpost.basics.redact import MASK
from toolpost.sql.read_only import read_only
from toolpost.sql.statement import Statement, TypedSignature, schema_of
from toolpost.system.extras import needs
from toolpost.tools import execution
from toolpost.tools.context import Context
from toolpost.tools.execution import call_hook, shown_if_steady
from toolpost.tools.policy import ToolOptions
from toolpost.tools.tool import Tool, declaring
from toolpost.tools.transactions.databases import check_fits, database_for, link_of, wait_for

with needs("sql"):
    import sqlalchemy
    from sqlalchemy.ext.asyncio import create_async_engine


def query(
    database: Any,
    statement: str,
    *,
    parameters: Mapping[str, Json] | None = None,
    bind: Mapping[str, Any] | None = None,
    max_rows: int = 100,
    **options: Unpack[ToolOptions],
) -> Tool:
    """A read, which the database itself keeps read-only and cuts off at the tool's `timeout`.

    Args:
        database: An `Engine`, an `AsyncEngine`, `Django()`, a URL, or a hook that gives an engine.
        statement: One statement, with a `:name` for each value. An array fills `IN :name`.
        parameters: A JSON Schema for each value that the model gives. One that has a default or
            allows null may be left out. The formats date, date-time, time, uuid and decimal, and
            any fraction, reach the database as those types.
        bind: Values that the application gives, or hooks that give them. The model sees none.
        max_rows: No more are loaded, and a result that is cut says so.
        options: Those of `@tool`, of which `name` and `description` are needed.
    """

    async def handler(ctx: Context, arguments: Json) -> Json:
        values = arguments | {
            name: _checked(name, await call_hook(given, ctx) if callable(given) else given)
            for name, given in made.bound.items()
        }
        found = await database_for(made.database, ctx)

        def read() -> list[Json]:
            seconds = ctx.deadline - time.time()
            with found.transaction() as link, read_only(link, seconds, max_rows + 1):
                return made.statement.run(link, values, max_rows + 1).rows

        rows = await found.run(read, execution.read_threads, ctx)
        if len(rows) > max_rows:
            return {"note": f"These are only the first {max_rows} rows.", "rows": rows[:max_rows]}
        return {"rows": rows} if rows else {"note": "No rows were found.", "rows": []}

    with declaring(options.get("name")):
        _check_count("max_rows", max_rows)
        if options.setdefault("effect", "read") != "read":
            raise UsageError("a query is a read. Use sql.change for a write")
        made = _Declaration(database, statement, parameters or {}, bind or {})
        return made.tool(handler, options)


def change(
    database: Any,
    statement: str,
    *,
    parameters: Mapping[str, Json] | None = None,
    bind: Mapping[str, Any] | None = None,
    rows: int = 1,
    **options: Unpack[ToolOptions],
) -> Tool:
    """A write that happens exactly once. Its arguments are those of `query`.

    If it would change no row, or more than `rows`, it is rolled back and the call fails.
    """

    def handler(ctx: Context, arguments: Json) -> Json:
        values = arguments | {
            name: _checked(name, wait_for(given(ctx)) if callable(given) else given)
            for name, given in made.bound.items()
        }
        link = link_of(ctx.connection)
        returned, changed = made.statement.run(link, values)
        if changed < 0 and link.dialect == "sqlite":  # its driver counts only some statements
            changed = link.run("SELECT changes() AS n").rows[0]["n"]
        if changed < 1:
            raise ToolError("Nothing was changed, since no row matches.")
        if changed > rows:
            raise ToolError(f"Nothing was changed, since it would change more than {rows} rows.")
        return {"changed": changed, "rows": returned} if returned else {"changed": changed}

    with declaring(options.get("name")):
        _check_count("rows", rows)
        options.setdefault("effect", "write")
        made = _Declaration(database, statement, parameters or {}, bind or {})
        made.statement.check_changes_can_be_counted()
        return made.tool(handler, options | {"transaction": made.database})


class _Declaration:
    def __init__(
        self, database: Any, text: str, parameters: Mapping[str, Json], bound: Mapping[str, Any]
    ) -> None:
        self.database = _engine_at(database) if isinstance(database, str) else database
        check_fits(self.database, is_async=False)
        self.statement = Statement(text, parameters, bound)
        self.bound = bound
        self._schema = schema_of(parameters)

    def tool(self, handler: Callable[..., Any], options: ToolOptions) -> Tool:
        if not (options.get("name") and options.get("description")):
            raise UsageError("it needs a name and a description")
        tool = Tool(handler, TypedSignature(self._schema, "", handler), options)
        if password := getattr(getattr(self.database, "url", None), "password", None):
            tool.secrets.update(long_enough([password]))
        if self.bound and tool.policy.may_ask:
            tool.bind = self._shown_to_approver
        if not callable(self.database):
            tool.try_out = self._try_out
        return tool

    async def _shown_to_approver(self, ctx: Context) -> Json:
        shown = {}
        for name, given in self.bound.items():
            answers = [await call_hook(given, ctx) if callable(given) else given for _ in range(2)]
            first, second = (loads(dumps(_checked(name, answer))) for answer in answers)
            shown[name] = MASK if is_secret_name(name) else shown_if_steady(ctx, first, second)
        return shown

    async def _try_out(self) -> str | None:
        database = await database_for(self.database, Context())

        def explain() -> None:
            with database.transaction() as link:
                self.statement.explain(link)

        try:
            await database.run(explain, execution.read_threads, Context())
        except Exception as error:
            return str(error.__cause__ or error).partition("\n")[0]
        return None


@cache
def _engine_at(url: str) -> Any:
    try:
        parsed = sqlalchemy.make_url(url)
        if parsed.get_dialect().is_async:
            return create_async_engine(parsed, pool_pre_ping=True)
        return sqlalchemy.create_engine(parsed, pool_pre_ping=True)
    except ImportError as error:
        raise UsageError(f"its database's driver, {error.name}, is not installed") from None
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise UsageError("its database's URL is not one that SQLAlchemy knows") from None


def _checked(name: str, value: Any) -> Any:
    if value is None:  # to leave out a tenant, say, could widen the statement
        raise UsageError(f"bind gave no value for {name}.")
    return value


def _check_count(name: str, count: object) -> None:
    if type(count) is not int or count < 1:
        raise UsageError(f"{name} must be a whole number from 1")
