"""The one loop. Fresh, streamed, resumed and distributed runs all go through it."""

from contextlib import suppress

from toolpost.journal.claims import quotas
from toolpost.journal.database.base import Transaction
from toolpost.machine import decide as steps
from toolpost.machine import events as ev
from toolpost.machine.decide import decide
from toolpost.machine.views import answer_of
from toolpost.runtime.interrupts import WaitEndedError
from toolpost.runtime.run_context import RunContext
from toolpost.runtime.steps.action import ActionRunner
from toolpost.runtime.steps.admit import admit_ahead
from toolpost.runtime.steps.call_model import ModelCaller
from toolpost.runtime.steps.execute import execute
from toolpost.runtime.steps.prepare import prepare
from toolpost.runtime.steps.reconcile import read_receipt, reconcile
from toolpost.tools.schema.validation import InvalidError


async def drive(run_context: RunContext) -> None:
    """Advance a held run until it rests, and let go of it."""
    action_runner = ActionRunner(run_context)
    try:
        if problem := await prepare(run_context):
            await _give_up(run_context, problem)
        else:
            await _loop(run_context, action_runner)
    finally:
        action_runner.close()
        await run_context.dependencies.close_deps(run_context.loaded)


async def _loop(run_context: RunContext, action_runner: ActionRunner) -> None:
    waiter, writer, model_caller = run_context.waiter, run_context.writer, ModelCaller(run_context)
    while not writer.has_let_go:
        if waiter.was_interrupted:  # by a cancel or a takeover, which only a write can show
            waiter.was_interrupted = False
            writer.record([ev.Paused()])
            await writer.commit()
        step = decide(run_context.state, run_context.now())
        with suppress(WaitEndedError):
            can_go_on = await _perform(run_context, model_caller, action_runner, step)
            if not can_go_on:
                await _rest(run_context)


async def _perform(
    run_context: RunContext,
    model_caller: ModelCaller,
    action_runner: ActionRunner,
    step: steps.Step,
) -> bool:
    """False if there is nothing more that this driver can do."""
    match step:
        case steps.Record(events):
            run_context.writer.record(events)
        case steps.Judge():
            run_context.writer.record(steps.judged(run_context.state, _flaw_in_answer(run_context)))
        case _ if isinstance(step, steps.Rest) or run_context.waiter.is_leaving:
            return False
        case steps.Ask() if await _is_within_budgets(run_context, step):
            await model_caller.ask()
        case steps.Review(call):
            await admit_ahead(run_context, call)
        case steps.Execute(calls) if await _is_within_budgets(run_context, step):
            await execute(run_context, calls)
        case steps.Continue(call):
            await action_runner.go_on(call)
        case steps.ReadReceipt(call):
            await read_receipt(run_context, call)
        case steps.Reconcile(call):
            return await reconcile(run_context, call)
    return True


async def _is_within_budgets(run_context: RunContext, step: steps.Step) -> bool:
    """If not, the run has been stopped, or has moved and must be decided again."""
    writer, state = run_context.writer, run_context.state
    budgets = steps.budgets_for(state, step)
    if not budgets:
        return True

    def check(transaction: Transaction) -> None:
        writer.flush(transaction)
        uses = quotas.uses(transaction, state, "budget", budgets, transaction.now())
        writer.record(steps.over_budget(state, budgets, uses))

    return await writer.transact(check, durable=False) and not state.ended


async def _rest(run_context: RunContext) -> bool:
    """Let go, unless someone has appended meanwhile."""
    if not run_context.state.ended:
        run_context.writer.record([ev.Paused()])
    return await run_context.writer.commit(release=True)


async def _give_up(run_context: RunContext, problem: str) -> None:
    while True:
        if not run_context.waiter.is_leaving:
            run_context.writer.record(
                steps.unprepared(run_context.state, problem, run_context.now())
            )
        if await _rest(run_context):
            return


def _flaw_in_answer(run_context: RunContext) -> str | None:
    try:
        if output := run_context.config.output:
            output.parse(answer_of(run_context.state))
    except InvalidError as error:
        return run_context.dependencies.masked(str(error))
    except Exception as error:
        run_context.log_error("Validating the answer raised", error)
        return "it could not be validated"
    return None
