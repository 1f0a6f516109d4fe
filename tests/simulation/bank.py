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
    ref: str  # an order, or the payee of one chat
    amount: int
    at: float
    process: object
    was_answered: bool = False  # the tool returned its result
    undone_at: float | None = None


class Bank:
    def __init__(self, world):
        self.ledger = {}  # by call, in order of time
        self.attempts = Counter()
        self._world = world

    async def send(self, ctx, tool, is_idempotent=False):
        """One attempt of a tool. Only an idempotent one may reach the ledger twice."""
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
        if ctx.call_id in self.ledger:
            may_repeat = is_idempotent or world.changes.admits_second_run(ctx)
            world.require(may_repeat, f"{ctx.call_id} ran twice")
        else:
            self._enter(ctx, tool)
        await asyncio.sleep(self._delay(is_slow))
        if fault == "tool raises after acting":
            raise ConnectionError
        if ctx.deps is self.ledger[ctx.call_id].process:
            self.ledger[ctx.call_id].was_answered = True

    def _delay(self, is_slow):
        if is_slow:
            return self._world.faults.seconds(2, 60)
        return self._world.random.random() * 0.2

    def _enter(self, ctx, tool):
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
        )
