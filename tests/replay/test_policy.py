import random
import time
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Annotated

import pytest
from pydantic import Field

from support.replaying import (
    ANA,
    BO,
    Clock,
    amount,
    changes,
    desk,
    differences,
    export,
    findings,
    order,
    refund,
)
from toolpost import Agent, Principal, Quota, ToolpostError, tool
from toolpost.replay.findings import Unjudged
from toolpost.testing import ScriptedModel, call, replay

STORE = "runs.db"
DAY = 86_400


def cap(limit, **options):
    return [Quota("refunds", limit, timedelta(days=1), amount=amount, **options)]


def test_a_tightened_check_lists_exactly_the_calls_that_it_refuses(store):
    agent = desk(store)
    calls = [refund(agent, f"A{size}", size) for size in (10, 60, 50, 51)]
    tightened = desk(store, check=lambda ctx: amount(ctx) <= 50)
    assert changes(tightened) == [(calls[n].id, "run", "refused", "check") for n in (1, 3)]
    assert changes(agent) == []


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ({}, {"scopes": ["refunds"]}, ("run", "refused", "scopes")),
        ({}, {"check": lambda ctx: 1 / 0}, ("run", "refused", "hook")),
        ({}, {"name": "pay_back"}, ("run", "refused", "allowlist")),
        ({}, {"confirm": True}, ("run", "held for approval", "confirm")),
        ({}, {"quotas": cap(1, over="confirm")}, ("run", "held for approval", "quota")),
        ({"check": lambda ctx: False}, {}, ("refused", "run", "check")),
        ({"scopes": ["refunds"]}, {}, ("refused", "run", "allowlist")),
        ({"confirm": True}, {}, ("held for approval", "run", "confirm")),
        (
            {"confirm": True},
            {"confirm": True, "approver": "finance", "approvals": 2},
            ("held for approval", "held for 2 approvals by finance", "confirm"),
        ),
    ],
)
def test_a_difference_says_what_it_was_what_it_would_be_and_the_rule(before, after, expected):
    made = refund(desk(STORE, **before), "A1", 5)
    assert changes(desk(STORE, **after)) == [(made.id, *expected)]


def test_a_call_meets_todays_schema_and_not_the_one_that_it_was_offered():
    agent = desk(STORE)
    refund(agent, "A1", 5), refund(agent, "A2", 500)

    @tool(effect="write", name="refund", confirm=False)
    def stricter(order: str, amount: Annotated[float, Field(le=100)]) -> str: ...

    (found,) = differences(Agent(None, [stricter], store=STORE))
    assert (found.arguments["order"], found.rule) == ("A2", "schema")
    assert "amount" in found.why


def test_a_call_that_a_new_cap_refuses_leaves_room_for_the_next():
    agent = desk(STORE)
    calls = [refund(agent, f"A{n}", size) for n, size in enumerate((300, 300, 200, 1))]
    refund(agent, "B1", 400, BO)
    found = differences(desk(STORE, quotas=cap(500)))
    assert [each.call_id for each in found] == [calls[1].id, calls[3].id]
    assert "with 200 left, and this needs 300" in found[0].why


def test_a_quota_slides_with_the_recorded_times(monkeypatch):
    clock, agent, calls = Clock(monkeypatch), desk(STORE), []
    for n, hours in enumerate((0, 23, 25)):
        clock.ahead = hours * 3600
        calls.append(refund(agent, f"A{n}", 300))
    assert [each.call_id for each in differences(desk(STORE, quotas=cap(500)))] == [calls[1].id]


def test_a_quota_is_drawn_when_a_call_starts_and_not_when_it_was_asked_for():
    big = {"confirm": lambda ctx: amount(ctx) > 250}
    agent = desk(STORE, **big)
    first = refund(agent, "A1", 300)
    refund(agent, "A2", 250)
    agent.sync.resume(agent.sync.approve(first.id, by="boss").id)
    assert changes(desk(STORE, quotas=cap(500), **big)) == [(first.id, "run", "refused", "quota")]


def test_a_new_key_finds_the_writes_that_were_done_twice():
    agent = desk(STORE)
    first, again, _ = refund(agent, "A1", 5), refund(agent, "A1", 6), refund(agent, "A1", 5, BO)
    (found,) = differences(desk(STORE, key=order))
    assert (found.call_id, found.would_be) == (again.id, "a repeat")
    assert first.id in found.why


def test_a_write_that_would_be_refused_does_not_hold_its_key():
    agent = desk(STORE, key=order)
    first, second = refund(agent, "A1", 90), refund(agent, "A1", 5)
    assert changes(desk(STORE, key=order, check=lambda ctx: amount(ctx) < 50)) == [
        (first.id, "run", "refused", "check"),
        (second.id, "a repeat", "run", "repeat"),
    ]


def test_calls_outside_the_replay_still_hold_their_keys_and_quotas(store):
    policy = {"key": order, "quotas": cap(500)}
    agent = desk(store, **policy)
    refund(agent, "A1", 400)
    since = time.time()
    later = [refund(agent, "A1", 400), refund(agent, "A2", 200), refund(agent, "A3", 90)]
    assert [(each.status, bool(each.repeat_of)) for each in later] == [
        ("done", True),
        ("refused", False),
        ("done", False),
    ]
    assert changes(agent, since=since) == []
    lower = desk(store, key=order, quotas=cap(450))
    assert changes(lower, since=since) == [(later[2].id, "run", "refused", "quota")]


def test_since_brings_in_earlier_turns_and_does_not_list_them():
    agent = desk(STORE)
    refund(agent, "A1", 5, conversation="chat")
    since = time.time()
    again = refund(agent, "A1", 5, conversation="chat")
    assert again.status == "waiting"
    assert changes(agent, since=since) == []
    assert [
        each.call_id for each in differences(desk(STORE, check=lambda ctx: False), since=since)
    ] == [again.id]


def test_an_edited_call_is_judged_with_the_values_that_ran():
    policy = {"confirm": True, "editable": ["amount"]}
    agent = desk(STORE, **policy)
    made = refund(agent, "A1", 5)
    agent.sync.resume(agent.sync.approve(made.id, by="boss", arguments={"amount": 80}).id)
    (found,) = differences(desk(STORE, check=lambda ctx: amount(ctx) < 50, **policy))
    assert (found.arguments["amount"], found.would_be) == (80, "refused")


def test_a_run_that_narrowed_its_tools_stays_narrowed():
    agent = desk(STORE, ScriptedModel(call("refund", order="A1", amount=5), "Sorry."))
    assert agent.sync.run("Refund", tools=["look"]).calls[0].status == "refused"
    assert changes(agent) == []


def test_hooks_get_todays_deps_which_are_closed_and_no_tool_runs():
    log, ran = [], []

    @contextmanager
    def open_shop(principal):
        yield {"most": 3}
        log.append(principal.tenant)

    made = refund(desk(STORE), "A1", 5)
    today = desk(
        STORE,
        ran=ran,
        check=lambda ctx: amount(ctx) <= ctx.deps["most"],
        agent={"deps_factory": open_shop},
    )
    assert changes(today) == [(made.id, "run", "refused", "check")]
    assert (log, ran) == (["acme"], [])


def test_a_deps_factory_that_raises_is_not_a_pass():
    refund(desk(STORE), "A1", 5)
    (found,) = differences(
        desk(STORE, check=lambda ctx: True, agent={"deps_factory": lambda who: 1 / 0})
    )
    assert "deps_factory raised ZeroDivisionError" in found.why


def test_hooks_that_need_a_runs_own_deps_are_unjudged_until_they_are_given():
    agent = desk(STORE, check=lambda ctx: amount(ctx) <= ctx.deps["most"])
    made = refund(agent, "A1", 5, deps={"most": 9})
    assert [type(each) for each in findings(agent)] == [Unjudged]
    assert [each.rule for each in replay(agent, export(agent, made.run_id), deps={"most": 1})] == [
        "check"
    ]


def test_an_argument_that_is_sensitive_then_or_now_is_masked():
    marked = desk(STORE, sensitive=["order"])
    refund(marked, "A1", 5), refund(desk(STORE), "A2", 6)
    unmarked_today = differences(desk(STORE, check=lambda ctx: False))
    assert [each.arguments["order"] for each in unmarked_today] == ["[masked]", "A2"]
    marked_today = differences(desk(STORE, sensitive=["order"], check=lambda ctx: False))
    assert [each.arguments["order"] for each in marked_today] == ["[masked]", "[masked]"]


# Random histories

POLICIES = [
    {
        "key": order,
        "quotas": cap(12),
        "confirm": lambda ctx: amount(ctx) > 3,
        "editable": ["amount"],
    },
    {
        "quotas": cap(9, per="tenant", over="confirm"),
        "check": lambda ctx: amount(ctx) != 2,
        "editable": ["amount"],
    },
    {"confirm": True, "approvals": lambda ctx: 1 + (amount(ctx) > 4), "quotas": cap(8, per=order)},
    {
        "key": order,
        "sensitive": ["order"],
        "quotas": cap(7, per=order),
        "check": lambda ctx: order(ctx) != "bad",
    },
]


def random_arguments(dice):
    return {
        "order": dice.choice(["A1001", "A1002", "A1003", "bad", "lost"]),
        "amount": dice.choice([1, 2, 4, 5, "x"]),
    }


def act_at_random(dice, agent, clock):
    principal = dice.choice([ANA, BO, Principal("cy", tenant="acme")])
    conversation = dice.choice([None, "chat"])
    calls = [each for run in agent.sync.runs() for each in run.calls if each.tool == "refund"]
    wanted = {"waiting": 6, "in_doubt": 3, "done": 0.3}
    candidates = [each for each in calls if each.status in wanted]
    clock.ahead += dice.choice([0, 0, 3600, 0.4 * DAY])
    if not candidates or dice.random() < 0.5:
        if dice.random() < 0.5:
            return agent.sync.run("Help", principal=principal, conversation=conversation)
        return agent.sync.call(
            "refund", random_arguments(dice), principal, conversation=conversation
        )
    (made,) = dice.choices(candidates, [wanted[each.status] for each in candidates])
    by = dice.choice(["boss", "chief"])
    if made.status == "done":
        agent.sync.release(made.id, by=by)
    elif made.status == "in_doubt":
        agent.sync.settle(made.id, happened=dice.random() < 0.5, by=by)
    elif dice.random() < 0.25:
        agent.sync.deny(made.id, by=by)
    else:
        agent.sync.approve(made.id, by=by, arguments=dice.choice([None, None, {"amount": 1}]))
    return agent.sync.resume(made.run_id)


@pytest.mark.filterwarnings("ignore:.*was not judged")
@pytest.mark.parametrize("seed", range(4))
def test_an_unchanged_agent_lists_nothing_however_its_history_is_cut(seed, monkeypatch):
    dice, clock = random.Random(seed), Clock(monkeypatch)

    def reply(messages):
        if messages[-1].role == "tool" and dice.random() < 0.6:
            return "Done."
        some = [call("refund", **random_arguments(dice)), call("look", order="A1"), call("nothing")]
        return dice.choices(some, [4, 1, 0.3], k=dice.randint(1, 3))

    agent = desk(STORE, ScriptedModel(*[reply] * 200), **POLICIES[seed % len(POLICIES)])
    for _ in range(30):
        with suppress(ToolpostError):
            act_at_random(dice, agent, clock)
    runs = agent.sync.runs()
    assert len(findings(agent)) > 15
    assert (
        differences(agent)
        == differences(agent, since=runs[len(runs) // 2].created.timestamp())
        == []
    )
    for run in runs[::4]:
        assert replay(agent, export(agent, run.id)) == []


@pytest.mark.parametrize("seed", range(3))
def test_a_replay_foretells_what_the_new_policy_does_with_the_same_calls(seed):
    dice = random.Random(seed)
    policies = [
        {},
        {"key": order},
        {"quotas": cap(14)},
        {"key": order, "quotas": cap(6, per="tenant")},
    ]
    before, after = dice.sample(policies, 2)
    made = [
        (f"A{dice.randint(1, 8)}", dice.randint(1, 5), dice.choice([ANA, BO])) for _ in range(25)
    ]
    old, new = desk(STORE, **before), desk(":memory:", **after)

    def outcome(call):
        return "a repeat" if call.repeat_of else {"done": "run", "refused": "refused"}[call.status]

    pairs = [(refund(old, *each), refund(new, *each)) for each in made]
    expected = [(a.id, outcome(a), outcome(b)) for a, b in pairs if outcome(a) != outcome(b)]
    assert expected
    assert [each[:3] for each in changes(desk(STORE, **after))] == expected
