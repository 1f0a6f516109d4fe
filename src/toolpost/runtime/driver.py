"""The one loop. Fresh, streamed, resumed and distributed runs all go through it."""

from contextlib import suppress

from toolpost.journal import quotas
from toolpost.journal.database import Transaction
from toolpost.machine import decide as steps
from toolpost.machine import events as ev
from toolpost.machine.decide import decide
from toolpost.machine.views import answer_of
from toolpost.runtime.advance import Advance
from toolpost.runtime.steps.admit import Admitter
from toolpost.runtime.steps.ask import Asker
from toolpost.runtime.steps.execute import execute
from toolpost.runtime.steps.prepare import prepare
from toolpost.runtime.steps.reconcile import reconcile
from toolpost.runtime.waiting import WaitEndedError
from toolpost.tools.schema import InvalidError


class Driver:
    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._lease = advance.lease
        self._asker = Asker(advance)
        self._admitter = Admitter(advance)

    async def drive(self) -> None:
        """Advance a held run until it rests, and let go of it."""
        try:
            if problem := await prepare(self._advance):
                await self._give_up(problem)
            else:
                await self._loop()
        finally:
            await self._advance.app.close_deps(self._advance.conversation)

    async def _loop(self) -> None:
        waiter = self._advance.waiter
        while True:
            if waiter.was_interrupted:  # by a cancel or a takeover, which only a write can show
                waiter.was_interrupted = False
                self._lease.record([ev.Paused()])
                await self._lease.commit()
            step = decide(self._lease.state, self._advance.now())
            with suppress(WaitEndedError):
                if not await self._perform(step) and await self._rest():
                    return

    async def _perform(self, step: steps.Step) -> bool:
        """False if there is nothing more that this driver can do."""
        match step:
            case steps.Record(events):
                self._lease.record(events)
            case steps.Judge():
                self._lease.record(steps.judged(self._lease.state, self._flaw_in_answer()))
            case _ if isinstance(step, steps.Rest) or self._advance.waiter.is_leaving:
                return False
            case steps.Ask() if await self._is_within_budgets(step):
                await self._asker.ask()
            case steps.Review(call):
                await self._admitter.review(call)
            case steps.Execute(calls) if await self._is_within_budgets(step):
                await execute(self._advance, self._admitter, calls)
            case steps.Reconcile(call):
                return await reconcile(self._advance, call)
        return True

    async def _is_within_budgets(self, step: steps.Step) -> bool:
        """If not, the run has been stopped, or has moved and must be decided again."""
        lease, state = self._lease, self._lease.state
        budgets = steps.budgets_for(state, step)
        if not budgets:
            return True

        def check(transaction: Transaction) -> None:
            lease.draft.flush(transaction)
            uses = quotas.uses(transaction, state, "budget", budgets, transaction.now())
            lease.record(steps.over_budget(state, budgets, uses))

        return await lease.transact(check, durable=False) and not state.ended

    async def _rest(self) -> bool:
        """Let go, unless someone has appended meanwhile."""
        if not self._lease.state.ended:
            self._lease.record([ev.Paused()])
        return await self._lease.commit(release=True)

    async def _give_up(self, problem: str) -> None:
        while True:
            if not self._advance.waiter.is_leaving:
                self._lease.record(steps.unprepared(self._lease.state, problem))
            if await self._rest():
                return

    def _flaw_in_answer(self) -> str | None:
        try:
            if output := self._advance.config.output:
                output.parse(answer_of(self._lease.state))
        except InvalidError as error:
            return self._advance.app.masked(str(error))
        except Exception as error:
            self._advance.log_error("Validating the answer raised", error)
            return "it could not be validated"
        return None
