"""Real processes that are killed, frozen and raced, on both databases."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from pathlib import Path

import pytest

from apps.bank import drive, effects, make_agent
from support.shop import statuses
from support.system import APPS, Process, eventually
from support.wire import calls
from toolpost import ConflictError
from toolpost.journal.runs import leases

BANK = (sys.executable, APPS / "bank.py")


@pytest.fixture
def short_watch(monkeypatch):
    """Saying that a write did not happen first watches its attempt for half a lease."""
    monkeypatch.setattr(leases, "LEASE_SECONDS", 0.6)


def settles(agent, call_id, happened):
    """An attempt's last heartbeat can outlast its run's lease, and it counts as alive till then."""
    with suppress(ConflictError):
        return agent.sync.settle(call_id, happened=happened, by="boss") or True


@pytest.mark.timeout(900)
@pytest.mark.slow
def test_a_kill_at_every_journal_boundary_repeats_no_write_and_loses_no_decision(
    provider, store, tmp_path, short_watch
):
    doubts = 0
    for point in count():
        (folder := tmp_path / str(point)).mkdir()
        one, two = {"n": point * 2}, {"n": point * 2 + 1}
        provider.by_results(
            {
                0: calls(("look", one), ("reserve", one), ("pay", one)),
                3: calls(("pay", one), ("pay", two)),
            }
        )
        env = {
            "PROVIDER": provider.url,
            "STORE": store,
            "FOLDER": str(folder),
            "DIE_AT": str(point),
            "LEASE": "0.3",
        }
        child = subprocess.run(BANK, env=os.environ | env, capture_output=True, text=True)
        assert child.returncode in (0, -signal.SIGKILL), child.stderr

        agent = make_agent(provider.url, store, folder)
        acknowledged = {
            line.split()[1] for line in child.stdout.splitlines() if line.startswith("approved")
        }
        assert not acknowledged & {
            call.id for run in agent.sync.runs("waiting") for call in run.pending
        }
        while (run := drive(agent)).status == "in_doubt":
            doubts += 1
            happened = any(id == run.pending[0].id for _, id in effects(folder))
            eventually(partial(settles, agent, run.pending[0].id, happened))

        paid = [id for _, id in effects(folder)]
        assert len({n for n, _ in effects(folder)}) == len(paid), (
            f"paid twice after a kill at point {point}"
        )
        assert paid == [
            call.id
            for call in run.calls
            if call.tool == "pay" and call.status == "done" and not call.repeat_of
        ]
        assert len({key for _, key in effects(folder, "reserve")}) == 1
        assert (run.status, len(provider.last.results)) == ("done", 5)
        if child.returncode == 0:
            break
        agent._engine.database.write_now(
            lambda t: t.execute("UPDATE toolpost_runs SET start_key = NULL")
        )
    assert point > 40 and doubts >= 8


def test_a_frozen_holder_is_fenced_and_its_late_effect_is_flagged(
    provider, store, tmp_path, short_watch
):
    provider.by_results({0: calls(("pay", {"n": 1}), ("reserve", {"n": 1}))})
    with Process(
        *BANK, env={"PROVIDER": provider.url, "STORE": store, "FREEZE": "1", "LEASE": "3"}
    ) as frozen:
        os.waitpid(frozen.popen.pid, os.WUNTRACED)
        agent = make_agent(provider.url, store, tmp_path)
        run = agent.sync.resume(agent.sync.runs()[0].id)
        assert run.status == "in_doubt"
        eventually(partial(settles, agent, run.pending[0].id, False))
        assert statuses(agent.sync.resume(run.id)) == ["failed", "done"]
        frozen.popen.send_signal(signal.SIGCONT)
        assert frozen.popen.wait(60) == 0, frozen.output
    assert (len(effects(tmp_path)), len(effects(tmp_path, "reserve")), len(provider.requests)) == (
        1,
        1,
        2,
    )
    assert "contradicts" in agent.sync.get(run.id).calls[0].note
    assert agent.sync.run("Again").calls[0].repeat_of == run.calls[0].id


def race(provider, store, run_ids):
    with ExitStack() as stack:
        env = {"PROVIDER": provider.url, "STORE": store, "PAY_SECONDS": "0.3"}
        racers = [stack.enter_context(Process(*BANK, run_id, env=env)) for run_id in run_ids]
        for racer in racers:
            racer.wait_for("ready")
        Path("go").touch()
        assert [(racer.popen.wait(100), racer.output) for racer in racers] == [
            (0, "ready\ndone\n")
        ] * 8


def test_eight_processes_that_approve_and_resume_one_run_pay_once(provider, store, tmp_path):
    provider.by_results({0: calls(("pay", {"n": 1}))})
    race(provider, store, [make_agent(provider.url, store, tmp_path).sync.run("Go").id] * 8)
    assert (len(effects(tmp_path)), len(provider.requests)) == (1, 2)


def test_eight_approved_runs_that_race_for_one_key_pay_once(provider, store, tmp_path):
    provider.by_results({0: calls(("pay", {"n": 1}))})
    agent = make_agent(provider.url, store, tmp_path)
    runs = [agent.sync.run("Go") for _ in range(8)]
    for run in runs:
        agent.sync.approve(run.pending[0].id, by="boss")
    race(provider, store, [run.id for run in runs])
    ((_, payer),) = effects(tmp_path)
    assert [run.calls[0].repeat_of for run in agent.sync.runs()].count(payer) == 7


@pytest.mark.slow
def test_a_live_holder_keeps_its_lease_through_a_long_write(provider, store, tmp_path):
    provider.by_results({0: calls(("pay", {"n": 1}))})
    with Process(
        *BANK, env={"PROVIDER": provider.url, "STORE": store, "LEASE": "3", "PAY_SECONDS": "7"}
    ):
        eventually(lambda: effects(tmp_path))
        agent = make_agent(provider.url, store, tmp_path)
        run = agent.sync.resume(agent.sync.runs()[0].id)
    assert (run.status, run.calls[0].note) == ("done", None)
