"""The console's chat in Chromium, with a model that streams slowly."""

import threading

import pytest
from playwright.sync_api import expect

from support.browser import button
from support.console import Desk, app_of
from support.provider import paused
from support.system import serving
from support.wire import calls
from toolpost import Agent, tool

pytestmark = pytest.mark.slow


@pytest.fixture
def desk(provider, tmp_path):
    @tool(effect="write", approver="support")
    def refund(order: str):
        """Pay money back."""

    @tool(effect="write", preview=lambda ctx: [{"order": "A1", "total": 40}])
    def close(account: int):
        """Close an account."""

    agent = Agent(provider.model(), [refund, close], store=tmp_path / "runs.db")
    with serving(app_of(agent, tmp_path)) as url:
        yield Desk(url, agent, tmp_path, "shop0")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def test_a_message_leaves_its_box_only_when_it_is_accepted(desk, visit, provider):
    go_on = threading.Event()
    provider.script(paused("Let me ", "think.", go_on), "Second answer.")
    page = visit("ana", "/chat")
    box = page.get_by_label("Message")
    say(page, "First")
    expect(page.get_by_text("Let me")).to_be_visible()
    say(page, "Second")
    expect(page.get_by_text("Not sent: the assistant was still answering")).to_be_visible()
    go_on.set()
    expect(page.get_by_text("Let me think.", exact=True)).to_be_visible()

    page.context.set_offline(True)
    page.keyboard.press("Enter")
    expect(page.get_by_text("Your message is still here")).to_be_visible()
    page.context.set_offline(False)
    page.reload()
    expect(box).to_have_value("Second")
    button(page, "Send").dblclick()
    expect(page.get_by_text("Second answer.")).to_be_visible()
    page.get_by_role("link", name="Runs").click()
    page.go_back()
    expect(page.locator(".said.user .text")).to_have_text(["First", "Second"])
    expect(box).to_have_value("")


def test_a_second_tab_follows_and_an_outcome_far_above_is_pointed_to(desk, visit, provider):
    long_reply = "A long reply, with words 😀 and a flag 🇨🇳. " * 80
    provider.script(calls(("refund", {"order": "A1"})), long_reply, "It is refunded.")
    page = visit("ana", "/chat")
    other = page.context.new_page()
    other.goto(page.url)
    say(page, "Refund A1")
    expect(other.locator(".ask")).to_contain_text("It waits for someone in support.")
    say(other, "Tell me more")
    expect(page.locator(".said.assistant .text")).to_have_text(long_reply.strip())
    expect(page.locator(".rest")).to_have_count(0)

    (waiting,) = desk.agent.sync.runs("waiting")
    desk.agent.sync.approve(waiting.pending[0].id, by=desk.person("sam"))
    expect(page.get_by_text("It is refunded.")).to_be_attached()
    button(page, "There is news in this chat. Show it").click()
    expect(page.get_by_text("It is refunded.")).to_be_in_viewport()


def test_a_customer_sees_a_preview_and_no_words_that_were_meant_for_the_model(
    desk, visit, provider
):
    provider.script(calls(("close", {"account": "x"}), ("close", {"account": 17})))
    page = visit("ana", "/chat")
    say(page, "Close it")
    expect(page.locator(".ask table :is(th, td)")).to_have_text(["order", "total", "A1", "40"])
    page.locator(".did summary").click()
    desk.say("Another chat", conversation="other")
    expect(page.get_by_role("link", name="Another chat")).to_be_visible()
    expect(page.get_by_text("the assistant filled it in wrongly")).to_be_visible()
    for words in ("call again", "run_", "call_"):
        expect(page.get_by_role("log")).not_to_contain_text(words)


def test_every_chat_can_be_reached(desk, visit):
    for number in range(32):
        desk.say(f"Chat number {number}.", conversation=f"c{number}")
    page = visit("ana", "/chat")
    page.get_by_role("link", name="Older chats").click()
    page.get_by_role("link", name="Chat number 0.").click()
    expect(page.locator(".said.user")).to_contain_text("Chat number 0.")


def test_a_message_that_is_turned_away_does_not_stop_the_following_of_a_reply(
    desk, visit, provider
):
    go_on = threading.Event()
    provider.script(paused("line\n" * 80, "line\n" * 80 + "The end.", go_on))
    page = visit("ana", "/chat")
    say(page, "First")
    expect(page.locator("[data-writing]")).to_contain_text("line")
    say(page, "Second")
    expect(page.get_by_text("Not sent")).to_be_visible()
    go_on.set()
    expect(page.locator("#turns")).to_contain_text("The end.")
    gap = "chat => chat.scrollHeight - chat.scrollTop - chat.clientHeight"
    assert page.locator("[data-follow]").evaluate(gap) < 40
    expect(page.locator("#cue")).to_be_hidden()
