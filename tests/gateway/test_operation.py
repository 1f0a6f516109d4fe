import asyncio
import json
import logging
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import httpx2
import pytest
from prometheus_client.parser import text_string_to_metric_families

from support import wire
from support.gateway import PATHS, events, request
from support.provider import Raw, error
from support.system import TOOLPOST, Process, eventually, toolpost
from support.wire import calls, chunk, sse
from toolpost import UsageError
from toolpost.gateway import create_app, response_writer

WORD, END = sse([chunk({"content": "word"})]), sse([chunk({}, "stop")], done=True)
CONFIG = """
[upstreams.first]
base_url = "{first}"
protocol = "chat"
api_key = "first-upstream-key"

[upstreams.second]
base_url = "{second}"
protocol = "messages"

[models."m*"]
upstream = "first"
price = {{ input = 1000, output = 2000, currency = "CNY" }}
fallbacks = [{{ upstream = "second", model = "spare" }}]

[models.mine]
upstream = "second"

[keys.team]
key = "client-key"

[keys.intern]
key = "intern-key"
models = ["mine"]
requests_per_minute = 2
"""
TEAM, INTERN = {"authorization": "Bearer client-key"}, {"x-api-key": "intern-key"}


@pytest.fixture
def configured(gateway, provider, second_provider):
    return gateway(config=CONFIG.format(first=provider.url, second=second_provider.url))


def test_keys_limit_models_and_rate_and_never_go_upstream(configured, provider, second_provider):
    assert [
        configured.post("chat", headers).status_code
        for headers in (None, {"x-api-key": "wrong"}, TEAM, INTERN)
    ] == [401, 401, 200, 403]
    assert provider.last.headers["authorization"] == "Bearer first-upstream-key"
    assert configured.post("chat", TEAM, model="other").status_code == 404
    allowed, limited = (configured.post("messages", INTERN, model="mine") for _ in range(2))
    assert (allowed.status_code, limited.status_code, int(limited.headers["retry-after"]) > 0) == (
        200,
        429,
        True,
    )
    assert not {"authorization", "x-api-key"} & second_provider.last.headers.keys()
    assert [
        configured.http.get(path).status_code for path in ("/healthz", "/metrics", "/v1/models")
    ] == [200, 401, 401]


def test_a_second_model_member_does_not_get_past_a_keys_list(configured, second_provider):
    body = (
        b'{"model": "dear", "MODEL": "dear", '
        + json.dumps(request("messages", model="mine")).encode()[1:]
    )
    assert configured.http.post(PATHS["messages"], content=body, headers=INTERN).status_code == 200
    assert b"dear" not in second_provider.last.raw


def test_both_sdks_list_the_models(configured, provider):
    provider.script(Raw({"data": [{"id": "m1"}, {"id": "other"}]}))
    for sdk in (configured.openai, configured.anthropic):
        assert [model.id for model in sdk.models.list()] == ["mine", "m1"]


@pytest.mark.parametrize(
    "failure", [error(503), error(401), Raw(sse([{"error": {"message": "busy"}}])), Raw(then="cut")]
)
def test_it_fails_over_before_its_first_byte(
    configured, provider, second_provider, protocol, failure
):
    provider.script(failure)
    assert configured.turn(protocol, [{"role": "user", "content": "Hi"}], stream=True)[0] == "Done."
    assert second_provider.last.body["model"] == "spare"


def test_it_does_not_fail_over_after_its_first_byte_or_for_a_bad_request(
    configured, provider, second_provider, protocol
):
    provider.script(Raw(WORD, then="cut"), error(400))
    assert "error" in events(configured.post(protocol, TEAM, stream=True))[-1]
    assert (configured.post(protocol, TEAM).status_code, second_provider.requests) == (400, [])


def test_one_log_line_and_the_metrics_hold_no_content(configured, caplog, protocol, stream):
    caplog.set_level(logging.INFO, "toolpost.gateway")
    configured.post(protocol, TEAM, prompt="private words", stream=stream)
    (line,) = eventually(
        lambda: [record.message for record in caplog.records if record.name == "toolpost.gateway"]
    )
    assert line.startswith(
        f'key=team model="m" upstream=first protocol={protocol} status=200 outcome=ok '
    )
    assert "input_tokens=10 output_tokens=5 cost=0.02CNY seconds=" in line
    assert (
        'tokens_total{direction="input",key="team",model="m*",upstream="first"} 10'
        in configured.http.get("/metrics", headers=TEAM).text
    )


def test_the_metrics_count_requests_and_their_durations(configured):
    for headers in (TEAM, TEAM, None):
        configured.post("chat", headers)
    families = text_string_to_metric_families(configured.http.get("/metrics", headers=TEAM).text)
    values = {
        (sample.name.removeprefix("toolpost_gateway_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }
    assert values["requests_total", "team", "m*", "ok", "200", "first"] == 2
    assert values["request_seconds_bucket", "+Inf"] == values["request_seconds_count",] == 3
    assert values["open_requests",] == 0


def test_with_no_keys_only_local_programs_are_served(gateway, provider):
    through = gateway("chat")
    sent = (
        {"origin": "https://example.com"},
        {"origin": "null"},
        {"host": "example.com"},
        {"authorization": "Bearer any"},
    )
    assert [through.post("chat", headers).status_code for headers in sent] == [403, 403, 403, 200]
    assert "authorization" not in provider.last.headers
    refusal = toolpost(
        "gateway", "--base-url", provider.url, "--protocol", "chat", "--host", "0.0.0.0", expect=2
    )
    assert "client keys" in refusal.stderr


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b"\xff", 400),
        (b'{"model": 5}', 400),
        (b'{"model":"m","a":' + b"[" * 10**6, 400),
        (b" " * (2**25 + 1), 413),
    ],
    ids=["empty", "list", "binary", "model", "deep", "large"],
)
def test_a_bad_body_is_refused(gateway, provider, body, status):
    assert (
        gateway("chat").http.post(PATHS["chat"], content=iter([body])).status_code,
        provider.requests,
    ) == (
        status,
        [],
    )


def test_a_lone_surrogate_from_a_javascript_client_is_survived(gateway, protocol):
    assert (
        gateway(protocol)
        .http.post(PATHS["chat"], content=json.dumps(request("chat", "a\ud83d")))
        .status_code
        == 200
    )


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            'protocol = "chat"',
            'protocol = "openai"',
            "upstreams.first.protocol: .*'chat', 'messages', 'responses'",
        ),
        ('protocol = "chat"', 'inline_system = "drop"', "inline_system: .*'keep', 'user'"),
        ('protocol = "chat"', 'protocl = "chat"', "upstreams.first: .*protocl"),
        ('protocol = "chat"', "protocol = chat", "line 4"),
        (
            'api_key = "first-upstream-key"',
            'api_key_env = "UNSET_NAME"',
            "api_key_env: .*UNSET_NAME is not set",
        ),
        ('api_key = "first-upstream-key"', 'api_key_env = "sk-pasted"', "must be the name"),
        (
            'upstream = "second",',
            'upstream = "third",',
            r"models.m\*: there is no upstream 'third'",
        ),
        ("input = 1000", "input = -1", "Price.input"),
        ('"intern-key"', '"client-key"', "keys.intern.key: an earlier entry"),
        ('["mine"]', '["typo"]', "keys.intern.models: 'typo'"),
        ("[keys.team]", "[key.team]", "no such section"),
    ],
)
def test_a_mistake_in_the_config_is_named_with_its_place(old, new, words):
    Path("g.toml").write_text(CONFIG.format(first="http://a", second="http://b").replace(old, new))
    with pytest.raises(UsageError, match=words) as refusal:
        create_app("g.toml")
    assert "sk-pasted" not in str(refusal.value)


def test_a_config_saved_on_windows_reads_the_same():
    Path("g.toml").write_text(
        CONFIG.format(first="http://a", second="http://b"), encoding="utf-8-sig", newline="\r\n"
    )
    assert list(create_app("g.toml")._settings.models) == ["m*", "mine"]


def test_text_goes_out_before_the_reply_ends(gateway, provider, protocol):
    seen = threading.Event()
    provider.script(Raw([WORD, seen, END]))
    with gateway("chat").http.stream(
        "POST", PATHS[protocol], json=request(protocol, stream=True)
    ) as response:
        assert next(line for line in response.iter_lines() if "word" in line)
        seen.set()


@pytest.mark.parametrize(
    ("client", "beat"),
    [
        ("chat", ": keep-alive"),
        ("messages", "event: ping"),
        ("responses", "event: response.in_progress"),
    ],
)
def test_heartbeats_are_sent_while_calls_are_gathered(gateway, provider, monkeypatch, client, beat):
    monkeypatch.setattr(response_writer, "HEARTBEAT_SECONDS", 0.05)
    seen, whole = threading.Event(), wire.chat(calls(("get", {"id": "A"})), stream=True)
    provider.script(Raw([whole[:600], seen, whole[600:]]))
    with gateway("chat", normalize=True).http.stream(
        "POST", PATHS[client], json=request(client, stream=True)
    ) as response:
        lines = []
        for line in response.iter_lines():
            lines.append(line)
            if lines.count(beat) == 3:
                seen.set()
    assert '"get"' in "".join(lines)


def connect(through, protocol, **members):
    body = json.dumps(request(protocol, **members)).encode()
    client = socket.create_connection(("127.0.0.1", int(through.url.rpartition(":")[2])))
    client.sendall(
        b"POST %b HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b"
        % (PATHS[protocol].encode(), len(body), body)
    )
    return client


@pytest.mark.parametrize("client", ["chat", "messages"])
@pytest.mark.parametrize("phase", ["before headers", "before words", "mid-stream"])
def test_a_client_that_leaves_cancels_its_upstream_request(
    gateway, provider, caplog, client, stream, phase
):
    caplog.set_level(logging.INFO, "toolpost.gateway")
    provider.script(Raw(WORD * (phase == "mid-stream"), then="hang"))
    if phase == "before headers":
        provider.answer = lambda seen: asyncio.sleep(1000)
    with connect(gateway("chat"), client, stream=stream) as connection:
        eventually(lambda: provider.requests)
        if stream and phase == "mid-stream":
            connection.recv(1)
    assert provider.last.left.wait(30)
    eventually(lambda: "outcome=client_left" in caplog.text)


@pytest.mark.parametrize("client", ["chat", "messages"])
def test_a_slow_client_holds_its_upstream_back(gateway, provider, client):
    piece = sse([chunk({"content": "x" * 50_000})])
    provider.script(Raw([piece] * 1200 + [END]))
    with connect(gateway("chat"), client, stream=True):
        sent = eventually(lambda: provider.requests and provider.last.sent)
        while time.sleep(0.5) or sent != provider.last.sent:
            sent = provider.last.sent
        assert sent < len(piece) * 800


async def test_hundreds_of_concurrent_streams_are_not_mixed_up(provider):
    async def answer(seen):
        while len(provider.requests) < 500:
            await asyncio.sleep(0.05)
        word = seen.body["messages"][0]["content"]
        return Raw(
            [
                x
                for frame in wire.chat(
                    calls(("get", {"id": word}), text=word * 3), True
                ).splitlines(True)
                for x in (frame, 0)
            ]
        )

    async def ask(session, number):
        client, word = wire.PROTOCOLS[number % 3], f"<{number:03}>"
        async with session.post(PATHS[client], json=request(client, word, stream=True)) as response:
            text = await response.text()
        return (
            set(re.findall(r"<\d{3}>", text)) == {word}
            and 'error": {' not in text
            and '"get"' in text
        )

    provider.answer = answer
    with Process(
        *TOOLPOST, "gateway", "--base-url", provider.url, "--protocol", "chat", "--port", 0
    ) as process:
        async with aiohttp.ClientSession(
            process.url, connector=aiohttp.TCPConnector(limit=0)
        ) as session:
            assert (
                await asyncio.gather(*[ask(session, number) for number in range(500)])
                == [True] * 500
            )


def test_sigterm_drains(provider):
    go_on = threading.Event()
    provider.script(Raw([WORD, go_on, END]))
    command = (*TOOLPOST, "gateway", "--base-url", provider.url, "--protocol", "chat", "--port", 0)
    with (
        Process(*command, env={"TOOLPOST_UPSTREAM_KEY": "k"}) as process,
        ThreadPoolExecutor() as pool,
    ):
        response = pool.submit(
            httpx2.post,
            process.url + PATHS["messages"],
            json=request("messages", stream=True),
            timeout=60,
        )
        eventually(lambda: provider.requests)
        process.popen.send_signal(signal.SIGTERM)
        time.sleep(0.5)
        go_on.set()
        assert events(response.result())[-1]["type"] == "message_stop"
        process.popen.wait(60)
    assert provider.last.headers["authorization"] == "Bearer k"


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_chat_stream_is_counted_though_its_client_did_not_ask_for_usage(
    gateway, provider, is_refused
):
    provider.script(*[error(400, "Unknown field: stream_options")] * is_refused, "Hi.")
    served = gateway("chat")
    text = served.post("chat", stream=True).text
    assert "Hi." in "".join(re.findall(r'"content": ?"(.*?)"', text))
    asked = [seen.body.get("stream_options") for seen in provider.requests]
    assert asked == [{"include_usage": True}, *[None] * is_refused]
    if not is_refused:
        assert "prompt_tokens" not in text
        eventually(
            lambda: re.search(r'tokens_total.*"input".* [1-9]', served.http.get("/metrics").text)
        )
