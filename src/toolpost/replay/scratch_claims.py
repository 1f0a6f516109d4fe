"""The keys and quotas that the replayed calls hold, in scratch stores of the journal's own kind.

A replay sees only some of the calls that ever were. What the others held comes from the record.
"""

from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from toolpost.journal.claims import quotas, repeats
from toolpost.journal.database.base import Transaction
from toolpost.journal.database.sqlite import Sqlite
from toolpost.journal.runs import summary_rows
from toolpost.machine import events as ev
from toolpost.machine.calls.admission import Claims, Facts, Peer, needs_claims
from toolpost.machine.calls.quotas import EXACT, Use
from toolpost.machine.calls.transitions import CallState, run_of
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState
from toolpost.replay.findings import Verdict

_NO_LIMIT = Decimal("Infinity")


class Ledger:
    def __init__(self, folder: Path) -> None:
        self._today = Sqlite(str(folder / "today.db"))
        self._recorded = Sqlite(str(folder / "recorded.db"))  # of quotas alone

    def note_recorded(self, state: RunState, call: CallState, event: ev.Event) -> None:
        if call.draws:
            self._recorded.write_now(lambda t: _draw(t, state, event), durable=False)

    def note_today(self, state: RunState, call: CallState, event: ev.Event) -> None:
        def note(transaction: Transaction) -> None:
            summary_rows.write_calls(transaction, state, [call])
            repeats.update_claims(transaction, state, [event])
            _draw(transaction, state, event)

        if call.has_effect or call.draws or (call.fingerprints):
            self._today.write_now(note, durable=False)

    def claims_for(
        self, loaded: LoadedRun, call: CallState, facts: Facts, recorded: Verdict
    ) -> Claims:
        """What the call would meet at the moment of its `recorded` verdict."""
        state, now = loaded.run, recorded.at

        def read(transaction: Transaction) -> Claims:
            found = repeats.read_claims(transaction, loaded, call, replace(facts, draws=()), now)
            holders = found.key_holders
            if facts.values.key and not holders:
                holders = _holders_outside(transaction, recorded)
            uses = _uses(transaction, state, facts.draws, now)
            for draw in facts.draws:
                outside = self._used_outside(state, draw, recorded)
                uses[draw.name] = Use(EXACT.add(uses[draw.name].used, outside))
            return replace(found, key_holders=holders, uses=uses)

        if not needs_claims(call, facts):
            return Claims()
        return self._today.write_now(read, durable=False)

    def _used_outside(self, state: RunState, draw: ev.QuotaCharge, recorded: Verdict) -> Decimal:
        """The total that the call met, less what the replayed calls had then put into it."""
        if not isinstance(recorded, ev.Started | ev.Held | ev.Refused):
            return ev.ZERO
        for met in recorded.draws:
            if _is_same_total(met, draw):
                uses = self._recorded.write_now(
                    partial(_uses, state=state, draws=[met], now=recorded.at), durable=False
                )
                return EXACT.subtract(met.used, uses[met.name].used)
        return ev.ZERO


def _draw(transaction: Transaction, state: RunState, event: ev.Event) -> None:
    quotas.update(transaction, state, [event], spent=ev.ZERO)


def _uses(
    transaction: Transaction, state: RunState, draws: Sequence[ev.QuotaCharge], now: float
) -> dict[str, Use]:
    """With no limit, the journal does not search for when a total frees up."""
    unlimited = [replace(draw, limit=_NO_LIMIT) for draw in draws]
    return quotas.uses(transaction, state, "quota", unlimited, now)


def _is_same_total(met: ev.QuotaCharge, draw: ev.QuotaCharge) -> bool:
    """An exported file does not keep the digest of a hook's answer, which has a label."""
    is_same_subject = met.subject == draw.subject or bool(met.label and met.label == draw.label)
    return is_same_subject and (met.name, met.window) == (draw.name, draw.window)


def _holders_outside(transaction: Transaction, recorded: Verdict) -> list[Peer]:
    if not (isinstance(recorded, ev.Repeated | ev.Refused) and recorded.repeat_of):
        return []
    sql = "SELECT 1 FROM toolpost_calls WHERE run_id = ? AND id = ?"
    if transaction.row(sql, (run_of(recorded.repeat_of), recorded.repeat_of)):
        return []
    return [Peer(recorded.repeat_of, "done", same_arguments=isinstance(recorded, ev.Repeated))]
