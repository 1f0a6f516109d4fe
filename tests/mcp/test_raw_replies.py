import pytest

from support.shop import statuses
from toolpost import UsageError, mcp

READ = {"effect": "read"}


def taking(part):
    return {"type": "object", "properties": {"v": part}}


@pytest.mark.parametrize(
    "schema",
    [
        taking({"type": "whole number"}),
        taking({"pattern": "("}),
        taking({"$ref": "#/nowhere"}),
        taking("string"),
        {"type": "array"},
        {"type": "object", "required": "v"},
        {"type": "object", "properties": ["v"]},
        "an object",
    ],
)
def test_one_bad_schema_leaves_the_other_tools_working(peer, use, caplog, schema):
    peer.tools += [{"name": "odd", "inputSchema": schema}, {"title": "It has no name."}]
    tools = mcp.connect(url=peer.url, allow={"odd": READ, "act": {"confirm": False}})
    assert ([tool.name for tool in tools], statuses(use(tools))) == (["act"], ["done"])
    assert "cannot offer odd: its schema" in caplog.text
    with pytest.raises(UsageError, match="cannot offer odd"):
        mcp.connect(url=peer.url, allow=["odd"])


def test_a_mistake_in_the_options_is_never_taken_for_the_servers(peer):
    peer.tools.append({"name": "other"})
    with pytest.raises(UsageError, match="no option scope"):
        mcp.connect(url=peer.url, allow={"act": {"scope": "a"}, "other": {}})


@pytest.mark.parametrize("rest", [{}, {"inputSchema": {}}, {"outputSchema": {"type": "array"}}])
def test_a_tool_that_takes_nothing_needs_no_schema(peer, use, rest):
    peer.tools = [{"name": "act"} | rest]
    assert statuses(use(mcp.connect(url=peer.url, allow={"act": READ}))) == ["done"]


def test_an_older_dialect_is_offered_and_checked_in_the_standard_one(peer, use):
    old = {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "nullable": True}
    peer.tools[0]["inputSchema"] = taking(old)
    tools = mcp.connect(url=peer.url, allow={"act": {"confirm": False}})
    assert tools[0].schema == taking({"type": ["integer", "null"], "exclusiveMinimum": 0})
    assert statuses(use(tools, {"v": None}, {"v": 0})) == ["done", "refused"]
    assert peer.calls == [{"v": None}]


@pytest.mark.parametrize(("members", "status"), [(["b", "a"], "done"), (["a"], "failed")])
def test_a_reordered_enum_is_no_change_and_a_shorter_one_is(peer, use, members, status):
    peer.tools[0]["inputSchema"] = taking({"enum": ["a", "b"]})
    tools = mcp.connect(url=peer.url, allow={"act": {"confirm": False}})
    peer.tools[0]["inputSchema"] = taking({"enum": members})
    assert statuses(use(tools)) == [status]


@pytest.mark.parametrize(
    ("result", "text"),
    [
        ({"structuredContent": [1]}, '{"result":[1]}'),
        (
            {"content": [{"type": "hologram"}, {"type": "text", "text": "a"}]},
            "[content of an unknown form, which cannot be shown]\na",
        ),
        ({"content": [{"type": "resource_link", "uri": "a://b"}]}, "[resource a://b]"),
    ],
)
def test_a_result_survives_a_part_that_the_protocol_does_not_allow(peer, use, result, text):
    peer.answer = {"result": result}
    assert use(mcp.connect(url=peer.url, allow={"act": READ})).calls[0].result == text
