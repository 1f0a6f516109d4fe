"""A process is killed, frozen or cut off at every point of a write, eight at a time."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from apps.ledger import FAULTS, POINTS, make_agent
from support.system import APPS, Process, eventually


def has_halted(process):
    flags = os.WNOHANG | os.WEXITED | os.WSTOPPED | os.WNOWAIT
    return os.waitid(os.P_PID, process.popen.pid, flags)


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_every_call_ends_done_with_one_effect(url, database, column, postgres, fault):
    store, statuses = postgres.database(), []
    agent = make_agent(database, store, timeout=3)
    points = {f"R{number}": point for number, point in enumerate([*POINTS, "committed"])}
    # A frozen process keeps SQLite's one write lock, so nobody can take over until it thaws.
    thaws_first = fault == "freeze" and url.startswith("sqlite")

    def finish(ref):
        with Process(
            sys.executable, APPS / "ledger.py", url, store, ref, fault, points[ref]
        ) as made:
            eventually(lambda: has_halted(made))
            with ExitStack() as thaw:
                thaw.callback(made.popen.send_signal, signal.SIGCONT)
                if thaws_first:
                    with suppress(Exception):
                        made.popen.wait(3)
                    thaw.close()

                def outcome():
                    call = agent.sync.call("refund", {"ref": ref}, key=ref)
                    statuses.append(call.status)
                    return call.status != "deferred" and call

                call = eventually(outcome, 120)
            made.popen.wait(60)
            return call

    with ThreadPoolExecutor(8) as pool:
        calls = list(pool.map(finish, points))
    assert [(call.status, call.result) for call in calls] == [
        ("done", f"Refunded {ref}.") for ref in points
    ]
    assert column() == list(points)
    assert "in_doubt" not in statuses
    assert not any(run.calls[0].flagged for run in agent.sync.runs())
