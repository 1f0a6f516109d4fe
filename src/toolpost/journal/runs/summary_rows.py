"""The rows that listings and reports read in place of events."""

from collections.abc import Iterable, Sequence

from toolpost.basics.json_text import digest, to_text
from toolpost.basics.money import format_amount
from toolpost.basics.redact import Masker, compact, printable
from toolpost.journal.claims import repeats
from toolpost.journal.database.base import Row, Transaction, updating
from toolpost.journal.runs.read import load_each
from toolpost.machine import events as ev
from toolpost.machine.access import NO_TENANT
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunState
from toolpost.machine.views import title_of

_TELLING_LENGTH = 4  # a title with fewer of a value's characters gives nothing away

_CALL_UPDATE = updating(
    *("run_id, id", "status", "approver", "other_approver", "cost", "spent_at"),
    *("is_rival", "key", "expires", "deployed", "is_reopened", "is_kept", "reversed_at"),
)
_REQUEST_UPDATE = updating(
    "run_id, number", "input_tokens", "output_tokens", "cache_read_tokens", "cost", "currency"
)


def owner_columns(state: RunState) -> dict[str, object]:
    """The columns that an `Access` is matched against."""
    opened = state.opened
    return {
        "agent": opened.agent,
        "tenant": opened.tenant or NO_TENANT,
        "principal": opened.principal,
    }


def update(transaction: Transaction, state: RunState, events: Sequence[ev.Event]) -> None:
    calls: dict[str, CallState] = {}
    requests: set[int] = set()
    for event in events:
        if isinstance(event, ev.CallEvent):
            call = calls[event.call] = state.calls[event.call]
            if isinstance(event, ev.Stepped | ev.UndoAsked):
                calls |= {each.id: each for each in (*call.steps[-1:], *call.undos[-1:])}
        elif isinstance(event, ev.Replied):
            requests.add(event.request)
            calls |= {call.id: call for call in state.batch if call.request == event.request}
        elif isinstance(event, ev.Unanswered):
            requests.add(event.request)
        elif isinstance(event, ev.Resumed | ev.Cancelled):  # a crash may have left one open
            requests.update(n for n, each in enumerate(state.requests) if each.finished is None)
    write_calls(transaction, state, [call for call in calls.values() if not _can_wait(call)])
    _write_requests(transaction, state, sorted(requests))


def _can_wait(call: CallState) -> bool:
    """The row of a free read that nobody was asked about is written with its result."""
    return call.status == "running" and not (call.has_effect or call.hold or call.cost)


def rebuild(transaction: Transaction, loaded: LoadedRun) -> None:
    """Write all of a run's rows afresh from its events."""
    state = loaded.run
    transaction.execute("DELETE FROM toolpost_calls WHERE run_id = ?", (state.id,))
    write_calls(transaction, state, state.calls.values())
    repeats.add_fingerprints(transaction, state, state.calls.values())
    for call in state.calls.values():
        if call.has_effect and call.counts:
            repeats.number_write(transaction, state, call)
    _write_requests(transaction, state, range(len(state.requests)))
    hide(transaction, loaded)


def write_calls(transaction: Transaction, state: RunState, calls: Iterable[CallState]) -> None:
    transaction.insert("toolpost_calls", [_call_row(state, call) for call in calls], _CALL_UPDATE)


def _call_row(state: RunState, call: CallState) -> Row:
    has_cost = bool(call.attempts or call.cost)
    is_rival = call.is_rival
    is_held = call.status in ("waiting", "approved")
    return {
        "run_id": state.id,
        "id": call.id,
        **owner_columns(state),
        "tool": printable(call.tool[:128]),
        "effect": call.effect,
        "status": call.status,
        "approver": call.approver,
        "other_approver": call.escalated_to or min(call.seen_by - {call.approver}, default=None),
        "is_reopened": int(call.reopening is not None),
        "is_kept": int(bool(call.values and call.values.kept)),
        "reversed_at": call.reversed_at,
        "at": call.asked,
        "cost": format_amount(call.cost) if has_cost else None,
        "spent_at": (call.started or call.asked) if has_cost else None,
        "currency": state.opened.currency,
        "conversation": state.repeat_scope,
        "turn": state.turn,
        "is_rival": int(is_rival),
        "key": call.key if is_rival else None,
        "expires": call.deadline if is_held else None,
        "deployed": call.hold.deployed if call.hold else 0,
    }


def _write_requests(transaction: Transaction, state: RunState, numbers: Iterable[int]) -> None:
    rows = []
    for number in numbers:
        request = state.requests[number]
        row = {
            "run_id": state.id,
            "number": number,
            "model": request.model,
            "at": request.started,
            "input_tokens": request.usage.input_tokens,
            "output_tokens": request.usage.output_tokens,
            "cache_read_tokens": request.usage.cache_read_tokens,
            "cost": None if request.cost is None else format_amount(request.cost),
            "currency": request.currency,
        }
        rows.append(row)
    transaction.insert("toolpost_requests", rows, _REQUEST_UPDATE)


def hide(transaction: Transaction, loaded: LoadedRun) -> None:
    """Share a run's sensitive values with its conversation, whose prompts may already hold them."""
    state = loaded.run
    first = state.opened.conversation
    rows = [
        {"conversation": first, "digest": digest(to_text(value)), "value": to_text(value)}
        for value in sorted(state.hidden)
    ]
    transaction.insert("toolpost_hidden", rows, "ON CONFLICT DO NOTHING")
    beginnings = {
        compact(printable(" ".join(spelling.split())))[:_TELLING_LENGTH]
        for spelling in Masker(state.hidden).spellings
    }
    turns = transaction.rows("SELECT id, title FROM toolpost_runs WHERE conversation = ?", (first,))
    titles = {row["id"]: compact(row["title"]) for row in turns}
    suspects = [id for id, title in titles.items() if any(text in title for text in beginnings)]
    for turn in load_each(transaction, sorted(suspects)):
        sql = "UPDATE toolpost_runs SET title = ? WHERE id = ?"
        transaction.execute(sql, (title_of(turn), turn.run.id))
