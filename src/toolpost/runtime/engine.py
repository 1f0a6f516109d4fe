"""The one way in, for `Agent`, the service, workers, MCP and the command.

Every method that reaches an existing run takes an `Access`, which says whose runs it can reach.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from msgspec import structs

from toolpost.basics.errors import StoreError, UsageError
from toolpost.journal import events, leases, listings, opening, rosters
from toolpost.journal.database import Transaction
from toolpost.journal.draft import LeaseLostError
from toolpost.journal.opening import NewRun
from toolpost.journal.store import Store
from toolpost.machine import deploys, resuming
from toolpost.machine.conversation import Conversation
from toolpost.machine.limits import Limits
from toolpost.machine.people import Access, Principal
from toolpost.machine.state import State
from toolpost.runtime import trace
from toolpost.runtime.advance import Advance, Watcher
from toolpost.runtime.application import Application
from toolpost.runtime.config import AgentConfig
from toolpost.runtime.courier import Courier
from toolpost.runtime.driver import drive
from toolpost.runtime.records import Records
from toolpost.runtime.review import loaded_at, review_call
from toolpost.runtime.waiting import Waiter

REVIEW_SECONDS = 15.0  # older processes go on asking for as long as a deploy lasts

_LEASE_POLL_SECONDS = 0.1

_drivers: set[asyncio.Task[Conversation]] = set()  # the loop holds tasks only weakly


class UnavailableError(UsageError):
    """This agent cannot advance the run now: it lacks a tool, or another driver holds the run."""


class _HeldError(UnavailableError):
    """Another driver has the run, or has taken it over."""

    def __init__(self, conversation: Conversation) -> None:
        super().__init__(f"Another driver holds {conversation.run.id}.")
        self.conversation = conversation


class _Caller(NamedTuple):
    """Whoever a run is being advanced for."""

    app: Application
    watchers: Sequence[Watcher]


class _Resume(NamedTuple):
    access: Access
    run_id: str
    principal: Principal | None = None
    limits: Limits | None = None
    by_worker: bool = False  # which takes only what is due, and needs every tool of the run


class Engine(Records):
    """`Records`, for an agent that can also advance runs."""

    def __init__(self, store: Store, config: AgentConfig) -> None:
        super().__init__(store, config)
        self.config = config
        self.courier = Courier(store.database, config)
        self.watchers: list[Watcher] = []  # of every run that this process advances
        self.rest_watchers: list[Callable[[str], None]] = []  # told of each run that it lets go
        self.listeners.append(self.courier.wake)
        self._has_registered = False

    async def start(
        self,
        new: NewRun,
        deps: Any = None,
        watcher: Watcher | None = None,
        most_unfinished: int | None = None,
    ) -> Conversation:
        """Store a run and advance it. A key that was used before advances its own run."""
        await self.config.check_priced(new.opened.limits)
        caller = self._caller(deps, watcher)
        return await _in_own_task(caller, self._start(new, caller, most_unfinished))

    async def submit(self, new: NewRun, most_unfinished: int | None = None) -> Conversation:
        """Store a run, for a worker to advance."""
        await self.config.check_priced(new.opened.limits)
        create = partial(self._create, new, False, most_unfinished)
        conversation = await self.database.write(create)
        self.changed()
        return conversation

    async def resume(
        self,
        access: Access,
        run_id: str,
        principal: Principal | None = None,
        limits: Limits | None = None,
        deps: Any = None,
        watcher: Watcher | None = None,
    ) -> Conversation:
        """Advance a run, after waiting for any other driver. `principal` brings current scopes."""
        await self.config.check_priced(limits)
        resume, caller = _Resume(access, run_id, principal, limits), self._caller(deps, watcher)
        return await _in_own_task(caller, self._resume_and_review(resume, caller))

    async def keep_reviewing(self) -> None:
        """For a server or a worker: bring the calls that older processes asked about up to date."""
        reviewed: set[str] = set()
        while True:
            with suppress(StoreError):
                await self.check_writable()
                deployed = loaded_at(self.config, self.database)
                waiting = await self.read(listings.asked_before, self.config.name, deployed)
                reviewed.intersection_update(waiting)
                for call_id in [id for id in waiting if id not in reviewed]:
                    await review_call(self.config, self.database, call_id)
                    reviewed.add(call_id)
                    self.changed()
            await asyncio.sleep(REVIEW_SECONDS)

    async def advance_due(self, run_id: str) -> Conversation:
        """For workers, which take only what is due. Raises UnavailableError, and never waits."""
        resume, caller = (
            _Resume(Access.of_whole_store(), run_id, by_worker=True),
            self._caller(None, None),
        )
        return await _in_own_task(caller, self._resume(resume, caller))

    def _create(
        self, new: NewRun, held: bool, most_unfinished: int | None, transaction: Transaction
    ) -> Conversation:
        if not self._has_registered:
            rosters.register(transaction, self.config.name, self.config.roster)
            self._has_registered = True
        opened = structs.replace(new.opened, deployed=loaded_at(self.config, self.database))
        return opening.create(transaction, replace(new, opened=opened), held, most_unfinished)

    def _caller(self, deps: Any, watcher: Watcher | None) -> _Caller:
        watchers = [*self.watchers, watcher] if watcher else self.watchers
        return _Caller(Application(self.config, Waiter(), deps), watchers)

    async def _start(
        self, new: NewRun, caller: _Caller, most_unfinished: int | None
    ) -> Conversation:
        with trace.run(new.id, self.config.name) as span, suppress(_HeldError):
            if span:
                new = replace(new, opened=structs.replace(new.opened, trace=span.id()))
            create = partial(self._create, new, True, most_unfinished)
            conversation = await self.database.write(create, durable=False)
            if conversation.run.id == new.id:
                advance = self._advance(caller, conversation, opening.FIRST_EPOCH)
                return await self._drive(advance, span)
        opened = new.opened
        principal = Principal(opened.principal, opened.scopes, opened.tenant, opened.attributes)
        resume = _Resume(Access.of_whole_store(), conversation.run.id, principal)
        return await self._resume_and_review(resume, caller)

    async def _resume_and_review(self, resume: _Resume, caller: _Caller) -> Conversation:
        """What still waits afterwards is judged by today's tools, which may let the run go on."""
        conversation = await self._resume_when_free(resume, caller)
        waiting = [call for call in conversation.run.batch if call.status == "waiting"]
        if any([await self.decisions.review(conversation, call) for call in waiting]):
            return await self._resume_when_free(resume, caller)
        return conversation

    async def _resume_when_free(self, resume: _Resume, caller: _Caller) -> Conversation:
        waiter = caller.app.waiter
        while True:
            try:
                return await self._resume(resume, caller)
            except _HeldError as error:
                last_seen = error.conversation
            while not waiter.is_leaving and await self.read(leases.is_held, resume.run_id):
                await asyncio.sleep(_LEASE_POLL_SECONDS)
            if waiter.is_leaving:
                return last_seen

    async def _resume(self, resume: _Resume, caller: _Caller) -> Conversation:
        take = partial(self._take, resume, caller)
        conversation, epoch = await self.database.write(take, durable=False)
        if epoch is None:
            return conversation
        with trace.run(resume.run_id, self.config.name, conversation.run.trace) as span:
            advance = self._advance(caller, conversation, epoch)
            advance.lease.record_fact(
                lambda state: resuming.resumed(state, resume.principal, resume.limits, span.id())
            )
            return await self._drive(advance, span)

    def _take(
        self, resume: _Resume, caller: _Caller, transaction: Transaction
    ) -> tuple[Conversation, int | None]:
        """The run, and the epoch of its lease. That is None if there is nothing to do."""
        leases.lock(transaction, resume.run_id)
        conversation = events.find_run(transaction, resume.access, resume.run_id)
        state = conversation.run
        if state.opened.agent != self.config.name:
            raise UnavailableError(
                f"{state.id} belongs to the agent {state.opened.agent!r}, not {self.config.name!r}."
            )
        if not self._has_work(state, resume):
            return conversation, None
        resuming.check_deps(state, caller.app.has_own_deps)
        if self._is_left_to_another(state, resume):
            return conversation, None
        epoch = leases.acquire(transaction, state.id)
        if epoch is None:
            raise _HeldError(conversation)
        return conversation, epoch

    def _has_work(self, state: State, resume: _Resume) -> bool:
        now = self.database.now()
        if resume.by_worker:
            when = resuming.due(state)
            return when is not None and when <= now
        tools = self.config.tools_by_any_name
        reconcilable = {name for name, tool in tools.items() if tool.policy.reconcile}
        return resuming.has_work(state, now, resume.principal, resume.limits, reconcilable)

    def _is_left_to_another(self, state: State, resume: _Resume) -> bool:
        """Raises UnavailableError where the caller is to try again, or has the wrong agent."""
        if not (state.opened.direct or self.config.models):
            raise UnavailableError(f"{state.id} needs a model, which this agent lacks.")
        own = deploys.Deployment(loaded_at(self.config, self.database), self.config.definitions)
        in_use = deploys.tools_in_use(state, resume.by_worker)
        newer = deploys.tools_changed_by_newer(state, own, in_use)
        missing = in_use - own.definitions.keys()
        may_be_left = deploys.may_be_left(state, self.database.now())
        could_be_elsewhere = may_be_left and (resume.by_worker or missing & newer)
        if missing and (could_be_elsewhere or not self.config.tools):
            listed = ", ".join(sorted(missing))
            raise UnavailableError(f"{state.id} needs the tool {listed}, which this agent lacks.")
        if newer and may_be_left and resume.by_worker:
            raise UnavailableError(f"{state.id} is left to a worker of a newer deploy.")
        return bool(newer) and may_be_left

    def _advance(self, caller: _Caller, conversation: Conversation, epoch: int) -> Advance:
        return Advance(self.store, caller.app, conversation, epoch, caller.watchers)

    async def _drive(self, advance: Advance, span: trace.Span) -> Conversation:
        try:
            await drive(advance)
        except BaseException as error:
            await advance.lease.abandon()
            if isinstance(error, LeaseLostError):
                raise _HeldError(advance.conversation) from None
            raise
        finally:
            self.changed()
            for watcher in self.rest_watchers:
                watcher(advance.state.id)
        trace.rested(span, advance.state)
        return advance.conversation


async def _in_own_task(caller: _Caller, driving: Coroutine[Any, Any, Conversation]) -> Conversation:
    """So that cancelling the caller's task stops the driver only at a safe point."""
    task = asyncio.create_task(driving)
    _drivers.add(task)
    task.add_done_callback(_forget)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        caller.app.waiter.leave()
        await asyncio.wait([task])
        raise
    return task.result()


def _forget(task: asyncio.Task[Conversation]) -> None:
    _drivers.discard(task)
    if not task.cancelled():
        task.exception()  # whoever still waits raises it
