"""A statement and its parameters: checked once, and then filled with each call's values."""

import re
from collections.abc import Mapping
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import pairwise
from typing import Any
from uuid import UUID

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, loads_strict, to_text
from toolpost.system.extras import needs
from toolpost.tools.schema.signature import SchemaSignature
from toolpost.tools.schema.validation import InvalidError
from toolpost.tools.transactions.databases import Link, Rows

with needs("sql"):
    import sqlalchemy
    import sqlparse

_FORMATS: dict[str, Any] = {
    "date": date.fromisoformat,
    "date-time": datetime.fromisoformat,
    "time": time.fromisoformat,
    "uuid": UUID,
    "decimal": Decimal,
}
# PostgreSQL cannot tell the type of a parameter in `:name IS NULL`, so that is answered here.
_NULL_TEST = re.compile(r"(?<![:\w\\]):(\w+)\s+IS\s+(NOT\s+)?NULL\b", re.IGNORECASE)
_LIST = re.compile(r"\b(NOT\s+)?IN\s+:(\w+)", re.IGNORECASE)
_LIST_IN_BRACKETS = re.compile(r"\bIN\s*\(\s*:(\w+)\s*\)", re.IGNORECASE)
_IS_NULL = "__is_null"
_HASH = "\ue000"  # stands in for #, which is a comment to sqlparse and an operator to PostgreSQL
_CHANGES = ("INSERT", "UPDATE", "DELETE", "MERGE")


class Statement:
    def __init__(self, text: str, parameters: Mapping[str, Json], bound: Mapping[str, Any]) -> None:
        plain = sqlparse.format(text.replace("#", _HASH), strip_comments=True)
        parts = [each.replace(_HASH, "#") for each in sqlparse.split(plain, strip_semicolon=True)]
        if len(parts) != 1:
            raise UsageError(f"it must be one statement, and is {len(parts)}")
        self._parsed = sqlparse.parse(plain)[0]
        self._names = set(sqlalchemy.text(parts[0]).compile().params)
        if missing := self._names - parameters.keys() - bound.keys():
            raise UsageError(f":{min(missing)} is neither in parameters nor in bind")
        if unused := (parameters.keys() | bound.keys()) - self._names:
            hint = ". Write CAST(:name AS type) for ::" if f":{min(unused)}::" in text else ""
            raise UsageError(f"its statement has no :{min(unused)}{hint}")
        if both := parameters.keys() & bound.keys():
            raise UsageError(f"{min(both)} is in both parameters and bind")
        self._text = _NULL_TEST.sub(
            lambda test: f"(:{test[1]}{_IS_NULL} = {0 if test[2] else 1})", parts[0]
        )
        self._bracketed = self._names.intersection(_LIST_IN_BRACKETS.findall(self._text))
        self._text = _LIST_IN_BRACKETS.sub(r"IN :\1", self._text)
        self._lists = self._names.intersection(name for _, name in _LIST.findall(self._text))

    def check_changes_can_be_counted(self) -> None:
        """A database counts only the rows of a statement's outermost part."""
        words = [each.normalized for each in self._parsed.flatten() if not each.is_whitespace]
        is_nested = any(first == "(" and then in _CHANGES for first, then in pairwise(words))
        if is_nested or self._parsed.get_type() == "SELECT":
            raise UsageError(
                "its changed rows cannot be counted. Write one INSERT, UPDATE or DELETE, "
                "or use @tool(transaction=)"
            )

    def _clause(self, link: Link, values: Mapping[str, Any], prefix: str = "") -> Any:
        """SQLAlchemy's empty set holds integers, which PostgreSQL cannot compare with text."""
        empty = {name for name in self._lists if not values[name]}

        def written(found: re.Match[str]) -> str:
            if found[2] not in empty:
                return found[0]
            if link.dialect == "postgresql":
                return "<> ALL ('{}')" if found[1] else "= ANY ('{}')"
            return f"{found[1] or ''}IN (SELECT NULL FROM (SELECT 1) AS one WHERE 1 = 0)"

        lists: list[Any] = [sqlalchemy.bindparam(n, expanding=True) for n in self._lists - empty]
        return sqlalchemy.text(prefix + _LIST.sub(written, self._text)).bindparams(*lists)

    def run(self, link: Link, values: Mapping[str, Any], most: int | None = None) -> Rows:
        filled = self._filled(link, values)
        return link.execute(self._clause(link, filled), filled, most)

    def explain(self, link: Link) -> None:
        """Have the database plan the statement, which runs none of it."""
        counts = re.findall(r"\b(?:LIMIT|OFFSET)\s+:(\w+)", self._text, re.IGNORECASE)
        values = self._filled(link, dict.fromkeys(counts, 1))
        link.execute(self._clause(link, values, "EXPLAIN "), values)

    def _filled(self, link: Link, values: Mapping[str, Any]) -> dict[str, Any]:
        filled = {name: _for_driver(values.get(name), link.dialect) for name in self._names}
        nulls = {f"{name}{_IS_NULL}": int(value is None) for name, value in filled.items()}
        lone = {name for name in self._bracketed if not isinstance(filled[name], list)}
        return filled | nulls | {name: [filled[name]] for name in lone}


def _for_driver(value: Any, dialect: str) -> Any:
    if isinstance(value, list | tuple | set):
        return [_for_driver(item, dialect) for item in value]
    if isinstance(value, dict):
        return to_text(value)
    if isinstance(value, UUID) and dialect != "postgresql":
        return str(value)
    if isinstance(value, datetime) and value.tzinfo and dialect != "postgresql":
        value = value.astimezone(UTC).replace(tzinfo=None)  # they would ignore its offset
    if dialect != "sqlite":
        return value
    if isinstance(value, Decimal):  # SQLite has no such type, and keeps 15 digits of a float
        return float(value) if len(value.as_tuple().digits) <= 15 else str(value)
    return str(value) if isinstance(value, date | time) else value


def schema_of(parameters: Mapping[str, Json]) -> Json:
    if not all(isinstance(schema, dict) for schema in parameters.values()):
        raise UsageError('parameters maps each name to a JSON Schema, such as {"type": "string"}')
    required = [name for name, schema in parameters.items() if not _is_optional(schema)]
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": dict(parameters), "required": required}


def _is_optional(schema: Json) -> bool:
    kinds = schema.get("type", ())
    choices = [*schema.get("anyOf", ()), *schema.get("oneOf", ())]
    allows_null = "null" in kinds or None in schema.get("enum", ())
    return "default" in schema or allows_null or any(map(_is_optional, choices))


class TypedSignature(SchemaSignature):
    """Fractions stay exact, defaults are filled in, and formats become their Python types."""

    def build(self, given: Json) -> tuple[Any, dict[str, Any]]:
        built, values = dict(given), {}
        for name, schema in self.schema["properties"].items():
            if name not in given and "default" in schema:
                built[name] = loads_strict(to_text(schema["default"]))
            try:
                values[name] = _typed(built.get(name), schema)
            except (ValueError, ArithmeticError):
                raise InvalidError(f"{name} does not have its format") from None
        return built, values


def _typed(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    if isinstance(value, list):
        return [_typed(item, schema.get("items")) for item in value]
    if isinstance(value, Decimal) and "integer" in schema.get("type", ()) and value % 1 == 0:
        return int(value)
    forms = [each.get("format") for each in (schema, *schema.get("anyOf", ()))]
    convert = next((_FORMATS[form] for form in forms if form in _FORMATS), None)
    typed = convert(value) if convert and isinstance(value, str) else value
    if isinstance(typed, Decimal) and not typed.is_finite():
        raise ValueError
    return typed
