import socket
import threading
import time
from decimal import Decimal
from email.utils import formatdate

import pytest

from support import wire
from support.provider import Raw, error
from support.shop import anything
from support.system import free_port
from support.wire import Turn, calls
from toolpost import Agent, Limits, Model, Price, UsageError
from toolpost.client.endpoint import endpoint_url
from toolpost.client.presets import PRESETS
from toolpost.client.retries import retry_wait
from toolpost.protocols.errors import ProviderError


def run(model, **options):
    return Agent(model, store=":memory:").sync.run("Go", **options)


@pytest.mark.parametrize(
    ("base", "protocol", "url"),
    [
        *(
            (f"http://h{end}", "chat", "http://h/v1/chat/completions")
            for end in ("", "/", "/v1", "/v1/", "/v1/chat/completions")
        ),
        *(
            (f"http://h/a{end}", "messages", "http://h/a/v1/messages")
            for end in ("", "/", "/v1", "/v1/", "/v1/messages")
        ),
        ("https://h/api/paas/v4/", "chat", "https://h/api/paas/v4/chat/completions"),
        (
            " https://h/openai/v1?api-version=1 ",
            "responses",
            "https://h/openai/v1/responses?api-version=1",
        ),
    ],
)
def test_base_urls_work_as_people_write_them(base, protocol, url):
    assert endpoint_url(base, protocol) == url


@pytest.mark.parametrize("name", [name for name, preset in PRESETS.items() if preset.key_variables])
def test_each_preset_names_and_sends_its_key(provider, monkeypatch, name):
    model, variable = (
        Model(f"{name}/org/x", base_url=provider.url),
        PRESETS[name].key_variables.split()[0],
    )
    assert f"Set {variable}" in run(model).reason
    assert provider.requests == []
    monkeypatch.setenv(variable, "the-key\n")
    assert run(model).text == "Done."
    assert (provider.last.headers["authorization"], provider.last.body["model"]) == (
        "Bearer the-key",
        "org/x",
    )


def test_a_custom_endpoint_gets_its_name_whole_and_no_presets_key(provider, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "not-for-you")
    run(provider.model(name="openai/gpt-oss", headers={"X-Team": "a"}, extra_body={"seed": 1}))
    assert (provider.last.body["model"], provider.last.body["seed"]) == ("openai/gpt-oss", 1)
    assert (provider.last.headers.get("authorization"), provider.last.headers["x-team"]) == (
        None,
        "a",
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"name": "gpt-4o"}, "names no provider"),
        ({"name": "m", "base_url": "api.example.com"}, "http://"),
        ({"name": "m", "base_url": "http://user:pass@h"}, "credentials"),
        ({"name": "openai/m", "protocol": "openai"}, "chat, messages or responses"),
    ],
)
def test_a_wrong_model_fails_at_once(arguments, words):
    with pytest.raises(UsageError, match=words):
        Model(**arguments)


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        (error(401, "Bad key secret-key-123"), "Bad key [masked] Check api_key"),
        (error(404), "/v1/chat/completions"),
        (Raw("<html>Welcome</html>", content_type="text/html"), "base_url"),
        (Raw("<html>Down</html>", 502, "text/html"), "HTML page"),
        (Raw(status=307, headers={"location": "/elsewhere"}), "Check base_url"),
    ],
)
def test_a_failure_says_what_to_fix(provider, reply, words):
    provider.script(reply)
    assert words in run(provider.model(api_key="secret-key-123")).reason
    assert len(provider.requests) == 1


def test_nothing_listening_names_the_address():
    port = free_port()
    failed = run(Model("m", base_url=f"http://127.0.0.1:{port}", retries=0))
    assert f"Cannot connect to 127.0.0.1:{port}" in failed.reason
    assert failed.usage.total_tokens == 0


@pytest.mark.parametrize(
    ("status", "tries"),
    [(408, 3), (409, 3), (429, 3), (500, 3), (529, 3), (400, 1), (401, 1), (422, 1)],
)
def test_what_is_retried(provider, status, tries):
    provider.script(error(status, retry_after_ms="1"))
    assert run(provider.model(retries=2)).status == "failed"
    assert len(provider.requests) == tries


def test_how_long_a_retry_waits():
    def wait(failures=1, status=429, code="", **headers):
        failure = ProviderError("no", status, code)
        failure.headers = {name.replace("_", "-"): value for name, value in headers.items()}
        return retry_wait(failure, failures)

    assert 0.375 <= wait() <= 0.5 and 6 <= wait(9) <= 8 and wait(retry_after="nan") <= 0.5
    assert (wait(retry_after="7"), wait(retry_after="7", retry_after_ms="20")) == (7, 0.02)
    assert 50 < wait(retry_after=formatdate(time.time() + 100, usegmt=True)) <= 100
    assert (
        wait(retry_after="121")
        is wait(x_should_retry="false")
        is wait(code="insufficient_quota")
        is None
    )
    assert wait(status=400, x_should_retry="true")


def test_a_retry_never_waits_past_the_deadline(provider):
    provider.script(error(429, retry_after="100"))
    assert run(provider.model(retries=2), limits=Limits(seconds=50)).status == "failed"
    assert len(provider.requests) == 1


def test_proxy_variables_are_honoured_and_netrc_is_not(
    provider, second_provider, monkeypatch, tmp_path
):
    (tmp_path / "netrc").write_text("default login a password b")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("HTTP_PROXY", second_provider.url)
    run(provider.model(api_key="k"))
    assert (provider.requests, second_provider.last.headers["authorization"]) == ([], "Bearer k")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    run(provider.model())
    assert len(provider.requests) == 1


@pytest.mark.parametrize("other", wire.PROTOCOLS)
def test_fallback_runs_no_tool_again_and_keeps_each_usage(
    provider, second_provider, protocol, other
):
    ran = []
    provider.script(calls(("get", {"n": 1}), usage=(10, 1)), error(503))
    second_provider.script(calls(("get", {"n": 2}), usage=(20, 2)), Turn("Done.", usage=(30, 3)))
    models = [provider.model(protocol, "first"), second_provider.model(other, "second")]
    done = Agent(models, anything(["get"], ran), store=":memory:").sync.run("Go")
    assert [call["arguments"]["n"] for call in ran] == [1, 2]
    assert {name: usage.input_tokens for name, usage in done.usage_by_model.items()} == {
        "first": 10,
        "second": 50,
    }
    assert len(provider.requests) == 2


def test_a_stream_says_when_partial_text_is_abandoned(provider, second_provider):
    provider.script(Raw(wire.sse([wire.chunk({"content": "Half"})]), then="cut"))
    *deltas, done = Agent(
        [provider.model(), second_provider.model()], store=":memory:"
    ).sync.stream("Go")
    assert [(delta.kind, delta.text) for delta in deltas] == [
        ("text", "Half"),
        ("discard", ""),
        ("text", "Done."),
    ]
    assert (done.text, done.usage.total_tokens) == ("Done.", None)


def test_cache_reads_and_writes_have_their_own_prices(provider, protocol):
    provider.script(Turn("Hi", usage=(1000, 100, 2000, 400)))
    cost = run(
        provider.model(
            protocol, price=Price(2, 8, cache_read=0.2, cache_write="2.5", currency="cny")
        )
    ).cost
    assert (cost.model, cost.currency) == (Decimal("0.0042"), "CNY")


def test_reasoning_that_is_only_in_the_total_is_paid_for(provider):
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 115}
    provider.script(
        Raw({"choices": [{"message": {"content": "Hi"}, "finish_reason": "stop"}], "usage": usage})
    )
    assert run(provider.model(price=Price(0, 1_000_000))).cost.model == 105


def test_a_preset_has_list_prices_and_an_unknown_price_is_not_zero(provider):
    provider.script(Turn("Hi", usage=(1000, 100)))
    assert run(
        Model("anthropic/claude-sonnet-4-5", base_url=provider.url, api_key="k")
    ).cost.model == Decimal("0.0045")
    assert run(provider.model()).cost.model is None
    provider.script(Turn("Hi", usage=None))
    assert run(provider.model(price=Price(1, 1))).cost.model is None


def test_a_money_limit_needs_prices_in_one_currency(provider):
    with pytest.raises(UsageError, match="needs the price of m"):
        run(provider.model(), limits=Limits(cost=1))
    with pytest.raises(UsageError, match="one currency"):
        run(
            [provider.model(price=Price(1, 1)), provider.model(price=Price(1, 1, currency="CNY"))],
            limits=Limits(cost=1),
        )
    assert provider.requests == []


def test_a_missing_or_damaged_local_model_says_so(tmp_path):
    assert "There is no file" in run("local/./missing.gguf").reason
    (tmp_path / "bad.gguf").write_bytes(b"nonsense")
    assert "whole GGUF file" in run("local/bad.gguf").reason


def test_a_kept_connection_that_the_server_drops_is_replaced_without_a_failure():
    body = wire.chat(Turn("Done."), stream=False)

    def serve():
        for _ in range(2):
            with listener.accept()[0] as connection:
                connection.recv(65536)
                connection.sendall(
                    b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
                )
                connection.recv(65536)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        model = Model("m", base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", retries=0)
        assert [run(model).status for _ in range(2)] == ["done", "done"]


def test_the_timeout_is_of_silence_and_not_of_the_whole_reply(provider):
    word = wire.sse([wire.chunk({"content": "a"})])
    provider.script(Raw([word, 0.2] * 7 + [wire.sse([wire.chunk({}, "stop")], done=True)]))
    assert run(provider.model(timeout=1)).text == "a" * 7
    provider.script(Raw([word, 0.1, word], then="hang"))
    assert "stalled" in run(provider.model(timeout=0.3)).reason
