"""The example's one command, and its pages in Chromium. Its own tests are beside it."""

import re
import sys
import threading
from pathlib import Path

import pytest
from playwright.sync_api import expect

from examples.support_desk.app import make_app
from examples.support_desk.settings import Settings
from examples.support_desk.tests.conftest import Person
from support.provider import Raw, error, paused
from support.system import ROOT, Process, serving
from support.wire import calls

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture
def ana(browser, provider, second_provider, tmp_path):
    """Her page, at a desk whose model is the stand-in provider. The other takes its notices."""
    second_provider.script(Raw())
    settings = Settings(tmp_path, url=second_provider.url, model=provider.model())
    with serving(make_app(settings)) as url:
        page = browser.new_page(base_url=url)
        page.goto("/")
        page.get_by_role("button", name="Ana").click()
        yield page
        browser.close_pages()


def say(page, text):
    page.get_by_label("Your message").fill(text)
    page.keyboard.press("Enter")


@pytest.mark.slow
def test_a_message_is_kept_until_it_is_accepted_and_is_sent_once(ana, provider):
    go_on = threading.Event()
    provider.script(paused("Let me ", "think.", go_on), "Second answer.", error(400))
    box, other = ana.get_by_label("Your message"), ana.context.new_page()
    other.goto("/")
    ana.get_by_role("button", name="Show my orders").dblclick()
    expect(ana.get_by_text("Let me")).to_be_visible()
    for page in (other, ana):
        say(page, "Second")
        expect(page.locator("#problem")).to_contain_text("the assistant was still answering")
        expect(page.get_by_label("Your message")).to_have_value("Second")
    go_on.set()
    expect(ana.locator("#chat:not([aria-busy])")).to_contain_text("Let me think.")

    ana.context.set_offline(True)
    ana.keyboard.press("Enter")
    expect(ana.locator("#problem")).to_contain_text("something went wrong")
    expect(ana.get_by_text("No connection")).to_be_visible()
    ana.context.set_offline(False)
    expect(ana.get_by_text("No connection")).to_be_hidden()
    ana.keyboard.press("Enter")
    expect(ana.locator("#chat:not([aria-busy])")).to_contain_text("Second answer.")
    say(ana, "Third")
    expect(other.locator(".user")).to_have_text(["Show my orders", "Second", "Third"])
    expect(other.get_by_text("this could not be answered")).to_be_visible()
    ana.reload()
    expect(box).to_have_value("")
    expect(ana.locator("main")).not_to_contain_text("run_")


@pytest.mark.slow
def test_an_outcome_far_above_is_pointed_to_and_a_stale_tab_acts_as_nobody(ana, provider, browser):
    refund = calls(("refund_order", {"order_id": "A1001", "amount": 20}))
    provider.script(refund, "A long reply.\n" * 60, "It is refunded.")
    say(ana, "Refund")
    expect(ana.locator("#chat:not([aria-busy])")).to_contain_text("waiting for approval")
    say(ana, "More")
    expect(ana.locator("#chat:not([aria-busy])")).to_contain_text("A long reply.")
    li = Person(ana.url, "li")
    li.approve(li.inbox()[0])
    expect(ana.get_by_text("It is refunded.")).to_be_attached()
    ana.get_by_role("button", name="There is news").click()
    expect(ana.get_by_text("It is refunded.")).to_be_in_viewport()

    ana.route("**/messages", lambda route: route.abort())
    ana.context.request.post("/sign-in", form={"person": "ben"})
    say(ana, "This is from Ana")
    expect(ana.locator("header")).to_contain_text("Ben")
    expect(ana.get_by_label("Your message")).to_have_value("")
    assert len(provider.requests) == 3


@pytest.mark.slow
def test_a_customer_chats_and_sees_what_staff_approve(browser):
    command = (sys.executable, "-m", "examples.support_desk", "--port", 0)
    with Process(*command, env={"PYTHONPATH": str(ROOT)}) as desk:
        ana, li = browser.new_page(), browser.new_page()
        for page, name in ((ana, "Ana"), (li, "Li,")):
            page.goto(desk.url)
            page.get_by_role("button", name=name).click()
        chat = ana.get_by_role("log")

        ana.get_by_role("button", name="Refund 49.90").click()
        expect(chat.locator(".notice")).to_contain_text("waiting for approval")
        ana.get_by_label("Your message").fill(f"Open a ticket: {MARKUP}")
        ana.keyboard.press("Enter")
        ana.get_by_role("button", name="Confirm").click()
        expect(chat).to_contain_text(f"Ticket 1 is open: {MARKUP}")

        li.get_by_role("link", name="approval inbox").click()
        li.get_by_role("link", name="Refund $49.90").first.click()
        li.get_by_role("button", name="Approve").first.click()
        expect(chat).to_contain_text("I have refunded $49.90 for order A1001.")
        assert "Traceback" not in desk.output


def test_the_readmes_links_lead_somewhere():
    readme = Path(ROOT, "examples/support_desk/README.md")
    links = re.findall(r"\]\(([^)]+)\)", readme.read_text())
    assert links
    assert [link for link in links if not (readme.parent / link).exists()] == []
