from support.machine import CALL, apply, held, new_run, reply, with_call
from toolpost.basics.messages import text_message
from toolpost.machine import events as ev
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.search import matches, text_of_run, words_in

CARD = "4111-1111"


def test_letters_digits_and_unspaced_characters_are_words_of_their_own():
    assert words_in("Ａ1001_退款 " + "x" * 50) == ["a", "1001", "退", "款", "x" * 40]


def test_every_term_must_be_there_whole_with_its_words_in_order():
    text = "Refund order A1001 today"
    assert all(matches(query, text) for query in ("today refund", "a1001", "1001 ?", ""))
    assert not any(matches(query, text) for query in ("1001a", "100", "refund never"))


def test_a_run_is_found_by_what_people_can_see_of_it_and_never_by_a_masked_value():
    state = new_run(messages=(text_message("user", f"Use{CARD}now"),))
    reply(state, ("save", {"card": CARD, "order": {"lines": ["A1", 7, None]}}))
    apply(state, held(summary="Keep it"), ev.Approved(CALL, "li"), ev.Started(CALL))
    apply(state, ev.Returned(CALL, "Receipt"))
    assert text_of_run(LoadedRun(state)) == "ana\nUse now\nsave\nKeep it\n \nA1\n7\nReceipt"


def test_an_empty_result_adds_no_words():
    state = apply(with_call("running")[0], ev.Returned(CALL, ""))
    assert words_in(text_of_run(LoadedRun(state))) == ["ana", "go", "pay", "a", "1"]


def test_only_a_done_writes_result_is_searched():
    for status, tool in (("done", "look"), ("failed", "pay")):
        assert text_of_run(LoadedRun(with_call(status, tool)[0])) == f"ana\nGo\n{tool}\n\nA1"
