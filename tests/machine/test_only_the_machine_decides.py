"""Outside machine/, no code builds an event that changes the status of a call or a run."""

import ast
from pathlib import Path
from typing import get_args

import pytest

import toolpost
from toolpost.machine import events as ev

PACKAGE = Path(toolpost.__file__).parent
MODULE = ev.__name__

# What the runtime saw or did. Every other event is a decision, and so is any event that is added.
OBSERVATIONS = {"Opened", "Prepared", "Requested", "Replied", "Unanswered", "Paused"}
DECISIONS = {kind.__name__ for kind in get_args(ev.Event)} - OBSERVATIONS


def imported_names(tree):
    """The full name of each name that the module imports."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            names |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    return names


def parts_that_only_recognise(node):
    """Where a class can be named with no instance being made."""
    match node:
        case ast.Call(func=ast.Name(id="isinstance" | "issubclass"), args=[_, kinds]):
            return [kinds]
        case ast.MatchClass(cls=kind):
            return [kind]
        case ast.Compare(comparators=kinds):
            return kinds
        case ast.BinOp(op=ast.BitOr(), left=left, right=right):
            return [kind for kind in (left, right) if isinstance(kind, ast.Name | ast.Attribute)]
        case ast.Dict(keys=keys):
            return keys
        case ast.Tuple(elts=kinds) | ast.Set(elts=kinds):
            return [kind for kind in kinds if isinstance(kind, ast.Name | ast.Attribute)]
    return [getattr(node, "annotation", None), getattr(node, "returns", None)]


def decisions_made_in(source):
    """The lines that call a decision's class, or hand it to something that could."""
    tree = ast.parse(source)
    names = imported_names(tree)
    harmless = {
        inner
        for node in ast.walk(tree)
        for part in filter(None, parts_that_only_recognise(node))
        for inner in ast.walk(part)
    }
    lines = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute) and node not in harmless:
            first, dot, rest = ast.unparse(node).partition(".")
            module, _, name = f"{names.get(first, first)}{dot}{rest}".rpartition(".")
            if module == MODULE and name in DECISIONS:
                lines.append(node.lineno)
    return lines


def test_only_the_machine_constructs_an_event_that_changes_a_status():
    sources = {path: path.read_text("utf-8") for path in PACKAGE.rglob("*.py")}
    found = [
        f"{path.relative_to(PACKAGE)}:{line}"
        for path, source in sources.items()
        if not path.is_relative_to(PACKAGE / "machine")
        and "toolpost.machine" in source
        and "events" in source
        for line in decisions_made_in(source)
    ]
    assert found == []
    assert decisions_made_in(sources[PACKAGE / "machine" / "calls" / "admission.py"])


@pytest.mark.parametrize(
    "source",
    [
        "from toolpost.machine import events as ev; ev.Started(id)",
        "from toolpost.machine import events; kind = events.Ended",
        "from toolpost.machine.events import Approved as Yes; partial(Yes, by='me')",
        "import toolpost.machine.events as e; e.Cancelled()",
        "import toolpost.machine.events; toolpost.machine.events.Denied(id, '')",
    ],
)
def test_the_check_sees_a_decision_however_it_is_imported(source):
    assert decisions_made_in(source) == [1]
