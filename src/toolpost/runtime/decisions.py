"""Approving, denying, settling and their like. machine/calls/commands.py has the rules."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from toolpost.basics.errors import NotFoundError, UsageError
from toolpost.basics.json_text import fix_surrogates
from toolpost.basics.redact import Masker
from toolpost.basics.text import was_cut
from toolpost.journal.claims import repeats
from toolpost.journal.database.base import Database, Transaction
from toolpost.journal.runs import leases
from toolpost.journal.runs.append import EventBuffer, append
from toolpost.journal.runs.read import find_call, find_run, load_state
from toolpost.machine import events as ev
from toolpost.machine import resume
from toolpost.machine.access import Access, Principal
from toolpost.machine.calls import commands
from toolpost.machine.calls.actions import WHOLE_RESULT_BYTES, needs_whole_result
from toolpost.machine.calls.admission import Moment
from toolpost.machine.calls.outcomes import escalations
from toolpost.machine.calls.transitions import CallState, run_of
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.limits import Limits
from toolpost.machine.state import RunState
from toolpost.runtime import liveness

if TYPE_CHECKING:
    from toolpost.runtime.config import AgentConfig

MAX_REASON_LENGTH = 2000

Command = Callable[[Transaction, RunState, CallState], list[ev.Event]]

logger = logging.getLogger("toolpost")


class _TrialOverError(Exception):
    """Rolls back an edit that was only being tried."""

    def __init__(self, loaded: LoadedRun) -> None:
        self.loaded = loaded


class Decisions:
    """Each gives the run as it is afterwards. `version` is the `Call` that its maker was shown."""

    def __init__(
        self, database: Database, config: "AgentConfig | None", changed: Callable[[], None]
    ) -> None:
        """With no `config` there are no tools to consult, so edits cannot be made."""
        self._database = database
        self._config = config
        self._changed = changed

    async def approve(
        self,
        access: Access,
        call_id: str,
        arguments: Mapping[str, Any] | None = None,
        version: int | None = None,
        reason: str | None = None,
    ) -> LoadedRun:
        words = self._reason(reason)
        loaded, seen = await self._find(access, call_id)
        if await self.review(loaded, seen):
            shown, (loaded, seen) = seen, await self._find(access, call_id)
            commands.check_unchanged_by_review(loaded.run, shown, seen, access)
        if arguments is not None and (edited := self._with_changes(loaded, seen, arguments)):
            commands.check_version(seen, version)
            if after_edit := await self._edit(access, loaded, seen, *edited, reason=words):
                return after_edit

        def approve(transaction: Transaction, state: RunState, call: CallState) -> list[ev.Event]:
            approval = commands.approve(state, call, access, transaction.now(), words)
            if approval:
                commands.check_version(call, seen.version if version is None else version)
            return approval

        return await self._decide(access, call_id, approve, "approved")

    async def try_edit(
        self, access: Access, call_id: str, arguments: Mapping[str, Any]
    ) -> LoadedRun | None:
        """The run as this edit would leave it, unstored. None if the edit changes no value."""
        loaded, seen = await self._find(access, call_id)
        edited = self._with_changes(loaded, seen, arguments)
        if edited is None:
            return None
        try:
            return await self._edit(access, loaded, seen, *edited, is_trial=True)
        except _TrialOverError as trial:
            return trial.loaded

    async def deny(
        self, access: Access, call_id: str, reason: str | None = None, version: int | None = None
    ) -> LoadedRun:
        words = self._reason(reason)
        await self._find(access, call_id)

        def deny(transaction: Transaction, state: RunState, call: CallState) -> list[ev.Event]:
            denial = commands.deny(state, call, access, words, transaction.now())
            if denial:
                commands.check_version(call, version)
            return denial

        return await self._decide(access, call_id, deny, "denied")

    async def settle(
        self,
        access: Access,
        call_id: str,
        happened: bool,
        result: Any = None,
        version: int | None = None,
    ) -> LoadedRun:
        if not isinstance(happened, bool):
            raise UsageError("happened must be True or False.")
        loaded, seen = await self._find(access, call_id)
        text, whole = self._result(loaded, seen, result)
        is_news = commands.settle(loaded.run, seen, access, happened, text, "over")
        if is_news and not happened and await liveness.of(self._database, call_id) == "silent":
            await liveness.watched(self._database, call_id)

        def settle(transaction: Transaction, state: RunState, call: CallState) -> list[ev.Event]:
            alive = leases.liveness(transaction, call_id)
            settlement = commands.settle(state, call, access, happened, text, alive, whole)
            commands.check_version(call, version)
            return settlement

        what = "settled as happened" if happened else "settled as not happened"
        return await self._decide(access, call_id, settle, what)

    async def complete(
        self,
        access: Access,
        call_id: str,
        result: Any = None,
        error: str | None = None,
        *,
        is_tools_own: bool = True,
    ) -> LoadedRun:
        """A result that is the tool's own must fit its type. A person's words need not."""
        if error is not None and result is not None:
            raise UsageError("Pass result or error, not both.")
        if error is not None and not (isinstance(error, str) and error.strip()):
            raise UsageError("error must be text that tells the model why nothing happened.")
        loaded, seen = await self._find(access, call_id)
        if error is None:
            text, whole = self._result(loaded, seen, result, is_tools_own)
        else:
            text, whole = self._mask()(fix_surrogates(error)), None

        def complete(_: Transaction, state: RunState, call: CallState) -> list[ev.Event]:
            return commands.complete(state, call, access, error is None, text or "Done.", whole)

        return await self._decide(access, call_id, complete, "completed")

    async def release(self, access: Access, call_id: str, reason: str | None = None) -> LoadedRun:
        words = self._reason(reason)

        def release(_: Transaction, state: RunState, call: CallState) -> list[ev.Event]:
            return commands.release(state, call, access, words)

        return await self._decide(access, call_id, release, "released")

    async def undo(
        self, access: Access, call_id: str, reason: str | None = None, has_own_deps: bool = False
    ) -> LoadedRun:
        """The undo runs when the run is next advanced."""
        words = self._reason(reason)

        def undo(_: Transaction, state: RunState, call: CallState) -> list[ev.Event]:
            events = commands.undo(state, call, access, words)
            resume.check_deps(state, has_own_deps)
            return events

        return await self._decide(access, call_id, undo, "to be undone")

    async def cancel(self, access: Access, run_id: str) -> LoadedRun:
        by = access.person.id if access.person else None
        return await self._amend(access, run_id, lambda state: commands.cancel(state, by))

    async def reopen_run(
        self,
        access: Access,
        run_id: str,
        limits: Limits | None = None,
        principal: Principal | None = None,
    ) -> LoadedRun:
        """Make a failed or stopped run due again, for a worker to advance."""
        return await self._amend(
            access, run_id, lambda state: resume.reopened(state, limits, principal)
        )

    async def review(self, loaded: LoadedRun, call: CallState) -> bool:
        """Whether a deploy has changed what a held call needs, or left it unable to run."""
        if self._config is None:
            return False
        from toolpost.runtime.deploy_review import review

        has_changed = await review(self._config, self._database, loaded, call)
        if has_changed:
            self._changed()
        return has_changed

    async def escalate_if_due(self, call_id: str) -> None:
        """With no server or worker, nobody else would notice that a call is overdue."""
        run_id, now = run_of(call_id), self._database.now()
        with suppress(NotFoundError):
            if escalations(await self._database.read(lambda t: load_state(t, run_id)), now):
                await self._amend(Access.of_whole_store(), run_id, partial(escalations, now=now))

    # Edits

    def _with_changes(
        self, loaded: LoadedRun, call: CallState, arguments: Mapping[str, Any]
    ) -> tuple[str, list[str]] | None:
        from toolpost.runtime.edits import with_changes

        return with_changes(loaded.run, call, arguments)

    async def _edit(
        self,
        access: Access,
        seen: LoadedRun,
        shown: CallState,
        text: str,
        names: list[str],
        is_trial: bool = False,
        reason: str = "",
    ) -> LoadedRun | None:
        """The new values go the whole way. It gives None if they are the old ones after all."""
        from toolpost.runtime.deploy_review import loaded_at
        from toolpost.runtime.edits import check_edited_call
        from toolpost.runtime.new_runs import check_no_secret

        commands.check_edit(seen.run, shown, access, names, self._database.now())
        if self._config is None:
            raise UsageError("An edit is checked by the tool's own rules, so it needs the app.")
        check_no_secret(text, self._mask())
        edited = dataclasses.replace(shown, given=text, values=None, hold=None, status="queued")
        check = await check_edited_call(self._config, self._database, seen, edited)
        if commands.changes_no_value(shown, check.facts.values):
            return None
        deployed = loaded_at(self._config, self._database)

        def edit(transaction: Transaction) -> LoadedRun:
            repeats.lock_claims(transaction, seen.run, check.facts)
            leases.lock(transaction, seen.run.id)
            loaded, call = find_call(transaction, access, shown.id)
            now, buffer, judged = transaction.now(), EventBuffer(loaded), check.of(loaded, call)
            hold = commands.check_edit(loaded.run, call, access, names, now)
            commands.check_version(call, shown.version)
            buffer.record(commands.edit(call, access, text), now)
            claims = repeats.read_claims(transaction, loaded, call, judged.facts, now)
            verdict = judged.verdict(claims, Moment(now, deployed=deployed))
            buffer.record(commands.after_edit(call, verdict), now)
            approval = commands.editors_approval(loaded.run, call, hold, access, now, reason)
            buffer.record(approval, now)
            buffer.flush(transaction)
            if is_trial:
                raise _TrialOverError(loaded)
            return loaded

        return self._made(access, shown.id, "edited", await self._database.write(edit))

    # Storing

    async def _find(self, access: Access, call_id: str) -> tuple[LoadedRun, CallState]:
        _check_call_id(call_id)
        await self.escalate_if_due(call_id)
        return await self._database.read(lambda t: find_call(t, access, call_id))

    async def _decide(self, access: Access, call_id: str, command: Command, what: str) -> LoadedRun:
        _check_call_id(call_id)

        def decide(transaction: Transaction) -> LoadedRun:
            leases.lock(transaction, run_of(call_id))
            loaded, call = find_call(transaction, access, call_id)
            decided = command(transaction, loaded.run, call)
            return append(transaction, loaded, lambda _: decided)

        return self._made(access, call_id, what, await self._database.write(decide))

    async def _amend(
        self, access: Access, run_id: str, change: Callable[[RunState], list[ev.Event]]
    ) -> LoadedRun:
        def amend(transaction: Transaction) -> LoadedRun:
            leases.lock(transaction, run_id)
            loaded = find_run(transaction, access, run_id)
            commands.check_may_steer(loaded.run, access)
            return append(transaction, loaded, change)

        loaded = await self._database.write(amend)
        self._changed()
        return loaded

    def _made(self, access: Access, call_id: str, what: str, loaded: LoadedRun) -> LoadedRun:
        logger.info("%s: %s by %s", call_id, what, access.person and access.person.id)
        self._changed()
        return loaded

    # What people pass

    def _mask(self) -> Masker:
        return self._config.masker() if self._config else Masker()

    def _reason(self, reason: str | None) -> str:
        return validate_reason(reason, self._config)

    def _result(
        self, loaded: LoadedRun, call: CallState, value: Any, is_tools_own: bool = False
    ) -> tuple[str, str | None]:
        """What the model is sent, and the whole of it if that was cut and code will read it.

        A deferred result passes the tool's filter of fields, as its direct result would.
        """
        from toolpost.tools.results.render import render

        if value is None:
            return "", None
        tool = (
            self._config.tools_by_any_name.get(call.tool) if self._config and is_tools_own else None
        )
        returns = tool.returns if tool else None
        reveal = tool.policy.reveal if tool else frozenset()
        rendered = partial(render, value, returns, mask=self._mask(), reveal=reveal)
        try:
            text, _ = rendered(limit=loaded.run.limits.result_bytes)
            is_needed = needs_whole_result(call) and was_cut(text)
            return text, rendered(limit=WHOLE_RESULT_BYTES)[0] if is_needed else None
        except (ValueError, TypeError, RecursionError):
            if returns:
                raise UsageError(
                    f"result does not fit the type that {call.tool} returns."
                ) from None
            raise UsageError("result must be text, a JSON-like value or a model.") from None


def validate_reason(reason: str | None, config: "AgentConfig | None") -> str:
    if not isinstance(reason, str | None) or len(reason or "") > MAX_REASON_LENGTH:
        raise UsageError(f"A reason is text of at most {MAX_REASON_LENGTH} characters.")
    mask = config.masker() if config else Masker()
    return mask(fix_surrogates(reason or "").replace("\0", "\ufffd"))


def _check_call_id(call_id: object) -> None:
    if not isinstance(call_id, str):
        raise UsageError("Pass the call's id, such as run.pending[0].id.")
