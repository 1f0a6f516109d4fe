import asyncio
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from support import wire
from support.provider import Raw, error
from support.shop import LOOKUP, Shop, statuses
from support.system import python
from support.wire import Turn, calls
from toolpost import Agent, ConflictError, Context, Limits, Price, ToolError, UsageError, tool
from toolpost.testing import ScriptedModel, call


@pytest.fixture
def shop(provider):
    return Shop(provider, ":memory:")


@pytest.mark.parametrize(
    ("turn", "status"),
    [
        (calls(("missing", {})), "done"),
        (calls(("lookup", {"order": "A1", "extra": 1})), "done"),
        (calls(("lookup", {"order": 1})), "done"),
        (calls(LOOKUP, ("lookup", '{"order": "A1", "order": "B2"}')), "done"),
        (calls(LOOKUP, ("lookup", '{"order": NaN}')), "done"),
        (calls(LOOKUP, ("lookup", '{"order": 1e999}')), "done"),
        (calls(LOOKUP, ("lookup", '{"order": ' + "[" * 300 + "]" * 300 + "}")), "stopped"),
        (calls(LOOKUP, ("lookup", {"order": "x" * 3000})), "stopped"),
        (calls(LOOKUP, cut=True), "stopped"),
    ],
    ids=["unknown", "extra", "type", "duplicate", "nan", "overflow", "deep", "large", "cut"],
)
def test_a_bad_call_runs_nothing_and_leaves_a_valid_history(
    shop, provider, protocol, stream, turn, status
):
    provider.script(turn, "Done.")
    agent = shop.agent(protocol=protocol)
    agent._engine.config.models[0].stream = stream
    run = agent.sync.run("Go", limits=Limits(argument_bytes=2000))
    assert (run.status, shop.looked) == (status, [])
    agent.sync.run("More", after=run)
    assert len(provider.last.results) == len(turn.calls)


def test_tools_narrows_what_is_offered_and_what_runs(shop, provider):
    provider.script(calls(LOOKUP), "Done.")
    assert statuses(shop.agent().sync.run("Go", tools=["refund"])) == ["refused"]
    assert [offered["function"]["name"] for offered in provider.last.body["tools"]] == ["refund"]
    with pytest.raises(UsageError, match="typo"):
        shop.agent().sync.run("Go", tools=["typo"])


@pytest.mark.parametrize(
    ("limits", "ran", "words"),
    [
        (Limits(rounds=3), 2, "3 rounds"),
        (Limits(calls=4), 4, "4 calls"),
        (Limits(tokens=40), 2, "40 tokens"),
        (Limits(cost=30), 1, "cost limit of 30"),
    ],
)
def test_a_limit_stops_the_run_and_higher_limits_continue_it(shop, provider, limits, ran, words):
    provider.script(calls(LOOKUP))
    agent = shop.agent()
    agent._engine.config.models[0].price = Price(10**6, 10**6)
    run = agent.sync.run("Go", limits=limits)
    assert (run.status, statuses(run)) == ("stopped", ["done"] * ran + ["skipped"])
    with pytest.raises(ConflictError, match=f"{words}.*higher limits"):
        _ = run.text
    provider.script("Done.")
    assert agent.sync.resume(run.id).status == "stopped"
    assert agent.sync.resume(run.id, limits=Limits()).text == "Done."
    assert len(shop.looked) == ran


def test_a_token_limit_is_not_kept_by_taking_unknown_usage_for_zero(shop, provider):
    provider.script(calls(LOOKUP, usage=None))
    assert "no usage" in shop.agent().sync.run("Go", limits=Limits(tokens=1000)).reason


def test_the_time_limit_ends_a_stream_that_never_does(shop, provider):
    provider.script(Raw([b": ping\n\n", 0.05] * 5000))
    run = shop.agent().sync.run("Go", limits=Limits(seconds=1))
    assert (run.status, run.reason) == ("stopped", "The time limit of 1 seconds was reached.")
    assert provider.last.left.wait(30)


@pytest.mark.parametrize(
    "wrong",
    [{"rounds": 0}, {"calls": -1}, {"seconds": float("nan")}, {"tokens": 1.5}, {"cost": "x"}],
)
def test_impossible_limits_are_refused(wrong):
    with pytest.raises(UsageError, match=f"Limits.{next(iter(wrong))}"):
        Limits(**wrong)


def test_a_failed_run_is_resumed_without_running_tools_again(shop, provider):
    provider.script(calls(LOOKUP), error(500), "Done.")
    agent = shop.agent()
    run = agent.sync.run("Go", limits=Limits(rounds=2))
    assert run.status == "failed"
    assert [agent.sync.resume(run.id).text for _ in range(2)] == ["Done.", "Done."]
    assert (shop.looked, len(provider.requests)) == (["A1"], 3)


def test_a_truncated_answer_is_asked_for_again_on_resume(shop, provider):
    provider.script(Turn("Hal", cut=True), "Whole.")
    agent = shop.agent()
    assert agent.sync.resume(agent.sync.run("Go").id, limits=Limits()).text == "Whole."
    assert provider.last.body["messages"][-1]["role"] == "user"


@pytest.mark.parametrize("raised", [RuntimeError, SystemExit, TimeoutError, asyncio.CancelledError])
@pytest.mark.parametrize("is_async", [False, True])
def test_a_read_that_raises_tells_the_developer_and_not_the_model(
    provider, caplog, raised, is_async
):
    def plain():
        raise raised("inside words")

    async def awaited():
        plain()

    provider.script(calls(("broken", {})), "Done.")
    run = Agent(
        provider.model(), [tool(effect="read", name="broken")(awaited if is_async else plain)]
    ).sync.run("Go")
    assert (run.status, provider.last.results) == ("done", ["Error: The tool failed."])
    assert "inside words" in caplog.text or raised is asyncio.CancelledError


def test_a_tool_error_reaches_the_model(provider):
    @tool(effect="read")
    def find():
        raise ToolError("没有这个订单")

    provider.script(calls(("find", {})), "Done.")
    Agent(provider.model(), [find]).sync.run("Go")
    assert provider.last.results == ["Error: 没有这个订单"]


def test_only_neighbouring_parallel_reads_run_together(provider):
    together, order = threading.Barrier(3, timeout=30), []

    @tool(effect="read", parallel=True)
    def meet(n: int):
        if n < 3:
            together.wait()
        order.append("meet")
        return n

    @tool(effect="read")
    def alone():
        order.append("alone")

    provider.script(
        calls(*[("meet", {"n": n}) for n in range(3)], ("alone", {}), ("meet", {"n": 3})), "Done."
    )
    Agent(provider.model(), [meet, alone]).sync.run("Go")
    assert order == ["meet"] * 3 + ["alone", "meet"]
    assert provider.last.results == ["0", "1", "2", "null", "3"]


async def test_a_stream_gives_everything_in_order_and_last_the_run(provider, protocol, stream):
    @tool(effect="read")
    def slow(ctx: Context):
        ctx.progress("halfway")
        return "ok"

    provider.script(calls(("slow", {}), text="So.", thought="Hmm"), "Done.")
    *deltas, run = [
        item async for item in Agent(provider.model(protocol, stream=stream), [slow]).stream("Go")
    ]
    expected = [
        ("reasoning", "Hmm"),
        ("text", "So."),
        ("call", ""),
        ("progress", "halfway"),
        ("result", "ok"),
        ("text", "Done."),
    ]
    assert [(delta.kind, delta.text) for delta in deltas] == expected
    assert deltas[4].call == run.calls[0]


def test_text_is_streamed_before_the_reply_ends(provider):
    seen = threading.Event()
    provider.script(
        Raw(
            [
                wire.sse([wire.chunk({"content": "a"})]),
                seen,
                wire.sse([wire.chunk({}, "stop")], True),
            ]
        )
    )
    items = Agent(provider.model()).sync.stream("Go")
    assert next(items).text == "a"
    seen.set()
    assert next(items).status == "done"


def test_after_continues_a_conversation_that_is_stored_once(shop, provider):
    agent = shop.agent(agent={"instructions": "Be brief."})
    run = None
    for prompt in ("One", "Two", "Three"):
        run = agent.sync.run(prompt, after=run and run.id)
    assert [m["content"] for m in provider.last.body["messages"]] == [
        "Be brief.",
        "One",
        "Done.",
        "Two",
        "Done.",
        "Three",
    ]
    assert [message.text for message in agent.sync.get(run.id).messages][::2] == [
        "One",
        "Two",
        "Three",
    ]
    stored = agent._engine.database.read_now(
        lambda t: t.column("body", "SELECT body FROM toolpost_events")
    )
    assert sum('"One"' in body for body in stored) == 1


def test_history_is_context_only(shop, provider, protocol):
    asked = {
        "id": "a",
        "type": "function",
        "function": {"name": "refund", "arguments": '{"order":"A1","amount":5}'},
    }
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [asked]},
    ]
    agent = shop.agent(protocol=protocol)
    run = agent.sync.run("Go", history=history)
    assert (run.calls, shop.paid) == ([], [])
    assert "do not repeat it" in provider.last.results[0]
    for kept in (run.messages, msgspec.json.decode(msgspec.json.encode(run.messages))):
        assert agent.sync.run("More", history=kept).messages[:-2] == run.messages
    for wrong in (["text"], [{"content": "x"}]):
        with pytest.raises(UsageError, match="history"):
            agent.sync.run("Go", history=wrong)


SCRIPT = """
import asyncio, sys, threading, time
from toolpost import Agent, Model, tool

@tool(effect="read", timeout=0.1)
def hang():
    time.sleep(1000)

agent = Agent(Model("m", base_url=sys.argv[1]), [hang])
async def inside_a_loop():
    return agent.sync.run("Go")
runs = [asyncio.run(agent.run("Go")), asyncio.run(agent.run("Go"))]
runs += [agent.sync.run("Go"), asyncio.run(inside_a_loop())]
print(*[run.calls[0].result for run in runs])
def after_the_main_thread():
    threading.main_thread().join()
    print(agent.sync.run("Go").text)
threading.Thread(target=after_the_main_thread).start()
"""


def test_a_script_needs_no_clean_up_and_a_hung_read_does_not_hold_up_exit(provider):
    provider.by_results({0: calls(("hang", {}))})
    done = python("-X", "dev", "-W", "error", "-c", SCRIPT, provider.url)
    assert done.stdout == " ".join(["The tool timed out."] * 4) + "\nDone.\n"
    assert [
        line
        for line in done.stderr.splitlines()
        if not line.startswith(("The tool hang timed out", "Executing <"))
    ] == []
    assert sorted(os.listdir(".toolpost")) == ["runs.db", "runs.db-mark"]
    assert stat.S_IMODE(os.stat(".toolpost/runs.db").st_mode) == 0o600


def test_one_agent_serves_many_threads(provider, store):
    provider.by_results({0: calls(LOOKUP)})
    agent = Shop(provider, store).agent()
    with ThreadPoolExecutor(8) as pool:
        runs = list(
            pool.map(
                lambda n: agent.sync.run("Go") if n % 2 else asyncio.run(agent.run("Go")), range(32)
            )
        )
    assert {run.text for run in runs} == {"Done."}
    assert {run.id for run in agent.sync.runs(status="done")} == {run.id for run in runs}


async def test_there_is_no_hidden_cap_on_connections_or_threads(provider):
    count = 150
    threads = threading.Barrier(count, timeout=100)

    async def answer(seen):
        while len(provider.requests) < count:
            await asyncio.sleep(0.01)
        return "Done." if seen.exchanges else calls(("meet", {}))

    provider.answer = answer
    agent = Agent(
        provider.model(), [tool(effect="read", name="meet", timeout=200)(lambda: threads.wait())]
    )
    runs = await asyncio.gather(*[agent.run("Go") for _ in range(count)])
    assert {int(run.calls[0].result) for run in runs} == set(range(count))


def test_the_scripted_model_serves_users_tests(protocol):
    double = tool(effect="read", name="double")(lambda: 4)
    model = ScriptedModel(
        ["So.", call("double")],
        lambda messages: f"It is {messages[-1].parts[0].text}.",
        protocol=protocol,
    )
    agent = Agent(model, [double], store=":memory:")
    run = agent.sync.run("Go")
    assert (run.text, len(model.requests)) == ("It is 4.", 2)
    assert "has 2 replies" in agent.sync.run("More", after=run).reason
