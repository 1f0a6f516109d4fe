"""Gathering a call's facts, and storing the machine's verdict on them."""

import asyncio
import time
from collections.abc import Mapping, Sequence
from functools import partial

from toolpost.basics.messages import Message
from toolpost.journal.claims import repeats, switches
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs.read import imported_history
from toolpost.machine import events as ev
from toolpost.machine.calls.admission import (
    Claims,
    Moment,
    may_start_unwritten,
    needs_claims,
    unreviewed_rival,
)
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.state import RunState
from toolpost.runtime.call_check import CallCheck
from toolpost.runtime.deploy_review import loaded_at, review_call
from toolpost.runtime.run_context import RunContext

RIVAL_WAIT_SECONDS = 5.0  # for the same action to finish in another run

_POLL_SECONDS = 0.05


async def admit_ahead(run_context: RunContext, call: CallState) -> None:
    """Judge a call whose turn has not come."""
    if checks := await check_calls(run_context, [call]):
        await store_verdicts(run_context, checks, attempts={})


async def check_calls(run_context: RunContext, calls: Sequence[CallState]) -> list[CallCheck]:
    """Gives nothing if the run has moved meanwhile."""
    checks = []
    for call in calls:
        check = CallCheck(run_context.dependencies, run_context.loaded, call)
        checks.append(check)
        if check.is_refused:
            continue
        # The reply is on disk before any hook runs.
        if check.tool.runs_hooks and not await run_context.writer.commit():
            return []
        try:
            await check.run_hooks(run_context.seconds_left(), await _history_for(run_context, call))
        finally:
            if check.charges.amounts:
                run_context.writer.record_fact(check.charges.take())
    return checks


async def store_verdicts(
    run_context: RunContext, checks: Sequence[CallCheck], attempts: Mapping[str, str]
) -> bool:
    """`attempts` has an id for each call that may start now.

    False if the run had moved, in which case nothing was started.
    """
    if any(needs_claims(each.call, each.facts) for each in checks):
        return await _store_with_claims(run_context, checks, attempts)
    writer = run_context.writer

    def judge_each(transaction: Transaction) -> None:
        claims = Claims(switches=switches.off(transaction))
        for each in checks:
            writer.record(each.verdict(claims, _moment(run_context, attempts.get(each.call.id))))
        writer.flush(transaction)

    return await writer.transact(judge_each, durable=checks[0].call.has_effect)


async def start_unwritten(run_context: RunContext, checks: Sequence[CallCheck]) -> bool:
    """Judge free reads, and leave their verdicts to the next commit. False if they must be stored.

    A tool that takes its context can charge, defer or report progress, so its call is stored first.
    """
    writer = run_context.writer
    for each in checks:
        if each.is_refused or each.tool.takes_context:
            return False
        if not may_start_unwritten(writer.state, each.call, each.facts):
            return False
    if not await writer.is_undisturbed():
        return False
    for each in checks:
        verdict = each.verdict(Claims(), _moment(run_context, ""))
        writer.record_fact(partial(_unless_decided, each.call.id, verdict))
    return True


def _unless_decided(call_id: str, verdict: list[ev.Event], state: RunState) -> list[ev.Event]:
    return verdict if state.calls[call_id].status == "queued" else []


async def _store_with_claims(
    run_context: RunContext, checks: Sequence[CallCheck], attempts: Mapping[str, str]
) -> bool:
    writer, state = run_context.writer, run_context.state
    give_up = time.monotonic() + RIVAL_WAIT_SECONDS
    reviewed: set[str] = set()
    decided: list[ev.Event] = []
    rival: str | None = None  # from before a deploy: it is in the way only if it can still run

    def judge_each(transaction: Transaction) -> None:
        nonlocal decided, rival
        repeats.lock_claims(transaction, state, checks[0].facts)  # several at once have no key
        if any(repeats.depend_on(writer.unwritten, each.facts) for each in checks):
            writer.flush(transaction)
        may_start = True
        for each in checks:
            attempt = attempts.get(each.call.id) if may_start else None
            found = repeats.read_claims(
                transaction, run_context.loaded, each.call, each.facts, run_context.now()
            )
            moment = _moment(run_context, attempt, patient=time.monotonic() < give_up)
            rival = unreviewed_rival(state, each.call, found, moment, reviewed)
            decided = [] if rival else each.verdict(found, moment)
            writer.record(decided, moment.now)
            writer.flush(transaction)
            may_start = may_start and each.call.status not in ("waiting", "approved")

    while await writer.transact(judge_each, durable=checks[0].call.has_effect):
        if decided:
            return True
        if rival:
            reviewed.add(rival)
            await review_call(run_context.config, run_context.store.database, rival)
        else:
            await run_context.wait(asyncio.sleep(_POLL_SECONDS))
    return False


def _moment(run_context: RunContext, attempt: str | None, patient: bool = False) -> Moment:
    deployed = loaded_at(run_context.config, run_context.store.database)
    return Moment(run_context.now(), attempt, patient, deployed)


async def _history_for(run_context: RunContext, call: CallState) -> Sequence[Message]:
    state = run_context.state
    if not call.has_effect:
        return ()
    if state.opened.conversation == state.id and state.opened.name is None:
        return state.opened.messages[:-1]
    return await run_context.store.database.read_inline(lambda t: imported_history(t, state))
