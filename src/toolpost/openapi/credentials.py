"""Telling which values of `headers` and `bind` are credentials."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from toolpost.basics.credentials import forms_of, is_secret_name
from toolpost.basics.redact import strings_in
from toolpost.openapi.inputs import Input

# Masking these would spoil results that hold the same date, tenant or media type.
_PLAIN_HEADER = re.compile(
    r"^accept|^content-|^prefer$|user-agent|version|tenant|locale|language|zone|-id$", re.IGNORECASE
)


def in_headers(headers: Mapping[str, str]) -> set[str]:
    """A header is taken for a credential unless its name says that it is not one."""
    return {
        secret
        for name, value in headers.items()
        if is_secret_name(name) or not _PLAIN_HEADER.search(name)
        for secret in forms_of(value)
    }


def is_secret(each: Input) -> bool:
    return each.is_credential or each.place == "cookie" or is_secret_name(each.name)


def in_bound(values: Iterable[tuple[Input, Any]]) -> set[str]:
    """Most bound values are ids that results hold too, so only a credential's name marks one."""
    return {
        secret
        for each, value in values
        if is_secret(each)
        for text in strings_in(value)
        for secret in forms_of(text)
    }
