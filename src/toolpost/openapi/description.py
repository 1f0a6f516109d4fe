"""A description as a whole: its version, its references, and the list of its operations.

Nothing is read until it is needed, so a fault in one operation does not keep another from loading.
"""

import difflib
import re
from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

from referencing import Registry, Resource
from referencing.exceptions import Unresolvable
from yarl import URL

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json
from toolpost.protocols.encode_request import legal_name

METHODS = ("get", "head", "post", "put", "patch", "delete", "options", "trace", "query")


class UnsupportedError(Exception):
    """An operation cannot be a tool. The message is the reason, as a clause."""


class Entry(NamedTuple):
    """An operation, as it is written."""

    method: str
    path: str
    id: str  # empty if it has none
    content: Json
    path_item: Json

    @property
    def route(self) -> str:
        return f"{self.method} {self.path}"

    @property
    def plain_name(self) -> str:
        """Its id, or else its route, in the characters that a tool's name can have."""
        if re.fullmatch(r"[A-Za-z0-9_-]+", self.id):
            return self.id
        words = self.id
        if not (words.isascii() and re.search(r"\w", words)):
            words = f"{self.method.lower()} {self.path}"
        return "_".join(re.findall(r"[A-Za-z0-9_-]+", words))


class Description:
    def __init__(self, content: Any, label: str, url: URL | None = None) -> None:
        self.label = label
        self.url = url  # where it was fetched from
        self.is_swagger = _version(content, label) == "2"
        self.content: Json = content
        # With no `retrieve` function, the registry cannot fetch anything.
        self._resolver = Registry().with_resource("", Resource.opaque(content)).resolver()
        self.unreadable_paths: dict[str, str] = {}  # with the reasons
        self.entries = list(self._entries())

    def lookup(self, reference: Any) -> Any:
        if not (isinstance(reference, str) and reference.startswith("#")):
            raise UnsupportedError(
                f"its $ref {reference!r} points outside the description, and is not fetched. "
                "Bundle the description into one file"
            )
        try:
            return self._resolver.lookup(reference).contents
        except (Unresolvable, ValueError, TypeError):
            raise UnsupportedError(f"its $ref {reference!r} points to nothing") from None

    def resolve(self, node: Any, what: str) -> Json:
        """An object that is not a schema, with any `$ref` followed and empty members left out."""
        members: Json = {}
        followed = []
        while isinstance(node, dict):
            members = node | members
            if "$ref" not in node:
                return {name: value for name, value in members.items() if value is not None}
            if node["$ref"] in followed:
                raise UnsupportedError(f"its $ref {node['$ref']!r} leads back to itself")
            followed.append(node["$ref"])
            node = self.lookup(node["$ref"])
        raise UnsupportedError(f"{what} is not an object")

    def find(self, wanted: str) -> Entry:
        """The operation with this id, or this route."""
        method, _, path = wanted.strip().partition(" ")
        route = f"{method.upper()} {path.strip()}"
        found = self._by_key.get(wanted) or self._by_key.get(route, [])
        if len(found) == 1:
            return found[0]
        if found:
            routes = " or ".join(repr(entry.route) for entry in found)
            raise UsageError(f"{self.label} gives the id {wanted!r} twice. Allow {routes}.")
        if reason := self.unreadable_paths.get(path.strip()):
            raise UsageError(f"{wanted} cannot be a tool: {reason}.")
        advice = "`toolpost openapi` lists those that it has."
        keys = {key.lower(): key for key in self._by_key}
        if similar := difflib.get_close_matches(wanted.lower(), keys):
            advice = f"The nearest are: {', '.join(keys[key] for key in similar)}."
        if self.unreadable_paths:
            advice += f" Its path {next(iter(self.unreadable_paths))} cannot be read."
        raise UsageError(f"{self.label} has no operation {wanted!r}. {advice}")

    def key_of(self, entry: Entry) -> str:
        """What to write in `allow`."""
        is_unique = len(self._by_key.get(entry.id, [])) == 1
        return entry.id if is_unique else entry.route

    def tool_name(self, entry: Entry, prefix: str) -> str:
        """A legal name that no other operation has, whichever of them are allowed."""
        name = entry.plain_name
        if self._plain_names[name] > 1 and name != self.key_of(entry):
            name += f" {entry.route}"
        return legal_name(prefix + name)

    @cached_property
    def paths(self) -> dict[str, list[str]]:
        """The paths that have each method."""
        found: dict[str, list[str]] = {}
        for entry in self.entries:
            found.setdefault(entry.method, []).append(entry.path)
        return found

    @cached_property
    def _plain_names(self) -> Counter[str]:
        return Counter(entry.plain_name for entry in self.entries)

    @cached_property
    def _by_key(self) -> dict[str, list[Entry]]:
        found: dict[str, list[Entry]] = {}
        for entry in self.entries:
            for key in {entry.id, entry.route} - {""}:
                found.setdefault(key, []).append(entry)
        return found

    def _entries(self) -> Iterator[Entry]:
        paths = self.content.get("paths") or {}
        if not isinstance(paths, dict):
            raise UsageError(f"{self.label}, at paths: it must map each path to its operations.")
        for path, written in paths.items():
            if str(path).startswith("x-") or written is None:
                continue
            try:
                item = self.resolve(written, "its path item")
            except UnsupportedError as error:
                self.unreadable_paths[str(path)] = str(error)
                continue
            additional = item.get("additionalOperations")
            operations = {method: each for method, each in item.items() if method in METHODS}
            operations |= additional if isinstance(additional, dict) else {}
            for method, operation in operations.items():
                if isinstance(operation, dict):
                    name = str(operation.get("operationId") or "").strip()
                    yield Entry(str(method).upper(), str(path), name, operation, item)


def _version(content: Any, label: str) -> str:
    """The major version."""
    if not (isinstance(content, dict) and content.keys() & {"openapi", "swagger"}):
        raise UsageError(f"{label} is not an API's description: it has no `openapi` or `swagger`.")
    version = content.get("openapi", content.get("swagger"))
    if not re.fullmatch(r"2(\.0)?|3(\.[012](\..*)?)?", str(version).strip()):
        raise UsageError(
            f"{label} has the version {version!r}. "
            "toolpost reads Swagger 2.0, and OpenAPI 3.0 to 3.2."
        )
    return str(version).strip()[0]
