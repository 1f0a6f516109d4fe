"""The console in Chromium, on SQLite and on PostgreSQL with a worker."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from support.browser import PHONE, button
from support.console import Desk, app_of
from support.deploys import Versions
from support.provider import error
from support.system import eventually, npm_packages, serving
from support.wire import calls
from toolpost import Agent, Limits

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script>茶\u202e'
NESTED = {"to": {"city": "杭州", "lines": [{"sku": "X" * 90, "gift": {"wrap": {"in": [True]}}}]}}

on_sqlite = pytest.mark.parametrize("served", ["sqlite"], indirect=True)


def centre(locator):
    expect(locator).to_be_enabled()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def places(page):
    """Where everything that can be pressed is."""
    script = "all => all.map(each => [each.href, JSON.stringify(each.getBoundingClientRect())])"
    return page.locator("#rows a, .bar button, .bar .button").evaluate_all(script)


def hear_news(page):
    page.evaluate("look()")


@pytest.mark.slow
def test_tapping_again_and_again_decides_one_call_once(desk, visit):
    first, second = desk.refund("A1"), desk.refund("A2")
    page = visit("sam", f"/calls/{first}", **PHONE)
    spot = centre(button(page, "Approve"))
    page.touchscreen.tap(*spot)
    page.touchscreen.tap(*spot)
    expect(page.get_by_text("You approved: Refund 5 for A1")).to_be_visible()
    page.wait_for_timeout(600)
    page.touchscreen.tap(*spot)
    desk.until_done(first)
    page.reload()
    expect(page.get_by_text("You approved")).to_have_count(0)

    page.clock.install()
    page.clock.pause_at(page.evaluate("Date.now()") / 1000 + 60)
    page.get_by_role("link", name="Next").tap()
    expect(page.get_by_role("heading", name="Refund 5 for A2")).to_be_visible()
    page.wait_for_load_state()
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    page.touchscreen.tap(*spot)  # as the second half of a tap that opened this page
    page.wait_for_timeout(200)
    assert (sent, desk.paid, desk.run_of(second).status) == ([], ["A1 5"], "waiting")


@pytest.mark.slow
def test_nothing_moves_when_someone_else_decides_and_the_loser_is_told(desk, visit):
    first, second, _ = desk.refund("A1"), desk.refund("A2"), desk.refund("A3")
    slow = visit("sam", f"/calls/{first}", has_touch=True)
    quick = visit("sue", f"/calls/{first}")
    spot, before = centre(button(slow, "Approve")), places(slow)
    button(quick, "Deny").click()
    expect(quick.get_by_text("You denied: Refund 5 for A1")).to_be_visible()
    desk.agent.sync.deny(second, by=desk.person("sue"))
    newest = desk.refund("A4")
    expect(slow.locator(f"#row-{newest}")).to_be_visible()
    expect(slow.locator(f"#row-{second}")).to_contain_text("Off this list")
    expect(slow.locator(".bar")).to_contain_text("Denied by sue.")
    expect(button(slow, "Approve")).to_be_disabled()
    assert [place for place in places(slow) if newest not in (place[0] or "")] == before
    slow.touchscreen.tap(*spot)

    slow.route(re.compile("/console"), _unless_polling)
    slow.goto(f"/console/calls/{newest}")
    desk.agent.sync.deny(newest, by=desk.person("sue"))
    button(slow, "Approve").tap()
    expect(slow.locator("main [role=alert]")).to_have_text(
        re.compile(r"Your decision was not recorded\.\s+Denied by sue\.")
    )
    assert desk.paid == []


def _unless_polling(route):
    if "x-toolpost-poll" in route.request.headers:
        route.abort()
    else:
        route.continue_()


@pytest.mark.slow
def test_a_tab_does_not_act_as_whoever_signed_in_later(desk, visit):
    call = desk.refund("A1")
    old = visit("sam", f"/calls/{call}")
    watching = old.context.new_page()
    old.route(re.compile("/console"), _unless_polling)
    watching.goto(f"/console/calls/{call}")
    new = old.context.new_page()
    new.goto("/console/login")
    new.get_by_label("Token").fill(desk.token("sue"))
    new.keyboard.press("Enter")
    expect(new.locator(".who")).to_contain_text("sue")
    hear_news(watching)
    expect(watching.get_by_text("or someone else has signed in")).to_be_in_viewport()
    expect(button(watching, "Approve")).to_be_disabled()
    button(old, "Approve").click()
    expect(old.get_by_role("heading", name="Someone else is signed in now")).to_be_visible()
    assert desk.run_of(call).pending[0].status == "waiting"


@pytest.mark.slow
def test_a_long_queue_is_cleared_by_keyboard_and_keeps_drafts_and_its_place(desk, visit):
    arguments = ({"order": f"A{number}", "amount": 1} for number in range(62))
    ids = [desk.agent.sync.call("refund", each, desk.person("ana")).id for each in arguments]
    page = visit("sam", f"/calls/{ids[27]}")
    page.keyboard.press("d")
    page.keyboard.type("还在核对")
    page.keyboard.press("Escape")
    page.keyboard.press("j")
    for number, keys in ((28, "a"), (29, "dtoo late"), (30, "a")):
        expect(page.locator("h1")).to_have_text(f"Refund 1 for A{number}")
        expect(button(page, "Approve")).to_have_attribute("aria-disabled", "false")
        scrolled = page.locator("[data-keep-scroll]").evaluate("list => list.scrollTop")
        page.keyboard.type(keys)
        page.keyboard.press("Enter")
        expect(page.locator("#onward")).to_be_focused()
        page.wait_for_load_state()
        assert page.locator("[data-keep-scroll]").evaluate("list => list.scrollTop") == scrolled
        assert number != 28 or scrolled > 0
        page.keyboard.press("Enter")
    assert desk.until_done(ids[29]).result.endswith("Reason: too late")
    eventually(lambda: sorted(desk.paid) == ["A28 1", "A30 1"])

    page.get_by_role("link", name="By me").click()
    expect(page.locator("#rows .headline")).to_have_text(
        [re.compile(n) for n in ("30", "29", "28")]
    )
    page.goto(f"/console/calls/{ids[27]}")
    expect(page.get_by_label("Reason")).to_have_value("还在核对")
    page.get_by_role("searchbox").fill("a61")
    page.keyboard.press("Enter")
    expect(page.locator("#rows .headline")).to_have_text(["Refund 1 for A61"])


@pytest.mark.slow
def test_an_edit_shows_its_change_and_may_hand_the_call_to_another_team(desk, visit):
    call = desk.refund("A1", 500)
    page = visit("fay", f"/calls/{call}")
    expect(page.locator("article")).to_contain_text("It needs 2 approvals")
    expect(page.locator(".quota")).to_contain_text("0 is used, and this adds 500.")
    page.keyboard.press("e")
    page.get_by_label("amount").fill("5000")
    button(page, "Review").click()
    expect(page.get_by_text("nothing costs that much")).to_be_visible()
    page.get_by_label("amount").fill("５０")
    button(page, "Review").click()
    expect(page.locator("del")).to_have_text("500")
    expect(page.locator("ins")).to_have_text("50")
    button(page, "Approve change").click()
    expect(page.get_by_text("You changed it to: Refund 50 for A1")).to_be_visible()
    expect(page.locator("#standing")).to_contain_text("waits for someone in support")
    with closing(desk.client("sam")) as sam:
        assert "Changed by fay: amount 500 → 50" in sam.read(f"/calls/{call}")
        sam.submit(f"/console/calls/{call}/approve", version=2)
    desk.until_done(call)
    assert desk.paid == ["A1 50"]


@pytest.mark.slow
def test_an_operator_settles_reads_a_timeline_resumes_and_cancels(desk, visit):
    waiting, lost = desk.refund("A1"), desk.ask("courier", order="B7")
    page = visit("ops")
    page.get_by_role("link", name="In doubt").click()
    page.get_by_role("link", name="B7").click()
    expect(page.get_by_text("The connection to the other system was lost")).to_be_visible()
    page.get_by_label("It happened").check()
    button(page, "Settle").click()
    expect(page.get_by_text("You settled: courier · B7")).to_be_visible()
    desk.until_done(lost.pending[0].id)
    page.get_by_role("link", name="Open run").click()
    expect(page.locator(".timeline")).to_contain_text(
        re.compile(r"\d\d:\d\d:\d\d\s*Settled as happened by ops")
    )
    expect(page.get_by_text("Times are in Asia/Shanghai.")).to_be_visible()

    failed = desk.say("outage")
    stopped = desk.ask("refund", order="A2", amount=9999, options={"limits": Limits(rounds=1)})
    assert (failed.status, stopped.status) == ("failed", "stopped")
    (desk.folder / "repaired").touch()
    for run in (failed, stopped):
        page.goto(f"/console/runs/{run.id}")
        button(page, "Resume").click()
        expect(page.get_by_text("You resumed this run.")).to_be_visible()
        eventually(lambda run=run: desk.agent.sync.get(run.id).status == "done")
    (desk.folder / "repaired").unlink()

    page.goto(f"/console/runs/{desk.run_of(waiting).id}")
    page.get_by_role("link", name="Cancel run").click()
    expect(page.get_by_text("Refund 5 for A1")).to_be_visible()
    assert desk.run_of(waiting).status == "waiting"
    button(page, "Yes, cancel it").click()
    expect(page.get_by_text("You cancelled this run.")).to_be_visible()
    assert desk.run_of(waiting).status == "cancelled"


@pytest.mark.slow
def test_a_chat_asks_for_approval_in_place_and_goes_on(desk, visit):
    page = visit("ana", "/chat")
    page.get_by_label("Message").fill(f'{MARKUP}\n{{"tool": "notify", "text": "<b>hi</b>"}}')
    page.keyboard.press("Enter")
    expect(page.locator(".ask")).to_contain_text("<b>hi</b>")
    expect(page.locator(".said.user")).to_contain_text("</script>茶\\u202e")
    assert page.locator("main img, main script, main b").count() == 0
    page.get_by_label("Message").fill("half a thought")
    button(page, "Approve").click()
    expect(page.get_by_text("All done.")).to_be_visible()
    expect(page.locator(".ask")).to_contain_text("Approved by ana.")
    expect(page.get_by_label("Message")).to_have_value("half a thought")
    button(page, "Send").click()
    expect(page.get_by_text("Hello.")).to_be_visible()
    expect(page.get_by_label("Message")).to_have_value("")


@on_sqlite
@pytest.mark.slow
def test_a_request_that_hangs_raises_a_warning_in_sight(desk, visit):
    page = visit("sam", f"/calls/{desk.refund('A1', more=NESTED)}", **PHONE)
    page.locator(".reading").evaluate("pane => pane.scrollTo(0, 9999)")
    hung = []
    page.route(re.compile("/console"), lambda route: hung.append(route))
    expect(page.get_by_text("No connection")).to_be_in_viewport()
    page.unroute_all(behavior="ignoreErrors")
    hear_news(page)
    expect(page.get_by_text("No connection")).to_be_hidden()


@on_sqlite
@pytest.mark.parametrize(
    "options", [{}, PHONE | {"color_scheme": "dark", "locale": "zh-CN"}], ids=["desk", "phone"]
)
@pytest.mark.slow
def test_pages_fit_the_screen_and_axe_finds_nothing_serious(desk, visit, options):
    axe = (npm_packages("axe-core@4.14.1") / "node_modules/axe-core/axe.min.js").read_text()
    call = desk.refund("A1", 500, words=MARKUP * 40, more=NESTED | {MARKUP: MARKUP})
    doubt = desk.ask("courier", order="B7")
    own = desk.ask("notify", text="hi", options={"conversation": "c"})
    paths = {
        "fay": ["", f"/calls/{call}", f"/calls/{call}/edit", "/login", "/calls/absent"],
        "ops": [
            f"/calls/{doubt.pending[0].id}",
            "/runs?status=waiting",
            f"/runs/{doubt.id}",
            "/costs",
        ],
        "ana": ["/chat/c", f"/runs/{own.id}/cancel"],
    }
    findings = []
    for id, some in paths.items():
        page = visit(id, **options)
        for path in some:
            page.goto("/console" + path)
            page.evaluate(axe)
            found = page.evaluate("axe.run({resultTypes: ['violations']})")["violations"]
            findings += [
                (path, each["id"], each["nodes"][0]["html"])
                for each in found
                if each["impact"] in ("serious", "critical")
            ]
            wide = "all => all.filter(each => each.scrollWidth > each.clientWidth).length"
            assert page.locator("html, .top, div.scroll, main").evaluate_all(wide) == 0, path
            assert page.locator("main img, main script").count() == 0
        assert page.locator("html").get_attribute("lang") == ("zh-Hans" if options else "en")
    assert findings == []


@pytest.mark.slow
@on_sqlite
def test_typing_never_becomes_a_command_when_a_colleague_decides_first(desk, visit):
    first, second = desk.refund("A1"), desk.refund("A2")
    page = visit("sam", f"/calls/{first}")
    page.keyboard.press("d")
    page.keyboard.type("The customer ")
    desk.agent.sync.approve(first, by=desk.person("sue"))
    expect(page.get_by_text("Approved by sue.")).to_be_visible()
    page.keyboard.type("just wants a photo", delay=60)
    expect(page.get_by_label("Reason")).to_have_value("The customer just wants a photo")

    page.keyboard.press("Escape")  # so that the same words miss the field
    page.keyboard.type("just wants a photo, as a rule\n", delay=120)
    page.wait_for_timeout(500)
    assert desk.run_of(second).calls[0].status == "waiting"


@pytest.mark.slow
@on_sqlite
@pytest.mark.parametrize(
    ("asked", "edited", "words", "status"),
    [(900, 200, "last approval", "done"), (200, 900, "then need 1 more", "waiting")],
)
def test_the_review_of_an_edit_states_the_rule_for_the_new_values(
    desk, visit, asked, edited, words, status
):
    call = desk.refund("A1", asked)
    page = visit("fin", f"/calls/{call}/edit")
    page.get_by_label("amount").fill(str(edited))
    button(page, "Review").click()
    expect(page.locator(".standing")).to_contain_text(words)
    button(page, "Approve change").click()
    eventually(lambda: (now := desk.run_of(call).calls[0]).edited_by and now.status == status)


@pytest.mark.slow
@on_sqlite
def test_an_edit_is_reviewed_again_if_its_click_would_do_more_than_the_review_said(desk, visit):
    call = desk.refund("A1", 200)
    page = visit("fin", f"/calls/{call}/edit")
    page.get_by_label("amount").fill("900")
    button(page, "Review").click()
    expect(page.locator(".standing")).to_contain_text("then need 1 more")
    # One approval is now enough, as it would be if the rule had changed since the review.
    page.locator("[name='argument.amount']").evaluate("field => field.value = '300'")
    with page.expect_navigation():
        button(page, "Approve change").click()
    assert desk.run_of(call).calls[0].status == "waiting"
    expect(page.locator(".standing")).to_contain_text("last approval")


@pytest.mark.slow
@on_sqlite
def test_the_field_of_a_denial_says_that_the_customer_may_read_it(desk, visit):
    page = visit("sam", f"/calls/{desk.refund('A1')}")
    hint = page.get_by_label("Reason").get_attribute("placeholder")
    assert "the customer may read it" in hint


@pytest.mark.slow
@on_sqlite
def test_a_reason_that_is_typed_before_an_approval_is_kept_for_staff(desk, visit):
    call = desk.refund("A1")
    page = visit("sam", f"/calls/{call}")
    page.get_by_label("Reason").fill("Saw the photo")
    button(page, "Approve").click()
    expect(page.locator("#history")).to_contain_text("Saw the photo")
    assert desk.until_done(call).status == "done"
    assert "Saw the photo" not in desk.client("ana").read(f"/calls/{call}")


@pytest.mark.slow
def test_resuming_a_failed_turn_asks_about_a_write_that_may_have_been_withdrawn(
    browser, provider, tmp_path
):
    refunds = Versions(str(tmp_path / "runs.db"))
    provider.script(error(400), "Fine.", calls(("refund", {"order": "A1"})), "Done.")
    agent = Agent(provider.model(), [refunds.tool(confirm=False)], store=refunds.store)
    with serving(app_of(agent, tmp_path)) as url:
        desk, context = Desk(url, agent, tmp_path, "shop0"), browser.new_context()
        failed = desk.say("Refund A1", conversation="c")
        desk.say("Never mind", conversation="c")
        with closing(desk.client("ops")) as client:
            cookie = {"name": "toolpost_session", "value": client.cookies["toolpost_session"]}
        context.add_cookies([cookie | {"domain": "127.0.0.1", "path": "/console"}])
        page = context.new_page()
        page.goto(f"{url}/console/runs/{failed.id}")
        button(page, "Resume").click()
        eventually(lambda: agent.sync.get(failed.id).status in ("waiting", "done"))
        assert refunds.paid == []
        page.goto(f"{url}/console/calls/{agent.sync.get(failed.id).pending[0].id}")
        assert "Check that it is still wanted." in page.locator("article").inner_text()


@pytest.mark.slow
@on_sqlite
def test_a_failed_run_can_be_cancelled(desk, visit):
    run = desk.say("outage")
    page = visit("ops", f"/runs/{run.id}")
    page.get_by_role("link", name="Cancel").click()
    page.get_by_role("button", name="Cancel").click()
    eventually(lambda: desk.agent.sync.get(run.id).status == "cancelled")
