"""Each recorded reply, beside what another model replies to the same history.

The history is always the recorded one, so one early difference does not hide the later ones.
"""

import asyncio
import copy
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from msgspec.structs import replace

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, digest, loads_strict, to_text
from toolpost.basics.messages import NO_USAGE, Message, Reply, Usage, size_of, text_message
from toolpost.basics.money import format_amount
from toolpost.basics.redact import printable
from toolpost.client.model import Model, cost_of
from toolpost.client.prices import Price
from toolpost.client.retries import retry_wait
from toolpost.client.session import ModelSession
from toolpost.machine import events as ev
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun, without_reasoning
from toolpost.machine.replies import examine_reply
from toolpost.machine.state import RunState
from toolpost.protocols.errors import ProviderError
from toolpost.replay.recording import Recording, Source
from toolpost.runtime.call_check import arguments_of
from toolpost.runtime.config import AgentConfig, currency_of
from toolpost.runtime.dependencies import Dependencies
from toolpost.runtime.interrupts import Waiter
from toolpost.runtime.new_runs import full_instructions
from toolpost.runtime.steps.call_model import options_for
from toolpost.tools.execution import call_hook
from toolpost.tools.schema.canonical_values import canonical

_USABLE = ("end", "calls")


@dataclass(frozen=True, kw_only=True, repr=False)
class ReplyDifference:
    """A point at which the model would make other calls. Each has its tool and arguments."""

    run_id: str
    round: int
    writes_differ: bool
    was: list[Json]
    would_be: list[Json]
    why: str = ""  # none of the new reply's calls would run

    def __repr__(self) -> str:
        change = f"The model made {_listed(self.was)}, and would make {_listed(self.would_be)}."
        return printable(f"{change} {self.why}".strip() + f" [{self.run_id}, round {self.round}]")


def _listed(calls: list[Json]) -> str:
    return " and ".join(f"{c['tool']} {to_text(c['arguments'])}" for c in calls) or "no call"


@dataclass
class Spending:
    requests: int = 0
    usage: Usage = NO_USAGE
    costs: dict[str, Decimal] = field(default_factory=dict)  # by currency
    unpriced: int = 0

    def add(self, usage: Usage, cost: Decimal | None, currency: str) -> None:
        self.requests += 1
        self.usage += usage
        if cost is None:
            self.unpriced += 1
        else:
            self.costs[currency] = self.costs.get(currency, ev.ZERO) + cost

    def __str__(self) -> str:
        amounts = [f"{format_amount(cost)} {currency}" for currency, cost in self.costs.items()]
        if self.unpriced:
            amounts.append("unknown")
        return " + ".join(amounts) or "0"


@dataclass
class Comparison:
    differences: list[ReplyDifference] = field(default_factory=list)  # differing writes first
    recorded: Spending = field(default_factory=Spending)  # at the points that were compared
    replayed: Spending = field(default_factory=Spending)
    stopped: str | None = None  # why some points were not


class _Point(NamedTuple):
    recording: Recording
    head: int  # how many events came before the request
    reply: ev.Replied


class ModelReplay:
    def __init__(self, config: AgentConfig, model: Model, runs: Source, deps: Any = None) -> None:
        self._config, self._model, self._runs, self._deps = config, model, runs, deps

    async def estimate(self) -> Spending:
        """The recorded requests' tokens, at this model's price with no caching."""
        spending = Spending()
        for point in self._points():
            usage = self._expected_usage(point)
            spending.add(usage, await cost_of(self._model, usage), currency_of(self._model))
        return spending

    async def compare(
        self, max_cost: Decimal | None = None, progress: Callable[[int], None] = lambda done: None
    ) -> Comparison:
        """A failure ends it, and what was compared and paid for so far is kept."""
        found = Comparison()
        try:
            for point in self._points():
                await self._check_affordable(point, found.replayed, max_cost)
                await self._compare_at(point, found)
                progress(found.recorded.requests)
        except _StoppedError as error:
            found.stopped = self._config.masker()(str(error))
        found.differences.sort(key=lambda difference: not difference.writes_differ)
        return found

    def _points(self) -> Iterator[_Point]:
        for recording in self._runs:
            if recording.is_background:
                continue
            requests, heads = recording.final.requests, []
            for head, event in enumerate(recording.events, 1):
                if isinstance(event, ev.Requested):
                    heads.append(head)
                elif isinstance(event, ev.Replied) and not requests[event.request].summary:
                    yield _Point(recording, heads[event.request], event)

    def _expected_usage(self, point: _Point) -> Usage:
        usage = point.reply.usage
        if usage.input_tokens is not None and usage.output_tokens is not None:
            return Usage(usage.input_tokens, usage.output_tokens + usage.unlisted_tokens)
        state = point.recording.state_at(point.head)
        sent = size_of(self._conversation(state).sent()) + state.toolset.tokens
        return Usage(sent, size_of([point.reply.message]))

    async def _check_affordable(
        self, point: _Point, spent: Spending, max_cost: Decimal | None
    ) -> None:
        if max_cost is None:
            return
        expected = await cost_of(self._model, self._expected_usage(point))
        if expected is None or spent.unpriced:
            raise _StoppedError("The cost of a request is unknown, so the limit cannot be kept.")
        if sum(spent.costs.values(), expected) > max_cost:
            raise _StoppedError(
                f"The next request would pass the cost limit of {format_amount(max_cost)}."
            )

    async def _compare_at(self, point: _Point, found: Comparison) -> None:
        recording, recorded = point.recording, point.reply
        toolset = recording.toolset_today(self._config)
        state = recording.state_at(point.head, toolset)
        history = without_reasoning(self._conversation(state).history())
        messages = [text_message("system", await self._instructions(recording, state)), *history]
        reply = await self._ask(messages, state, found.replayed)
        found.recorded.add(recorded.usage, recorded.cost, recorded.currency)

        message, ending, detail = examine_reply(
            reply, state.limits, toolset.offers, state.id, self._model.coerce
        )
        replied = replace(recorded, message=message, ending=ending, coerce=self._model.coerce)
        other = recording.state_at(point.head, toolset)
        was, would_be = _calls_of(recorded, state), _calls_of(replied, other)
        (writes, reads), (new_writes, new_reads) = self._by_value(was), self._by_value(would_be)
        is_unusable = ending not in (*_USABLE, recorded.ending)
        if (writes, reads) == (new_writes, new_reads) and not is_unusable:
            return
        other.hidden |= state.hidden
        why = f"Its reply cannot be used: {detail or ending}." if is_unusable else ""
        difference = ReplyDifference(
            run_id=state.id,
            round=state.replies,
            writes_differ=writes != new_writes,
            was=[_shown(recording, other, call) for call in was],
            would_be=[_shown(recording, other, call) for call in would_be],
            why=recording.loaded(other).masker.known(self._config.masker()(why)),
        )
        found.differences.append(difference)

    def _conversation(self, state: RunState) -> LoadedRun:
        """With the earlier turns as they then were, back to the latest compaction."""
        turns: list[RunState] = []
        after = state.opened.after
        while after:
            run_id, head = after
            turns.append(self._runs.get(run_id).state_at(head))
            after = None if run_id == state.opened.base else turns[-1].opened.after
        return LoadedRun(state, turns[::-1])

    async def _instructions(self, recording: Recording, state: RunState) -> str:
        """Today's, unless the run was given its own."""
        config, app = self._config, Dependencies(self._config, Waiter(), self._deps)
        if state.opened.own_instructions:
            return state.instructions or ""
        if isinstance(config.instructions, str):
            return full_instructions(config, config.instructions, app.mask)
        loaded = recording.loaded(state)
        try:
            await app.open_deps(state.principal)
            text = await call_hook(config.instructions, state.principal, app.deps)
            return full_instructions(config, text or "", app.mask)
        except Exception as error:
            if state.opened.own_deps and not app.has_own_deps:
                return state.instructions or ""
            app.log_error(loaded, "Making the instructions raised", error)
            raise _StoppedError(f"Making the instructions for {state.id} raised.") from None
        finally:
            await app.close_deps(loaded)

    async def _ask(self, messages: list[Message], state: RunState, spent: Spending) -> Reply:
        model, failures = self._model, 0
        channel = ModelSession(model)
        while True:
            try:
                reply = await channel.ask(messages, options_for(state), lambda pieces: None)
                break
            except ProviderError as error:
                if channel.spent != NO_USAGE:
                    spent.add(
                        channel.spent, await cost_of(model, channel.spent), currency_of(model)
                    )
                if error.overflow:
                    return Reply(Message("assistant", ()), "unknown", "a full context")
                failures += 1
                wait = retry_wait(error, failures)
                if wait is None or failures > model.retries:
                    raise _StoppedError(channel.explain(error)) from None
            await asyncio.sleep(wait)
        spent.add(reply.usage, await cost_of(model, reply.usage), currency_of(model))
        return reply

    def _by_value(self, calls: list[CallState]) -> tuple[list[str], Counter[str]]:
        """The order of writes matters, and that of reads does not."""
        writes = [self._identity(call) for call in calls if call.has_effect]
        return writes, Counter(self._identity(call) for call in calls if not call.has_effect)

    def _identity(self, call: CallState) -> str:
        """As repeats are recognised: 5 is 5.0, and a default is the same given or left out."""
        try:
            tool = self._config.tools[call.tool]
            return digest(
                tool.name, arguments_of(tool, call, self._config.limits.argument_depth).forms()[0]
            )
        except Exception:  # a model can write anything, and validators can raise anything
            return digest(call.tool, canonical(loads_strict(call.given)))


class _StoppedError(Exception):
    """The comparison cannot go on."""


def model_named(config: AgentConfig, name: str, **settings: Any) -> Model:
    """One of the agent's models keeps its address, so that no conversation goes elsewhere."""
    own = next((model for model in config.models if model.name == name), None)
    if own is None or "base_url" in settings:
        return Model(name, **settings)
    if settings.keys() - {"price"}:
        raise UsageError(
            f"{name} is one of the agent's models, and has its own key and protocol. "
            "To change those, give --base-url too."
        )
    priced = copy.copy(own)
    if "price" in settings:
        priced.price = Price(**settings["price"])
    return priced


async def check_priced(model: Model) -> None:
    if await cost_of(model, NO_USAGE) is None:
        raise UsageError(f"A cost limit needs the price of {model.name}. Give it with --price.")


def _calls_of(reply: ev.Replied, state: RunState) -> list[CallState]:
    """Fold the reply in, and give the calls that would go on to admission."""
    state.apply(ev.Requested(""))
    state.apply(replace(reply, request=len(state.requests) - 1))
    return state.batch if reply.ending == "calls" else []


def _shown(recording: Recording, state: RunState, call: CallState) -> Json:
    return {"tool": call.tool, "arguments": recording.shown(state, call)}
