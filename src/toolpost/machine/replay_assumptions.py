"""What a replay supposes where its record cannot say. These events are never stored."""

from toolpost.machine import events as ev
from toolpost.machine.calls.transitions import CallState

Verdict = ev.Started | ev.Held | ev.Refused | ev.Repeated | ev.Denied


def what_follows(recorded: Verdict, today: Verdict, final: CallState) -> list[ev.Event]:
    """A person approves at once, and the tool succeeds unless the recorded call failed."""
    events: list[ev.Event] = []
    if isinstance(today, ev.Held) and not isinstance(recorded, ev.Held):
        events = [ev.Approved(today.call, ""), ev.Started(today.call, "", today.draws)]
    starts = bool(events) or isinstance(today, ev.Started)
    if starts and not isinstance(recorded, ev.Started):
        result = ev.Failed if final.status == "failed" else ev.Returned
        events.append(result(today.call, ""))
    return events


def as_recorded(recorded: Verdict, call: CallState) -> list[ev.Event]:
    """A call that cannot be judged today goes the way that it went."""
    return [ev.Admitted(call.id, call.values or ev.Values()), recorded]
