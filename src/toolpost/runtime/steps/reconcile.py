"""Asking a tool what became of its call in doubt."""

import dataclasses
import logging
from typing import Any

from pydantic import BaseModel

from toolpost.basics.jsontext import loads_strict
from toolpost.machine import events as ev
from toolpost.machine import outcomes
from toolpost.machine.calls import CallState
from toolpost.machine.state import State
from toolpost.runtime import liveness
from toolpost.runtime.advance import Advance
from toolpost.runtime.application import Charges
from toolpost.runtime.facts import arguments_of
from toolpost.runtime.steps.execute import outcome_of
from toolpost.runtime.waiting import WaitEndedError
from toolpost.tools.arguments import OutgrownError
from toolpost.tools.attempt import call_hook
from toolpost.tools.context import Hook
from toolpost.tools.schema import InvalidError
from toolpost.tools.tool import Tool

logger = logging.getLogger("toolpost")


async def reconcile(advance: Advance, call: CallState) -> bool:
    """Whether the call is now settled, or the run has moved."""
    tool = advance.config.tools_by_any_name.get(call.tool)
    hook = tool.policy.reconcile if tool else None
    if tool is None or hook is None:
        return False
    if not await advance.lease.commit(durable=True):
        return True
    database = advance.store.database
    alive = await liveness.of(database, call.id)
    found = await _look(advance, tool, hook, call)
    if found is False and alive == "silent":
        alive = await advance.waiter.wait(liveness.watched(database, call.id), float("inf"))
        if alive == "over":  # the attempt may have acted since the first look
            found = await _look(advance, tool, hook, call)

    happened, result = found, None
    if not isinstance(found, bool | None):
        happened, result = True, outcome_of(advance, tool, found).text

    def change(state: State) -> list[ev.Event]:
        return outcomes.reconciled(state, state.calls[call.id], happened, result, alive)

    events = change(advance.state)
    if happened:  # it stands, whatever someone else has decided meanwhile
        advance.lease.record_fact(change)
    else:
        advance.lease.record(events)
    has_moved = not await advance.lease.commit(durable=True)
    return has_moved or bool(events)


async def _look(advance: Advance, tool: Tool, hook: Hook, call: CallState) -> Any:
    """True, False, the result itself, or None if nobody knows."""
    state, charges, seconds = advance.state, Charges(call.id), tool.policy.timeout
    try:
        values = _values_of(tool, call, state.limits.argument_depth)
        context = advance.app.context(state, call, values, seconds, charges)
        found = await advance.waiter.wait(call_hook(hook, context), seconds)
    except WaitEndedError:
        return None
    except Exception as error:
        advance.log_error(f"The reconcile hook of {tool.name} raised", error)
        return None
    finally:
        advance.lease.record_fact(charges.take())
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
