"""Running tools, and keeping what they did."""

import asyncio
import logging
import os
import time
from collections.abc import Sequence
from functools import partial

from toolpost.basics.errors import NotFoundError, StoreError, ToolError
from toolpost.basics.messages import Attachment, Image
from toolpost.basics.text import cut_to_bytes
from toolpost.journal import events, keys, leases
from toolpost.journal.database import Transaction
from toolpost.journal.draft import Change, append
from toolpost.machine import events as ev
from toolpost.machine import outcomes
from toolpost.machine.calls import CallState, run_of
from toolpost.machine.conversation import Conversation
from toolpost.machine.outcomes import Outcome
from toolpost.machine.state import State
from toolpost.runtime import trace
from toolpost.runtime.advance import Advance
from toolpost.runtime.application import Charges
from toolpost.runtime.facts import Inspection
from toolpost.runtime.steps.admit import check_calls, store_verdicts
from toolpost.runtime.waiting import WaitEndedError
from toolpost.tools.attempt import (
    Attempt,
    ConflictingRequestError,
    DoubtError,
    Ending,
    needs_write_thread,
    sole_cause,
    write_threads,
)
from toolpost.tools.context import Deferral
from toolpost.tools.results import render
from toolpost.tools.tool import Tool

STORE_WAIT_SECONDS = 30.0  # then the driver raises, and the heartbeat keeps the result

_RETRY_SECONDS = 0.25  # times the attempts so far
_POLL_SECONDS = 0.25

logger = logging.getLogger("toolpost")


async def execute(advance: Advance, calls: Sequence[CallState]) -> None:
    first = calls[0]
    if first.has_effect and first.attempts:
        await advance.wait(asyncio.sleep(_RETRY_SECONDS * first.attempts))
    inspections = await check_calls(advance, calls)
    if not inspections or advance.waiter.is_leaving:
        return
    if first.has_effect:
        await _execute_write(advance, inspections[0])
    else:
        await _execute_reads(advance, inspections)


class _Running:
    """An attempt that is journaled as started."""

    def __init__(self, advance: Advance, inspection: Inspection) -> None:
        self.call, self.tool = inspection.call, inspection.tool
        self._advance = advance
        self.has_returned = False
        self._number = self.call.attempts
        self._charges = Charges(self.call.id)
        context = advance.app.context(
            advance.state,
            self.call,
            inspection.arguments.values,
            min(self.tool.policy.timeout, advance.seconds_left()),
            self._charges,
            partial(advance.report_progress, self.call.id),
        )
        self._deadline = context.deadline
        self.span = trace.execution(self.call, advance.state)
        with self.span.current():
            self.attempt = Attempt(self.tool, context)

    def seconds_left(self) -> float:
        return max(0, self._deadline - time.time())

    def charges(self) -> Change:
        return self._charges.take()

    def change(self, ending: Ending | None) -> Change:
        """What this means for the run. With no ending, the attempt has timed out."""
        if self.tool.secrets:  # such a tool may have fetched a credential just now
            self._advance.app.refresh_mask()
        charges, outcome = self.charges(), self._outcome(ending)
        self.has_returned = outcome.kind in ("returned", "unreadable")

        def news(state: State) -> list[ev.Event]:
            call = state.calls[self.call.id]
            return [*charges(state), *outcomes.after_attempt(state, call, self._number, outcome)]

        return news

    def _outcome(self, ending: Ending | None) -> Outcome:
        if ending is None:
            logger.error("The tool %s timed out (%s)", self.tool.name, self.call.id)
            return Outcome("timed_out")
        if ending.error is not None:
            return self._failure(ending.error)
        if isinstance(ending.value, Deferral):
            return Outcome("deferred", until=self._advance.now() + ending.value.seconds)
        return outcome_of(self._advance, self.tool, ending.value)

    def _failure(self, raised: BaseException) -> Outcome:
        app, error = self._advance.app, sole_cause(raised)
        if isinstance(error, ToolError | DoubtError):
            words = cut_to_bytes(app.masked(str(error)), self._advance.state.limits.result_bytes)
            if isinstance(error, DoubtError):
                return Outcome("doubtful", words)
            if error is not raised and self.call.has_effect:
                why = f"One task of a group refused, and another may have acted. It said: {words}"
                return Outcome("doubtful", why)
            is_conflict = isinstance(error, ConflictingRequestError)
            return Outcome("declined", words, is_conflict=is_conflict)
        if not isinstance(error, asyncio.CancelledError):
            self._advance.log_error(f"The tool {self.tool.name} raised", error)
        return Outcome("raised", type(error).__name__, cause=_cause_of(error))


def _cause_of(error: BaseException) -> ev.DoubtCause:
    """Each library has exceptions of its own, so their names are read too."""
    if isinstance(error, TimeoutError) or "Timeout" in type(error).__name__:
        return "timeout"
    if isinstance(error, ConnectionError) or "Connect" in type(error).__name__:
        return "connection"
    return "error"


def outcome_of(advance: Advance, tool: Tool, value: object) -> Outcome:
    mask, limit = advance.app.mask, advance.state.limits.result_bytes
    try:
        text, attachments = render(
            value, tool.signature.returns, limit=limit, mask=mask, reveal=tool.policy.reveal
        )
    except Exception as error:
        advance.log_error(f"The result of {tool.name} cannot be serialised", error)
        return Outcome("unreadable")

    def masked(each: Attachment) -> Attachment:
        return Image(mask.known(each.url)) if isinstance(each, Image) else each

    return Outcome("returned", text, tuple(map(masked, attachments)))


# Reads


async def _execute_reads(advance: Advance, inspections: Sequence[Inspection]) -> None:
    before = {each.call.id: each.call.attempts for each in inspections}
    if not await store_verdicts(advance, inspections, attempts=dict.fromkeys(before, "")):
        return
    started = [each for each in inspections if each.call.attempts > before[each.call.id]]
    reads = [_Running(advance, each) for each in started]
    try:
        for read in reads:
            try:
                await advance.waiter.wait(read.attempt.over, read.seconds_left())
            except WaitEndedError:
                if advance.waiter.must_stop:
                    advance.lease.record_fact(read.charges())
                    return  # they run again if the run is resumed
            advance.lease.record_fact(read.change(read.attempt.abandon()))
    finally:
        for read in reads:
            read.attempt.abandon()
            trace.executed(read.span, read.call, advance)


# Writes


async def _execute_write(advance: Advance, inspection: Inspection) -> None:
    attempt = os.urandom(12).hex()
    if await _start_write(advance, inspection, attempt):
        await _finish_write(advance, _Running(advance, inspection), attempt)


async def _start_write(advance: Advance, inspection: Inspection, attempt: str) -> bool:
    """Whether "started" is on disk. All that the attempt needs is taken before that."""
    heartbeat, call = advance.store.heartbeat, inspection.call
    needs_thread = not inspection.is_refused and needs_write_thread(inspection.tool)
    while needs_thread and not write_threads.reserve():
        await advance.wait(asyncio.sleep(_POLL_SECONDS))
    is_started = is_unknown = False
    try:
        heartbeat.vouch_for(attempt, call.id)
        is_stored = await store_verdicts(advance, [inspection], {call.id: attempt})
        is_started = is_stored and call.attempt == attempt
    except StoreError:
        is_unknown = True
        _hand_over(
            advance, call, attempt, lambda s: outcomes.never_began(s.calls[call.id], attempt)
        )
        raise
    finally:
        if needs_thread and not is_started:
            write_threads.unreserve()
        if not (is_started or is_unknown):
            heartbeat.forget(attempt)
    return is_started


async def _finish_write(advance: Advance, write: _Running, attempt: str) -> None:
    """Nothing interrupts this wait but the write's own deadline."""

    def arrive_late(ending: Ending) -> None:
        change = write.change(ending)
        _hand_over(advance, write.call, attempt, change, write.has_returned)

    try:
        await asyncio.wait([write.attempt.over], timeout=write.seconds_left())
    finally:
        ending = write.attempt.leave(arrive_late)
        change = write.change(ending)
        advance.lease.record_fact(change)
        trace.executed(write.span, write.call, advance)
        try:
            await _store_patiently(advance, attempt if ending else None)
        except BaseException:
            if ending:
                _hand_over(advance, write.call, attempt, change, write.has_returned)
            raise
        if ending:
            advance.store.heartbeat.forget(attempt)


async def _store_patiently(advance: Advance, ended_attempt: str | None) -> None:
    """The outcome of a side effect, which nothing else can bring back."""
    lease = advance.lease
    give_up = time.monotonic() + STORE_WAIT_SECONDS

    def store(transaction: Transaction) -> None:
        lease.flush(transaction)
        if ended_attempt:
            leases.end_attempt(transaction, ended_attempt)

    while True:
        try:
            if await lease.transact(store, durable=True):
                return
        except StoreError:
            if time.monotonic() > give_up:
                raise
            await asyncio.sleep(_POLL_SECONDS)


def _hand_over(
    advance: Advance, call: CallState, attempt: str, change: Change, has_returned: bool = False
) -> None:
    """Have the heartbeat store an outcome that the driver cannot. It may be in any thread."""
    state = advance.state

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

    advance.store.heartbeat.store_eventually(attempt, store)


def _with_call(transaction: Transaction, call: CallState) -> Conversation | None:
    """The call's run, unless the call was never stored, or a restore has lost it."""
    try:
        conversation = events.load(transaction, run_of(call.id))
    except NotFoundError:
        return None
    found = conversation.run.calls.get(call.id)
    return conversation if found and found.asked == call.asked else None
