"""An exchange: three writes with one approval. If one fails, those before it are undone."""

from decimal import Decimal

from sqlalchemy import text

from toolpost import Context, ToolError, tool

from .orders import OrderId, get_order
from .shop import Row, Shop

TOO_LARGE_TO_POST = {"Turntable"}

_MOVE_STOCK = text("""
    UPDATE stock SET spare = spare + :change
    WHERE shop = :shop AND item = :item AND spare + :change >= 0 RETURNING cents
""")


def move_stock(ctx: Context[Shop], change: int) -> int | None:
    """Gives the item's price, or None if the shop has none of it."""
    values = {"shop": ctx.principal.tenant, "item": ctx.arguments["item"], "change": change}
    cents: int | None = ctx.connection.scalar(_MOVE_STOCK, values)
    return cents


@tool(
    effect="write",
    transaction=lambda ctx: ctx.deps.database.engine,  # so it happens exactly once
    undo=lambda ctx: move_stock(ctx, +1),
    summary=lambda ctx: f"Set aside: {ctx.arguments['item']}",
)
def reserve(ctx: Context[Shop], item: str) -> Row:
    """Set one of an item aside."""
    if cents := move_stock(ctx, -1):
        return {"cents": cents}
    raise ToolError(f"We have no {item} in stock.")


@tool(effect="write", undo=lambda ctx: ctx.deps.cancel_charge(ctx.result["reference"]))
def charge(ctx: Context[Shop], cents: int) -> Row:
    """Charge the customer's card."""
    ctx.deps.charge(cents, reference=ctx.idempotency_key)
    return {"reference": ctx.idempotency_key}


@tool(effect="write")
def make_label(item: str) -> str:
    """Buy a shipping label. This stands for a carrier's API."""
    if item in TOO_LARGE_TO_POST:
        raise ToolError(f"The carrier does not take a {item}.")
    return "Labelled."


def is_exchangeable(ctx: Context[Shop]) -> bool:
    if get_order(ctx, ctx.arguments["order_id"])["status"] != "delivered":
        raise ToolError("Only a delivered order can be exchanged.")
    return True


@tool(
    effect="write",
    steps=[reserve, charge, make_label],
    check=is_exchangeable,
    key=lambda ctx: ctx.arguments["order_id"],
    approver="support",
    summary=lambda ctx: "Exchange order {order_id} for: {item}".format(**ctx.arguments),
)
def exchange_order(ctx: Context[Shop], order_id: OrderId, item: str) -> Row:
    """Exchange a delivered order for a dearer item, and charge the difference."""
    paid = int(Decimal(get_order(ctx, order_id)["total"]) * 100)
    difference = ctx.step(reserve, item=item)["cents"] - paid
    if difference <= 0:
        raise ToolError("An order can be exchanged only for a dearer item.")
    ctx.step(charge, cents=difference)
    ctx.step(make_label, item=item)
    return {"order_id": order_id, "exchanged_for": item, "charged": f"{difference / 100:.2f}"}
