"""The one way in, for `Agent`, the service, workers, MCP and the command.

Every method that reaches an existing run takes an `Access`, which says whose runs it can reach.
"""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from toolpost.basics.errors import StoreError, UsageError
from toolpost.journal.claims import switches, tool_history
from toolpost.journal.database.base import Transaction
from toolpost.journal.reports import listings
from toolpost.journal.runs import leases
from toolpost.journal.runs.append import LeaseLostError, append
from toolpost.journal.runs.create import FIRST_EPOCH, NewRun, create_run
from toolpost.journal.runs.read import find_call, find_run
from toolpost.journal.store import Store
from toolpost.machine import deploys, resume
from toolpost.machine.access import Access, Principal
from toolpost.machine.calls import commands
from toolpost.machine.calls.switches import check_is_on
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.limits import Limits
from toolpost.machine.state import RunState
from toolpost.runtime import tracing
from toolpost.runtime.config import AgentConfig
from toolpost.runtime.decisions import Decisions
from toolpost.runtime.dependencies import Dependencies
from toolpost.runtime.deploy_review import loaded_at, review_call
from toolpost.runtime.driver import drive
from toolpost.runtime.interrupts import Waiter
from toolpost.runtime.new_runs import CallOptions, new_call
from toolpost.runtime.notifications.dispatcher import NoticeDispatcher
from toolpost.runtime.run_context import Follower, RunContext, Watcher
from toolpost.runtime.stop_switch import StopSwitch
from toolpost.runtime.store_client import StoreClient

REVIEW_SECONDS = 15.0  # older processes go on asking for as long as a deploy lasts

_LEASE_POLL_SECONDS = 0.1

_drivers: set[asyncio.Task[LoadedRun]] = set()  # the loop holds tasks only weakly


class UnavailableError(UsageError):
    """This agent cannot advance the run now: it lacks a tool, or another driver holds the run."""


class _HeldError(UnavailableError):
    """Another driver has the run, or has taken it over."""

    def __init__(self, loaded: LoadedRun) -> None:
        super().__init__(f"Another driver holds {loaded.run.id}.")
        self.loaded = loaded


class _Caller(NamedTuple):
    """Whoever a run is being advanced for."""

    dependencies: Dependencies
    watcher: Watcher | None


class _Resume(NamedTuple):
    access: Access
    run_id: str
    principal: Principal | None = None
    limits: Limits | None = None
    by_worker: bool = False  # which takes only what is due, and needs every tool of the run


class Engine(StoreClient):
    """A `StoreClient` for an agent that can also advance runs."""

    def __init__(self, store: Store, config: AgentConfig) -> None:
        super().__init__(store, config)
        self.config = config
        self.dispatcher = NoticeDispatcher(store.database, config)
        self.followers: list[Follower] = []
        self.listeners.append(self.dispatcher.wake)
        self._has_registered = False

    def reconfigure(self, config: AgentConfig) -> None:
        """With other tools. Runs that are being advanced go on with those that they have."""
        self.config, self._has_registered = config, False
        self.decisions = Decisions(self.database, config, self.changed)
        self.stop_switch = StopSwitch(self.database, config, self.changed)

    async def start(
        self,
        new: NewRun,
        deps: Any = None,
        watcher: Watcher | None = None,
        most_unfinished: int | None = None,
    ) -> LoadedRun:
        """Store a run and advance it. A key that was used before advances its own run."""
        await self.config.check_priced(new.opened.limits)
        caller = self._caller(deps, watcher)
        return await _in_own_task(caller, self._start(new, caller, most_unfinished))

    async def submit(self, new: NewRun, most_unfinished: int | None = None) -> LoadedRun:
        """Store a run, for a worker to advance."""
        await self.config.check_priced(new.opened.limits)
        create = partial(self._create, new, False, most_unfinished)
        loaded = await self.database.write(create)
        self._has_registered = True
        self.changed()
        return loaded

    async def resume(
        self,
        access: Access,
        run_id: str,
        principal: Principal | None = None,
        limits: Limits | None = None,
        deps: Any = None,
        watcher: Watcher | None = None,
    ) -> LoadedRun:
        """Advance a run, after waiting for any other driver. `principal` brings current scopes."""
        await self.config.check_priced(limits)
        request, caller = _Resume(access, run_id, principal, limits), self._caller(deps, watcher)
        return await _in_own_task(caller, self._resume_and_review(request, caller))

    async def reopen(self, access: Access, call_id: str, deps: Any = None) -> LoadedRun:
        """Ask an expired call again, in its conversation. Asking twice gives the same new run."""
        loaded, call = await self.read(find_call, access, call_id)
        state = loaded.run
        commands.check_can_reopen(state, call, access, self.database.now())
        resume.check_deps(state, deps is not None)
        if state.opened.agent != self.config.name:
            raise UsageError(f"{call_id} belongs to the agent {state.opened.agent!r}.")
        tool = self.config.tools_by_any_name.get(call.tool)
        options = CallOptions(principal=state.principal, deps=deps, labels=state.opened.labels)
        new = new_call(self.config, tool or call.tool, call.given, options)
        place = {"conversation": state.opened.conversation, "name": state.opened.name}
        new = replace(new, opened=replace(new.opened, **place))

        def reopen(transaction: Transaction) -> str:
            leases.lock(transaction, state.id)
            current, expired = find_call(transaction, access, call_id)
            if expired.reopening:
                return expired.reopening.run
            commands.check_can_reopen(current.run, expired, access, transaction.now())
            check_is_on(switches.off(transaction), current.run, expired, tool.names if tool else ())
            append(transaction, current, lambda _: commands.reopened(expired, access, new.id))
            return self._create(new, False, None, transaction).run.id

        run_id = await self.database.write(reopen)
        return await self.resume(Access.of_whole_store(), run_id, deps=deps)

    async def keep_reviewing(self) -> None:
        """For a server or a worker: bring the calls that older processes asked about up to date."""
        reviewed: set[str] = set()
        while True:
            with suppress(StoreError):
                await self.check_writable()
                if not self._has_registered:
                    await self.database.write(self._register)
                    self._has_registered = True
                deployed = loaded_at(self.config, self.database)
                waiting = await self.read(listings.asked_before, self.config.name, deployed)
                reviewed.intersection_update(waiting)
                for call_id in [id for id in waiting if id not in reviewed]:
                    await review_call(self.config, self.database, call_id)
                    reviewed.add(call_id)
                    self.changed()
            await asyncio.sleep(REVIEW_SECONDS)

    async def advance_due(self, run_id: str) -> LoadedRun:
        """For workers, which take only what is due. Raises UnavailableError, and never waits."""
        request, caller = (
            _Resume(Access.of_whole_store(), run_id, by_worker=True),
            self._caller(None, None),
        )
        return await _in_own_task(caller, self._resume(request, caller))

    def _create(
        self, new: NewRun, held: bool, most_unfinished: int | None, transaction: Transaction
    ) -> LoadedRun:
        if not self._has_registered:
            self._register(transaction)
        opened = replace(new.opened, deployed=loaded_at(self.config, self.database))
        return create_run(transaction, replace(new, opened=opened), held, most_unfinished)

    def _register(self, transaction: Transaction) -> None:
        tool_history.register(transaction, self.config.name, self.config.roster)
        tool_history.note_renames(transaction, self.config.name, self.config.renames)

    def _caller(self, deps: Any, watcher: Watcher | None) -> _Caller:
        return _Caller(Dependencies(self.config, Waiter(), deps), watcher)

    async def _start(self, new: NewRun, caller: _Caller, most_unfinished: int | None) -> LoadedRun:
        with tracing.run(new.id, self.config.name) as span, suppress(_HeldError):
            if span:
                new = replace(new, opened=replace(new.opened, trace=span.id()))
            create = partial(self._create, new, True, most_unfinished)
            loaded = await self.database.write(create, durable=False)
            self._has_registered = True
            if loaded.run.id == new.id:
                run_context = self._advance(caller, loaded, FIRST_EPOCH)
                return await self._drive(run_context, span)
        opened = new.opened
        principal = Principal(opened.principal, opened.scopes, opened.tenant, opened.attributes)
        request = _Resume(Access.of_whole_store(), loaded.run.id, principal)
        return await self._resume_and_review(request, caller)

    async def _resume_and_review(self, request: _Resume, caller: _Caller) -> LoadedRun:
        """What still waits afterwards is judged by today's tools, which may let the run go on."""
        loaded = await self._resume_when_free(request, caller)
        waiting = [call for call in loaded.run.open_calls if call.status == "waiting"]
        if any([await self.decisions.review(loaded, call) for call in waiting]):
            return await self._resume_when_free(request, caller)
        return loaded

    async def _resume_when_free(self, request: _Resume, caller: _Caller) -> LoadedRun:
        waiter = caller.dependencies.waiter
        while True:
            try:
                return await self._resume(request, caller)
            except _HeldError as error:
                last_seen = error.loaded
            while not waiter.is_leaving and await self.read(leases.is_held, request.run_id):
                await asyncio.sleep(_LEASE_POLL_SECONDS)
            if waiter.is_leaving:
                return last_seen

    async def _resume(self, request: _Resume, caller: _Caller) -> LoadedRun:
        take = partial(self._take, request, caller)
        loaded, epoch = await self.database.write(take, durable=False)
        if epoch is None:
            return loaded
        with tracing.run(request.run_id, self.config.name, loaded.run.trace) as span:
            run_context = self._advance(caller, loaded, epoch)
            run_context.writer.record_fact(
                lambda state: resume.resumed(state, request.principal, request.limits, span.id())
            )
            return await self._drive(run_context, span)

    def _take(
        self, request: _Resume, caller: _Caller, transaction: Transaction
    ) -> tuple[LoadedRun, int | None]:
        """The run, and the epoch of its lease. That is None if there is nothing to do."""
        leases.lock(transaction, request.run_id)
        loaded = find_run(transaction, request.access, request.run_id)
        state = loaded.run
        commands.check_may_steer(state, request.access)
        if state.opened.agent != self.config.name:
            raise UnavailableError(
                f"{state.id} belongs to the agent {state.opened.agent!r}, not {self.config.name!r}."
            )
        if not self._has_work(state, request):
            return loaded, None
        resume.check_deps(state, caller.dependencies.has_own_deps)
        if self._is_left_to_another(state, request):
            return loaded, None
        epoch = leases.acquire(transaction, state.id)
        if epoch is None:
            raise _HeldError(loaded)
        return loaded, epoch

    def _has_work(self, state: RunState, request: _Resume) -> bool:
        now = self.database.now()
        if request.by_worker:
            when = resume.due(state)
            return when is not None and when <= now
        tools = self.config.tools_by_any_name
        reconcilable = {name for name, tool in tools.items() if tool.policy.can_reconcile}
        return resume.has_work(state, now, request.principal, request.limits, reconcilable)

    def _is_left_to_another(self, state: RunState, request: _Resume) -> bool:
        """Raises UnavailableError where the caller is to try again, or has the wrong agent."""
        if not (state.opened.direct or self.config.models):
            raise UnavailableError(f"{state.id} needs a model, which this agent lacks.")
        own = deploys.Deployment(loaded_at(self.config, self.database), self.config.definitions)
        in_use = deploys.tools_in_use(state, request.by_worker)
        if waited_for := deploys.tools_in_use(state, False) & self.config.unavailable:
            raise UnavailableError(f"{state.id} waits for the server of {min(waited_for)}.")
        in_use -= self.config.unavailable
        newer = deploys.tools_changed_by_newer(state, own, in_use)
        missing = in_use - own.definitions.keys()
        may_be_left = deploys.may_be_left(state, self.database.now())
        could_be_elsewhere = may_be_left and (request.by_worker or missing & newer)
        if missing and (could_be_elsewhere or not self.config.tools):
            listed = ", ".join(sorted(missing))
            raise UnavailableError(f"{state.id} needs the tool {listed}, which this agent lacks.")
        if newer and may_be_left and request.by_worker:
            raise UnavailableError(f"{state.id} is left to a worker of a newer deploy.")
        return bool(newer) and may_be_left

    def _advance(self, caller: _Caller, loaded: LoadedRun, epoch: int) -> RunContext:
        return RunContext(
            self.store, caller.dependencies, loaded, epoch, caller.watcher, self.followers
        )

    async def _drive(self, run_context: RunContext, span: tracing.Span) -> LoadedRun:
        try:
            await drive(run_context)
        except BaseException as error:
            await run_context.writer.abandon()
            if isinstance(error, LeaseLostError):
                raise _HeldError(run_context.loaded) from None
            raise
        finally:
            self.changed()
            for follower in self.followers:
                follower.rested(run_context.state.id)
        tracing.rested(span, run_context.state)
        return run_context.loaded


async def _in_own_task(caller: _Caller, driving: Coroutine[Any, Any, LoadedRun]) -> LoadedRun:
    """So that cancelling the caller's task stops the driver only at a safe point."""
    task = asyncio.create_task(driving)
    _drivers.add(task)
    task.add_done_callback(_forget)
    try:
        await asyncio.wait([task])
    except asyncio.CancelledError:
        caller.dependencies.waiter.leave()
        await asyncio.wait([task])
        raise
    return task.result()


def _forget(task: asyncio.Task[LoadedRun]) -> None:
    _drivers.discard(task)
    if not task.cancelled():
        task.exception()  # whoever still waits raises it
