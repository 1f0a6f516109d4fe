"""Carrying out a chat request, whichever protocol it came in."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from msgspec.structs import replace

from toolpost.basics.errors import ConflictError, ForbiddenError, NotFoundError, ToolpostError
from toolpost.basics.json_text import Json, to_text
from toolpost.basics.messages import Attachment, Text
from toolpost.journal.runs import conversations
from toolpost.journal.runs.create import NewRun
from toolpost.journal.runs.read import find_call, find_run
from toolpost.machine import views
from toolpost.machine.access import NO_TENANT, Access, Principal
from toolpost.machine.calls import commands
from toolpost.machine.calls.transitions import CallState, run_of
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import UNFINISHED
from toolpost.runtime.live_deltas import LiveDelta
from toolpost.runtime.new_runs import new_run
from toolpost.service.chat.items import Item, ItemBuilder, Question, shown_arguments
from toolpost.service.chat.requests import Answer, Ask, Said
from toolpost.service.dependencies import Service
from toolpost.service.event_stream import Follower, is_resting

logger = logging.getLogger("toolpost.service")

_postponed: set[asyncio.Task[LoadedRun]] = set()  # the loop holds tasks only weakly


def own_access(who: Principal, agent: str) -> Access:
    """A conversation's id is its owner's own, so even an operator reaches only theirs."""
    access = Access.of_visitor(who, agent)
    tenant = who.tenant or NO_TENANT
    return dataclasses.replace(access, tenant=tenant, owner=who.id, approves=frozenset())


@dataclasses.dataclass(frozen=True)
class Decided:
    """A turn that a request has answered."""

    loaded: LoadedRun
    request: int  # the one whose reply made the calls


@dataclasses.dataclass(frozen=True)
class Accepted:
    decided: list[Decided]
    turn: asyncio.Future[LoadedRun] | None  # of the new message

    @classmethod
    def of(cls, turn: LoadedRun) -> "Accepted":
        """A turn that an earlier request began."""
        future: asyncio.Future[LoadedRun] = asyncio.Future()
        future.set_result(turn)
        return cls([], future)


class Chat:
    """One person's side of one conversation."""

    def __init__(self, service: Service, who: Principal, name: str) -> None:
        self._service = service
        self._engine = service.engine
        self._who = who
        self._name = name
        self.access = own_access(who, service.engine.config.name)
        self.secrets = service.engine.config.masker()

    async def accept(self, ask: Ask) -> Accepted:
        """Record the decisions and the message. Neither depends on the client staying."""
        await self._service.feed.start()
        new = ask.said and self._new_run(ask.said.id, ask.said.content)  # a bad one changes nothing
        decided = await self._decide_all(ask.answers, forgives=ask.said is not None)
        if not (ask.said and new):
            return Accepted(decided, None)
        turn = asyncio.create_task(self._say_after(decided, ask.said, new))
        _postponed.add(turn)
        turn.add_done_callback(_forget)
        if all(is_resting(each.loaded.run) for each in decided):
            await asyncio.shield(turn)  # so that a refusal has its own status
        return Accepted(decided, turn)

    async def current_turn(self) -> LoadedRun | None:
        return await self._engine.read(conversations.current_turn, self.access, self._name)

    async def turns(
        self, until: str | None = None, limit: int | None = None
    ) -> list[conversations.Turn]:
        return await self._engine.read(conversations.turns, self.access, self._name, until, limit)

    async def open_questions(self, besides: str) -> list[Question]:
        """What this person has yet to answer, in the turns other than the run `besides`."""
        others = [turn.loaded for turn in await self.turns()]
        return [
            question
            for loaded in others
            if loaded.run.id != besides
            for question in self.narrator().questions(loaded)
        ]

    async def stop(self) -> LoadedRun:
        """Cancel the current turn, if it is unfinished."""
        current = await self.current_turn()
        if current is None:
            raise conversations.absent(self._name)
        if current.run.status not in UNFINISHED:
            return current
        return await self._engine.decisions.cancel(self.access, current.run.id)

    def narrator(self, heard_until: int = -1) -> ItemBuilder:
        return ItemBuilder(self.access, self.secrets, heard_until)

    async def narrate(self, run_id: str, heard_until: int = -1) -> AsyncGenerator[Item | None]:
        """A turn, until it rests. None marks a while with nothing to tell."""
        narrator, follower = self.narrator(heard_until), await self._follower(run_id)
        for item in narrator.news(follower.loaded):
            yield item
        async with aclosing(follower.until_it_rests()) as updates:
            async for update in updates:
                if update is None:
                    yield None
                elif isinstance(update, LiveDelta):
                    for item in narrator.live(update):
                        yield item
                else:
                    for item in narrator.news(follower.loaded):
                        yield item
        for item in narrator.ending(follower.loaded):
            yield item

    async def _follower(self, run_id: str) -> Follower:
        loaded = await self._engine.read(find_run, self.access, run_id)
        return Follower(self._engine, self._service.feed, loaded)

    # Decisions

    async def _decide_all(self, answers: Sequence[Answer], forgives: bool) -> list[Decided]:
        """Old answers come back with every message, and a wrong one must not block them all."""
        if not forgives:
            for answer in answers:
                await self._check(answer)
        decided = {}
        for answer in answers:
            try:
                loaded = await self._decide(answer)
            except (NotFoundError, ForbiddenError, ConflictError):
                if forgives:
                    continue
                raise
            request = loaded.run.calls[answer.call_id].request
            decided[run_of(answer.call_id)] = Decided(loaded, request)
        return list(decided.values())

    async def _check(self, answer: Answer) -> None:
        """So that a request which is refused for one answer has made none of the others."""
        loaded, call = await self._find(answer)
        if _is_late(call, answer):
            return
        if answer.approved:
            commands.approve(loaded.run, call, self.access, time.time())
        else:
            commands.deny(loaded.run, call, self.access, "", time.time())

    async def _decide(self, answer: Answer) -> LoadedRun:
        """An answer that comes too late changes nothing. The stream shows what happened."""
        decisions, access = self._engine.decisions, self.access
        loaded, call = await self._find(answer)
        if _is_late(call, answer):
            return loaded
        try:
            if not answer.approved:
                return await decisions.deny(access, call.id, answer.reason, answer.version)
            changes = self._changes(loaded, call, answer.arguments or {})
            return await decisions.approve(access, call.id, changes or None, answer.version)
        except ConflictError:
            loaded, call = await self._find(answer)
            if _is_late(call, answer):
                return loaded
            raise

    async def _find(self, answer: Answer) -> tuple[LoadedRun, CallState]:
        loaded, call = await self._engine.read(find_call, self.access, answer.call_id)
        if loaded.run.opened.name != self._name or loaded.run.opened.direct:
            raise NotFoundError(f"There is no call {call.id!r} in this conversation.")
        return loaded, call

    def _changes(self, loaded: LoadedRun, call: CallState, arguments: Json) -> Json:
        """A client sends all the arguments back, and a masked one is no edit."""
        shown = shown_arguments(loaded, call, self.secrets)
        return {
            name: value
            for name, value in arguments.items()
            if name not in shown or shown[name] != value
        }

    # Messages

    async def _say_after(self, decided: Sequence[Decided], said: Said, new: NewRun) -> LoadedRun:
        """A message that comes with decisions follows what those decisions lead to."""
        for each in decided:
            if not is_resting(each.loaded.run):
                follower = await self._follower(each.loaded.run.id)
                async for _ in follower.until_it_rests():
                    pass
        return await self._say(said, new)

    async def _say(self, said: Said, new: NewRun) -> LoadedRun:
        """A known id is a retry, an edit or a request for another reply."""
        engine, most = self._engine, self._service.most_unfinished
        known = await engine.read(conversations.turn_of_message, self.access, self._name, said.id)
        if known is None:
            return await engine.submit(new, most)
        content = said.content
        if _is_same(known, new):
            if not said.again or known.run.status == "running":
                return known
            content = _content_of(known)
        new = self._new_run(said.id, content, replaces=known.run.id)
        await engine.config.check_priced(new.opened.limits)
        branch = partial(
            conversations.branch,
            access=self.access,
            new=new,
            replaced=known.run,
            most_unfinished=most,
        )
        loaded = await engine.database.write(branch)
        engine.changed()
        return loaded

    def _new_run(
        self, message_id: str, content: Sequence[str | Attachment], replaces: str = ""
    ) -> NewRun:
        """The key makes two copies of a request that arrive at once the same turn."""
        config = self._engine.config
        key = to_text(["chat", config.name, self._name, message_id, replaces])
        new = new_run(
            config, content, {"principal": self._who, "conversation": self._name, "key": key}
        )
        return replace(new, message_id=message_id)


def _is_late(call: CallState, answer: Answer) -> bool:
    is_overdue = call.deadline is not None and call.deadline <= time.time()
    return call.status != "waiting" or call.version != answer.version or is_overdue


def _is_same(known: LoadedRun, new: NewRun) -> bool:
    """A page that has reloaded holds the message as it was shown, which is masked."""
    first, second = known.run.prompt, new.opened.messages[-1]
    is_same_text = second.text in (first.text, views.text_of(known, first.text))
    attached = [part for part in second.parts if not isinstance(part, Text)]
    return is_same_text and all(part in first.parts for part in attached)


def _content_of(known: LoadedRun) -> list[str | Attachment]:
    content: list[str | Attachment] = []
    for part in known.run.prompt.parts:
        if isinstance(part, Text):
            content.append(part.text)
        elif isinstance(part, Attachment):
            content.append(part)
    return content


def _forget(task: asyncio.Task[LoadedRun]) -> None:
    _postponed.discard(task)
    if not task.cancelled() and isinstance(error := task.exception(), ToolpostError):
        logger.info("A chat message was refused (%s).", type(error).__name__)
