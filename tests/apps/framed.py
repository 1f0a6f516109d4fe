"""One step of a conversation in another framework, as a process of its own."""

import json
import os
import signal
import sys

from support.frameworks import FRAMEWORKS
from toolpost import Agent, tool
from toolpost.journal.runs import leases


def make_agent(confirm=True):
    @tool(effect="write", confirm=confirm)
    def refund(order: str, amount: int) -> str:
        """Refund an order."""
        with open("payments", "a") as file:
            file.write(f"{order}\n")
        if "DIE" in os.environ:
            os.kill(os.getpid(), signal.SIGKILL)
        return "paid"

    return Agent(None, [refund], store="runs.db")


if __name__ == "__main__":
    leases.LEASE_SECONDS = 1
    name, mode, url, step = sys.argv[1:]
    agent = make_agent(confirm="UNATTENDED" not in os.environ)
    framework = FRAMEWORKS[name](agent, url, sync=mode == "sync", name="chat")
    print(json.dumps(framework.ask("Refund A1") if step == "ask" else framework.resume()))
