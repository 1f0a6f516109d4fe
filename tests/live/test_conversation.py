"""The real model holds a conversation that is several times the size of its context."""

import os
from pathlib import Path

import pytest

from toolpost import Agent, Limits, Model, tool
from toolpost.client import local
from toolpost.journal.runs.read import load_state
from toolpost.runtime.agent import engine_of

GGUF = os.environ.get("TOOLPOST_TEST_GGUF")
CONTEXT_TOKENS = 768


def diary(day):
    stops = [f"At stop {n} the van waited {day + n} minutes for a signature." for n in range(1, 10)]
    return f"Delivery diary, day {day}. {' '.join(stops)} Reply with the one word: noted."


@pytest.mark.skipif(not GGUF, reason="it needs a 1.8 GB model: run `make test-live`")
@pytest.mark.timeout(2400)
def test_the_conversation_goes_on_through_overflows_and_keeps_its_side_effect(monkeypatch):
    monkeypatch.setattr(local, "_CONTEXT_TOKENS", CONTEXT_TOKENS)
    Path("small.gguf").symlink_to(GGUF)  # another name is another server
    refunded = []

    @tool(effect="write", confirm=False)
    def refund_order(order_id: str) -> str:
        """Refund an order."""
        refunded.append(order_id)
        return f"{order_id} is refunded."

    model = Model("local/small.gguf", max_tokens=100, timeout=900, extra_body={"temperature": 0})
    agent = Agent(
        model,
        [refund_order],
        instructions="Answer in one short sentence.",
        limits=Limits(seconds=1800),
    )
    agent.sync.call(refund_order, {"order_id": "A1002"}, conversation="van")
    runs = [agent.sync.run(diary(day), conversation="van") for day in range(1, 9)]

    states = [engine_of(agent).read_now(load_state, run.id) for run in runs]
    requests = [request for state in states for request in state.requests]
    for request in requests:
        print(request.usage.input_tokens, request.summary, request.error or request.message.text)
    # A weak model can ramble into its output cap, and llama.cpp cuts a reply at the context's end.
    assert all(run.status in ("done", "waiting") or "truncated" in run.reason for run in runs)
    assert all(state.replies for state in states)
    assert refunded.count("A1002") == 1
    compactions = [state.compaction for state in states if state.compaction]
    assert len(compactions) >= 3
    assert sum("context" in (request.error or "") for request in requests) >= 3
    for compaction in compactions:
        told = "\n".join(message.text for message in compaction.messages)
        assert 'refund_order {"order_id":"A1002"} was done' in told.replace('": "', '":"')
