"""An exchange of three steps. Each effect is a line in a file, which outlives any process."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

from toolpost import Agent, Context, Principal, Quota, ToolError, tool
from toolpost.journal.runs import append, leases

ANA, LI = Principal("ana"), Principal("li", {"support", "finance"})
FORWARD = ["reserve", "charge", "label"]


class Market:
    def __init__(self, path="effects.txt", failing=None):
        self.path, self.failing, self.function_runs = Path(path), failing or {}, 0

    def do(self, name, value=None):
        if error := self.failing.get(name):
            raise error
        with self.path.open("a") as file:
            file.write(f"{name}\n")
        return value

    @property
    def effects(self):
        return self.path.read_text().split() if self.path.exists() else []

    def agent(self, store, model=None, notify=(), charging=None, **options):
        @tool(effect="write", undo=lambda ctx: self.do(f"release-{ctx.result['hold']}"))
        def reserve(sku: str) -> dict:
            """Reserve an item."""
            return self.do("reserve", {"hold": sku, "difference": 5})

        @tool(effect="write", undo=lambda ctx: self.do("refund"), **charging or {})
        def charge(order: str, amount: int) -> str:
            """Charge the card."""
            return self.do("charge", "17")

        @tool(effect="write", undo=lambda ctx: self.do("void"), quotas=[Quota("labels", 9)])
        def label(order: str) -> str:
            """Buy a label."""
            return self.do("label", "Labelled.")

        rules = {"approver": "support", "key": lambda ctx: ctx.arguments["order"]} | options

        @tool(effect="write", steps=[reserve, charge, label], **rules)
        def exchange(ctx: Context, order: str) -> list:
            """Exchange an order's item."""
            self.function_runs += 1
            held = ctx.step(reserve, sku=self.failing.get("sku", "S"))
            paid = ctx.step(charge, order=order, amount=held["difference"])
            return [paid, ctx.step(label, order=order)]

        return Agent(model, [exchange], store=store, notify=notify)


if __name__ == "__main__":
    store, folder, run_id, failing, last, side = sys.argv[1:]
    leases.LEASE_SECONDS = 1
    write_events, count = append.EventBuffer.write, [0]

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def counted(buffer, transaction):
        count[0] += 1
        if (count[0], side) == (int(last), "before"):
            die()
        write_events(buffer, transaction)

    append.EventBuffer.write = counted
    agent = Market(folder, {failing: ToolError("No.")}).agent(store)
    database = agent._engine.database

    async def write_then_die(write, work, durable=True):
        result = await write(work, durable)
        return die() if count[0] >= int(last) else result

    database.write = partial(write_then_die, database.write)
    database.write_with_others = partial(write_then_die, database.write_with_others)
    agent.sync.resume(run_id)
