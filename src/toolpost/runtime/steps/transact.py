"""A call whose tool has `transaction=`: running it, and reading and tidying its receipt."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from toolpost.basics.errors import ToolError
from toolpost.journal.reports import listings
from toolpost.machine.calls.identity import checksums
from toolpost.machine.calls.outcomes import NOTHING_CHANGED, Outcome
from toolpost.machine.calls.transitions import CallState
from toolpost.runtime.run_context import RunContext
from toolpost.tools import execution
from toolpost.tools.context import Context
from toolpost.tools.execution import UnreachableError
from toolpost.tools.tool import Tool

if TYPE_CHECKING:
    from toolpost.tools.transactions.receipts import Receipt

logger = logging.getLogger("toolpost")


class ToolTransaction:
    def __init__(self, run_context: RunContext, tool: Tool, call: CallState, ctx: Context) -> None:
        self._run_context, self._tool, self._call, self._context = run_context, tool, call, ctx
        self._is_first_attempt = call.attempts == 1
        self._receipt: Receipt | None = None

    async def run(self, outcome_of: Callable[[object], Outcome]) -> Outcome:
        from toolpost.tools.transactions.receipts import NoTableError

        try:
            receipt = await self._open()
        except Exception as error:
            if self._is_first_attempt:
                raise
            raise UnreachableError from error
        work = partial(receipt.transact, self._tool, self._context, outcome_of)
        try:
            return await receipt.database.run(work, execution.write_threads, self._context)
        except NoTableError as error:
            logger.error("%s: %s", self._tool.name, error)
            if self._is_first_attempt:
                raise ToolError(NOTHING_CHANGED, note=str(error)) from None
            raise UnreachableError from error

    async def close(self) -> Outcome:
        receipt = await self._open()
        return await receipt.database.run(receipt.close, execution.write_threads, self._context)

    async def find(self) -> Outcome | None:
        receipt = await self._open()
        return await receipt.database.run(receipt.find, execution.write_threads, self._context)

    async def tidy(self) -> None:
        """Once the journal has the result. If this fails, a later call's sweep does it."""
        receipt, journal = self._receipt, self._run_context.store.database
        if receipt is None:
            return

        def unfinished(call_ids: Sequence[str]) -> set[str]:
            return set(call_ids) - journal.read_now(lambda t: listings.finished(t, call_ids))

        try:
            work = partial(receipt.give_up_result, unfinished)
            tidying = receipt.database.run(work, execution.write_threads, self._context)
            await self._run_context.waiter.wait(tidying, self._tool.policy.timeout)
        except Exception as error:
            logger.info("%s keeps its result for now (%s).", self._call.id, type(error).__name__)

    async def _open(self) -> "Receipt":
        from toolpost.tools.transactions.databases import database_for
        from toolpost.tools.transactions.receipts import Receipt

        call, database = (
            self._call,
            await database_for(self._tool.policy.transaction, self._context),
        )
        sums = frozenset(checksums(call.fingerprints))
        undoes = call.parent.id if call.is_undo and call.parent else None
        self._receipt = Receipt(
            database, call.id, self._context.idempotency_key, sums, bool(call.key), undoes
        )
        return self._receipt
