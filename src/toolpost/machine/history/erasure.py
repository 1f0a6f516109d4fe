"""Taking a person's words out of their runs, and leaving what happened, when, and at what cost."""

from collections.abc import Container
from functools import cache
from typing import Any, TypeVar

from msgspec import NODEFAULT, Struct
from msgspec.structs import FieldInfo, fields, replace

from toolpost.basics.errors import ConflictError
from toolpost.basics.json_text import loads, to_text
from toolpost.basics.messages import Message, Part, Text, ToolCall
from toolpost.basics.redact import Masker
from toolpost.machine import events as ev
from toolpost.machine.calls import commands
from toolpost.machine.calls.transitions import UNDECIDED
from toolpost.machine.privacy import Holds, members_of
from toolpost.machine.state import UNFINISHED, RunState

ERASED = "[erased]"

RecordT = TypeVar("RecordT", bound=Struct)


def before_erasing(state: RunState) -> list[ev.Event]:
    """An unfinished run is cancelled. One whose write has no known outcome cannot be erased."""
    for call in state.open_calls:
        if call.has_effect and call.status in UNDECIDED:
            raise ConflictError(
                f"Nothing was erased, since {call.id} is {call.status.replace('_', ' ')}. "
                "Wait for its outcome, or settle it, and erase again."
            )
    for call in state.being_undone:
        raise ConflictError(f"Nothing was erased, since {call.id} is being undone.")
    if state.status in UNFINISHED or state.batch:
        return commands.cancel(state, "erase")
    return []


def erase_event(event: ev.Event, tools: Container[str]) -> ev.Event:
    """The event without anything that the person typed or was told.

    `tools` are the names that its run was offered. Any other name is a model's own words.
    """
    blank = _without_words(event, tools)
    return replace(blank, erased=True) if isinstance(blank, ev.Opened) else blank


def mask_kept(event: ev.Event, masker: Masker) -> ev.Event:
    """A kept argument may quote a value that only a later call showed to be sensitive."""
    if not (isinstance(event, ev.Admitted | ev.Held) and event.values.kept):
        return event
    kept = to_text(masker.deep(loads(event.values.kept)))
    return replace(event, values=replace(event.values, kept=kept))


@cache
def _fields_of(kind: type[Struct]) -> tuple[FieldInfo, ...]:
    return fields(kind)


def _without_words(record: RecordT, tools: Container[str]) -> RecordT:
    holds, changes = members_of(type(record)), {}
    for field in _fields_of(type(record)):
        if holds[field.name] not in (Holds.STRUCTURE, Holds.NAME, Holds.KEY):
            changes[field.name] = _blank(
                field, holds[field.name], getattr(record, field.name), tools
            )
    return replace(record, **changes)


def _blank(field: FieldInfo, holds: Holds, value: Any, tools: Container[str]) -> Any:
    if holds is Holds.MEMBERS and isinstance(value, tuple):
        return tuple(_without_words(each, tools) for each in value)
    if holds is Holds.MEMBERS:
        return _without_words(value, tools)
    if holds is Holds.MESSAGES and isinstance(value, tuple):
        return tuple(_only_calls(message, tools) for message in value[-1:])
    if holds is Holds.MESSAGES:
        return _only_calls(value, tools)
    if field.required:
        return "{}" if holds is Holds.ARGUMENTS else ERASED
    return field.default_factory() if field.default is NODEFAULT else field.default


def _only_calls(message: Message, tools: Container[str]) -> Message:
    parts: list[Part] = [
        ToolCall(call.id, call.name if call.name in tools else ERASED, "{}")
        for call in message.calls
    ]
    return Message(message.role, tuple(parts or [Text(ERASED)]))
