"""Gathering a call's facts, and storing the machine's verdict on them."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from toolpost.basics.messages import Message
from toolpost.journal import claims
from toolpost.journal.database import Transaction
from toolpost.journal.events import imported_history
from toolpost.machine import events as ev
from toolpost.machine.admission import Claims, Moment, needs_claims, unreviewed_rival
from toolpost.machine.calls import CallState
from toolpost.runtime.advance import Advance
from toolpost.runtime.facts import Inspection
from toolpost.runtime.review import loaded_at, review_call

RIVAL_WAIT_SECONDS = 5.0  # for the same action to finish in another run

_POLL_SECONDS = 0.05


async def admit_ahead(advance: Advance, call: CallState) -> None:
    """Judge a call whose turn has not come."""
    if inspections := await check_calls(advance, [call]):
        await store_verdicts(advance, inspections, attempts={})


async def check_calls(advance: Advance, calls: Sequence[CallState]) -> list[Inspection]:
    """Gives nothing if the run has moved meanwhile."""
    inspections = []
    for call in calls:
        inspection = Inspection(advance.app, advance.conversation, call)
        inspections.append(inspection)
        if inspection.is_refused:
            continue
        # The reply is on disk before any hook runs.
        if inspection.tool.runs_hooks and not await advance.lease.commit():
            return []
        try:
            await inspection.consult(advance.seconds_left(), await _history_for(advance, call))
        finally:
            if inspection.charges.amounts:
                advance.lease.record_fact(inspection.charges.take())
    return inspections


async def store_verdicts(
    advance: Advance, inspections: Sequence[Inspection], attempts: Mapping[str, str]
) -> bool:
    """`attempts` has an id for each call that may start now.

    False if the run had moved, in which case nothing was started.
    """
    if any(needs_claims(each.call, each.facts) for each in inspections):
        return await _store_with_claims(advance, inspections, attempts)
    for each in inspections:
        advance.lease.record(each.verdict(Claims(), _moment(advance, attempts.get(each.call.id))))
    return await advance.lease.commit(durable=inspections[0].call.has_effect)


async def _store_with_claims(
    advance: Advance, inspections: Sequence[Inspection], attempts: Mapping[str, str]
) -> bool:
    lease, state = advance.lease, advance.state
    give_up = time.monotonic() + RIVAL_WAIT_SECONDS
    reviewed: set[str] = set()
    decided: list[ev.Event] = []
    rival: str | None = None  # from before a deploy: it is in the way only if it can still run

    def judge_each(transaction: Transaction) -> None:
        nonlocal decided, rival
        claims.lock(transaction, state, inspections[0].facts)  # several at once have no key
        if any(claims.depend_on(lease.unwritten, each.facts) for each in inspections):
            lease.flush(transaction)
        may_start = True
        for each in inspections:
            attempt = attempts.get(each.call.id) if may_start else None
            moment = _moment(advance, attempt, patient=time.monotonic() < give_up)
            found = claims.read(
                transaction, advance.conversation, each.call, each.facts, moment.now
            )
            rival = unreviewed_rival(state, each.call, found, moment, reviewed)
            decided = [] if rival else each.verdict(found, moment)
            lease.record(decided, moment.now)
            lease.flush(transaction)
            may_start = may_start and each.call.status != "waiting"

    while await lease.transact(judge_each, durable=inspections[0].call.has_effect):
        if decided:
            return True
        if rival:
            reviewed.add(rival)
            await review_call(advance.config, advance.store.database, rival)
        else:
            await advance.wait(asyncio.sleep(_POLL_SECONDS))
    return False


def _moment(advance: Advance, attempt: str | None, patient: bool = False) -> Moment:
    deployed = loaded_at(advance.config, advance.store.database)
    return Moment(advance.now(), attempt, patient, deployed)


async def _history_for(advance: Advance, call: CallState) -> Sequence[Message]:
    state = advance.state
    if not call.has_effect:
        return ()
    if state.opened.conversation == state.id and state.opened.name is None:
        return state.opened.messages[:-1]
    return await advance.store.database.glance(lambda t: imported_history(t, state))
