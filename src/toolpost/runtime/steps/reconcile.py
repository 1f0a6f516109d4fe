"""Asking a tool what became of its call in doubt."""

import dataclasses
import logging
from typing import Any

from pydantic import BaseModel

from toolpost.basics.json_text import loads_strict
from toolpost.machine import events as ev
from toolpost.machine.calls import outcomes
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.state import RunState
from toolpost.runtime import liveness
from toolpost.runtime.call_check import arguments_of
from toolpost.runtime.dependencies import Charges
from toolpost.runtime.interrupts import WaitEndedError
from toolpost.runtime.run_context import RunContext
from toolpost.runtime.steps.execute import outcome_of
from toolpost.tools.context import Hook
from toolpost.tools.execution import call_hook
from toolpost.tools.schema.arguments import OutgrownError
from toolpost.tools.schema.validation import InvalidError
from toolpost.tools.tool import Tool

logger = logging.getLogger("toolpost")


async def reconcile(run_context: RunContext, call: CallState) -> bool:
    """Whether the call is now settled, or the run has moved."""
    tool = run_context.config.tools_by_any_name.get(call.tool)
    hook = tool.policy.reconcile if tool else None
    if tool is None or hook is None:
        return False
    if not await run_context.writer.commit(durable=True):
        return True
    database = run_context.store.database
    alive = await liveness.of(database, call.id)
    found = await _look(run_context, tool, hook, call)
    if found is False and alive == "silent":
        alive = await run_context.waiter.wait(liveness.watched(database, call.id), float("inf"))
        if alive == "over":  # the attempt may have acted since the first look
            found = await _look(run_context, tool, hook, call)

    happened, result = found, None
    if not isinstance(found, bool | None):
        happened, result = True, outcome_of(run_context, tool, found).text

    def change(state: RunState) -> list[ev.Event]:
        return outcomes.reconciled(state, state.calls[call.id], happened, result, alive)

    events = change(run_context.state)
    if happened:  # it stands, whatever someone else has decided meanwhile
        run_context.writer.record_fact(change)
    else:
        run_context.writer.record(events)
    has_moved = not await run_context.writer.commit(durable=True)
    return has_moved or bool(events)


async def _look(run_context: RunContext, tool: Tool, hook: Hook, call: CallState) -> Any:
    """True, False, the result itself, or None if nobody knows."""
    state, charges, seconds = run_context.state, Charges(call.id), tool.policy.timeout
    try:
        values = _values_of(tool, call, state.limits.argument_depth)
        context = run_context.dependencies.context(state, call, values, seconds, charges)
        found = await run_context.waiter.wait(call_hook(hook, context), seconds)
    except WaitEndedError:
        return None
    except Exception as error:
        run_context.log_error(f"The reconcile hook of {tool.name} raised", error)
        return None
    finally:
        run_context.writer.record_fact(charges.take())
    is_result = (found and isinstance(found, dict | BaseModel)) or dataclasses.is_dataclass(found)
    if is_result or isinstance(found, bool | None):
        return found
    logger.warning(
        "The reconcile hook of %s must give True, False, None or the result as a dict.", tool.name
    )
    return None


def _values_of(tool: Tool, call: CallState, depth: int) -> dict[str, Any]:
    """A call that today's tool would not take has still to be looked for, as it was journaled."""
    try:
        return arguments_of(tool, call, depth).values
    except (OutgrownError, InvalidError):
        return dict(loads_strict(call.arguments))
