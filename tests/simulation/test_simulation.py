"""A slice of `make simulate`. It has a process of its own, since it replaces the clock."""

import json
import os

import pytest

from support.system import ROOT, python

pytestmark = pytest.mark.timeout(400)


def simulate(*arguments, **env):
    env = os.environ | {"PYTHONPATH": str(ROOT / "tests")} | env
    return python("-m", "simulation", *arguments, env=env).stdout


def test_the_promises_hold_under_simulated_faults():
    report = json.loads(simulate("--faults", 12_000))
    assert report["by kind"].keys() >= {"crash", "freeze", "outage", "lost commit answer"}
    assert report["by kind"].keys() >= {"deploy", "restore", "purge", "skewed clock"}
    decisions = ["approve", "deny", "edit", "settle", "complete", "release"]
    reached = {"effects", "repeats recognised", "calls over a quota", "summaries", "erasures"}
    reached |= {"writes with a receipt", "actions: done", "actions: failed"}
    assert report["simulated"].keys() >= reached | {f"decisions: {each}" for each in decisions}


@pytest.mark.slow
def test_a_seed_replays_exactly():
    first, second = (simulate("--replay", 1, PYTHONHASHSEED=salt) for salt in "12")
    assert "effect:" in first
    assert first == second


@pytest.mark.parametrize(
    "bug",
    [
        "silence_is_death",
        "turns_at_once_each_pay",
        "a_retried_turn_pays_again",
        "a_rename_starts_afresh",
        "a_new_parameter_makes_a_new_write",
        "a_restore_goes_unseen",
        "receipts_are_not_written",
        "a_failed_action_leaves_its_steps",
    ],
)
@pytest.mark.slow
def test_the_simulation_finds_the_double_payments_that_are_put_back(bug):
    assert simulate("--find", bug).startswith(f"{bug}: seed")
