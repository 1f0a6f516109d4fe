"""Replacing sensitive values for an exported file, and noticing when a rule depends on one.

A stand-in has the shape of its value, so that it fits most schemas. It is drawn from the
conversation's id and the value's place in it, and never from the value, so guessing cannot undo it.
"""

import random
import re
import string
from collections.abc import Collection, Container, Iterator, Sequence
from typing import Any

from toolpost.basics.json_text import Json, is_json, loads, to_text
from toolpost.basics.redact import Masker, strings_in
from toolpost.machine import events as ev
from toolpost.machine.calls.admission import Facts
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.toolset import OfferedTool, Toolset
from toolpost.replay.findings import Verdict, rule_of
from toolpost.tools.schema.subschemas import subschemas

_SEPARATORS = " -_.@/:+"  # these stay, since they are the shape of an address, a date or a number
_ALPHABETS = (
    (str.isdigit, "123456789"),  # so that a number stays one
    (str.islower, string.ascii_lowercase),
    (str.isupper, string.ascii_uppercase),
)
_SIGNS = "!#$*"
_OTHER_LETTERS = "甲乙丙丁戊己庚辛壬癸"
_TRIES = 50  # for a stand-in that no other value has, which a single digit may lack


class StandIns:
    def __init__(self, conversation: str, hidden: Sequence[str]) -> None:
        """`hidden` are the values that are long enough to be sought in any text."""
        self._seed = conversation
        self._taken = set(hidden)
        self._of_value: dict[str, str] = {}
        self._masker = Masker(sensitive=hidden)
        self._of_spelling = {
            spelling: stand_in
            for value, stand_in in zip(hidden, map(self._for, hidden), strict=True)
            for spelling in Masker(sensitive=[value]).spellings
        }
        self.in_text = sorted(self._of_value.values())
        longest_first = sorted(self._of_spelling, key=len, reverse=True)
        self._any_spelling = re.compile("|".join(map(re.escape, longest_first)))
        self._first_flag: bool | None = None

    def text(self, text: str) -> str:
        if self._of_spelling:
            text = self._any_spelling.sub(lambda found: self._of_spelling[found[0]], text)
        return self._masker.replace_retyped(text, self._for)

    def arguments(self, tool: str, text: str, toolset: Toolset) -> str:
        arguments = loads(text) if is_json(text) else None
        if not isinstance(arguments, dict):
            return self.text(text)
        sensitive = sensitive_names(tool, arguments, toolset)
        fields = _field_names(toolset.offers.get(tool))
        replaced = {
            self.text(name): self.value(value, name in sensitive, fields)
            for name, value in arguments.items()
        }
        return text if replaced == arguments else to_text(replaced)

    def value(self, value: Any, is_sensitive: bool = False, fields: Container[str] = ()) -> Any:
        """Any JSON value. All of a sensitive one is replaced, and of others what they repeat.

        A key is data too, unless it is one of the schema's `fields`.
        """

        def key(name: str) -> str:
            return self._for(name) if is_sensitive and name not in fields else self.text(name)

        if isinstance(value, dict):
            return {
                key(name): self.value(item, is_sensitive, fields) for name, item in value.items()
            }
        if isinstance(value, list):
            return [self.value(item, is_sensitive, fields) for item in value]
        if isinstance(value, bool) and is_sensitive:
            return self._flag(value)
        if isinstance(value, bool | None):
            return value
        stand_in = self._for(str(value)) if is_sensitive else self.text(str(value))
        if isinstance(value, str) or not is_json(stand_in):
            return stand_in
        return loads(stand_in)

    def _flag(self, value: bool) -> bool:
        """This tells only whether it equals the first."""
        if self._first_flag is None:
            self._first_flag = value
        return value != self._first_flag

    def _for(self, value: str) -> str:
        if value and value not in self._of_value:
            dice = random.Random(f"{self._seed} {len(self._of_value)}")
            shape = value if value.strip(_SEPARATORS) else "x" * len(value)
            self._taken.add(value)
            drawn = ("".join(_like(char, dice) for char in shape) for _ in range(_TRIES))
            stand_in = next((each for each in drawn if each not in self._taken), "x" * len(value))
            self._of_value[value] = stand_in
            self._taken.add(stand_in)
        return self._of_value.get(value, "")


def _like(char: str, dice: random.Random) -> str:
    if char in _SEPARATORS:
        return char
    if not char.isascii():
        return dice.choice(_OTHER_LETTERS)
    for is_member, alphabet in _ALPHABETS:
        if is_member(char):
            return dice.choice(alphabet)
    return dice.choice(_SIGNS)


def _field_names(offer: OfferedTool | None) -> set[str]:
    parts = subschemas(offer.spec.schema if offer else {})
    return {name for part in parts for name in part.get("properties", ())}


def sensitive_names(tool: str, arguments: Json, toolset: Toolset) -> set[str]:
    """A model can misspell a name, so what such a tool does not declare counts too."""
    offer = toolset.offers.get(tool)
    sensitive = set(offer.sensitive if offer else toolset.sensitive)
    if sensitive:
        declared = offer.spec.schema.get("properties", {}) if offer else {}
        sensitive |= arguments.keys() - declared.keys()
    return sensitive & arguments.keys()


# Replaying a file


def holds_any(value: object, stand_ins: Collection[str]) -> bool:
    return any(stand_in in text for text in strings_in(value) for stand_in in stand_ins)


def replaced_in(call: CallState, toolset: Toolset, stand_ins: Collection[str]) -> set[str]:
    """The names of the arguments that are not what the model wrote."""
    arguments = loads(call.given)
    repeating = {name for name, value in arguments.items() if holds_any(value, stand_ins)}
    return repeating | sensitive_names(call.tool, arguments, toolset)


def deciding_arguments(
    call: CallState, facts: Facts, read_by_hooks: set[str], recorded: Verdict, today: Verdict
) -> set[str]:
    """The names of the arguments that either verdict may rest on."""
    given = set(loads(call.given))
    validator_raised = facts.failure is not None and facts.failure.hook == "validation"
    if validator_raised or rule_of(recorded) == "repeat":
        return given
    declared = call.offer.spec.schema.get("properties", {}) if call.offer else {}
    for verdict in (today, recorded):
        if isinstance(verdict, ev.Refused) and verdict.rule == "schema":
            named = set(re.findall(r"[\w-]+", verdict.result)) & {*given, *declared}
            return named or given
    return read_by_hooks


class WatchedArguments(dict[str, Any]):
    """A hook's `ctx.arguments`, which adds each name that the hook reads to `read`."""

    def __init__(self, arguments: dict[str, Any], read: set[str]) -> None:
        super().__init__(arguments)
        self._read = read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        """With its own iterator, `**arguments` goes through `__getitem__`."""
        return super().__iter__()

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def items(self) -> Any:
        self._read.update(self)
        return super().items()

    def values(self) -> Any:
        self._read.update(self)
        return super().values()
