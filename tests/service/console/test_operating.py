"""The pages for a bad day: the stop switch, many decisions at once, undoing and the audit."""

import re
from datetime import timedelta

import httpx2

from support.console import Desk, app_of, words_of
from support.system import eventually, serving
from toolpost import Agent, Principal, ToolError, tool
from toolpost.basics.redact import prose
from toolpost.service import OPERATOR, create_app
from toolpost.testing import ScriptedModel


def test_a_switch_holds_an_approved_call_and_every_page_says_so(desk):
    call, ops, sam = desk.refund("A1"), desk.client("ops"), desk.client("sam")
    assert sam.submit("/console/switches", to="off").status_code == 403
    ops.submit("/console/switches", to="off", tool="refund", reason="bad deploy")
    assert "Switched off: refund" in ops.read("/runs")
    assert "Switched off: refund ( ops : bad deploy )" in sam.read("")
    to_a_customer = desk.client("ana").read("")
    assert "Switched off: Some actions" in to_a_customer and "bad deploy" not in to_a_customer
    assert "while its tool is switched off" in sam.read(f"/calls/{call}")
    assert "Everything is switched on" in words_of(
        ops.submit("/console/switches", to="on", tool="refund")
    )
    sam.submit(f"/console/calls/{call}/approve")
    desk.until_done(call)
    assert "Held by the stop switch" in sam.read(f"/calls/{call}")


def test_of_several_decisions_only_the_call_that_changed_is_missed(desk):
    ids = [desk.refund(f"A{number}") for number in range(4)]
    sam = desk.client("sam")
    shown = re.findall(r'value="(call_\S+ \d+)" checked', sam.get("/console/bulk?ticked=1").text)
    assert [each.split()[0] for each in shown] == ids
    desk.agent.sync.deny(ids[1], by=desk.person("sue"))
    answer = words_of(sam.submit("/console/bulk", choice="approve", calls=shown[:3]))
    assert "Decisions recorded: 2." in answer
    assert "Open each to see why. Refund 5 for A1" in answer
    eventually(lambda: sorted(desk.paid) == ["A0 5", "A2 5"])
    assert desk.run_of(ids[3]).status == "waiting"


def test_the_audit_is_read_and_downloaded_by_operators_alone(desk):
    call, ops = desk.refund("A1", card="4111111111111111"), desk.client("ops")
    assert "Refund 5 for A1" in ops.read("/audit?month=&tool=refund")
    assert "Refund 5 for A1" in ops.read("/audit?principal=ANA")
    assert "Refund 5 for A1" not in ops.read("/audit?principal=sam")
    assert "Refund 5 for A1" not in ops.read("/audit?happened=true")
    table = ops.get("/console/audit?csv=true").text
    assert (call in table, "4111" in table) == (True, False)
    assert desk.client("sam").get("/console/audit?csv=true").status_code == 403


def test_a_repeat_is_not_listed_as_a_second_refund(desk):
    desk.client("sam").submit(f"/console/calls/{(call := desk.refund('A1'))}/approve")
    desk.until_done(call)
    desk.ask("refund", order="A1", amount=5)
    listing = desk.client("ops").read("/runs")
    assert (listing.count("refund Done"), listing.count("refund Repeat")) == (1, 1)


def test_signing_in_keeps_the_search(desk):
    ops = desk.client("ops")
    ops.submit("/console/logout")
    wanted = ops.get("/console/runs?q=A1+x").url.params["next"]
    assert ops.submit("/console/login", token=desk.token("ops"), next=wanted).url.query == b"q=A1+x"


def test_a_preview_is_shown_a_call_is_undone_and_an_expired_one_is_asked_again(tmp_path):
    booked = []

    @tool(
        effect="write",
        approver="support",
        preview=lambda ctx: {"seats_left": 7},
        undo=lambda ctx: booked.clear(),
    )
    def book(seat: str):
        """Book a seat."""
        booked.append(seat)

    @tool(effect="write", approver="support", expires=timedelta(seconds=2))
    def hold(seat: str):
        """Hold a seat."""

    agent = Agent(ScriptedModel(), [book, hold], store=tmp_path / "runs.db")
    with serving(app_of(agent, tmp_path)) as url:
        desk = Desk(url, agent, tmp_path, "shop0")
        sam = desk.client("sam")
        call, late = (
            agent.sync.call(each, {"seat": "1A"}, principal=desk.person("ana"))
            for each in ("book", "hold")
        )
        assert "What it would change seats_left 7" in sam.read(f"/calls/{call.id}")
        sam.submit(f"/console/calls/{call.id}/approve")
        eventually(lambda: "Undo this" in sam.read(f"/calls/{call.id}/undo"))
        sam.submit(f"/console/calls/{call.id}/undo", words="wrong day")
        eventually(lambda: "and then undone" in sam.read(f"/calls/{call.id}"))
        assert (booked, "Undone" in desk.client("ops").read(f"/runs/{call.run_id}")) == ([], True)

        eventually(lambda: "Ask again" in sam.read(f"/calls/{late.id}"))
        again = sam.submit(f"/console/calls/{late.id}/reopen")
        assert (again.status_code, late.id in again.url.path) == (200, False)


def test_new_emoji_and_narrow_spaces_are_shown_and_a_direction_override_is_not():
    assert prose("\U0001fae9 1\u202f000 \u202e") == "\U0001fae9 1\u202f000 \\u202e"
    wales = "\U0001f3f4" + "".join(chr(0xE0000 + ord(letter)) for letter in "gbwls\x7f")
    hidden = wales.replace("\U000e0077", "\U000e0078")
    assert (prose(f"a{wales}b"), "\\udb40" in prose(hidden)) == (f"a{wales}b", True)


def test_staff_read_notes_reasons_and_labels_and_a_customer_with_a_scope_does_not(tmp_path):
    def blocked(ctx):
        if ctx.arguments["n"] == 13:
            raise ToolError("Not today.", note="fraud list")
        return True

    @tool(effect="write", check=blocked, approver=lambda ctx: "support")
    def pay(n: int) -> str:
        """Pay."""
        return "Paid."

    ana, sam = Principal("ana", {"orders:refund"}), Principal("sam", {"support"})
    ops, agent = Principal("ops", {OPERATOR}), Agent(None, [pay], store=tmp_path / "runs.db")
    refused = agent.sync.call(pay, {"n": 13}, ana, labels={"risk": "high"})
    approved, _ = (agent.sync.call(pay, {"n": n}, ana) for n in (1, 2))
    agent.sync.approve(approved.id, by=sam, reason="knows the boss")
    agent.sync.disable(by="li", reason="lost 40k")
    people = {each.id: each for each in (ana, sam, ops)}
    app = create_app(agent, authenticate=lambda request: people[request.headers["x-who"]])
    with serving(app) as url:

        def seen_by(name):
            paths = ("", f"/runs/{refused.run_id}", f"/calls/{approved.id}")
            pages = [httpx2.get(f"{url}/console{path}", headers={"x-who": name}) for path in paths]
            secrets = ("fraud list", "risk=high", "knows the boss", "lost 40k")
            return [any(words in page.text for page in pages) for words in secrets]

        assert seen_by("ops") == [True] * 4
        assert seen_by("sam") == [False, False, True, True]
        assert seen_by("ana") == [False] * 4


def test_the_audits_form_keeps_every_filter_for_the_download(desk):
    page = desk.client("ops").get("/console/audit?label=a%3Db&effect=write&status=done").text
    assert 'name="label" value="a=b"' in page
    assert "<option selected>write" in page and 'name="status" value="done"' in page


def test_a_search_outlasts_a_cancel_and_any_own_address_outlasts_signing_in(desk):
    run, ops = desk.run_of(desk.refund("A1")).id, desk.client("ops")
    assert ops.submit(f"/console/runs/{run}/cancel?q=A1").url.query == b"q=A1"
    assert f'{run}?q=A1"' in ops.get(f"/console/runs/{run}/conversation?q=A1").text
    for wanted, is_kept in (("/chat/%E9%80%80", 1), ("/runs?q=a@b.com", 1), ("/%2e%2e/x", 0)):
        landed = ops.submit("/console/login", token=desk.token("ops"), next=wanted).url
        assert landed.raw_path.decode() == "/console" + wanted * is_kept


def test_a_customer_does_not_read_why_staff_released_a_call(desk):
    desk.client("sam").submit(f"/console/calls/{(call := desk.refund('A1'))}/approve")
    desk.until_done(call)
    desk.agent.sync.release(call, by=desk.person("sam"), reason="suspected fraud")
    pages = [desk.client(name).read(f"/calls/{call}") for name in ("sam", "ana")]
    assert ["suspected fraud" in page for page in pages] == [True, False]


def test_asking_again_shows_nothing_new_of_a_call_that_goes_to_another_scope(tmp_path):
    scopes = iter(["support", "legal"])
    rules = {"approver": lambda ctx: next(scopes), "expires": timedelta(seconds=0.1)}

    @tool(effect="write", preview=lambda ctx: "for its approver", **rules)
    def pay() -> None: ...

    agent = Agent(None, [pay], store=tmp_path / "runs.db")
    call = agent.sync.call(pay, {}, Principal("ana"))
    eventually(lambda: agent.sync.resume(call.run_id).calls[0].status == "expired")
    app = create_app(agent, authenticate=lambda request: Principal("sam", {"support"}))
    with serving(app) as url:
        again = httpx2.post(f"{url}/calls/{call.id}/reopen").json()
    assert (again["approver"], again["preview"]) == ("legal", None)


def test_a_message_that_is_too_long_is_kept_and_its_writer_is_told_why(desk):
    text = "word " * 20_001
    page = desk.client("ana").submit("/console/chat/long", key="k", message=text).text
    assert "the message is too long" in page and text.strip() in page
    assert not desk.agent.sync.runs(principal=desk.person("ana"))


def test_the_audit_names_who_denied(desk):
    desk.agent.sync.deny(desk.refund("A1"), by=desk.person("sam"))
    assert "Denied by sam." in desk.client("ops").read("/audit")
