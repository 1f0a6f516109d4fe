"""Gathering a call's facts, and storing the machine's verdict on them."""

import asyncio
import time
from collections.abc import Mapping, Sequence

from toolpost.basics.messages import Message
from toolpost.journal import claims
from toolpost.journal.database import Transaction
from toolpost.journal.events import imported_history
from toolpost.machine.admission import Claims, Moment, queued_elsewhere, verdict
from toolpost.machine.calls import CallState
from toolpost.runtime.advance import Advance
from toolpost.runtime.facts import Inspection
from toolpost.runtime.review import loaded_at, review_call

RIVAL_WAIT_SECONDS = 5.0  # for the same action to finish in another run

_POLL_SECONDS = 0.05


class Admitter:
    def __init__(self, advance: Advance) -> None:
        self._advance = advance
        self._lease = advance.lease
        self._reviewed: set[str] = set()

    async def review(self, call: CallState) -> None:
        """Judge a call whose turn has not come."""
        if inspections := await self.inspect([call]):
            await self.judge(inspections, attempts={})

    async def inspect(self, calls: Sequence[CallState]) -> list[Inspection]:
        """Gives nothing if the run has moved meanwhile."""
        advance, inspections = self._advance, []
        for call in calls:
            inspection = Inspection(advance.app, advance.conversation, call)
            inspections.append(inspection)
            if inspection.is_refused:
                continue
            # The reply is on disk before any hook runs.
            if inspection.tool.runs_hooks and not await self._lease.commit():
                return []
            try:
                await inspection.consult(advance.seconds_left(), await self._history_for(call))
            finally:
                if inspection.charges.amounts:
                    self._lease.record_fact(inspection.charges.take())
        return inspections

    async def judge(self, inspections: Sequence[Inspection], attempts: Mapping[str, str]) -> bool:
        """Store the verdicts. `attempts` has an id for each call that may start now.

        False if the run had moved, in which case nothing was started.
        """
        if any(claims.are_needed(each.call, each.facts) for each in inspections):
            return await self._judge_with_claims(inspections, attempts)
        state = self._lease.state
        for each in inspections:
            moment = self._moment(attempts.get(each.call.id))
            self._lease.record(verdict(state, each.call, each.facts, Claims(), moment))
        return await self._lease.commit(durable=inspections[0].call.has_effect)

    async def _judge_with_claims(
        self, inspections: Sequence[Inspection], attempts: Mapping[str, str]
    ) -> bool:
        lease, state = self._lease, self._lease.state
        give_up = time.monotonic() + RIVAL_WAIT_SECONDS
        must_wait = False
        unreviewed: str | None = None

        def judge_each(transaction: Transaction) -> None:
            nonlocal must_wait, unreviewed
            claims.lock(transaction, state, inspections[0].facts)  # several at once have no key
            if any(claims.depend_on(lease.draft.unwritten, each.facts) for each in inspections):
                lease.draft.flush(transaction)
            may_start = True
            for each in inspections:
                call = each.call
                attempt = attempts.get(call.id) if may_start else None
                moment = self._moment(attempt, patient=time.monotonic() < give_up)
                found = claims.read(transaction, lease.conversation, call, each.facts, moment.now)
                unreviewed = self._unreviewed_rival(call, found, moment)
                decided = [] if unreviewed else verdict(state, call, each.facts, found, moment)
                must_wait = not decided
                lease.draft.record(decided, moment.now)
                lease.draft.flush(transaction)
                may_start = may_start and call.status != "waiting"

        while await lease.transact(judge_each, durable=inspections[0].call.has_effect):
            if unreviewed:
                self._reviewed.add(unreviewed)
                await review_call(self._advance.config, self._advance.store.database, unreviewed)
            elif must_wait:
                await self._advance.wait(asyncio.sleep(_POLL_SECONDS))
            else:
                return True
        return False

    def _moment(self, attempt: str | None, patient: bool = False) -> Moment:
        deployed = loaded_at(self._advance.config, self._advance.store.database)
        return Moment(self._advance.now(), attempt, patient, deployed)

    def _unreviewed_rival(self, call: CallState, found: Claims, moment: Moment) -> str | None:
        """A call from before a deploy stands in this one's way only if it can still run."""
        rival = queued_elsewhere(self._lease.state, call, found, moment.now)
        is_older = rival is not None and rival.deployed < moment.deployed
        return rival.id if rival and is_older and rival.id not in self._reviewed else None

    async def _history_for(self, call: CallState) -> Sequence[Message]:
        state = self._lease.state
        if not call.has_effect:
            return ()
        if state.opened.conversation == state.id and state.opened.name is None:
            return state.opened.messages[:-1]
        return await self._advance.store.database.glance(lambda t: imported_history(t, state))
