"""What an approver's edit needs of the application."""

from collections.abc import Mapping
from typing import Any

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import loads_strict, to_text
from toolpost.basics.messages import ToolCall
from toolpost.journal.database.base import Database
from toolpost.journal.runs.read import imported_history
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.replies import find_flaw
from toolpost.machine.state import RunState
from toolpost.runtime.call_check import CallCheck
from toolpost.runtime.config import AgentConfig
from toolpost.runtime.dependencies import Dependencies
from toolpost.runtime.deploy_review import check_call
from toolpost.runtime.interrupts import Waiter
from toolpost.tools.schema.arguments import parse_arguments
from toolpost.tools.schema.canonical_values import arguments_text


def with_changes(
    state: RunState, call: CallState, arguments: Mapping[str, Any]
) -> tuple[str, list[str]] | None:
    """The edited arguments, and the names that differ. None if none does."""
    text = arguments_text(arguments)
    if flaw := find_flaw(ToolCall("", call.tool, text), state.limits):
        raise UsageError(f"The edit cannot be used: {flaw.detail}.")
    schema = call.offer.spec.schema if call.offer else {}
    given = parse_arguments(schema, call.given, call.coerce, state.limits.argument_depth)
    shown = loads_strict(call.arguments)
    changes = {
        name: value
        for name, value in loads_strict(text).items()
        if to_text(value) not in [to_text(each[name]) for each in (given, shown) if name in each]
    }
    return (to_text(given | changes), list(changes)) if changes else None


async def check_edited_call(
    config: AgentConfig, database: Database, loaded: LoadedRun, edited: CallState
) -> CallCheck:
    state = loaded.run
    tool = config.tools_by_any_name.get(edited.tool)
    if state.opened.agent != config.name or tool is None:
        raise UsageError(f"An edit of {edited.id} needs the agent {state.opened.agent!r}.")
    if state.opened.own_deps and tool.runs_hooks:
        raise UsageError(
            f"{state.id} was given its own deps, which the hooks of {tool.name} would need to "
            "judge an edit. Give the agent a deps_factory, or deny the call with a reason."
        )
    imported = await database.read(lambda t: imported_history(t, state))
    return await check_call(Dependencies(config, Waiter()), loaded, edited, imported)
