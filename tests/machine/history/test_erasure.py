from decimal import Decimal
from typing import get_args

import pytest

from support.machine import CALL, USAGE, apply, held, new_run, opened, tool_calls, with_call
from toolpost import ConflictError, Image, Message
from toolpost.basics.messages import Text, ToolCall, text_message
from toolpost.machine import events as ev
from toolpost.machine.history import erasure
from toolpost.machine.history.erasure import ERASED, before_erasing

WORDS = "PRIVATE"
VALUES = ev.Values(WORDS, WORDS, WORDS, (WORDS,), "key")
DRAWS = (ev.QuotaCharge("refunds", "digest", Decimal(9), amount=Decimal(1), label=WORDS),)
CALLING = Message("assistant", (Text(WORDS), *tool_calls(("pay", {"order": WORDS}))))
TALKATIVE = [
    opened(
        messages=(CALLING, text_message("user", WORDS)),
        attributes={"name": WORDS},
        **dict.fromkeys(["instructions", "name", "news"], WORDS),
    ),
    ev.Prepared(WORDS, DRAWS),
    ev.Resumed(attributes={"name": WORDS}),
    ev.Ended("failed", WORDS),
    ev.Replied(0, CALLING, "calls", USAGE, Decimal(1), detail=WORDS),
    ev.Unanswered(0, WORDS, USAGE),
    ev.Noted(WORDS),
    ev.Compacted((CALLING,)),
    ev.Admitted(CALL, VALUES),
    held(values=VALUES, summary=WORDS, note=WORDS, draws=DRAWS),
    ev.Objected(CALL, "li", reason=WORDS),
    ev.Edited(CALL, "li", WORDS),
    ev.Started(CALL, draws=DRAWS),
    ev.Completed(CALL, True, "hook", WORDS),
    ev.Stepped(CALL, "pay", WORDS),
    ev.Aborted(CALL, WORDS, WORDS),
    ev.UndoAsked(CALL, "li", WORDS),
    ev.UndoFailed(CALL, WORDS),
    ev.Released(CALL, "li", WORDS),
    ev.Returned(CALL, WORDS, (Image(f"https://example.com/{WORDS}"),)),
    ev.Refused(CALL, WORDS, "quota", WORDS, draws=DRAWS),
    ev.Repeated(CALL, WORDS, "call_b_1_1"),
    *(kind(CALL, WORDS, "li") for kind in (ev.SettledDone, ev.SettledFailed)),
    *(kind(CALL, WORDS) for kind in (ev.Doubted, ev.Contradicted, ev.Failed)),
    *(kind(CALL, WORDS) for kind in (ev.Denied, ev.Expired, ev.Skipped)),
]
WORDLESS = [
    ev.Superseded(),
    *(kind(CALL) for kind in (ev.Halted, ev.Continued, ev.Undone)),
    ev.Escalated(CALL, "boss"),
    ev.Reopened(CALL, "li", "run_b"),
    ev.Found(CALL, ("pay",)),
    ev.Postponed(CALL, 5),
    ev.Suspended(CALL),
    ev.Cleared(CALL, "li"),
    ev.Reinstated(CALL, "li"),
    ev.Paused(),
    ev.Cancelled("li"),
    ev.Requested("m"),
    ev.Overflowed(),
    ev.Endorsed(CALL, "li"),
    ev.Approved(CALL, "li"),
    ev.Charged(CALL, Decimal(1)),
    ev.Deferred(CALL, 5),
]


def erased(event):
    return erasure.erase_event(event, ["pay"])


def test_every_kind_of_event_has_been_considered():
    assert set(map(type, TALKATIVE + WORDLESS)) == set(get_args(ev.Event))


def test_an_erased_event_holds_no_words_and_can_still_be_read():
    for event in TALKATIVE:
        text = ev.encode(erased(event))
        assert WORDS not in text
        assert ev.decode(text) == erased(event) == erased(erased(event))
    assert list(map(erased, WORDLESS)) == WORDLESS


def test_nothing_takes_the_place_of_words_but_a_mark_or_a_blank():
    for event in TALKATIVE:
        for name in event.__struct_fields__:
            if getattr(event, name) == WORDS:
                assert getattr(erased(event), name) in (ERASED, "", "{}", None), event
    assert [erased(ev.Ended("done", why)).reason for why in (None, WORDS)] == [None, None]
    assert erased(ev.Prepared(WORDS)).instructions is None


def test_an_erased_run_is_marked_and_keeps_the_shape_of_its_calls():
    first = erased(TALKATIVE[0])
    assert (first.erased, first.messages, first.instructions) == (
        True,
        (text_message("user", ERASED),),
        "",
    )
    long_named = Message("assistant", (ToolCall("id", "x" * 99, WORDS),))
    kept = erased(ev.Replied(0, long_named, "calls", USAGE)).message
    assert kept == Message("assistant", (ToolCall("id", ERASED, "{}"),))


def test_keys_still_hold_and_totals_still_add_up():
    for event in (ev.Admitted(CALL, VALUES), held(values=VALUES)):
        assert erased(event).values == ev.Values(key="key")
    unlabelled = ev.QuotaCharge("refunds", "tenant", Decimal(9))
    marked, same = erased(ev.Started(CALL, draws=(*DRAWS, unlabelled))).draws
    assert (marked.amount, marked.label, same) == (1, "", unlabelled)


@pytest.mark.parametrize("status", ["running", "deferred", "in_doubt"])
def test_a_write_with_no_known_outcome_stops_an_erasure(status):
    words = f"^Nothing was erased, since {CALL} is {status.replace('_', ' ')}. Wait.*again.$"
    with pytest.raises(ConflictError, match=words):
        before_erasing(with_call(status)[0])


def test_a_run_that_could_go_on_is_cancelled_first():
    failed_early = apply(with_call("approved")[0], ev.Ended("failed"))
    for state in (new_run(), with_call("running", "look")[0], failed_early):
        assert before_erasing(state)[0] == ev.Cancelled("erase")
    assert before_erasing(apply(new_run(), ev.Ended("failed"))) == []
