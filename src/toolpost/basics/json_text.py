"""JSON as the wire sends it (tolerant, exact) and as arguments must be (strict)."""

import hashlib
import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from functools import cache
from itertools import accumulate, chain
from typing import Any, Self

import msgspec

Json = dict[str, Any]

# For digits and exponent: past this, exact arithmetic on a number gets expensive.
MAX_NUMBER_LENGTH = 400


class Number(float):
    """A float that remembers its text, so that money survives re-encoding exactly."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> Self:
        self = super().__new__(cls, text)
        self.text = text
        return self

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.text,)


class _RepeatedKey:
    """A key that an object holds a second time, kept so that the strict parser can refuse it."""

    def __init__(self, name: str) -> None:
        self.name = name


def _encode_extra(value: object) -> object:
    if isinstance(value, Number):
        return msgspec.Raw(value.text)
    if isinstance(value, _RepeatedKey):
        return value.name
    raise TypeError(f"{type(value).__name__} is not JSON")


_encoder = msgspec.json.Encoder(enc_hook=_encode_extra, decimal_format="number")
_decode = msgspec.json.Decoder(float_hook=Number).decode
_members = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_skim = msgspec.json.Decoder(msgspec.Raw).decode
_SURROGATES = re.compile(
    rb"(?:\\\\)++|\\ud[89ab]..\\ud[c-f]..|(?P<lone>\\ud[89a-f]..)", re.IGNORECASE
)


def members(data: bytes) -> Json:
    """An object's members, each left as the bytes that it came in."""
    try:
        return _members(data)
    except ValueError:  # a lone surrogate, as in `loads`
        return _members(_SURROGATES.sub(_without_lone_half, data))


def _without_lone_half(found: re.Match[bytes]) -> bytes:
    return rb"\ufffd" if found["lone"] else found[0]


def dumps(value: object) -> bytes:
    try:
        return _encoder.encode(value)
    except UnicodeEncodeError:
        return _encoder.encode(fix_all_surrogates(value))


def fix_all_surrogates(value: object) -> object:
    if isinstance(value, str):
        return fix_surrogates(value)
    if isinstance(value, dict):
        return {fix_all_surrogates(key): fix_all_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [fix_all_surrogates(item) for item in value]
    if isinstance(value, msgspec.Struct):
        return msgspec.structs.replace(
            value, **{k: fix_all_surrogates(v) for k, v in msgspec.structs.asdict(value).items()}
        )
    return value


def fix_surrogates(text: str) -> str:
    """Rejoin the halves of surrogate pairs, and replace lone ones."""
    return (
        text
        if text.isascii()
        else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    )


def escape_lone_surrogates(text: str) -> str:
    """As `fix_surrogates`, but a lone half becomes an escape, since arguments are never altered."""
    if text.isascii():
        return text
    joined = text.encode("utf-16", "surrogatepass").decode("utf-16", "surrogatepass")
    return joined.encode("utf-8", "backslashreplace").decode()


def loads(data: bytes | str | msgspec.Raw) -> Any:
    """Parse wire JSON. Of two equal keys, the last wins."""
    try:
        return _decode(data)
    except ValueError:  # JavaScript peers send lone surrogates, which msgspec rejects
        return loads_exact(data if isinstance(data, str) else bytes(data))


def _keep_repeats(pairs: list[tuple[str, Any]]) -> dict[Any, Any]:
    kept: dict[Any, Any] = {}
    for key, value in pairs:
        kept[_RepeatedKey(key) if key in kept else key] = value
    return kept


_decode_exact = json.JSONDecoder(
    object_pairs_hook=_keep_repeats, parse_float=Number, parse_constant=Number
).decode


def loads_exact(data: bytes | str) -> Any:
    """Parse wire JSON so that `to_text` gives back repeated keys, NaN and lone surrogates."""
    return _decode_exact(data if isinstance(data, str) else data.decode())


def to_text(value: object) -> str:
    """The JSON text of a value that was parsed from the wire."""
    try:
        return _encoder.encode(value).decode()
    except UnicodeEncodeError:
        return json.dumps(value, skipkeys=True)


def is_json(text: str) -> bool:
    """Whether the text is one whole JSON value. This is a test of syntax alone."""
    try:
        _skim(text)
    except (ValueError, RecursionError):
        return False
    return True


class StrictError(ValueError):
    """Text is not strict JSON. The message never quotes a value."""


class CutOffError(StrictError):
    """Text is not JSON at all, most often because it ends early."""


class TooDeepError(StrictError):
    """Text nests past the limit."""


_SLICE = 2**18
_STEP = {ord("["): 1, ord("{"): 1, ord("]"): -1, ord("}"): -1}
_SURROGATE_ESCAPE = re.compile(r"\\u[dD][89a-fA-F]")


def nests_deeper(data: bytes, limit: int) -> bool:
    """Whether JSON text nests past the limit, found without parsing it."""
    if len(data) <= limit:
        return False
    brackets = chain.from_iterable(_outside_strings(data, b"[]{}"))
    return limit + 1 in accumulate(map(_STEP.__getitem__, brackets))


def holds_more_values(data: bytes, limit: int) -> bool:
    """Whether JSON text holds more values than about the limit, found without parsing it."""
    return _holds_more(data, b"[{,", limit)


def holds_more_members(data: bytes, limit: int) -> bool:
    """As `holds_more_values`, but of objects' members alone."""
    return _holds_more(data, b":", limit)


def _holds_more(data: bytes, signs: bytes, limit: int) -> bool:
    if len(data) <= limit or sum(map(data.count, signs)) <= limit:
        return False
    return sum(map(len, _outside_strings(data, signs))) > limit


def _outside_strings(data: bytes, wanted: bytes) -> Iterator[bytes]:
    """The wanted characters that are in no string, a slice at a time to bound the memory."""
    if b"\\" in data:  # escapes are sought in less text once most other characters are gone
        data = data.translate(None, _all_but(wanted + b'"\\/bfnrtu'))
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    structure = data.translate(None, _all_but(wanted + b'"')).replace(b'""', b"")
    inside = 0
    for start in range(0, len(structure), _SLICE):
        pieces = structure[start : start + _SLICE].split(b'"')
        yield b"".join(pieces[inside::2])
        inside = (inside + len(pieces) - 1) % 2


@cache
def _all_but(kept: bytes) -> bytes:
    return bytes(byte for byte in range(256) if byte not in kept)


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    unique = dict(pairs)
    if len(unique) != len(pairs):
        raise StrictError("an object holds the same key twice")
    return unique


_decode_unique = json.JSONDecoder(object_pairs_hook=_unique, parse_float=Number).decode


def loads_unique(data: bytes) -> Any:
    """Parse wire JSON, in which no object may hold a key twice."""
    return _decode_unique(data.decode())


def _decimal(text: str) -> Decimal:
    if len(text) < 100 and "e" not in text and "E" not in text:
        return Decimal(text)
    exponent = text.lower().partition("e")[2]
    if (
        len(text) > MAX_NUMBER_LENGTH
        or abs(int(exponent or 0)) > MAX_NUMBER_LENGTH
        or math.isinf(float(text))
    ):
        raise StrictError("a number is out of range")
    return Decimal(text)


def _integer(text: str) -> int:
    return int(text) if len(text) < 20 else int(_decimal(text))


def _constant(name: str) -> None:
    raise StrictError(f"{name} is not a JSON number")


_decode_strict = json.JSONDecoder(
    object_pairs_hook=_unique, parse_float=_decimal, parse_int=_integer, parse_constant=_constant
).decode


def loads_strict(text: str, depth: int = 200) -> Any:
    """Parse arguments. Fractions become Decimals, and nothing is ever repaired."""
    if nests_deeper(text.encode(errors="replace"), depth):
        raise TooDeepError(f"it nests deeper than {depth} levels")
    try:
        value = _decode_strict(text)
        if _SURROGATE_ESCAPE.search(text):
            _encoder.encode(value)
    except json.JSONDecodeError as error:
        problem: StrictError = CutOffError(f"it is cut off or malformed at character {error.pos}")
    except UnicodeEncodeError:
        problem = StrictError("a string holds half of a surrogate pair")
    else:
        return value
    raise problem  # outside the handler, whose exception holds the whole text


_encode_sorted = msgspec.json.Encoder(enc_hook=_encode_extra, order="sorted").encode


def digest(*values: object) -> str:
    """A hash of JSON values that ignores the order of keys."""
    return hashlib.sha256(_encode_sorted(values)).hexdigest()[:32]


def columns_of(value: object) -> list[str]:
    """The headings of a list of objects, which reads best as a table. Empty for anything else."""
    if not (isinstance(value, list) and all(isinstance(row, dict) for row in value)):
        return []
    return list(dict.fromkeys(name for row in value for name in row))
