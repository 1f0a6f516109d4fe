"""Judging held calls by today's tools, with no driver. machine/calls/admission.py has the rule."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from msgspec.structs import replace

from toolpost.basics.errors import NotFoundError
from toolpost.basics.messages import Message
from toolpost.journal.database.base import Database, Transaction
from toolpost.journal.runs import leases
from toolpost.journal.runs.append import append
from toolpost.journal.runs.read import DamagedError, find_call
from toolpost.machine.access import Access
from toolpost.machine.calls import admission
from toolpost.machine.calls.admission import HookFailure, Moment
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.deploys import needs_review
from toolpost.machine.history.conversation import LoadedRun
from toolpost.runtime.call_check import CallCheck
from toolpost.runtime.config import AgentConfig
from toolpost.runtime.dependencies import Dependencies
from toolpost.runtime.interrupts import Waiter

logger = logging.getLogger("toolpost")


def loaded_at(config: AgentConfig, database: Database) -> float:
    """How new this process is, on the store's clock."""
    return config.loaded + database.skew


async def check_call(
    dependencies: Dependencies, loaded: LoadedRun, call: CallState, imported: Sequence[Message] = ()
) -> CallCheck:
    """What today's tool says of a call that no driver holds. The deps are opened for its hooks."""
    check = CallCheck(dependencies, loaded, call)
    if check.is_refused:
        return check
    try:
        if check.tool.runs_hooks:
            await dependencies.open_deps(loaded.run.principal)
    except Exception as error:
        dependencies.log_error(loaded, "The deps_factory raised", error)
        failure = HookFailure("deps_factory", f"raised {type(error).__name__}")
        check.facts = replace(check.facts, failure=failure)
        return check
    try:
        await check.run_hooks(float("inf"), imported)
    finally:
        await dependencies.close_deps(loaded)
    return check


async def review_call(config: AgentConfig, database: Database, call_id: str) -> None:
    with suppress(NotFoundError, DamagedError):
        found = await database.read(lambda t: find_call(t, Access.of_whole_store(), call_id))
        await review(config, database, *found)


async def review(
    config: AgentConfig, database: Database, loaded: LoadedRun, call: CallState
) -> bool:
    """Refuse a held call that no longer fits, or ask about it anew. Gives whether it did either.

    Only a process that is newer than the one which asked does this, so none undoes another's work.
    """
    state, deployed = loaded.run, loaded_at(config, database)
    is_of_this_agent = state.opened.agent == config.name and bool(config.tools)
    if call.tool in config.unavailable:
        return False
    if not (is_of_this_agent and needs_review(call, deployed)) or call.has_expired(database.now()):
        return False
    dependencies, tool = Dependencies(config, Waiter()), config.tools_by_any_name.get(call.tool)
    lacks_deps = state.opened.own_deps and tool is not None and tool.runs_hooks
    runs_hooks = call.status == "waiting" and not lacks_deps
    if runs_hooks:
        facts = (await check_call(dependencies, loaded, call)).facts
    else:
        facts = CallCheck(dependencies, loaded, call).facts
    verdict = admission.review(
        state, call, facts, Moment(database.now(), deployed=deployed), runs_hooks
    )

    def store(transaction: Transaction) -> None:
        leases.lock(transaction, state.id)
        current, now = find_call(transaction, Access.of_whole_store(), call.id)
        if (now.status, now.version) == (call.status, call.version):
            append(transaction, current, lambda _: verdict)

    if verdict:
        await database.write(store)
        logger.info("%s: %s after a deploy", call.id, type(verdict[0]).__name__.lower())
    return bool(verdict)
