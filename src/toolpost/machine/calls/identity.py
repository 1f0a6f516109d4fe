"""What makes two calls the same write, whichever version of the application asked for them.

The journal stores these digests, so their output must not change.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

from msgspec import Struct

from toolpost.basics.json_text import digest, loads, loads_strict, to_text

_NUMERAL = re.compile(r"-?[0-9]{1,200}(\.[0-9]{1,200})?")
_CHECKSUM_LENGTH = 6


class Action(Struct, frozen=True, kw_only=True):
    """What a call asks for. Its digests depend on a tool's name, and a tool can have had several.

    `forms` are its arguments by value: as given, with today's defaults, and without them. Two calls
    are the same write if they share a form, so no change to a default makes a write a new one.
    """

    names: Sequence[str]  # all that its tool has had. Digests are stored under the first.
    forms: Sequence[Any] = ()
    key: Any = None  # the business key, by value
    tenant: str | None = None
    roster: frozenset[str] = frozenset()  # every name of every write that the agent has today

    def fingerprints(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(digest(name, form) for name in names for form in self.forms))

    def key_digests(self, names: Iterable[str]) -> list[str]:
        if self.key is None:
            return []
        return [self._in_tenant(name, self.key) for name in names]

    def folded_key_digests(self, names: Iterable[str]) -> list[str]:
        """Equal for keys that another system may take for the same, such as A1 and a1."""
        if self.key is None:
            return []
        folded = ["folded", _folded(self.key)]
        return [self._in_tenant(name, folded) for name in names]

    def respelt_key_digests(self, names: Iterable[str]) -> list[str]:
        """The key in capitals and in small letters, to find a held key that has no folded form."""
        spellings = (self.key.upper(), self.key.lower()) if isinstance(self.key, str) else ()
        others = [each for each in spellings if each != self.key]
        return [self._in_tenant(name, each) for name in names for each in others]

    def _in_tenant(self, name: str, key: Any) -> str:
        return digest(name, key, self.tenant) if self.tenant else digest(name, key)


def checksums(fingerprints: Iterable[str]) -> set[str]:
    """What a key keeps of its call's arguments, which is too little to find them by guessing."""
    return {fingerprint[:_CHECKSUM_LENGTH] for fingerprint in fingerprints}


def by_value(value: Any) -> Any:
    """JSON that is equal for equal JSON values, such as 5 and 5.0."""
    if isinstance(value, dict):
        return {name: by_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return ["list", *map(by_value, value)]
    if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
        return number_by_value(Decimal(str(value)))
    return value


def number_by_value(number: Decimal) -> list[str]:
    """Unlike `normalize`, this never rounds."""
    if not number.is_finite():
        return ["number", str(number)]
    if not number:
        return ["number", "0"]
    sign, digits, exponent = number.as_tuple()
    text = "".join(map(str, digits))
    significant = text.rstrip("0")
    return ["number", f"{'-' * sign}{significant}e{int(exponent) + len(text) - len(significant)}"]


def _folded(key: Any) -> Any:
    if isinstance(key, dict):
        return {name: _folded(item) for name, item in key.items()}
    if isinstance(key, list):
        return key if key[0] == "number" else [_folded(item) for item in key]
    if not isinstance(key, str):
        return key
    text = unicodedata.normalize("NFKC", key).casefold().strip()
    return number_by_value(Decimal(text)) if _NUMERAL.fullmatch(text) else text


def are_same_values(first: str, second: str) -> bool:
    """Whether two versions of a tool made the same values of one call's arguments.

    A new parameter that is null shows nothing new. Order is ignored, because a set has none.
    """
    return first == second or _unordered(loads_strict(first)) == _unordered(loads_strict(second))


def are_same_previews(first: str | None, second: str | None) -> bool:
    """By value, so the order of an object's members is no change. That of a list's rows is."""
    return first == second or by_value(loads(first or "null")) == by_value(loads(second or "null"))


def _unordered(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _unordered(item) for name, item in sorted(value.items()) if item is not None}
    if isinstance(value, list):
        return sorted(to_text(_unordered(item)) for item in value)
    return to_text(by_value(value))


# Idempotency keys


class HandedOnKey(NamedTuple):
    """The idempotency key that an earlier try at an action left for the next."""

    key: str
    call_id: str
    was_sent: bool  # by an attempt whose outcome never came


def idempotency_key_from(seed: str) -> str:
    """`seed` is a business key's digest, a call's id, or the idempotency key that this replaces."""
    return str(UUID(digest("idempotency", seed), version=4))
