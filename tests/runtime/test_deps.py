"""What a run takes from the application: deps and instructions."""

from contextlib import asynccontextmanager, contextmanager

import pytest

from support.shop import REFUND, statuses
from support.wire import calls
from toolpost import Agent, Principal, ToolError, UsageError

ANA = Principal("ana", tenant="acme", attributes={"locale": "zh-CN"})


def test_a_run_with_its_own_deps_is_never_advanced_with_others(shop):
    agent = shop.agent(lambda ctx: ctx.deps, agent={"deps": "the default database"})
    run = shop.waiting(agent, deps="ana's database")
    agent.sync.approve(run.pending[0].id, by="boss")
    with pytest.raises(UsageError, match="own deps"):
        agent.sync.resume(run.id)
    assert shop.paid == []
    assert agent.sync.resume(run.id, deps="ana's database").calls[0].result == "ana's database"
    assert agent.sync.resume(run.id).status == "done"


@pytest.mark.parametrize("kind", ["value", "async", "manager", "async manager"])
def test_the_factory_is_opened_for_each_advance_and_closed_at_each_pause(shop, kind):
    log = []

    def value(principal):
        log.append("open")
        return f"{principal.tenant} {principal.attributes['locale']}"

    async def awaited(principal):
        return value(principal)

    @contextmanager
    def manager(principal):
        yield value(principal)
        log.append("close")

    @asynccontextmanager
    async def async_manager(principal):
        yield value(principal)
        log.append("close")

    factory = {"value": value, "async": awaited, "manager": manager}.get(kind, async_manager)
    agent = shop.agent(lambda ctx: ctx.deps, agent={"deps_factory": factory})
    assert shop.approved(agent, principal=ANA).calls[0].result == "acme zh-CN"
    assert log == (["open", "close"] if "manager" in kind else ["open"]) * 2


@pytest.mark.parametrize(
    ("error", "words"),
    [(OSError("dsn=hunter2"), "raised OSError"), (ToolError("the shop is closed"), "is closed")],
)
def test_a_factory_that_raises_leaves_the_run_resumable_with_a_reason(shop, error, words):
    failures = []

    def factory(principal):
        if failures:
            raise failures.pop()

    agent = shop.agent(agent={"deps_factory": factory})
    run = shop.waiting(agent)
    agent.sync.approve(run.pending[0].id, by="boss")
    failures.append(error)
    failed = agent.sync.resume(run.id)
    assert (failed.status, statuses(failed), shop.paid) == ("failed", ["approved"], [])
    assert words in failed.reason and "hunter2" not in failed.reason
    assert statuses(agent.sync.resume(run.id)) == ["done"]


def test_instructions_are_asked_for_once_and_journaled(shop, provider):
    asked = []

    def instructions(principal, deps):
        asked.append(principal)
        return f"You serve {deps} in {principal.attributes['locale']}."

    options = {"instructions": instructions, "deps_factory": lambda who: who.tenant}
    shop.approved(shop.agent(agent=options), principal=ANA)
    firsts = [seen.body["messages"][0]["content"] for seen in provider.requests]
    assert (firsts, asked) == (["You serve acme in zh-CN."] * 2, [ANA])


def test_instructions_that_are_no_text_fail_the_run_before_any_request(shop, provider):
    run = shop.agent(agent={"instructions": lambda principal, deps: 5}).sync.run("Go")
    assert (run.status, provider.requests) == ("failed", [])
    assert "instructions function raised TypeError" in run.reason


def test_after_failure_skip_skips_the_later_writes_of_a_reply(shop, provider):
    def decline(ctx):
        raise ToolError("declined")

    made = [REFUND, ("lookup", {"order": "A1"}), ("refund", {"order": "B2", "amount": 1})]
    provider.by_results({0: calls(*made)})
    for mode, last in (("skip", "skipped"), ("continue", "failed")):
        run = shop.agent(decline, confirm=False, agent={"after_failure": mode}).sync.run("Go")
        assert statuses(run) == ["failed", "done", last]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"deps": 1, "deps_factory": print}, "not both"),
        ({"deps_factory": "x"}, "deps_factory must"),
        ({"after_failure": "stop"}, "after_failure"),
        ({"notify": ["https://example.com/hook"]}, "Apprise"),
        ({"budgets": [5]}, "Quota"),
        ({"instructions": 5}, "instructions"),
    ],
)
def test_a_wrong_option_is_named(options, words):
    with pytest.raises(UsageError, match=words):
        Agent("ollama/x", **options)


def test_a_direct_call_says_why_its_deps_could_not_be_made(shop):
    call = shop.agent(agent={"deps_factory": lambda who: 1 / 0}).sync.call(*REFUND)
    assert (call.status, "deps_factory raised ZeroDivisionError" in call.note) == ("queued", True)
