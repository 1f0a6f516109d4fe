"""Planning a compaction, with plain values."""

from hypothesis import given
from hypothesis import strategies as st

from toolpost import Limits, tool
from toolpost.basics.messages import Message, Text, ToolCall, ToolResult, text_message
from toolpost.machine import events as ev
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history import compaction
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState
from toolpost.protocols.history_repair import repair_history
from toolpost.runtime.agent import Agent, engine_of
from toolpost.runtime.new_runs import new_run

PROMPT = text_message("user", "The latest request")


@tool(effect="read")
def read() -> str:
    """Read."""


@tool(effect="write")
def write() -> str:
    """Write."""


CONFIG = engine_of(Agent("ollama/x", [read, write], store=":memory:")).config


def conversation_of(history, limit=1000):
    options = {"history": history, "limits": Limits(context_tokens=limit)}
    new = new_run(CONFIG, PROMPT.text, options)
    return LoadedRun(RunState(new.id, new.opened, new.toolset))


def turn(number, tool, size):
    """About `size` tokens, in the result if there is a tool."""
    text = "abc " * size
    if tool is None:
        return [text_message("user", f"{number} {text}"), text_message("assistant", "Yes.")]
    call = Message("assistant", (Text("Wait."), ToolCall(f"id{number}", tool, "{}")))
    result = Message("tool", (ToolResult(f"id{number}", f"{number} {text}"),))
    return [text_message("user", str(number)), call, result, text_message("assistant", "Yes.")]


def turns(*kinds):
    return [message for number, kind in enumerate(kinds) for message in turn(number, *kind)]


def planned(conversation):
    return compaction.plan(conversation, compaction.room_for(conversation))


def done(count):
    return [
        CallState(f"call_{n}", "", "write", f'{{"n":{n}}}', None, 0, 0, status="done", result="ok")
        for n in range(count)
    ]


def test_a_history_within_the_limit_is_left_alone():
    assert compaction.room_for(conversation_of(turns((None, 700)))) is None


def test_old_reads_go_first_and_the_results_of_writes_stay():
    (compacted,) = planned(conversation_of(turns(("read", 600), ("write", 100), ("read", 600))))
    results = [message.parts[0].text for message in compacted.messages if message.role == "tool"]
    assert ["dropped" in text for text in results] == [True, False, True]


def test_imported_rules_outlast_a_summary():
    rule = text_message("system", "Never discuss prices.")
    conversation = conversation_of([rule, *turns(*[(None, 100)] * 12)])
    (compacted,) = compaction.with_summary(conversation.run, planned(conversation), "Chat.", [])
    assert (compacted.messages[0], compacted.messages[-1]) == (rule, PROMPT)


def test_side_effects_lose_their_results_first_and_are_counted_only_when_they_cannot_fit():
    conversation = conversation_of(turns(*[(None, 100)] * 12))

    def told(count):
        plan = planned(conversation)
        (compacted,) = compaction.with_summary(conversation.run, plan, "Chat.", done(count))
        return compacted.messages[0].text

    assert told(3).count("Result: ok") == 3
    assert (told(40).count("was done"), told(40).count("Result")) == (40, 0)
    listed = told(500).count("was done")
    assert f"- {500 - listed} earlier calls of write" in told(500)
    assert '{"n":499}' in told(500)


def test_overflows_that_never_end_fail_the_turn():
    conversation = conversation_of(turns(*[(None, 100)] * 5), limit=None)
    for _ in range(compaction.MAX_OVERFLOWS + 1):
        conversation.run.apply(ev.Overflowed())
    (ended,) = planned(conversation)
    assert (ended.status, ended.cause) == ("failed", "context")


@given(
    st.lists(
        st.tuples(st.sampled_from([None, "read", "write"]), st.integers(0, 1500)), max_size=15
    ),
    st.integers(0, 2000),
    st.integers(0, 200),
)
def test_any_history_compacts_to_a_valid_one_that_fits(kinds, summary_size, effects):
    conversation = conversation_of(turns((None, 1000), *kinds))
    plan = planned(conversation)
    if isinstance(plan, compaction.Summarise):
        assert compaction.size_of(plan.question) <= 1000
        plan = compaction.with_summary(conversation.run, plan, "abc " * summary_size, done(effects))
    conversation.run.apply(*plan)
    history = conversation.history()
    assert repair_history(history) == history
    assert (history[0].role, history[-1]) == ("user", PROMPT)
    assert compaction.size_of(history) <= 1000
    assert compaction.room_for(conversation) is None
