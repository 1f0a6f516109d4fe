"""A run as others may see it. The journal keeps real arguments, and every view here masks them."""

from decimal import Decimal

from msgspec.structs import asdict

from toolpost.basics.jsontext import Json
from toolpost.basics.messages import NO_USAGE, Usage
from toolpost.basics.money import plain
from toolpost.basics.redact import printable
from toolpost.machine import events as ev
from toolpost.machine.call_record import call_record, seconds_between, timestamp
from toolpost.machine.calls import PENDING, CallState
from toolpost.machine.conversation import Conversation
from toolpost.machine.events import ZERO
from toolpost.machine.state import RequestState, State

_TITLE_LENGTH = 120

# The event stream names kinds of event, where the journal tells their outcomes apart.
_EVENT_KINDS = {ev.Held: "admitted", ev.Vote: "decided", ev.Settled: "settled"}
_EVENT_KINDS |= {ev.Suspended: "doubted", ev.Cleared: "settled"}


def text_of(conversation: Conversation, text: str | None) -> str | None:
    return text and conversation.masker.known(text)


def pending_calls(state: State) -> list[CallState]:
    return [call for call in state.batch if call.status in PENDING]


# Runs


def usage_of(state: State) -> Usage:
    return sum((request.usage for request in state.requests), NO_USAGE)


def model_cost(state: State) -> tuple[Decimal | None, str]:
    """The amount is None if any of it is unknown, or if it is in more than one currency."""
    costs = [request.cost for request in state.requests]
    currencies = {request.currency for request in state.requests if request.cost}
    if len(currencies) > 1 or None in costs:
        return None, state.opened.currency
    return sum(filter(None, costs), ZERO), next(iter(currencies), state.opened.currency)


def tool_cost(state: State) -> Decimal:
    return sum((call.cost for call in state.calls.values()), ZERO)


def answer_of(state: State) -> str:
    """A turn that the provider paused is in several messages."""
    texts = []
    for message in reversed(state.messages):
        if message.role != "assistant":
            break
        texts.append(message.text)
    return "".join(reversed(texts))


def title_of(conversation: Conversation) -> str:
    """A run's line in a listing."""
    run = conversation.run
    if run.opened.direct:
        text = run.prompt.calls[0].name
    else:
        text = conversation.masker.known(run.prompt.text)
    return printable(" ".join(text[: _TITLE_LENGTH * 2].split())[:_TITLE_LENGTH])


def reason_of(conversation: Conversation, for_staff: bool = True) -> str | None:
    run = conversation.run
    if run.status in ("in_doubt", "waiting"):
        return text_of(conversation, _what_is_pending(run, for_staff))
    if run.cancelled and run.cancelled.by:
        return f"It was cancelled by {run.cancelled.by}."
    if run.cancelled:
        return "It was cancelled."
    if run.ended is None:
        return None
    if run.ended.cause == "context" and run.requests and run.requests[-1].error:
        return text_of(conversation, f"{run.ended.reason}\n{run.requests[-1].error}")
    return text_of(conversation, run.ended.reason)


def _what_is_pending(run: State, for_staff: bool) -> str:
    for call in run.batch:
        if call.status == "in_doubt":
            doubt = f"Nobody knows whether {call.tool} ({call.id}) happened."
            return f"{doubt} {call.note}" if for_staff else doubt
    sentences = []
    for status, words in (
        ("waiting", "A person must confirm {}."),
        ("deferred", "The outcome of {} is still to come."),
    ):
        calls = [f"{call.tool} ({call.id})" for call in run.batch if call.status == status]
        if calls:
            sentences.append(words.format(", ".join(calls)))
    return " ".join(sentences)


def request_record(conversation: Conversation, request: RequestState) -> Json:
    return {
        "model": request.model,
        "time": timestamp(request.started),
        "seconds": seconds_between(request.started, request.finished),
        "text": request.message and text_of(conversation, request.message.text),
        "error": text_of(conversation, request.error),
        "usage": asdict(request.usage),
        "cost": _amount(request.cost),
        "currency": request.currency,
        "summary": request.summary,
    }


def _amount(value: Decimal | None) -> str | None:
    return None if value is None else plain(value)


def _answer(conversation: Conversation) -> str | None:
    run = conversation.run
    return text_of(conversation, answer_of(run)) if run.status == "done" else None


def run_record(conversation: Conversation) -> Json:
    """The JSON of `show --json` and of the service."""
    run = conversation.run
    cost, currency = model_cost(run)
    return {
        "id": run.id,
        "agent": run.opened.agent,
        "principal": run.opened.principal,
        "tenant": run.opened.tenant,
        "status": run.status,
        "reason": reason_of(conversation),
        "prompt": text_of(conversation, run.prompt.text),
        "text": _answer(conversation),
        "after": run.opened.after and run.opened.after[0],
        "conversation": run.opened.name,
        "created": timestamp(run.opened.at),
        "updated": timestamp(run.updated),
        "pending": [call_record(conversation, call) for call in pending_calls(run)],
        "calls": [call_record(conversation, call) for call in run.calls.values()],
        "requests": [request_record(conversation, request) for request in run.requests],
        "usage": asdict(usage_of(run)),
        "cost": {
            "model": _amount(cost),
            "model_currency": currency,
            "tools": plain(tool_cost(run)),
            "tools_currency": run.opened.currency,
        },
    }


def offer_record(conversation: Conversation) -> Json:
    """The instructions and the tools that a run was offered."""
    run = conversation.run
    tools = [
        {"name": name, "effect": offer.effect, "description": offer.spec.description}
        | {"schema": offer.spec.schema}
        for name, offer in run.toolset.offers.items()
    ]
    return {"instructions": text_of(conversation, run.instructions), "tools": tools}


def timeline(state: State, record: Json) -> list[Json]:
    """Each model request with the calls that it made. A call from outside has no request."""
    calls: dict[int, list[Json]] = {}
    for call, shown in zip(state.calls.values(), record["calls"], strict=True):
        calls.setdefault(call.request, []).append(shown)
    rounds = [
        {"request": request, "calls": calls.get(number, [])}
        for number, request in enumerate(record["requests"])
    ]
    return rounds or [{"request": None, "calls": record["calls"]}]


def event_record(conversation: Conversation, event: ev.Event) -> Json:
    """One event, for a run that has been folded up to and including it."""
    run = conversation.run
    record: Json = {"type": _kind_of(event), "time": timestamp(event.at), "status": run.status}
    if isinstance(event, ev.CallEvent):
        record["call"] = call_record(conversation, run.calls[event.call])
    elif isinstance(event, ev.Replied | ev.Unanswered):
        record["request"] = request_record(conversation, run.requests[event.request])
    elif isinstance(event, ev.Ended):
        record |= {"reason": text_of(conversation, event.reason), "text": _answer(conversation)}
    return record


def _kind_of(event: ev.Event) -> str:
    for family, kind in _EVENT_KINDS.items():
        if isinstance(event, family):
            return kind
    if isinstance(event, ev.Result | ev.Contradicted):
        return "finished"
    return type(event).__name__.lower()
