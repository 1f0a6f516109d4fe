import gzip
import json
import threading

import pytest

from support.api import called, described, hang_up, reply
from support.system import eventually, free_port
from toolpost import Agent, openapi
from toolpost.openapi.handler import MAX_REPLY_BYTES
from toolpost.testing import ScriptedModel, call


def write(api, method="POST", **options):
    return api.tool(described(f"{method} /things"), confirm=False, **options)


@pytest.mark.parametrize(
    ("status", "of_write", "of_read"),
    [
        *[(status, "done", "done") for status in (200, 201, 202)],
        *[(status, "failed", "failed") for status in (400, 401, 404, 409, 422, 429)],
        *[(status, "in_doubt", "failed") for status in (408, 499, 500, 502, 503, 504)],
    ],
)
def test_the_status_decides_the_outcome(api, status, of_write, of_read):
    api.answer = reply(status, {"message": "库存不足"})
    written, read = called(write(api)), called(api.tool(described()))
    assert (written.status, read.status, len(api.seen)) == (of_write, of_read, 2)
    assert "库存不足" in (written.note or written.result) and "库存不足" in read.result


@pytest.mark.parametrize("method", ["POST", "PUT", "PATCH", "DELETE"])
def test_a_write_whose_connection_is_lost_is_in_doubt_and_was_sent_once(api, method):
    api.answer = hang_up
    found = called(write(api, method))
    assert (found.status, "connection was lost" in found.note) == ("in_doubt", True)
    assert [seen.headers["idempotency-key"] for seen in api.seen] == [found.idempotency_key]


def test_an_answer_that_is_not_http_leaves_a_write_in_doubt(api):
    api.answer = lambda handler: handler.wfile.write(b"hello\r\n\r\n")
    assert (called(write(api, "PUT")).status, len(api.seen)) == ("in_doubt", 1)


def test_a_connection_that_was_never_made_means_that_nothing_happened(api):
    for url in (f"http://127.0.0.1:{free_port()}", api.url.replace("http", "https")):
        allow = {"op": {"confirm": False}}
        found = called(openapi.load(described("POST /a"), allow=allow, base_url=url)[0])
        assert (found.status, "no connection could be made" in found.result) == ("failed", True)


@pytest.mark.parametrize("status", [301, 303, 307])
def test_no_redirect_is_followed(api, other_api, status):
    api.answer = reply(status, location=other_api.url)
    statuses = called(write(api)).status, called(api.tool(described())).status
    assert (statuses, other_api.seen) == (("in_doubt", "failed"), [])


def test_a_write_that_times_out_is_in_doubt_until_its_reply_comes(api):
    may_answer = threading.Event()
    api.answer = lambda handler: may_answer.wait() and reply(201, {"id": 7})(handler)
    agent = Agent(ScriptedModel(call("op"), "Done."), [write(api, timeout=1)], store="runs.db")
    run = agent.sync.run("Go")
    may_answer.set()
    assert run.status == "in_doubt"
    assert eventually(lambda: agent.sync.get(run.id).calls[0].result) == '{"id":7}'
    assert len(api.seen) == 1


def test_an_operation_declared_idempotent_is_tried_again_with_the_same_key(api):
    answers = [reply(503), reply(200, {"id": 7})]
    api.answer = lambda handler: answers.pop(0)(handler)
    found = called(write(api, "PUT", effect="idempotent"))
    assert found.status == "done"
    assert [seen.headers["idempotency-key"] for seen in api.seen] == [found.idempotency_key] * 2


@pytest.mark.parametrize(
    ("answer", "reason"),
    [
        (reply(201, b"{", content_length=100), "broke off"),
        (reply(201, b"\x89PNG", content_type="image/png"), "it is image/png"),
        (
            reply(201, gzip.compress(b" " * (MAX_REPLY_BYTES + 1)), content_encoding="gzip"),
            "larger than 8 MiB",
        ),
    ],
    ids=["cut", "binary", "large"],
)
def test_a_success_whose_body_cannot_be_shown_still_happened(api, answer, reason):
    api.answer = answer
    written, read = called(write(api)), called(api.tool(described()))
    assert (written.status, read.status) == ("done", "failed")
    assert reason in written.result and reason in read.result


def test_an_endless_reply_is_not_read_to_its_end(api):
    def endless(handler):
        handler.send_response(200)
        handler.end_headers()
        while True:
            handler.wfile.write(b"x" * 2**16)

    api.answer = endless
    assert "larger than 8 MiB" in called(api.tool(described())).result


@pytest.mark.parametrize(
    ("answer", "result"),
    [
        (reply(204), "204 No Content"),
        (reply(200, b'{ "sum": 0.10, "who": "\\u674e" }'), '{"sum":0.10,"who":"李"}'),
        (reply(200, "李".encode("gbk"), content_type="text/plain; charset=gbk"), "李"),
    ],
)
def test_the_result_is_the_replys_text(api, answer, result):
    api.answer = answer
    assert called(api.tool(described())).result == result


def test_fields_picks_at_any_depth_and_through_lists(api):
    item = {"id": 1, "cost": 9, "user": {"login": "a", "email": "e"}, "@odata.id": "x", "t": "s"}
    api.answer = reply(200, [item, {"id": 2, "user": None}])
    tool = api.tool(described(), fields=["id", "user.login", "@odata.id", "t.name"])
    assert json.loads(called(tool).result) == [
        {"id": 1, "user": {"login": "a"}, "@odata.id": "x", "t": None},
        {"id": 2, "user": None},
    ]
    api.answer = reply(200, b"cost: 9")
    assert "cost" not in called(tool).result


def test_a_202_is_told_as_accepted_and_not_as_finished(api):
    api.answer = reply(202, {"job": 7})
    found = called(write(api))
    assert (found.status, found.result[:26], found.result[-9:]) == (
        "done",
        "Accepted, and not finished",
        '{"job":7}',
    )
