"""Looking up a customer's own orders."""

from typing import Annotated

from pydantic import Field

from toolpost import Context, ToolError, tool

from .shop import Row, Shop

OrderId = Annotated[str, Field(pattern=r"^A\d{4}$", description="Such as A1001.")]


@tool(effect="read")
def list_orders(ctx: Context[Shop]) -> list[Row]:
    """List the customer's orders."""
    return ctx.deps.orders()


@tool(effect="read")
def get_order(ctx: Context[Shop], order_id: OrderId) -> Row:
    """Give the status and the total of one order."""
    if order := ctx.deps.order(order_id):
        return order
    raise ToolError(f"There is no order {order_id} in this account.")
