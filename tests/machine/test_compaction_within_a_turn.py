"""Compacting a turn that has already made calls, so that its prompt is no longer last."""

from support.machine import CALL, apply, new_run, reply, with_call
from toolpost import Image, Limits, Message, Usage
from toolpost.basics.messages import Text, ToolCall, ToolResult, text_message
from toolpost.machine import events as ev
from toolpost.machine.history.compaction import Summarise, plan, room_for, size_of, with_summary
from toolpost.machine.history.conversation import LoadedRun

IMAGE = Image("https://example.com/a.png")


def with_round(state, tool, text, result=ev.Returned, **members):
    (call,) = reply(state, tool, **members).batch
    return apply(state, ev.Started(call.id), result(call.id, text))


def is_compacted(limit, *turns):
    apply(turns[-1], ev.Resumed(Limits(context_tokens=limit)))
    return room_for(LoadedRun(turns[-1], turns[:-1])) is not None


def test_the_providers_latest_count_is_believed_over_our_estimate():
    state = with_round(new_run(), "look", "old", usage=Usage(9000, 1))
    with_round(state, "look", "old", usage=Usage(8000, 1))
    with_round(state, "look", "new", usage=Usage(5000, 1))
    apply(state, ev.Requested("m", summary=True))
    apply(state, ev.Replied(3, text_message("assistant", "Summary"), "end", Usage(1, 1)))
    size = 5000 + size_of(state.messages[-2:])
    assert [is_compacted(limit, state) for limit in (size - 1, size)] == [True, False]

    too_large = apply(new_run(), ev.Ended("failed", cause="context"))
    later = new_run()
    size += size_of(later.messages)
    found = [is_compacted(limit, state, too_large, later) for limit in (size - 1, size)]
    assert found == [True, False]
    assert not is_compacted(4000, state, apply(new_run(), ev.Compacted(()), ev.Noted("Again.")))


def test_the_history_is_halved_after_the_instructions_and_tools_have_their_room():
    state = new_run(instructions="abc " * 100, limits=Limits(context_tokens=1000))
    with_round(state, "mail", "abc " * 2000)
    assert room_for(LoadedRun(state)) == (1000 - 100 - state.toolset.tokens) // 2
    assert room_for(LoadedRun(apply(state, ev.Compacted(tuple(state.messages))))) is None
    assert room_for(LoadedRun(apply(state, ev.Noted("Again.")))) is not None


def test_with_no_limit_only_an_overflow_compacts_and_each_one_halves_the_room():
    state = with_round(new_run(), "mail", "abc " * 2000)
    assert room_for(LoadedRun(state)) is None
    apply(state, ev.Overflowed(), ev.Overflowed())
    assert room_for(LoadedRun(state)) == size_of(state.messages) // 4


def test_a_prompt_that_cannot_fit_fails_its_turn_and_says_which_kind_of_failure_it_is():
    state = new_run(messages=(text_message("user", "abc " * 50),))
    needed = state.toolset.tokens + size_of(state.messages)
    assert plan(LoadedRun(apply(state, ev.Resumed(Limits(context_tokens=needed)))), 9) == []
    apply(state, ev.Resumed(Limits(context_tokens=needed - 1)))
    reason = "This message is too large for the model's context. Send a shorter one. "
    ended = ev.Ended("failed", f"{reason}The conversation can go on.", "context")
    assert plan(LoadedRun(state), 9) == [ended]
    assert plan(LoadedRun(apply(new_run(), ev.Overflowed())), 1) == [ended]
    (ended,) = plan(LoadedRun(with_round(state, "look", "")), 9)
    assert ended.reason.startswith("This turn has outgrown the model's context, even when")


def test_a_latest_result_that_is_too_large_is_cut_and_stays_with_its_call():
    state, _ = with_call(
        "running", "look", messages=(text_message("developer", "Rule"), text_message("user", "Go"))
    )
    apply(state, ev.Returned(CALL, "abc " * 2000, (IMAGE,)))
    (compacted,) = plan(LoadedRun(state), 200)
    cut = Message("tool", (ToolResult("id1", "abc " * 200 + "…"),))
    assert compacted.messages == (*state.messages[:-1], cut)


def test_a_dropped_read_is_still_known_to_have_failed_and_a_short_one_is_kept():
    state = with_round(with_round(new_run(), "look", "short"), "look", "abc " * 999, ev.Failed)
    (compacted,) = plan(LoadedRun(apply(state, ev.Noted("Again."))), 200)
    short, dropped = (each.parts[0] for each in compacted.messages if each.role == "tool")
    assert (short.text, "dropped" in dropped.text, dropped.is_error) == ("short", True, True)


def test_only_the_current_turn_keeps_its_reasoning():
    signed = Message("assistant", (Text("Yes."),), origin="m")
    state = new_run(messages=(text_message("user", "Go"), signed, text_message("user", "Go")))
    apply(state, ev.Requested("m"), ev.Replied(0, signed, "pause", Usage()), ev.Noted("Go on."))
    (compacted,) = plan(LoadedRun(state), 999)
    assert [message.origin for message in compacted.messages] == [None, None, None, "m", None]


def test_a_summary_is_asked_of_what_was_said_and_done_and_the_prompt_follows_it():
    rule = text_message("developer", "Rule")
    state = with_round(new_run(messages=(rule, text_message("user", "Go"))), "look", "abc " * 999)
    with_round(with_round(state, "mail", "sent"), "mail", "abc " * 190)
    planned = plan(LoadedRun(state), 250)
    assert planned.transcript.splitlines() == [
        "developer: Rule",
        "user: Go",
        'assistant called look {"order": "A1"}',
        'assistant called mail {"order": "A1"}',
        "result: sent",
    ]
    effects = list(state.calls.values())[1:2] * 2
    (compacted,) = with_summary(state, planned, "So far.", effects)
    first, summary, heading, prompt, *latest = compacted.messages
    assert (first, prompt, latest) == (rule, state.prompt, state.messages[-2:])
    assert (heading.role, heading.text[-12:]) == ("user", " working on:")
    lines = summary.text.splitlines()
    assert (lines[1], lines[3:]) == (
        "So far.",
        ['- mail {"order": "A1"} was done. Result: sent'] * 2,
    )


def test_a_transcript_that_is_too_long_keeps_its_start_and_its_end():
    chat = [text_message("user", f"{number} " + "abc " * 20) for number in range(40)]
    planned = plan(LoadedRun(new_run(messages=(*chat, text_message("user", "Go")))), 200)
    assert isinstance(planned, Summarise)
    first, gap, *_, last = planned.transcript.splitlines()
    assert (first[:8], gap) == ("user: 0 ", "[messages left out]")
    assert last == f"user: {chat[chat.index(planned.kept[0]) - 1].text}"


def test_calls_and_attachments_take_room():
    made = Message("assistant", (ToolCall("id", "look", "abc " * 9),))
    result = Message("tool", (ToolResult("id", "abc ", (IMAGE,)),))
    assert (size_of([made]), size_of([result])) == (26, 1517)


def test_rules_alone_are_not_worth_a_summary():
    state = new_run(messages=(text_message("system", "abc " * 99), text_message("user", "Go")))
    assert plan(LoadedRun(state), 20) == []
