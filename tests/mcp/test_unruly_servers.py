import asyncio
import gzip
import json
import threading

import pytest

from support.system import eventually
from toolpost import Agent, mcp
from toolpost.mcp import raw_replies, tools


def agent_for(peer, **options):
    allow = {"act": {"confirm": False, "repeat": "allow"} | options}
    return Agent(None, mcp.connect(url=peer.url, allow=allow))


def result(handler, request, body):
    handler.send(200, {"jsonrpc": "2.0", "id": request["id"], "result": body})
    return True


def hanging(release):
    def intercept(handler, request):
        arguments = request.get("params", {}).get("arguments")
        return bool(arguments) and not release.wait(60)

    return intercept


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


def test_an_empty_cursor_leads_to_another_page(peer):
    def pages(handler, request):
        is_first = request["method"] == "tools/list" and "cursor" not in request.get("params", {})
        return is_first and result(handler, request, {"tools": [], "nextCursor": ""})

    peer.intercept = pages
    assert agent_for(peer).sync.call("act").status == "done"


def test_a_write_that_meets_a_rate_limit_did_not_happen(peer):
    agent, peer.call_status = agent_for(peer), 429
    peer.answer = {"error": {"code": -32000, "message": "Slow down"}}
    call = agent.sync.call("act")
    assert (call.status, "429" in call.result) == ("failed", True)


async def test_a_failed_listing_does_not_cut_off_a_running_write(peer, release):
    agent, began = agent_for(peer), threading.Event()

    def intercept(handler, request):
        if request["method"] == "tools/list" and began.is_set():
            handler.send(503)
            return True
        if request["method"] == "tools/call":
            began.set()
            release.wait(60)

    peer.intercept = intercept
    running = asyncio.create_task(agent.call("act"))
    await asyncio.to_thread(began.wait)
    assert (await agent.call("act")).status == "failed"
    release.set()
    assert (await running).status == "done"


async def test_reads_that_hang_do_not_use_up_the_connections(peer, release):
    agent, peer.intercept = agent_for(peer, effect="read", timeout=2), hanging(release)
    await asyncio.gather(*[agent.call("act", {"hang": True}) for _ in range(110)])
    assert (await agent.call("act")).status == "done"


def test_a_write_that_is_never_answered_can_be_settled_in_the_end(peer, release, monkeypatch):
    monkeypatch.setattr(tools, "_LATE_SECONDS", 0.3)
    agent, peer.intercept = agent_for(peer, timeout=0.3), hanging(release)
    call = agent.sync.call("act", {"hang": True})
    assert call.status == "in_doubt"

    def settled():
        try:
            return agent.sync.settle(call.id, happened=False, by="li")
        except RuntimeError:
            return None

    assert eventually(settled).calls[0].status == "failed"


def test_a_plain_reply_has_a_size_limit(peer, monkeypatch):
    agent = agent_for(peer, effect="read")
    monkeypatch.setattr(raw_replies, "LONGEST_REPLY", 2000)
    peer.answer = {"result": {"content": [{"type": "text", "text": "a" * 3000}]}}
    assert agent.sync.call("act").status == "failed"


def test_a_packed_reply_is_measured_unpacked(peer, monkeypatch):
    def pack(handler, request):
        if request["method"] != "tools/call":
            return False
        result = {"content": [{"type": "text", "text": "a" * request["params"]["arguments"]["n"]}]}
        body = gzip.compress(
            json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}).encode()
        )
        handler.send_response(200)
        handler.send_header("content-type", "application/json")
        handler.send_header("content-encoding", "gzip")
        handler.end_headers()
        return handler.wfile.write(body)

    agent, peer.intercept = agent_for(peer, effect="read"), pack
    monkeypatch.setattr(raw_replies, "LONGEST_REPLY", 2000)
    assert [agent.sync.call("act", {"n": n}).status for n in (100, 3000)] == ["done", "failed"]


def test_a_write_whose_time_runs_out_before_it_is_sent_is_never_sent(peer):
    agent, go_on = agent_for(peer, confirm=False, timeout=10), threading.Event()
    peer.intercept = lambda handler, request: (
        request["method"] == "tools/list" and not go_on.wait(60)
    )
    call = agent.sync.call("act")
    go_on.set()
    assert (call.status, peer.calls) == ("failed", [])
