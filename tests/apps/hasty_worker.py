"""A worker's app with short deadlines, whose store is given by --store."""

from toolpost import Agent, tool, worker
from toolpost.journal.database import postgres

worker.ANSWER_SECONDS = postgres.ANSWER_SECONDS = 1


@tool(effect="write")
def pay(n: int) -> str:
    """Pay."""
    return "paid"


agent = Agent(None, [pay])
