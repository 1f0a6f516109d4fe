"""Turning the allowed operations of a description into tools."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, cast

from yarl import URL

from toolpost.basics.errors import UsageError
from toolpost.machine.access import names
from toolpost.openapi.description import Description, Entry, UnsupportedError
from toolpost.openapi.fetch import Source, read
from toolpost.openapi.handler import OperationHandler
from toolpost.openapi.http import web_address
from toolpost.openapi.inputs import Input, arrange
from toolpost.openapi.operation import READ_METHODS, read_operation, server_of
from toolpost.openapi.outcomes import selection_of
from toolpost.openapi.paths import PathTemplate
from toolpost.openapi.request import RequestBuilder
from toolpost.openapi.schemas import Converter
from toolpost.tools.allow import options_by_name
from toolpost.tools.context import Hook
from toolpost.tools.headers import SettingError, validate_headers
from toolpost.tools.policy import Effect, ToolOptions
from toolpost.tools.quota import is_hook
from toolpost.tools.tool import Tool


class OperationOptions(ToolOptions, total=False):
    bind: Mapping[str, Any]
    fields: Iterable[str]
    slashes: Iterable[str]


class OperationSummary(NamedTuple):
    """An operation, with the tool that it would be or the reason that it cannot be one."""

    key: str  # what to write in `allow`
    route: str
    effect: Effect | None
    tool: Tool | None
    refusal: str | None


def load(
    source: Source,
    *,
    allow: Iterable[str] | Mapping[str, OperationOptions],
    base_url: str | None = None,
    headers: Mapping[str, str] | Hook | None = None,
    prefix: str = "",
) -> list[Tool]:
    """The allowed operations of the description in a file, at a URL or in a dict.

    `allow` lists operation ids or routes such as "POST /orders", or maps each to tool options, with
    `bind`, `fields` and `slashes` among them. GET and HEAD are reads, and the rest are writes that
    need confirmation, unless their options say otherwise. `base_url` replaces the description's
    server, path included. `headers` go with every request, and may be a function of the Context.
    """
    wanted = options_by_name(allow, 'operation ids, or routes such as "POST /orders"')
    base = None if base_url is None else _base(str(base_url), "base_url")
    sent: dict[str, str] | Hook
    if callable(headers) and is_hook(headers):
        sent, known = headers, {}
    else:
        sent = known = validate_headers(headers or {})
    description = read(source, base, known)
    tools, mistakes = [], []
    for key, options in wanted.items():
        entry = description.find(key)
        try:
            has_credentials = bool(sent or options.get("bind"))
            address = base or _described_base(description, entry, has_credentials)
            tools.append(_tool(description, entry, address, sent, prefix, options))
        except (UnsupportedError, UsageError) as error:
            mistakes.append(f"{key} cannot be a tool: {_reason(error)}.")
    if mistakes:
        raise UsageError("\n".join(mistakes))
    for name, count in Counter(tool.name for tool in tools).items():
        if count > 1:
            raise UsageError(f"Two allowed operations have the name {name!r}. Give one a `name`.")
    return tools


def survey(source: Source) -> Iterator[OperationSummary]:
    """Every operation, for choosing among them. The tools have no address, and cannot be called."""
    description = read(source, None, {})
    for entry in description.entries:
        tool = refusal = None
        try:
            tool = _tool(description, entry, URL(), {}, "", {})
        except (UnsupportedError, UsageError) as error:
            refusal = _reason(error)
        yield OperationSummary(
            description.key_of(entry), entry.route, _effect(entry), tool, refusal
        )
    for path, reason in description.unreadable_paths.items():
        yield OperationSummary(path, path, None, None, reason)


def _effect(entry: Entry) -> Effect:
    return "read" if entry.method in READ_METHODS else "write"


def _reason(error: Exception) -> str:
    reason = str(error).rstrip(".")
    return reason.partition(": ")[2] if reason.startswith("Tool '") else reason


def _base(text: str, what: str) -> URL:
    url = web_address(text, what)
    if url.query_string or url.fragment:
        raise UsageError(f"{what} cannot hold a query or a fragment. Use bind for parameters.")
    return url


def _described_base(description: Description, entry: Entry, has_credentials: bool) -> URL:
    server = server_of(description, entry)
    try:
        url = (description.url or URL()).join(URL(server))
    except ValueError:
        url = URL()
    if not url.scheme or "{" in server:
        raise UsageError(f"its server is given only as {server!r}. Pass base_url")
    base = _base(str(url), "its server")
    # A description that is fetched can change at any time, and must not redirect credentials.
    if has_credentials and description.url and description.url.origin() != base.origin():
        raise UsageError(
            f"its server, {base.origin()}, is not where the description came from. "
            "Pass base_url to send headers or bound values there"
        )
    return base


def _tool(
    description: Description,
    entry: Entry,
    base: URL,
    headers: dict[str, str] | Hook,
    prefix: str,
    options: OperationOptions,
) -> Tool:
    tool_options: dict[str, Any] = {"effect": _effect(entry), **options}
    bind = _checked_bind(tool_options.pop("bind", None) or {})
    fields = tool_options.pop("fields", None)
    slashes = names(tool_options.pop("slashes", None) or (), "slashes")
    header_names = () if callable(headers) else headers.keys()
    try:
        operation = read_operation(description, entry)
        inputs = arrange(operation, Converter(description), bind, header_names)
    except RecursionError:
        raise UnsupportedError("its schemas nest too deeply") from None
    definition = {
        "name": description.tool_name(entry, prefix),
        "description": operation.description,
        "parameters": inputs.schema,
    }
    _check_slashes(slashes, inputs.every)
    path = PathTemplate(operation.path, description.paths[entry.method], slashes)
    builder = RequestBuilder(operation, inputs.every, base, path)
    selection = None if fields is None else selection_of(fields)
    return OperationHandler(
        definition, inputs, builder, headers, selection, **cast(ToolOptions, tool_options)
    ).tool


def _check_slashes(slashes: Iterable[str], inputs: list[Input]) -> None:
    for name in slashes:
        if not any(each.place == "path" and each.answers_to(name) for each in inputs):
            raise UsageError(f"slashes names {name!r}, which is not a parameter in its path")


def _checked_bind(bind: object) -> Mapping[str, Any]:
    if not (isinstance(bind, Mapping) and all(isinstance(name, str) for name in bind)):
        raise SettingError("bind must map names to values, or to functions of one Context")
    for name, given in bind.items():
        if callable(given) and not is_hook(given):
            raise SettingError(f"the hook that binds {name} must be a function of one Context")
    return bind
