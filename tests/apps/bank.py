"""An app for tests that use several processes. Effects are lines in a file."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from toolpost import Agent, Context, Model, tool
from toolpost.journal.runs import leases


def boundary():
    """Die at the numbered point, if this process was told to."""
    if "DIE_AT" in os.environ and threading.current_thread().name != "toolpost-heartbeat":
        os.environ["DIE_AT"] = str(left := int(os.environ["DIE_AT"]) - 1)
        if left < 0:
            os.kill(os.getpid(), signal.SIGKILL)


def make_agent(url, store, folder):
    def record(line):
        boundary()
        with open(Path(folder, "effects"), "a") as file:
            file.write(f"{line}\n")
        boundary()

    @tool(effect="read")
    def look(n: int) -> int:
        """Look at an account's balance."""
        boundary()
        return n

    @tool(effect="idempotent", confirm=False)
    def reserve(ctx: Context, n: int) -> None:
        """Hold an amount for later payment."""
        record(f"reserve {n} {ctx.idempotency_key}")

    @tool(
        effect="write", key=lambda ctx: ctx.arguments["n"], confirm="UNATTENDED" not in os.environ
    )
    def pay(ctx: Context, n: int, note: str = "") -> str:
        """Send a payment to its payee."""
        if "FREEZE" in os.environ:
            os.kill(os.getpid(), signal.SIGSTOP)
            time.sleep(0.2)  # the signal stops other threads a moment later
        record(f"pay {n} {ctx.call_id}")
        time.sleep(float(os.environ.get("PAY_SECONDS", 0)))
        return "paid"

    tools = [look, reserve, pay]
    if "SHOP" in os.environ:
        tools.append(booking_in(os.environ["SHOP"]))
    return Agent(Model("m", base_url=url), tools, store=store)


def booking_in(url):
    import sqlalchemy

    @tool(effect="write", confirm=False, transaction=sqlalchemy.create_engine(url), timeout=20)
    def book(ctx: Context, n: int) -> None:
        """Enter a payment in the shop's own books."""
        ctx.connection.execute(sqlalchemy.text("INSERT INTO books VALUES (:n)"), {"n": n})
        time.sleep(float(os.environ.get("PAY_SECONDS", 0)))

    return book


def effects(folder, kind="pay"):
    path = Path(folder, "effects")
    return (
        [line.split()[1:] for line in path.read_text().splitlines() if line.startswith(kind)]
        if path.exists()
        else []
    )


def drive(agent):
    """Take the one run to its end, approving whatever waits."""
    run = agent.sync.run("Go", key="only")
    while run.status == "waiting":
        agent.sync.approve(run.pending[0].id, by="boss")
        print("approved", run.pending[0].id, flush=True)
        run = agent.sync.resume(run.id)
    return run


def watch_boundaries(database):
    owner, name = (database, "write_now") if database.has_workers else (database._writer, "write")
    commit = getattr(owner, name)

    def watched(work, *options):
        def dying_inside(transaction):
            result = work(transaction)
            boundary()
            return result

        result = commit(dying_inside, *options)
        boundary()
        return result

    setattr(owner, name, watched)


if "PROVIDER" in os.environ:
    leases.LEASE_SECONDS = float(os.environ.get("LEASE", leases.LEASE_SECONDS))
    agent = make_agent(
        os.environ["PROVIDER"], os.environ.get("STORE"), os.environ.get("FOLDER", ".")
    )

if __name__ == "__main__":
    if len(sys.argv) == 1:
        watch_boundaries(agent._engine.database)
        print(drive(agent).status)
    else:
        run = agent.sync.get(sys.argv[1])
        print("ready", flush=True)
        while not Path("go").exists():
            time.sleep(0.001)
        agent.sync.approve(run.calls[0].id, by="boss")
        print(agent.sync.resume(run.id).status)
