"""Which failures are tried again, and what the user is told."""

import itertools

import pytest

from support import wire
from support.provider import Raw, error
from support.wire import Turn
from toolpost import Agent
from toolpost.basics.messages import Options, text_message
from toolpost.client.session import ModelSession
from toolpost.protocols.errors import ProviderError, from_document


def run(model):
    return Agent(model, store=":memory:").sync.run("Go")


async def ask(channel):
    return await channel.ask([text_message("user", "Go")], Options(""), lambda pieces: None)


async def failure_of(channel):
    with pytest.raises(ProviderError) as raised:
        await ask(channel)
    return raised.value


def finishing(stream, **ending):
    usage = {"prompt_tokens": 7, "completion_tokens": 3}
    if not stream:
        return Raw({"choices": [ending], "usage": usage}, content_type="application/json")
    last = {"choices": [{"delta": {}, **ending}], "usage": usage}
    return Raw(wire.sse([wire.chunk({"content": "Half"}), last], done=True))


@pytest.mark.parametrize(
    "ending",
    [
        {"finish_reason": "insufficient_system_resource"},
        {"finish_reason": "function_call_filter: MALFORMED_FUNCTION_CALL"},
        {"finish_reason": "error"},
        {"finish_reason": "network_error"},
        {
            "finish_reason": "stop",
            "native_finish_reason": "MALFORMED_FUNCTION_CALL",
            "message": {"content": ""},
        },
    ],
)
async def test_a_finish_reason_that_reports_a_failure_is_retryable_and_billed(
    provider, stream, ending
):
    provider.script(finishing(stream, **ending))
    channel = ModelSession(provider.model())
    assert (await failure_of(channel)).retryable
    assert channel.spent.total_tokens == 10


def test_a_passing_failure_moves_on_to_the_fallback(provider, second_provider):
    provider.script(finishing(False, finish_reason="aborted"))
    assert run([provider.model(), second_provider.model()]).text == "Done."


@pytest.mark.parametrize("reason", ["content_filter: PROHIBITED_CONTENT", "SAFETY"])
async def test_a_filter_with_no_message_is_a_refusal(provider, reason):
    provider.script(finishing(False, finish_reason=reason))
    assert (await ask(ModelSession(provider.model()))).stop == "refusal"


@pytest.mark.parametrize(
    ("status", "fields", "retryable"),
    [
        (400, {"code": "tool_use_failed"}, True),
        (400, {"code": "output_parse_failed"}, True),
        (429, {"message": "You exceeded your current quota. Please retry in 9s."}, True),
        (429, {"message": "Rate limit reached. Upgrade at /settings/billing"}, True),
        (None, {"code": "server_error"}, True),
        (429, {"type": "insufficient_quota", "code": "anything"}, False),
        (429, {"code": "1113", "message": "余额不足或无可用资源包,请充值。"}, False),
        (429, {"message": "Your team has reached its monthly spending limit."}, False),
        (None, {"message": "Your credit balance is too low."}, False),
        (None, {"code": "cyber_policy"}, False),
        (None, {"code": "invalid_image_url"}, False),
        (None, {"code": "data_inspection_failed"}, False),
        (500, {"code": "sensitive_words_detected"}, False),
    ],
)
def test_an_error_is_judged_by_its_cause_and_not_by_its_status(status, fields, retryable):
    assert from_document({"error": {"message": "No."} | fields}, status).retryable == retryable


@pytest.mark.parametrize(
    ("document", "retryable"),
    [
        ({"base_resp": {"status_code": 1008, "status_msg": "The cause"}}, False),
        ({"base_resp": {"status_code": 1002, "status_msg": "The cause"}, "choices": None}, True),
        ({"code": 401, "msg": "The cause", "success": False}, False),
        ({"error_code": 18, "error_msg": "The cause"}, True),
        ({"success": False, "errors": [{"code": 400, "message": "The cause"}]}, False),
    ],
)
async def test_an_error_inside_a_200_keeps_its_message(
    provider, protocol, stream, document, retryable
):
    provider.script(Raw(f"data: {wire.dump(document)}\n\n" if stream else document))
    failure = await failure_of(ModelSession(provider.model(protocol)))
    assert (failure.message, failure.retryable) == ("The cause", retryable)


@pytest.mark.parametrize(
    ("message", "overflow"),
    [
        ("Prompt 超长", True),
        ("The input (9000 tokens) is longer than the model's context length (8192 tokens).", True),
        ("prompt token count of 9000 exceeds the limit of 8192", True),
        ("Please reduce the length of the messages or completion.", True),
        ("Input length (9000) exceeds the maximum allowed length (8192).", True),
        ("The prompt (9000 tokens) is longer than the maximum model length of 8192.", True),
        ("Invalid 'input[3].call_id': string too long.", False),
        ("max_tokens is too large: 32000.", False),
        (
            "This prompt (9,120 tokens) is too long to fit the model's context length of 8,192.",
            True,
        ),
        ("The conversation has 9120 tokens, which is more than this model accepts.", True),
        ("n_ctx is 4096, and the request does not fit", True),
        ("Your input of 9000 tokens is more than your limit of 6000 tokens per minute.", False),
        ("The image is too large for the context window.", False),
        ("Too many tokens, please wait before trying again.", False),
    ],
)
def test_a_full_context_is_told_from_other_limits(message, overflow):
    assert ProviderError(message, 400).overflow == overflow


def test_the_cause_that_a_router_wraps_is_read():
    wrapped = {"message": "Provider returned error", "metadata": {"raw": "prompt is too long"}}
    assert from_document({"error": wrapped}, 400).overflow


@pytest.mark.parametrize("awaited", [False, True])
@pytest.mark.parametrize("length", [20, 1500])
async def test_each_request_gets_a_fresh_key_and_none_is_shown(provider, awaited, length):
    numbers = itertools.count()

    def fetch():
        return f"rotating-{next(numbers)}-".ljust(length, "z")

    async def fetch_later():
        return fetch()

    provider.answer = lambda seen: error(401, f"Refused {seen.headers['authorization']}")
    model = provider.model(api_key=fetch_later if awaited else fetch)
    channel = ModelSession(model)
    told = [channel.explain(await failure_of(channel)) for _ in range(2)]
    sent = [seen.headers["authorization"].removeprefix("Bearer ") for seen in provider.requests]
    assert model.endpoint.secrets() == sent and sent[0] != sent[1]
    assert all("Refused Bearer [masked]" in text and "rotating" not in text for text in told)


def test_a_key_function_that_fails_is_named_without_its_text(provider, second_provider):
    def fetch():
        raise PermissionError("client_secret hunter2-hunter2 is wrong")

    reason = run(provider.model(api_key=fetch)).reason
    assert "raised PermissionError" in reason and "hunter2" not in reason
    assert "must return the key" in run(provider.model(api_key=lambda: None)).reason
    second_provider.script(Turn("Fine."))
    assert run([provider.model(api_key=fetch), second_provider.model()]).text == "Fine."
    assert provider.requests == []
