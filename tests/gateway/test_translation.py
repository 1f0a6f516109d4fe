import json
from contextlib import ExitStack

import pytest

from support import wire
from support.gateway import PATHS, SCHEMA, SDK_ERRORS, TOOLS, Gateway, events
from support.provider import Provider, Raw, error, recorded
from support.system import serving
from support.wire import PROTOCOLS, Turn, calls
from toolpost.gateway import create_app

CROSSED = [
    (client, upstream) for client in PROTOCOLS for upstream in PROTOCOLS if client != upstream
]
TWO = [("get", {"id": "订单\u2028一"}), ("get", {"id": "B"})]


@pytest.mark.parametrize("client", PROTOCOLS)
def test_the_official_sdks_complete_a_loop_with_parallel_calls(
    gateway, provider, client, protocol, stream
):
    provider.script(calls(*TWO, text="So.", thought="Hmm", usage=(10, 5, 100, 20)), "Done.")
    through, history = gateway(protocol), [{"role": "user", "content": "Hi"}]
    assert through.turn(client, history, stream) == ("So.", TWO, False)
    usage = through.usage
    if client == "messages":
        assert (
            usage.input_tokens,
            usage.cache_read_input_tokens,
            usage.cache_creation_input_tokens,
        ) == (10, 100, 20)
    elif client == "chat":
        assert (usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (130, 100)
    else:
        assert (usage.input_tokens, usage.input_tokens_details.cached_tokens) == (130, 100)

    assert through.turn(client, history, stream) == ("Done.", [], False)
    assert [
        (name, given, json.loads(result)) for _, name, given, result in provider.last.exchanges
    ] == [(*c, c[1]) for c in TWO]
    if client != protocol:
        carried = {
            "chat": b'"reasoning_content":"Hmm"',
            "messages": b'"thinking":"Hmm","signature":"SIGNED"',
            "responses": b'"SEALED"',
        }
        assert carried[protocol] in provider.last.raw and b"toolpost" not in provider.last.raw


@pytest.fixture(scope="module")
def everywhere():
    """One provider, behind a gateway for each upstream protocol."""
    provider = Provider()
    provider.checks_requests = False
    with ExitStack() as stack:
        apps = {
            name: create_app(base_url=provider.url, protocol=name, normalize=True)
            for name in PROTOCOLS
        }
        yield (
            provider,
            {name: Gateway(stack.enter_context(serving(app)), stack) for name, app in apps.items()},
        )
    provider.close()


# Replies that are neither an error nor a truncation, but from which no client may run anything.
UNUSABLE = {
    "stream-just-ends",
    "stream-just-ends-messages",
    "schema-enforcement-failed",
    "error-after-whole-call",
}
UNUSABLE |= {
    "failed-after-whole-call",
    "duplicate-keys",
    "not-a-number",
    "openai-text-3",
    "together-text-1",
}


@pytest.mark.parametrize("row", wire.rows("recorded", "faults"))
def test_every_reply_reaches_every_client_with_its_calls_or_as_its_failure(everywhere, row):
    provider, gateways = everywhere
    provider.script(recorded(row))
    through, expect = gateways[row["protocol"]], row.get("expect", {})
    sent = [
        (call["name"], None if "raw_arguments" in call else call["arguments"] or {})
        for call in expect.get("calls", row["runs"])
    ]
    cut = (
        expect.get("stop") in ("length", "max_tokens", "incomplete")
        or row.get("kind") == 10
        or any(a is None for _, a in sent)
    )
    for client in PROTOCOLS:
        for stream in (True, False):
            history = [{"role": "user", "content": "Hi"}]
            if expect.get("error") or row["name"] in UNUSABLE:
                with pytest.raises(SDK_ERRORS):
                    through.turn(client, history, stream)
                continue
            text, made, truncated = through.turn(client, history, stream)
            assert (made, truncated) == ([] if cut else sent, cut)
            answer = wire.without_thought(expect.get("text", ""))
            assert text.startswith(answer) or json.loads(text) == json.loads(answer)


REFUSALS = ("previous_response_id", "conversation", "file_id", "image (file)")


@pytest.mark.parametrize("row", wire.rows("requests"))
def test_every_real_request_translates_with_its_calls_paired_or_is_refused_by_name(everywhere, row):
    provider, gateways = everywhere
    provider.script("Done.")
    text = json.dumps(row["body"])
    count = (
        text.count('"type": "tool_use"')
        + text.count('"type": "function_call"')
        + text.count('"tool_call_id"')
    )
    count += sum(
        item.get("type") == "tool_search_call" and item.get("execution") == "client"
        for item in row["body"].get("input", ())
    )
    for upstream in set(PROTOCOLS) - {row["protocol"]}:
        response = gateways[upstream].http.post(
            PATHS[row["protocol"]], json={"model": "m"} | row["body"]
        )
        if response.status_code == 400:
            assert any(
                reason in response.text and reason.split()[0] in text for reason in REFUSALS
            ), response.text
        else:
            assert response.status_code == 200
            assert len(provider.last.exchanges) == count and wire.has_legal_ids(
                upstream, provider.last.body
            )
            assert "No result was recorded" not in str(provider.last.results)


OPTIONS = {
    "chat": {
        "tools": [
            {"type": "function", "function": {"name": "get", "parameters": SCHEMA, "strict": True}}
        ],
        "tool_choice": {"type": "function", "function": {"name": "get"}},
        "parallel_tool_calls": False,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "output", "schema": SCHEMA},
        },
        "reasoning_effort": "high",
        "max_tokens": 99,
        "temperature": 0.5,
    },
    "messages": {
        "tools": [{"name": "get", "input_schema": SCHEMA, "strict": True}],
        "tool_choice": {"type": "tool", "name": "get", "disable_parallel_tool_use": True},
        "output_config": {"format": {"type": "json_schema", "schema": SCHEMA}, "effort": "high"},
        "max_tokens": 99,
        "temperature": 0.5,
    },
    "responses": {
        "tools": [{"type": "function", "name": "get", "parameters": SCHEMA, "strict": True}],
        "tool_choice": {"type": "function", "name": "get"},
        "parallel_tool_calls": False,
        "text": {
            "format": {"type": "json_schema", "name": "output", "schema": SCHEMA, "strict": False}
        },
        "reasoning": {"effort": "high"},
        "max_output_tokens": 99,
        "temperature": 0.5,
    },
}


@pytest.mark.parametrize(("client", "upstream"), CROSSED)
def test_options_keep_their_meaning(gateway, provider, client, upstream):
    response = gateway(upstream).post(client, **OPTIONS[client])
    sent = wire.unmarked(provider.last.body)
    sent.get("response_format", {}).get("json_schema", {}).pop("strict", None)
    assert {name: sent.get(name) for name in OPTIONS[upstream]} == OPTIONS[upstream]
    assert "x-toolpost-dropped" not in response.headers


def test_error_flags_and_images_survive(gateway, provider):
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"},
    }
    result = {
        "type": "tool_result",
        "tool_use_id": "a",
        "is_error": True,
        "content": [{"type": "text", "text": "No."}, image],
    }
    use = {"type": "tool_use", "id": "a", "name": "get", "input": {}}
    history = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [use]},
        {"role": "user", "content": [result]},
    ]
    gateway("chat").post("messages", messages=history)
    assert provider.last.results == ["Error: No."]
    assert provider.last.body["messages"][-1]["content"][1]["image_url"] == {
        "url": "data:image/png;base64,AAAA"
    }


@pytest.mark.parametrize("client", PROTOCOLS)
@pytest.mark.parametrize("then", ["end", "cut"])
def test_a_cut_stream_is_an_error_event_and_never_a_success(
    gateway, provider, client, protocol, then
):
    whole = wire.WRITE[protocol](calls(*TWO, text="Some words first."), stream=True)
    provider.script(Raw([whole[: whole.index(b"id_1")]], then=then))
    with pytest.raises(SDK_ERRORS):
        gateway(protocol).turn(client, [{"role": "user", "content": "Hi"}], stream=True)


@pytest.mark.parametrize(("client", "upstream"), CROSSED)
def test_errors_keep_their_status_and_retry_after(gateway, provider, client, upstream, stream):
    provider.script(error(429, "Slow down, upstream-key", retry_after_ms="1500"))
    response = gateway(upstream, api_key="upstream-key").post(client, stream=stream)
    assert (response.status_code, response.headers["retry-after"]) == (429, "2")
    assert response.json()["error"]["message"] == "Slow down, [masked]"
    assert ("rate_limit_error" in response.text) == (client == "messages")


@pytest.mark.parametrize(
    ("client", "members", "named"),
    [
        ("chat", {"n": 2}, "n above 1"),
        (
            "chat",
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "input_audio",
        ),
        (
            "chat",
            {"messages": [{"role": "tool", "tool_call_id": "x", "content": ""}]},
            "answers no earlier call",
        ),
        ("chat", {"messages": [{"role": "user", "content": "a"}, 5]}, "messages[1]"),
        ("responses", {"previous_response_id": "r"}, "previous_response_id"),
        (
            "responses",
            {"tools": [{"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "web_search",
        ),
        ("responses", {"tools": [{"type": "web_search"}], "tool_choice": "required"}, "hosted"),
        ("responses", {"input": [{"type": "compaction"}]}, "compaction"),
        (
            "messages",
            {
                "tools": [{"type": "web_search_1", "name": "s"}],
                "tool_choice": {"type": "tool", "name": "s"},
            },
            "hosted",
        ),
    ],
)
def test_what_would_change_the_meaning_is_refused_by_name(
    gateway, provider, client, members, named
):
    response = gateway("messages" if client != "messages" else "chat").post(client, **members)
    assert (response.status_code, named in response.text, provider.requests) == (400, True, [])


def test_the_same_protocol_passes_through_untouched(gateway, provider, protocol, stream):
    reply = b": hi\n\n" * stream + wire.WRITE[protocol](calls(*TWO), stream).replace(
        b'"model"', b'"odd": 1.50, "model"'
    )
    provider.script(
        Raw(
            reply,
            content_type="text/event-stream" if stream else "application/json",
            headers={"request-id": "r"},
        )
    )
    through = gateway(protocol, api_key="upstream-key")
    headers = {
        "anthropic-version": "2026-10-21",
        "anthropic-beta": "b",
        "x-api-key": "client-key",
        "cookie": "c",
    }
    counted = {"stream_options": {"include_usage": True}} if stream else {}
    response = through.post(protocol, headers, stream=stream, unknown={"n": 2}, **counted)
    assert (response.content, response.headers["request-id"], provider.last.raw) == (
        reply,
        "r",
        response.request.content,
    )
    assert [
        provider.last.headers.get(name)
        for name in ("anthropic-version", "anthropic-beta", "cookie")
    ] == [
        "2026-10-21",
        "b",
        None,
    ]
    assert "client-key" not in str(provider.last.headers)
    provider.script(Raw('{"odd": "shape"}', 418, "application/json", {"retry-after": "3"}))
    response = through.post(protocol, stream=stream)
    assert (response.status_code, response.text, response.headers["retry-after"]) == (
        418,
        '{"odd": "shape"}',
        "3",
    )


def test_reasoning_carried_for_one_upstream_reaches_no_other(gateway, provider, protocol):
    other = "chat" if protocol != "chat" else "messages"
    provider.script(calls(*TWO, thought="Hmm"), "Done.")
    history = [{"role": "user", "content": "Hi"}]
    gateway(other).turn(protocol, history, stream=False)
    for upstream in set(PROTOCOLS) - {other}:
        gateway(upstream).turn(protocol, list(history), stream=False)
        assert len(provider.last.exchanges) == 2
        assert b"toolpost" not in provider.last.raw and b"Hmm" not in provider.last.raw


def test_system_messages_stay_in_place(gateway, provider):
    history = [{"role": "user", "content": "a"}, {"role": "system", "content": "b"}]
    gateway("chat").post("messages", system="top", messages=history)
    assert provider.last.body["messages"] == [{"role": "system", "content": "top"}, *history]
    gateway("messages").post("chat", messages=[{"role": "developer", "content": "top"}, *history])
    assert [block["text"] for block in provider.last.body["system"]] == ["top"]
    assert [block["text"] for block in provider.last.body["messages"][0]["content"]] == ["a", "b"]


def test_the_system_array_reaches_anthropic_unmerged(gateway, provider):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: a"},
        {"type": "text", "text": "b", "cache_control": {}},
    ]
    config = (
        f'[upstreams.a]\nbase_url = "{provider.url}"\nprotocol = "messages"\n'
        '[models.m]\nupstream = "a"\nmodel = "real"'
    )
    gateway(config=config).post("messages", system=system)
    assert (provider.last.body["system"], provider.last.body["model"]) == (system, "real")


def test_a_beta_header_and_its_field_are_dropped_together_and_named(gateway, provider):
    tools = [*TOOLS["messages"], {"type": "web_search_1", "name": "s"}]
    response = gateway("chat").post(
        "messages",
        {"anthropic-beta": "b"},
        tools=tools,
        **{"context_management": {"a": 1}, "a\r\nb": 1},
    )
    assert (
        response.headers["x-toolpost-dropped"]
        == "a__b,anthropic-beta,context_management,tools.web_search_1"
    )
    assert (
        "anthropic-beta" not in provider.last.headers
        and b"context_management" not in provider.last.raw
    )


def test_side_endpoints_are_forwarded_or_fail_fast(gateway, provider):
    provider.script(Raw({"input_tokens": 7}, content_type="application/json"))
    native, other = gateway("messages"), gateway("chat")
    assert (
        native.anthropic.beta.messages.count_tokens(
            model="m", messages=[], extra_query={"beta": "true"}
        ).input_tokens
        == 7
    )
    assert provider.last.path == "/v1/messages/count_tokens?beta=true"
    paths = ("/v1/messages/count_tokens", "/v1/responses/compact")
    assert [other.http.post(path, json={"model": "m"}).status_code for path in paths] == [404, 404]
    assert other.http.get("/v1/responses", headers={"upgrade": "websocket"}).status_code == 426


def test_overflow_is_worded_as_each_client_needs(gateway, provider):
    provider.script(error(500, "Context size has been exceeded."))
    through = gateway("chat")
    response = through.post("messages")
    assert (response.status_code, response.json()["error"]["message"][:18]) == (
        400,
        "prompt is too long",
    )
    last = events(through.post("responses", stream=True))[-1]
    assert (last["type"], last["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )


def test_codex_freeform_and_namespaced_tools_round_trip(gateway, provider):
    function = {"type": "function", "name": "b__c", "parameters": SCHEMA}
    tools = [{"type": "custom", "name": "apply_patch"}, {"type": "function", "name": "a__b__c"}]
    history = [
        {
            "type": "additional_tools",
            "tools": [{"type": "namespace", "name": "a", "tools": [function]}],
        }
    ]
    history += [{"role": "user", "content": "Hi"}]

    def answer(seen):
        patch, _, nested = (offered["function"]["name"] for offered in seen.body["tools"])
        return calls((patch, {"input": "*** Begin"}), (nested, {}))

    provider.answer, through = answer, gateway("chat")
    done = [
        e["item"]
        for e in events(through.post("responses", tools=tools, input=history, stream=True))
        if e["type"].endswith("item.done")
    ]
    assert [(i["type"], i.get("namespace"), i["name"], i.get("input")) for i in done] == [
        ("custom_tool_call", None, "apply_patch", "*** Begin"),
        ("function_call", "a", "b__c", None),
    ]
    outputs = [
        {"type": f"{item['type']}_output", "call_id": item["call_id"], "output": "ok"}
        for item in done
    ]
    through.post("responses", tools=tools, input=history + done + outputs)
    assert [(name, given) for _, name, given, _ in provider.last.exchanges] == answer(
        provider.last
    ).calls


def test_a_long_tool_name_is_aliased_and_restored(gateway, provider):
    provider.answer = lambda seen: calls((seen.body["tools"][0]["function"]["name"], {}))
    response = gateway("chat").post("messages", tools=[{"name": "x" * 100, "input_schema": SCHEMA}])
    assert (
        response.json()["content"][0]["name"],
        len(provider.last.body["tools"][0]["function"]["name"]),
    ) == (
        "x" * 100,
        64,
    )


def test_a_truncated_reply_hands_over_no_call(gateway, provider):
    provider.script(Turn("So.", TWO, cut=True))
    assert gateway("messages").turn("chat", [{"role": "user", "content": "Hi"}], stream=False) == (
        "So.",
        [],
        True,
    )


def test_an_id_is_legal_for_the_client_and_restored_for_its_origin(gateway, provider):
    provider.script(calls(("get", {}, "functions.get:0")), "Done.")
    through, history = gateway("chat"), [{"role": "user", "content": "Hi"}]
    through.turn("messages", history, stream=True)
    assert history[1]["content"][0].id.replace("_", "").replace("-", "").isalnum()
    through.turn("messages", history, stream=True)
    assert provider.last.exchanges[0][0] == "functions.get:0"


def test_flattening_a_schema_keeps_every_alternative(gateway, provider):
    branches = [
        {"properties": {"op": {"const": op}}, "required": ["op"]} for op in ("refund", "cancel")
    ]
    gateway("messages").post(
        "responses", tools=[{"type": "function", "name": "get", "parameters": {"oneOf": branches}}]
    )
    schema = provider.last.body["tools"][0]["input_schema"]
    assert (schema["properties"]["op"], schema["required"]) == (
        {"anyOf": [{"const": "refund"}, {"const": "cancel"}]},
        ["op"],
    )


def test_passing_through_masks_the_upstream_key_and_still_notices_a_cut(gateway, provider):
    through = gateway("chat", api_key="upstream-key")
    provider.script(
        Raw({"error": {"message": "Bad upstream-key"}}, content_type="application/json")
    )
    response = through.post("chat")
    assert (response.status_code, response.json()["error"]["message"]) == (200, "Bad [masked]")
    provider.script(Raw(b"data: keep-alive\n\n" + wire.sse([wire.chunk({"content": "a"})])))
    assert "error" in events(through.post("chat", stream=True))[-1]
