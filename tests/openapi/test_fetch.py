import json
from pathlib import Path

import pytest
import yaml

from support.api import described, parameter, reply
from toolpost import Context, ToolpostError, UsageError, openapi
from toolpost.openapi import fetch, yaml_loader

YAML = """\
openapi: 3.1.0
servers: [{url: "http://127.0.0.1:9"}]
x-common: &text {type: string, maxLength: 5}
paths:
  /lamps:
    post:
      operationId: 1001
      summary: 开灯
      requestBody:
        content:
          application/json:
            schema:
              required: [on]
              properties:
                on: {enum: [yes, no, off, NO, 2024-01-01, 12:30, 007, 1_000, =, 1e3, true, null]}
                200: {<<: *text, maxLength: 9}
                note: {type: [string, null]}
      responses:
        200: {description: Done, content: {application/vnd.lamp+json: {}}}
"""


def from_text(text, name="api.yaml", allow=("1001",), encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return openapi.load(name, allow=allow)[0]


def test_yaml_values_and_keys_mean_what_they_would_in_json():
    texts = ["yes", "no", "off", "NO", "2024-01-01", "12:30", "007", "1_000", "="]
    schema = from_text(YAML).schema
    assert schema["required"] == ["on"]
    assert schema["properties"] == {
        "on": {"enum": [*texts, 1000.0, True, None]},
        "200": {"type": "string", "maxLength": 9},
        "note": {"type": ["string", "null"]},
    }


@pytest.mark.parametrize("name", ["api.yaml", "api.json", "api"])
def test_a_file_saved_on_windows_gives_the_same_tool(name):
    text = json.dumps(yaml_loader.parse(YAML), indent=2) if name == "api.json" else YAML
    tool = from_text("\ufeff" + text.replace("\n", "\r\n"), name)
    assert (tool.description, tool.schema) == ("开灯", from_text(YAML).schema)


async def test_a_dict_that_was_read_as_yaml_1_1_loads(api):
    day = {"type": "string", "enum": yaml.safe_load("[2024-01-01]")}
    responses = {200: {"content": {"application/vnd.lamp+json": {}}}}
    description = described("GET /a", parameter("day", schema=day), responses=responses)
    assert api.tool(description).schema["properties"]["day"]["enum"] == ["2024-01-01"]
    assert (await api.request(description, {})).headers["accept"] == "application/vnd.lamp+json"


def bomb(use):
    levels = [f"a{n}: &a{n} {use(f'*a{n - 1}')}" for n in range(1, 40)]
    return "\n".join(["openapi: 3.0.0", "a0: &a0 {k: v}", *levels])


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", bomb(lambda alias: f"[{alias}, {alias}]"), "aliases stand for more than"),
        ("a.yaml", bomb(lambda alias: f"{{<<: [{alias}, {alias}]}}"), "aliases stand for more"),
        ("a.yaml", "a: " + "[" * 201 + "]" * 201, "nests deeper than 200"),
        ("a.json", '{"a":' + "[" * 100_000, "nests too deeply"),
        ("a.yaml", "paths:\n  /a: {}\n  /a: {}", "line 3: the key '/a' appears twice"),
        ("a.yaml", "paths:\n  {id}: {}", "line 2: a key must be text"),
        ("a.yaml", "a:\n\tb: 1", "not valid YAML, at line 2: it has a tab"),
        ("a.yaml", "é: 工单\na:\n\tb: 1", "not valid YAML, at line 3: it has a tab"),
        ("a.JSON", '// Ours\n{"openapi": "3.0.0"}', "not valid JSON: .* line 1"),
        ("docs", "\n<!DOCTYPE html>\n<title>Swagger UI</title>", "is a web page"),
        ("a.yaml", "a: !!python/name:os.getcwd", "not valid YAML, at line 1"),
        ("a.yaml", "a: !!map b", "not valid YAML, at line 1"),
        ("a.yaml", "a: \x00", "not valid YAML"),
        ("a.json", '{"openapi": "3.0.0",\n}', "not valid JSON: .* line 2"),
        ("a.yaml", "", "not an API's description"),
        ("a.yaml", "openapi: 4.0.0", "version '4.0.0'"),
        ("a.yaml", "swagger: 2.0\npaths: [a]", "at paths"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_with_the_cause(name, text, message):
    with pytest.raises(UsageError, match=f"^{name}.*{message}"):
        from_text(text, name)


def test_a_file_that_cannot_be_read_is_named(monkeypatch):
    with pytest.raises(UsageError, match=r"missing\.yaml cannot be read"):
        openapi.load("missing.yaml", allow=[])
    with pytest.raises(UsageError, match="not UTF-8"):
        from_text(YAML, encoding="utf-16")
    monkeypatch.setattr(fetch, "MAX_DESCRIPTION_BYTES", 10)
    with pytest.raises(UsageError, match="is larger than"):
        from_text(YAML)


async def test_a_relative_server_is_found_from_the_descriptions_url(api):
    api.answer = reply(200, described() | {"servers": [{"url": "../v2"}]})
    (tool,) = openapi.load(f"{api.url}/docs/spec/openapi.json", allow=["op"])
    await tool(Context(), {})
    assert api.seen[-1].target == "/docs/v2/things"


def test_headers_go_with_the_fetch_only_to_the_api_itself(api, other_api):
    api.answer = other_api.answer = reply(200, described())
    for server in (api, other_api):
        openapi.load(server.url, allow=["op"], base_url=api.url, headers={"X-Key": "k" * 10})
    assert (api.seen[0].headers["x-key"], other_api.seen[0].headers["x-key"]) == ("k" * 10, None)


def test_a_fetched_description_cannot_send_credentials_elsewhere(api, other_api):
    api.answer = reply(200, described() | {"servers": [{"url": other_api.url}]})
    assert openapi.load(api.url, allow=["op"])
    with pytest.raises(UsageError, match="Pass base_url"):
        openapi.load(api.url, allow=["op"], headers={"X-Key": "k" * 10})


def test_a_failed_fetch_does_not_quote_the_query(api):
    api.answer = reply(404)
    with pytest.raises(ToolpostError) as caught:
        openapi.load(f"{api.url}/spec?token=abc", allow=["op"])
    assert str(caught.value) == f"{api.url}/spec cannot be fetched: it answered 404 Not Found."


def test_a_description_that_needs_credentials_says_how_to_send_them(api):
    api.answer = reply(401)
    with pytest.raises(ToolpostError, match="both headers and a base_url"):
        openapi.load(api.url, allow=["op"], headers={"X-Key": "k" * 10})


def test_a_ref_fetches_nothing(api):
    Path("local.json").write_text('{"type": "string"}')
    for address in (f"{api.url}/schema.json", "local.json", Path("local.json").absolute().as_uri()):
        with pytest.raises(UsageError, match=r"op cannot be a tool: .* is not fetched"):
            api.tool(described("POST /a", body={"$ref": address}))
    assert api.seen == []
