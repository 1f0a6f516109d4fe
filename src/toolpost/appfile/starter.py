"""Writing a first toolpost.toml from an mcp.json, an MCP address or an API's description."""

import json
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from toolpost.basics.credentials import is_secret_name
from toolpost.basics.errors import ToolpostError, UsageError
from toolpost.basics.redact import Masker, printable
from toolpost.system.config_files import read_text

if TYPE_CHECKING:
    from toolpost.mcp.config import Address

TOKEN_VARIABLE = "TOOLPOST_MY_TOKEN"

_HEADING = f"""\
# Every tool starts as a write that needs approval. Delete those that nobody needs, and give
# effect = "read" to those that you know change nothing. A server's hints are only its own word.
# The approver keeps your editor's token from deciding, since a model with a shell can use it.
# Decide in the console, with the token that `toolpost serve` prints.

[principals.editor]
token_env = "{TOKEN_VARIABLE}"
"""
_LIKE_A_TOKEN = re.compile(
    r"://[^/\s]*@|(?=[\w-]*\d)(?=[\w-]*[A-Za-z])[\w-]{24,}|[^\W_]{20,}", re.ASCII
)
# Only what looks like one of these is copied: a flag, a package, a path, or a bare address.
_PLAIN = re.compile(r"(--[\w-]+=)?(https?://[\w.-]+(:\d+)?|[A-Za-z]:(?=[\\/]))?[\w@./\\~ -]*")
_PLAIN_SETTING = re.compile(r"true|false|\d", re.IGNORECASE)


class Starter:
    def __init__(self, folder: Path) -> None:
        """`folder` is where the file will be."""
        self._folder = folder
        self.variables: dict[str, str] = {}  # that must be set, with what each stands for
        self.problems: list[str] = []

    def text_from(self, source: str) -> str:
        is_url = "://" in source
        if is_url and not source.startswith(("http://", "https://")):
            raise UsageError(
                "init reads an editor's mcp.json, an MCP address or an OpenAPI description. "
                "For a database, write a [sql.NAME] table in toolpost.toml."
            )
        if is_url and not re.search(r"\.(json|ya?ml)$|openapi|swagger|api-docs", source):
            lines = self._mcp_address(source)
        elif not is_url and not re.search(
            r"""(openapi|swagger)["']?\s*:\s*["']?\d""", read_text(source)
        ):
            lines = self._mcp_file(source)
        else:
            lines = self._openapi(source)
        text = "\n".join(lines)
        if not text:
            raise UsageError(
                "\n".join(["No tool was found, so nothing was written.", *self.problems])
            )
        return f"{_HEADING}{text}\n"

    def _mcp_address(self, url: str) -> Iterator[str]:
        from toolpost.mcp.config import Address

        return self._server("server", Address(url=url))

    def _mcp_file(self, path: str) -> Iterator[str]:
        from toolpost.mcp.config import ConfigFile

        config = ConfigFile(path)
        for name in config.names():
            try:
                if address := config.address(name):
                    yield from list(self._server(name, address))
            except ToolpostError as error:
                self.problems.append(f"{name} is left out. {error}")

    def _server(self, name: str, address: "Address") -> Iterator[str]:
        from toolpost.mcp.raw_replies import hints_of
        from toolpost.mcp.tools import offered_by, secrets_in

        tools, mask = offered_by(address, name), Masker([*secrets_in(address), *address.filled_in])

        def safe(value: str, what: str, is_secret: bool = False) -> str:
            is_plain = _PLAIN.fullmatch(value) and not _LIKE_A_TOKEN.search(value)
            if is_plain and not (is_secret or mask(value) != value):
                return _text(value)
            variable = re.sub(r"\W", "_", f"{name}_{what}", flags=re.ASCII).upper()
            self.variables[variable] = f"{what} of {name}"
            return _text(f"${{{variable}}}")

        yield f"\n[mcp.{_key(name)}]"
        if address.url:
            yield f"url = {safe(address.url, 'url')}"
        else:
            arguments = [
                safe(each, f"argument {number}", _follows_secret_flag(before, each))
                for number, (before, each) in enumerate(pairwise(["", *address.args]), 1)
            ]
            yield f"command = {_text(address.command)}\nargs = [{', '.join(arguments)}]"
            if (cwd := os.path.relpath(address.cwd or ".", self._folder)) != ".":
                yield f"cwd = {_text(cwd)}"
        for key, value in address.env.items():
            yield f"env.{_key(key)} = {safe(value, key, not _PLAIN_SETTING.fullmatch(value))}"
        for key, value in address.headers.items():
            yield f"headers.{_key(key)} = {safe(value, key, True)}"
        for tool in tools:
            hints = ", ".join(
                f"{key} = {json.dumps(value)}" for key, value in hints_of(tool).items()
            )
            yield from _tool("mcp", name, tool.name, mask(tool.description or ""), mask(hints))

    def _openapi(self, source: str) -> Iterator[str]:
        from toolpost.openapi.tools import survey

        operations = list(survey(source))
        place = source if "://" in source else os.path.relpath(source, self._folder)
        if "://" in source and (urlsplit(source).query or _LIKE_A_TOKEN.search(source)):
            place, self.variables["API_SOURCE"] = "${API_SOURCE}", "the description's address"
        yield f"\n[openapi.api]\nsource = {_text(place)}"
        yield '# base_url = "https://api.example.com"'
        yield '# headers.Authorization = "Bearer ${API_TOKEN}"'
        for each in operations:
            if each.tool:
                yield from _tool("openapi", "api", each.key, each.tool.description, each.route)
            else:
                self.problems.append(f"{each.key} is left out: {each.refusal}.")


def _follows_secret_flag(before: str, argument: str) -> bool:
    flag = argument.partition("=")[0] if "=" in argument else before
    return flag.startswith("-") and is_secret_name(flag)


def _tool(section: str, source: str, name: str, description: str, hints: str) -> Iterator[str]:
    yield f"\n[{section}.{_key(source)}.tools.{_key(name)}]"
    for comment in filter(None, [description.strip().partition("\n")[0], hints]):
        yield f"# {printable(comment[:200])}"
    yield 'effect = "write"'
    yield 'approver = "lead"'


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _text(name)


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
