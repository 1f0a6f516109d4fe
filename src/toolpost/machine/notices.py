"""Which events someone outside is told of."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from toolpost.machine import events as ev
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.state import UNFINISHED, RunState

NoticeType = Literal["call.waiting", "call.in_doubt", "call.expired", "call.overdue", "run.ended"]

# Each event's notice, and the status that its call must still have for the notice to be true.
_OF_CALLS: dict[type, tuple[NoticeType, str]] = {
    ev.Held: ("call.waiting", "waiting"),
    ev.Doubted: ("call.in_doubt", "in_doubt"),
    ev.Suspended: ("call.in_doubt", "in_doubt"),
    ev.Cleared: ("call.waiting", "waiting"),
    ev.Escalated: ("call.overdue", "waiting"),
    ev.Expired: ("call.expired", "expired"),
}


class NoticeCause(NamedTuple):
    id: str
    type: NoticeType
    call: CallState | None


def notice_causes(
    state: RunState, events: Sequence[ev.Event], status_before: str
) -> list[NoticeCause]:
    """The notices of events that `state` already holds, and that are written together."""
    if not state.opened.notifies:
        return []
    stem = f"notice_{state.id.removeprefix('run_')}"
    found = []
    for number, event in enumerate(events, state.head - len(events) + 1):
        if isinstance(event, ev.CallEvent) and type(event) in _OF_CALLS:
            kind, status = _OF_CALLS[type(event)]
            call = state.calls[event.call]
            if call.status == status:
                found.append(NoticeCause(f"{stem}_{number}", kind, call))
    was_reopened = any(isinstance(event, ev.Resumed) for event in events)
    if state.status not in UNFINISHED and (state.status != status_before or was_reopened):
        found.append(NoticeCause(f"{stem}_{state.head}_end", "run.ended", None))
    return found
