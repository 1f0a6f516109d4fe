import re
from urllib.parse import quote

import pytest

from apps.payouts import make_agent
from support.shop import Shop
from toolpost.machine import views
from toolpost.runtime.results import loaded_run_of
from toolpost.service import schemas

JSON = {"authorization": "Bearer operator-token", "content-type": "application/json"}
CHAT_ROUTES = ("/ag-ui", "/ai-sdk")  # their clients' own protocols say what a body holds


@pytest.fixture
def service(serve_shops):
    return serve_shops(make_agent("runs.db"))


def test_no_route_ignores_a_field_or_a_body_that_is_not_json(service):
    paths = service.http.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path]]
    assert len(routes) >= 18
    for method, path in routes:
        if path in CHAT_ROUTES:
            continue
        url = re.sub(r"{.*?}", "x", path)
        unknown = service.http.request(method, url, content='{"amount": 1}', headers=JSON)
        assert unknown.status_code == 422, path
        assert re.search("body.amount: Extra|takes no body", unknown.text), path
        for kind in ("application/x-www-form-urlencoded", "text/plain", ""):
            headers = JSON | {"content-type": kind}
            mislabelled = service.http.request(method, url, content="{}", headers=headers)
            assert (mislabelled.status_code, "Content-Type" in mislabelled.text) == (422, True)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (b'{"amount": 1, "amount": 500}', "same key twice"),
        (b'{"amount": NaN}', "not a JSON number"),
        (b'{"amount": 1e999}', "out of range"),
        (b'{"order": "\\ud800"}', "surrogate"),
        (b'{"order": "\xe9"}', "not UTF-8"),
        (b'{"order": ' + b"[" * 40 + b"]" * 40 + b"}", "deeper than 32"),
        (b'"{}"', "valid dictionary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_arguments_are_held_to_the_strict_parser(service, arguments, words):
    body = {"tool": "refund", "arguments": {"order": "A1", "amount": 5}}
    call = service("ana", "POST", "/calls", body).json()
    for path, start in (("/calls", b'{"tool": "refund", '), (f"/calls/{call['id']}/approve", b"{")):
        text = start + b'"arguments": ' + arguments + b"}"
        answer = service.http.post(path, content=text, headers=JSON)
        assert (answer.status_code, words in answer.text) == (422, True), answer.text
    assert service("operator", "GET", "/calls").json()["calls"] == [call]


def test_a_chat_clients_approval_takes_no_unknown_field_either(service):
    answer = {"interruptId": "c", "status": "resolved", "payload": {"approved": True, "amount": 1}}
    refusal = service("ana", "POST", "/ag-ui", {"threadId": "t", "runId": "r", "resume": [answer]})
    assert (refusal.status_code, "unknown field" in refusal.text) == (422, True)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_body_as_windows_saves_it_is_read(service, encoding):
    text = '{"tool": "pay_out",\r\n"arguments": {"account": "账户"}}'.encode(encoding)
    answer = service.http.post("/calls", content=text, headers=JSON)
    assert answer.json()["arguments"] == {"account": "账户"}


def test_odd_text_is_never_a_failure_of_the_service(store, serve_shops):
    service, odd = serve_shops(make_agent(store)), "a\0\u202e'%s"
    refund = {"tool": "refund", "arguments": {"order": odd, "amount": 5}}
    call = service("ana", "POST", "/calls", refund).json()
    posts = [
        ("/calls", {"tool": odd}),
        ("/calls", {"tool": "refund", "arguments": {odd: odd}}),
        ("/calls", refund | {"conversation": odd}),
        (f"/calls/{call['id']}/approve", {"arguments": {odd: odd}, "version": 10**30}),
        (f"/calls/{call['id']}/deny", {"reason": odd}),
        ("/erase", {"principal": odd, "tenant": odd}),
    ]
    statuses = [service("operator", "POST", *post).status_code for post in posts]
    assert statuses == [200, 200, 422, 409, 200, 422]
    queries = ["/runs?since=0001-01-01&before=", "/calls?after=", "/quotas?name=", "/quotas?after="]
    for query in [*queries, "/metrics?other="]:
        assert service("operator", "GET", f"{query}{quote(odd)}&tenant={quote(odd)}").is_success


def test_the_published_shapes_leave_nothing_out(provider):
    shop = Shop(provider, "runs.db")
    conversation = loaded_run_of(shop.waiting(shop.agent()))
    record = views.run_record(conversation) | views.offer_record(conversation)
    assert record.keys() == schemas.Run.model_fields.keys()
    assert record["calls"][0].keys() == schemas.Call.__annotations__.keys()
    assert record["requests"][0].keys() == schemas.ModelRequest.model_fields.keys()
