"""An app that has used its agent before it forks: as a daemon, under gunicorn, and under Celery."""

import os
import sys
from pathlib import Path

from toolpost import Agent, Model, tool


@tool(effect="write", key=lambda ctx: ctx.arguments["order"])
def refund(order: str) -> str:
    """Refund an order."""
    with open("ledger", "a") as ledger:
        ledger.write(f"{order}\n")
    return "paid"


agent = Agent(Model("m", base_url=os.environ["PROVIDER"]), [refund], store=os.environ["STORE"])


def handle(order):
    run = agent.sync.run(order)
    for call in run.pending:
        agent.sync.approve(call.id, by="boss")
    return agent.sync.resume(run.id).status


def wsgi(environ, start_response):
    status = handle(environ["PATH_INFO"].strip("/"))
    start_response("200 OK", [])
    return [status.encode()]


def daemonise():
    """The parent exits properly, which closes whatever it has open, before the child goes on."""
    parent_is_gone, held = os.pipe()
    if os.fork():
        sys.exit()
    os.close(held)
    os.read(parent_is_gone, 1)
    print(handle("A1"), flush=True)
    os._exit(0)


def work_with_celery(orders):
    from celery import Celery

    os.setsid()  # so that it can be ended with its children
    Path("queue").mkdir()
    celery = Celery(broker="filesystem://")
    celery.conf.broker_transport_options = {
        "data_folder_in": "queue",
        "data_folder_out": "queue",
        "polling_interval": 0.05,
    }
    celery.conf.worker_prefetch_multiplier = len(orders)
    task = celery.task(name="handle")(handle)
    for order in orders:
        task.delay(order)
    quiet = ["--without-gossip", "--without-mingle", "--without-heartbeat"]
    celery.worker_main(["worker", "--pool=prefork", "-c2", "--max-tasks-per-child=2", *quiet])


handle("A0")

if __name__ == "__main__":
    if sys.argv[1] == "daemon":
        daemonise()
    else:
        work_with_celery(sys.argv[2:])
