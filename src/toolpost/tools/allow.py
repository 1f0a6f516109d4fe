"""Reading `allow`, with which a source of tools is told which of them to take."""

from collections.abc import Iterable, Mapping
from typing import Any

from toolpost.basics.errors import UsageError


def options_by_name(allow: Iterable[str] | Mapping[str, Any], names_are: str) -> dict[str, Any]:
    """From one name, several, or a dict of each one's options. `names_are` is for the error."""
    listed = [allow] if isinstance(allow, str) or not isinstance(allow, Iterable) else list(allow)
    if not all(isinstance(name, str) for name in listed):
        raise UsageError(f"allow lists {names_are}.")
    if not isinstance(allow, Mapping):
        return {name: {} for name in listed}
    for name, options in allow.items():
        if not isinstance(options, Mapping | None):
            raise UsageError(f"allow must map {name!r} to a dict of options, which can be empty.")
    return {name: options or {} for name, options in allow.items()}
