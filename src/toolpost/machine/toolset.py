"""The tools as a run was offered them. A journal stores each distinct list once."""

import hashlib
from collections.abc import Iterable, Sequence
from decimal import Decimal
from functools import cached_property
from itertools import accumulate
from typing import Literal, Self

import msgspec
from msgspec.structs import replace

from toolpost.basics.json_text import Number, to_text
from toolpost.basics.messages import ToolSpec
from toolpost.basics.text import estimate_tokens
from toolpost.machine.events import ZERO, encode

Effect = Literal["read", "idempotent", "write"]


MOST_TOOLS_SHOWN = 128  # which is all that some providers take
SEARCH_TOOL = "search_tools"
UNDO_PREFIX = "undo:"  # of the name under which a tool's undo is journaled


class OfferedTool(msgspec.Struct, frozen=True, omit_defaults=True):
    spec: ToolSpec
    effect: Effect
    asks: bool = False  # it may need a confirmation
    parallel: bool = False
    cost: Decimal = ZERO
    sensitive: tuple[str, ...] = ()
    definition: str = ""  # a digest of the tool, by which a process knows another version of it
    is_deferred: bool = False  # the model is shown it only once it has been found
    can_undo: bool = False
    steps: tuple["OfferedTool", ...] = ()  # the tools that it may use, if it is an action


_decode = msgspec.json.Decoder(tuple[list[OfferedTool], list[str]], float_hook=Number).decode


class Toolset:
    def __init__(self, offers: Iterable[OfferedTool] = (), withheld: Iterable[str] = ()) -> None:
        """`withheld` are the sensitive arguments of tools that a model is not shown but may try."""
        self.offers = {offer.spec.name: offer for offer in offers}
        self.specs = [offer.spec for offer in self.offers.values() if not offer.is_deferred]
        self.has_deferred = len(self.specs) < len(self.offers)
        self._withheld = sorted(withheld)
        self.sensitive = frozenset(self._withheld).union(
            *(offer.sensitive for offer in self.offers.values())
        )

    def specs_with(self, found: Iterable[str]) -> list[ToolSpec]:
        """Those that were found come last, in order, so that what was sent stays as it is."""
        offers = [self.offers.get(name) for name in found]
        return self.specs + [
            replace(offer.spec, was_found=True) for offer in offers if offer and offer.is_deferred
        ]

    def tokens_of(self, found: Iterable[str]) -> int:
        return sum(map(self._tokens_of, found))

    def fitting(self, found: Sequence[str], tokens: float) -> list[str]:
        """The first of those found that a request has room for, and at least one."""
        room = MOST_TOOLS_SHOWN - len(self.specs)
        candidates = found[: room if room > 0 else MOST_TOOLS_SHOWN]
        totals = accumulate(map(self._tokens_of, candidates))
        return list(candidates[: max(1, sum(total <= tokens for total in totals))])

    def _tokens_of(self, name: str) -> int:
        offer = self.offers.get(name)
        return estimate_tokens(to_text(offer.spec)) if offer and offer.is_deferred else 0

    @classmethod
    def decode(cls, text: str) -> Self:
        return cls(*_decode(text))

    @cached_property
    def text(self) -> str:
        return encode([list(self.offers.values()), self._withheld])

    @cached_property
    def digest(self) -> str:
        """Of the exact text, since the order of a schema's keys is part of what is sent."""
        return hashlib.sha256(self.text.encode()).hexdigest()[:32]

    @cached_property
    def tokens(self) -> int:
        return estimate_tokens(to_text(self.specs))
