"""All repair of histories that were written elsewhere."""

from collections.abc import Iterable

from msgspec import Struct

from toolpost.basics.messages import Message, Part, ToolCall, ToolResult, text_message

# Never a plain failure, which would invite the model to repeat a side effect.
_NO_RESULT = (
    "No result was recorded. The outcome is unknown: the action may have happened, "
    "so do not repeat it."
)
_LEFT_OUT = "(The start of this conversation is left out.)"


class RequestError(Exception):
    """A request is malformed, or cannot be translated without changing its meaning."""


class _Turn(Struct):
    first: Message
    parts: list[Part] = []
    results: list[ToolResult] = []  # one for each call


class _Waiting(Struct):
    """The calls with one id that have no result yet, by their positions among a turn's calls."""

    turn: _Turn
    positions: list[int] = []


def repair_history(messages: Iterable[Message], trimmed: bool = False) -> list[Message]:
    """One message for each assistant turn, followed at once by its calls' results, in order.

    `trimmed` says that a sliding window may have cut the history anywhere. A result whose call
    is gone is then left out, since as a user's words it would have more authority than it should.
    """
    if trimmed:
        return _opened_by_user(repair_history(_without_orphans(messages)))
    turns: list[_Turn] = []
    waiting: dict[str, _Waiting] = {}
    for message in messages:
        continues = message.role == "assistant" and turns and turns[-1].first.role == "assistant"
        if not continues:
            turns.append(_Turn(message))
        turn = turns[-1]
        for part in message.parts:
            if isinstance(part, ToolResult):
                _answer(waiting, part)
                continue
            if isinstance(part, ToolCall):
                _expect(waiting, turn, part)
            turn.parts.append(part)
    history = []
    for turn in turns:
        if turn.parts:
            role = "user" if turn.first.role == "tool" else turn.first.role
            history.append(Message(role, tuple(turn.parts), turn.first.origin))
        if turn.results and turn.first.role == "assistant":
            history.append(Message("tool", tuple(turn.results)))
    return history


def _expect(waiting: dict[str, _Waiting], turn: _Turn, call: ToolCall) -> None:
    """Ids repeat across turns, and the latest turn has the id."""
    calls = waiting.get(call.id)
    if calls is None or calls.turn is not turn:
        calls = waiting[call.id] = _Waiting(turn)
    calls.positions.append(len(turn.results))
    turn.results.append(ToolResult(call.id, _NO_RESULT))


def _answer(waiting: dict[str, _Waiting], result: ToolResult) -> None:
    calls = waiting.get(result.id)
    if calls is None or not calls.positions:
        raise RequestError(f"The tool result for {result.id[:80]!r} answers no earlier call.")
    calls.turn.results[calls.positions.pop(0)] = result


def _without_orphans(messages: Iterable[Message]) -> list[Message]:
    kept = []
    called: set[str] = set()
    for message in messages:
        called.update(call.id for call in message.calls)
        parts = [
            part for part in message.parts if not isinstance(part, ToolResult) or part.id in called
        ]
        kept.append(Message(message.role, tuple(parts), message.origin))
    return kept


def _opened_by_user(history: list[Message]) -> list[Message]:
    """Gemini, Bedrock and many chat templates refuse a conversation that the assistant opens."""
    for index, message in enumerate(history):
        if message.role == "user":
            break
        if message.role == "assistant":
            return [*history[:index], text_message("user", _LEFT_OUT), *history[index:]]
    return history
