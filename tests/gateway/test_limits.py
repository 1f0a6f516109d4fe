"""What a client or an upstream can make the gateway hold, and for how long."""

import gc
import json
import socket
import sys
import time
import weakref
from contextlib import suppress

import pytest

from support.gateway import events, request
from support.provider import Raw, error
from support.system import Process, eventually
from support.wire import chunk, sse
from toolpost.gateway import app, exchange
from toolpost.protocols import sse as framing

WORD, END = sse([chunk({"content": "word"})]), sse([chunk({}, "stop")], done=True)
HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n"
PERIOD = 0.4
IMPATIENT = f"""
import sys
from toolpost.gateway import create_app
from toolpost.system import asgi, slow_clients

slow_clients.PERIOD_SECONDS = {PERIOD}
gateway = create_app(base_url=sys.argv[1], protocol="chat")
asgi.serve(gateway, "127.0.0.1", 0, 1, lambda url: print(url, flush=True))
"""


@pytest.mark.parametrize("client", ["chat", "messages"])
@pytest.mark.parametrize(
    "reply",
    [error(429), error(400), Raw(then="cut"), Raw(WORD, then="cut"), Raw({"error": "No"}), "Fine."],
    ids=["busy", "refused", "cut", "cut late", "inside a 200", "answered"],
)
def test_a_request_is_freed_without_the_collector(
    gateway, provider, monkeypatch, client, stream, reply
):
    made = []

    def noted(*arguments):
        made.append(weakref.ref(opened := exchange.Exchange(*arguments)))
        return opened

    monkeypatch.setattr(app, "Exchange", noted)
    provider.script(reply)
    through = gateway("chat")
    gc.disable()
    try:
        through.post(client, stream=stream)
        eventually(lambda: made[0]() is None, seconds=10)
    finally:
        gc.enable()


def test_values_are_counted_only_in_what_is_translated(gateway, provider, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_VALUES", 1000)
    through, numbers = gateway("chat"), [0.5] * 2000
    dropped = through.post("messages", metadata=numbers)
    assert (dropped.status_code, dropped.headers["x-toolpost-dropped"]) == (200, "metadata")
    assert through.post("messages", prompt="1, " * 2000).status_code == 200
    assert through.post("chat", stop=numbers).status_code == 200
    refused = through.post("messages", tools=[{"name": "a", "input_schema": {"enum": numbers}}])
    assert (refused.status_code, "JSON values" in refused.text) == (413, True)


def test_a_body_of_countless_members_is_refused_unparsed(gateway, provider, monkeypatch):
    monkeypatch.setattr(app, "MAX_VALUES", 1000)
    through = gateway("chat")
    assert through.post("chat", prompt="a: " * 2000).status_code == 200
    assert through.post("chat", **{str(n): 0 for n in range(2000)}).status_code == 413


@pytest.mark.parametrize("member", ["model", "stream"])
def test_a_long_list_in_place_of_a_plain_value_is_refused(gateway, member):
    response = gateway("chat").post("chat", **{member: [0.5] * 2000})
    assert (response.status_code, member in response.text) == (400, True)


@pytest.mark.parametrize("client", ["chat", "messages"])
@pytest.mark.parametrize("endless", [b": comment\n", b"data: 1\n", b"xxxxxxxx", b"data:\n"])
def test_an_event_that_never_ends_is_cut_off(gateway, provider, monkeypatch, client, endless):
    monkeypatch.setattr(framing, "MAX_EVENT_BYTES", 2**16)
    provider.script(Raw([WORD, 0.05, endless * 2**15], then="hang"))
    last = events(gateway("chat").post(client, stream=True))[-1]
    assert "one event of the stream is larger" in last["error"]["message"]
    assert provider.last.left.wait(30)


@pytest.fixture
def connection(provider):
    with Process(sys.executable, "-c", IMPATIENT, provider.url) as process:
        port = int(process.url.rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port), timeout=30) as opened:
            yield opened


def rest(connection):
    """All that comes until the server hangs up."""
    received = b""
    with suppress(ConnectionResetError):
        while data := connection.recv(65536):
            received += data
    return received


def streamed_request():
    body = json.dumps(request("chat", stream=True)).encode()
    return HEAD % len(body) + body


@pytest.mark.parametrize("sent", [b"", HEAD[:30], HEAD % 100 + b"{"], ids=["none", "head", "body"])
def test_a_stalled_upload_is_dropped(connection, sent):
    connection.sendall(sent)
    assert rest(connection) == b""


def test_an_upload_that_only_trickles_is_dropped(connection):
    connection.sendall(HEAD % 10**6)
    with pytest.raises(ConnectionError):
        for _ in range(600):
            connection.sendall(b" ")
            time.sleep(0.05)


def test_a_client_that_never_reads_is_dropped_with_its_upstream_request(connection, provider):
    provider.script(Raw([sse([chunk({"content": "x" * 50_000})])] * 1200, then="hang"))
    connection.sendall(streamed_request())
    assert eventually(lambda: provider.requests)[0].left.wait(30)


def test_a_slow_model_and_an_idle_connection_are_not_stalls(connection, provider):
    provider.script(Raw([PERIOD * 2.5, WORD, END]), Raw([WORD, END]))
    for pause in (PERIOD * 2.5, 0):
        connection.sendall(streamed_request())
        received = b""
        while not received.endswith(b"0\r\n\r\n"):
            data = connection.recv(65536)
            assert data
            received += data
        assert b"[DONE]" in received
        time.sleep(pause)
