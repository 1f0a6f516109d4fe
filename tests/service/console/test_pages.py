"""What the pages say, and to whom."""

import json
import re
import time
from decimal import Decimal

import httpx2
import pytest

from apps.refunds import make_agent
from support.console import app_of, words_of
from support.system import eventually, serving, toolpost
from toolpost import Limits, Principal
from toolpost.journal.runs.read import load_state
from toolpost.runtime.agent import engine_of

on_sqlite = pytest.mark.parametrize("served", ["sqlite"], indirect=True)


def store_of(desk):
    database = engine_of(desk.agent).database
    return getattr(database, "url", database.name)


def test_signing_out_ends_that_session_on_every_server(desk):
    second = app_of(make_agent(desk.folder, store_of(desk)), desk.folder)
    with serving(second) as url:
        sam, elsewhere = desk.client("sam"), desk.client("sam")

        def status(cookie):
            return httpx2.get(f"{url}/console", cookies={"toolpost_session": cookie}).status_code

        ended, kept = (client.cookies["toolpost_session"] for client in (sam, elsewhere))
        assert status(ended) == 200
        sam.submit("/console/logout")
        other_name = desk.client("ops").cookies["toolpost_session"].partition(".")[0]
        forged = f"{other_name}.{kept.partition('.')[2]}"
        assert [status(cookie) for cookie in (ended, kept, forged, "x.y")] == [303, 200, 303, 303]


@on_sqlite
def test_a_link_survives_signing_in_and_forms_need_their_token(desk):
    path = f"/console/calls/{desk.refund('A1')}"
    sam = desk.client("sam")
    assert sam.post(f"{path}/approve").status_code == 403
    form, foreign = {"csrf": sam.cookies["toolpost_csrf"]}, {"sec-fetch-site": "same-site"}
    assert sam.post(f"{path}/approve", data=form, headers=foreign).status_code == 403
    sam.submit("/console/logout")
    assert "was not recorded" in words_of(sam.submit(f"{path}/approve"))
    login = sam.get(path)
    assert "default-src 'none'" in login.headers["content-security-policy"]
    for way_back, reached in ((login.url.params["next"], path), ("/../x//y", "/console")):
        assert (
            sam.submit("/console/login", token=desk.token("sam"), next=way_back).url.path == reached
        )
    assert desk.paid == []


def test_a_second_decision_never_claims_success(desk):
    call, doubt = desk.refund("A1"), desk.ask("courier", order="B7").pending[0].id
    sam, sue, ops = map(desk.client, ("sam", "sue", "ops"))
    deny, settle = f"/console/calls/{call}/deny", f"/console/calls/{doubt}/settle"
    assert "changed after it was shown" in words_of(sam.submit(deny, version=7))
    assert "You denied: Refund 5 for A1" in words_of(sam.submit(deny, version=1))
    assert "You had already decided" in words_of(sam.submit(deny, version=1))
    assert "not recorded. Denied by sam." in words_of(sue.submit(deny, version=1))
    assert "not recorded" in words_of(ops.submit(settle))
    assert "You settled" in words_of(ops.submit(settle, happened="false"))
    assert "had already been recorded" in words_of(ops.submit(settle, happened="false"))
    assert "the recorded outcome was wrong" in words_of(ops.submit(settle, happened="true"))


def test_two_approvals_a_repeat_a_release_and_a_deferred_call(desk):
    call = desk.refund("A1", 500)
    fay, fin, ops = map(desk.client, ("fay", "fin", "ops"))
    first = fay.submit(f"/console/calls/{call}/approve")
    assert "Approved by fay. It needs 1 more approval." in words_of(first)
    assert "/approve" not in first.text
    fin.submit(f"/console/calls/{call}/approve")
    desk.until_done(call)
    repeat = desk.ask("refund", order="A1", amount=500)
    for path in (f"/runs/{repeat.id}", f"/calls/{repeat.calls[0].id}"):
        assert f'href="/console/calls/{call}"' in ops.get("/console" + path).text
    assert re.search(
        "Approved by fay .* Approved by fin", ops.read(f"/runs/{desk.run_of(call).id}")
    )
    assert "It was undone" in fay.read(f"/calls/{call}/release")
    fay.submit(f"/console/calls/{call}/release", words="charged back")
    assert "Recorded as undone by fay charged back" in ops.read(f"/calls/{call}")

    payout = desk.ask("payout", order="P9").pending[0].id
    assert "payout · P9" in ops.read("?queue=deferred")
    ops.submit(f"/console/calls/{payout}/complete", happened="true", words="sent today")
    assert desk.until_done(payout).result == "sent today"


def test_customers_see_no_raw_error_and_sensitive_values_stay_with_the_decider(desk):
    failed, doubt = desk.say("outage"), desk.ask("courier", order="B7")
    ana, ops, sam = map(desk.client, ("ana", "ops", "sam"))
    for path in (f"/runs/{failed.id}", f"/runs/{doubt.id}", f"/calls/{doubt.pending[0].id}"):
        assert re.search("provider.internal|ConnectionError", ops.read(path))
        assert not re.search(r"\.internal|127\.0\.0\.1|Error", ana.read(path))
    assert "There is nothing here" in sam.read(f"/runs/{failed.id}")

    call = desk.refund("A1", card="62220202")
    assert "62220202" in sam.read(f"/calls/{call}")
    run = desk.run_of(call).id
    for path in ("", "/runs", f"/calls/{call}", f"/runs/{run}", f"/runs/{run}/conversation"):
        assert "62220202" not in ops.get("/console" + path).text
    assert [call in sam.get(f"/console?q={text}").text for text in ("A1", "62220202")] == [
        True,
        False,
    ]


@on_sqlite
def test_a_conversation_is_read_whole_from_its_start(desk):
    run = desk.say("The beginning " + "long " * 2000 + "and its end")
    for number in range(5):
        run = desk.say(f"Message {number}", after=run)
    call = desk.refund("A1", options={"after": run})
    sam = desk.client("sam")
    assert "Read from the start (3 earlier turns)" in sam.read(f"/calls/{call}")
    whole = sam.read(f"/calls/{call}/conversation")
    assert re.search("The beginning .* Show the other .* and its end .* Message 4", whole)
    desk.agent.sync.deny(call, by=desk.person("sue"))
    assert "The beginning" not in sam.read(f"/calls/{call}/conversation")


def test_an_approver_is_not_shown_a_message_that_was_edited_away(desk):
    first = desk.say("The beginning")
    retracted = desk.say("A slip of the tongue", after=first)
    call = desk.refund("A1", options={"after": first})
    for path in (f"/calls/{call}", f"/calls/{call}/conversation"):
        page = desk.client("sam").read(path)
        assert "The beginning" in page
        assert "A slip" not in page
    assert "A slip" in desk.client("ana").read(f"/runs/{retracted.id}/conversation")


@on_sqlite
def test_a_chat_form_that_is_used_again_sends_only_new_words(desk):
    ana = desk.client("ana")

    def say(message):
        assert ana.submit("/console/chat/c", key="k", message=message).status_code == 200
        eventually(lambda: not desk.agent.sync.runs("running"))

    for message in ("First words", "First words", "Second words"):
        say(message)
    page = ana.read("/runs")
    assert (page.count("First words"), page.count("Second words")) == (1, 1)


@on_sqlite
def test_a_resume_by_the_owner_drops_a_scope_that_they_have_lost(desk):
    run = desk.agent.sync.run("outage", principal=Principal("ana", {"refund"}, desk.tenant))
    ana, path = desk.client("ana"), f"/console/runs/{run.id}"
    head = re.search(r'name="head" value="(\d+)"', ana.get(path).text)[1]
    ana.submit(f"{path}/resume", head=head)
    resumed = engine_of(desk.agent).database.read_now(lambda t: load_state(t, run.id))
    assert not resumed.scopes


@on_sqlite
def test_filters_released_addresses_and_bad_input(desk):
    old, new = desk.say("First"), desk.ask("notify", text="hi")
    expired = desk.refund("A1", options={"limits": Limits(approval_seconds=1)})
    ops = desk.client("ops")

    def listed(query):
        text = ops.get(f"/console/runs?{query}").text
        return [run.id in text for run in (old, new)]

    today = time.strftime("%Y-%m-%d", time.gmtime(old.created.timestamp()))
    assert listed("status=done&principal=ana") == listed(f"before={new.id}") == [True, False]
    assert listed("tool=notify") == [False, True]
    assert listed(f"since={today}&until=9999-12-30") == [True, True]
    assert listed("until=2001-01-01") == listed("q=%00&start=%00&tool=%00") == [False, False]
    assert ops.get(f"/console/runs?q={old.id}").url.path == f"/console/runs/{old.id}"
    assert "That date cannot be read" in ops.read("?since=yesterday")
    assert "Its time ran out" in desk.client("sam").read(f"/calls/{expired}")
    for path in ("?did=approve", "?queue=x&start=y", "/costs?days=1", "/chat/%E8%8C%B6/x"):
        assert ops.get("/console" + path).status_code == 200
    ops.cookies["toolpost_zone"] = "../../nowhere"
    assert "Times are in UTC." in ops.read("/runs")


def test_costs_are_those_of_the_command_and_unknown_is_not_zero(desk):
    unpriced = make_agent(desk.folder, store_of(desk), price=None)
    unpriced.sync.run("Hi", principal=desk.person("sue"))
    assert "Total Unknown Model cost Unknown" in desk.client("sue").read("/costs")

    make_agent(desk.folder, store_of(desk), name="other").sync.run(
        "Hi", principal=desk.person("ana")
    )
    call = desk.refund("A1")
    desk.agent.sync.approve(call, by=desk.person("sam"))
    desk.until_done(call)
    flags = ("--store", store_of(desk), "--tenant", desk.tenant, "--agent", "refunds", "--json")
    rows = json.loads(toolpost("costs", *flags).stdout)
    expected = sum(Decimal(row["model_cost"] or 0) + Decimal(row["tool_cost"]) for row in rows)
    page = desk.client("ops").get("/console/costs")
    assert Decimal(re.search(r'<data value="(.*?)"', page.text)[1]) == expected
    assert "1 model request has no known price" in words_of(page)
