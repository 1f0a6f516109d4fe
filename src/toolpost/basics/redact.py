"""Keeping secrets out of text, and control characters out of terminals and pages."""

import base64
import json
import re
import traceback
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus

MASK = "[masked]"


class _Shape(NamedTuple):
    hints: tuple[str, ...]  # a text with none of these words is spared the search
    pattern: re.Pattern[str]  # group 1 stays, and the rest is masked


# The shapes of well-known keys, by a word that each holds in lower case.
_TOKENS = {
    "sk-": r"sk-[A-Za-z0-9_-]{20,}",
    "k_live": r"[sr]k_live_[A-Za-z0-9]{16,}",
    "k_test": r"[sr]k_test_[A-Za-z0-9]{16,}",
    "gsk_": r"gsk_[A-Za-z0-9]{20,}",
    "hf_": r"hf_[A-Za-z0-9]{30,}",
    "akia": r"AKIA[A-Z0-9]{16}",
    "asia": r"ASIA[A-Z0-9]{16}",
    "ltai": r"LTAI[A-Za-z0-9]{12,}",
    "aiza": r"AIza[A-Za-z0-9_-]{35}",
    **{f"gh{kind}_": f"gh{kind}_[A-Za-z0-9]{{30,}}" for kind in "pousr"},
    "github_pat_": r"github_pat_\w{30,}",
    "glpat-": r"glpat-[\w-]{20,}",
    "xox": r"xox[abeprs]-[A-Za-z0-9-]{10,}",
    "eyj": r"eyJ[\w-]{8,}+\.eyJ[\w-]{8,}+\.[\w-]{8,}",
}
_WORD_START = r"(?<![A-Za-z0-9_-])|(?<=\\[nrt])"
_PRIVATE_KEY = (
    r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[^\"-]++|-(?!----))*+(?:-----END[A-Z ]+-----)?"
)
_NAMES = (
    r"(?i:password|passwd|secret|secret[_-]?(?:access[_-]?)?key|api[_-]?key"
    r"|(?:access|refresh|auth)[_-]?token)"
)
_NAME_HINTS = ("pass", "secret", "key", "token")
_SHAPES = [
    _Shape(
        tuple(_TOKENS), re.compile(f"({_WORD_START})(?:{'|'.join(_TOKENS.values())})", re.ASCII)
    ),
    _Shape(("private key",), re.compile(f"(){_PRIVATE_KEY}")),
    _Shape(
        ("bearer ", "basic "),
        re.compile(r"(\bBearer |(?i:authorization)\W{1,5}Basic )[A-Za-z0-9._~+/=-]{16,}"),
    ),
    _Shape(("://",), re.compile(r"(://[^\s:/@\"]{0,100}:)[^\s/\"]{1,200}(?=@)")),
    _Shape(_NAME_HINTS, re.compile(rf"({_NAMES}\"\s?:\s?\")(?:[^\"\\]|\\.)++")),
    _Shape(_NAME_HINTS, re.compile(rf"({_NAMES}(?:=|': ')|{_NAMES}\s?=\s?')[^\s&\"'\\,;]{{4,}}")),
]
# Pydantic quotes a rejected value, shortened so that a secret in it can no longer be recognised.
_QUOTED_INPUT = re.compile(r"input_value=.*, (?=input_type=)")


_SEPARATORS = " -.()/\u00a0\u3000－"  # with which people type a number in groups
_UNGROUPED = str.maketrans("", "", _SEPARATORS)
_GROUPED_LENGTHS = range(6, 65)
_LONGEST_WORD = 64
_FEWEST_ENCODED_BYTES = 6
_SHORTEST_EXACT = 4  # a shorter value is masked only where it stands by itself


def compact(text: str) -> str:
    return unicodedata.normalize("NFKC", text).translate(_UNGROUPED).casefold()


def _retyped(value: str) -> str | None:
    """A pattern for the ways in which a person may have typed a short value, or a long number."""
    characters = compact(value)
    is_number = len(characters) in _GROUPED_LENGTHS and any(map(str.isdigit, characters))
    if len(value) >= _SHORTEST_EXACT and not is_number:
        return None
    if is_number:
        return f"[{re.escape(_SEPARATORS)}]{{0,2}}".join(map(_in_any_width, characters.lstrip("+")))
    if value.isdigit():
        return rf"(?<!\d){''.join(map(_in_any_width, value))}(?!\d)"
    return rf"(?<![A-Za-z0-9]){re.escape(value)}(?![A-Za-z0-9])"


def _in_any_width(character: str) -> str:
    if character.isascii() and character.isalnum():
        return f"[{character}{chr(ord(character) + 0xFEE0)}]"
    return re.escape(character)


class Masker:
    """Masks given values, also as JSON, a URL or base64 has them, and credentials by their shape.

    `values` are secrets, which programs copy exactly. `sensitive` values are typed by people, so
    they are also found in groups, as a card's number is, and when they are short.
    """

    def __init__(self, values: Iterable[str] = (), sensitive: Iterable[str] = ()) -> None:
        self.sensitive = sorted(set(sensitive), key=lambda value: (-len(value), value))
        secrets = list(values)
        exact = [*secrets, *(value for value in self.sensitive if len(value) >= _SHORTEST_EXACT)]
        spellings = {spelling for value in exact if value for spelling in _spellings(value)}
        spellings.update(spelling for secret in secrets for spelling in _in_base64(secret))
        self.spellings = sorted(spellings, key=len, reverse=True)
        patterns = {value: pattern for value in self.sensitive if (pattern := _retyped(value))}
        self.retyped = list(patterns)
        self._retyped = re.compile("|".join(f"({each})" for each in patterns.values()), re.I)

    def known(self, text: str) -> str:
        """Mask the given values alone."""
        for spelling in self.spellings:
            text = text.replace(spelling, MASK)
        return self._retyped.sub(MASK, text) if self.retyped else text

    def replace_retyped(self, text: str, replacement: Callable[[str], str]) -> str:
        """`replacement` is given the sensitive value that was found."""
        if not self.retyped:
            return text
        return self._retyped.sub(
            lambda found: replacement(self.retyped[(found.lastindex or 1) - 1]), text
        )

    def known_bytes(self, data: bytes) -> bytes:
        for spelling in self.spellings:
            data = data.replace(spelling.encode(errors="replace"), MASK.encode())
        return data

    def __call__(self, text: str, reveal: Collection[str] = frozenset()) -> str:
        """Mask the given values, and whatever looks like a credential.

        In the values of JSON fields named in `reveal`, at any depth, only given values are masked.
        """
        text = self.known(text)
        pieces = []
        done = 0
        for start, end in _values_of(reveal, text):
            pieces += [_without_credentials(text[done:start]), text[start:end]]
            done = end
        pieces.append(_without_credentials(text[done:]))
        return "".join(pieces)

    def deep(self, value: Any) -> Any:
        """Mask the given values in every string and number of a JSON value."""
        if isinstance(value, dict):
            return {self.known(key): self.deep(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.deep(item) for item in value]
        if isinstance(value, str):
            return self.known(value)
        may_be_sensitive = self.sensitive and isinstance(value, int | float | Decimal)
        return MASK if may_be_sensitive and MASK in self.known(str(value)) else value

    def traceback(self, error: BaseException) -> str:
        """A traceback as masked text. A logger that got the exception would leak its chain."""
        masked = self("".join(traceback.format_exception(error)))
        return printable(_QUOTED_INPUT.sub("", masked).rstrip(), keep="\n")


def _spellings(value: str) -> list[str]:
    return [
        value,
        repr(value)[1:-1],
        json.dumps(value)[1:-1],
        json.dumps(value, ensure_ascii=False)[1:-1],
        quote(value, safe="", errors="replace"),
        quote_plus(value, errors="replace"),
    ]


def _in_base64(secret: str) -> Iterator[str]:
    """What its own bytes alone decide of an encoded text, for each place at which it may begin."""
    data = secret.encode(errors="replace")
    for start in range(3):
        whole_groups = data[start : start + (len(data) - start) // 3 * 3]
        if len(whole_groups) >= _FEWEST_ENCODED_BYTES:
            yield base64.b64encode(whole_groups).decode()
            yield base64.urlsafe_b64encode(whole_groups).decode()


def _without_credentials(text: str) -> str:
    lowered = text.lower()
    for hints, pattern in _SHAPES:
        for hint in hints:
            if hint in lowered:
                text = pattern.sub(rf"\1{MASK}", text)
                break
    return text


def _values_of(fields: Collection[str], text: str) -> Iterator[tuple[int, int]]:
    """Where the values of those JSON fields start and end. The text may be cut short."""
    if not fields:
        return
    names = "|".join(re.escape(json.dumps(field, ensure_ascii=False)) for field in fields)
    key = re.compile(rf"(?<!\\)(?:{names})\s*:\s*")
    end = 0
    while found := key.search(text, end):
        try:
            _, end = json.JSONDecoder().raw_decode(text, found.end())
        except (ValueError, RecursionError):
            return
        yield found.end(), end


class StreamMasker:
    """Masks a masker's given values in text that comes in pieces, wherever the pieces are cut."""

    def __init__(self, masker: Masker) -> None:
        self._masker = masker
        self._any_value = re.compile("|".join(map(re.escape, masker.spellings)))
        self._held = ""
        self._longest = 3 * max(map(len, masker.retyped), default=0)  # with its separators

    def feed(self, text: str) -> str:
        """The text that is now safe to show. An ending that could begin a value is held back."""
        if not (self._masker.spellings or self._masker.retyped):
            return text
        text = self._held + text
        safe = self._unfinished(text, 0)
        for found in self._any_value.finditer(text):
            if found.start() < safe < found.end():
                safe = self._unfinished(text, found.end())
        safe = self._clean_cut(text, min(safe, self._unfinished_retyping(text)))
        self._held = text[safe:]
        return self._masker.known(text[:safe])

    def flush(self) -> str:
        """What was held back, once the stream has ended."""
        held, self._held = self._held, ""
        return self._masker.known(held)

    def _unfinished_retyping(self, text: str) -> int:
        values = [compact(value).lstrip("+") for value in self._masker.retyped]
        for place in range(max(0, len(text) - self._longest), len(text)):
            ending = compact(text[place:])
            if ending and any(value.startswith(ending) for value in values):
                return place
        return len(text)

    def _clean_cut(self, text: str, place: int) -> int:
        """Whether a short value stands by itself depends on its neighbours, so no word is cut."""
        known = self._masker.known
        while self._longest and place > 0:
            is_in_word = text[place - 1].isascii() and text[place - 1].isalnum()
            is_in_word &= len(text) - place < 2 * self._longest + _LONGEST_WORD
            if not is_in_word and known(text).startswith(known(text[:place])):
                break
            place -= 1
        return place

    def _unfinished(self, text: str, start: int) -> int:
        """The first place from which the rest of the text could begin a value."""
        first = len(text)
        for spelling in self._masker.spellings:
            place = text.find(spelling[0], max(start, len(text) - len(spelling) + 1), first)
            while place >= 0 and not spelling.startswith(text[place:]):
                place = text.find(spelling[0], place + 1, first)
            if place >= 0:
                first = place
        return first


def strings_in(value: object) -> list[str]:
    """The values inside an argument that are long enough to be recognised in other text."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in strings_in(item)]
    if value is None or isinstance(value, bool):
        return []
    text = str(value)
    shortest = 3 if text.isascii() else 2  # two characters are a whole name in Chinese
    return [text] if len(text.strip()) >= shortest else []


# Letters and marks that draw nothing: fillers, the blank Braille cell, variation selectors.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]"
)


# England, Scotland and Wales. Any other run of these invisible tags could hide a message.
_FLAG_OF_TAGS = re.compile(
    "(\U0001f3f4\U000e0067\U000e0062(?:\U000e0065\U000e006e\U000e0067"
    "|\U000e0073\U000e0063\U000e0074|\U000e0077\U000e006c\U000e0073)\U000e007f)"
)


_SPACES = "\xa0\u202f" + "".join(map(chr, range(0x2000, 0x200B)))  # that have a width


def printable(text: str, keep: str = "") -> str:
    """Write control and invisible characters as escapes, so that they are seen and not obeyed."""
    if text.isprintable() and (text.isascii() or not _BLANK.search(text)):
        return text
    return "".join([char if char in keep or _is_visible(char) else _escaped(char) for char in text])


def prose(text: str) -> str:
    """As `printable`, for running text: line breaks, tabs and the joiners of emoji stay."""
    pieces = _FLAG_OF_TAGS.split(text.replace("\r\n", "\n"))
    pieces[::2] = [
        printable(each, f"\n\t\u200c\u200d\ufe0e\ufe0f{_SPACES}") for each in pieces[::2]
    ]
    return "".join(pieces)


def _is_visible(char: str) -> bool:
    if char in " \u3000" or "\U0001f000" <= char <= "\U0001faff":  # emoji, however new
        return True
    return unicodedata.category(char)[0] not in "CZ" and not _BLANK.match(char)


def _escaped(char: str) -> str:
    return json.dumps(char)[1:-1] if char != "\x7f" else r"\u007f"
