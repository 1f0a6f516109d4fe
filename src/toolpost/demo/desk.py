"""An order desk on a SQLite table."""

import sqlite3
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from toolpost.basics.errors import ToolError, UsageError
from toolpost.client.model import Model
from toolpost.machine.access import OPERATOR, Principal
from toolpost.runtime.agent import Agent
from toolpost.tools.context import Context
from toolpost.tools.quota import Quota
from toolpost.tools.tool import Tool, ToolOptions, tool

CUSTOMER = Principal("customer-1", scopes={"orders:refund"})
OTHER_CUSTOMER = Principal("customer-2", scopes={"orders:refund"})

LARGE_REFUND = 500  # above it, two people in finance must approve

OrderId = Annotated[str, Field(pattern=r"^[A-Z0-9-]+$", max_length=20)]

_TABLES = """
    CREATE TABLE IF NOT EXISTS orders (
        id TEXT PRIMARY KEY, customer TEXT, total TEXT, status TEXT, location TEXT
    );
    CREATE TABLE IF NOT EXISTS refunds (reference TEXT, order_id TEXT, amount TEXT);
    INSERT OR IGNORE INTO orders VALUES
        ('A1001', 'customer-1', '89.00', 'in transit', 'Shanghai distribution center'),
        ('A1002', 'customer-1', '49.90', 'delivered', 'front door'),
        ('B2001', 'customer-2', '128.00', 'delivered', '杭州，快递柜'),
        ('A1003', 'customer-1', '240.00', 'delivered', 'reception'),
        ('A1004', 'customer-1', '1280.00', 'delivered', 'loading dock');
"""


class Orders:
    def __init__(self, path: Path) -> None:
        self._path = path

    def query(self, sql: str, *values: str) -> Any:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with closing(sqlite3.connect(self._path)) as connection, connection:
            connection.row_factory = sqlite3.Row
            connection.executescript(_TABLES)
            row = connection.execute(sql, values).fetchone()
        return row and dict(row)

    def find(self, order_id: str) -> Any:
        return self.query("SELECT * FROM orders WHERE id = ?", order_id)

    def pay(self, reference: str, order_id: str, amount: Decimal) -> None:
        """Nothing here stops a second payment. That is toolpost's job."""
        self.query("INSERT INTO refunds VALUES (?, ?, ?)", reference, order_id, str(amount))

    def refunds_paid(self) -> int:
        return int(self.query("SELECT count(*) AS paid FROM refunds")["paid"])


class Status(BaseModel):
    id: str
    status: str
    location: str


class Refund(BaseModel):
    order_id: str
    amount: Decimal


def owns_order(ctx: Context) -> bool:
    order = ctx.deps.find(ctx.arguments["order_id"])
    if not order or (
        order["customer"] != ctx.principal.id and OPERATOR not in ctx.principal.scopes
    ):
        raise ToolError("this customer has no such order.")
    return True


def refundable(ctx: Context) -> bool:
    owns_order(ctx)
    order = ctx.deps.find(ctx.arguments["order_id"])
    if order["status"] != "delivered" or not 0 < ctx.arguments["amount"] <= Decimal(order["total"]):
        raise ToolError(
            f"only a delivered order can be refunded, by at most its total of {order['total']}."
        )
    return True


def find_refund(ctx: Context) -> Any:
    return ctx.deps.query("SELECT * FROM refunds WHERE reference = ?", ctx.idempotency_key) or False


def is_large(ctx: Context) -> bool:
    return bool(ctx.arguments["amount"] > LARGE_REFUND)


DAILY_REFUNDS = Quota(
    "refunds", limit=2000, window=timedelta(days=1), amount=lambda ctx: ctx.arguments["amount"]
)


@tool(effect="read", check=owns_order)
def get_order_status(ctx: Context, order_id: OrderId) -> Status:
    """Say where an order is now."""
    return Status(**ctx.deps.find(order_id))


REFUND_RULES: ToolOptions = {
    "effect": "write",
    "scopes": {"orders:refund"},
    "check": refundable,
    "key": lambda ctx: ctx.arguments["order_id"],
    "reconcile": find_refund,
    "cost": "0.02",
    "summary": lambda ctx: "Refund {amount} for order {order_id}".format_map(ctx.arguments),
    "editable": {"amount"},
    "approver": lambda ctx: "finance" if is_large(ctx) else None,
    "approvals": lambda ctx: 2 if is_large(ctx) else 1,
    "quotas": [DAILY_REFUNDS],
}


@tool(**REFUND_RULES)
def refund_order(ctx: Context, order_id: OrderId, amount: Decimal) -> Refund:
    """Pay money back for a delivered order. Each order can be refunded once."""
    ctx.deps.pay(ctx.idempotency_key, order_id, amount)
    return Refund(order_id=order_id, amount=amount)


@tool(
    effect="write",
    check=owns_order,
    cost="0.01",
    summary=lambda ctx: "Send a courier to collect order {order_id}".format_map(ctx.arguments),
)
def book_courier(order_id: OrderId) -> str:
    """Book a courier to collect a parcel that is being sent back."""
    raise ConnectionError("the demo's courier always drops the line, to show a call in doubt")


def renamed_refund() -> Tool:
    """The refund as a later deploy has it."""
    renaming: ToolOptions = {"name": "pay_back", "formerly": ["refund_order"]}
    return tool(**REFUND_RULES | renaming)(refund_order.function)


def make_model(name: str | None = None, **settings: Any) -> Model:
    if name:
        return Model(name, max_tokens=4096, **settings)
    if settings.get("base_url"):
        raise UsageError("--base-url needs --model, the model's name at that endpoint.")
    from toolpost.demo.script import scripted_model

    return scripted_model(settings.get("protocol") or "chat")


def make_agent(
    folder: Path,
    model: Model,
    orders: type[Orders] = Orders,
    store: str | None = None,
    refund: Tool = refund_order,
) -> Agent:
    tools: list[Tool] = [get_order_status, refund, book_courier]
    return Agent(
        model,
        tools,
        name="order-desk",
        store=store or folder / "runs.db",
        deps=orders(folder / "orders.db"),
    )
