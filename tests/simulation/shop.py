"""The application: a tool for each kind of rule. A run's deps are the process that advances it."""

import asyncio
from datetime import timedelta
from functools import cache
from typing import NamedTuple

from toolpost import Agent, Context, Limits, Model, Price, Quota, tool

KEYED = ("refund", "pay", "payout", "book")
NEW_TOOLS = ("book", "exchange", "close")  # which use what the last release did not have
STEPS = ("hold", "charge", "insure", "label")
TWO_APPROVERS_FROM = 30


class Version(NamedTuple):
    """How one deploy differs from the first."""

    pay: str = "pay"  # the tool's name
    says_formerly: bool = False
    memo: str | None = None  # the default of a parameter that `tip` has gained
    credit_has_key: bool = False
    finance_from: int = 20
    has_new_tools: bool = False
    insures: bool = False  # an exchange has one more step

    def approver_of(self, amount):
        return "finance" if amount >= self.finance_from else "support"

    def changed(self, random):
        """`formerly` comes with its rename, or never."""
        changes = [
            {"memo": random.choice(["thanks", "cheers"])},
            {"credit_has_key": True},
            {"has_new_tools": True, "insures": self.has_new_tools and not self.insures},
            {"finance_from": random.choice([10, 20, 30])},
        ]
        if self.pay == "pay":
            changes.append({"pay": "pay_supplier", "says_formerly": random.random() < 0.5})
        first, second = random.choice(changes), random.choice(changes)
        return self._replace(**first | second)


def approvals_of(amount):
    return 2 if amount >= TWO_APPROVERS_FROM else 1


def this_process():
    return asyncio.get_running_loop().process


async def _hook_delay():
    faults = this_process().world.faults
    fault = faults.at("hook")
    if fault == "hook raises":
        raise ConnectionError
    if fault == "slow hook":
        await asyncio.sleep(faults.seconds(0.01, 10))


async def amount_of(ctx):
    return ctx.arguments["amount"]


async def by_ref(ctx):
    await _hook_delay()
    return ctx.arguments["ref"]


async def approver(ctx):
    return ctx.deps.version.approver_of(ctx.arguments["amount"])


async def approvals(ctx):
    return approvals_of(ctx.arguments["amount"])


async def is_in_ledger(ctx):
    happened = ctx.call_id in ctx.deps.world.bank.ledger
    await _hook_delay()
    return happened


REFUNDS = Quota("refunds", limit=40, window=timedelta(seconds=60), per="tenant", amount=amount_of)
PAYMENTS = Quota("payments", limit=2, per="principal")


@tool(effect="read", parallel=True, timeout=20)
async def look(ctx: Context, ref: str) -> str:
    """Look an order up."""
    await _hook_delay()
    return "It was delivered. " * 12


@tool(
    effect="write",
    key=by_ref,
    quotas=[REFUNDS],
    editable={"amount"},
    approver=approver,
    approvals=approvals,
    reconcile=is_in_ledger,
    timeout=40,
)
async def refund(ctx: Context, ref: str, amount: int) -> str:
    """Refund an order."""
    await ctx.deps.world.bank.send(ctx, "refund")
    return "Refunded."


async def pay(ctx: Context, ref: str) -> str:
    """Pay an order's supplier."""
    await ctx.deps.world.bank.send(ctx, "pay")
    return "Paid."


async def credit(ctx: Context, ref: str) -> str:
    """Give a voucher for an order."""
    await ctx.deps.world.bank.send(ctx, "credit")
    return "Credited."


async def tip(ctx: Context, ref: str) -> str:
    """Tip a courier."""
    await ctx.deps.world.bank.send(ctx, "tip")
    return "Tipped."


def tip_with_memo(default):
    async def longer(ctx: Context, ref: str, memo: str = default) -> str:
        """Tip a courier."""
        return await tip(ctx, ref)

    return longer


@tool(effect="idempotent", confirm=False, reconcile=is_in_ledger, timeout=10)
async def reserve(ctx: Context, ref: str) -> str:
    """Reserve a delivery slot."""
    await ctx.deps.world.bank.send(ctx, "reserve", is_idempotent=True)
    return "Reserved."


@tool(effect="write", confirm=False, key=by_ref, timeout=20)
async def payout(ctx: Context, ref: str) -> str:
    """Start a payout, of which the bank tells later."""
    world = ctx.deps.world
    if world.random.random() < 0.2:
        world.staff.tell_of_payout(ctx.call_id, error="The account is closed.")
        return ctx.defer(seconds=15)
    await world.bank.send(ctx, "payout")
    world.staff.tell_of_payout(ctx.call_id, result="Paid out.")
    await asyncio.sleep(world.random.random())
    return ctx.defer(seconds=15)


async def by_lower_ref(ctx):
    return ctx.arguments["ref"].lower()


@tool(
    effect="write",
    confirm=False,
    key=by_lower_ref,
    transaction=lambda ctx: ctx.deps.world.database,
    timeout=20,
)
async def book(ctx: Context, ref: str) -> str:
    """Book an order in the shop's own database."""
    await ctx.deps.world.bank.send_in_transaction(ctx, "book")
    return "Booked."


async def open_orders(ctx):
    await _hook_delay()
    preview = ctx.deps.previews[ctx.call_id] = {"orders": int(ctx.deps.world.elapsed / 30)}
    return preview


@tool(
    effect="write",
    preview=open_orders,
    approver="support",
    expires=timedelta(seconds=25),
    escalate=(timedelta(seconds=8), "finance"),
    timeout=20,
)
async def close(ctx: Context, ref: str) -> str:
    """Close an account."""
    await ctx.deps.world.bank.send(ctx, "close")
    return "Closed."


def step_named(name):
    async def step(ctx: Context, ref: str) -> str:
        """One step of an exchange."""
        await ctx.deps.world.bank.send(ctx, name)
        return "Done."

    async def undo(ctx):
        await ctx.deps.world.bank.send(ctx, f"undo {name}")

    return tool(name=name, effect="write", confirm=False, undo=undo, timeout=20)(step)


def exchange_of(version):
    steps = [step_named(name) for name in STEPS if version.insures or name != "insure"]

    @tool(effect="write", confirm=False, key=by_lower_ref, steps=steps)
    async def exchange(ctx: Context, ref: str) -> str:
        """Exchange an order."""
        for step in steps:
            await ctx.step(step, ref=ctx.call_id)
        return "Exchanged."

    return exchange


async def open_deps(principal):
    await _hook_delay()
    return this_process()


async def receive(notice):
    world = this_process().world
    fault = world.faults.at("receiver")
    if fault == "receiver raises":
        raise ConnectionError
    if fault == "slow receiver":
        await asyncio.sleep(world.faults.seconds(0.1, 30))
    world.staff.receive(notice)


def tools_of(version):
    write = {"effect": "write", "confirm": False}
    paying = {"key": by_ref, "quotas": [PAYMENTS], "reconcile": is_in_ledger, "timeout": 40}
    formerly = ["pay"] if version.says_formerly else []
    tipping = tip_with_memo(version.memo) if version.memo else tip
    return [
        *(look, refund, reserve, payout),
        *((book, close, exchange_of(version)) if version.has_new_tools else ()),
        tool(name=version.pay, formerly=formerly, **write, **paying)(pay),
        tool(name="tip", timeout=20, **write)(tipping),
        tool(effect="write", key=by_ref if version.credit_has_key else None, timeout=20)(credit),
    ]


SETTINGS = [
    {"limits": Limits(approval_seconds=40)},
    {"limits": Limits(context_tokens=800), "after_failure": "skip"},
    {
        "limits": Limits(approval_seconds=10, seconds=60),
        "budgets": [Quota("spending", limit=12, window=timedelta(seconds=60))],
    },
]


@cache
def agent_of(version, settings):
    """Each seed takes one of the settings, and every process has a copy of the agent."""
    model = Model("m", base_url="http://127.0.0.1:9", price=Price(100, 100), retries=1)
    common = {"store": ":memory:", "deps_factory": open_deps, "notify": [receive]}
    return Agent(model, tools_of(version), **common, **SETTINGS[settings])
