"""The agent: a model, its tools and a store."""

import asyncio
import os
from collections import deque
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import datetime, timedelta
from functools import cached_property, partial
from importlib import import_module
from typing import Any, Generic, Literal, Unpack, get_args

from toolpost.basics.errors import UsageError
from toolpost.client.model import Model
from toolpost.journal.database.base import Transaction
from toolpost.journal.reports import audit, listings
from toolpost.journal.reports.pagination import Filters
from toolpost.journal.runs.read import find_run, load_each
from toolpost.journal.store import Location, open_store
from toolpost.machine import views
from toolpost.machine.access import NO_TENANT, Access, Principal, validate_labels
from toolpost.machine.calls.record import Call, call_from, call_of
from toolpost.machine.calls.transitions import CallStatus
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.limits import Limits
from toolpost.machine.resume import due
from toolpost.machine.state import RunStatus
from toolpost.machine.toolset import Effect
from toolpost.runtime import config
from toolpost.runtime.config import AgentConfig, validate_limits, validate_principal
from toolpost.runtime.engine import Engine
from toolpost.runtime.new_runs import CallOptions, Prompt, RunOptions, new_call, new_run
from toolpost.runtime.notifications.receivers import Receiver, Webhook
from toolpost.runtime.results import Delta, OutputT, Run
from toolpost.runtime.sync import make_blocking, make_iterator
from toolpost.runtime.typed_output import Output
from toolpost.system.threads import resolve
from toolpost.tools.quota import Quota, validate_quotas
from toolpost.tools.tool import Tool


class Agent(Generic[OutputT]):
    """A model, the tools that it may call, and the journal that makes those calls safe.

    Each call is validated, checked against scopes, hooks and quotas, put to a person if it is
    risky, and journaled before it runs. A run can be resumed by any process with the same agent.

    Every method is async, and `agent.sync` has the same ones in blocking form. Where a method takes
    `by`, that is a `Principal`, or a name with no scopes. A decision gives the call's run, not yet
    advanced: it goes on at the next `resume`, or at once under a server or a worker.
    """

    def __init__(
        self,
        model: Model | str | Sequence[Model | str] | None,
        tools: Iterable[Tool] = (),
        *,
        name: str = "agent",
        instructions: config.Instructions | None = None,
        limits: Limits | None = None,
        store: Location = None,
        deps: Any = None,
        deps_factory: config.DepsFactory | None = None,
        secrets: Iterable[str | None] = (),
        output: type[OutputT] | None = None,
        budgets: Iterable[Quota] = (),
        after_failure: Literal["continue", "skip"] = "continue",
        notify: Iterable[Receiver | Webhook | str] = (),
        console_url: str | None = None,
        defer_loading: bool | None = None,
    ) -> None:
        """
        Args:
            model: A `Model`, a preset such as "deepseek/deepseek-v4-pro", or a list of those to
                fall back through. With None, the agent only guards calls that come from elsewhere.
            tools: What `@tool`, `mcp.connect`, `openapi.load` and `sql.query` make.
            name: Only an agent of the same name resumes a run, so give each that shares a store
                its own.
            instructions: The system prompt: text, or a function of the principal and the deps.
            limits: The bounds of one run.
            store: A file's path, a postgresql:// URL or ":memory:". By default $TOOLPOST_STORE,
                or else `.toolpost/` in the application's project.
            deps: What tools and hooks get as `ctx.deps`. It is never stored.
            deps_factory: A function of a `Principal` that gives their deps, or a context manager.
            secrets: Values that are masked in everything sent, stored or logged.
            output: A type that the answer must fit. `Run.output` is then an instance of it.
            budgets: Caps on what the model and the tools may cost, across runs.
            after_failure: With "skip", a write that does not succeed skips its reply's later ones.
            notify: Functions of one `Notice`, `Webhook`s, and Apprise's addresses.
            defer_loading: Whether the model must search for tools that do not say themselves. By
                default only when a run would be offered more than 128.
            console_url: The console's address, for links. By default $TOOLPOST_CONSOLE_URL.
        """
        console_url = (console_url or os.environ.get("TOOLPOST_CONSOLE_URL", "")).rstrip(
            "/"
        ) or None
        made = AgentConfig(
            name=name,
            models=config.validate_models(model),
            tools=config.validate_tools(tools),
            instructions=instructions or "",
            limits=validate_limits(limits) or Limits(),
            deps=deps,
            deps_factory=deps_factory,
            secrets=config.validate_secrets(secrets),
            output=None if output in (None, str) else Output(output),
            budgets=validate_quotas(budgets, "budgets"),
            after_failure=after_failure,
            notify=config.validate_receivers(notify, console_url),
            console_url=console_url,
            defer_loading=defer_loading,
        )
        self.name = name
        self._engine = Engine(open_store(store), made)

    @staticmethod
    def from_file(path: str | os.PathLike[str], tools: Iterable[Tool] = ()) -> "Agent[str]":
        """The agent that a toolpost.toml describes, with any more `tools` of your own."""
        # By name, since that module builds on this one.
        agent: Agent[str] = import_module("toolpost.appfile.load").load(path, tools)
        return agent

    @cached_property
    def sync(self) -> "Sync[OutputT]":
        """The same methods, blocking. They work from any thread, and inside Jupyter."""
        return Sync(self)

    # Advancing

    async def run(self, prompt: Prompt, **options: Unpack[RunOptions]) -> Run[OutputT]:
        """Start a run, and advance it until it ends or needs someone.

        Args:
            prompt: Text, an `Image`, a `File`, or a list of those.

        Keyword Args:
            principal (Principal): Whom the run acts for. By default someone with no scopes.
            conversation (str): Your own name for a conversation. The run follows its latest turn.
            after (Run | str): The turn to follow, of the same principal. It must not be running,
                and outside a named conversation it must not be waiting or in doubt either.
            history (list): Earlier messages that were kept elsewhere.
            key (str): Makes starting idempotent: the same key gives the same run.
            labels (dict[str, str]): Up to 16, by which lists, the audit and `erase` can select.
            tools (list): Names or tools, to narrow the agent's.
            tool_choice (str): "auto", "none", "required" or a tool's name.
            instructions (str): In place of the agent's, for this run.
            limits (Limits): In place of the agent's, for this run.
            deps (Any): In place of the agent's. Only `resume(deps=...)` can then advance the run.
        """
        new = new_run(self._engine.config, prompt, options)
        return self._view(await self._engine.start(new, options.get("deps")))

    def stream(
        self, prompt: Prompt, **options: Unpack[RunOptions]
    ) -> AsyncGenerator[Delta | Run[OutputT], None]:
        """As `run`, giving each `Delta` as it happens, and last the `Run`."""
        new = new_run(self._engine.config, prompt, options)
        return self._stream(partial(self._engine.start, new, options.get("deps")))

    async def resume(
        self,
        run_id: str,
        principal: Principal | None = None,
        *,
        limits: Limits | None = None,
        deps: Any = None,
    ) -> Run[OutputT]:
        """Advance a run from where it is. One that is done or cancelled comes back unchanged.

        A failed run goes on, and so does a stopped one that is given `limits` or has room in its
        budget again. With `principal`, the run must be theirs, and takes their current scopes.
        """
        return self._view(await self._resuming(run_id, principal, limits, deps)())

    def stream_resume(
        self,
        run_id: str,
        principal: Principal | None = None,
        *,
        limits: Limits | None = None,
        deps: Any = None,
    ) -> AsyncGenerator[Delta | Run[OutputT], None]:
        """As `resume`, giving each `Delta` as it happens, and last the `Run`."""
        return self._stream(self._resuming(run_id, principal, limits, deps))

    async def call(
        self,
        tool: Tool | str,
        arguments: Mapping[str, Any] | str | None = None,
        principal: Principal | None = None,
        *,
        key: str | None = None,
        conversation: str | None = None,
        labels: Mapping[str, str] | None = None,
        deps: Any = None,
    ) -> Call:
        """Put one call through the whole way, with no model, and give it whatever became of it.

        The same `key` gives the same call, advanced as far as it can go.
        """
        options = CallOptions(principal=principal, key=key, conversation=conversation, deps=deps)
        new = new_call(self._engine.config, tool, arguments, options | {"labels": labels})
        advanced = await self._engine.start(new, deps)
        view = call_of(advanced, advanced.run.first_call)
        if advanced.run.status in ("failed", "stopped"):  # the call alone would not say why
            return replace(view, note=views.reason_of(advanced))
        return view

    # Deciding

    async def approve(
        self,
        call_id: str,
        *,
        by: Principal | str,
        arguments: Mapping[str, Any] | None = None,
        version: int | None = None,
        reason: str | None = None,
    ) -> Run[OutputT]:
        """Let a waiting call run. `arguments` changes those that its tool lists as editable.

        With `version`, it raises ConflictError if the call has changed since it was shown.
        `reason` is for staff and the audit.
        """
        access = Access.of_decider(by)
        return self._view(
            await self._engine.decisions.approve(access, call_id, arguments, version, reason)
        )

    async def deny(
        self,
        call_id: str,
        *,
        by: Principal | str,
        reason: str | None = None,
        version: int | None = None,
    ) -> Run[OutputT]:
        """Refuse a waiting call. The model is told the reason."""
        access = Access.of_decider(by)
        return self._view(await self._engine.decisions.deny(access, call_id, reason, version))

    async def settle(
        self,
        call_id: str,
        *,
        happened: bool,
        result: Any = None,
        by: Principal | str,
        version: int | None = None,
    ) -> Run[OutputT]:
        """Say what became of a call in doubt. `result` is what the model is told."""
        access = Access.of_decider(by)
        return self._view(
            await self._engine.decisions.settle(access, call_id, happened, result, version)
        )

    async def complete(
        self, call_id: str, *, result: Any = None, error: str | None = None, by: Principal | str
    ) -> Run[OutputT]:
        """Give a deferred call its outcome. `error` means that nothing happened."""
        access = Access.of_decider(by)
        return self._view(await self._engine.decisions.complete(access, call_id, result, error))

    async def release(
        self, call_id: str, *, by: Principal | str, reason: str | None = None
    ) -> Run[OutputT]:
        """Say that a done call was undone outside, so that its key and its quota are free again."""
        access = Access.of_decider(by)
        return self._view(await self._engine.decisions.release(access, call_id, reason))

    async def undo(
        self, call_id: str, *, by: Principal | str, reason: str | None = None, deps: Any = None
    ) -> Run[OutputT]:
        """Run a done call's `undo` now, or those of its steps, last first.

        If that succeeds the call is `undone`, and its key and its quota are free again.
        """
        access = Access.of_decider(by)
        asked = await self._engine.decisions.undo(access, call_id, reason, deps is not None)
        return await self.resume(asked.run.id, deps=deps)

    async def reopen(self, call_id: str, *, by: Principal | str, deps: Any = None) -> Call:
        """Ask an expired call again, as a new call for the same principal. Gives the new one."""
        loaded = await self._engine.reopen(Access.of_decider(by), call_id, deps)
        return call_of(loaded, loaded.run.first_call)

    async def disable(
        self,
        tool: Tool | str | None = None,
        tenant: str | None = None,
        *,
        by: Principal | str,
        reason: str | None = None,
    ) -> None:
        """Once this returns, no call of the tool starts in any process. None is all but reads.

        New calls are refused. Waiting and approved ones keep their approvals and their time.
        """
        name = tool.name if isinstance(tool, Tool) else tool
        await self._engine.stop_switch.disable(Access.of_decider(by), name, tenant, reason)

    async def enable(
        self, tool: Tool | str | None = None, tenant: str | None = None, *, by: Principal | str
    ) -> None:
        """Switch on what `disable` switched off with the same arguments."""
        name = tool.name if isinstance(tool, Tool) else tool
        await self._engine.stop_switch.enable(Access.of_decider(by), name, tenant)

    async def cancel(self, run_id: str, principal: Principal | None = None) -> Run[OutputT]:
        """End a run for good, and undo its unfinished action.

        A write that has started is in doubt until its result comes.
        """
        loaded = await self._engine.decisions.cancel(_access_of(principal), run_id)
        is_ours = loaded.run.opened.agent == self.name
        return await self.resume(run_id) if is_ours and due(loaded.run) == 0 else self._view(loaded)

    async def erase(
        self,
        principal: Principal | None = None,
        *,
        label: tuple[str, str] | None = None,
        tenant: str | None = None,
    ) -> int:
        """Remove all that a person typed and was told from the store. Gives the count of runs.

        With `label` in place of a person, it erases the runs of `tenant` that have it.
        """
        return await self._engine.erase(validate_principal(principal), _label(label), tenant)

    # Reading

    async def get(self, run_id: str, principal: Principal | None = None) -> Run[OutputT]:
        """A run as it is now. With `principal`, anyone else's raises NotFoundError."""
        return self._view(await self._engine.read(find_run, _access_of(principal), run_id))

    async def runs(
        self,
        status: RunStatus | None = None,
        principal: Principal | None = None,
        *,
        since: datetime | timedelta | None = None,
        limit: int | None = None,
        before: "Run[Any] | str | datetime | None" = None,
        label: tuple[str, str] | None = None,
    ) -> list[Run[OutputT]]:
        """This agent's runs, newest first. A `timedelta` is an age.

        For the next page, pass the last run of this one as `before`.
        """
        if status not in (None, *get_args(RunStatus)):
            raise UsageError(f"status must be one of {', '.join(get_args(RunStatus))}.")
        if limit is not None and not (type(limit) is int and limit > 0):
            raise UsageError("limit must be a whole number from 1.")
        access = _access_of(principal).within(self.name)
        filters: dict[str, Any] = {
            "status": status,
            "limit": limit,
            "since": _moment(since, self._engine.database.now()),
        }
        filters["label"] = _label(label)
        if isinstance(before, Run | str):
            filters["before"] = before.id if isinstance(before, Run) else before
        else:
            filters["until"] = _moment(before, self._engine.database.now())

        def read(transaction: Transaction) -> list[LoadedRun]:
            rows = listings.runs(transaction, access, **filters)
            return list(load_each(transaction, [row["id"] for row in rows]))

        return [self._view(each) for each in await self._engine.read(read)]

    async def audit(
        self,
        *,
        run: str | None = None,
        tool: str | None = None,
        principal: Principal | str | None = None,
        tenant: str | None = None,
        status: CallStatus | None = None,
        approver: str | None = None,
        effect: Effect | None = None,
        label: tuple[str, str] | None = None,
        since: datetime | timedelta | None = None,
        until: datetime | timedelta | None = None,
        month: str | None = None,
        timezone: str | None = None,
        happened: bool = False,
    ) -> AsyncGenerator[Call, None]:
        """Every call of this agent, oldest first and masked, read a page at a time.

        Args:
            approver: A person who approved it, or the scope that had to.
            since: A call that ran is dated by when it started, and any other by its request.
            month: Such as "2026-01", in `timezone`, such as "Asia/Shanghai". By default in UTC.
            happened: Only one record for each write that took effect and still stands.
        """
        if isinstance(principal, Principal):
            tenant, principal = principal.tenant or NO_TENANT, principal.id
        access = Access.of_whole_store(agent=self.name, tenant=tenant, owner=principal)
        filters = Filters(run=run, tool=tool, status=status, approver=approver, effect=effect)
        filters = replace(
            filters,
            since=_moment(since, self._engine.database.now()),
            until=_moment(until, self._engine.database.now()),
        )
        filters = replace(filters, label=_label(label), happened=happened)
        filters, after = audit.checked(filters, month, timezone), ""
        while True:
            page = await self._engine.read(audit.page, access, filters, after, audit.RUNS_AT_ONCE)
            for record in page.items:
                yield call_from(record)
            if page.next is None:
                return
            after = page.next

    def __repr__(self) -> str:
        return f"Agent({self.name!r}, tools={list(self._engine.config.tools)})"

    def _view(self, loaded: LoadedRun) -> Run[OutputT]:
        output = self._engine.config.output
        return Run(loaded, self._engine.all_turns_before, output.parse if output else None)

    def _resuming(
        self, run_id: str, principal: Principal | None, limits: Limits | None, deps: Any
    ) -> Callable[..., Coroutine[Any, Any, LoadedRun]]:
        if not isinstance(run_id, str):
            raise UsageError("Pass the run's id, such as run.id.")
        access, limits = _access_of(principal), validate_limits(limits)
        return partial(self._engine.resume, access, run_id, principal, limits, deps)

    async def _stream(
        self, advance: Callable[..., Coroutine[Any, Any, LoadedRun]]
    ) -> AsyncGenerator[Delta | Run[OutputT], None]:
        loop = asyncio.get_running_loop()
        deltas: deque[Delta] = deque()
        woken: asyncio.Future[None] = loop.create_future()

        def watch(_: LoadedRun, delta: Delta) -> None:
            deltas.append(delta)
            resolve(woken, None)

        task = asyncio.create_task(advance(watcher=watch))
        task.add_done_callback(lambda _: resolve(woken, None))
        try:
            while deltas or not task.done():
                if deltas:
                    yield deltas.popleft()
                else:
                    woken = loop.create_future()
                    await woken
        finally:
            if not task.done():
                task.cancel()
                await asyncio.wait([task])
        yield self._view(task.result())


class Sync(Generic[OutputT]):
    """An agent's methods, blocking. They work from any thread, and inside Jupyter."""

    def __init__(self, agent: Agent[OutputT]) -> None:
        self.run = make_blocking(agent.run)
        self.stream = make_iterator(agent.stream)
        self.resume = make_blocking(agent.resume)
        self.stream_resume = make_iterator(agent.stream_resume)
        self.call = make_blocking(agent.call)
        self.approve = make_blocking(agent.approve)
        self.deny = make_blocking(agent.deny)
        self.settle = make_blocking(agent.settle)
        self.complete = make_blocking(agent.complete)
        self.release = make_blocking(agent.release)
        self.undo = make_blocking(agent.undo)
        self.reopen = make_blocking(agent.reopen)
        self.disable = make_blocking(agent.disable)
        self.enable = make_blocking(agent.enable)
        self.cancel = make_blocking(agent.cancel)
        self.erase = make_blocking(agent.erase)
        self.audit = make_iterator(agent.audit)
        self.get = make_blocking(agent.get)
        self.runs = make_blocking(agent.runs)


def engine_of(agent: Agent[Any]) -> Engine:
    """For the package's own use: the service, workers, MCP, adapters and the command."""
    return agent._engine  # noqa: SLF001


def move_to_store(agent: Agent[Any], location: Location) -> None:
    """For the command's --store, before the agent has done anything."""
    agent._engine = Engine(open_store(location), engine_of(agent).config)  # noqa: SLF001


def _access_of(principal: Principal | None) -> Access:
    return Access.of_owner(validate_principal(principal))


def _label(given: Any) -> tuple[str, str] | None:
    if given is None:
        return None
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise UsageError('label is a name and a value, such as ("customer", "ana").')
    return next(iter(validate_labels({given[0]: given[1]}).items()))


def _moment(given: datetime | timedelta | None, now: float) -> float | None:
    if given is None:
        return None
    if isinstance(given, timedelta):
        return now - given.total_seconds()
    if isinstance(given, datetime):
        return given.timestamp()
    raise UsageError(f"A time must be a datetime, or a timedelta as an age, not {given!r:.40}.")
