"""Credentials: telling which configured values they are, and recognising one that is sent."""

import base64
import hashlib
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

SHORTEST_SECRET = 8  # masking a placeholder such as "EMPTY" would harm other text

_SHORT = re.compile(r"(?=.*[A-Za-z])(?=.*\d)\S{6,}")

_SECRET_NAME = re.compile(
    r"keys?(?![a-z])|token|secret|passw|passphrase|pass$|auth(?!or)|authoriz|cookie|session"
    r"|signature|credential|jwt|(^|[-_])(pat|sig|pwd)$",
    re.IGNORECASE,
)


# Masking these would spoil results that hold the same date, tenant or media type.
_PLAIN_HEADER = re.compile(
    r"^accept|^content-|^prefer$|user-agent|version|tenant|locale|language|zone|-id$", re.IGNORECASE
)


def fingerprint(token: str) -> bytes:
    """What a token is looked up by, so that the time of the lookup tells nothing about it."""
    return hashlib.sha256(token.strip().encode(errors="replace")).digest()


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None


def forms_of(credential: str) -> list[str]:
    """The forms in which a server might repeat a credential: whole, or by its parts."""
    scheme, _, token = credential.strip().rpartition(" ")
    forms = [credential.strip(), token]
    forms += [cookie.partition("=")[2].strip() for cookie in credential.split(";")]
    if scheme.lower() == "basic":
        with suppress(ValueError):
            user, _, password = base64.b64decode(token).decode().partition(":")
            forms.append(password or user)
    return long_enough(dict.fromkeys(forms))


def long_enough(secrets: Iterable[str]) -> list[str]:
    """A shorter one counts if it mixes letters and digits, as "hunter2" does."""
    return [each for each in secrets if len(each) >= SHORTEST_SECRET or _SHORT.fullmatch(each)]


def secrets_among(settings: Iterable[tuple[str, str]]) -> list[str]:
    """The values that are named like credentials."""
    return [form for name, value in settings if is_secret_name(name) for form in forms_of(value)]


def secrets_in_headers(headers: Mapping[str, str]) -> set[str]:
    """A header is taken for a credential unless its name says that it is not one."""
    return {
        secret
        for name, value in headers.items()
        if is_secret_name(name) or not _PLAIN_HEADER.search(name)
        for secret in forms_of(value)
    }


def secrets_in_query(url: str) -> list[str]:
    query = url.partition("?")[2].partition("#")[0]
    return secrets_among(pair.partition("=")[::2] for pair in query.split("&"))
