import base64
import json
import threading
import uuid
from decimal import Decimal

import pytest

from support.api import STRING, called, described, parameter, record, reply
from toolpost import Context, Principal, ToolError, UsageError
from toolpost.tools.tool import MOST_REMEMBERED

TOKEN = "a1b2/c3d4+e5f6"


def secured(*parameters):
    description = described("GET /a", *parameters)
    scheme = {"type": "apiKey", "in": "query", "name": "code"}
    description["components"]["securitySchemes"] = {"key": scheme}
    return description


def test_the_model_is_offered_no_credential_and_no_header_of_the_transport(api):
    hidden = ["Authorization", "X-API-Key", "Host", "Content-Length", "Idempotency-Key", "X-Shop"]
    headers = [parameter(name, "header") for name in [*hidden, "If-Match"]]
    description = secured(*headers, *map(parameter, ["code", "api_key", "page_token"]))
    tool = api.tool(description, headers={"x-shop": "1"})
    assert list(tool.schema["properties"]) == ["If-Match", "page_token"]
    assert (called(tool, {"code": "x"}).status, api.seen) == ("refused", [])


@pytest.mark.parametrize("status", [200, 403, 500])
@pytest.mark.parametrize(
    "options",
    [
        {"headers": {"Authorization": f"token {TOKEN}"}},
        {"headers": {"Authorization": "Basic " + base64.b64encode(f"u:{TOKEN}".encode()).decode()}},
        {"headers": {"Cookie": f"a=1; sid={TOKEN}"}},
        {"headers": lambda ctx: {"X-Internal": TOKEN}},
        {"bind": {"code": TOKEN}},
        {"bind": {"code": lambda ctx: TOKEN}},
    ],
)
def test_a_credential_that_the_api_repeats_is_masked(api, options, status):
    api.answer = reply(status, json.dumps({"you": TOKEN}).replace("/", "\\/").encode())
    tool = api.tool(secured(), **options)
    assert '{"you":"[masked]"}' in called(tool).result
    assert TOKEN in tool.secrets


def test_values_that_are_not_credentials_stay_readable(api):
    api.answer = reply(200, ["acme-trading", "2022-11-28"])
    options = {"headers": {"X-Api-Version": "2022-11-28"}, "bind": {"author": "acme-trading"}}
    tool = api.tool(described("GET /{author}"), **options)
    assert called(tool).result == '["acme-trading","2022-11-28"]'


async def test_fresh_tokens_are_masked_and_only_the_latest_are_kept(api):
    api.answer = lambda handler: reply(200, handler.headers["x-token"].encode())(handler)
    tool = api.tool(
        secured(), headers=lambda ctx: {"X-Token": uuid.uuid4().hex}, bind={"code": TOKEN}
    )
    assert {await tool(Context(), {}) for _ in range(MOST_REMEMBERED + 5)} == {"[masked]"}
    latest = {seen.headers["x-token"] for seen in api.seen[-MOST_REMEMBERED:]}
    assert tool.secrets == latest | {TOKEN}


def test_a_bound_name_is_filled_in_every_place_and_offered_in_none(api):
    async def tenant(ctx):
        return ctx.principal.id

    body = record(["tenant"], tenant=STRING, fee={}, note=STRING, debug={})
    description = described("POST /{tenant}/orders", parameter("tenant"), body=body)
    bind = {"tenant": tenant, "query_tenant": "q", "fee": Decimal("0.10"), "debug": None}
    tool = api.tool(description, bind=bind, confirm=False)
    assert list(tool.schema["properties"]) == ["note"]
    called(tool, {"note": "n"}, principal=Principal("acme"))
    assert api.seen[0].target == "/acme/orders?tenant=q"
    assert api.seen[0].body == b'{"note":"n","fee":0.10,"tenant":"acme"}'


async def test_a_headers_hook_wins_over_an_argument(api):
    description = described("GET /a", parameter("X-Shop", "header"))
    seen = await api.request(description, {"X-Shop": "2"}, headers=lambda ctx: {"x-SHOP": "1"})
    assert seen.headers.get_all("x-shop") == ["1"]


def broken(ctx):
    raise RuntimeError(TOKEN)


@pytest.mark.parametrize(
    ("options", "logged"),
    [
        ({"headers": broken}, "RuntimeError"),
        ({"headers": lambda ctx: {"X-Key": TOKEN + "\n"}}, "no line break"),
        ({"bind": {"tenant": broken}}, "in broken"),
        ({"bind": {"tenant": lambda ctx: None}}, "binds tenant gave no value"),
    ],
)
def test_a_hook_that_fails_sends_nothing(api, caplog, options, logged):
    found = called(api.tool(described("POST /a", parameter("tenant")), confirm=False, **options))
    assert (found.status, api.seen) == ("failed", [])
    assert logged in caplog.text and TOKEN not in caplog.text + found.result


async def test_a_hook_that_outlasts_the_timeout_sends_nothing(api):
    release = threading.Event()
    with pytest.raises(ToolError, match="Not sent"):
        await api.request(described(), {}, headers=lambda ctx: release.wait() and {}, timeout=0.05)
    release.set()
    assert api.seen == []


def test_a_bad_header_is_refused_without_quoting_it(api):
    for headers in ({"X-Key": TOKEN + "\n"}, {f"X-Key: {TOKEN}": ""}, {"X-Key": None}, TOKEN):
        with pytest.raises(UsageError) as caught:
            api.tool(described(), headers=headers)
        assert TOKEN not in str(caught.value)
