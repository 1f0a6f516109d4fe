"""Recognising a request to the Chat route that holds other protocols' forms, as Cursor's do."""

import re

import msgspec

from toolpost.basics.json_text import Json

_FOREIGN_BLOCK = re.compile(rb'"type"\s*:\s*"(tool_use|tool_result)"')
_FOREIGN_CHOICES = ("auto", "none", "required", "any", "tool")
_MOST_TOOL_BYTES = 2**21  # more than any editor offers, and costly to look through


class _Entry(msgspec.Struct):
    """A tool or a tool_choice. Chat's own have their name one level down."""

    type: str | None = None
    name: str | None = None
    function: msgspec.Raw = msgspec.Raw()

    def is_flat(self) -> bool:
        return bool(self.name) and not self.function and self.type in (None, "function", "custom")


_read_tools = msgspec.json.Decoder(list[_Entry] | None).decode
_read_choice = msgspec.json.Decoder(_Entry | str | None).decode


def is_responses_body(members: Json) -> bool:
    return "input" in members and "messages" not in members


def is_mixed(members: Json) -> bool:
    """Whether a Chat upstream would refuse these members, which are not yet parsed."""
    if is_responses_body(members):
        return True
    if len(members.get("tools", b"")) > _MOST_TOOL_BYTES:
        return False
    try:
        tools = _read_tools(members.get("tools", b"null")) or []
        choice = _read_choice(members.get("tool_choice", b"null"))
    except ValueError:
        return False
    if isinstance(choice, _Entry) and (choice.type in _FOREIGN_CHOICES or choice.is_flat()):
        return True
    if any(tool.is_flat() for tool in tools):
        return True
    return bool(_FOREIGN_BLOCK.search(members.get("messages", b"")))
