"""Rewriting regular expressions that only JavaScript's lenient syntax allows.

Servers written in JavaScript publish whatever its engine accepts, such as `[\\w-.]`, a bare `{` or
an escape that means nothing. Each is rewritten to the strict form with the same meaning.
"""

import re

import jsonschema_rs

_ESCAPE = (
    r"\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}"
    r"|\\[pPu]\{[^}]*\}|\\k<\w+>|\\c[A-Za-z]|\\0[0-7]{0,2}|\\."
)
_TOKEN = re.compile(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\{{\d+(?:,\d*)?\}}|.", re.DOTALL)
_CLASS_TOKEN = re.compile(rf"{_ESCAPE}|.", re.DOTALL)
_SET = re.compile(r"\\(?:[dDsSwW]|[pP]\{.*\})")
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]..")
_MEANINGFUL_ESCAPES = "bBdDsSwWfnrtv123456789^$\\.*+?()[]{}|/-"
_ANY, _NONE = r"[\s\S]", r"[^\s\S]"
_ASTRAL = "\U00010000-\U0010ffff"
# Python and Ruby servers mean these as anchors, and no JavaScript pattern has a use for them.
_REWRITTEN = {"{": r"\{", "}": r"\}", "]": r"\]", r"\A": "^", r"\Z": "$", r"\z": "$"}


def strict_pattern(pattern: str) -> str:
    """The pattern itself, if it can be checked as it stands."""
    if _compiles(pattern) and not re.search(r"\\[<>]", pattern):  # word edges to our engine
        return pattern
    return "".join(map(_rewritten, _TOKEN.findall(pattern)))


def _compiles(pattern: str) -> bool:
    try:
        jsonschema_rs.validator_for({"pattern": pattern})
    except ValueError:
        return False
    return True


def _rewritten(token: str) -> str:
    if token in _REWRITTEN:
        return _REWRITTEN[token]
    if token.startswith("[") and len(token) > 1:
        return _class(token[1:-1])
    return _atom(token)


def _atom(token: str) -> str:
    if not token.startswith("\\") or len(token) == 1:
        return token
    if _SURROGATE.match(token) and len(token) == 12:
        return bytes.fromhex(token.replace("\\u", "")).decode("utf-16-be")
    if token[1] == "0":
        return rf"\x{int(token[1:], 8):02x}"
    if len(token) == 2 and token[1] not in _MEANINGFUL_ESCAPES:
        return token[1]
    return token


def _class(body: str) -> str:
    negated = body.startswith("^")
    tokens = _CLASS_TOKEN.findall(body.removeprefix("^"))
    members = []
    while tokens:
        if len(tokens) >= 3 and tokens[1] == "-":
            members.append(_range(tokens[0], tokens[2]))
            del tokens[:3]
        else:
            members.append(_member(tokens.pop(0)))
    if not members:
        return _ANY if negated else _NONE
    opening = "[^" if negated else "["
    return f"{opening}{''.join(members)}]"


def _range(first: str, last: str) -> str:
    if _SET.fullmatch(first) or _SET.fullmatch(last):  # no range at all: the hyphen is itself
        return rf"{_member(first)}\-{_member(last)}"
    # JavaScript sees a character past U+FFFF as two surrogates, and we see it whole.
    starts_inside, ends_inside = _SURROGATE.fullmatch(first), _SURROGATE.fullmatch(last)
    if starts_inside and ends_inside:
        return _ASTRAL
    if starts_inside:
        return rf"{_ASTRAL}\ue000-{_member(last)}"
    if ends_inside:
        return rf"{_member(first)}-\ud7ff{_ASTRAL}"
    return f"{_member(first)}-{_member(last)}"


def _member(token: str) -> str:
    atom = _atom(token)
    return "\\" + atom if atom in ("-", "[", "^") else atom
