"""What only one framework can do to a call."""

import asyncio

import pytest

from support.frameworks import replies
from support.shop import LOOKUP, REFUND, Shop
from toolpost import UsageError


@pytest.fixture
def shop(provider):
    return Shop(provider, "runs.db")


def scripted_pydantic_agent(agent, *made):
    """Its model gives every call the same id, as some providers do."""
    from pydantic_ai import Agent, DeferredToolRequests, ModelResponse, TextPart, ToolCallPart
    from pydantic_ai.models.function import FunctionModel

    from toolpost.adapters.pydantic_ai import tools

    parts = [ToolCallPart(*call, "call_0") for call in made]

    def model(messages, info):
        return ModelResponse([parts.pop(0) if parts else TextPart("Done.")])

    return Agent(FunctionModel(model), tools=tools(agent), output_type=[str, DeferredToolRequests])


async def test_pydantic_ai_overridden_arguments_are_a_new_call(shop):
    from pydantic_ai import DeferredToolResults, ToolApproved

    theirs = scripted_pydantic_agent(agent := shop.agent(), REFUND)
    paused = await theirs.run("Refund A1")
    await agent.approve(paused.output.metadata["call_0"]["id"], by="boss")
    more = ToolApproved(override_args={"order": "A1", "amount": 500})
    again = await theirs.run(
        message_history=paused.all_messages(),
        deferred_tool_results=DeferredToolResults(approvals={"call_0": more}),
    )
    assert again.output.metadata["call_0"]["arguments"]["amount"] == "500" and shop.paid == []


async def test_pydantic_ai_resumed_twice_from_one_history_pays_once(shop):
    theirs = scripted_pydantic_agent(agent := shop.agent(), LOOKUP, LOOKUP, REFUND)
    paused = await theirs.run("Refund A1")
    await agent.approve(paused.output.metadata["call_0"]["id"], by="boss")
    results = paused.output.build_results(approve_all=True)
    resumes = [
        theirs.run(message_history=paused.all_messages(), deferred_tool_results=results)
        for _ in range(2)
    ]
    assert [each.output for each in await asyncio.gather(*resumes)] == ["Done."] * 2
    assert (len(shop.paid), len(shop.looked), len(await agent.runs())) == (1, 2, 3)


def test_a_tool_node_that_runs_again_finds_its_finished_siblings(shop):
    from langchain_core.messages import AIMessage
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import MessagesState, StateGraph
    from langgraph.prebuilt import ToolNode
    from langgraph.types import Command

    from toolpost.adapters.langchain import tools

    agent = shop.agent(confirm=lambda ctx: ctx.arguments["amount"] > 10)
    builder = StateGraph(MessagesState).add_node("tools", ToolNode(tools(agent)))
    graph = builder.set_entry_point("tools").compile(checkpointer=InMemorySaver())
    made = [{"name": "refund", "args": {"order": "A1", "amount": n}, "id": str(n)} for n in (5, 50)]
    config = {"configurable": {"thread_id": 7}}
    (pause,) = graph.invoke({"messages": [AIMessage("", tool_calls=made)]}, config)["__interrupt__"]
    agent.sync.approve(pause.value["id"], by="boss")
    messages = graph.invoke(Command(resume=True), config)["messages"]
    assert [each.content for each in messages[1:]] == ["paid", "paid"]
    assert shop.paid == [("A1", 5), ("A1", 50)]


def test_a_langchain_tool_outside_a_graph_says_what_to_use(shop):
    from toolpost.adapters.langchain import tools

    _, refund = tools(shop.agent(confirm=False))
    with pytest.raises(UsageError, match=r"agent\.call"):
        refund.invoke(REFUND[1])
    assert shop.paid == []


@pytest.mark.parametrize("approver", [None, "finance"])
@pytest.mark.parametrize("framework", ["pydantic-ai", "openai-agents", "openai-agents, pending"])
async def test_a_denial_inside_a_framework_takes_the_call_out_of_the_inbox(
    provider, framework, approver
):
    import agents
    import openai
    import pydantic_ai
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    from toolpost.adapters import openai_agents
    from toolpost.adapters.pydantic_ai import tools as for_pydantic_ai

    desk = Shop(provider, "runs.db").agent(approver=approver)
    replies(provider, [REFUND])
    client = openai.AsyncOpenAI(base_url=provider.url, api_key="k")
    if framework == "pydantic-ai":
        model = OpenAIChatModel("m", provider=OpenAIProvider(openai_client=client))
        answers = [str, pydantic_ai.DeferredToolRequests]
        theirs = pydantic_ai.Agent(model, tools=for_pydantic_ai(desk), output_type=answers)
        paused = await theirs.run("Refund A1")
        denials = {
            made.tool_call_id: pydantic_ai.ToolDenied("No.") for made in paused.output.approvals
        }
        results = pydantic_ai.DeferredToolResults(approvals=denials)
        await theirs.run(message_history=paused.all_messages(), deferred_tool_results=results)
    else:
        model = agents.OpenAIChatCompletionsModel("m", client)
        theirs = agents.Agent(name="a", model=model, tools=openai_agents.tools(desk))
        state = (await agents.Runner.run(theirs, "Refund A1")).to_state()
        state = await agents.RunState.from_json(theirs, state.to_json())
        state.reject(*state.get_interruptions(), rejection_message="No.")
        if "pending" in framework:
            assert await openai_agents.pending(desk, state) == []
        else:
            await agents.Runner.run(theirs, state)
    ((call,),) = [run.calls for run in await desk.runs()]
    assert (call.status, call.reason) == (("skipped", None) if approver else ("denied", "No."))


@pytest.mark.parametrize("is_allowed", [False, True])
async def test_the_openai_sdks_guardrail_is_asked_before_a_write_runs(provider, is_allowed):
    import agents
    import openai

    from toolpost.adapters import openai_agents

    @agents.tool_input_guardrail
    def guardrail(data):
        assert (data.agent.name, data.context.tool_name) == ("a", "refund")
        output = agents.ToolGuardrailFunctionOutput
        return output.allow() if is_allowed else output.reject_content("Not today.")

    shop = Shop(provider, "runs.db")
    tools = openai_agents.tools(shop.agent(confirm=False))
    for each in tools:
        each.tool_input_guardrails = [guardrail]
    replies(provider, [REFUND])
    client = openai.AsyncOpenAI(base_url=provider.url, api_key="k")
    model = agents.OpenAIChatCompletionsModel("m", client)
    await agents.Runner.run(agents.Agent(name="a", model=model, tools=tools), "Refund A1")
    assert len(shop.paid) == is_allowed
