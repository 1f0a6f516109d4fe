"""The application that bench/neighbours.py serves."""

import asyncio
import os
import threading

from toolpost import Agent, Webhook, mcp, tool
from toolpost.testing import ScriptedModel, call


@tool(effect="read")
async def look() -> str:
    """Look."""
    return "seen"


@tool(effect="read", timeout=600)
async def slow() -> None:
    """Take ten minutes."""
    await asyncio.sleep(600)


@tool(effect="read", check=lambda ctx: threading.Event().wait(), timeout=600)
def unchecked() -> None:
    """Its check never ends."""


def reply(messages):
    return call(messages[-1].text) if messages[-1].role == "user" else "Done."


remote = mcp.connect(url=os.environ["MCP_URL"], allow={"act": {"effect": "read", "timeout": 600}})
hooks = [Webhook(url, secret="c2VjcmV0c2VjcmV0") for url in os.environ["WEBHOOKS"].split()]
agent = Agent(ScriptedModel(reply, repeat=True), [look, slow, unchecked, *remote], notify=hooks)
