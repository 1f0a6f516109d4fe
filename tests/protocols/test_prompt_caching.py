"""Prompt caching, in the loop and through the gateway."""

from decimal import Decimal

import pytest

from support import wire
from support.billing import Billing
from support.provider import Raw, error
from support.wire import Turn, calls
from toolpost import Agent, Limits, Model, Price, tool

RULES = "Answer from the handbook, and cite its pages. " * 200
HOUR = {"type": "ephemeral", "ttl": "1h"}
CLAUDE = "anthropic/claude-sonnet-4-5"


@tool(effect="read")
def read_page(number: int) -> str:
    """Read a page of the handbook."""
    return f"Page {number}. " + "A parcel may be sent back. " * 100


def run(model):
    agent = Agent(model, [read_page], instructions=RULES, store=":memory:")
    return agent.sync.run("Sum it up.", limits=Limits(rounds=25, calls=100))


def reading(rounds, at_once):
    def think(seen):
        done = len(seen.exchanges)
        if done == (rounds - 1) * at_once:
            return Turn("Done.")
        pages = range(done, done + at_once)
        return calls(*[("read_page", {"number": page}, f"toolu_{page}") for page in pages])

    return think


def marks(value):
    if isinstance(value, dict):
        own = [value["cache_control"]] if "cache_control" in value else []
        return own + marks(list(value.values()))
    return [mark for item in value for mark in marks(item)] if isinstance(value, list) else []


@pytest.mark.parametrize("client", ["direct", "chat", "responses"])
def test_twenty_rounds_cost_at_most_30_percent(gateway, provider, client):
    provider.answer = account = Billing(reading(rounds=20, at_once=1))
    model = provider.model("messages", price=Price(1, 5, cache_read="0.1", cache_write="1.25"))
    if client != "direct":
        model = Model("m", protocol=client, base_url=gateway("messages").url, price=model.price)
    done = run(model)
    assert (done.text, len(provider.requests)) == ("Done.", 20)
    assert account.paid <= 0.3 * account.uncached
    assert float(done.cost.model) * 10**6 == pytest.approx(account.paid)


def test_without_the_cache_the_same_run_pays_in_full(provider):
    provider.answer = account = Billing(reading(rounds=3, at_once=1))
    run(provider.model("messages", cache=False))
    assert account.paid == account.uncached and marks(provider.last.body) == []


def test_a_round_longer_than_the_providers_look_back_still_reads_the_cache(provider):
    provider.answer = Billing(reading(rounds=4, at_once=12))
    usage = run(provider.model("messages")).usage
    last_request = len(provider.last.raw) // 4
    assert usage.cache_read_tokens and usage.cache_write_tokens < last_request * 1.1


def test_thinking_is_never_marked(provider):
    content = [{"type": "text", "text": "So."}, {"type": "redacted_thinking", "data": "x"}]
    provider.script(Raw({"content": content, "stop_reason": "pause_turn"}), "Done.")
    run(provider.model("messages"))
    sent = provider.last.body["messages"][-1]["content"]
    assert ["cache_control" in block for block in sent] == [True, False]


def test_marks_in_extra_body_are_the_only_ones(provider):
    run(provider.model("messages", extra_body={"cache_control": HOUR}))
    assert marks(provider.last.body) == [HOUR]


@pytest.mark.parametrize(("name", "count"), [(CLAUDE, 1), ("openai/gpt-5", 0)])
def test_openrouter_is_asked_to_cache_only_the_models_that_need_asking(provider, name, count):
    run(Model(f"openrouter/{name}", base_url=provider.url, api_key="k"))
    assert len(marks(provider.last.body)) == count


REFUSALS = [
    error(400, "messages.0.content.0.cache_control: Extra inputs are not permitted"),
    error(400, "This model does not support prompt caching."),
    error(422, "body.system: Input should be a valid string"),
    error(400, "messages[0].content must be a string"),
    Raw({"detail": [{"loc": ["system", 0, "cache_control"], "msg": "Not permitted"}]}, 422),
]


@pytest.mark.parametrize("refusal", REFUSALS)
@pytest.mark.parametrize("client", ["direct", "chat"])
def test_an_endpoint_that_refuses_marks_is_asked_once_with_them(gateway, provider, client, refusal):
    provider.answer = lambda seen: refusal if marks(seen.body) else "Done."
    model = provider.model("messages")
    if client != "direct":
        model = Model("m", protocol=client, base_url=gateway("messages").url, retries=0)
    assert [run(model).text, run(model).text] == ["Done.", "Done."]
    assert [bool(marks(seen.body)) for seen in provider.requests] == [True, False, False]
    assert provider.last.body["system"] == RULES


def test_a_refusal_that_dropping_marks_does_not_cure_leaves_the_cache_on(provider):
    provider.script(REFUSALS[0], REFUSALS[0], "Done.")
    model = provider.model("messages")
    assert [run(model).status, run(model).status] == ["failed", "done"]
    assert marks(provider.last.body)


def test_a_clients_own_marks_stay_where_it_put_them(gateway, provider):
    def marked(text):
        return [{"type": "text", "text": text, "cache_control": HOUR}]

    call = {"id": "a", "type": "function", "function": {"name": "get", "arguments": "{}"}}
    history = [
        {"role": "system", "content": marked("Rules")},
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": marked("Result")},
        {"role": "user", "content": "And?"},
    ]
    tools = [{"type": "function", "function": {"name": "get"}, "cache_control": HOUR}]
    response = gateway("messages").post("chat", messages=history, tools=tools)
    sent = provider.last.body
    owners = [sent["tools"][0], sent["system"][0], sent["messages"][2]["content"][0]]
    assert [owner["cache_control"] for owner in owners] == marks(sent) == [HOUR] * 3
    assert "x-toolpost-dropped" not in response.headers


def test_of_too_many_marks_the_last_four_are_kept(gateway, provider):
    parts = [{"type": "text", "text": f"Part {n}", "cache_control": HOUR} for n in range(6)]
    gateway("messages").post("chat", prompt=parts)
    sent = provider.last.body["messages"][0]["content"]
    assert ["cache_control" in block for block in sent] == [False] * 2 + [True] * 4


def test_marks_that_an_upstream_has_no_place_for_are_named(gateway, provider):
    parts = [{"type": "text", "text": "Hi", "cache_control": HOUR}]
    response = gateway("chat").post("messages", prompt=parts)
    assert response.headers["x-toolpost-dropped"] == "cache_control"
    assert marks(provider.last.body) == []


@pytest.mark.parametrize("price", [None, Price(3, 15, cache_read="0.3", cache_write="3.75")])
def test_an_hours_write_costs_twice_the_input(provider, stream, price):
    split = {"ephemeral_5m_input_tokens": 6000, "ephemeral_1h_input_tokens": 4000}
    reply = wire.messages(Turn("Hi", usage=(0, 0, 0, 10_000)), stream)
    detail = f'"cache_creation": {wire.dump(split)}, "input_tokens"'.encode()
    provider.script(Raw(reply.replace(b'"input_tokens"', detail, 1)))
    done = run(Model(CLAUDE, base_url=provider.url, api_key="k", price=price))
    assert done.cost.model == (6000 * Decimal("3.75") + 4000 * 6) / 10**6
