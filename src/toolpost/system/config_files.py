"""Reading the files that users write. Every mistake is named with its place."""

import os
import re
import tomllib
from collections.abc import Collection
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import msgspec.inspect

from toolpost.basics.credentials import SHORTEST_SECRET
from toolpost.basics.errors import UsageError

T = TypeVar("T")

_VARIABLE = re.compile(r"\$\$\{|\$\{([^{}]+)\}")


def read_text(path: str | os.PathLike[str]) -> str:
    try:
        return Path(path).expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8. Save it as UTF-8.") from None


def _allowed(kind: type, path: str) -> list[str]:
    """The values of the enum at a path such as `.fallbacks[0].protocol`."""
    found = _innermost(msgspec.inspect.type_info(kind))
    for name in re.findall(r"\.(\w+)", path):
        found = _innermost(next(field.type for field in found.fields if field.encode_name == name))
    if isinstance(found, msgspec.inspect.EnumType):
        return [repr(member.value) for member in found.cls]
    return [repr(value) for value in found.values]


def _innermost(info: Any) -> Any:
    """What a list, a table of names or an optional value holds."""
    holders = (msgspec.inspect.LiteralType, msgspec.inspect.EnumType, msgspec.inspect.StructType)
    if isinstance(info, holders):
        return info
    inner = [getattr(info, name, None) for name in ("item_type", "value_type", "type")]
    candidates = filter(None, [*inner, *getattr(info, "types", ())])
    return next(filter(None, map(_innermost, candidates)), None)


class Document:
    """A file's top level, whose sections hold named tables."""

    def __init__(self, path: str | os.PathLike[str], content: Any, prefix: str = "") -> None:
        self._path = path
        self._prefix = prefix
        self._content = content

    @classmethod
    def from_toml(cls, path: str | os.PathLike[str], sections: Collection[str]) -> "Document":
        try:
            document = cls(path, tomllib.loads(read_text(path)))
        except tomllib.TOMLDecodeError as error:
            raise UsageError(f"{path} is not valid TOML: {error}.") from None
        for name in document._content.keys() - set(sections):
            raise document.mistake(
                name, f"there is no such section. The sections are {', '.join(sections)}"
            )
        return document

    def with_variables(self) -> "Document":
        """With each ${NAME} in its text replaced from the environment. $${ stands for ${."""

        def expanded(value: Any, place: str) -> Any:
            if isinstance(value, dict):
                return {name: expanded(item, f"{place}.{name}") for name, item in value.items()}
            if isinstance(value, list):
                return [expanded(item, place) for item in value]
            return _VARIABLE.sub(partial(read, place), value) if isinstance(value, str) else value

        def read(place: str, found: re.Match[str]) -> str:
            if found[1] is None:
                return "${"
            if not found[1].isidentifier():
                raise self.mistake(place[1:], "write a variable as ${NAME}, and a plain ${ as $${")
            if not os.environ.get(found[1], "").strip():
                raise self.mistake(place[1:], f"the environment variable {found[1]} is not set")
            return os.environ[found[1]].strip()

        return Document(self._path, expanded(self._content, ""))

    def mistake(self, place: str, problem: str) -> UsageError:
        return UsageError(f"{self._path}, at {self._prefix}{place}: {problem.rstrip('.')}.")

    def path_to(self, text: str) -> str:
        """A relative path starts at the file's folder."""
        return str(Path(self._path).expanduser().absolute().parent / Path(text).expanduser())

    def store(self) -> str | None:
        location = self.section("store", str)
        is_path = location and "://" not in location and location != ":memory:"
        return self.path_to(location) if location and is_path else location

    def names(self, section: str) -> list[str]:
        tables = self._content.get(section, {})
        if not isinstance(tables, dict):
            raise self.mistake(section, f"it must hold named tables, such as {section}.NAME")
        return list(tables)

    def section(self, section: str, kind: type[T]) -> T | None:
        """A section that is itself one table, or a value at the top."""
        if section not in self._content:
            return None
        return self._converted(section, self._content[section], kind)

    def inner(self, *path: str) -> "Document":
        """The table at that place, whose own mistakes are named with their whole place."""
        content = self._content
        for name in path:
            content = content[name]
        return Document(self._path, content, f"{self._prefix}{'.'.join(path)}.")

    def table(self, section: str, name: str, kind: type[T]) -> T:
        return self._converted(f"{section}.{name}", self._content[section][name], kind)

    def _converted(self, place: str, content: Any, kind: type[T]) -> T:
        try:
            return msgspec.convert(content, kind)
        except (msgspec.ValidationError, UsageError) as error:
            problem, _, inner = str(error).partition(" - at `$")
            if "unknown field" in problem and not inner:
                problem += f". The fields are {', '.join(getattr(kind, '__struct_fields__', ()))}"
            if problem.startswith("Invalid enum value"):
                problem += f". The values are {', '.join(_allowed(kind, inner))}"
            raise self.mistake(f"{place}{inner.rstrip('`')}", problem) from None

    def tables(self, section: str, kind: type[T]) -> dict[str, T]:
        return {name: self.table(section, name, kind) for name in self.names(section)}

    def secret(self, place: str, value: str | None, variable: str | None) -> str:
        """A secret that is in the file, or in the environment variable that the file names."""
        if variable is None:
            return (value or "").strip()
        if value is not None:
            raise self.mistake(place, f"give this or {place.rpartition('.')[2]}_env, not both")
        # It may be the secret itself, so it is never quoted.
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", variable, re.IGNORECASE):
            raise self.mistake(f"{place}_env", "it must be the name of an environment variable")
        if not os.environ.get(variable, "").strip():
            raise self.mistake(f"{place}_env", f"the environment variable {variable} is not set")
        return os.environ[variable].strip()

    def credential(
        self, place: str, value: str | None, variable: str | None, taken: Collection[str]
    ) -> str:
        """A secret by which clients are told apart."""
        found = self.secret(place, value, variable)
        if len(found) < SHORTEST_SECRET or not (found.isascii() and found.isprintable()):
            what = f"the value of {variable}" if variable else "it"
            raise self.mistake(place, f"{what} must be at least {SHORTEST_SECRET} ASCII characters")
        if found in taken:
            raise self.mistake(place, "an earlier entry has the same value")
        return found
