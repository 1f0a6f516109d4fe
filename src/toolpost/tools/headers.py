"""Headers for a tool's server, which the application gives or a hook makes."""

import asyncio
import logging
import re
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from toolpost.basics.errors import ToolError, UsageError
from toolpost.basics.redact import Masker
from toolpost.tools.context import Context, Hook
from toolpost.tools.execution import call_hook

logger = logging.getLogger("toolpost")


def is_header(name: object, value: object) -> bool:
    if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", name)):
        return False
    return isinstance(value, str) and value.replace("\t", " ").isprintable()


class SettingError(UsageError):
    """A value of `headers` or `bind` is wrong. The message does not quote it."""


def validate_headers(headers: object) -> dict[str, str]:
    """The headers, with their names in lower case."""
    if not isinstance(headers, Mapping):
        raise SettingError("headers must be a dict, or a function of one Context that gives one.")
    for name, value in headers.items():
        if not is_header(name, ""):
            raise SettingError("A name in headers has a character that a header's name cannot.")
        if not is_header(name, value):
            raise SettingError(f"The header {name} must be a string with no line break in it.")
    return {name.lower(): value.strip() for name, value in headers.items()}


async def headers_from(hook: Hook, ctx: Context, seconds: float) -> dict[str, str]:
    with as_not_sent(ctx):
        async with asyncio.timeout(seconds):
            return validate_headers(await call_hook(hook, ctx))


@contextmanager
def as_not_sent(ctx: Context) -> Iterator[None]:
    try:
        yield
    except ToolError:
        raise
    except Exception as error:
        logger.error("A headers or bind hook failed (%s)\n%s", ctx.call_id, _for_log(error))
        raise ToolError("Not sent: the application could not complete the request.") from None


def _for_log(error: Exception) -> str:
    """A hook's own message is left out: it may hold a credential that was never handed to us."""
    if isinstance(error, SettingError):
        return str(error)
    return Masker()("".join([*traceback.format_tb(error.__traceback__), type(error).__name__]))
