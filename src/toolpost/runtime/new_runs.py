"""Turning what a caller passed into a new run."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypedDict

import msgspec
from msgspec.structs import replace

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import fix_surrogates, loads_strict, to_text
from toolpost.basics.messages import Attachment, Message, Part, Text, ToolCall
from toolpost.basics.redact import MASK, Masker
from toolpost.journal.runs.create import NewRun
from toolpost.journal.runs.ids import new_run_id
from toolpost.machine import events as ev
from toolpost.machine.access import ANONYMOUS, Principal, validate_labels, validate_name
from toolpost.machine.limits import Limits
from toolpost.machine.replies import find_flaw
from toolpost.machine.toolset import Toolset
from toolpost.protocols.history_repair import RequestError, repair_history
from toolpost.runtime.config import AgentConfig, validate_limits, validate_principal
from toolpost.runtime.results import Run
from toolpost.tools.schema.canonical_values import arguments_text
from toolpost.tools.tool import Tool

Prompt = str | Attachment | Sequence[str | Attachment]


class ArgumentsError(UsageError):
    """A direct call's arguments are no strict JSON object, are past a limit, or hold a secret."""


class CallOptions(TypedDict, total=False):
    principal: Principal | None
    key: str | None
    conversation: str | None
    labels: Mapping[str, str] | None
    deps: Any


class RunOptions(CallOptions, total=False):
    after: Any  # a Run or its id
    history: Iterable[Message | Mapping[str, Any]] | None
    tools: Iterable[Tool | str] | None
    tool_choice: str | None
    instructions: str | None
    limits: Limits | None


def new_run(config: AgentConfig, prompt: Prompt, options: RunOptions) -> NewRun:
    if unknown := options.keys() - RunOptions.__annotations__.keys():
        raise TypeError(f"A run takes no argument {', '.join(sorted(unknown))}.")
    if not config.models:
        raise UsageError("This agent has no model, so it takes calls from agent.call alone.")
    history, after = options.get("history"), options.get("after")
    if history is not None and after is not None:
        raise UsageError("Pass after= or history=, not both.")
    messages = [*_imported(history or ()), _said(prompt)]

    mask = config.masker()
    principal = validate_principal(options.get("principal")) or ANONYMOUS
    toolset = config.toolset(principal, mask, options.get("tools"), for_model=True)
    id = new_run_id()
    opened = replace(
        _opening(id, config, principal, toolset, options),
        messages=tuple(_masked(message, mask) for message in messages),
        limits=validate_limits(options.get("limits")) or config.limits,
        instructions=_fixed_instructions(config, options.get("instructions"), mask),
        tool_choice=_validate_choice(options.get("tool_choice"), toolset),
        typed=config.output is not None,
        own_tools=options.get("tools") is not None,
        own_instructions=options.get("instructions") is not None,
    )
    after = after.id if isinstance(after, Run) else after
    return NewRun(id=id, opened=opened, toolset=toolset, key=_validate_key(options), after=after)


def new_call(
    config: AgentConfig,
    tool: Tool | str,
    arguments: Mapping[str, Any] | str | None,
    options: CallOptions,
    turn: str | None = None,
) -> NewRun:
    """A run of one call and no model. Calls that share a `turn` count as calls of one run."""
    name = tool.name if isinstance(tool, Tool) else tool
    if not isinstance(name, str):
        raise UsageError("Name the tool to call, or pass the tool itself.")
    text = arguments if isinstance(arguments, str) else arguments_text(arguments or {})
    call = ToolCall("call", fix_surrogates(name), text)
    if flaw := find_flaw(call, config.limits):
        raise ArgumentsError(f"Not run, because of its arguments: {flaw.detail}.")

    mask = config.masker()
    check_no_secret(text, mask)
    principal = validate_principal(options.get("principal")) or ANONYMOUS
    toolset = config.toolset(principal, mask)
    id = new_run_id()
    opened = replace(
        _opening(id, config, principal, toolset, options),
        messages=(Message("assistant", (call,)),),
        direct=True,
        turn=turn,
    )
    return NewRun(id=id, opened=opened, toolset=toolset, key=_validate_key(options))


def check_no_secret(arguments: str, mask: Masker) -> None:
    """The journal takes no secret, and with one masked the call would run with other values."""
    if mask.spellings and MASK in mask.known(to_text(loads_strict(arguments)).replace(MASK, "")):
        raise ArgumentsError(
            "Not run: its arguments hold one of the agent's secrets. Pass those through deps."
        )


def full_instructions(config: AgentConfig, text: str, mask: Masker) -> str:
    parts = [text, config.output.instructions if config.output else ""]
    return mask.known(fix_surrogates("\n\n".join(filter(None, parts))))


def _opening(
    id: str, config: AgentConfig, principal: Principal, toolset: Toolset, options: CallOptions
) -> ev.Opened:
    name, labels = options.get("conversation"), validate_labels(options.get("labels") or {})
    return ev.Opened(
        at=time.time(),
        agent=config.name,
        principal=principal.id,
        scopes=tuple(sorted(principal.scopes)),
        tenant=principal.tenant,
        attributes=principal.attributes,
        messages=(),
        toolset=toolset.digest,
        limits=config.limits,
        currency=config.currency,
        conversation=id,
        name=None if name is None else validate_name(name, "A conversation's name"),
        labels=config.masker().deep(labels) if labels else {},
        own_deps=options.get("deps") is not None,
        skips_after_failure=config.after_failure == "skip",
        notifies=bool(config.notify),
    )


def _fixed_instructions(config: AgentConfig, given: str | None, mask: Masker) -> str | None:
    """None if they are a function's, which is called when the run has its deps."""
    instructions = config.instructions if given is None else given
    if isinstance(instructions, str):
        return full_instructions(config, instructions, mask)
    if given is not None:
        raise UsageError("A run's own instructions must be text. Give a function to the Agent.")
    return None


def _validate_choice(choice: str | None, toolset: Toolset) -> str | None:
    needs_any_tool = choice == "required" and toolset.offers
    if choice in (None, "auto", "none", *toolset.offers) or needs_any_tool:
        return choice
    raise UsageError(f"tool_choice={choice!r} needs a tool that this run's principal is offered.")


def _validate_key(options: CallOptions) -> str | None:
    key = options.get("key")
    if key is None or (isinstance(key, str) and key):
        return key
    raise UsageError("key must be a non-empty string.")


def _said(prompt: Prompt) -> Message:
    items: Sequence[Any] = prompt if isinstance(prompt, list | tuple) else [prompt]
    parts: list[Part] = []
    for item in items:
        if isinstance(item, Attachment):
            parts.append(item)
        elif not isinstance(item, str):
            raise UsageError(
                "A prompt is text, an Image, a File, or a list of those. "
                "Pass earlier messages as history=."
            )
        elif item.strip():
            parts.append(Text(fix_surrogates(item)))
    if not parts:
        raise UsageError("The prompt is empty.")
    return Message("user", tuple(parts))


def _imported(history: Iterable[Message | Mapping[str, Any]]) -> list[Message]:
    messages = []
    for index, item in enumerate(history):
        try:
            messages += _as_messages(item)
        except (RequestError, msgspec.ValidationError) as error:
            cause = "" if "malformed" in str(error) else f" {error}"
            raise UsageError(
                f"history[{index}] is not a Message or a Chat Completions message.{cause}"
            ) from None
    try:
        return repair_history(messages, trimmed=True) if messages else []
    except RequestError as error:
        raise UsageError(f"history: {error}") from None


def _as_messages(item: Any) -> list[Message]:
    from toolpost.protocols.chat.decode_request import ChatRequest

    if isinstance(item, Message):
        return [item]
    if isinstance(item, Mapping) and "parts" in item:
        return [msgspec.convert(item, Message)]
    if hasattr(item, "model_dump"):
        item = item.model_dump(exclude_none=True)
    return ChatRequest({"messages": [item]}).messages


def _masked(message: Message, mask: Masker) -> Message:
    parts: list[Part] = []
    for part in message.parts:
        members = [name for name in ("text", "arguments", "url") if name in part.__struct_fields__]
        parts.append(replace(part, **{name: mask.known(getattr(part, name)) for name in members}))
    return replace(message, parts=tuple(parts))
