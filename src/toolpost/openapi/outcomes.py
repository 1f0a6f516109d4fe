"""What a reply, or the lack of one, says about a call, and what the model is shown of it."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from toolpost.basics.errors import ToolError, UsageError
from toolpost.basics.json_text import loads, to_text
from toolpost.basics.redact import Masker
from toolpost.openapi.http import NoReplyError, Reply
from toolpost.tools.execution import ConflictingRequestError, DoubtError

# The fields to keep, each with those to keep inside it. None keeps a value whole.
Selection = dict[str, "Selection | None"]

_LONGEST_MESSAGE = 2000
_ACCEPTED = (
    "Accepted, and not finished (HTTP 202): the API will work on this later, and it may still "
    "fail. Do not send it again."
)
# Gateways answer with these when they stop waiting, while the server behind them goes on.
_GAVE_UP = (408, 499)


class _UnshownError(Exception):
    """A reply's body cannot be given to the model. The message says why, as a clause."""


def selection_of(fields: Iterable[str]) -> Selection:
    """From names such as "number" and "user.login"."""
    names: list[Any] = [fields]
    if isinstance(fields, Iterable) and not isinstance(fields, str):
        names = list(fields)
    if not all(isinstance(name, str) and name for name in names):
        raise UsageError('fields must be a list of names, such as ["id", "user.login"]')
    inner: dict[str, list[str]] = {}
    for name in names:
        first, _, rest = name.partition(".")
        inner.setdefault(first, []).append(rest)
    selection: Selection = {
        first: selection_of(rest) if all(rest) else None for first, rest in inner.items()
    }
    return selection | dict.fromkeys(names)  # a key may have a dot of its own


def failure_of(error: NoReplyError, effect: str) -> Exception:
    if not error.sent:
        return ToolError(f"Not sent: {error}.")
    return _unknown(f"The request was sent, but {error}.", effect)


def result_of(reply: Reply, effect: str, fields: Selection | None, mask: Masker) -> str:
    """The result of a call that happened. Raises for any other."""
    if not reply.is_success:
        message = _message(reply, mask)
        if reply.status == 409:
            raise ConflictingRequestError(message)
        if 400 <= reply.status < 500 and reply.status not in _GAVE_UP:
            raise ToolError(message)
        raise _unknown(message, effect)
    if reply.status == 202:
        with suppress(_UnshownError):
            return f"{_ACCEPTED} {mask.known(_text(reply, fields))}".strip()
        return _ACCEPTED
    try:
        return mask.known(_text(reply, fields)) or reply.status_line
    except _UnshownError as reason:
        if effect == "read":
            raise ToolError(f"The API answered {reply.status_line}, but {reason}.") from None
        return f"This call happened ({reply.status_line}), but {reason}."


def _unknown(message: str, effect: str) -> Exception:
    if effect == "read":
        return ToolError(message)
    if effect == "idempotent":
        return ConnectionError(message)  # the runtime tries again, with the same key
    return DoubtError(message)


def _message(reply: Reply, mask: Masker) -> str:
    answered = f"The API answered {reply.status_line}"
    if 300 <= reply.status < 400:
        return f"{answered}. Redirects are not followed."
    with suppress(_UnshownError):
        if words := mask(_text(reply, None)).strip():  # masked first: a cut could halve a secret
            return f"{answered}: {words[:_LONGEST_MESSAGE]}"
    return f"{answered}."


def _text(reply: Reply, fields: Selection | None) -> str:
    """JSON is written afresh, which drops its spacing and any escapes that would hide a secret."""
    if reply.unread:
        raise _UnshownError(reply.unread)
    try:
        text = reply.body.decode(reply.charset).removeprefix("\ufeff")
    except (UnicodeError, LookupError):
        raise _UnshownError(f"the reply is not text: it is {reply.media_type}") from None
    try:
        return to_text(_selected(loads(text), fields))
    except (ValueError, RecursionError):
        if fields is not None and text.strip():
            raise _UnshownError("the reply is not JSON, so its fields cannot be picked") from None
        return text


def _selected(value: Any, fields: Selection | None) -> Any:
    if fields is None:
        return value
    if isinstance(value, list):
        return [_selected(item, fields) for item in value]
    if isinstance(value, dict):
        return {key: _selected(item, fields[key]) for key, item in value.items() if key in fields}
    return None  # it has no fields, so none of it was asked for
