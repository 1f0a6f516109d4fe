"""run, resume and call."""

import shlex
import sys
from collections.abc import Generator
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolpost.basics.errors import UsageError
from toolpost.cli.options import (
    App,
    AsJson,
    For,
    RunId,
    Scopes,
    Store,
    Tenant,
    json_object,
    load_agent,
    load_engine,
    optional_person,
    person,
)
from toolpost.cli.terminal import COLOURS, ask, is_interactive, print_json, say

if TYPE_CHECKING:
    from toolpost import Agent, Limits, Principal, Run
    from toolpost.journal.database.base import Database
    from toolpost.machine.state import RunState

commands = typer.Typer()

EXIT_CODES = {
    "done": 0,
    "failed": 1,
    "waiting": 3,
    "in_doubt": 4,
    "stopped": 5,
    "cancelled": 6,
    "running": 130,
}

Named = Annotated[
    str | None, typer.Option("--conversation", help="Your own name for the conversation.")
]
Labels = Annotated[
    list[str] | None,
    typer.Option("--label", metavar="NAME=VALUE", help="To select it by. Repeat it for more."),
]
Limit = Annotated[
    list[str] | None,
    typer.Option("--limit", help="Change one limit, as in rounds=20. Repeat it for more."),
]


@commands.command()
def run(
    app: App,
    prompt: Annotated[
        str | None, typer.Argument(metavar="[PROMPT]", help="With none, it is a chat.")
    ] = None,
    principal: For = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    after: Annotated[
        str | None, typer.Option(help="The run whose conversation this continues.")
    ] = None,
    conversation: Named = None,
    key: Annotated[
        str | None, typer.Option(help="Starting again with the same key gives the same run.")
    ] = None,
    label: Labels = None,
    limit: Limit = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Run an agent on a prompt, or chat with it."""
    from toolpost.runtime.agent import engine_of

    agent = load_agent(app, store)
    who = optional_person(principal, scope, tenant)
    limits = _changed(engine_of(agent).config.limits, limit)
    terminal = _Terminal(app, agent, who, as_json)
    start = partial(
        agent.sync.stream,
        principal=who,
        conversation=conversation,
        limits=limits,
        labels=_labels(label),
    )
    if prompt is not None:
        finished = terminal.follow(start(prompt, after=after, key=key))
        raise typer.Exit(EXIT_CODES[finished.status])
    if key:
        raise UsageError("--key needs a PROMPT.")
    status = "done"
    while (line := ask("> " if is_interactive() else "")) is not None:
        if line:
            turn = terminal.follow(start(line, after=after))
            after, status = turn.id, turn.status
            if turn.pending and not conversation:
                break
    raise typer.Exit(EXIT_CODES[status])


@commands.command()
def call(
    app: App,
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    arguments: Annotated[str, typer.Argument(metavar="[ARGUMENTS]", help="A JSON object.")] = "{}",
    principal: For = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    conversation: Named = None,
    key: Annotated[
        str | None, typer.Option(help="Calling again with the same key gives the same call.")
    ] = None,
    label: Labels = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Put one call through the agent's checks, with no model."""
    import asyncio

    from toolpost.machine import views
    from toolpost.machine.calls.record import call_record
    from toolpost.runtime.new_runs import new_call

    engine = load_engine(app, store)
    who = optional_person(principal, scope, tenant)
    given = json_object(arguments, "ARGUMENTS")
    new = new_call(
        engine.config,
        tool,
        given,
        {"principal": who, "key": key, "conversation": conversation, "labels": _labels(label)},
    )
    advanced = asyncio.run(engine.start(new))
    made = advanced.run.first_call
    record = call_record(advanced, made)
    if as_json:
        print_json(record)
    else:
        say(f"{made.id} is {made.status.replace('_', ' ')}.", to=sys.stderr)
        say(record["result"] or views.reason_of(advanced) or "")
        print_next_commands(advanced.run, app, engine.database)
    did_not_succeed = advanced.run.status == "done" and made.status != "done"
    raise typer.Exit(1 if did_not_succeed else EXIT_CODES[advanced.run.status])


@commands.command()
def resume(
    app: App,
    run_id: RunId,
    principal: For = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    limit: Limit = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Go on with a run that was paused, interrupted, stopped or failed."""
    from toolpost.journal.runs import leases
    from toolpost.journal.runs.read import find_run
    from toolpost.machine.access import Access, Principal
    from toolpost.runtime.agent import engine_of

    agent = load_agent(app, store)
    engine = engine_of(agent)
    before = engine.read_now(find_run, Access.of_whole_store(tenant=tenant), run_id).run
    who = None
    if principal or scope:
        name, attributes = principal or before.opened.principal, before.attributes
        who = Principal(name, scope or (), before.opened.tenant, attributes)
    if engine.read_now(leases.is_held, run_id):
        say(
            "Another process holds this run. Waiting until it finishes or its lease lapses.",
            to=sys.stderr,
        )
    stream = agent.sync.stream_resume(run_id, who, limits=_changed(before.limits, limit))
    finished = _Terminal(app, agent, who, as_json).follow(stream)
    if before.status == "done" and not as_json:
        say(finished.text)
    raise typer.Exit(EXIT_CODES[finished.status])


def _labels(given: list[str] | None) -> dict[str, str]:
    from toolpost.machine.access import label_from

    return dict(filter(None, map(label_from, given or ())))


def _changed(limits: "Limits", changes: list[str] | None) -> "Limits | None":
    import msgspec

    if not changes:
        return None
    given = dict(change.partition("=")[::2] for change in changes)
    if given.keys() - set(limits.__struct_fields__):
        raise UsageError(
            f"--limit takes NAME=VALUE, with one of {', '.join(limits.__struct_fields__)}."
        )
    try:
        return msgspec.convert(msgspec.structs.asdict(limits) | given, type(limits), strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"--limit: {error}") from None


class _Terminal:
    def __init__(
        self, app: str, agent: "Agent[Any]", who: "Principal | None", as_json: bool
    ) -> None:
        self._app, self._agent, self._who, self._as_json = app, agent, who, as_json

    def follow(self, stream: Generator[Any, None, None]) -> "Run[Any]":
        from toolpost.cli.progress import confirm_inline, watch
        from toolpost.machine import views
        from toolpost.runtime.agent import engine_of
        from toolpost.runtime.results import loaded_run_of

        database = engine_of(self._agent).database
        try:
            run = watch(stream, sys.stderr, self._as_json)
            while run.status == "waiting" and is_interactive() and not self._as_json:
                by = self._who or person(None, None, run.principal.tenant)
                if not confirm_inline(self._agent, run, by):
                    break
                run = watch(self._agent.sync.stream_resume(run.id), sys.stderr)
        except KeyboardInterrupt:
            listing = f"toolpost runs{_store_flag(database)}"
            words = f"\nInterrupted. The run can be resumed. To find it: {listing}"
            say(words, "yellow", to=sys.stderr)
            raise typer.Exit(130) from None
        if self._as_json:
            print_json(views.run_record(loaded_run_of(run)))
        elif run.reason:
            words = f"{run.id} is {run.status.replace('_', ' ')}. {run.reason}"
            say(words, COLOURS.get(run.status), to=sys.stderr)
            print_next_commands(loaded_run_of(run).run, self._app, database)
        return run


def _store_flag(database: "Database") -> str:
    from toolpost.journal.store import open_commands_store

    if database.name == open_commands_store(None).database.name:
        return ""
    return " --store URL" if database.has_workers else f" --store {shlex.quote(database.name)}"


_NEXT_COMMANDS = {
    "waiting": ["approve {}", "deny {} --reason TEXT"],
    "deferred": ["complete {} --result TEXT", "complete {} --error TEXT"],
    "in_doubt": ["settle {} --happened", "settle {} --not-happened"],
}


def print_next_commands(run: "RunState", app: str, database: "Database") -> None:
    lines = []
    for pending in run.open_calls:
        scope = f" --scope {shlex.quote(pending.approver)}" if pending.approver else ""
        lines += [
            each.format(pending.id) + scope for each in _NEXT_COMMANDS.get(pending.status, ())
        ]
    if run.status == "stopped":
        lines.append(f"resume {shlex.quote(app)} {run.id} --limit NAME=VALUE")
    elif run.status not in ("done", "cancelled"):
        lines.append(f"resume {shlex.quote(app)} {run.id}")
    for line in lines:
        say(f"  toolpost {line}{_store_flag(database)}", to=sys.stderr)
