"""A run as others may see it. The journal keeps real arguments, and every view here masks them."""

from decimal import Decimal

from msgspec.structs import asdict

from toolpost.basics.json_text import Json
from toolpost.basics.messages import NO_USAGE, Usage
from toolpost.basics.money import format_amount
from toolpost.basics.redact import printable
from toolpost.machine import events as ev
from toolpost.machine.calls.actions import is_partly_done
from toolpost.machine.calls.record import call_record, seconds_between, timestamp
from toolpost.machine.calls.transitions import PENDING, CallState
from toolpost.machine.events import ZERO
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RequestState, RunState

_TITLE_LENGTH = 120

# The event stream names kinds of event, where the journal tells their outcomes apart.
_EVENT_KINDS = {ev.Held: "admitted", ev.Vote: "decided", ev.Settled: "settled"}
_EVENT_KINDS |= {ev.Suspended: "doubted", ev.Cleared: "settled"}


def text_of(loaded: LoadedRun, text: str | None) -> str | None:
    return text and loaded.masker.known(text)


def pending_calls(state: RunState) -> list[CallState]:
    return [call for call in state.open_calls if call.status in PENDING]


# Runs


def usage_of(state: RunState) -> Usage:
    return sum((request.usage for request in state.requests), NO_USAGE)


def model_cost(state: RunState) -> tuple[Decimal | None, str]:
    """The amount is None if any of it is unknown, or if it is in more than one currency."""
    costs = [request.cost for request in state.requests]
    currencies = {request.currency for request in state.requests if request.cost}
    if len(currencies) > 1 or None in costs:
        return None, state.opened.currency
    return sum(filter(None, costs), ZERO), next(iter(currencies), state.opened.currency)


def tool_cost(state: RunState) -> Decimal:
    return sum((call.cost for call in state.calls.values()), ZERO)


def answer_of(state: RunState) -> str:
    """A turn that the provider paused is in several messages."""
    texts = []
    for message in reversed(state.messages):
        if message.role != "assistant":
            break
        texts.append(message.text)
    return "".join(reversed(texts))


def title_of(loaded: LoadedRun) -> str:
    """A run's line in a listing."""
    run = loaded.run
    prompt = run.prompt
    text = prompt.calls[0].name if run.opened.direct else loaded.masker.known(prompt.text)
    return printable(" ".join(text[: _TITLE_LENGTH * 2].split())[:_TITLE_LENGTH])


def reason_of(loaded: LoadedRun, for_staff: bool = True) -> str | None:
    run = loaded.run
    if run.status in ("in_doubt", "waiting"):
        return text_of(loaded, _what_is_pending(run, for_staff))
    if run.status == "running" and run.is_undoing:
        return None
    if run.cancelled and run.cancelled.by:
        return f"It was cancelled by {run.cancelled.by}."
    if run.cancelled:
        return "It was cancelled."
    if run.ended is None:
        return None
    if run.ended.cause == "context" and run.requests and run.requests[-1].error:
        return text_of(loaded, f"{run.ended.reason}\n{run.requests[-1].error}")
    return text_of(loaded, run.ended.reason)


def _what_is_pending(run: RunState, for_staff: bool) -> str:
    for call in run.open_calls:
        if call.status == "in_doubt":
            doubt = f"Nobody knows whether {call.tool} ({call.id}) happened."
            return f"{doubt} {call.note}" if for_staff else doubt
    sentences = []
    for status, words in (
        ("waiting", "A person must confirm {}."),
        ("deferred", "The outcome of {} is still to come."),
    ):
        calls = [f"{call.tool} ({call.id})" for call in run.open_calls if call.status == status]
        if calls:
            sentences.append(words.format(", ".join(calls)))
    if halted := [call.tool for call in run.open_calls if call.halted_at is not None]:
        sentences.append(f"{', '.join(halted)} is switched off for now.")
    return " ".join(sentences)


def request_record(loaded: LoadedRun, request: RequestState) -> Json:
    return {
        "model": request.model,
        "time": timestamp(request.started),
        "seconds": seconds_between(request.started, request.finished),
        "text": request.message and text_of(loaded, request.message.text),
        "error": text_of(loaded, request.error),
        "usage": _counts(request.usage),
        "cost": _amount(request.cost),
        "currency": request.currency,
        "summary": request.summary,
    }


def _counts(usage: Usage) -> Json:
    return {name: count for name, count in asdict(usage).items() if name != "tier"}


def _amount(value: Decimal | None) -> str | None:
    return None if value is None else format_amount(value)


def _answer(loaded: LoadedRun) -> str | None:
    run = loaded.run
    return text_of(loaded, answer_of(run)) if run.status == "done" else None


def run_record(loaded: LoadedRun) -> Json:
    """The JSON of `show --json` and of the service."""
    run = loaded.run
    cost, currency = model_cost(run)
    return {
        "id": run.id,
        "agent": run.opened.agent,
        "principal": run.opened.principal,
        "tenant": run.opened.tenant,
        "status": run.status,
        "reason": reason_of(loaded),
        "partly_done": is_partly_done(run),
        "prompt": text_of(loaded, run.prompt.text),
        "text": _answer(loaded),
        "after": run.opened.after and run.opened.after[0],
        "conversation": run.opened.name,
        "created": timestamp(run.opened.at),
        "updated": timestamp(run.updated),
        "pending": [call_record(loaded, call) for call in pending_calls(run)],
        "calls": [call_record(loaded, call) for call in run.calls.values()],
        "requests": [request_record(loaded, request) for request in run.requests],
        "usage": _counts(usage_of(run)),
        "cost": {
            "model": _amount(cost),
            "model_currency": currency,
            "tools": format_amount(tool_cost(run)),
            "tools_currency": run.opened.currency,
        },
    }


def offer_record(loaded: LoadedRun) -> Json:
    """The instructions and the tools that a run was offered."""
    run = loaded.run
    tools = [
        {"name": name, "effect": offer.effect, "description": offer.spec.description}
        | {"schema": offer.spec.schema}
        for name, offer in run.toolset.offers.items()
    ]
    return {"instructions": text_of(loaded, run.instructions), "tools": tools}


def timeline(state: RunState, record: Json) -> list[Json]:
    """Each model request with the calls that it made. A call from outside has no request."""
    calls: dict[int, list[Json]] = {}
    for call, shown in zip(state.calls.values(), record["calls"], strict=True):
        calls.setdefault(call.request, []).append(shown)
    rounds = [
        {"request": request, "calls": calls.get(number, [])}
        for number, request in enumerate(record["requests"])
    ]
    return rounds or [{"request": None, "calls": record["calls"]}]


def event_record(loaded: LoadedRun, event: ev.Event) -> Json:
    """One event, for a run that has been folded up to and including it."""
    run = loaded.run
    record: Json = {"type": _kind_of(event), "time": timestamp(event.at), "status": run.status}
    if isinstance(event, ev.CallEvent):
        record["call"] = call_record(loaded, run.calls[event.call])
    elif isinstance(event, ev.Replied | ev.Unanswered):
        record["request"] = request_record(loaded, run.requests[event.request])
    elif isinstance(event, ev.Ended):
        record |= {"reason": text_of(loaded, event.reason), "text": _answer(loaded)}
    return record


def _kind_of(event: ev.Event) -> str:
    for family, kind in _EVENT_KINDS.items():
        if isinstance(event, family):
            return kind
    if isinstance(event, ev.Result | ev.Contradicted):
        return "finished"
    return type(event).__name__.lower()
