"""An agent's tools, for the OpenAI Agents SDK.

The SDK pauses only when `needs_approval` says so, and asks it once. So a call that can wait is
advanced there, and the tool's handler then finds the same call.
"""

import json
import os
from collections.abc import Callable
from typing import Any

import agents
from agents import FunctionTool, RunContextWrapper, RunState, ToolApprovalItem
from agents.tool_context import ToolContext

from toolpost.adapters.guard import Answer, Guard, Place, Who, withdraw
from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, digest
from toolpost.basics.messages import Attachment, File, ToolSpec
from toolpost.machine.access import Principal
from toolpost.machine.calls.record import Call
from toolpost.protocols.documents import encoded
from toolpost.runtime.agent import Agent

__all__ = ["pending", "tools"]

Naming = str | Callable[[RunContextWrapper[Any]], str] | None

_NOTE_TAKER = agents.Agent(name="toolpost")


class _GuardedTool(FunctionTool):
    """So that `pending` can tell these tools from the application's others."""

    owner: Any = None  # the SDK's agent that offered it last


def tools(agent: Agent[Any], principal: Who = None, conversation: Naming = None) -> list[Any]:
    """`principal` and `conversation` are values, or functions of the `RunContextWrapper`."""
    guard = Guard(agent, principal)
    specs = guard.specs()
    writes = {spec.name for spec in specs if guard.has_effect(spec.name)}

    async def call(context: RunContextWrapper[Any], tool: str, label: str, given: Json) -> Answer:
        turn = _noted(context, "turn", os.urandom(16).hex())
        name = conversation(context) if callable(conversation) else conversation
        if name is None and tool in writes:
            name = _noted(context, "conversation", _name_from(context.turn_input, writes, label))
        return await guard.call(context, Place(name or turn, turn, turn, label), tool, given)

    return [_tool(agent, spec, call, guard.may_wait(spec.name)) for spec in specs]


async def pending(
    agent: Agent[Any], state: RunState[Any], principal: Principal | None = None
) -> list[Call]:
    """Advance a paused run's calls, and give those that still need someone.

    The others are cleared in `state`, so that running it goes on with their outcomes.
    """
    if not isinstance(state, RunState):
        raise UsageError("pending takes a RunState, such as result.to_state().")
    context = state._context  # noqa: SLF001 (a state shows its rejections in no other way)
    found = []
    for item in filter(_is_guarded, state.get_interruptions()):
        waiting, run_id = [], _note(context, f"run of {item.call_id}")
        if context.is_tool_approved(item.name, item.call_id) is False:
            if run_id:
                await withdraw(
                    agent, run_id, context.get_rejection_message(item.name, item.call_id)
                )
            continue
        if run_id:
            waiting = (await agent.resume(run_id, principal)).pending
        if not waiting:
            state.approve(item)
        found += waiting
    return found


def _tool(
    agent: Agent[Any], spec: ToolSpec, call: Callable[..., Any], may_wait: bool
) -> FunctionTool:
    async def needs_approval(context: RunContextWrapper[Any], arguments: Json, label: str) -> bool:
        if not await _passes_guardrails(tool, context, arguments, label):
            return False  # the SDK then asks them itself, and does as they say
        answer = await call(context, spec.name, label, arguments)
        if answer.pending:
            _noted(context, f"run of {label}", answer.pending["run_id"])
            _noted(context, f"pause {len(_paused(context, spec.name))} of {spec.name}", label)
        return bool(answer.pending)

    async def pass_on_rejections(context: RunContextWrapper[Any], owner: Any) -> bool:
        """A rejected tool is never called, but is asked if it is enabled when the run goes on."""
        tool.owner = owner
        for label in _paused(context, spec.name):
            is_rejected = context.is_tool_approved(spec.name, label) is False
            if is_rejected and (run_id := _note(context, f"run of {label}")):
                await withdraw(agent, run_id, context.get_rejection_message(spec.name, label))
        return True

    async def invoke(context: ToolContext[Any], text: str) -> Any:
        answer = await call(context, spec.name, context.tool_call_id, _parsed(text))
        if answer.attachments:
            return [agents.ToolOutputText(text=answer.text), *map(_output, answer.attachments)]
        return answer.text

    tool = _GuardedTool(
        name=spec.name,
        description=spec.description,
        params_json_schema=spec.schema,
        on_invoke_tool=invoke,
        strict_json_schema=False,
        needs_approval=may_wait and needs_approval,
        is_enabled=pass_on_rejections,
    )
    return tool


async def _passes_guardrails(
    tool: _GuardedTool, context: RunContextWrapper[Any], arguments: Json, label: str
) -> bool:
    """The SDK would ask a tool's input guardrails only after its call had been advanced."""
    for guardrail in tool.tool_input_guardrails or ():
        of_call = ToolContext.from_agent_context(
            context, label, tool_name=tool.name, tool_arguments=json.dumps(arguments)
        )
        verdict = await guardrail.run(agents.ToolInputGuardrailData(of_call, tool.owner))
        if verdict.behavior["type"] != "allow":
            return False
    return True


def _parsed(text: str) -> Json | str:
    """As `needs_approval` is given them. What is no JSON object stays text, to be refused."""
    try:
        arguments = json.loads(text or "{}")
    except (ValueError, RecursionError):
        return text
    return arguments if isinstance(arguments, dict) else text


def _is_guarded(item: ToolApprovalItem) -> bool:
    return any(
        isinstance(each, _GuardedTool) for each in item.agent.tools if each.name == item.name
    )


def _name_from(history: list[Any], writes: set[str], label: str) -> str:
    """`needs_approval` is not told the `group_id`. Later turns repeat the first write's id."""
    earlier = [
        each["call_id"] for each in history if each.get("name") in writes and "call_id" in each
    ]
    opening = [each.get("content") for each in history[:1]]
    return digest(ascii((opening, [*earlier, label][0])))


def _noted(context: RunContextWrapper[Any], subject: str, value: str) -> str:
    """The value that the run holds for this subject, which is `value` if it held none.

    A run has no id, and a saved `RunState` has no room for ours but among its decisions. So a
    note is the message of a standing rejection, for a name that no tool can have.
    """
    if known := _note(context, subject):
        return known
    item = ToolApprovalItem(_NOTE_TAKER, {"type": "note"}, tool_name=_note_name(subject))
    context.reject_tool(item, always_reject=True, rejection_message=value)
    return value


def _note(context: RunContextWrapper[Any], subject: str) -> str | None:
    name = _note_name(subject)
    note: str | None = context.get_rejection_message(name, name)
    return note


def _paused(context: RunContextWrapper[Any], tool: str) -> list[str]:
    """The ids of this tool's calls for which the run has paused."""
    labels: list[str] = []
    while label := _note(context, f"pause {len(labels)} of {tool}"):
        labels.append(label)
    return labels


def _note_name(subject: str) -> str:
    return f"toolpost: {subject}"


def _output(attachment: Attachment) -> Any:
    if isinstance(attachment, File):
        data = f"data:{attachment.media_type};base64,{encoded(attachment)}"
        return agents.ToolOutputFileContent(file_data=data, filename=attachment.name or "file")
    return agents.ToolOutputImage(image_url=attachment.url)
