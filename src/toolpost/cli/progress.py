"""Showing a run on the terminal as it happens, and asking the person there."""

import sys
import time
from collections.abc import Generator
from contextlib import closing
from typing import Any, TextIO

from toolpost.basics.errors import ConflictError
from toolpost.basics.redact import printable
from toolpost.cli.terminal import COLOURS, ask, brief, complain, exact, say
from toolpost.machine.access import Access, Principal
from toolpost.machine.calls.record import Call
from toolpost.machine.visibility import call_actions
from toolpost.runtime.agent import Agent
from toolpost.runtime.results import Delta, Run, loaded_run_of


def watch(
    stream: Generator[Delta | Run[Any], None, None], calls_to: TextIO, quiet: bool = False
) -> Run[Any]:
    """The answer goes to standard output."""
    mid_line = False
    with closing(stream):
        for item in stream:
            if isinstance(item, Delta) and (quiet or item.kind == "reasoning"):
                continue
            if isinstance(item, Delta) and item.kind == "text":
                say(item.text, end="")
                mid_line = not item.text.endswith("\n")
                continue
            if mid_line:
                say()
            mid_line = False
            if isinstance(item, Run):
                return item
            _show(item, calls_to)
    raise AssertionError("a stream ends with its run")


def _show(delta: Delta, to: TextIO) -> None:
    call = delta.call
    if call is None:
        say("  (that reply was cut off, and is discarded)", "yellow", to=to)
    elif delta.kind == "call":
        say(f"  → {brief(call.tool, 64)} {brief(exact(call.arguments), 300)}", "cyan", to=to)
    elif delta.kind == "progress":
        say(f"  … {brief(delta.text)}", to=to)
    else:
        say(f"  ← {call.status}: {brief(delta.text)}", COLOURS.get(call.status), to=to)


def describe(call: Call, to: TextIO) -> None:
    """The approver's view: every argument, whole."""
    say(
        f"{call.tool} ({call.id}) is {call.status.replace('_', ' ')}",
        COLOURS.get(call.status),
        to=to,
        bold=True,
    )
    if call.summary:
        say(f"    {printable(call.summary)}", to=to, bold=True)
    for name, value in [*call.arguments.items(), *(call.bound or {}).items()]:
        say(f"    {printable(name)} = {exact(value)}", to=to)
    if call.note:
        say(f"    Note: {printable(call.note)}", "yellow", to=to)


def confirm_inline(agent: Agent[Any], run: Run[Any], by: Principal) -> bool:
    """Ask about each waiting call that this person may decide. Whether any is now decided."""
    state, decided = loaded_run_of(run).run, False
    for call in run.pending:
        actions = call_actions(Access.of_decider(by), state, state.calls[call.id], time.time())
        if "approve" not in actions:
            continue
        describe(call, sys.stderr)
        approves = _ask_for_decision()
        if approves is None:
            break
        try:
            if approves:
                agent.sync.approve(call.id, by=by)
            else:
                agent.sync.deny(
                    call.id, by=by, reason=ask("Reason, which the model is told (optional): ")
                )
        except ConflictError as error:
            complain(str(error))
        decided = True
    return decided


def _ask_for_decision() -> bool | None:
    """None is later."""
    answers = {"y": True, "yes": True, "n": False, "no": False, "l": None, "later": None, "": None}
    while True:
        answer = (ask("Approve? [y]es, [n]o, [l]ater: ") or "").lower()
        if answer in answers:
            return answers[answer]
