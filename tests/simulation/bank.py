"""The other system. Its ledger says what really happened, whatever the journal says."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from toolpost import ToolError


@dataclass
class Effect:
    call_id: str
    run_id: str
    tenant: str
    person: str
    tool: str
    ref: str  # an order, the payee of one chat, or the action of a step
    amount: int
    at: float
    process: object
    preview: object = None  # the last that its process took
    was_answered: bool = False  # the tool returned its result
    undone_at: float | None = None


class Bank:
    def __init__(self, world):
        self.ledger = {}  # by call, in order of time
        self.attempts = Counter()
        self._world = world

    async def send(self, ctx, tool, is_idempotent=False):
        """One attempt of a tool. Only an idempotent one may reach the ledger twice."""
        world, preview = self._world, ctx.deps.previews.get(ctx.call_id)
        fault, is_slow = await self._begin(ctx)
        if ctx.call_id in self.ledger:
            may_repeat = is_idempotent or world.changes.admits_second_run(ctx)
            world.require(may_repeat, f"{ctx.call_id} ran twice")
        else:
            self._enter(ctx, tool, preview)
        await asyncio.sleep(self._delay(is_slow))
        if fault == "tool raises after acting":
            raise ConnectionError
        if ctx.deps is self.ledger[ctx.call_id].process:
            self.ledger[ctx.call_id].was_answered = True

    async def send_in_transaction(self, ctx, tool):
        """It reaches the ledger when the transaction commits."""

        def commit():
            self._world.require(ctx.call_id not in self.ledger, f"{ctx.call_id} committed twice")
            self._enter(ctx, tool)

        ctx.connection.on_commit.append(commit)
        await self._begin(ctx)

    async def _begin(self, ctx):
        """All that can go wrong before the effect. Gives the fault, and whether it is slow."""
        world = self._world
        self.attempts[ctx.call_id] += 1
        ctx.charge(1)
        fault = world.faults.at("tool")
        is_slow = bool(world.faults.at("tool's pace"))
        delay = self._delay(is_slow)
        if is_slow and (blow := world.faults.at("slow write")):
            seconds = world.random.uniform(10, 25)
            world.outside.call_soon(world.strike, ctx.deps, blow, seconds)
            delay += seconds
        await asyncio.sleep(delay)
        if fault == "tool declines":
            raise ToolError("The bank declined.")
        if fault == "tool raises before acting":
            raise ConnectionError
        return fault, is_slow

    def _delay(self, is_slow):
        if is_slow:
            return self._world.faults.seconds(2, 60)
        return self._world.random.random() * 0.2

    def _enter(self, ctx, tool, preview=None):
        principal, arguments = ctx.principal, ctx.arguments
        self._world.note("effect:", ctx.call_id, tool, arguments, "in", principal.tenant)
        self._world.tally["effects"] += 1
        self.ledger[ctx.call_id] = Effect(
            call_id=ctx.call_id,
            run_id=ctx.run_id,
            tenant=principal.tenant,
            person=principal.id,
            tool=tool,
            ref=arguments["ref"].lower(),
            amount=arguments.get("amount", 0),
            at=self._world.now,
            process=ctx.deps,
            preview=preview,
        )
