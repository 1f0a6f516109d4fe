"""The assistant, and every rule about when it may refund."""

from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field

from toolpost import Agent, Context, Principal, Quota, ToolError, Webhook, openapi, tool

from .exchange import exchange_order
from .orders import OrderId, get_order, list_orders
from .script import scripted_model
from .settings import Settings
from .shop import Database, Row, Shop
from .tickets import make_ticket_api

SUPPORT_LIMIT = 100  # finance decides on larger refunds
DAILY_CAP = 500  # for each customer

Dollars = Annotated[Decimal, Field(gt=0, decimal_places=2)]


@tool(effect="read")
def search_help(ctx: Context[Shop], question: str) -> list[Row]:
    """Search the shop's help articles, on returns, shipping and the like."""
    return ctx.deps.articles(question)


def is_refundable(ctx: Context[Shop]) -> bool:
    """Whether it was refunded already is left to `key`, which holds when two ask at once."""
    order = get_order(ctx, ctx.arguments["order_id"])
    if order["status"] != "delivered":
        raise ToolError("Only a delivered order can be refunded.")
    if ctx.arguments["amount"] > Decimal(order["total"]):
        raise ToolError(f"The order cost only {order['total']}.")
    return True


@tool(
    effect="write",
    check=is_refundable,
    key=lambda ctx: ctx.arguments["order_id"],
    quotas=[
        Quota("refunds", DAILY_CAP, timedelta(days=1), amount=lambda ctx: ctx.arguments["amount"])
    ],
    approver=lambda ctx: "finance" if ctx.arguments["amount"] > SUPPORT_LIMIT else "support",
    summary=lambda ctx: "Refund ${amount:.2f} for order {order_id}".format(**ctx.arguments),
    editable={"amount"},
    reconcile=lambda ctx: ctx.deps.payment(ctx.idempotency_key) or False,
)
def refund_order(ctx: Context[Shop], order_id: OrderId, amount: Dollars) -> Row:
    """Pay money back for a delivered order. An order is refunded once."""
    ctx.deps.pay_back(order_id, amount, reference=ctx.idempotency_key)
    return {"order_id": order_id, "refunded": f"{amount:.2f}"}


def instructions(customer: Principal, shop: Shop) -> str:
    return (
        f"You help {customer.attributes.get('name', 'a customer')} at {customer.tenant}. "
        "Use the tools for every fact about orders and policies. Amounts are in dollars. "
        "If you cannot help, offer to open a ticket. Be brief."
    )


def make_agent(settings: Settings) -> Agent[Any]:
    database = Database(settings.folder)
    whose = {"shop": lambda ctx: ctx.principal.tenant, "customer": lambda ctx: ctx.principal.id}
    ticket_tools = openapi.load(
        make_ticket_api(database, settings.ticket_key).openapi(),
        base_url=f"{settings.url}/ticket-api",
        headers={"Authorization": f"Bearer {settings.ticket_key}"},
        allow={
            "list_tickets": {"bind": whose},
            "open_ticket": {  # with no approver, the customer confirms it in the chat
                "bind": whose,
                "summary": lambda ctx: f"Open a ticket: {ctx.arguments['title']}",
            },
        },
    )
    return Agent(
        settings.model or scripted_model(),
        tools=[list_orders, get_order, search_help, refund_order, exchange_order, *ticket_tools],
        name="support-desk",
        instructions=instructions,
        deps_factory=lambda customer: Shop(database, customer),
        notify=[Webhook(f"{settings.url}/webhook", secret=settings.webhook_secret)],
        store=settings.folder / "runs.db",
    )
