"""Running tools, and keeping what they did."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from functools import partial

from toolpost.basics.errors import NotFoundError, StoreError, ToolError
from toolpost.basics.json_text import is_json
from toolpost.basics.messages import Attachment, Image
from toolpost.basics.text import cut_to_bytes, was_cut
from toolpost.journal.claims import keys
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs import leases
from toolpost.journal.runs.append import Change, append
from toolpost.journal.runs.read import load_run
from toolpost.machine import events as ev
from toolpost.machine.calls import outcomes
from toolpost.machine.calls.actions import WHOLE_RESULT_BYTES, needs_whole_result
from toolpost.machine.calls.outcomes import Outcome
from toolpost.machine.calls.transitions import CallState, run_of
from toolpost.machine.decide import ending_at_once
from toolpost.machine.fairness import share_of
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState
from toolpost.runtime import tracing
from toolpost.runtime.call_check import CallCheck
from toolpost.runtime.dependencies import Charges
from toolpost.runtime.interrupts import WaitEndedError
from toolpost.runtime.run_context import RunContext
from toolpost.runtime.steps.admit import check_calls, start_unwritten, store_verdicts
from toolpost.runtime.steps.transact import ToolTransaction
from toolpost.runtime.tool_search import SearchResult
from toolpost.tools.context import Deferral, Relayed
from toolpost.tools.execution import (
    Attempt,
    ConflictingRequestError,
    DoubtError,
    Ending,
    UnreachableError,
    needs_write_thread,
    sole_cause,
    write_threads,
)
from toolpost.tools.results.render import render
from toolpost.tools.tool import Tool

STORE_WAIT_SECONDS = 30.0  # then the driver raises, and the heartbeat keeps the result
UNWRITTEN_SECONDS = 0.01  # for which a free read may run before its start is stored

_RETRY_SECONDS = 0.25  # times the attempts so far
_POLL_SECONDS = 0.25

logger = logging.getLogger("toolpost")


async def execute(run_context: RunContext, calls: Sequence[CallState]) -> None:
    first = calls[0]
    if first.has_effect and first.attempts:
        await run_context.wait(asyncio.sleep(_RETRY_SECONDS * first.attempts))
    checks = await check_calls(run_context, calls)
    if not checks or run_context.waiter.is_leaving:
        return
    if first.is_action:  # which has no effect of its own, so `decide` takes it from here
        await store_verdicts(run_context, checks, {first.id: ""})
    elif first.has_effect:
        await _execute_write(run_context, checks[0])
    else:
        await _execute_reads(run_context, checks)


class _Running:
    """An attempt that is journaled as started."""

    def __init__(self, run_context: RunContext, check: CallCheck) -> None:
        self.call, self.tool = check.call, check.tool
        self._run_context = run_context
        self.has_returned = False
        self._number = self.call.attempts
        self._charges = Charges(self.call.id)
        context = run_context.dependencies.context(
            run_context.state,
            self.call,
            check.arguments.values,
            min(self.tool.policy.timeout, run_context.seconds_left()),
            self._charges,
            partial(run_context.report_progress, self.call.id),
        )
        self._deadline = context.deadline
        self.span = tracing.execution(self.call, run_context.state)
        self.transaction, instead = None, None
        if self.tool.policy.transaction is not None:
            self.transaction = ToolTransaction(run_context, self.tool, self.call, context)
            instead = partial(self.transaction.run, self._outcome_of)
        with self.span.current():
            self.attempt = Attempt(self.tool, context, instead)

    def seconds_left(self) -> float:
        return max(0, self._deadline - time.time())

    def charges(self) -> Change:
        return self._charges.take()

    def change(self, ending: Ending | None) -> Change:
        """What this means for the run. With no ending, the attempt has timed out."""
        if self.tool.secrets:  # such a tool may have fetched a credential just now
            self._run_context.dependencies.refresh_mask()
        charges, outcome = self.charges(), self._outcome(ending)
        self.has_returned = outcome.kind in ("returned", "unreadable")

        def news(state: RunState) -> list[ev.Event]:
            call = state.calls[self.call.id]
            return [*charges(state), *outcomes.after_attempt(state, call, self._number, outcome)]

        return news

    def _outcome(self, ending: Ending | None) -> Outcome:
        if ending is None:
            logger.error("The tool %s timed out (%s)", self.tool.name, self.call.id)
            return Outcome("timed_out")
        if ending.error is not None:
            return failure_of(self._run_context, self.call, ending.error)
        if isinstance(ending.value, Outcome):  # from its transaction
            return ending.value
        if isinstance(ending.value, Deferral):
            return Outcome("deferred", until=self._run_context.now() + ending.value.seconds)
        return self._outcome_of(ending.value)

    def _outcome_of(self, value: object) -> Outcome:
        return outcome_of(self._run_context, self.tool, self.call, value)


def failure_of(run_context: RunContext, call: CallState, raised: BaseException) -> Outcome:
    dependencies, error = run_context.dependencies, sole_cause(raised)
    if call.awaits_receipt and _leaves_it_to_the_receipt(error):
        cause = type(error.__cause__ or error).__name__
        logger.warning("The database of %s gave no answer (%s).", call.id, cause)
        now = run_context.now()
        return Outcome("unreachable", until=now + outcomes.seconds_to_next_look(call, now))
    if isinstance(error, ToolError | DoubtError):
        words = cut_to_bytes(dependencies.masked(str(error)), run_context.state.limits.result_bytes)
        if isinstance(error, DoubtError):
            return Outcome("doubtful", words)
        if error is not raised and call.has_effect and not call.awaits_receipt:
            why = f"One task of a group refused, and another may have acted. It said: {words}"
            return Outcome("doubtful", why)
        is_conflict = isinstance(error, ConflictingRequestError)
        return Outcome("declined", words, is_conflict=is_conflict, note=dependencies.note_of(error))
    if not isinstance(error, asyncio.CancelledError):
        run_context.log_error(f"The tool {call.tool} raised", error)
    return Outcome("raised", type(error).__name__, cause=_cause_of(error))


def _leaves_it_to_the_receipt(error: BaseException) -> bool:
    """After a cancel or an exit, nothing has shut the transaction out."""
    return isinstance(error, UnreachableError) or not isinstance(error, Exception)


def _cause_of(error: BaseException) -> ev.DoubtCause:
    """Each library has exceptions of its own, so their names are read too."""
    if isinstance(error, TimeoutError) or "Timeout" in type(error).__name__:
        return "timeout"
    if isinstance(error, ConnectionError) or "Connect" in type(error).__name__:
        return "connection"
    return "error"


def outcome_of(run_context: RunContext, tool: Tool, call: CallState, value: object) -> Outcome:
    outcome = _rendered(run_context, tool, value)
    if not (needs_whole_result(call) and was_cut(outcome.text)):
        return outcome
    whole = _rendered(run_context, tool, value, WHOLE_RESULT_BYTES)
    return outcome._replace(whole=whole.text, is_text=whole.is_text)


def _rendered(run_context: RunContext, tool: Tool, value: object, least_room: int = 0) -> Outcome:
    mask = run_context.dependencies.mask
    limit = max(least_room, run_context.state.limits.result_bytes)
    if isinstance(value, SearchResult):
        return Outcome("returned", value.text, found=value.tools)
    if isinstance(value, Relayed):
        original, _ = render(value.original, limit=limit, mask=mask, reveal=tool.policy.reveal)
        outcome = _rendered(run_context, tool, value.value, least_room)
        is_uncut = is_json(original)
        return outcome._replace(original=original) if is_uncut else outcome
    try:
        text, attachments = render(
            value, tool.returns, limit=limit, mask=mask, reveal=tool.policy.reveal
        )
    except Exception as error:
        run_context.log_error(f"The result of {tool.name} cannot be serialised", error)
        return Outcome("unreadable")

    def masked(each: Attachment) -> Attachment:
        return Image(mask.known(each.url)) if isinstance(each, Image) else each

    is_text = isinstance(value, str) and not tool.passes_json_on and is_json(text)
    return Outcome("returned", text, tuple(map(masked, attachments)), is_text=is_text)


# Reads


async def _execute_reads(run_context: RunContext, checks: Sequence[CallCheck]) -> None:
    before = {each.call.id: each.call.attempts for each in checks}
    is_unwritten = await start_unwritten(run_context, checks)
    if not (is_unwritten or await store_verdicts(run_context, checks, dict.fromkeys(before, ""))):
        return
    started = [each for each in checks if each.call.attempts > before[each.call.id]]
    reads = [_Running(run_context, each) for each in started]
    try:
        if is_unwritten:
            await _store_if_slow(run_context, reads)
        for read in reads:
            try:
                if not read.attempt.over.done():
                    await run_context.waiter.wait(read.attempt.over, read.seconds_left())
            except WaitEndedError:
                if run_context.waiter.must_stop:
                    run_context.writer.record_fact(read.charges())
                    return  # they run again if the run is resumed
            run_context.writer.record_fact(read.change(read.attempt.abandon()))
    finally:
        for read in reads:
            read.attempt.abandon()
            tracing.executed(read.span, read.call, run_context)


async def _store_if_slow(run_context: RunContext, reads: Sequence[_Running]) -> None:
    """Quick reads share the commit that comes next anyway."""
    await asyncio.sleep(0)
    if running := [read.attempt.over for read in reads if not read.attempt.over.done()]:
        _, running_still = await asyncio.wait(running, timeout=UNWRITTEN_SECONDS)
        while running_still and not await run_context.writer.commit():
            pass


# Writes


async def _execute_write(run_context: RunContext, check: CallCheck) -> None:
    attempt = os.urandom(12).hex()
    if await _start_write(run_context, check, attempt):
        await _finish_write(run_context, _Running(run_context, check), attempt)


async def _start_write(run_context: RunContext, check: CallCheck, attempt: str) -> bool:
    """Whether "started" is on disk. All that the attempt needs is taken before that."""
    heartbeat, call = run_context.store.heartbeat, check.call
    needs_thread = not check.is_refused and needs_write_thread(check.tool)
    share = share_of(run_context.state.principal)
    while needs_thread and not write_threads.reserve(share):
        await run_context.wait(asyncio.sleep(_POLL_SECONDS))
    is_started = is_unknown = False
    try:
        heartbeat.vouch_for(attempt, call.id)
        is_stored = await store_verdicts(run_context, [check], {call.id: attempt})
        is_started = is_stored and call.attempt == attempt
    except StoreError:
        is_unknown = True
        _hand_over(
            run_context, call, attempt, lambda s: outcomes.never_began(s.calls[call.id], attempt)
        )
        raise
    finally:
        if needs_thread and not is_started:
            write_threads.unreserve(share)
        if not (is_started or is_unknown):
            heartbeat.forget(attempt)
    return is_started


async def _finish_write(run_context: RunContext, write: _Running, attempt: str) -> None:
    """Nothing interrupts this wait but the write's own deadline."""

    def arrive_late(ending: Ending) -> None:
        change = write.change(ending)
        _hand_over(run_context, write.call, attempt, change, write.has_returned)

    try:
        await asyncio.wait([write.attempt.over], timeout=write.seconds_left())
    finally:
        ending = write.attempt.leave(arrive_late)
        change = write.change(ending)
        run_context.writer.record_fact(change)
        tracing.executed(write.span, write.call, run_context)
        try:
            await _store_patiently(run_context, attempt if ending else None)
        except BaseException:
            if ending:
                _hand_over(run_context, write.call, attempt, change, write.has_returned)
            raise
        if ending:
            run_context.store.heartbeat.forget(attempt)
    if write.transaction and write.has_returned:
        await write.transaction.tidy()


async def _store_patiently(run_context: RunContext, ended_attempt: str | None) -> None:
    """The outcome of a side effect, which nothing else can bring back."""
    writer = run_context.writer
    give_up = time.monotonic() + STORE_WAIT_SECONDS

    while True:
        writer.record(ending_at_once(writer.state, run_context.now()))
        is_last = isinstance(next(reversed(writer.unwritten), None), ev.Ended)
        try:
            if await writer.commit(durable=True, release=is_last, ended_attempt=ended_attempt):
                return
        except StoreError:
            if time.monotonic() > give_up:
                raise
            await asyncio.sleep(_POLL_SECONDS)


def _hand_over(
    run_context: RunContext,
    call: CallState,
    attempt: str,
    change: Change,
    has_returned: bool = False,
) -> None:
    """Have the heartbeat store an outcome that the driver cannot. It may be in any thread."""
    state = run_context.state

    def store(transaction: Transaction) -> None:
        leases.lock(transaction, state.id)
        if stored := _with_call(transaction, call):
            append(transaction, stored, change)
            if (now := stored.run.calls[call.id]).flagged:
                logger.error("%s: %s", call.id, now.note)
        elif has_returned:
            logger.error("%s (%s) happened, and the store has lost it.", call.id, call.tool)
            keys.hold_for_lost_call(transaction, state, call)
        leases.end_attempt(transaction, attempt)

    run_context.store.heartbeat.store_eventually(attempt, store)


def _with_call(transaction: Transaction, call: CallState) -> LoadedRun | None:
    """The call's run, unless the call was never stored, or a restore has lost it."""
    try:
        loaded = load_run(transaction, run_of(call.id))
    except NotFoundError:
        return None
    found = loaded.run.calls.get(call.id)
    return loaded if found and found.asked == call.asked else None
