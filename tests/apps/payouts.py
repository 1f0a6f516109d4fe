"""A product with many shops, for tests that use several processes. Each shop has a ledger file."""

import os
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path

from toolpost import Agent, Context, Model, Quota, Webhook, tool
from toolpost.journal.runs import leases

SECRET = "whsec_" + "c2VjcmV0" * 4
CAP = Decimal("700.10")


@contextmanager
def open_ledger(principal):
    with open(f"ledger-{principal.tenant}", "a", buffering=1) as ledger:
        yield ledger


def ledger_of(tenant):
    """Each payment's order, amount and process."""
    path = Path(f"ledger-{tenant}")
    lines = path.read_text().splitlines() if path.exists() else []
    return [(order, Decimal(amount), int(pid)) for order, amount, pid in map(str.split, lines)]


def amount_of(ctx):
    return ctx.arguments["amount"]


def make_agent(store, provider=None, webhook=None, confirm=True, midway=lambda: None):
    people = {
        "approver": lambda ctx: "finance" if amount_of(ctx) > 100 else "support",
        "approvals": lambda ctx: 2 if amount_of(ctx) > 400 else 1,
        "summary": lambda ctx: f"Refund {amount_of(ctx)} for {ctx.arguments['order']}",
        "editable": {"amount"},
    }

    @tool(
        effect="write",
        key=lambda ctx: ctx.arguments["order"],
        quotas=[Quota("refunds", CAP, per="tenant", amount=amount_of)],
        **people if confirm else {"confirm": False},
    )
    def refund(ctx: Context, order: str, amount: Decimal) -> str:
        """Refund an order."""
        midway()
        ctx.deps.write(f"{order} {amount} {os.getpid()}\n")
        midway()
        return "paid"

    @tool(effect="write", confirm=False)
    def pay_out(ctx: Context, account: str) -> str:
        """Ask the bank for a payout, whose outcome comes later."""
        return ctx.defer(seconds=600)

    return Agent(
        provider and Model("m", base_url=provider),
        [refund, pay_out],
        store=store,
        deps_factory=open_ledger,
        instructions=lambda principal, ledger: f"You work for {principal.tenant}.",
        notify=[Webhook(webhook, secret=SECRET)] if webhook else [],
    )


def from_environment(**options):
    leases.LEASE_SECONDS = float(os.environ.get("LEASE", leases.LEASE_SECONDS))
    given = [os.environ.get(name) for name in ("PAYOUTS_STORE", "PROVIDER", "WEBHOOK")]
    return make_agent(*given, **options)


if "PAYOUTS_STORE" in os.environ:
    agent = from_environment()
