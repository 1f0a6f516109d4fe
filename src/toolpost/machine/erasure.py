"""Taking a person's words out of their runs, and leaving what happened, when, and at what cost."""

from msgspec.structs import replace

from toolpost.basics.errors import ConflictError
from toolpost.basics.messages import Message, Part, Text, ToolCall
from toolpost.machine import commands
from toolpost.machine import events as ev
from toolpost.machine.calls import UNDECIDED
from toolpost.machine.state import UNFINISHED, State

ERASED = "[erased]"


def before_erasing(state: State) -> list[ev.Event]:
    """An unfinished run is cancelled. One whose write has no known outcome cannot be erased."""
    for call in state.batch:
        if call.has_effect and call.status in UNDECIDED:
            raise ConflictError(
                f"Nothing was erased, since {call.id} is {call.status.replace('_', ' ')}. "
                "Wait for its outcome, or settle it, and erase again."
            )
    if state.status in UNFINISHED or state.batch:
        return commands.cancel(state, "erase")
    return []


def erased(event: ev.Event) -> ev.Event:
    """The event without anything that the person typed or was told."""
    match event:
        case ev.Opened():
            prompt = (_without_words(event.messages[-1]),)
            event = replace(event, messages=prompt, instructions="", news="", attributes={})
            return replace(event, name=None, erased=True)
        case ev.Prepared():
            return replace(event, instructions="", budgets=_without_labels(event.budgets))
        case ev.Resumed():
            return replace(event, attributes=None)
        case ev.Ended():
            return replace(event, reason=event.reason and ERASED)
        case ev.Replied():
            return replace(event, message=_without_words(event.message), detail="")
        case ev.Unanswered():
            return replace(event, error=ERASED)
        case ev.Noted():
            return replace(event, text=ERASED)
        case ev.Compacted():
            return replace(event, messages=())
    return _erased_from_call(event)


def _erased_from_call(event: ev.Event) -> ev.Event:
    match event:
        case ev.Admitted():
            return replace(event, values=_only_key(event.values))
        case ev.Held():
            request = replace(event.request, summary="")
            event = replace(event, values=_only_key(event.values), request=request, note="")
            return replace(event, draws=_without_labels(event.draws))
        case ev.Started():
            return replace(event, draws=_without_labels(event.draws))
        case ev.Edited():
            return replace(event, arguments="{}")
        case ev.Objected() | ev.Released():
            return replace(event, reason="")
        case ev.Doubted():
            return replace(event, why=ERASED)
        case ev.Returned():
            return replace(event, result=ERASED, attachments=())
        case ev.Refused():
            return replace(event, result=ERASED, note="", draws=_without_labels(event.draws))
        case ev.Result() | ev.Completed() | ev.Contradicted():
            return replace(event, result=ERASED)
    return event


def _only_key(values: ev.Values) -> ev.Values:
    return ev.Values(key=values.key, folded_key=values.folded_key)


def _without_labels(draws: tuple[ev.Draw, ...]) -> tuple[ev.Draw, ...]:
    return tuple(replace(draw, label=draw.label and ERASED) for draw in draws)


def _without_words(message: Message) -> Message:
    parts: list[Part] = [ToolCall(call.id, call.name[:64], "{}") for call in message.calls]
    return Message(message.role, tuple(parts or [Text(ERASED)]))
