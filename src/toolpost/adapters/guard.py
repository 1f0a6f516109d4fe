"""Putting another framework's calls through an agent. An adapter only says where each was made."""

import copy
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec.structs import replace

from toolpost.basics.errors import ConflictError, ForbiddenError, NotFoundError, UsageError
from toolpost.basics.json_text import Json, digest, fix_surrogates
from toolpost.basics.messages import Attachment, ToolSpec
from toolpost.journal.runs.create import NewRun, started_by_key
from toolpost.machine import views
from toolpost.machine.access import ANONYMOUS, Access, Principal
from toolpost.machine.calls.record import call_record
from toolpost.machine.calls.transitions import OPEN, PENDING, run_of
from toolpost.machine.history.conversation import LoadedRun, standing_of
from toolpost.machine.state import result_of
from toolpost.protocols.encode_request import object_schema
from toolpost.runtime.agent import Agent, engine_of
from toolpost.runtime.config import validate_principal
from toolpost.runtime.decisions import MAX_REASON_LENGTH
from toolpost.runtime.new_runs import ArgumentsError, CallOptions, new_call
from toolpost.tools.execution import call_hook

# A principal, or a function of the framework's context that gives one.
Who = Principal | Callable[[Any], Any] | None

_SHOWN_IN_A_PAUSE = ("id", "run_id", "tool", "arguments", "status", "summary", "note")


class Place(NamedTuple):
    """Where the framework's model made a call. Each part is the same after a retry or a resume."""

    conversation: str
    turn: str  # the work on one prompt, whose calls count as calls of one run
    reply: str  # the model's reply, among all others
    label: str  # the provider's id for the call, which a later reply may use again


class Answer(NamedTuple):
    text: str  # for the model
    is_error: bool
    attachments: tuple[Attachment, ...] = ()
    pending: Json | None = None  # the masked call, if the framework's run should pause for it


class Guard:
    def __init__(self, agent: Agent[Any], principal: Who) -> None:
        if not isinstance(agent, Agent):
            raise UsageError("tools() takes a toolpost Agent, such as Agent(None, [refund]).")
        if not callable(principal):
            principal = validate_principal(principal) or ANONYMOUS
        self._agent = agent
        self._principal = principal

    def specs(self) -> list[ToolSpec]:
        """The tools to offer. With a function for a principal, that is all of them."""
        config = engine_of(self._agent).config
        who = self._principal if isinstance(self._principal, Principal) else config.anyone
        return [
            ToolSpec(spec.name, spec.description, copy.deepcopy(object_schema(spec.schema)))
            for spec in config.toolset(who, config.masker()).specs
        ]

    def has_effect(self, tool: str) -> bool:
        return engine_of(self._agent).config.tools[tool].effect != "read"

    def may_wait(self, tool: str) -> bool:
        """Whether a call of this tool can need a person."""
        return self.has_effect(tool) or engine_of(self._agent).config.tools[tool].policy.may_ask

    async def call(self, context: object, place: Place, tool: str, arguments: Json | str) -> Answer:
        """Advance the call as far as it can go. The same place and arguments find the same call."""
        engine = engine_of(self._agent)
        principal = await self._principal_in(context)
        try:
            new = self._new_call(principal, place, tool, arguments)
        except ArgumentsError as error:
            return Answer(str(error), is_error=True)
        loaded = await engine.start(new)
        await self._look_after_rival(loaded, principal)
        return _answer(loaded)

    async def find(
        self, context: object, place: Place, tool: str, arguments: Json | str
    ) -> str | None:
        """The id of the run of the call that was made there, if it was stored."""
        with suppress(ArgumentsError):
            new = self._new_call(await self._principal_in(context), place, tool, arguments)
            found = await engine_of(self._agent).read(started_by_key, new)
            return found.run.id if found else None
        return None

    def _new_call(
        self, principal: Principal, place: Place, tool: str, arguments: Json | str
    ) -> NewRun:
        config, text = engine_of(self._agent).config, fix_surrogates(_as_text(arguments))
        key = ascii((config.name, place.reply, place.label, tool, text))
        options = CallOptions(principal=principal, key=f"\0{key}", conversation=place.conversation)
        new = new_call(config, tool, text, options, turn=digest(ascii(place.turn)))
        return replace(new, trusts_key=True)

    async def _principal_in(self, context: object) -> Principal:
        if isinstance(self._principal, Principal):
            return self._principal
        principal = await call_hook(self._principal, context)
        if not isinstance(principal, Principal):
            kind = type(principal).__name__
            raise UsageError(f"The principal function must give a Principal, not a {kind}.")
        return principal

    async def _look_after_rival(self, loaded: LoadedRun, principal: Principal) -> None:
        """A call that stands in this one's way may have lost its process, and its caller with it.

        Resuming it puts it in doubt, and so in the inbox.
        """
        call = loaded.run.first_call
        if call.status == "refused" and call.repeat_of:
            access = Access.of_owner(principal)
            with suppress(NotFoundError, UsageError):  # it is another person's, or another agent's
                rival = await self._agent.get(run_of(call.repeat_of), principal)
                if rival.status == "running":
                    await engine_of(self._agent).resume(access, rival.id, principal)


async def withdraw(agent: Agent[Any], run_id: str, reason: str | None) -> None:
    """The framework's user has said no, so the call must not run, whoever would approve it."""
    with suppress(NotFoundError):
        run = await agent.get(run_id)
        call = run.calls[0]
        if call.status not in ("waiting", "approved"):
            return
        try:
            await agent.deny(
                call.id, by=run.principal, reason=reason and reason[:MAX_REASON_LENGTH]
            )
            await agent.resume(run_id)
        except (ForbiddenError, ConflictError):  # it is another's to decide, or was approved
            await agent.cancel(run_id, run.principal)


def _as_text(arguments: Json | str) -> str:
    """Sorted, since a framework's checkpoint may reorder them."""
    if isinstance(arguments, str):
        return arguments
    return json.dumps(arguments, sort_keys=True, ensure_ascii=False, default=str)


def _answer(loaded: LoadedRun) -> Answer:
    run = loaded.run
    call = run.first_call
    if call.status not in OPEN:
        return Answer(result_of(call).text, call.status != "done", call.attachments)
    call = next((each for each in run.open_calls if each.status in PENDING), call)  # or its step
    if call.status not in PENDING:  # the application failed it, and a retry will find it again
        raise ConflictError(f"{call.id} could not go on. {views.reason_of(loaded)}")
    record = call_record(loaded, call)
    pending = {name: record[name] for name in _SHOWN_IN_A_PAUSE}
    return Answer(f"{standing_of(call)} Do not call it again.", is_error=True, pending=pending)
