"""What docs/architecture.md shows is what the code does."""

import json
import re
from typing import get_args

from support.system import ROOT
from toolpost.machine.calls.transitions import TRANSITIONS, CallStatus

PAGE = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")


def test_the_diagram_and_its_table_are_the_transitions():
    drawn = {}
    for before, after, events in re.findall(r"(\w+) --> (\w+): (.+)", PAGE):
        drawn |= {(before, event): after for event in events.split(", ")}
    for event, cell in re.findall(r"(?m)^\| `([A-Z]\w+)` \| ([a-z_, ]+) \|", PAGE):
        statuses = get_args(CallStatus) if cell == "any" else cell.split(", ")
        drawn |= {(status, event): status for status in statuses}
    assert drawn == {(old, kind.__name__): new for (old, kind), new in TRANSITIONS.items()}


def test_the_annotated_journal_is_what_its_program_prints(capsys):
    (program,) = re.findall(r"(?s)```python\n(.*?)```", PAGE)
    exec(program, {})
    printed = [line.split(" ", 1) for line in capsys.readouterr().out.splitlines()]
    annotated = re.findall(r"(?m)^\| (\d+) \| `(\w+)` \|", PAGE)
    assert annotated == [(number, json.loads(body)["type"]) for number, body in printed]
