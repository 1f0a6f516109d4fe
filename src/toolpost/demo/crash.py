"""The demo's second process, which resumes a run and is killed just after it pays."""

import json
import os
import signal
import sys
from decimal import Decimal
from pathlib import Path

from toolpost.demo.desk import Orders, make_agent, make_model
from toolpost.journal.runs import leases

LEASE_SECONDS = 2


class FatalOrders(Orders):
    def pay(self, reference: str, order_id: str, amount: Decimal) -> None:
        super().pay(reference, order_id, amount)
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))


if __name__ == "__main__":
    job = json.load(sys.stdin)
    leases.LEASE_SECONDS = LEASE_SECONDS
    make_agent(Path(job["folder"]), make_model(**job["model"]), FatalOrders).sync.resume(
        job["run_id"]
    )
