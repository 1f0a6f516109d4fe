import pytest
from anthropic.types import MessageParam, ToolParam
from openai.types.responses.response_input_item_param import AdditionalTools
from pydantic import TypeAdapter

from support.system import toolpost
from toolpost import Agent, Limits, Model, Principal, Tool
from toolpost.basics.messages import ToolSpec
from toolpost.diagnose.check import review
from toolpost.protocols.server_side import accept
from toolpost.runtime.agent import engine_of
from toolpost.testing import ScriptedModel, call, replay
from toolpost.tools.search import ToolIndex


def made(name, description, effect="read", **options):
    definition = {"name": name, "description": description}
    return Tool.from_schema(definition, lambda arguments: "done", effect=effect, **options)


FILLER = [made(f"report{number}", f"Give figure {number}.") for number in range(130)]
REFUND = made("refundOrder", "Pay money back.", "write")
SECRET = made("refundAnything", "Pay money back, with no limit.", scopes={"admin"})
SEARCH = call("search_tools", query="refunding")


def names(request):
    return [each.get("function", each)["name"] for each in request["tools"]]


def test_a_found_tool_goes_the_whole_way_and_stays_found(store, protocol):
    model = ScriptedModel(SEARCH, call("refundOrder"), "Done.", repeat=True, protocol=protocol)
    tools = [*FILLER, REFUND, SECRET, made("help", "Help.", defer_loading=False)]
    first = Agent(model, tools, store=store).sync.run("Refund it", principal=Principal("ana"))
    agent = Agent(model, tools, store=store)
    agent.sync.approve(first.pending[0].id, by="li")
    assert agent.sync.resume(first.id).calls[1].status == "done"
    agent.sync.run("Thanks", principal=Principal("ana"), after=first)
    shown = ["search_tools", "help"]
    assert list(map(names, model.requests)) == [shown, *[[*shown, "refundOrder"]] * 3]
    toolpost("export", first.id, "-o", "run.json", "--store", store)
    assert replay(agent, "run.json") == []


def test_a_compacted_history_keeps_what_was_found():
    def reply(messages):
        return SEARCH if messages[-1].text == "Find" else "Fine. " * 200

    model = ScriptedModel(reply, repeat=True)
    agent = Agent(model, [REFUND], defer_loading=True, limits=Limits(context_tokens=900))
    for prompt in ("Find", "A", "B", "C", "D"):
        agent.sync.run(prompt, conversation="c")
    assert "call_0_0" not in str(model.requests[-1])
    assert names(model.requests[-1]) == ["search_tools", "refundOrder"]


def test_few_tools_are_all_shown():
    model = ScriptedModel("Hello.")
    Agent(model, FILLER[:128]).sync.run("Hi")
    assert len(names(model.requests[0])) == 128


def requests_to(name, protocol):
    script = ScriptedModel(SEARCH, "Done.", protocol=protocol)
    model = Model(name, base_url=script.base_url, api_key="key-of-mine")
    assert Agent(model, [REFUND], defer_loading=True).sync.run("Go").text == "Done."
    return script.requests


def test_messages_brings_a_tool_by_reference_and_the_gateway_reads_that():
    _, body = requests_to("anthropic/claude-sonnet-4-6", "messages")
    found, search = TypeAdapter(list[ToolParam]).validate_python(body["tools"])
    assert (found["defer_loading"], "defer_loading" in search) == (True, False)
    message = TypeAdapter(MessageParam)  # it must outlive the iterators that it returns
    (result,) = message.validate_python(body["messages"][-1])["content"]
    assert list(result["content"]) == [{"type": "tool_reference", "tool_name": "refundOrder"}]
    body["tools"].append(found | {"name": "neverFound"})
    read = accept("messages", body).options.tools
    assert [(t.name, t.was_found) for t in read] == [("search_tools", False), ("refundOrder", True)]
    assert "defer_loading" not in str(requests_to("anthropic/claude-opus-4-1", "messages"))


def test_responses_adds_a_tool_at_the_end_so_that_the_prefix_stays_whole():
    first, second = requests_to("openai/gpt-5.5", "responses")
    assert first["tools"] == second["tools"]
    item = TypeAdapter(AdditionalTools)
    added = item.validate_python(second["input"][-1])
    assert [each["name"] for each in added["tools"]] == ["refundOrder"]


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("我要退款", "a"),
        ("shipping parcels", "b"),
        ("fahrenheit", "c"),
        ("get_HTTPStatus", "get_HTTPStatus"),
        ("http", "get_HTTPStatus"),
    ],
)
def test_search_reads_chinese_stems_enums_and_split_names(query, name):
    units = {"properties": {"unit": {"enum": ["celsius", "fahrenheit"]}}}
    specs = [("a", "为订单办理退款", {}), ("b", "Ship a parcel.", {}), ("c", "Weather.", units)]
    index = ToolIndex([ToolSpec(*spec) for spec in [*specs, ("get_HTTPStatus", "", {})]])
    assert (index.search(query), index.search('" OR * ('), index.search("")) == ([name], [], [])


def test_check_names_a_tool_that_its_own_description_would_not_find():
    twins = [made(f"t{number}", "Send a message.") for number in range(6)]
    findings = review(engine_of(Agent(None, twins, defer_loading=True)).config)
    assert len([each for each in findings if each.kind == "unfindable"]) == 1


@pytest.mark.parametrize(("context", "most"), [(None, 128), (3000, 12)])
def test_the_earliest_found_tools_make_way_for_the_latest(context, most):
    def reply(messages):
        return call("search_tools", query=messages[-1].text) if messages[-1].text else "Fine."

    tools = [made(f"t{number}", f"Give kind{number // 5}. {'Ask. ' * 70}") for number in range(150)]
    model = ScriptedModel(reply, repeat=True)
    agent = Agent(model, tools, limits=Limits(context_tokens=context), store=":memory:")
    for number in range(30):
        assert agent.sync.run(f"kind{number}", conversation="c").status == "done"
    assert max(len(each.get("tools", ())) for each in model.requests) <= most
    assert {"t145", "t146"} <= set(names(model.requests[-1]))
