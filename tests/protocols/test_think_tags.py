"""Reasoning that comes inside the text."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from support import wire
from support.shop import anything
from support.wire import Turn, calls
from toolpost import Agent
from toolpost.protocols import think_tags
from toolpost.protocols.chat.decode_reply import ChatReplyDecoder

WRITTEN = "<think>\nIs 1 < 2?\n</think>\n\n"
FRAGMENTS = st.sampled_from(["<think>", "</think>", "<", "</", "think>", "\n", " ", "a", "[THINK]"])


def read(*texts):
    reader = ChatReplyDecoder()
    reader.shown_is_final = True
    events = [*(wire.chunk({"content": text}) for text in texts), wire.chunk({}, "stop")]
    pieces = reader.feed(wire.sse(events))
    rest, reply = reader.finish()
    return pieces + rest, reply.message


@given(st.lists(FRAGMENTS, max_size=12).map("".join), st.integers(1, 9))
def test_any_splitting_shows_the_final_message_and_loses_nothing(text, size):
    pieces, message = read(*(text[at : at + size] for at in range(0, len(text), size)))
    for kind, whole in (("text", message.text), ("reasoning", message.reasoning)):
        assert "".join(words for shown, words in pieces if shown == kind) == whole
    assert think_tags.rejoined(message).text == text


def test_a_thought_stays_out_of_the_answer_and_goes_back_as_written(provider, protocol, stream):
    provider.script(calls(("get", {}), text=WRITTEN), Turn(WRITTEN + "Yes."))
    agent = Agent(provider.model(protocol, stream=stream), anything(["get"], []), store=":memory:")
    *deltas, run = agent.sync.stream("Go")
    assert "".join(delta.text for delta in deltas if delta.kind == "text") == run.text == "Yes."
    assert json.dumps(WRITTEN).encode() in provider.last.raw


def test_a_thought_reaches_no_other_model(provider, second_provider):
    provider.script(Turn(WRITTEN + "Yes."))
    first = Agent(provider.model(), store="runs.db").sync.run("Go")
    Agent(second_provider.model(), store="runs.db").sync.run("And?", after=first)
    assert b"Yes." in second_provider.last.raw and b"think" not in second_provider.last.raw


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("The template opened this.\n</think>\n\nYes.", "Yes."),
        ("Write <think>\nthis\n</think>\n first.", None),
        ("End it so:\n```\n</think>\n```", None),
        ("<thinking>Asked for.</thinking>", None),
    ],
)
def test_only_a_leading_thought_is_taken_out(provider, stream, text, answer):
    provider.script(Turn(text))
    run = Agent(provider.model(stream=stream), store=":memory:").sync.run("Go")
    assert run.text == (answer or text)
