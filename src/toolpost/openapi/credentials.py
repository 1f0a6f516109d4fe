"""Telling which values of `bind` are credentials."""

from collections.abc import Iterable
from typing import Any

from toolpost.basics.credentials import forms_of, is_secret_name
from toolpost.basics.redact import strings_in
from toolpost.openapi.inputs import Input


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
