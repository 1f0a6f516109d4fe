"""What a model's reply amounts to, before it is journaled."""

from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from toolpost.basics.json_text import (
    StrictError,
    TooDeepError,
    digest,
    holds_more_values,
    loads_strict,
)
from toolpost.basics.messages import Message, Part, Reply, ToolCall
from toolpost.machine.events import Ending
from toolpost.machine.limits import Limits
from toolpost.protocols.decode_reply import CALL_AS_PROSE
from toolpost.protocols.responses.decode_reply import UNOFFERED_CALL


class Flaw(NamedTuple):
    ending: Ending
    detail: str


def examine_reply(
    reply: Reply, limits: Limits, tools: Collection[str], seed: str, coerce: bool = False
) -> tuple[Message, Ending, str]:
    """The message as it is kept, how it ended, and why.

    Every call gets a distinct id and well-formed arguments. `seed` makes the ids repeatable.
    """
    ending, detail = _ending_of(reply, tools)
    parts: list[Part] = []
    labels = {""}
    for part in reply.message.parts:
        if isinstance(part, ToolCall):
            part = _tidied(part, coerce)
            if part.id in labels:
                part = replace(part, id=f"call_{digest(seed, len(parts))[:24]}")
            labels.add(part.id)
            if flaw := find_flaw(part, limits):
                part = replace(part, arguments="{}")  # providers refuse the text in a history
                if ending == "calls" or (ending == "broken" and flaw.ending == "oversized"):
                    ending, detail = flaw
        parts.append(part)
    return replace(reply.message, parts=tuple(parts)), ending, detail


def _ending_of(reply: Reply, tools: Collection[str]) -> tuple[Ending, str]:
    if reply.stop == "refusal":
        return "refusal", reply.refusal
    if reply.stop == "unknown":
        return "unknown", f"its stop reason is {reply.raw_stop!r}"
    if reply.stop != "end":
        return reply.stop, ""
    text = reply.message.text
    if CALL_AS_PROSE in reply.quirks and any(name in text for name in tools):
        return "prose", ""
    if UNOFFERED_CALL in reply.quirks:
        return "end", f"The reply held {UNOFFERED_CALL}. It was not run."
    if not text.strip():
        return "empty", ""
    return "end", ""


def _tidied(call: ToolCall, coerce: bool) -> ToolCall:
    """No tool's name has spaces. With `coerce`, arguments may come as a string of JSON."""
    if call.name != call.name.strip() and call.name.strip():
        call = replace(call, name=call.name.strip())
    if coerce and call.arguments.lstrip().startswith('"'):
        with suppress(StrictError):
            call = replace(call, arguments=loads_strict(call.arguments))
    return call


def find_flaw(call: ToolCall, limits: Limits) -> Flaw | None:
    name = call.name[:64]
    data, most = call.arguments.encode(), limits.argument_values
    if len(data) > limits.argument_bytes:
        return Flaw("oversized", f"those of {name} are larger than {limits.argument_bytes} bytes")
    if holds_more_values(data, most):
        return Flaw("oversized", f"those of {name} hold more than {most} values")
    try:
        arguments = loads_strict(call.arguments, limits.argument_depth)
    except TooDeepError:
        return Flaw("oversized", f"those of {name} nest deeper than {limits.argument_depth} levels")
    except StrictError as error:
        return Flaw("broken", f"the arguments of {name} are not strict JSON, since {error}")
    if not isinstance(arguments, dict):
        return Flaw("broken", f"the arguments of {name} are not a JSON object")
    return None
