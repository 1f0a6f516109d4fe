"""The one loop. Fresh, streamed, resumed and distributed runs all go through it."""

from contextlib import suppress

from toolpost.journal import quotas
from toolpost.journal.database import Transaction
from toolpost.machine import decide as steps
from toolpost.machine import events as ev
from toolpost.machine.decide import decide
from toolpost.machine.views import answer_of
from toolpost.runtime.advance import Advance
from toolpost.runtime.steps.admit import admit_ahead
from toolpost.runtime.steps.ask import Asker
from toolpost.runtime.steps.execute import execute
from toolpost.runtime.steps.prepare import prepare
from toolpost.runtime.steps.reconcile import reconcile
from toolpost.runtime.waiting import WaitEndedError
from toolpost.tools.schema import InvalidError


async def drive(advance: Advance) -> None:
    """Advance a held run until it rests, and let go of it."""
    try:
        if problem := await prepare(advance):
            await _give_up(advance, problem)
        else:
            await _loop(advance)
    finally:
        await advance.app.close_deps(advance.conversation)


async def _loop(advance: Advance) -> None:
    waiter, lease, asker = advance.waiter, advance.lease, Asker(advance)
    while True:
        if waiter.was_interrupted:  # by a cancel or a takeover, which only a write can show
            waiter.was_interrupted = False
            lease.record([ev.Paused()])
            await lease.commit()
        step = decide(advance.state, advance.now())
        with suppress(WaitEndedError):
            can_go_on = await _perform(advance, asker, step)
            if not can_go_on and await _rest(advance):
                return


async def _perform(advance: Advance, asker: Asker, step: steps.Step) -> bool:
    """False if there is nothing more that this driver can do."""
    match step:
        case steps.Record(events):
            advance.lease.record(events)
        case steps.Judge():
            advance.lease.record(steps.judged(advance.state, _flaw_in_answer(advance)))
        case _ if isinstance(step, steps.Rest) or advance.waiter.is_leaving:
            return False
        case steps.Ask() if await _is_within_budgets(advance, step):
            await asker.ask()
        case steps.Review(call):
            await admit_ahead(advance, call)
        case steps.Execute(calls) if await _is_within_budgets(advance, step):
            await execute(advance, calls)
        case steps.Reconcile(call):
            return await reconcile(advance, call)
    return True


async def _is_within_budgets(advance: Advance, step: steps.Step) -> bool:
    """If not, the run has been stopped, or has moved and must be decided again."""
    lease, state = advance.lease, advance.state
    budgets = steps.budgets_for(state, step)
    if not budgets:
        return True

    def check(transaction: Transaction) -> None:
        lease.flush(transaction)
        uses = quotas.uses(transaction, state, "budget", budgets, transaction.now())
        lease.record(steps.over_budget(state, budgets, uses))

    return await lease.transact(check, durable=False) and not state.ended


async def _rest(advance: Advance) -> bool:
    """Let go, unless someone has appended meanwhile."""
    if not advance.state.ended:
        advance.lease.record([ev.Paused()])
    return await advance.lease.commit(release=True)


async def _give_up(advance: Advance, problem: str) -> None:
    while True:
        if not advance.waiter.is_leaving:
            advance.lease.record(steps.unprepared(advance.state, problem))
        if await _rest(advance):
            return


def _flaw_in_answer(advance: Advance) -> str | None:
    try:
        if output := advance.config.output:
            output.parse(answer_of(advance.state))
    except InvalidError as error:
        return advance.app.masked(str(error))
    except Exception as error:
        advance.log_error("Validating the answer raised", error)
        return "it could not be validated"
    return None
