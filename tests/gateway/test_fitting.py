"""Requests that an upstream would refuse as they stand."""

import pytest

from support import small_model
from support.gateway import SCHEMA, TOOLS
from support.provider import error
from support.wire import Turn
from toolpost import Agent
from toolpost.basics.messages import text_message

CLOSED = SCHEMA | {"required": ["id"], "additionalProperties": False}


def dropped(response):
    assert response.status_code == 200, response.text
    return response.headers.get("x-toolpost-dropped", "").split(",")


def refusing(provider, holds, message, status=400):
    provider.answer = lambda seen: error(status, message) if holds(seen.body) else "Done."


@pytest.mark.parametrize(
    "message",
    [
        "`{}` is deprecated for this model.",
        "Unsupported parameter: '{}' is not supported with this model.",
        "Unsupported value: '{}' does not support 0.2 with this model.",
    ],
)
@pytest.mark.parametrize("name", ["temperature", "top_p"])
def test_sampling_is_dropped_only_for_the_model_that_refuses_it(gateway, provider, name, message):
    refusing(provider, lambda body: name in body and body["model"] == "new", message.format(name))
    through = gateway("messages")
    for model, lost in (("new", name), ("new", name), ("old", "")):
        assert dropped(through.post("chat", model=model, **{name: 0.2})) == [lost]
    assert [name in seen.body for seen in provider.requests] == [True, False, False, True]


def test_a_refusal_of_something_else_is_passed_on_after_one_request(gateway, provider):
    provider.script(error(400, "tools[0].name is not supported"))
    response = gateway("messages").post("chat", temperature=0.2, reasoning_effort="low")
    assert (response.status_code, len(provider.requests)) == (400, 1)


def test_an_effort_steps_down_to_the_nearest_that_is_taken(gateway, provider):
    through, config = gateway("chat"), {"effort": "max"}
    assert dropped(through.post("messages", model="new", output_config=config)) == [""]
    assert provider.last.body["reasoning_effort"] == "max"
    message = "reasoning_effort must be one of 'low', 'medium' or 'high'."
    refusing(provider, lambda body: body["reasoning_effort"] != "high", message)
    assert dropped(through.post("messages", output_config=config)) == ["reasoning_effort"]
    assert provider.last.body["reasoning_effort"] == "high"


@pytest.mark.parametrize(
    ("message", "most"),
    [
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("max_tokens is too large: 32000. This model supports at most 16384 tokens.", 16384),
        ("max_tokens: 32000 > 4096, the most for claude-3-haiku-20240307", 4096),
        ("max_tokens is too large", 4096),
    ],
)
def test_the_output_limit_is_lowered_to_what_the_model_takes(gateway, provider, message, most):
    refusing(provider, lambda body: body["max_tokens"] > most, message)
    assert dropped(gateway("chat").post("messages", max_tokens=32000)) == ["max_tokens"]
    assert provider.last.body["max_tokens"] == most


def test_the_output_limit_gives_way_to_a_prompt_that_fits(gateway, provider):
    provider.answer = small_model.small_model(lambda seen: Turn("Done."))
    through, options = gateway("chat"), {"model": small_model.NAME, "max_tokens": 4096}
    nearly_full = "four" * (small_model.WINDOW - 3000)
    assert dropped(through.post("messages", prompt=nearly_full, **options)) == ["max_tokens"]
    assert dropped(through.post("messages", **options)) == [""]
    full = through.post("messages", prompt="four" * small_model.WINDOW, **options)
    assert (full.status_code, "prompt is too long" in full.text) == (400, True)


@pytest.mark.parametrize(
    ("message", "status"),
    [
        ("System message must be at the beginning.", 400),
        ("Conversation roles must alternate user/assistant/user/assistant/...", 500),
    ],
)
@pytest.mark.parametrize("client", ["messages", "responses", "the loop"])
def test_a_late_system_message_becomes_the_users_where_it_is_refused(
    gateway, provider, client, message, status
):
    refusing(provider, lambda body: len(body["messages"]) > 1, message, status)
    history = [{"role": "user", "content": "List."}, {"role": "system", "content": "Read only."}]
    if client == "the loop":
        earlier = [text_message(turn["role"], turn["content"]) for turn in history]
        run = Agent(provider.model(), store=":memory:").sync.run("Go.", history=earlier)
        assert run.text == "Done."
    else:
        member = "input" if client == "responses" else "messages"
        assert gateway("chat").post(client, **{member: history}).status_code == 200
    (sent,) = provider.last.body["messages"]
    assert (sent["role"], sent["content"][:17]) == ("user", "List.\n\nRead only.")


@pytest.mark.parametrize(
    ("schema", "strict", "lost"),
    [(CLOSED, True, ""), (CLOSED | {"required": []}, False, "strict")],
)
def test_an_enforced_format_is_strict_where_openai_can_enforce_it(
    gateway, provider, schema, strict, lost
):
    config = {"format": {"type": "json_schema", "schema": schema}}
    assert dropped(gateway("responses").post("messages", output_config=config)) == [lost]
    sent = provider.last.body["text"]["format"]
    assert (sent["strict"], sent["schema"]) == (strict, schema)


def test_a_strict_tool_that_anthropic_cannot_enforce_is_sent_loose(gateway, provider):
    bounded = CLOSED | {"properties": {"id": {"type": "integer", "minimum": 1}}}
    tools = [
        {"type": "function", "name": name, "parameters": schema, "strict": True}
        for name, schema in (("a", CLOSED), ("b", bounded))
    ]
    assert dropped(gateway("messages").post("responses", tools=tools)) == ["strict"]
    assert [tool.get("strict") for tool in provider.last.body["tools"]] == [True, None]


@pytest.mark.parametrize(
    ("client", "hosted"),
    [
        ("messages", {"type": "web_search_20250305", "name": "web_search"}),
        ("responses", {"type": "web_search"}),
    ],
)
def test_a_request_that_only_a_hosted_tool_could_serve_is_refused(
    gateway, provider, client, hosted
):
    through = gateway("chat")
    refused = through.post(client, tools=[hosted])
    assert (refused.status_code, provider.requests) == (400, [])
    assert "web_search" in refused.text
    beside = through.post(client, tools=[hosted, *TOOLS[client]])
    assert dropped(beside) == [f"tools.{hosted['type']}"]


def test_one_keys_lessons_do_not_change_anothers_requests(gateway, provider):
    config = f"""
    upstreams.a = {{ base_url = "{provider.url}", protocol = "messages" }}
    models.m.upstream = "a"
    keys.one.key = "first-key"
    keys.two.key = "second-key"
    """
    provider.script(error(400, "temperature is not supported"), "Done.")
    through = gateway(config=config)
    for key, lost in (("first-key", "temperature"), ("second-key", "")):
        assert dropped(through.post("chat", {"x-api-key": key}, temperature=0.2)) == [lost]
