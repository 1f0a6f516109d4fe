"""Measuring and cutting text."""

_CUT_NOTICE = "\n[truncated: the whole result is"
_CHARACTERS_AT_ONCE = 2**20

# The scripts that are written with no spaces between words, for a character class.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"


def estimate_tokens(text: str) -> int:
    """Roughly: four ASCII characters to a token, and one token for any other character."""
    if text.isascii():
        return len(text) // 4
    narrow = len(text.encode("ascii", "ignore"))
    return narrow // 4 + len(text) - narrow


def cut_to_tokens(text: str, tokens: int) -> str:
    size = estimate_tokens(text)
    if size <= tokens:
        return text
    return text[: len(text) * max(0, tokens) // size] + "…"


def cut_to_bytes(text: str, limit: int) -> str:
    """At most `limit` bytes, cut between characters, with a notice that is never itself cut."""
    size = size_in_bytes(text)
    if size <= limit:
        return text
    return with_cut_notice(text, limit, str(size))


def with_cut_notice(text: str, limit: int, size: str) -> str:
    notice = f"{_CUT_NOTICE} {size} bytes]"
    room = max(0, limit - len(notice))
    return text[:room].encode()[:room].decode(errors="ignore") + notice


def was_cut(text: str) -> bool:
    return _CUT_NOTICE in text[-100:]


def size_in_bytes(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        len(text[start : start + _CHARACTERS_AT_ONCE].encode(errors="surrogatepass"))
        for start in range(0, len(text), _CHARACTERS_AT_ONCE)
    )
