"""Asking a model, with retries and fallback, once the history has been made to fit."""

import asyncio
import logging
from collections.abc import Sequence
from typing import NamedTuple

from toolpost.basics.messages import Message, Options, Reply
from toolpost.basics.redact import printable
from toolpost.client.model import Model, cost_of
from toolpost.client.retries import retry_wait
from toolpost.client.session import ModelSession
from toolpost.journal.claims import repeats
from toolpost.journal.runs.read import earlier_turns
from toolpost.machine import decide
from toolpost.machine import events as ev
from toolpost.machine.history import compaction
from toolpost.machine.replies import examine_reply
from toolpost.machine.state import RunState
from toolpost.protocols.decode_reply import Piece
from toolpost.protocols.errors import ProviderError
from toolpost.runtime import tracing
from toolpost.runtime.config import currency_of
from toolpost.runtime.interrupts import WaitEndedError
from toolpost.runtime.results import Delta
from toolpost.runtime.run_context import RunContext

logger = logging.getLogger("toolpost")


class _Failure(NamedTuple):
    problem: str
    is_overflow: bool


class _MovedError(Exception):
    """Someone else has appended, so the next step must be decided again."""


class ModelCaller:
    def __init__(self, run_context: RunContext) -> None:
        self._run_context = run_context
        self._writer = run_context.writer
        self._sessions: dict[int, ModelSession] = {}  # each keeps its history encoded
        self._encoded: object = None  # what they were made for
        self._has_shown = False

    async def ask(self) -> None:
        """Record a reply, a compaction or a failure."""
        await self._load_history()
        room = compaction.room_for(self._run_context.loaded)
        planned = [] if room is None else compaction.plan(self._run_context.loaded, room)
        try:
            if isinstance(planned, compaction.Summarise):
                await self._summarise(planned)
            elif planned:
                self._writer.record(planned)
            else:
                await self._ask_in_turn(question=None)
        except _MovedError:
            return

    async def _load_history(self) -> None:
        loaded, database = self._run_context.loaded, self._run_context.store.database
        if loaded.earlier is None:
            state = loaded.run
            loaded.earlier = await database.read(lambda t: earlier_turns(t, state))

    async def _summarise(self, planned: compaction.Summarise) -> None:
        if (summary := await self._ask_in_turn(planned.question)) is None:
            return
        await self._commit()
        state = self._writer.state
        effects = await self._run_context.store.database.read(
            lambda t: repeats.side_effects(t, state)
        )
        self._writer.record(compaction.with_summary(state, planned, summary.text, effects))

    async def _ask_in_turn(self, question: list[Message] | None) -> Message | None:
        """Try each model until one replies. A `question` asks for a summary, and is no round."""
        count = len(self._run_context.config.models)
        start = self._writer.state.place % count  # a run stays with the model that last answered
        failures = []
        for place in (*range(start, count), *range(start)):
            outcome = await self._ask_model(place, question)
            if isinstance(outcome, Message):
                return outcome
            failures.append(outcome)
        overflowed = any(failure.is_overflow for failure in failures)
        self._writer.record(decide.unanswered([each.problem for each in failures], overflowed))
        return None

    async def _ask_model(self, place: int, question: list[Message] | None) -> Message | _Failure:
        run_context, model = self._run_context, self._run_context.config.models[place]
        failures = 0
        while True:
            messages = question or run_context.loaded.sent()
            session = ModelSession(model) if question else self._session(place)
            self._writer.record([ev.Requested(model.name, place, summary=bool(question))])
            await self._commit()
            try:
                return await self._request(session, messages, is_summary=bool(question))
            except ProviderError as error:
                failure = _Failure(
                    run_context.dependencies.masked(session.explain(error)), error.overflow
                )
                if error.stale_reasoning and any(message.origin for message in messages):
                    problem = f"{failure.problem} Its earlier reasoning is no longer sent."
                    self._record_failure(session, problem, forget=True)
                    continue
                self._record_failure(session, failure.problem)
                failures += 1
                wait = retry_wait(error, failures)
            if failures > model.retries or wait is None or wait >= run_context.seconds_left():
                return failure
            await self._commit()
            await run_context.wait(asyncio.sleep(wait))

    def _session(self, place: int) -> ModelSession:
        """A session is used again for as long as the history only grows."""
        state = self._writer.state
        history = (state, state.compaction, state.forgotten, state.tools_dropped)
        if history != self._encoded:
            self._sessions, self._encoded = {}, history
        if place not in self._sessions:
            self._sessions[place] = ModelSession(self._run_context.config.models[place])
        return self._sessions[place]

    async def _commit(self) -> None:
        if not await self._writer.commit():
            raise _MovedError

    async def _request(
        self, session: ModelSession, messages: Sequence[Message], is_summary: bool
    ) -> Message:
        run_context, self._has_shown = self._run_context, False
        if is_summary:
            asking = session.ask(messages, Options(""), lambda pieces: None)
        else:
            asking = session.ask(messages, options_for(run_context.state), self._show)
        with tracing.request(session.model, run_context.state) as span:
            try:
                reply = await run_context.wait(asking)
            except WaitEndedError:
                self._record_failure(session, "The request was abandoned.")
                raise
            finally:
                run_context.dependencies.refresh_mask()
            tracing.replied(span, reply, messages, run_context)
        return await self._record_reply(session.model, reply)

    async def _record_reply(self, model: Model, reply: Reply) -> Message:
        state = self._writer.state
        number = len(state.requests) - 1
        message, ending, detail = examine_reply(
            reply, state.limits, state.toolset.offers, f"{state.id} {number}", model.coerce
        )
        replied = ev.Replied(
            request=number,
            message=message,
            ending=ending,
            usage=reply.usage,
            cost=await cost_of(model, reply.usage),
            currency=currency_of(model),
            detail=detail and self._run_context.dependencies.masked(detail),
            coerce=model.coerce,
        )
        self._writer.record_fact(lambda _: [replied])
        return message

    def _record_failure(self, session: ModelSession, problem: str, forget: bool = False) -> None:
        state = self._writer.state
        number = len(state.requests) - 1
        event = ev.Unanswered(number, problem, session.spent, currency_of(session.model), forget)
        self._writer.record_fact(lambda _: [event])
        shown = printable(self._run_context.loaded.masker.known(problem))
        logger.log(logging.WARNING if forget else logging.INFO, "%s: %s", state.id, shown)
        if self._has_shown:
            self._run_context.emit(Delta("discard", run_id=state.id))

    def _show(self, pieces: list[Piece]) -> None:
        if self._run_context.is_watched:
            self._has_shown = True
            for kind, text in pieces:
                self._run_context.emit(Delta(kind, text, None, self._writer.state.id))


def options_for(state: RunState) -> Options:
    """A forced choice holds for the first round alone."""
    forced = [state.opened.tool_choice or ""]  # a deferred tool that is forced must be shown
    options = Options("", tools=state.toolset.specs_with(dict.fromkeys([*forced, *state.found])))
    match state.opened.tool_choice:
        case "auto" | "none" as choice:
            options.tool_choice = choice
        case "required" if not state.replies:
            options.tool_choice = "required"
        case name if not state.replies:
            options.forced_tool = name
    return options
