"""The demo's story."""

import json
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from toolpost.basics.json_text import to_text
from toolpost.basics.redact import printable
from toolpost.cli.progress import confirm_inline, describe, watch
from toolpost.cli.servers import serve_agent
from toolpost.cli.terminal import complain, is_interactive, say
from toolpost.client.model import Model
from toolpost.demo.crash import LEASE_SECONDS
from toolpost.demo.desk import CUSTOMER, OTHER_CUSTOMER, Orders, make_agent, renamed_refund
from toolpost.runtime.agent import Agent, engine_of
from toolpost.runtime.results import Run


def play(agent: Agent, folder: Path, model: dict[str, Any]) -> bool:
    orders: Orders = engine_of(agent).config.deps
    speaker = (
        model["name"]
        or "a script served over loopback HTTP, not a real one (try --model provider/name)"
    )
    say(f"An order desk on a real SQLite table. The model is {speaker}.")
    say("\n1. Every call is checked before it runs.", bold=True)
    if _ask(agent, "Check where order A1001 is now").status != "done":
        return False
    say("\n2. A refund waits for a person.", bold=True)
    run = _ask(agent, "Refund order A1002: 49.90")
    if run.status != "waiting":
        say("The model asked for no refund that could be made, so the demo ends here.")
        return run.status == "done"
    if is_interactive():
        confirm_inline(agent, run, CUSTOMER)
    else:
        for call in run.pending:
            describe(call, sys.stdout)
            agent.sync.approve(call.id, by=CUSTOMER)
        say("With no terminal to ask, the demo approves it.")
    if any(call.status == "approved" for call in agent.sync.get(run.id).calls):
        _crash(run, folder, model, orders)
    run = watch(agent.sync.stream_resume(run.id), sys.stdout)
    if orders.refunds_paid():
        _deploy(run, folder, engine_of(agent).config.models[0])
    say(f"\nThe run is {run.status}. Refunds paid: {orders.refunds_paid()}.", "green", bold=True)
    return orders.refunds_paid() <= 1 and run.status != "failed"


def _ask(agent: Agent, prompt: str) -> Run:
    say(f"> {prompt}")
    run = watch(agent.sync.stream(prompt, principal=CUSTOMER), sys.stdout)
    if run.status not in ("done", "waiting"):
        complain(f"The run is {run.status}. {run.reason}")
    return run


def _crash(run: Run, folder: Path, model: dict[str, Any], orders: Orders) -> None:
    say("\n3. Another process resumes the run, and is killed just after it pays.", bold=True)
    job = json.dumps({"folder": str(folder), "run_id": run.id, "model": model})
    ended = subprocess.run(
        [sys.executable, "-m", "toolpost.demo.crash"], input=job, text=True, check=False
    )
    say(f"Its exit status is {ended.returncode}.", end=" ")
    say(f"Refunds paid: {orders.refunds_paid()}. The journal has no result.")
    say("\n4. This process resumes it.", bold=True, end=" ")
    say("The tool's reconcile hook finds the payment, so it is not made again.", bold=True)
    say(f"First the dead process's lease must lapse: {LEASE_SECONDS} seconds here, 15 by default.")


def _deploy(run: Run, folder: Path, model: Model) -> None:
    say("\n5. A deploy renames the tool, and the same refund is asked for again.", bold=True)
    refund = renamed_refund()
    paid = next(call for call in run.calls if call.tool in refund.names and call.status == "done")
    say(f"→ {refund.name} {to_text(paid.arguments)}")
    again = make_agent(folder, model, refund=refund).sync.call(refund, paid.arguments, CUSTOMER)
    say(f"← {again.status}: {printable(again.result or '')}")


def serve(agent: Agent, port: int) -> None:
    """Open the console on the order desk, with a token for each of its people."""
    if not agent.sync.runs(limit=1):
        _fill_inbox(agent)
    say(
        f"The runs are kept in {engine_of(agent).database.name}. Other commands need it as --store."
    )
    say("The operator can do everything. To see what others see, sign in with their tokens:")
    people = {CUSTOMER.id: CUSTOMER.scopes, "finance-1": {"finance"}, "finance-2": {"finance"}}
    tables = []
    for name, scopes in people.items():
        token = secrets.token_urlsafe(12)
        say(f"  {name:12}{token}")
        tables.append(f'[principals.{name}]\ntoken = "{token}"\nscopes = {json.dumps([*scopes])}\n')
    with tempfile.TemporaryDirectory(prefix="toolpost-demo-") as folder:
        config = Path(folder, "service.toml")
        config.write_text("".join(tables))
        serve_agent(agent, "127.0.0.1", port, config)


def _fill_inbox(agent: Agent) -> None:
    """Give the console something to show: answers, refunds that wait, and a call in doubt."""
    say("Starting a few runs for the console to show.")
    agent.sync.run("Check where order A1001 is now", principal=CUSTOMER)
    agent.sync.run("Refund order A1002: 49.90", principal=CUSTOMER)
    agent.sync.run("订单 B2001 的茶壶到货时碎了，请退款 128.00", principal=OTHER_CUSTOMER)
    run = agent.sync.run("Ask the courier to collect order A1002", principal=CUSTOMER)
    for call in run.pending:
        agent.sync.approve(call.id, by=CUSTOMER)
    say("The courier's line drops on purpose, so a traceback follows.")
    agent.sync.resume(run.id)
