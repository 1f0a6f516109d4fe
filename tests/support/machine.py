"""Runs made of plain values, for calling the machine directly."""

import json
from decimal import Decimal

from toolpost.basics.messages import Message, Text, ToolCall, ToolSpec, Usage, text_message
from toolpost.machine import events as ev
from toolpost.machine.limits import Limits
from toolpost.machine.state import RunState
from toolpost.machine.toolset import OfferedTool, Toolset

NOW = 1000.0
CALL = "call_a_1_1"  # the first call of a run's first reply
SECOND = "call_a_1_2"
VALUES = ev.Values(fingerprints=("fingerprint",))
REQUEST = ev.ApprovalRequest.__struct_fields__
USAGE = Usage(10, 5)


def offer(name, effect, **options):
    schema = {"properties": {"order": {}, "card": {}}}
    return OfferedTool(ToolSpec(name, f"About {name}.", schema), effect, **options)


TOOLS = Toolset(
    [
        offer("look", "read"),
        offer("scan", "read", parallel=True, asks=True, cost=Decimal(2)),
        offer("put", "idempotent"),
        offer("mail", "write"),
        offer("pay", "write", asks=True, cost=Decimal(3)),
        offer("save", "write", sensitive=("card",)),
    ],
    withheld=["pin"],
)


def opened(**changes):
    members = {
        "at": NOW,
        "agent": "desk",
        "principal": "ana",
        "scopes": ("orders",),
        "messages": (text_message("user", "Go"),),
        "toolset": TOOLS.digest,
        "limits": Limits(),
        "currency": "USD",
        "conversation": "run_a",
    }
    return ev.Opened(**members | changes)


def new_run(id="run_a", **changes):
    return RunState(id, opened(**changes), TOOLS)


def apply(state, *events, at=NOW):
    for event in events:
        state.apply(ev.with_time(event, at))
    return state


def tool_calls(*made):
    """Each is a tool's name, or a name and its arguments."""
    pairs = [(each, {"order": "A1"}) if isinstance(each, str) else each for each in made]
    return [ToolCall(f"id{n}", name, json.dumps(given)) for n, (name, given) in enumerate(pairs, 1)]


def exchange(state, *made, text="", ending=None, usage=USAGE, **members):
    """The events of one request and its reply."""
    parts = (*([Text(text)] if text else []), *tool_calls(*made))
    ending = ending or ("calls" if made else "end")
    message = Message("assistant", parts)
    return [ev.Requested("m"), ev.Replied(len(state.requests), message, ending, usage, **members)]


def reply(state, *made, at=NOW, **members):
    return apply(state, *exchange(state, *made, **members), at=at)


def direct_run(tool="pay", id="run_a", **changes):
    return new_run(
        id, messages=(Message("assistant", (*tool_calls(tool),)),), direct=True, **changes
    )


def held(call=CALL, values=VALUES, **members):
    asked = {name: members.pop(name) for name in REQUEST if name in members}
    members.setdefault("request", ev.ApprovalRequest(**asked))
    return ev.Held(call, values, **{"expires": NOW + 100} | members)


def way_to(status, call=CALL):
    """The shortest events that bring a queued call to this status."""
    started = [ev.Admitted(call, VALUES), ev.Started(call, "first", idempotency_key="key")]
    return {
        "queued": [],
        "waiting": [held(call)],
        "approved": [held(call), ev.Approved(call, "li")],
        "running": started,
        "deferred": [*started, ev.Deferred(call, NOW + 100)],
        "in_doubt": [*started, ev.Doubted(call, "It timed out.")],
        "done": [*started, ev.Returned(call, "paid")],
        "undone": [*started, ev.Returned(call, "paid"), ev.Undone(call)],
        "failed": [*started, ev.Failed(call, "no")],
        "refused": [ev.Refused(call, "refused")],
        "denied": [held(call), ev.Objected(call, "li"), ev.Denied(call, "denied")],
        "expired": [held(call), ev.Expired(call, "expired")],
        "skipped": [ev.Skipped(call, "skipped")],
    }[status]


def with_call(status="queued", tool="pay", *later, **changes):
    """A run, and the first call of its reply in this status."""
    state = reply(new_run(**changes), tool, *later)
    call = state.batch[0]
    return apply(state, *way_to(status, call.id)), call
