"""One run, folded from its events."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Literal

from toolpost.basics.json_text import loads
from toolpost.basics.messages import UNKNOWN_USAGE, Message, ToolResult, Usage, text_message
from toolpost.basics.redact import strings_in
from toolpost.machine import events as ev
from toolpost.machine.access import Principal
from toolpost.machine.calls.transitions import OPEN, CallState, advance
from toolpost.machine.events import ZERO
from toolpost.machine.toolset import UNDO_PREFIX, OfferedTool, Toolset

RunStatus = Literal["running", "waiting", "in_doubt", "done", "stopped", "failed", "cancelled"]

UNFINISHED = ("running", "waiting", "in_doubt")

# Only a driver writes these, so the time between them is time that the run was being advanced.
_DRIVER_EVENTS = {ev.Requested, ev.Replied, ev.Unanswered, ev.Started, ev.Paused, ev.Ended}
_CUT_SHORT = ("length", "refusal", "unknown")


@dataclass(slots=True)
class RequestState:
    model: str
    started: float
    currency: str
    summary: bool = False
    finished: float | None = None
    usage: Usage = UNKNOWN_USAGE
    cost: Decimal | None = None
    error: str | None = None
    message: Message | None = None


class RunState:
    def __init__(self, id: str, opened: ev.Opened, toolset: Toolset) -> None:
        self.id = id
        self.opened = opened
        self.toolset = toolset
        self.head = 1  # how many events are folded in
        self.updated = opened.at
        self._principal: Principal | None = None
        self.scopes = opened.scopes
        self.attributes = opened.attributes
        self.limits = opened.limits
        self.trace = opened.trace
        self.instructions = opened.instructions
        self.budgets: tuple[ev.QuotaCharge, ...] = ()
        self.ended: ev.Ended | None = None
        self.cancelled: ev.Cancelled | None = None
        self.was_reopened = False  # after it had failed or stopped
        self.is_superseded = False
        self.was_cut_off = False  # a driver has left it in the middle of a round
        self.awaits_reconcile = False  # a restore put a call in doubt, and no driver has looked

        self.messages = list(opened.messages)
        self.requests: list[RequestState] = []
        self.calls: dict[str, CallState] = {}
        self.batch: list[CallState] = []  # the calls of the latest reply, until all have results
        self._apart: list[CallState] = []  # steps, undos, and calls that were to be undone
        self.ending: ev.Ending | Literal["reopened"] | None = None  # of a reply not yet dealt with
        self.detail = ""  # why it ended so
        self.found = dict.fromkeys(opened.found)  # deferred tools, in the order of their finding
        self.tools_dropped = 0  # of those, to make room
        self.hidden: set[str] = set()  # the values of sensitive arguments

        self.forgotten = 0  # how many messages are sent without their reasoning
        self.compaction: ev.Compacted | None = None
        self.compacted_at = 0  # how many messages it replaces
        self.overflows = 0  # since the last reply
        self.unhandled_overflows = 0  # since the last compaction

        self.rounds = 0
        self.replies = 0
        self.corrections = 0
        self.calls_made = 0
        self.tokens = 0
        self.spent = ZERO
        self.unmetered = False  # a reply came with no usage
        self.place = 0  # of the model that was last asked
        self.elapsed = 0.0
        self.clock = opened.at

        if opened.news:
            self.messages.insert(-1, text_message("user", opened.news))
        if opened.direct:
            self._open_calls(opened.messages[-1], -1, opened.at, coerce=False)
        elif toolset.sensitive:
            self._hide_imported()

    @property
    def principal(self) -> Principal:
        """With the scopes and attributes of the latest resume that brought any."""
        if self._principal is None:
            id, tenant = self.opened.principal, self.opened.tenant
            self._principal = Principal(id, self.scopes, tenant, self.attributes)
        return self._principal

    @property
    def turn(self) -> str:
        """Direct calls that share a turn count as calls of one run."""
        return self.opened.turn or self.id

    @property
    def repeat_scope(self) -> str:
        """The calls that share it are compared for repeats."""
        return self.opened.repeat_scope or self.opened.conversation

    @property
    def prompt(self) -> Message:
        return self.opened.messages[-1]

    @property
    def first_call(self) -> CallState:
        """Of a direct run, the call from outside. Any others are its steps and undos."""
        return next(iter(self.calls.values()))

    @property
    def open_calls(self) -> list[CallState]:
        """The latest reply's, and then any that belong to no reply, such as steps."""
        calls = [call for call in self.batch if call.status in OPEN]
        if self._apart:
            calls += [call for call in self._apart if call.status in OPEN and call not in calls]
        return calls

    @property
    def being_undone(self) -> list[CallState]:
        """Steps come before their actions."""
        if not self._apart:
            return []
        return [call for call in reversed(self._apart) if call.is_being_undone]

    @property
    def is_undoing(self) -> bool:
        """No limit of the run's stops that."""
        for call in (*self.batch, *self._apart):
            if call.is_being_undone or (call.abort and call.status == "running"):
                return True
        return False

    @property
    def status(self) -> RunStatus:
        calls = self.open_calls
        if not (calls or self._apart or self.cancelled):
            return self.ended.status if self.ended else "running"
        statuses = {call.status for call in calls}
        if "in_doubt" in statuses:
            return "in_doubt"
        is_busy = bool(self.being_undone) or any(
            call.awaits_receipt or (call.is_action and call.status == "running") for call in calls
        )
        if self.cancelled and not is_busy:
            return "cancelled"
        if "deferred" in statuses:
            return "waiting"
        if self.ended and not is_busy:
            return self.ended.status
        if "waiting" in statuses or any(call.halted_at is not None for call in calls):
            return "waiting"
        return "running"

    def apply(self, event: ev.Event) -> None:
        if isinstance(event, ev.CallEvent):
            self._advance_call(event)
        else:
            self._advance_run(event)
        self.head += 1
        self.updated = event.at
        if type(event) in _DRIVER_EVENTS:
            self.elapsed += max(0, event.at - self.clock)
            self.clock = event.at

    def _advance_run(self, event: ev.Event) -> None:
        match event:
            case ev.Requested():
                self._open_request(event)
            case ev.Replied() | ev.Unanswered() if self.requests[event.request].finished is None:
                self._close_request(event)
            case ev.Ended():
                self.ended = event
            case ev.Resumed():
                self._resume(event)
            case ev.Prepared():
                self.budgets = event.budgets
                if self.instructions is None:
                    self.instructions = event.instructions
            case ev.Noted():
                self.messages.append(text_message("user", event.text))
                self.corrections += 1
                self.ending = None
            case ev.Overflowed():
                self.overflows += 1
                self.unhandled_overflows += 1
                self._keep_found((), self.toolset.tokens_of(self.found) / 2)
            case ev.Compacted():
                self.compaction, self.compacted_at = event, len(self.messages)
                self.unhandled_overflows = self.forgotten = 0
            case ev.Superseded():
                self.is_superseded = True
            case ev.Paused():
                self.awaits_reconcile = False
            case ev.Cancelled():
                self.cancelled = event

    def _resume(self, event: ev.Resumed) -> None:
        has_open_request = bool(self.requests) and self.requests[-1].finished is None
        self.was_cut_off |= has_open_request or any(call.status == "queued" for call in self.batch)
        self.clock = event.at
        self.limits = event.limits or self.limits
        self.trace = event.trace or self.trace
        if event.scopes is not None:
            self.scopes = event.scopes
            self._principal = None
        if event.attributes is not None:
            self.attributes = event.attributes
        if self.ended:
            self.ended, self.was_reopened = None, True
            self.place = self.corrections = self.overflows = self.unhandled_overflows = 0
            if self.ending in _CUT_SHORT:
                self.ending = "reopened"

    def _open_request(self, event: ev.Requested) -> None:
        request = RequestState(event.model, event.at, self.opened.currency, event.summary)
        self.requests.append(request)
        self.place, self.ending = event.place, None
        if not event.summary:
            self.rounds += 1

    def _close_request(self, event: ev.Replied | ev.Unanswered) -> None:
        request = self.requests[event.request]
        request.finished, request.usage, request.currency = event.at, event.usage, event.currency
        if isinstance(event, ev.Unanswered):
            self._take_failure(request, event)
        else:
            self._take_reply(request, event)

    def _take_failure(self, request: RequestState, event: ev.Unanswered) -> None:
        request.error = event.error
        if event.usage.total_tokens == 0:
            request.cost = ZERO
        if not request.summary:
            self.rounds -= 1
        if event.forget:
            self.forgotten = len(self.messages)

    def _take_reply(self, request: RequestState, event: ev.Replied) -> None:
        request.cost, request.message = event.cost, event.message
        self.tokens += event.usage.total_tokens or 0
        self.spent += event.cost or ZERO
        self.unmetered |= event.usage.total_tokens is None
        if request.summary:
            return
        self.replies += 1
        self.overflows = 0
        self.messages.append(event.message)
        self._open_calls(event.message, event.request, event.at, event.coerce)
        self.ending, self.detail = event.ending, event.detail

    def _open_calls(self, message: Message, request: int, at: float, coerce: bool) -> None:
        self.batch = []
        for position, made in enumerate(message.calls, 1):
            id = f"call_{self.id.removeprefix('run_')}_{self.replies}_{position}"
            offer = self.toolset.offers.get(made.name)
            sensitive = offer.sensitive if offer else self.toolset.sensitive
            call = CallState(
                id, made.id, made.name, made.arguments, offer, request, at, sensitive, coerce
            )
            self.batch.append(call)
            self.calls[id] = call
            self._hide(call.given, sensitive)
        self.calls_made += len(self.batch)
        self.ending = "calls"

    def _advance_call(self, event: ev.CallEvent) -> None:
        call = self.calls[event.call]
        cost_before = call.cost
        advance(call, event, self.limits.approval_seconds)
        self.spent += call.cost - cost_before
        if isinstance(event, ev.Admitted | ev.Held | ev.Edited):
            self._hide(call.arguments, call.sensitive)
        if isinstance(event, ev.Suspended | ev.Doubted) and call.doubt == "restored":
            self.awaits_reconcile = True
        if isinstance(event, ev.Found):
            self.found |= dict.fromkeys(event.tools)
            self._keep_found(event.tools, (self.limits.context_tokens or math.inf) / 3)
        if isinstance(event, ev.Stepped):
            self._open_step(call, event)
        if isinstance(event, ev.UndoAsked):
            self._open_undo(call, event)
        if isinstance(event, ev.Skipped) and call.parent is None:
            self.calls_made -= 1
        if isinstance(event, ev.Result) and call in self.batch:
            self._close_batch()

    def _keep_found(self, newest: Iterable[str], tokens: float) -> None:
        """The earliest found make way. They can still be called, and found again."""
        wanted = list(dict.fromkeys([*newest, *reversed(self.found)]))
        kept = self.toolset.fitting(wanted, tokens)
        self.tools_dropped += len(self.found) - len(kept)
        self.found = {name: None for name in self.found if name in kept}

    def _open_step(self, action: CallState, event: ev.Stepped) -> None:
        offers = action.offer.steps if action.offer else ()
        offer = next((each for each in offers if each.spec.name == event.tool), None)
        id = f"{action.id}_s{len(action.steps) + 1}"
        step = CallState(id, id, event.tool, event.arguments, offer, action.request, event.at)
        step.sensitive = offer.sensitive if offer else ()
        self._hide(step.given, step.sensitive)
        action.steps.append(self._beneath(action, step))

    def _open_undo(self, call: CallState, event: ev.UndoAsked) -> None:
        self._apart = [*(each for each in self._apart if each is not call), call]
        if call.is_action or call.offer is None:
            return
        id, name = f"{call.id}_u{len(call.undos) + 1}", UNDO_PREFIX + call.tool
        offer = OfferedTool(call.offer.spec, "write", sensitive=call.offer.sensitive)
        undo = CallState(id, id, name, call.given, offer, call.request, event.at, call.sensitive)
        undo.coerce, undo.is_undo = call.coerce, True
        undo.values = call.values and ev.Values(source=call.values.source)  # the same defaults
        call.undos.append(self._beneath(call, undo))

    def _beneath(self, parent: CallState, call: CallState) -> CallState:
        call.parent, call.approver = parent, parent.approver
        self.calls[call.id] = call
        self._apart.append(call)
        return call

    def _close_batch(self) -> None:
        if any(call.status in OPEN for call in reversed(self.batch)):
            return
        self.messages.append(Message("tool", tuple(map(result_of, self.batch))))
        self.batch, self.ending = [], None

    def _hide(self, arguments: str, names: Iterable[str]) -> None:
        if names and isinstance(values := loads(arguments), dict):
            self.hidden.update(text for name in names for text in strings_in(values.get(name)))

    def _hide_imported(self) -> None:
        for message in self.opened.messages:
            for made in message.calls:
                offer = self.toolset.offers.get(made.name)
                try:
                    self._hide(made.arguments, offer.sensitive if offer else ())
                except (ValueError, RecursionError):  # a history from elsewhere can hold anything
                    continue


def result_of(call: CallState) -> ToolResult:
    """What the model is sent."""
    text = call.result or ""
    if call.edit:
        text = f"A person changed the arguments to {call.arguments}\n{text}"
    return ToolResult(call.label, text, call.attachments, call.status != "done", call.found)


def fold(id: str, opened: ev.Opened, toolset: Toolset, events: Iterable[ev.Event]) -> RunState:
    state = RunState(id, opened, toolset)
    for event in events:
        state.apply(event)
    return state
