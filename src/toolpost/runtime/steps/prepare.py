"""Getting a run its deps, its instructions and its budgets from the application."""

from msgspec.structs import replace

from toolpost.basics.errors import ToolError
from toolpost.basics.json_text import digest
from toolpost.machine import events as ev
from toolpost.machine.calls.quotas import subject_of
from toolpost.runtime.call_check import draw_on, label_of
from toolpost.runtime.interrupts import WaitEndedError
from toolpost.runtime.new_runs import full_instructions
from toolpost.runtime.run_context import RunContext
from toolpost.tools.context import Context
from toolpost.tools.execution import call_hook
from toolpost.tools.quota import Quota
from toolpost.tools.schema.canonical_values import canonical

_SECONDS = 60  # for each of the application's functions


async def prepare(run_context: RunContext) -> str | None:
    """Gives the problem, if one of the application's functions fails."""
    state, wait = run_context.state, run_context.waiter.wait
    function = "deps_factory"
    try:
        if run_context.config.deps_factory:
            await wait(run_context.dependencies.open_deps(state.principal), _SECONDS)
        function = "instructions function"
        instructions = None
        if state.instructions is None:
            instructions = await wait(_instructions(run_context), _SECONDS)
        function = "budget's per hook"
        budgets = tuple(
            [
                await wait(_budget(run_context, each), _SECONDS)
                for each in run_context.config.budgets
            ]
        )
    except WaitEndedError:
        return f"The {function} gave no answer in time"
    except ToolError as error:
        return f"The {function} said: {run_context.dependencies.masked(str(error)).rstrip('.')}"
    except Exception as error:
        run_context.log_error(f"The {function} raised", error)
        return f"The {function} raised {type(error).__name__}, and the log has the traceback"
    if instructions is not None or budgets != state.budgets:
        run_context.writer.record_fact(lambda _: [ev.Prepared(instructions, budgets)])
    return None


async def _instructions(run_context: RunContext) -> str:
    text = run_context.config.instructions
    if callable(text):
        text = await call_hook(text, run_context.state.principal, run_context.dependencies.deps)
    if not isinstance(text, str | None):
        raise TypeError(f"instructions must be text, not a {type(text).__name__}")
    return full_instructions(run_context.config, text or "", run_context.dependencies.mask)


async def _budget(run_context: RunContext, budget: Quota) -> ev.QuotaCharge:
    state = run_context.state
    if isinstance(budget.per, str):
        return draw_on(budget, subject_of(state, budget.per))
    context = Context(
        principal=state.principal, deps=run_context.dependencies.deps, run_id=state.id
    )
    subject = await call_hook(budget.per, context)
    draw = draw_on(budget, digest(canonical(subject)))
    return replace(draw, label=label_of(run_context.dependencies.masked(str(subject))))
