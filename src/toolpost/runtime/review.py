"""Judging held calls by today's tools, with no driver. machine/admission.py has the rule."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from toolpost.basics.errors import NotFoundError
from toolpost.basics.messages import Message
from toolpost.journal import events, leases
from toolpost.journal.database import Database, Transaction
from toolpost.journal.draft import append
from toolpost.machine import admission
from toolpost.machine.admission import HookFailure, Moment
from toolpost.machine.calls import CallState
from toolpost.machine.conversation import Conversation
from toolpost.machine.deploys import needs_review
from toolpost.machine.people import Access
from toolpost.runtime.application import Application
from toolpost.runtime.config import AgentConfig
from toolpost.runtime.facts import Inspection
from toolpost.runtime.waiting import Waiter

logger = logging.getLogger("toolpost")


def loaded_at(config: AgentConfig, database: Database) -> float:
    """How new this process is, on the store's clock."""
    return config.loaded + database.skew


async def check_call(
    app: Application, conversation: Conversation, call: CallState, imported: Sequence[Message] = ()
) -> Inspection:
    """What today's tool says of a call that no driver holds. The deps are opened for its hooks."""
    inspection = Inspection(app, conversation, call)
    if inspection.is_refused:
        return inspection
    try:
        if inspection.tool.runs_hooks:
            await app.open_deps(conversation.run.principal)
    except Exception as error:
        app.log_error(conversation, "The deps_factory raised", error)
        failure = HookFailure("deps_factory", f"raised {type(error).__name__}")
        inspection.facts = replace(inspection.facts, failure=failure)
        return inspection
    try:
        await inspection.consult(float("inf"), imported)
    finally:
        await app.close_deps(conversation)
    return inspection


async def review_call(config: AgentConfig, database: Database, call_id: str) -> None:
    with suppress(NotFoundError, events.DamagedError):
        found = await database.read(lambda t: events.find_call(t, Access.of_whole_store(), call_id))
        await review(config, database, *found)


async def review(
    config: AgentConfig, database: Database, conversation: Conversation, call: CallState
) -> bool:
    """Refuse a held call that no longer fits, or ask about it anew. Gives whether it did either.

    Only a process that is newer than the one which asked does this, so none undoes another's work.
    """
    state, deployed = conversation.run, loaded_at(config, database)
    is_of_this_agent = state.opened.agent == config.name and bool(config.tools)
    if not (is_of_this_agent and needs_review(call, deployed)) or call.has_expired(database.now()):
        return False
    app, tool = Application(config, Waiter()), config.tools_by_any_name.get(call.tool)
    lacks_deps = state.opened.own_deps and tool is not None and tool.runs_hooks
    runs_hooks = call.status == "waiting" and not lacks_deps
    if runs_hooks:
        facts = (await check_call(app, conversation, call)).facts
    else:
        facts = Inspection(app, conversation, call).facts
    verdict = admission.review(
        state, call, facts, Moment(database.now(), deployed=deployed), runs_hooks
    )

    def store(transaction: Transaction) -> None:
        leases.lock(transaction, state.id)
        current, now = events.find_call(transaction, Access.of_whole_store(), call.id)
        if (now.status, now.version) == (call.status, call.version):
            append(transaction, current, lambda _: verdict)

    if verdict:
        await database.write(store)
        logger.info("%s: %s after a deploy", call.id, type(verdict[0]).__name__.lower())
    return bool(verdict)
