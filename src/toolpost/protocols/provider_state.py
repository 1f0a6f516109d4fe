"""Carries a provider's own state through a client of another protocol, so a gateway keeps none.

An envelope is the message without its text and arguments, which the client echoes anyway. It is
encoded, not secret or signed: it holds only what the provider would have handed to its own client.
"""

import base64
import re
from contextlib import suppress
from typing import Any

import msgspec

from toolpost.basics.json_text import Json, Number, dumps
from toolpost.basics.messages import Message, Opaque, Part, Reasoning, Text, ToolCall

PREFIX = "toolpost1."

_ID_PREFIX = "toolu_b64_"
_CARRYING_MEMBERS = ("signature", "data", "encrypted_content")


class _Envelope(msgspec.Struct, array_like=True):
    origin: str | None
    parts: list[Text | ToolCall | Reasoning | Opaque]
    lengths: list[int]  # of the texts


_decode = msgspec.json.Decoder(_Envelope, float_hook=Number).decode


def seal(message: Message) -> str | None:
    """None if the message holds nothing that its provider needs back."""
    kept = [
        part for part in message.parts if isinstance(part, Text | ToolCall | Reasoning | Opaque)
    ]
    if not any(part.native and set(part.native) != {"id"} for part in kept):
        return None
    envelope = _Envelope(message.origin, [], [])
    for part in kept:
        if isinstance(part, Text):
            envelope.lengths.append(len(part.text))
            envelope.parts.append(Text("", part.native))
        else:
            envelope.parts.append(
                ToolCall("", "", "", part.native) if isinstance(part, ToolCall) else part
            )
    return PREFIX + base64.urlsafe_b64encode(dumps(envelope)).decode()


def carrier(sealed: object) -> list[Part]:
    """The part that holds an echoed envelope until its turn is whole. No part for other values."""
    return (
        [Opaque({PREFIX: sealed})] if isinstance(sealed, str) and sealed.startswith(PREFIX) else []
    )


def unseal(message: Message) -> Message:
    """The turn as its provider wrote it. A damaged envelope is left out, as foreign ones are."""
    if Opaque not in map(type, message.parts):
        return message
    carried = [part.native[PREFIX] for part in message.parts if isinstance(part, Opaque)]
    echoed = [part for part in message.parts if not isinstance(part, Opaque)]
    try:
        envelope = _decode(base64.urlsafe_b64decode(max(carried, key=len).removeprefix(PREFIX)))
    except (ValueError, RecursionError):
        return Message(message.role, tuple(echoed))
    return Message(
        message.role, tuple(_refill(envelope, message.text, message.calls)), envelope.origin
    )


def wrap_id(id: str) -> str:
    """A Messages client needs letters, digits, _ and -, and Kimi needs its own `name:0` back."""
    if re.fullmatch(r"[A-Za-z0-9_-]+", id):
        return id
    return _ID_PREFIX + base64.urlsafe_b64encode(id.encode()).decode().rstrip("=")


def unwrap_id(id: str) -> str:
    if id.startswith(_ID_PREFIX):
        with suppress(ValueError):
            return base64.urlsafe_b64decode(id.removeprefix(_ID_PREFIX) + "==").decode()
    return id


def remove_all(body: Json) -> None:
    """Take envelopes out of a request that is passed through, whose upstream would refuse them."""

    def kept(items: list[Any]) -> list[Any]:
        return [
            item for item in items if not any(carrier(item.get(name)) for name in _CARRYING_MEMBERS)
        ]

    for name in ("messages", "input"):
        if isinstance(body.get(name), list):
            body[name] = kept(body[name])
            for message in body[name]:
                if isinstance(message.get("content"), list):
                    message["content"] = kept(message["content"])
                for call in message.get("tool_calls") or ():
                    if "toolpost" in (call.get("extra_content") or ()):
                        del call["extra_content"]
            body[name] = [
                item
                for item in body[name]
                if item.get("content") != [] or item.get("role") != "assistant"
            ]


def _refill(envelope: _Envelope, text: str, calls: list[ToolCall]) -> list[Part]:
    parts: list[Part] = []
    remaining, lengths = iter(calls), iter(envelope.lengths[:-1])
    for part in envelope.parts:
        if isinstance(part, Text):
            length = next(lengths, len(text))
            parts.append(Text(text[:length], part.native))
            text = text[length:]
        elif not isinstance(part, ToolCall):
            parts.append(part)
        elif call := next(remaining, None):
            parts.append(ToolCall(call.id, call.name, call.arguments, part.native))
    return [*parts, *([Text(text)] if text else []), *remaining]
