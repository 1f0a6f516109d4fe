"""pending, approve, deny, settle, complete, release, undo and cancel. Most need the store alone."""

import asyncio
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolpost.basics.errors import ToolpostError, UsageError
from toolpost.basics.json_text import columns_of
from toolpost.basics.redact import printable
from toolpost.cli.options import (
    AsJson,
    By,
    CallId,
    OnlyTenant,
    OptionalApp,
    RunId,
    Scopes,
    Store,
    Tenant,
    access_to,
    json_object,
    load_engine,
    open_client,
    person,
)
from toolpost.cli.run import print_next_commands
from toolpost.cli.switches import print_what_is_off
from toolpost.cli.terminal import complain, exact, print_json, print_table, say, whose

if TYPE_CHECKING:
    from toolpost.machine.access import Access
    from toolpost.machine.history.conversation import LoadedRun
    from toolpost.runtime.store_client import StoreClient

commands = typer.Typer()

CallIds = Annotated[list[str], typer.Argument(metavar="CALL...")]
Reason = Annotated[str | None, typer.Option(help="It is kept in the audit.")]


@commands.command()
def pending(tenant: OnlyTenant = None, store: Store = None, as_json: AsJson = False) -> None:
    """List the calls that wait, are deferred or are in doubt, with their exact arguments."""
    from toolpost.journal.reports import listings
    from toolpost.machine.calls.record import call_record

    client = open_client(store)
    page = client.read_now(listings.pending, access_to(tenant))
    calls = [call_record(*found, exact=True) for found in page.items]
    if as_json:
        print_json(calls)
        return
    print_what_is_off(client, tenant)
    if not calls:
        say("Nothing waits for a person.")
    for call in calls:
        _print_pending(call)


def _print_pending(call: dict[str, Any]) -> None:
    from toolpost.machine.calls.record import previews_in, values_in

    heading = f"{call['id']}  {call['status']}  {call['tool']}"
    heading += f"  for {whose(call)}  in {call['run_id']}"
    say(heading, bold=True)
    if call["summary"]:
        say(f"    {printable(call['summary'])}")
    for name, value in values_in(call):
        say(f"    {printable(name)} = {exact(value)}")
    for label, preview in previews_in(call):
        _print_preview(label, preview)
    details = {"Approver": call["approver"], "Expires": call["expires"], "Note": call["note"]}
    details |= {"May use": ", ".join(call["step_tools"]), "Step of": call["parent"]}
    if call["status"] == "waiting":
        details["Editable"] = ", ".join(call["editable"])
    if call["status"] == "waiting" and call["approvals"] > 1:
        given = ", ".join(call["approved_by"]) or "nobody"
        details["Approvals"] = f"{call['approvals']} people, so far {given}"
    for label, text in details.items():
        if text:
            say(f"    {label}: {printable(text)}")


def _print_preview(label: str, preview: Any) -> None:
    say(f"    {label}:")
    if columns := columns_of(preview):
        print_table(columns, [[exact(row.get(name)) for name in columns] for row in preview])
    elif isinstance(preview, dict):
        for name, value in preview.items():
            say(f"        {printable(name)}: {exact(value)}")
    else:
        say(f"        {exact(preview)}")


def _decider(by: str | None, scopes: list[str] | None, tenant: str | None) -> "Access":
    return access_to(tenant, person(by, scopes, tenant))


def _report(
    records: "StoreClient",
    done: str,
    decision: "Coroutine[Any, Any, LoadedRun]",
    app: str | None,
) -> None:
    run = asyncio.run(decision).run
    status = "ready to go on" if run.status == "running" else run.status.replace("_", " ")
    say(f"{done} {run.id} is {status}.".strip())
    if run.is_undoing:
        say("What it did stands until a server, a worker or resume has undone it.", "yellow")
    print_next_commands(run, app or "APP", records.database)


def _report_each(
    records: "StoreClient",
    done: str,
    call_ids: list[str],
    decide: "Callable[[str], Coroutine[Any, Any, LoadedRun]]",
    app: str | None,
) -> None:
    """One that cannot be decided does not stop the rest."""
    if len(call_ids) == 1:
        _report(records, done, decide(call_ids[0]), app)
        return
    has_failed = False
    for call_id in call_ids:
        try:
            _report(records, f"{call_id}: {done}", decide(call_id), app)
        except ToolpostError as error:
            has_failed = True
            complain(f"{call_id}: {error}")
    raise typer.Exit(int(has_failed))


@commands.command()
def approve(
    call_ids: CallIds,
    reason: Reason = None,
    arguments: Annotated[
        str | None, typer.Option(help="Changes to editable arguments, as JSON. It needs --app.")
    ] = None,
    by: By = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    app: OptionalApp = None,
    store: Store = None,
) -> None:
    """Let waiting calls run when their runs are resumed."""
    if arguments is not None and app is None:
        raise UsageError("An edit is checked by the tool's own rules, so it needs --app APP.")
    if arguments is not None and len(call_ids) > 1:
        raise UsageError("--arguments edits one call at a time.")
    changes = None if arguments is None else json_object(arguments, "--arguments")
    records = open_client(store, app)
    decider = _decider(by, scope, tenant)
    decide = partial(records.decisions.approve, decider, arguments=changes, reason=reason)
    _report_each(records, "Approved.", call_ids, decide, app)


@commands.command()
def deny(
    call_ids: CallIds,
    reason: Annotated[
        str | None, typer.Option(help="The model reads it, and so may the customer.")
    ] = None,
    by: By = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    store: Store = None,
) -> None:
    """Refuse waiting calls."""
    records = open_client(store)
    decide = partial(records.decisions.deny, _decider(by, scope, tenant), reason=reason)
    _report_each(records, "Denied.", call_ids, decide, None)


@commands.command()
def settle(
    call_id: CallId,
    happened: Annotated[
        bool | None, typer.Option("--happened/--not-happened", help="What you found.")
    ] = None,
    result: Annotated[str | None, typer.Option(help="What the model is told.")] = None,
    by: By = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    store: Store = None,
) -> None:
    """Say whether a call in doubt happened."""
    if happened is None:
        raise UsageError(
            "Find out what became of the call, then pass --happened or --not-happened."
        )
    records = open_client(store)
    decision = records.decisions.settle(_decider(by, scope, tenant), call_id, happened, result)
    _report(records, "Settled.", decision, None)


@commands.command()
def complete(
    call_id: CallId,
    result: Annotated[
        str | None, typer.Option(help="What the model is told: text or JSON.")
    ] = None,
    error: Annotated[str | None, typer.Option(help="Why nothing happened.")] = None,
    by: By = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    app: OptionalApp = None,
    store: Store = None,
) -> None:
    """Give a deferred call its outcome."""
    if (result is None) == (error is None):
        raise UsageError("Pass --result if it happened, or --error if it did not.")
    value: Any = result
    with suppress(UsageError):  # an object passes the tool's filter of fields
        value = json_object(result or "", "--result")
    records = open_client(store, app)
    decision = records.decisions.complete(_decider(by, scope, tenant), call_id, value, error)
    _report(records, "Completed.", decision, app)


@commands.command()
def release(
    call_id: CallId,
    reason: Reason = None,
    by: By = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    store: Store = None,
) -> None:
    """Say that a done call was undone, so that its key and its quota are free again."""
    records = open_client(store)
    decision = records.decisions.release(_decider(by, scope, tenant), call_id, reason)
    _report(records, "Released.", decision, None)


@commands.command()
def reopen(
    call_id: CallId,
    app: Annotated[str, typer.Option(metavar="APP", help="The agent, whose rules judge it anew.")],
    by: By = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    store: Store = None,
) -> None:
    """Ask an expired call again, as a new call."""
    engine = load_engine(app, store)
    run = asyncio.run(engine.reopen(_decider(by, scope, tenant), call_id)).run
    say(f"It is now {run.first_call.id}, which is {run.first_call.status}.")
    print_next_commands(run, app, engine.database)


@commands.command()
def undo(
    call_id: CallId,
    reason: Reason = None,
    by: By = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    app: OptionalApp = None,
    store: Store = None,
) -> None:
    """Reverse a done call by its tool's undo: at once with --app, or when its run is resumed."""
    from toolpost.runtime.engine import Engine

    records = open_client(store, app)
    decision = records.decisions.undo(_decider(by, scope, tenant), call_id, reason)
    if not isinstance(records, Engine):
        _report(records, "It will be undone.", decision, None)
        return
    run = asyncio.run(records.resume(access_to(tenant), asyncio.run(decision).run.id)).run
    call = run.calls[call_id]
    say(f"{call.id} is {call.status.replace('_', ' ')}. {call.note}".strip())
    print_next_commands(run, app or "APP", records.database)
    raise typer.Exit(0 if call.status in ("undone", "failed") else 1)


@commands.command()
def cancel(
    run_id: RunId, by: By = None, scope: Scopes = None, tenant: Tenant = None, store: Store = None
) -> None:
    """End a run for good."""
    records = open_client(store)
    _report(records, "", records.decisions.cancel(_decider(by, scope, tenant), run_id), None)
