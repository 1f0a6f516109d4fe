"""Rewriting the events of format 2, and filling the tables that format 3 added."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from itertools import permutations
from typing import Any

from toolpost.basics.json_text import Json, StrictError, digest, loads, loads_strict, to_text
from toolpost.journal.claims import keys, quotas, repeats, tool_history
from toolpost.journal.database.base import Transaction
from toolpost.journal.runs import summary_rows, toolsets
from toolpost.machine import events as ev
from toolpost.machine.calls.identity import Action, by_value, checksums, number_by_value
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.history.erasure import ERASED
from toolpost.machine.state import RunState

_REQUEST = ("approver", "approvals", "summary", "editable")
# Format 2 had only a sentence about each doubt.
_DOUBTS = {
    "connection to the other system failed": "connection",
    "did not answer in time": "timeout",
    "It raised": "error",
    "It timed out": "timeout",
    "Its process stopped": "crash",
    "It was deferred": "overdue",
}
_MOST_PAIRED = 8  # arguments, among which a key of two is sought


def changes(old: Json, state: RunState) -> Json:
    """The members that make an old event a new one. Decoding passes over those left behind."""
    if "call" not in old:
        return {}
    call = state.calls[old["call"]]
    match old["type"]:
        case "admitted":
            return {"values": _values(old["values"], state, call)}
        case "held":
            request = {name: old[name] for name in _REQUEST if name in old}
            return {"values": _values(old["values"], state, call), "request": request}
        case "started" if call.has_effect and not call.attempts:
            return {"idempotency_key": call.id}  # which is what its tool was given
        case "doubted":
            causes = [cause for words, cause in _DOUBTS.items() if words in old["why"]]
            return {"cause": next(iter(causes), None)}
    return {}


def _values(old: Json, state: RunState, call: CallState) -> Json:
    """Format 2 kept one digest of a call's arguments, with the defaults of its day."""
    new = dict(old)
    if old.get("identity"):
        as_given = Action(names=(), forms=[by_value(loads_strict(call.given))])
        new["fingerprints"] = list(
            dict.fromkeys([old["identity"], *as_given.fingerprints([call.tool])])
        )
    if old.get("key"):
        new["folded_key"] = _folded_key(old["key"], old.get("arguments") or call.given, state, call)
    return new


def _folded_key(key: str, arguments: str, state: RunState, call: CallState) -> str | None:
    """Only the key's digest was kept, but most keys are made of the call's own arguments."""
    with suppress(StrictError):
        for candidate in _candidate_keys(loads_strict(arguments), state):
            action = Action(names=(), key=candidate, tenant=state.opened.tenant)
            if action.key_digests([call.tool]) == [key]:
                return action.folded_key_digests([call.tool])[0]
    return None


def _candidate_keys(arguments: Json, state: RunState) -> Iterator[Any]:
    values = [by_value(value) for value in (state.opened.principal, *arguments.values())]
    yield from values
    yield by_value(arguments)
    for value in arguments.values():
        with suppress(InvalidOperation, TypeError, ValueError):  # a Decimal is shown as text
            yield number_by_value(Decimal(value))
    for pair in permutations(values[:_MOST_PAIRED], 2):
        yield ["list", *pair]


def fill_rows(transaction: Transaction, state: RunState) -> None:
    """Runs come oldest first, so the latest try at an action is the one that hands its key on."""
    calls = list(state.calls.values())
    summary_rows.write_calls(transaction, state, calls)
    repeats.add_fingerprints(transaction, state, calls)
    if state.hidden:  # short values, and those typed in groups, were not masked
        summary_rows.hide(transaction, LoadedRun(state, None))
    if len(state.opened.messages) > 1:
        transaction.execute("UPDATE toolpost_runs SET has_history = 1 WHERE id = ?", (state.id,))
    for call in calls:
        if call.keeps_key:
            keys.hand_on(transaction, state, call)
        elif call.claim and call.values and call.key:
            transaction.execute(
                "DELETE FROM toolpost_idempotency_keys WHERE action = ?", (call.key,)
            )
            sql = """
                UPDATE toolpost_keys SET folded_key = ?, checksums = ? WHERE key = ? AND call_id = ?
            """
            known = " ".join(sorted(checksums(call.fingerprints)))
            transaction.execute(sql, (call.values.folded_key, known, call.key, call.id))


def find_labels(transaction: Transaction, state: RunState, events: Sequence[ev.Event]) -> None:
    labelled: list[tuple[quotas.Kind, ev.QuotaCharge]] = [
        ("budget", draw) for draw in state.budgets if draw.label
    ]
    for event in events:
        if isinstance(event, ev.Held | ev.Started | ev.Refused):
            labelled += [("quota", draw) for draw in event.draws if draw.label]
    for kind, draw in labelled if not state.opened.erased else ():
        sql = "UPDATE toolpost_totals SET labelled_by = ? WHERE id = ?"
        transaction.execute(sql, (state.id, quotas.total_id(state, kind, draw)))


def erase_stray_labels(transaction: Transaction) -> None:
    """Format 2 left the label of a total behind when its run was purged or erased."""
    sql = "SELECT id, kind, tenant, name, subject FROM toolpost_totals WHERE labelled_by IS NULL"
    for row in transaction.rows(sql):
        if row["id"] != digest(row["kind"], row["tenant"] or None, row["name"], row["subject"]):
            sql = "UPDATE toolpost_totals SET subject = ? WHERE id = ?"
            transaction.execute(sql, (ERASED, row["id"]))


def fill_rosters(transaction: Transaction, agents: dict[str, set[str]]) -> None:
    """`agents` are those that used each toolset. Purged runs leave theirs with none."""
    for id in transaction.column("digest", "SELECT digest FROM toolpost_toolsets"):
        offers = toolsets.load(transaction, id).offers
        writes = [name for name, offer in offers.items() if offer.effect != "read"]
        for agent in sorted(agents.get(id, [tool_history.ANY_AGENT])):
            tool_history.register(transaction, agent, writes)


def convert_notices(transaction: Transaction) -> None:
    for row in transaction.rows("SELECT id, body FROM toolpost_notices"):
        body = loads(row["body"]) | {"partly_done": False}
        if call := body["call"]:
            call["idempotency_key"] = call["id"] if call["attempts"] else None
            call |= dict.fromkeys(("bound", "started", "finished", "parent", "undoes", "undone_by"))
            call |= dict.fromkeys(("preview", "earlier_preview", "escalated_to", "reopened_as"))
            call |= {"step_tools": [], "switched_off": False, "approval_reasons": [], "labels": {}}
        sql = "UPDATE toolpost_notices SET body = ? WHERE id = ?"
        transaction.execute(sql, (to_text(body), row["id"]))
