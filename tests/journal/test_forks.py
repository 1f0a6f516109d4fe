"""No connection, thread or lease crosses a fork."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

import pytest

from support.system import APPS, Process, eventually, python
from support.wire import calls
from toolpost import Agent

ORDERS = ["A0", "A1", "A2", "A3", "A1", "A2"]


@pytest.fixture(autouse=True)
def settings(provider, store, monkeypatch):
    def answer(seen):
        order = seen.body["messages"][-1]["content"]
        return "Done." if seen.exchanges else calls(("refund", {"order": order}))

    provider.answer = answer
    monkeypatch.setenv("PROVIDER", provider.url)
    monkeypatch.setenv("STORE", store)


def paid():
    return sorted(Path("ledger").read_text().split())


def finished(store):
    return len(Agent(None, store=store).sync.runs("done"))


@contextmanager
def server(*arguments):
    """It is asked to stop, so that it takes its children with it."""
    with Process(sys.executable, *arguments) as process:
        try:
            yield process
        finally:
            process.popen.terminate()
            process.popen.wait(60)


def test_a_daemon_keeps_what_it_journals_after_its_parent_exits(store):
    assert python(APPS / "forking.py", "daemon").stdout == "done\n"
    latest, _ = Agent(None, store=store).sync.runs()
    assert (latest.status, latest.calls[0].status, paid()) == ("done", "done", ["A0", "A1"])


def test_workers_of_a_preloading_gunicorn_pay_each_order_once(store):
    options = ["--preload", "--workers=2", "--max-requests=2", "--bind=127.0.0.1:0"]
    options += ["--graceful-timeout=1"]  # a worker that is just being forked misses SIGTERM
    options += ["--no-control-socket", f"--pythonpath={APPS}"]
    with server("-m", "gunicorn", *options, "forking:wsgi") as gunicorn:

        def ask(order):
            with urlopen(f"{gunicorn.url}/{order}", timeout=60) as response:
                return response.read()

        with ThreadPoolExecutor(3) as pool:
            assert set(pool.map(ask, ORDERS)) == {b"done"}
    assert (paid(), finished(store)) == (sorted(set(ORDERS)), 1 + len(ORDERS))


@pytest.mark.slow
def test_children_of_celerys_prefork_pool_pay_each_order_once(store):
    with Process(sys.executable, APPS / "forking.py", "celery", *ORDERS) as celery:
        celery.wait_for("prefork")
        try:
            eventually(lambda: finished(store) == 1 + len(ORDERS))
        finally:  # its warm shutdown does not always end
            os.killpg(celery.popen.pid, signal.SIGKILL)
    assert paid() == sorted(set(ORDERS))
