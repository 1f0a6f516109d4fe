"""What a toolpost.toml may hold. Its JSON Schema is made from these."""

from decimal import Decimal
from typing import Any, Literal

import msgspec
from msgspec import Struct

from toolpost.basics.json_text import Json
from toolpost.machine.limits import Limits
from toolpost.system.service_tables import CorsTable, JwtSettings, PrincipalTable


class _Table(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class Cel(_Table):
    """An expression in CEL, over arguments, principal and idempotency_key."""

    cel: str


Bound = str | int | float | bool | list[Any] | Cel


class ToolTable(_Table):
    """The options of @tool. Listing a tool allows it."""

    effect: Literal["read", "idempotent", "write"] | None = None
    name: str | None = None
    description: str | None = None
    formerly: list[str] | None = None
    scopes: list[str] | None = None
    check: Cel | None = None
    confirm: bool | Cel | None = None
    approver: str | Cel | None = None
    approvals: int | Cel | None = None
    summary: Cel | None = None
    preview: Cel | None = None
    editable: list[str] | None = None
    expires: str | None = None
    escalate: tuple[str, str] | None = None
    key: Cel | None = None
    repeat: Literal["detect", "allow"] | None = None
    quotas: list[str] | None = None
    timeout: float | None = None
    cost: Decimal | None = None
    parallel: bool | None = None
    sensitive: list[str] | None = None
    keep: list[str] | None = None
    reveal: list[str] | None = None
    defer_loading: bool | None = None


class OperationTable(ToolTable):
    bind: dict[str, Bound] | None = None
    fields: list[str] | None = None
    slashes: list[str] | None = None


class StatementTable(ToolTable, kw_only=True):
    statement: str
    parameters: dict[str, Json] | None = None
    bind: dict[str, Bound] | None = None
    max_rows: int | None = None
    rows: int | None = None


class McpTable(_Table):
    """What mcp.connect takes."""

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str = "."
    url: str | None = None
    headers: dict[str, str | Cel] = {}
    listing_headers: dict[str, str] | None = None
    tools: dict[str, ToolTable] = {}


class OpenApiTable(_Table, kw_only=True):
    """What openapi.load takes."""

    source: str
    base_url: str | None = None
    headers: dict[str, str | Cel] = {}
    tools: dict[str, OperationTable] = {}


class SqlTable(_Table, kw_only=True):
    """A database, by its SQLAlchemy URL."""

    url: str
    tools: dict[str, StatementTable] = {}


class QuotaTable(_Table, kw_only=True):
    limit: Decimal
    window: str | None = None
    per: Literal["principal", "conversation", "tenant"] | Cel = "principal"
    amount: Cel | None = None
    over: Literal["refuse", "confirm"] = "refuse"


class AppFile(_Table):
    """A toolpost application."""

    name: str = "agent"
    model: str | list[str] | None = None
    instructions: str | None = None
    store: str | None = None
    console_url: str | None = None
    notify: list[str] = []
    budgets: list[str] = []
    after_failure: Literal["continue", "skip"] = "continue"
    defer_loading: bool | None = None
    limits: Limits | None = None
    quotas: dict[str, QuotaTable] = {}
    mcp: dict[str, McpTable] = {}
    openapi: dict[str, OpenApiTable] = {}
    sql: dict[str, SqlTable] = {}
    principals: dict[str, PrincipalTable] = {}
    jwt: JwtSettings | None = None
    cors: CorsTable | None = None


def json_schema() -> Json:
    schema = msgspec.json.schema(AppFile)
    for table in schema["$defs"].values():  # an amount may be written as a number too
        for name in table["properties"].keys() & {"limit", "cost"}:
            table["properties"][name] = {"type": ["number", "string"]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema"} | schema
