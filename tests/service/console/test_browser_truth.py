"""In Chromium: what the lists and pages say is true, and people keep sight of things."""

import re
from contextlib import closing
from datetime import timedelta
from decimal import Decimal
from typing import Literal

import pytest
from playwright.sync_api import expect

from support.browser import PHONE, button
from support.console import LONG_ID, Desk, app_of
from support.system import eventually, serving
from toolpost import Agent, Context, Limits, Tool, ToolError, tool
from toolpost.testing import ScriptedModel, call

pytestmark = pytest.mark.slow

on_sqlite = pytest.mark.parametrize("served", ["sqlite"], indirect=True)


def waiting_calls(desk, count, first=0):
    arguments = ({"order": f"A{number}", "amount": 1} for number in range(first, first + count))
    return [desk.agent.sync.call("refund", each, desk.person("ana")).id for each in arguments]


def pay(desk, order, amount=5):
    call = desk.refund(order, amount)
    desk.agent.sync.approve(call, by=desk.person("sue"))
    desk.agent.sync.resume(desk.run_of(call).id)
    return call


@pytest.mark.parametrize("options", [{}, PHONE], ids=["desk", "phone"])
def test_an_approver_decides_100_of_120_calls_while_others_arrive(desk, visit, options):
    ids = waiting_calls(desk, 120)
    page = visit("sam", **options)
    page.get_by_role("link", name="Decide several").click()
    expect(page.get_by_role("checkbox")).to_have_count(120)
    waiting_calls(desk, 3, first=200)
    page.get_by_role("link", name="Select all").click()
    for box in page.get_by_role("checkbox").all()[100:]:
        box.evaluate("box => box.click()")
    expect(page.locator("[data-count]")).to_have_text("100")
    expect(button(page, "Record the decisions")).to_be_in_viewport()
    waiting_calls(desk, 3, first=300)
    page.get_by_label("Approve", exact=True).check()
    button(page, "Record the decisions").click()
    expect(page.get_by_text("Decisions recorded: 100.")).to_be_visible()
    expect(page.get_by_role("checkbox")).to_have_count(26)
    eventually(lambda: len(desk.paid) >= 100)
    assert sorted(desk.paid) == sorted(f"A{number} 1" for number in range(100))
    assert {desk.run_of(id).status for id in ids[100:]} == {"waiting"}


@on_sqlite
def test_a_call_that_may_be_a_repeat_is_never_approved_among_others(desk, visit):
    pay(desk, "A1")
    again = desk.refund("a1")
    expect(visit("sam", "/bulk").get_by_role("checkbox")).to_be_disabled()
    with closing(desk.client("sam")) as sam:
        sam.submit("/console/bulk", choice="approve", calls=[f"{again} 1"])
    assert desk.run_of(again).status == "waiting"


@on_sqlite
def test_the_list_of_runs_names_a_repeat_an_undoing_and_a_denial_on_a_phone(desk, visit):
    pay(desk, "A1")
    desk.ask("refund", order="A1", amount=5)
    desk.agent.sync.release(pay(desk, "A2"), by=desk.person("sue"))
    desk.agent.sync.deny(denied := desk.refund("A3"), by=desk.person("sue"))
    desk.until_done(denied)
    marks = visit("ops", "/runs", **PHONE).locator(".runs .mark")
    expect(marks).to_have_text(["Denied", "Undone", "Repeat", "Done"])


@on_sqlite
def test_an_open_inbox_reaches_every_call_and_is_never_wrongly_clear(desk, visit):
    waiting_calls(desk, 2)
    page = visit("sam")
    newest = waiting_calls(desk, 59, first=2)[-1]
    page.get_by_role("link", name="Next page").click()
    expect(page.locator("#rows .headline").first).to_have_text("Refund 1 for A30")

    page = visit("sam", f"/calls/{newest}", **PHONE)
    button(page, "Approve").click()
    page.get_by_role("link", name="← Inbox").click()
    expect(page.locator("#rows li")).to_have_count(30)
    expect(page.get_by_text("All clear")).to_be_hidden()


@on_sqlite
def test_a_conversation_marks_turns_that_failed_were_resumed_or_were_edited_away(desk, visit):
    first = desk.say("One")
    desk.say("Two, as first written", after=first.id)
    failed = desk.say("outage", after=first.id)
    page = visit("ops", f"/runs/{first.id}/conversation")
    expect(page.locator(".divider .badge")).to_have_text(["Replaced by an edit", "Failed"])
    (desk.folder / "repaired").touch()
    desk.agent.sync.resume(failed.id)
    (desk.folder / "repaired").unlink()
    page.reload()
    expect(page.locator(".divider .badge")).to_have_text(["Replaced by an edit", "Resumed"])


@on_sqlite
def test_each_editor_is_named_and_the_count_of_approvals_stays_true(desk, visit):
    call = desk.refund("A1", 900)
    page = visit("fay", f"/calls/{call}")
    desk.agent.sync.approve(call, by=desk.person("fin"))
    expect(page.locator("#approvals")).to_contain_text("It needs 1 more approval.")
    for id, amount in (("fay", 800), ("fin", 700)):
        desk.agent.sync.approve(call, by=desk.person(id), arguments={"amount": amount})
    page.reload()
    expect(page.get_by_text("Changed by fay and fin:")).to_be_visible()


@on_sqlite
def test_whoever_reports_an_outcome_second_is_told_who_was_first(desk, visit):
    call = desk.ask("payout", order="B1").pending[0].id
    page = visit("ops", f"/calls/{call}")
    desk.agent.sync.complete(call, by="bank")
    page.evaluate("outcome.happened.value = 'true'; outcome.submit()")  # before the news arrives
    expect(page.locator("article > .notice")).to_contain_text("bank reported that it happened.")
    expect(page.get_by_text("You had already")).to_have_count(0)


@on_sqlite
def test_a_stopped_run_names_its_limit_and_a_resume_promises_nothing(desk, visit):
    run = desk.ask("refund", order="A1", amount=9999, options={"limits": Limits(calls=0)})
    page = visit("ops", f"/runs/{run.id}")
    expect(page.locator("#standing")).to_have_text("It stopped at its limit on calls.")
    page.goto(f"/console/runs/{desk.say('outage').id}")
    button(page, "Resume").click()
    expect(page.get_by_text("You resumed this run.")).not_to_have_class(re.compile("good"))


def test_a_colleagues_call_is_found_by_amount_person_or_id_and_released(desk, visit):
    call = pay(desk, "A1", "49.90")
    page = visit("sam", "?queue=decided")
    page.get_by_role("link", name="By anyone").click()
    for query in ("?queue=past&q=49.9", "?queue=past&principal=ANA"):
        page.goto("/console" + query)
        expect(page.locator("#rows .headline")).to_have_text(["Refund 49.90 for A1"])
    page.get_by_role("searchbox").fill(call)
    page.keyboard.press("Enter")
    expect(page.get_by_role("link", name="Record as undone")).to_be_visible()


@on_sqlite
def test_a_search_is_kept_through_signing_in_and_through_a_run(desk, browser):
    pay(desk, "A77")
    page = browser.new_page(base_url=desk.url)
    page.goto("/console/runs?q=A77")
    page.get_by_label("Token").fill(desk.token("ops"))
    page.keyboard.press("Enter")
    page.locator(".runs a").click()
    page.get_by_role("link", name="All runs").click()
    expect(page.get_by_role("searchbox")).to_have_value("A77")


@on_sqlite
def test_an_edit_is_checked_in_the_readers_language_and_back_shows_the_call(desk, visit):
    call = desk.refund("A1", 90)
    page = visit("sam", f"/calls/{call}/edit", locale="zh-CN")
    field, review = page.get_by_label("amount"), page.locator(".bar button.no")
    for typed, words in [("1,000", "不要加逗号"), ("¥900", "不要加逗号"), ("", "不要加逗号")]:
        field.fill(typed)
        with page.expect_navigation():
            review.click()
        expect(page.locator("#edit")).to_contain_text(words)
        expect(field).to_have_value(typed)
    field.fill("90.00")
    review.click()
    expect(page.locator("#edit")).not_to_contain_text("不要加逗号")
    expect(page.locator("article [role=alert]")).to_be_visible()
    field.fill("80")
    review.click()
    page.locator(".bar button.yes").click()
    desk.until_done(call)
    page.go_back()
    expect(page.locator("h1")).to_have_text("Refund 80 for A1")
    assert desk.paid == ["A1 80"]


@on_sqlite
def test_a_long_id_stays_inside_a_phones_bar(desk, visit):
    call = desk.refund("A1")
    desk.agent.sync.deny(call, by=desk.person(LONG_ID))
    desk.agent.sync.approve(done := desk.refund("A2"), by=desk.person(LONG_ID))
    desk.agent.sync.release(desk.until_done(done).id, by=desk.person(LONG_ID))
    page = visit("sam", f"/calls/{done}", **PHONE)
    words, onward = (page.locator(each).bounding_box() for each in ("#standing", "#onward"))
    bar = page.locator(".bar").bounding_box()
    assert bar["y"] <= words["y"] and words["y"] + words["height"] <= onward["y"]


def test_the_stop_switch_appears_on_an_open_page_with_who_and_why(desk, visit):
    desk.refund("A1")
    page = visit("sam")
    desk.agent.sync.disable("refund", by=desk.person("ops"), reason="bad prompt")
    expect(page.locator("#banner")).to_have_text(re.compile(r"refund \(ops: bad prompt\)"))


class TestAnotherApplication:
    @pytest.fixture
    def desk(self, tmp_path):
        @tool(effect="write", approver="support", editable={"seats", "cabin", "meal", "price"})
        def book(seats: int, cabin: Literal["economy", "business"], meal: bool, price: Decimal):
            """Book seats."""

        @tool(effect="write", approver="support", expires=timedelta(seconds=1))
        def hold(seat: str):
            """Hold a seat."""

        def give_back(ctx):
            if ctx.arguments["seat"] == "stuck":
                raise ToolError("It cannot be given back.")

        @tool(effect="write", undo=give_back)
        def reserve(seat: str):
            """Reserve a seat."""

        @tool(effect="write")
        def ticket(seat: str):
            """Issue a ticket."""
            raise ToolError("The airline is closed.")

        @tool(effect="write", approver="support", steps=[reserve, ticket])
        def travel(ctx: Context, seat: str):
            """Reserve a seat and issue its ticket."""
            ctx.step(reserve, seat=seat)
            ctx.step(ticket, seat=seat)

        agent = Agent(ScriptedModel(), [book, hold, travel], store=tmp_path / "runs.db")
        with serving(app_of(agent, tmp_path)) as url:
            yield Desk(url, agent, tmp_path, "shop0")

    def test_each_kind_of_value_has_its_own_field(self, desk, visit):
        given = {"seats": 2, "cabin": "economy", "meal": False, "price": "10"}
        call = desk.agent.sync.call("book", given, desk.person("ana"))
        page = visit("sam", f"/calls/{call.id}/edit")
        page.get_by_label("cabin").select_option("business")
        page.get_by_label("meal").select_option(label="Yes")
        page.get_by_label("seats").fill("2.5")
        button(page, "Review").click()
        expect(page.get_by_text("Write a whole number")).to_be_visible()
        page.get_by_label("seats").fill("3")
        page.reload()
        button(page, "Review").click()
        button(page, "Approve change").click()
        edited = given | {"seats": 3, "cabin": "business", "meal": True}
        assert desk.until_done(call.id).arguments == edited

    def test_an_expired_call_is_listed_until_it_is_asked_again(self, desk, visit):
        desk.agent.sync.call("hold", {"seat": "1A"}, desk.person("ana"))
        page = visit("sam")
        eventually(lambda: page.goto("/console?queue=expired") and page.locator("#rows a").count())
        first = page.locator("#rows li").get_attribute("id")
        page.locator("#rows a").click()
        with page.expect_navigation():
            button(page, "Ask again").click()
        page.get_by_role("link", name="Expired").first.click()
        expect(page.locator(f"#{first}")).to_have_count(0)

    def test_an_actions_steps_appear_beneath_it_with_what_was_undone(self, desk, visit):
        call = desk.agent.sync.call("travel", {"seat": "1A"}, desk.person("ana"))
        page = visit("sam", f"/calls/{call.id}")
        expect(page.get_by_text("Its steps may use reserve and ticket.")).to_be_visible()
        button(page, "Approve").click()
        steps = [re.compile(r"reserve · 1A\s+Undone"), re.compile(r"ticket · 1A\s+Failed")]
        expect(page.locator(".steps li")).to_have_text(steps)
        page.get_by_role("link", name="reserve").click()
        expect(page.locator("#history")).to_contain_text("Undo begun, with the rest of its action")

    def test_an_action_that_is_left_half_done_says_which_steps_stand(self, desk, visit):
        call = desk.agent.sync.call("travel", {"seat": "stuck"}, desk.person("ana"))
        desk.agent.sync.approve(call.id, by=desk.person("sam"))
        desk.agent.sync.resume(call.run_id)
        page = visit("sam", "/bulk?queue=in_doubt")
        expect(page.get_by_role("checkbox")).to_be_disabled()
        page.get_by_role("link", name="travel").click()
        expect(page.locator(".steps")).to_contain_text("It could not be undone")
        page.get_by_label("No", exact=True).check()
        button(page, "Settle").click()
        expect(page.locator("#standing")).to_contain_text(
            "not finished. These steps stand: reserve."
        )


@on_sqlite
def test_a_colleagues_edit_reaches_an_open_list_and_takes_no_typed_value(desk, visit):
    call = desk.refund("A1", 900)
    page = visit("fay", f"/calls/{call}/edit")
    page.get_by_label("amount").fill("833.33")
    desk.agent.sync.approve(call, by=desk.person("fin"), arguments={"amount": 840})
    expect(page.locator("#rows .headline")).to_have_text("Refund 840 for A1")
    expect(page.locator("#values")).to_contain_text("840")
    page.goto(page.url)
    expect(page.get_by_label("amount")).to_have_value("833.33")


def test_an_edit_leaves_out_what_was_left_out_and_a_later_read_hides_no_denial(tmp_path, browser):
    schema = {"properties": {"count": {"type": "integer"}, "insured": {"type": "boolean"}}}
    definition, shipped = {"name": "ship", "input_schema": {"type": "object"} | schema}, []
    rules = {"effect": "write", "approver": "support", "editable": {"count", "insured"}}
    ship = Tool.from_schema(definition, lambda ctx, given: shipped.append(given), **rules)
    look = tool(effect="read", name="look")(lambda: None)
    model = ScriptedModel(call("ship", count=9), call("look"), "Sorry.")
    agent = Agent(model, [ship, look], store=tmp_path / "runs.db")
    with serving(app_of(agent, tmp_path)) as url:
        desk, page = Desk(url, agent, tmp_path, "shop0"), browser.new_page()
        edited = agent.sync.call(ship, {"count": 1}, desk.person("ana"))
        page.goto(f"{url}/console/calls/{edited.id}/edit")
        page.locator("[name=token]").fill(desk.token("sam"))
        page.keyboard.press("Enter")
        page.get_by_label("count").fill("０2")
        button(page, "Review").click()
        page.locator(".bar .yes").click()
        assert eventually(lambda: shipped) == [{"count": 2}]

        denied = desk.say("Ship").pending[0].id
        agent.sync.deny(denied, by=desk.person("sam"))
        desk.until_done(denied)
        with closing(desk.client("ops")) as ops:
            assert f"Denied {desk.run_of(denied).id}" in ops.read(f"/runs/{desk.run_of(denied).id}")
