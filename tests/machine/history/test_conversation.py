import pytest

from support.machine import (
    CALL,
    SECOND,
    apply,
    direct_run,
    new_run,
    opened,
    reply,
    tool_calls,
    way_to,
    with_call,
)
from toolpost import ConflictError, Message
from toolpost.basics.messages import NO_USAGE, Text, ToolCall, ToolResult, text_message
from toolpost.machine import events as ev
from toolpost.machine.history.conversation import (
    Followed,
    LoadedRun,
    check_can_follow,
    check_is_same_start,
    describe,
    news_for_branch,
    open_next_turn,
    withdraw_turn,
)

SUMMARY = text_message("user", "Summary")
NEWS = "[From the system, not the user] This became of earlier calls:"
PAY = '- pay {"order": "A1"}'


def turn(prompt, id="run_b", **options):
    return new_run(id, messages=(text_message("user", prompt),), **options)


def answered(prompt, **options):
    state = turn(prompt, **options)
    answer = Message("assistant", (Text(f"Re: {prompt}"),), origin="m")
    return apply(state, ev.Requested("m"), ev.Replied(0, answer, "end", NO_USAGE), ev.Ended("done"))


def too_large(**options):
    return apply(turn("Huge", **options), ev.Ended("failed", cause="context"))


def texts(messages):
    return [message.text for message in messages]


# What is sent


def test_the_model_is_sent_the_latest_instructions_and_every_turn():
    conversation = LoadedRun(turn("Two", instructions="New"), [answered("One")])
    assert conversation.sent() == [text_message("system", "New"), *conversation.messages()]
    assert texts(conversation.messages()) == ["One", "Re: One", "Two"]
    assert LoadedRun(turn("One")).sent()[0] == text_message("system", "")


def test_turns_that_were_not_loaded_are_never_taken_for_none():
    with pytest.raises(LookupError, match="before run_b were not loaded"):
        LoadedRun(turn("Two"), None).history()


def test_a_compaction_changes_what_is_sent_and_not_what_was_said():
    second = reply(apply(turn("Two"), ev.Compacted((SUMMARY,))), text="Re: Two")
    conversation = LoadedRun(turn("Three"), [answered("One"), second])
    assert texts(conversation.history()) == ["Summary", "Re: Two", "Three"]
    assert len(conversation.messages()) == 5


def test_a_prompt_that_never_fitted_is_left_out_of_later_turns():
    assert texts(LoadedRun(turn("Short"), [too_large()]).history()) == ["Short"]
    assert texts(LoadedRun(too_large()).history()) == ["Huge"]
    outgrown = apply(reply(turn("Long"), text="Half"), ev.Ended("failed", cause="context"))
    for kept in (outgrown, apply(turn("Long"), ev.Ended("failed"))):
        assert LoadedRun(turn("Short"), [kept]).history()[0].text == "Long"


def test_reasoning_that_a_provider_refused_is_not_sent_again():
    def forgetting(state):
        number = len(state.requests)
        return apply(state, ev.Requested("m"), ev.Unanswered(number, "no", NO_USAGE, forget=True))

    def origins(*turns):
        return [message.origin for message in LoadedRun(turns[-1], turns[:-1]).history()]

    signed = Message("assistant", (Text("Kept"),), origin="m")
    assert origins(new_run(messages=(signed,))) == ["m"]
    assert origins(answered("One"), turn("Two")) == [None, "m", None]
    assert origins(forgetting(answered("One")), answered("Two")) == [None, None, None, "m"]
    assert origins(answered("One"), forgetting(answered("Two"))) == [None] * 4
    compacted = apply(turn("Two"), ev.Compacted((signed, signed)))
    assert origins(forgetting(answered("One")), compacted) == ["m", "m"]
    assert origins(forgetting(compacted), new_run(messages=(signed,))) == [None, None, "m"]


def test_a_turn_that_was_left_waiting_has_a_result_for_every_call():
    state, _ = with_call("refused", "look", "pay")
    apply(state, *way_to("waiting", SECOND))
    pending = "Pending: this call has not run yet, and waits for a person's approval. "
    pending += "Do not call it again. You will be told what becomes of it."
    results = (ToolResult("id1", "refused", is_error=True), ToolResult("id2", pending))
    assert LoadedRun(turn("And?"), [state]).history()[2] == Message("tool", results)
    assert LoadedRun(state).history() == state.messages


# What is masked


def test_the_masker_knows_every_turns_values_as_soon_as_they_appear():
    conversation = LoadedRun(new_run(), hidden=["9999-0000"])
    assert conversation.masker.known("9999-0000 4111-1111") == "[masked] 4111-1111"
    reply(conversation.run, ("save", {"card": "4111-1111"}))
    assert conversation.masker.known("9999-0000 4111-1111") == "[masked] [masked]"
    assert conversation.masker is conversation.masker
    assert LoadedRun(new_run()).masker.known("plain") == "plain"


# The next turn


@pytest.mark.parametrize("status", ["waiting", "deferred", "in_doubt"])
def test_only_a_named_conversation_goes_on_past_a_turn_that_is_pending(status):
    state, _ = with_call(status)
    check_can_follow(state, named=True)
    with pytest.raises(ConflictError, match=r"cannot go on\. Resume or cancel it\.$"):
        check_can_follow(state, named=False)


def test_nothing_follows_a_running_turn_an_erased_one_or_a_direct_call():
    check_can_follow(answered("One"), named=False)
    for state, words in (
        (new_run(), "is running"),
        (answered("One", erased=True), "was erased"),
        (direct_run(), "single call"),
    ):
        with pytest.raises(ConflictError, match=words):
            check_can_follow(state, named=True)


def test_a_turn_takes_its_place_from_the_one_before():
    placed = open_next_turn(
        opened(conversation="run_c"), answered("One", name="chat", base="run_0"), []
    )
    assert placed == opened(name="chat", after=("run_b", 4), base="run_0")


def test_a_turn_is_loaded_from_the_latest_compaction_that_helped():
    compaction = ev.Compacted((SUMMARY,))
    assert open_next_turn(opened(), apply(answered("One"), compaction), []).base == "run_b"
    assert open_next_turn(opened(), apply(too_large(), compaction), []).base is None


def test_a_turn_follows_those_that_may_still_act():
    waiting, _ = with_call("waiting")
    failed_early = apply(with_call("approved", id="run_c")[0], ev.Ended("failed"))
    followed = [Followed(each, each) for each in (failed_early, answered("One"), new_run("run_d"))]
    placed = open_next_turn(opened(), waiting, followed)
    assert (placed.follows, placed.news) == ((("run_c", 6), ("run_d", 1), ("run_a", 4)), "")


def test_the_model_is_told_what_became_of_pending_calls_and_of_new_writes():
    told, now = with_call("waiting")[0], with_call("done")[0]
    reply(now, "look", "pay")
    news = open_next_turn(opened(news="Before"), answered("Two"), [Followed(told, now)]).news
    assert news.splitlines() == [
        "Before",
        NEWS,
        f"{PAY} was done. Result: paid",
        f"{PAY} has not run yet, and waits behind an earlier call.",
    ]


def test_news_that_the_model_never_heard_is_told_again():
    assert open_next_turn(opened(), too_large(news="Old"), []).news == "Old"
    assert open_next_turn(opened(), answered("One", news="Old"), []).news == ""
    changed = Followed(with_call("waiting")[0], with_call("done")[0])
    assert open_next_turn(opened(), too_large(news="Old"), [changed]).news.startswith(
        f"Old\n{NEWS}"
    )


def test_a_call_is_described_in_one_short_line():
    state, call = with_call("running")
    apply(state, ev.Returned(CALL, "x" * 400), ev.Released(CALL, "li"))
    assert describe(call, 0) == f"{PAY} was done, and has since been undone."
    assert describe(call, 1).endswith("undone. Result: xxxx…")


def test_a_turn_that_a_branch_drops_stops_asking_and_finishes_what_it_started():
    assert withdraw_turn(with_call("waiting")[0])[0] == ev.Cancelled("ana")
    assert [withdraw_turn(with_call(status)[0]) for status in ("deferred", "approved")] == [
        [ev.Superseded()]
    ] * 2


def test_a_branch_is_told_of_the_writes_that_it_does_not_show():
    effects = [with_call("done", id="run_b")[1], with_call("waiting", id="run_c")[1]]
    assert news_for_branch(effects, after="run_b") == ""
    assert news_for_branch(effects, after="run_a") == news_for_branch(effects, after=None)
    assert news_for_branch(effects, after=None).splitlines() == [
        "[From the system, not the user] Replies that were taken back made these calls:",
        f"{PAY} was done. Result: paid",
    ]


# A start key that is used again


def test_a_key_gives_its_run_only_for_the_same_prompt_in_the_same_place():
    first = new_run(after=("run_0", 4))
    check_is_same_start(first, opened(messages=(SUMMARY, first.prompt)), "run_0")
    check_is_same_start(new_run(name="chat", after=("run_0", 4)), opened(name="chat"), None)
    for again, after in (
        (opened(messages=(SUMMARY,)), "run_0"),
        (opened(agent="other"), "run_0"),
        (opened(name="chat"), "run_0"),
        (opened(), None),
    ):
        with pytest.raises(ConflictError, match="started run_a, with another prompt"):
            check_is_same_start(first, again, after)


def test_a_key_gives_its_call_only_for_the_same_tool_and_values():
    def calling(*made, **options):
        return opened(messages=(Message("assistant", made),), direct=True, **options)

    check_is_same_start(direct_run(), calling(ToolCall("x", "pay", '{ "order":"A1" }')), None)
    for again in (
        calling(*tool_calls("mail")),
        calling(*tool_calls(("pay", {"order": "B2"}))),
        calling(*tool_calls("pay"), name="chat"),
        opened(),
    ):
        with pytest.raises(ConflictError, match="with another call"):
            check_is_same_start(direct_run(), again, None)
