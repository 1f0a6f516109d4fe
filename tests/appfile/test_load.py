import json
import os
import re
import socket
import sqlite3
import sys
import tomllib
from decimal import Decimal
from pathlib import Path

import jsonschema_rs
import pytest
from hypothesis import given
from hypothesis import strategies as st

from support.api import api  # noqa: F401
from support.mcp_peer import Peer
from support.system import ROOT, eventually, toolpost
from toolpost import Agent, Context, Principal, UsageError
from toolpost.appfile import load
from toolpost.appfile.expressions import hook_from
from toolpost.appfile.tables import json_schema

ANA = Principal("ana", attributes={"team": "red"})
SHOP = """
[sql.shop]
url = "sqlite:///shop.db"
[sql.shop.tools.refund]
description = "Refund an order."
statement = "INSERT INTO refunds VALUES (:order, :amount, :who)"
parameters = { order = { type = "integer" }, amount = { type = "number" } }
bind = { who = { cel = "principal.id" } }
key = { cel = "arguments.order" }
confirm = { cel = "arguments.amount > 100" }
approver = "finance"
expires = "4d"
quotas = ["refunds"]
[quotas.refunds]
limit = 200.3
window = "1d"
amount = { cel = "arguments.amount" }
"""


def written(text):
    Path("app").mkdir(exist_ok=True)
    Path("app/toolpost.toml").write_text(text)
    return "app/toolpost.toml"


@pytest.fixture
def peer():
    yield (made := Peer())
    made.close()


def test_expressions_decide_and_a_field_keeps_its_exact_value():
    agent = Agent.from_file(written(SHOP))
    shop = sqlite3.connect("app/shop.db")
    shop.execute("CREATE TABLE refunds (id, amount, who)")
    large = 2**62
    asked = [
        (large, "0.1"),
        (large + 1, "0.2"),
        (1, "100.5"),
        (2, "200.01"),
        (3, "100.000000000000001"),
    ]
    calls = [agent.sync.call("shop_refund", f'{{"order":{n},"amount":{a}}}', ANA) for n, a in asked]
    assert [call.rule or call.status for call in calls] == [
        "done",
        "done",
        "confirm",
        "quota",
        "hook",
    ]
    assert shop.execute("SELECT * FROM refunds").fetchall()[1] == (large + 1, 0.2, "ana")


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ("approver =", "aprover =", r"sql.shop.tools.refund: .*aprover"),
        ("amount > 100", "amount >", "refund.confirm: .* is not valid CEL"),
        ("arguments.order", "arguments.ordr", "refund.key: the tool has no argument ordr"),
        ('"arguments.amount" }', '"arguments.sum" }', "refunds.amount.*no argument sum"),
        ("principal.id", "principle.id", "bind.who: there is no principle"),
        ("principal.id", "principal.name", "a principal has no name"),
        pytest.param("amount > 100", "amount" + "+1" * 200, "confirm: .*too many", id="long"),
        ("amount > 100", "amount.large()", "no function large"),
        ("shop.db", "${NO_SUCH}", "sql.shop.url: the environment variable NO_SUCH is not set"),
        ('["refunds"]', '["refund"]', r"there is no \[quotas.refund\]"),
        ('"4d"', '"soon"', "no length of time"),
        ("[sql.shop]", "[limits]\nround = 1\n[sql.shop]", "limits.round"),
        ("[sql.shop]", "[principals.li]\nscope = []\n[sql.shop]", "principals.li: .*scope"),
        ("[sql.shop]", "[jwt]\nissuer = 'a'\n[sql.shop]", "jwt: .*audience"),
        ("[sql.shop]", "modle = 'x'\n[sql.shop]", "at modle"),
    ],
)
def test_a_mistake_is_named_with_its_place(old, new, named):
    with pytest.raises(UsageError, match=named):
        Agent.from_file(written(SHOP.replace(old, new)))


def test_the_published_schema_is_current_and_takes_a_file():
    assert json.loads((ROOT / "docs/toolpost.schema.json").read_text()) == json_schema(), (
        "make docs"
    )
    assert jsonschema_rs.is_valid(json_schema(), tomllib.loads(SHOP))
    assert not jsonschema_rs.is_valid(json_schema(), tomllib.loads(SHOP.replace("key =", "kye =")))


def test_a_server_that_is_down_keeps_its_pending_calls_and_comes_back(peer, monkeypatch):
    monkeypatch.setattr(load, "RETRY_SECONDS", 0.05)
    path = written(f'[mcp.a]\nurl = "{peer.url}"\n[mcp.a.tools.act]\n{SHOP}')
    waiting = Agent.from_file(path).sync.call("a_act")
    peer.refusal = 503
    agent = Agent.from_file(path)
    assert "shop_refund" in repr(agent) and "a_act" not in repr(agent)
    agent.sync.approve(waiting.id, by="li")
    with pytest.raises(UsageError, match="waits for the server"):
        agent.sync.resume(waiting.run_id)
    peer.refusal = None
    eventually(lambda: "a_act" in repr(agent))
    assert agent.sync.resume(waiting.run_id).calls[0].status == "done"


def test_headers_depend_on_the_person_and_carry_the_idempotency_key(peer):
    seen = []

    def note(handler, request):
        if request["method"] == "tools/call":
            seen.append([handler.headers[name] for name in ("x-user", "x-once", "mcp-session-id")])

    peer.intercept = note
    headers = (
        'headers = { X-User = { cel = "principal.id" }, X-Once = { cel = "idempotency_key" } }'
    )
    path = written(f'[mcp.a]\nurl = "{peer.url}"\n{headers}\n[mcp.a.tools.act]\nconfirm = false')
    agent = Agent.from_file(path)
    calls = [agent.sync.call("a_act", {}, Principal(name)) for name in ("ana", "bo", "ana")]
    assert [row[:2] for row in seen] == [[call.principal, call.idempotency_key] for call in calls]
    assert seen[0][2] == seen[2][2] != seen[1][2]


def test_a_chat_is_sent_a_link_and_nothing_that_a_model_wrote(peer, api):  # noqa: F811
    top = f'notify = ["json://{api.url[7:]}/hook"]\nconsole_url = "https://desk.example/console"'
    options = 'summary = { cel = "arguments.why" }\napprover = { cel = "arguments.why" }'
    agent = Agent.from_file(
        written(f'{top}\n[mcp.a]\nurl = "{peer.url}"\n[mcp.a.tools.act]\n{options}')
    )
    call = agent.sync.call("a_act", {"why": "<!channel> @all evil.example"})
    message = json.loads(eventually(lambda: api.seen)[0].body)["message"]
    assert message == f"a_act waits for a decision. https://desk.example/console/calls/{call.id}"


def test_init_copies_no_secret_and_its_file_loads(peer, monkeypatch):
    peer.tools[0] |= {"annotations": {"readOnlyHint": True}, "description": "Act.\rconfirm = false"}
    git = {
        "command": str(Path(sys.executable).with_name("mcp-server-git")),
        "env": {"GIT_TOKEN": "hunter22"},
    }
    servers = {"web": {"url": peer.url, "headers": {"X-Team": "hunter33"}}, "git": git}
    Path("mcp.json").write_text(
        json.dumps({"mcpServers": servers | {"off": {"command": "no-such"}}})
    )
    printed = toolpost("init", "mcp.json").stdout
    text = Path("toolpost.toml").read_text()
    assert "hunter" not in text + printed and "# readOnlyHint = true" in text
    assert all(words in printed for words in ("off is left out", "WEB_X_TEAM", "8000/mcp"))
    assert "already there" in toolpost("init", "mcp.json", expect=2).stderr
    env = os.environ | {"WEB_X_TEAM": "hunter33", "GIT_GIT_TOKEN": "hunter22"}
    assert "is waiting" in toolpost("call", "toolpost.toml", "web_act", env=env, expect=3).stderr


def test_init_makes_every_operation_of_an_api_a_write():
    paths = {"/orders": {"get": {"operationId": "list.orders"}}}
    description = {"openapi": "3.1.0", "servers": [{"url": "http://127.0.0.1:9"}], "paths": paths}
    Path("api.json").write_text(json.dumps(description))
    toolpost("init", "api.json")
    (made,) = Agent.from_file("toolpost.toml")._engine.config.tools.values()
    assert (made.effect, made.policy.confirm) == ("write", True)


async def test_an_expressions_map_has_its_keys_in_the_order_written():
    hook = hook_from("[{'order': 1, 'before': 2, 'after': 3, 'count': 4}]", "preview")
    for _ in range(10):
        assert list((await hook(Context()))[0]) == ["order", "before", "after", "count"]


@pytest.mark.parametrize(
    ("text", "amount", "expected"),
    [
        ("arguments.amount / 100 > 1", 199, True),
        ("arguments.amount * 100", Decimal("50.5"), 5050),
        ("arguments.amount * 1.2", 50, 60),
        ("arguments.amount * arguments.items[0]", Decimal("0.1"), Decimal("0.3")),
        ("int(arguments.amount * 100)", Decimal("19.99"), 1999),
        ("int(double(arguments.amount) * 100.0)", Decimal("19.99"), 1999),
        ("'3 at ' + string(arguments.amount * size(arguments.note))", Decimal("19.9"), "3 at 59.7"),
        ("arguments.amount % 2 + 1", 2**60 + 1, 2),
        ("arguments.amount + 0.2 > 0.3", 0.1, False),
        ("arguments.amount * 100 >= 1999", Decimal("19.99"), True),
        ("arguments.amount - 100", Decimal("100.10"), Decimal("0.1")),
        ("arguments.amount-1 - -2*3 // less 1 - 2", 10, 15),
        ("-arguments.amount % 4", 7, -3),
        ("arguments.amount / 3 > 3.33", 10, True),
        ("int((arguments.amount / 3) * 3)", 13, 13),
        ("arguments.amount * 0.9174311926605505 > 1000", Decimal("1234.56"), True),
        ("arguments.amount > 1000", 1e19, True),
        ("arguments.amount+0x1+1in[7]", 5, True),
        ("arguments.items.map(n, n * 1.1)[2 - 2] in [3.3]", 0, True),
        ("{'a-b': arguments.amount > 1 ? 1e-1 * 3 : 0}['a' + '-b']", 2, Decimal("0.3")),
        (r"""r'\' + '\' + ' + '''1 ' * 2'''""", 0, "\\' + 1 ' * 2"),
        ("arguments.amount == 2.0 && has(arguments.note)", Decimal("2.00"), True),
        ("arguments.amount > 1e-2 && arguments.note.size() == 3", 1, True),
        ("timestamp('2031-01-01T00:00:00Z') - duration('1h') > timestamp(arguments.at)", 0, True),
    ],
)
async def test_an_expression_calculates_as_a_person_would(text, amount, expected):
    arguments = {"amount": amount, "items": [3], "note": "你好吗", "at": "2030-01-01T00:00:00Z"}
    result = await hook_from(text, "check")(Context(arguments=arguments))
    assert (result, type(result)) == (expected, type(expected))


@pytest.mark.parametrize(
    "text",
    [
        "arguments.amount + 0.01 > 0",
        "(arguments.amount * 1000 + 1) / 3",
        "1 / 0",
        "1 + '1'",
        "true + 1",
    ],
)
async def test_an_expression_with_no_exact_answer_fails(text):
    with pytest.raises(RuntimeError):
        await hook_from(text, "check")(Context(arguments={"amount": 10**15}))


def _joined(parts):
    return st.tuples(parts, st.sampled_from("+-*"), parts).map("".join) | parts.map("(-{})".format)


CENTS = st.decimals("0.01", "99.99", places=2).map(str)


@given(st.recursive(CENTS, _joined, max_leaves=3))
async def test_sums_and_products_are_those_of_decimals(text):
    expected = eval(re.sub(r"[\d.]+", r"Decimal('\g<0>')", text))
    assert await hook_from(text, "amount")(Context()) == expected
    assert await hook_from(f"{text} == {expected:f}", "check")(Context()) is True


def test_init_copies_only_what_is_plain_and_nothing_from_the_environment(monkeypatch):
    monkeypatch.setenv("ELSEWHERE", "hidden")
    program = f"exec {Path(sys.executable).with_name('mcp-server-git')}"
    hidden = [
        "${ELSEWHERE}",
        "--password",
        "hide",
        "admin:hide",
        "https://a.test/hidehidehidehidehide",
    ]
    env = {"CONNECTION": "Server=db;Pwd=hide", "NAME": "hide", "DEBUG": "1"}
    server = {"command": "sh", "args": ["-c", program, "--port=80", *hidden], "env": env}
    Path("mcp.json").write_text(json.dumps({"mcpServers": {"git": server}}))
    toolpost("init", "mcp.json")
    text = Path("toolpost.toml").read_text()
    assert "hid" not in text and '"--port=80"' in text and 'DEBUG = "1"' in text


def test_a_server_that_hangs_holds_up_no_other(peer, monkeypatch):
    monkeypatch.setattr(load, "START_SECONDS", 3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        servers = {"hung": f"http://127.0.0.1:{silent.getsockname()[1]}/mcp", "web": peer.url}
        tables = [f'[mcp.{n}]\nurl = "{url}"\n[mcp.{n}.tools.act]\n' for n, url in servers.items()]
        engine = Agent.from_file(written("".join(tables)))._engine
        eventually(lambda: engine.config.unavailable == {"hung_act"})
        assert "web_act" in engine.config.tools


def test_a_variable_is_written_in_one_way_and_is_not_quoted_in_a_note(peer, monkeypatch):
    table = f'[mcp.web]\nurl = "{peer.url}"\n[mcp.web.tools.act]\n'
    with pytest.raises(UsageError, match="write a variable as"):
        Agent.from_file(written(table + 'description = "${NOPE:-x}"'))
    monkeypatch.setenv("PIN", "9876")
    agent = Agent.from_file(written(table + """check = { cel = "principal.id == '${PIN}'" }"""))
    assert agent.sync.call("web_act").note == "Its check hook at tools.act.check gave False."
