"""An agent's tools, for LangChain's agents and LangGraph's `ToolNode`."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from langchain_core.messages import AIMessage, HumanMessage
from langchain_core.tools import StructuredTool, ToolException
from langgraph.prebuilt import ToolRuntime
from langgraph.types import interrupt

from toolpost.adapters.guard import Answer, Guard, Place, Who
from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json
from toolpost.basics.messages import Attachment, File, ToolSpec
from toolpost.protocols.documents import encoded
from toolpost.runtime.agent import Agent
from toolpost.system.threads import block_on

__all__ = ["tools"]


def tools(agent: Agent[Any], principal: Who = None) -> list[StructuredTool]:
    """`principal` is a `Principal`, or a function of the `ToolRuntime`.

    A pending call interrupts the graph, which needs a checkpointer to go on.
    """
    guard = Guard(agent, principal)
    return [_tool(guard, spec) for spec in guard.specs()]


class _WholeArgumentsTool(StructuredTool):
    """The base class takes arguments named `config` and `run_manager` for its own."""

    def _run(self, /, **arguments: Any) -> Any:
        return self.func(**arguments)

    async def _arun(self, /, **arguments: Any) -> Any:
        return await self.coroutine(**arguments)


def _tool(guard: Guard, spec: ToolSpec) -> StructuredTool:
    async def advance(runtime: ToolRuntime | None, arguments: Json) -> Answer:
        if runtime is None:
            raise UsageError(
                f"{spec.name} must be called by create_agent or a ToolNode. "
                "In a loop of your own, use toolpost's agent.call."
            )
        return await guard.call(runtime, _place(runtime), spec.name, arguments)

    # A resume only makes us look again: its value decides nothing.
    def call(toolpost_runtime: ToolRuntime = None, **arguments: Any) -> Any:
        look = partial(advance, toolpost_runtime, arguments)
        while (answer := block_on(look())).pending:
            interrupt(answer.pending)
        return _output(answer)

    async def call_async(toolpost_runtime: ToolRuntime = None, **arguments: Any) -> Any:
        while (answer := await advance(toolpost_runtime, arguments)).pending:
            interrupt(answer.pending)
        return _output(answer)

    return _WholeArgumentsTool(
        name=spec.name,
        description=spec.description,
        args_schema=spec.schema,
        func=call,
        coroutine=call_async,
        handle_tool_error=True,
    )


def _place(runtime: ToolRuntime) -> Place:
    """A graph gives each message an id, which its checkpoints keep."""
    task = runtime.execution_info
    messages = _messages_in(runtime.state)
    prompts = [each.id for each in messages if isinstance(each, HumanMessage) and each.id]
    replies = [each.id for each in messages if isinstance(each, AIMessage) and each.id]
    opening = [*prompts, *replies, task.task_id][0]
    conversation = str(task.thread_id or opening)
    turn = prompts[-1] if prompts else conversation
    reply = replies[-1] if replies else task.task_id
    return Place(conversation, turn, f"{conversation} {len(replies)} {reply}", runtime.tool_call_id)


def _messages_in(state: Any) -> Sequence[Any]:
    if isinstance(state, list):
        return state
    if isinstance(state, Mapping):
        return list(state.get("messages", ()))
    return getattr(state, "messages", ())


def _output(answer: Answer) -> str | list[Json]:
    if answer.is_error:
        raise ToolException(answer.text)
    if answer.attachments:
        return [{"type": "text", "text": answer.text}, *map(_block, answer.attachments)]
    return answer.text


def _block(attachment: Attachment) -> Json:
    if isinstance(attachment, File):
        return {
            "type": "file",
            "base64": encoded(attachment),
            "mime_type": attachment.media_type,
            "filename": attachment.name or "file",
        }
    return {"type": "image_url", "image_url": {"url": attachment.url}}
