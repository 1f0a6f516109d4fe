"""Calls over HTTP with no model, and the decisions that many customers need."""

import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import httpx2
import pytest

from apps.payouts import ledger_of, make_agent
from support.shop import Shop
from support.system import eventually
from toolpost import Agent, Context, tool

JSON = {"authorization": "Bearer ana-token", "content-type": "application/json"}


@pytest.fixture
def service(store, serve_shops):
    return serve_shops(make_agent(store))


def refund(service, amount, order="A1", who="ana"):
    body = {"tool": "refund", "arguments": {"order": order, "amount": amount}}
    return service(who, "POST", "/calls", body, idempotency_key=order)


def decide(service, who, call, action, **body):
    return service(who, "POST", f"/calls/{call['id']}/{action}", body)


def paid(tenant="acme"):
    return [(order, amount) for order, amount, _ in ledger_of(tenant)]


def test_one_key_is_one_call_however_often_it_is_sent(service):
    call = refund(service, 5).json()
    assert (call["status"], call["summary"]) == ("waiting", "Refund 5 for A1")
    assert service("li", "GET", f"/calls/{call['id']}").json() == call
    assert refund(service, 6).status_code == 409
    decide(service, "li", call, "approve")
    with ThreadPoolExecutor() as pool:
        again = list(pool.map(lambda _: refund(service, 5).json(), range(4)))
    assert {(each["id"], each["result"]) for each in again} == {(call["id"], "paid")}
    assert paid() == [("A1", 5)]


def test_an_edit_goes_the_whole_way_and_a_stale_decision_is_refused(service):
    call = refund(service, 500).json()
    assert (call["approver"], call["approvals"], call["editable"]) == ("finance", 2, ["amount"])
    for bad in ({"order": "A2"}, {"amount": -1}, {"amount": "many"}):
        assert decide(service, "boss", call, "approve", arguments=bad).status_code == 422
    edited = decide(service, "boss", call, "approve", arguments={"amount": 450}).json()
    assert (edited["status"], edited["approved_by"]) == ("waiting", ["boss"])
    assert edited["original_arguments"]["amount"] == "500"
    for action in ("approve", "deny"):
        assert decide(service, "operator", call, action, version=call["version"]).status_code == 409
    # The operator's token decides for whichever scope a hook names. Other operators need it.
    assert decide(service, "ops", call, "approve").status_code == 403
    assert decide(service, "operator", call, "approve", version=edited["version"]).is_success
    assert refund(service, 500).json()["status"] == "done"
    assert paid() == [("A1", 450)]


def test_a_release_frees_the_key_and_the_quota(store, serve_shops):
    service = serve_shops(make_agent(store, confirm=False))
    call = refund(service, "700.10").json()
    refund(service, 1, who="globex-ana")
    refused = refund(service, "0.01", "A2").json()
    assert (refused["status"], "'refunds' is 700.1" in refused["result"]) == ("refused", True)

    def used(who, query=""):
        page = service(who, "GET", f"/quotas{query}").json()
        return [(total["tenant"], total["used"]) for total in page["quotas"]], page["next"]

    assert used("ops") == used("operator", "?tenant=acme") == ([("acme", "700.1")], None)
    assert used("ana") == used("ops", "?name=other") == ([], None)
    first, after = used("operator", "?limit=1")
    assert (first, used("operator", f"?after={after}")) == (
        [("acme", "700.1")],
        ([("globex", "1")], None),
    )
    assert decide(service, "ana", call, "release").status_code == 403
    assert decide(service, "ops", call, "release", reason="Undone").json()["released_by"] == "ops"
    assert used("ops") == ([("acme", "0")], None)
    body = {"tool": "refund", "arguments": {"order": "A1", "amount": 2}}
    assert service("ana", "POST", "/calls", body).json()["status"] == "done"
    assert paid() == [("A1", Decimal("700.10")), ("A1", 2)]


def test_a_deferred_call_is_completed_once_and_never_by_its_requester(service):
    body = {"tool": "pay_out", "arguments": {"account": "X"}}
    call = service("ana", "POST", "/calls", body).json()
    assert call["status"] == "deferred"
    assert decide(service, "ana", call, "complete", result="sent").status_code == 403
    assert decide(service, "ops", call, "complete", result="x", error="y").status_code == 422
    for _ in range(2):
        assert decide(service, "ops", call, "complete", result="sent").json()["result"] == "sent"
    assert decide(service, "ops", call, "complete", error="Bounced").status_code == 409
    waiting = refund(service, 5).json()
    assert "not deferred" in decide(service, "ops", waiting, "complete", result="x").text


def test_tools_are_listed_and_called_by_the_callers_scopes(provider, serve):
    service = serve(Shop(provider, "runs.db").agent(scopes="refund"))
    (offered,) = service("boss", "GET", "/tools").json()["tools"]
    assert (offered["name"], offered["schema"]["required"]) == ("lookup", ["order"])
    assert len(service("clerk", "GET", "/tools").json()["tools"]) == 2
    for name in ("refund", "absent"):
        body = {"tool": name, "arguments": {"order": "A1", "amount": 5}}
        assert service("boss", "POST", "/calls", body).json()["status"] == "refused"


def test_calls_page_and_count_as_unfinished_runs(serve_shops):
    service = serve_shops(make_agent("runs.db"), max_unfinished_runs=3)
    ids = [refund(service, 5, order).json()["id"] for order in "abc"]
    assert refund(service, 5, "d").status_code == 429
    first = service("li", "GET", "/calls?limit=2").json()
    second = service("li", "GET", f"/calls?after={first['next']}").json()
    assert [call["id"] for call in first["calls"] + second["calls"]] == ids


def test_a_call_goes_on_when_its_client_leaves(serve_shops):
    has_left = threading.Event()
    agent = make_agent("runs.db", confirm=False, midway=lambda: has_left.wait(60))
    service = serve_shops(agent)
    body = {"tool": "refund", "arguments": {"order": "A1", "amount": 5}}
    with pytest.raises(httpx2.ReadTimeout):
        service.http.post("/calls", json=body, headers=JSON, timeout=httpx2.Timeout(60, read=0.3))
    has_left.set()
    eventually(lambda: agent.sync.runs("done"))
    assert paid() == [("A1", 5)]


def test_numbers_keep_every_digit_on_their_way_in_and_out(serve_shops):
    number, got = "0.12345678901234567890123456789", []

    @tool(effect="write", editable={"amount"})
    def charge(ctx: Context, amount: Decimal):
        """Charge a card."""
        got.append(amount)
        return ctx.defer()

    service = serve_shops(Agent(None, [charge], store="runs.db"))

    def post(path, text, **headers):
        return service.http.post(path, content=text.replace("N", number), headers=JSON | headers)

    assert f'"n":{number}' in post("/calls", '{"tool": "absent", "arguments": {"n": N}}').text
    text, key = '{"tool": "charge", "arguments": {"amount": N}}', {"idempotency-key": "k"}
    call = post("/calls", text, **key).json()
    assert call["arguments"] == {"amount": number}
    post(f"/calls/{call['id']}/approve", '{"arguments": {"amount": N1}}')
    post("/calls", text, **key)
    assert got == [Decimal(f"{number}1")]
    path = f"/calls/{call['id']}/complete"
    done = post(path, '{"result": {"fee": N}}', authorization="Bearer ops-token")
    assert done.json()["result"].endswith(f'{{"fee":{number}}}')


def test_a_listing_refuses_a_filter_that_it_does_not_know(service):
    for path in ("/calls?status=done", "/runs?state=done", "/runs?status=done&status=failed"):
        assert service("ana", "GET", path).status_code == 422


def test_a_customer_gets_no_staff_note_by_any_route(serve_shops, store):
    @tool(effect="write", confirm=False)
    def book():
        """Book."""
        raise KeyError

    service = serve_shops(agent := Agent(None, [book], store=store))
    call = service("ana", "POST", "/calls", {"tool": "book"}).json()
    assert "KeyError" in agent.sync.get(call["run_id"]).reason
    run = f"/runs/{call['run_id']}"
    texts = [service("ana", "GET", path).text for path in ("/calls", f"/calls/{call['id']}", run)]
    agent.sync.settle(call["id"], happened=True, by="li")
    texts.append(
        service("ana", "GET", f"{run}/events").text if agent.sync.resume(call["run_id"]) else ""
    )
    assert [call["id"] in text and "KeyError" not in text for text in texts] == [True] * 4
