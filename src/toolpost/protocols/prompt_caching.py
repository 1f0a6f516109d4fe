"""Prompt caching on Messages, where a request must mark the prefixes that are to be kept."""

from collections.abc import Iterable
from typing import Any

from toolpost.basics.json_text import Json

MOST_MARKS = 4
DEFAULT_MARK = {"type": "ephemeral"}
THINKING = ("thinking", "redacted_thinking")  # blocks that cannot be marked


class Marks:
    """A client's own breakpoints, each tied to the very part, or tool's name, that it came on."""

    def __init__(self) -> None:
        self.whole: Json | None = None  # the top-level form, which lets the provider place it
        self._by_identity: dict[int, tuple[object, Json]] = {}

    def __bool__(self) -> bool:
        return bool(self.whole or self._by_identity)

    def note(self, owner: object, members: Json) -> None:
        mark = members.get("cache_control")
        if not (mark and isinstance(mark, dict)):
            return
        self._by_identity[id(owner)] = owner, mark
        if len(self._by_identity) > MOST_MARKS - bool(self.whole):
            del self._by_identity[next(iter(self._by_identity))]  # later ones cover its prefix

    def on(self, owner: object) -> Json | None:
        found = self._by_identity.get(id(owner))
        return found and found[1]

    def share(self, old: object, new: object) -> None:
        """`new` is sent in the place of `old`."""
        if found := self._by_identity.get(id(old)):
            self._by_identity[id(new)] = new, found[1]

    def move(self, parts: Iterable[object], new: object) -> None:
        """The parts were joined into `new`."""
        if not self._by_identity:
            return
        for part in parts:
            if found := self._by_identity.pop(id(part), None):
                self._by_identity[id(new)] = new, found[1]


def has_mark(value: object) -> bool:
    if isinstance(value, dict):
        return "cache_control" in value or any(map(has_mark, value.values()))
    return isinstance(value, list) and any(map(has_mark, value))


def with_breakpoints(body: Json) -> Json:
    """Mark the instructions, which other conversations share, and the end of the history.

    The end of the previous request is marked too: the provider looks only 20 blocks back for an
    earlier entry, and one round of parallel calls can be longer. The history itself is not changed.
    """
    marked = dict(body)
    if preamble := next((name for name in ("system", "tools") if body.get(name)), None):
        marked[preamble] = _last_marked(body[preamble])
    messages = marked["messages"] = list(body["messages"])
    for index in (len(messages) - 3, len(messages) - 1):
        if index >= 0 and isinstance(message := messages[index], dict):
            messages[index] = message | {"content": _last_marked(message["content"])}
    return marked


def _last_marked(blocks: list[Any]) -> list[Any]:
    marked = list(blocks)
    for index in reversed(range(len(blocks))):
        if blocks[index].get("type") not in THINKING and "defer_loading" not in blocks[index]:
            marked[index] = blocks[index] | {"cache_control": DEFAULT_MARK}
            break
    return marked
