"""The file's MCP servers, APIs and databases, as arguments of the functions that load them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, get_args, get_type_hints

from msgspec.structs import asdict

from toolpost.appfile.tables import Cel, McpTable, OpenApiTable, QuotaTable, SqlTable, ToolTable
from toolpost.basics.durations import duration
from toolpost.basics.errors import UsageError
from toolpost.protocols.encode_request import legal_name
from toolpost.system.config_files import Document
from toolpost.tools.context import Context, Hook
from toolpost.tools.quota import Quota
from toolpost.tools.tool import Tool

Options = dict[str, Any]


class Source(NamedTuple):
    place: str
    names: frozenset[str]  # of its tools, with their former ones
    tools: Callable[[], list[Tool]]  # raises UpstreamError if it cannot be reached


def sources_in(document: Document, quotas: Mapping[str, Quota]) -> list[Source]:
    """All that can be checked with no server is, before any is started."""
    kinds: list[Any] = [
        ("mcp", McpTable, _mcp),
        ("openapi", OpenApiTable, _openapi),
        ("sql", SqlTable, _sql),
    ]
    sources = []
    for section, kind, load in kinds:
        for name in document.names(section):
            inner = document.inner(section, name)
            tables = inner.tables("tools", get_args(get_type_hints(kind)["tools"])[1])
            table = document.table(section, name, kind)
            if not tables:
                raise inner.mistake(
                    "tools", f"list each that is allowed, as [{section}.{name}.tools.NAME]"
                )
            allow = {key: _options(inner, name, key, tables[key], quotas) for key in tables}
            headers = _headers(inner, getattr(table, "headers", {}))
            names = [
                n for each in allow.values() for n in (each["name"], *each.get("formerly", ()))
            ]
            loading = partial(load, document, table, allow, headers)
            place = f"{section}.{name}"
            tools = partial(_checked, document, place, loading, allow, tables)
            sources.append(Source(place, frozenset(names), tools))
    return sources


@contextmanager
def _at(document: Document, place: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise document.mistake(place, str(error)) from None


def _hooked(document: Document, place: str, value: Any) -> Any:
    """With each expression as a hook."""
    if isinstance(value, dict):
        return {name: _hooked(document, f"{place}.{name}", item) for name, item in value.items()}
    if not isinstance(value, Cel):
        return value
    from toolpost.appfile.expressions import hook_from

    with _at(document, place):
        return hook_from(value.cel, place)


def quota_from(document: Document, name: str, table: QuotaTable) -> Quota:
    options = _hooked(document, f"quotas.{name}", asdict(table))
    with _at(document, f"quotas.{name}"):
        return Quota(name, **options | {"window": table.window and duration(table.window)})


def _options(
    document: Document, source: str, key: str, table: ToolTable, quotas: Mapping[str, Quota]
) -> Options:
    place = f"tools.{key}"
    given = {name: value for name, value in asdict(table).items() if value is not None}
    options: Options = _hooked(document, place, given)
    with _at(document, place):
        if unknown := set(table.quotas or ()) - quotas.keys():
            raise UsageError(f"there is no [quotas.{min(unknown)}]")
        options["quotas"] = [quotas[name] for name in table.quotas or ()]
        if table.expires is not None:
            options["expires"] = duration(table.expires)
        if table.escalate:
            options["escalate"] = (duration(table.escalate[0]), table.escalate[1])
    return {"name": legal_name(f"{source}_{key}")} | options


def _headers(document: Document, given: Mapping[str, str | Cel]) -> dict[str, str] | Hook:
    headers: dict[str, Any] = _hooked(document, "headers", dict(given))
    if not any(map(callable, headers.values())):
        return headers

    async def hook(ctx: Context) -> dict[str, str]:
        return {name: await each(ctx) if callable(each) else each for name, each in headers.items()}

    return hook


def _checked(
    document: Document,
    place: str,
    load: Callable[[], list[Tool]],
    allow: Mapping[str, Options],
    tables: Mapping[str, ToolTable],
) -> list[Tool]:
    """Where a tool's schema lists its arguments, its expressions may name no other."""
    with _at(document, place):
        tools = {tool.name: tool for tool in load()}
    for key, table in tables.items():
        tool = tools.get(allow[key]["name"])
        if tool is None or "properties" not in tool.schema:
            continue
        written = asdict(table)
        written |= {f"bind.{name}": value for name, value in (written.get("bind") or {}).items()}
        for name in table.quotas or ():
            quota = document.table("quotas", name, QuotaTable)
            written |= {f"quotas ({name}.amount)": quota.amount, f"quotas ({name}.per)": quota.per}
        for name, value in written.items():
            if isinstance(value, Cel):
                from toolpost.appfile.expressions import check_arguments

                with _at(document, f"{place}.tools.{key}.{name}"):
                    check_arguments(value.cel, tool.schema["properties"])
    return list(tools.values())


def _mcp(document: Document, table: McpTable, allow: Any, headers: Any) -> list[Tool]:
    from toolpost import mcp

    command = table.command
    fixed = {name: value for name, value in table.headers.items() if isinstance(value, str)}
    return mcp.connect(
        allow=allow,
        command=document.path_to(command) if command and "/" in command else command,
        args=table.args,
        env=table.env,
        cwd=document.path_to(table.cwd),
        url=table.url,
        headers=headers,
        listing_headers=fixed | (table.listing_headers or {}),
    )


def _openapi(document: Document, table: OpenApiTable, allow: Any, headers: Any) -> list[Tool]:
    from toolpost import openapi

    source = table.source if "://" in table.source else document.path_to(table.source)
    return openapi.load(source, allow=allow, base_url=table.base_url, headers=headers)


def _sql(document: Document, table: SqlTable, allow: Any, _: Any) -> list[Tool]:
    from toolpost import sql

    scheme, separator, path = table.url.partition(":///")
    url = table.url
    if scheme.startswith("sqlite") and path and not path.startswith((":memory:", "file:")):
        url = f"{scheme}{separator}{document.path_to(path)}"
    return [
        (sql.query if options.get("effect") == "read" else sql.change)(url, **options)
        for options in allow.values()
    ]
