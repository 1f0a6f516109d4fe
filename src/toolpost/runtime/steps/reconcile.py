"""Asking a tool or its database what became of a call."""

import dataclasses
import logging
from functools import partial
from typing import Any

from pydantic import BaseModel

from toolpost.basics.json_text import loads_strict
from toolpost.machine import events as ev
from toolpost.machine.calls import outcomes
from toolpost.machine.calls.outcomes import Outcome
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.state import RunState
from toolpost.runtime import liveness
from toolpost.runtime.call_check import arguments_of
from toolpost.runtime.dependencies import Charges
from toolpost.runtime.interrupts import WaitEndedError
from toolpost.runtime.run_context import RunContext
from toolpost.runtime.steps.execute import failure_of, outcome_of
from toolpost.runtime.steps.transact import ToolTransaction
from toolpost.tools.context import Context, Hook
from toolpost.tools.execution import UnreachableError, call_hook
from toolpost.tools.schema.arguments import OutgrownError
from toolpost.tools.schema.validation import InvalidError
from toolpost.tools.tool import Tool

logger = logging.getLogger("toolpost")


async def reconcile(run_context: RunContext, call: CallState) -> bool:
    """Whether the call is now settled, or the run has moved."""
    tool = run_context.config.tools_by_any_name.get(call.tool)
    if tool is None or not tool.policy.can_reconcile:
        return False
    if tool.policy.transaction is not None and not call.is_suspended:  # it began with no receipt
        return False
    hook = tool.policy.reconcile or partial(_find_receipt, run_context, tool, call)
    if not await run_context.writer.commit(durable=True):
        return True
    database = run_context.store.database
    alive = await liveness.of(database, call.id)
    found = await _look(run_context, tool, hook, call)
    if found is False and alive == "silent":
        alive = await run_context.waiter.wait(liveness.watched(database, call.id), float("inf"))
        if alive == "over":  # the attempt may have acted since the first look
            found = await _look(run_context, tool, hook, call)

    happened, result, whole = found, None, None
    if not isinstance(found, bool | None):
        is_receipt = isinstance(found, Outcome)
        outcome = found if is_receipt else outcome_of(run_context, tool, call, found)
        happened, result, whole = True, outcome.text, outcome.whole

    def change(state: RunState) -> list[ev.Event]:
        if isinstance(found, Outcome) and found.repeat_of:
            return outcomes.happened(state.calls[call.id], found.text, outcome=found)
        return outcomes.reconciled(state, state.calls[call.id], happened, result, alive, whole)

    events = change(run_context.state)
    if happened:  # it stands, whatever someone else has decided meanwhile
        run_context.writer.record_fact(change)
    else:
        run_context.writer.record(events)
    has_moved = not await run_context.writer.commit(durable=True)
    return has_moved or bool(events)


async def _find_receipt(run_context: RunContext, tool: Tool, call: CallState, ctx: Context) -> Any:
    found = await ToolTransaction(run_context, tool, call, ctx).find()
    return found if found and found.kind == "returned" else False


async def read_receipt(run_context: RunContext, call: CallState) -> None:
    state, tool = run_context.state, run_context.config.tools_by_any_name.get(call.tool)
    if tool is None or tool.policy.transaction is None:
        run_context.writer.record([outcomes.without_its_database(call)])
        return
    seconds, attempts = tool.policy.timeout, call.attempts
    values = _values_of(tool, call, state.limits.argument_depth)
    context = run_context.dependencies.context(state, call, values, seconds, Charges(call.id))
    transaction = ToolTransaction(run_context, tool, call, context)
    try:
        outcome = await run_context.waiter.wait(transaction.close(), seconds)
    except Exception:
        outcome = failure_of(run_context, call, UnreachableError())
    run_context.writer.record_fact(
        lambda now: outcomes.after_attempt(now, now.calls[call.id], attempts, outcome)
    )
    if await run_context.writer.commit(durable=True) and outcome.kind == "returned":
        await transaction.tidy()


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
    if is_result or isinstance(found, bool | Outcome | None):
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
