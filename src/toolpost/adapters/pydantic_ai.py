"""An agent's tools, for pydantic-ai."""

from collections.abc import Iterator, Sequence
from typing import Any

from pydantic_ai import (
    ApprovalRequired,
    BinaryContent,
    ImageUrl,
    RunContext,
    Tool,
    ToolFailed,
    ToolReturn,
)

from toolpost.adapters.guard import Guard, Place, Who, withdraw
from toolpost.basics.messages import Attachment, File, ToolSpec, inline_data
from toolpost.runtime.agent import Agent

__all__ = ["tools"]


def tools(agent: Agent[Any], principal: Who = None) -> list[Tool[Any]]:
    """`principal` is a `Principal`, or a function of the `RunContext`.

    A pending call pauses the run, which needs `DeferredToolRequests` in its `output_type`.
    """
    guard = Guard(agent, principal)
    return [_tool(agent, guard, spec) for spec in guard.specs()]


def _tool(agent: Agent[Any], guard: Guard, spec: ToolSpec) -> Tool[Any]:
    async def call(context: RunContext[Any], /, **arguments: Any) -> Any:
        answer = await guard.call(
            context, _place(context, context.tool_call_id), spec.name, arguments
        )
        if answer.pending:
            raise ApprovalRequired(metadata=answer.pending)
        if answer.is_error:
            raise ToolFailed(answer.text)
        if answer.attachments:
            return ToolReturn(answer.text, content=[_content(each) for each in answer.attachments])
        return answer.text

    async def pass_on_denials(context: RunContext[Any], definition: Any) -> Any:
        """A denied tool is never called, but each tool is prepared before the next request."""
        for made, reason in _denials(context.messages, spec.name):
            place = _place(context, made.tool_call_id)
            if run_id := await guard.find(context, place, spec.name, made.args_as_dict()):
                await withdraw(agent, run_id, reason)
        return definition

    in_order = guard.has_effect(spec.name)
    tool = Tool.from_schema(
        call, spec.name, spec.description, spec.schema, takes_ctx=True, sequential=in_order
    )
    if guard.may_wait(spec.name):
        tool.prepare = pass_on_denials
    return tool


def _denials(messages: Sequence[Any], tool: str) -> Iterator[tuple[Any, str]]:
    """The calls of the latest reply that were denied in pydantic-ai, each with its reason."""
    reasons: dict[str, str] = {}
    for message in reversed(messages):
        if message.kind == "response":
            for made in message.tool_calls:
                if made.tool_name == tool and made.tool_call_id in reasons:
                    yield made, reasons[made.tool_call_id]
            return
        for part in message.parts:
            if part.part_kind == "tool-return" and part.outcome == "denied":
                reasons[part.tool_call_id] = str(part.content)


def _place(context: RunContext[Any], label: str) -> Place:
    """A resume is a new run to pydantic-ai, so the history says where a call was made."""
    conversation = context.conversation_id or context.run_id
    reply = turn = None
    for message in reversed(context.messages):
        if reply is None and message.kind == "response":
            reply = f"{message.run_id} {message.timestamp.timestamp()}"
        elif reply and _is_prompt(message):
            turn = message.run_id
            break
    return Place(conversation, turn or conversation, reply or context.run_id, label)


def _is_prompt(message: Any) -> bool:
    """A tool's attachments are sent as a prompt too, beside its result."""
    kinds = {part.part_kind for part in message.parts}
    return "user-prompt" in kinds and "tool-return" not in kinds


def _content(attachment: Attachment) -> BinaryContent | ImageUrl:
    if isinstance(attachment, File):
        return BinaryContent(attachment.data, media_type=attachment.media_type)
    if inline_data(attachment):
        return BinaryContent.from_data_uri(attachment.url)
    return ImageUrl(attachment.url)
