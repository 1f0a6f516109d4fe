import enum
import functools
import importlib
import sqlite3
import sys
import uuid
from functools import partial
from pathlib import Path
from typing import Annotated

import pytest
from pydantic import AliasChoices, Field
from typing_extensions import Doc

from toolpost import Context, UsageError, tool
from toolpost.tools.results.render import render
from toolpost.tools.schema.canonical_values import canonical, fill_defaults
from toolpost.tools.schema.signature import FunctionSignature


class Region(enum.Enum):
    NORTH = "north"


def orders(database: sqlite3.Connection, status: str, tenant: str, region: Region = None):
    """List orders.

    Args:
        status: Open or closed.
        tenant: Whose they are.

    Returns:
        Their numbers.
    """
    return f"{database} {status} {tenant}"


def logged(function):
    @functools.wraps(function)
    def wrapper(*arguments, **keywords):
        return function(*arguments, **keywords)

    return wrapper


BOUND = partial(orders, "db", tenant="acme", region=Region.NORTH)


@pytest.mark.parametrize(
    "function",
    [
        BOUND,
        partial(orders, database="db", tenant="acme", region=object()),
        partial(logged(partial(orders, "db", tenant="acme")), region=None),
        functools.update_wrapper(partial(BOUND), orders),
        logged(BOUND),
    ],
)
def test_what_a_partial_binds_is_neither_shown_nor_overridable(use, function):
    declared = tool(effect="read", name="orders")(function)
    assert declared.schema["properties"] == {
        "status": {"type": "string", "description": "Open or closed."}
    }
    assert declared.description == "List orders.\n\nReturns:\n    Their numbers."
    assert use(declared, {"status": "open", "tenant": "other"}).status == "refused"
    call = use(declared, {"status": "open"})
    assert (call.result, call.arguments) == ("db open acme", {"status": "open"})


def test_a_callable_object_is_described_by_its_call_or_else_its_class(use):
    class Undocumented:
        """Count stock."""

        def __call__(self, sku: str): ...

    class Documented(Undocumented):
        """Holds a connection."""

        async def __call__(self, region: "Region"):
            """Count a region.

            :param region: Where.
            """
            return region.name

    assert FunctionSignature(Undocumented(), {}).description == "Count stock."
    declared = tool(effect="read", name="count")(Documented())
    assert declared.description == "Count a region."
    assert declared.schema["properties"]["region"]["description"] == "Where."
    assert use(declared, {"region": "north"}).result == "NORTH"


def test_a_field_outranks_annotated_text_which_outranks_the_docstring():
    def find(
        a: Annotated[str, "no", Field(description="A")],
        b: Annotated[int, Field(gt=0), "B"],
        c: Annotated[str, "C"] | None,
        d: Annotated[str, Doc("D")],
    ):
        """Find.

        Args:
            b: no
        """

    properties = FunctionSignature(find, {}).schema["properties"]
    assert [part["description"] for part in properties.values()] == ["A", "B", "C", "D"]


@pytest.mark.parametrize(
    "naming",
    [{"alias": "from"}, {"validation_alias": "from"}, {"validation_alias": AliasChoices("from")}],
)
def test_the_model_sees_and_sends_an_alias(use, naming):
    @tool(effect="read")
    def mail(sender: Annotated[str, Field(**naming)]):
        """Find mail.

        Args:
            sender: Who wrote.
        """
        return sender

    assert mail.schema["properties"] == {"from": {"type": "string", "description": "Who wrote."}}
    call = use(mail, {"from": "ana"})
    assert (call.result, call.arguments) == ("ana", {"from": "ana"})
    assert use(mail, {"sender": "ana"}).status == "refused"


def test_a_generated_default_behind_an_alias_is_told_from_a_given_value():
    def send(key: Annotated[str, Field(alias="id", default_factory=lambda: uuid.uuid4().hex)]): ...

    signature, given = FunctionSignature(send, {}), {}
    built, values = signature.build(given)
    assert canonical(built, given) == {}
    assert fill_defaults(built, given) and given == {"id": values["key"]}
    assert canonical(built, given) == {"key": values["key"]}


def test_an_alias_may_not_take_another_parameters_name():
    def clash(a: Annotated[str, Field(alias="b")], b: str): ...

    with pytest.raises(UsageError, match="same name or alias"):
        tool(effect="read")(clash)


@pytest.fixture
def declared_with(monkeypatch, tmp_path):
    """The signature of a function whose module imports its types only for type checkers."""
    monkeypatch.syspath_prepend(tmp_path)
    Path("guarded").mkdir()
    Path("guarded/types.py").write_text(
        "import pydantic\nclass Public(pydantic.BaseModel):\n    id: int"
    )

    def declared_with(signature):
        Path("guarded/app.py").write_text(
            "from __future__ import annotations\n"
            "import typing\n"
            "if typing.TYPE_CHECKING:\n"
            "    import decimal, toolpost\n"
            "    from absent import Shop\n"
            "    from toolpost import Context\n"
            "    from .types import Missing, Public as Shown\n"
            f"def function{signature}: ..."
        )
        return FunctionSignature(importlib.import_module("guarded.app").function, {})

    yield declared_with
    for name in ("guarded", "guarded.app", "guarded.types"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    "context",
    ["Context", "Context[Shop]", "Context[Shop] | None", "typing.Optional[toolpost.Context[Shop]]"],
)
def test_imports_for_type_checkers_are_followed(declared_with, context):
    signature = declared_with(f"(ctx: {context}, amount: decimal.Decimal) -> list[Shown]")
    assert list(signature.schema["properties"]) == ["amount"]
    assert isinstance(signature.bind(Context())[1]["ctx"], Context)
    assert render([{"id": 1, "salary": 9}], signature.returns)[0] == '[{"id":1}]'


@pytest.mark.parametrize("name", ["Shop", "Missing", "Nowhere"])
def test_a_return_type_that_cannot_be_resolved_stops_the_declaration(declared_with, name):
    with pytest.raises(UsageError, match=name):
        declared_with(f"() -> list[{name}]")
