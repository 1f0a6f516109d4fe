"""The unchanged @ag-ui/client and ai packages, on SQLite and with a PostgreSQL worker."""

import threading

import pytest

from apps.helpdesk import SECRET
from support.chat import Window, browser, refund, slowly
from support.provider import error
from support.system import eventually
from support.wire import Turn, calls

ASKED = 'call refund {"order":"A1","amount":"5","card":"[masked]"}'
WAITS = "assistant: This is waiting for approval. You can keep talking in the meantime."


@pytest.fixture(scope="module")
def send():
    with browser() as send:
        yield send


@pytest.fixture(params=["ag-ui", "ai-sdk"])
def page(request, send, desk):
    """Each call is a fresh page on the same conversation."""
    return lambda: Window(send, request.param, desk)


@pytest.mark.slow
def test_an_approved_call_runs_once_and_a_second_message_follows_it(desk, page):
    desk.provider.script(calls(refund(5), text="I can.", thought="Hm."), "Refunded.", "Bye.")
    window = page().do("say", "Refund A1")
    asked = ["user: Refund A1", "reasoning: Hm.", "assistant: I can.", ASKED]
    assert (window.lines, window.questions, desk.paid) == (asked, ["Refund 5."], [])

    window.do("decide", True).do("say", "Thanks")
    rest = ["outcome", "assistant: Refunded.", "user: Thanks", "assistant: Bye."]
    assert (window.lines, window.questions, window.requests) == (asked + rest, [], 3)
    assert (desk.paid, desk.provider.last.results) == (["A1 5"], ["paid"])
    assert page().do("load").lines == window.lines


@pytest.mark.slow
def test_a_reloaded_page_is_asked_again_and_can_deny(desk, page):
    desk.provider.script(calls(refund(5)), "As you wish.")
    page().do("say", "Refund A1")
    window = page().do("load")
    assert window.questions == ["Refund 5."]

    window.do("decide", False, "Wrong order")
    assert window.lines == ["user: Refund A1", ASKED, "outcome", "assistant: As you wish."]
    assert desk.paid == []
    assert "Wrong order" in desk.provider.last.results[0]


@pytest.mark.slow
def test_a_page_that_reloads_in_mid_stream_sees_the_reply_go_on(desk, page):
    second, third = threading.Event(), threading.Event()
    desk.provider.script("Hello.", slowly("One, ", second, "two, ", third, "three."))
    first = page().do("say", "Hi").begin("say", "Count")
    first.shows("assistant: One, ")
    first.begin("close")

    window = page().begin("load")
    window.shows("assistant: One, ")
    second.set()
    window.shows("assistant: One, two, ")
    third.set()
    assert window.finish().lines == [
        *("user: Hi", "assistant: Hello."),
        *("user: Count", "assistant: One, two, three."),
    ]
    assert len(desk.provider.requests) == 2


@pytest.mark.slow
def test_a_call_for_finance_is_no_question_and_the_person_keeps_talking(desk, page):
    desk.provider.script(calls(refund(500)), "Soon.", "It is paid.")
    window = page().do("say", "Refund A1")
    assert (window.lines[-1], window.questions) == (WAITS, [])
    assert window.do("say", "When?").lines[-1] == "assistant: Soon."

    call = desk.turns()[0]["pending"][0]
    assert desk("POST", f"/calls/{call['id']}/approve", who="li").status_code == 200
    eventually(lambda: desk.turns()[0]["status"] == "done")
    assert page().do("load").lines[2:5] == ["outcome", "assistant: It is paid.", "user: When?"]


@pytest.mark.slow
def test_an_approval_that_is_stuck_behind_finance_makes_no_client_loop(desk, page):
    desk.provider.script(calls(refund(500), refund(5), ("lookup", {"order": "A1"})))
    window = page().do("say", "Refund both")
    assert window.questions == ["Refund 5."]
    window.do("decide", True)
    assert (window.questions, window.requests, desk.paid) == ([], 2, [])
    assert [call["status"] for call in desk.turns()[0]["calls"]] == [
        "waiting",
        "approved",
        "queued",
    ]


@pytest.mark.slow
def test_progress_shows_while_a_tool_runs(desk, page):
    desk.provider.script(calls(("lookup", {"order": "slow"})), "Delivered.")
    window = page().begin("say", "Where is it?")
    assert eventually(lambda: window.progress) == ["Asking the warehouse"]
    window.shows('call lookup {"order":"slow"}')
    (desk.folder / "go").touch()
    assert window.finish().lines[2:] == ["outcome", "assistant: Delivered."]


@pytest.mark.slow
def test_stop_cancels_the_run_and_the_conversation_goes_on(desk, page):
    desk.provider.script(slowly("One, ", then="hang"), "Yes?")
    window = page().begin("say", "Count")
    window.shows("assistant: One, ")
    assert desk("POST", f"/{window.kind}/{desk.name}/stop").json()["status"] == "cancelled"
    window.finish().do("say", "Wait")
    assert window.lines == ["user: Count", "user: Wait", "assistant: Yes?"]


@pytest.mark.slow
def test_a_regenerated_reply_does_not_repeat_its_write_unasked(desk, page):
    desk.provider.by_results({0: calls(refund(5))})
    window = page().do("say", "Refund A1").do("decide", True).do("again")
    assert window.lines == ["user: Refund A1", ASKED]
    assert "may already have been done" in window.questions[0]
    assert "was done. Result: paid" in desk.sent()
    assert (desk.paid, len(desk.turns())) == (["A1 5"], 1)


@pytest.mark.slow
def test_an_edit_branches_and_withdraws_the_request_that_it_replaces(desk, page):
    desk.provider.script("Hello.", calls(refund(500)), "Fine.")
    window = page().do("say", "Hi").do("say", "Refund 500")
    replaced = desk.turns()[1]["id"]
    window.do("again", "Refund nothing")
    assert window.lines == page().do("load").lines
    assert window.lines[1:] == ["assistant: Hello.", "user: Refund nothing", "assistant: Fine."]
    assert "500" not in desk.sent()
    assert desk("GET", f"/runs/{replaced}").json()["status"] == "cancelled"


@pytest.mark.slow
def test_the_words_of_a_reply_that_broke_off_are_taken_back(desk, page):
    broken = threading.Event()
    desk.provider.script(slowly("It was lo", broken, then="cut"), "It was delivered.")
    window = page().begin("say", "Where is it?")
    window.shows("assistant: It was lo")
    broken.set()
    assert window.finish().lines == ["user: Where is it?", "assistant: It was delivered."]


@pytest.mark.slow
def test_a_failure_reaches_the_client_without_the_providers_words(desk, page):
    desk.provider.script(error(400, "account 42 is overdrawn"), Turn("Back."))
    window = page().do("say", "Hi", error="The model gave no answer. Resume the run to try again.")
    assert window.do("again").lines == ["user: Hi", "assistant: Back."]


@pytest.mark.slow
def test_values_are_masked_though_they_are_split_across_deltas(desk, page):
    card, seen = "4111111111111111", threading.Event()
    reply = slowly("To ", card[:7], card[7:], ", by ", SECRET[:9], seen, SECRET[9:], ".")
    desk.provider.script(calls(refund(5, card=card)), reply)
    window = page().do("say", "Refund A1").begin("decide", True)
    window.shows("assistant: To [masked], by ")
    seen.set()
    assert window.finish().lines[1:] == [
        ASKED,
        "outcome",
        "assistant: To [masked], by [masked].",
    ]
    assert desk.paid == [f"A1 5 {card}"]
