import pytest

from toolpost.basics.messages import Message, ToolCall, ToolResult, text_message
from toolpost.protocols.history_repair import RequestError, repair_history


def asks(id):
    return Message("assistant", (ToolCall(id, "get", "{}"),))


def answers(id):
    return Message("tool", (ToolResult(id, f"result {id}"),))


HISTORY = [
    text_message("user", "Where are my orders?"),
    *(asks("a"), asks("b"), answers("a"), answers("b")),
    text_message("assistant", "On their way."),
    text_message("user", "Thanks."),
]


@pytest.mark.parametrize("cut", range(len(HISTORY)))
def test_every_window_of_a_history_opens_with_the_user_and_pairs_its_calls(cut):
    system, *history = repair_history(
        [text_message("system", "Be brief."), *HISTORY[cut:]], trimmed=True
    )
    assert (system.role, history[0].role, history[-1].text) == ("system", "user", "Thanks.")
    called = [call.id for message in history for call in message.calls]
    results = [part for message in history if message.role == "tool" for part in message.parts]
    assert [result.text for result in results] == [f"result {id}" for id in called]


def test_a_whole_history_is_the_same_trimmed_or_not():
    assert repair_history(HISTORY, trimmed=True) == repair_history(HISTORY)


def test_a_second_result_for_one_call_is_no_effect_of_a_window():
    with pytest.raises(RequestError, match="answers no earlier call"):
        repair_history([asks("a"), answers("a"), answers("a")], trimmed=True)
