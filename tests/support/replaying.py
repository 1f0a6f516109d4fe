"""A small desk whose policy a test can change, and replay without the command."""

import asyncio
import time
from decimal import Decimal
from pathlib import Path

from toolpost import Agent, Principal, ToolError, tool
from toolpost.machine.access import Access
from toolpost.replay import file
from toolpost.replay.findings import Difference
from toolpost.replay.policy import replay_policy
from toolpost.replay.store import StoredRuns, untouched
from toolpost.runtime.agent import engine_of

ANA = Principal("ana", tenant="acme")
BO = Principal("bo", tenant="bolt")


def desk(store, model=None, *, ran=None, agent=None, **policy):
    """`policy` is the refund's. A refund of order "bad" fails, and one of "lost" is in doubt."""
    ran = [] if ran is None else ran

    @tool(effect="read")
    def look(order: str) -> str:
        ran.append(order)
        return "delivered"

    @tool(effect="write", **{"confirm": False} | policy)
    def refund(order: str, amount: Decimal, reason: str = "other") -> str:
        ran.append(order)
        if order == "bad":
            raise ToolError("No such order.")
        if order == "lost":
            raise ConnectionError
        return "refunded"

    return Agent(model, [look, refund], store=store, **agent or {})


def amount(ctx):
    return ctx.arguments["amount"]


def order(ctx):
    return ctx.arguments["order"]


def refund(agent, order, amount, principal=ANA, **options):
    return agent.sync.call("refund", {"order": order, "amount": amount}, principal, **options)


def findings(agent, *runs, since=None, tenant=None):
    engine = engine_of(agent)

    async def collect(recordings):
        return [finding async for finding in replay_policy(engine.config, recordings)]

    with untouched(engine.database) as reader:
        access = Access.of_whole_store(agent=agent.name, tenant=tenant)
        return asyncio.run(collect(StoredRuns(reader, access, of=runs, since=since)))


def differences(agent, *runs, **selection):
    found = findings(agent, *runs, **selection)
    assert found, "nothing was replayed"
    return [each for each in found if isinstance(each, Difference)]


def changes(agent, *runs, **selection):
    found = differences(agent, *runs, **selection)
    return [(each.call_id, each.was, each.would_be, each.rule) for each in found]


def export(agent, run_id, name=None):
    with untouched(engine_of(agent).database) as reader:
        text = file.export(list(StoredRuns(reader, Access.of_whole_store(), of=[run_id])))
    path = Path(name or f"{run_id}.json")
    path.write_text(text, encoding="utf-8")
    return path


class Clock:
    """Moves `time.time` on, so that a test can span days."""

    def __init__(self, monkeypatch):
        self.ahead, real = 0, time.time
        monkeypatch.setattr(time, "time", lambda: real() + self.ahead)
        monkeypatch.setattr("toolpost.journal.database.base.Database.set_clock", lambda *_: None)
