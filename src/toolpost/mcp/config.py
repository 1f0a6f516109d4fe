"""Reading the files in which editors and chat applications list their MCP servers."""

import json
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import Struct

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json
from toolpost.system.config_files import Document, read_text

_EDITOR_FOLDERS = (".vscode", ".cursor")
_VARIABLE = re.compile(
    r"\$\{(?:input:(?P<input>[^}]+)|(?:env:)?(?P<name>\w+|/)(?::-(?P<default>[^}]*))?)\}"
)
# Not JSON5 or python-dotenv: both take the backslashes of a Windows path for escapes, silently.
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*[\s\S]*?\*/")
_LAST_COMMA = re.compile(rf"({_STRING}|[{{\[]\s*,)|,(?=\s*[}}\]])")
_ASSIGNMENT = re.compile(
    r"""^[ \t]*(?:export[ \t]+)?(?P<name>[\w.-]+)[ \t]*=[ \t]*"""
    r"""(?:"(?P<double>(?:[^"\\]|\\.)*)"|'(?P<single>[^']*)'|(?P<bare>.*?)(?:[ \t]+#.*)?$)""",
    re.MULTILINE,
)
_ESCAPES = {r"\n": "\n", r"\r": "\r", r"\"": '"'}


@dataclass
class Address:
    """How to reach a server: by a command, or at a URL."""

    command: str | None = None
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict, repr=False)
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    passwords: list[str] = field(default_factory=list, repr=False)  # as the file marks them
    filled_in: list[str] = field(default_factory=list, repr=False, compare=False)  # variables


class _Entry(Struct, rename="camel"):
    """A server as the file has it."""

    command: str | None = None
    args: list[str | int] = []
    env: dict[str, str | int | float | bool | None] = {}
    env_file: str | None = None
    cwd: str | None = None
    url: str | None = None
    server_url: str | None = None  # Windsurf's word for it
    http_url: str | None = None  # Gemini CLI's
    headers: dict[str, str] = {}
    type: str | None = None
    disabled: bool = False


class ConfigFile:
    """A file with `mcpServers`, or with VS Code's `servers`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        content = _read_json(path)
        if "mcpServers" not in content and isinstance(content.get("mcp"), dict):
            content = content["mcp"]  # VS Code's settings.json
        self._is_vs_code = "servers" in content and "mcpServers" not in content
        self._section = "servers" if self._is_vs_code else "mcpServers"
        self._document = Document(path, content)
        self._inputs = _inputs_in(content)
        self._workspace = Path(path).expanduser().absolute().parent
        self._is_in_workspace = self._workspace.name in _EDITOR_FOLDERS
        if self._is_in_workspace:
            self._workspace = self._workspace.parent

    def names(self) -> list[str]:
        return self._document.names(self._section)

    def address(self, name: str) -> Address | None:
        """None for a server that the file has switched off."""
        known = self.names()
        if name not in known:
            problem = f"there is no server {name!r}. It has: {', '.join(known) or 'none'}"
            raise self._document.mistake(self._section, problem)
        entry = self._document.table(self._section, name, _Entry)
        if entry.disabled:
            return None
        try:
            return self._address(entry)
        except UsageError as error:
            raise self._document.mistake(f"{self._section}.{name}", str(error)) from None

    def _address(self, entry: _Entry) -> Address:
        url = entry.url or entry.server_url or entry.http_url
        if bool(entry.command) == bool(url) or entry.type == "sse":
            raise UsageError("it needs either a command, or the url of a streamable HTTP server")
        address = Address()

        def expanded(text: str) -> str:
            return _VARIABLE.sub(lambda variable: self._value(variable, address), text)

        def path(text: str) -> str:
            return os.path.expanduser(expanded(text))

        if url:
            address.headers = {name: expanded(text) for name, text in entry.headers.items()}
            address.url = expanded(url)
            return address
        address.command = path(entry.command or "")
        address.args = [path(str(argument)) for argument in entry.args]
        if entry.env_file:
            address.env = _read_env_file(self._workspace / path(entry.env_file))
        for name, value in entry.env.items():
            if value is None:
                address.env.pop(name, None)
            elif isinstance(value, str):
                address.env[name] = expanded(value)
            else:
                address.env[name] = json.dumps(value)
        if self._is_vs_code and self._is_in_workspace:
            address.cwd = str(self._workspace / path(entry.cwd or "."))
        elif entry.cwd:
            address.cwd = path(entry.cwd)
        return address

    def _value(self, variable: re.Match[str], address: Address) -> str:
        if variable["input"]:
            address.filled_in.append(self._input(variable["input"], address.passwords))
            return address.filled_in[-1]
        predefined = {
            "workspaceFolder": str(self._workspace),
            "workspaceFolderBasename": self._workspace.name,
            "userHome": os.path.expanduser("~"),
            "pathSeparator": os.sep,
            "/": os.sep,
        }
        name = variable["name"]
        value: str | None = os.environ.get(name, predefined.get(name))
        if not value and variable["default"] is not None:  # as in a shell, empty counts as unset
            value = variable["default"]
        if value is None:
            raise UsageError(f"the environment variable {name} is not set")
        if value and name not in predefined:
            address.filled_in.append(value)
        return value

    def _input(self, name: str, passwords: list[str]) -> str:
        """VS Code would ask for it. With nobody to ask, it comes from the environment."""
        declared = self._inputs.get(name, {})
        variable = re.sub(r"\W", "_", name).upper()
        value = os.environ.get(variable, declared.get("default"))
        if not isinstance(value, str):
            raise UsageError(
                f"nobody can be asked for the input {name}. Set the environment variable {variable}"
            )
        if declared.get("password"):
            passwords.append(value)
        return value


def _read_json(path: str | os.PathLike[str]) -> Json:
    """Editors allow comments and last commas. As spaces, they leave errors in place."""

    def blank(found: re.Match[str]) -> str:
        return found[1] or re.sub(r".", " ", found[0])

    try:
        content = json.loads(_LAST_COMMA.sub(blank, _COMMENT.sub(blank, read_text(path))))
    except json.JSONDecodeError as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise UsageError(f'{path} must hold an object, such as {{"mcpServers": {{...}}}}.')
    return content


def _inputs_in(content: Json) -> dict[Any, Json]:
    inputs = content.get("inputs")
    if not isinstance(inputs, list):
        return {}
    return {str(each.get("id")): each for each in inputs if isinstance(each, dict)}


def _read_env_file(path: Path) -> dict[str, str]:
    variables = {}
    for line in _ASSIGNMENT.finditer(read_text(path)):
        if line["double"] is not None:
            value = re.sub(r"\\.", lambda found: _ESCAPES.get(found[0], found[0]), line["double"])
        elif line["single"] is not None:
            value = line["single"]
        else:
            value = line["bare"].strip()
        variables[line["name"]] = value
    return variables
