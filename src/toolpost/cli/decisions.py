"""pending, approve, deny, settle, complete, release, undo and cancel. Most need the store alone."""

import asyncio
from collections.abc import Coroutine
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolpost.basics.errors import UsageError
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
    open_client,
    person,
)
from toolpost.cli.run import print_next_commands
from toolpost.cli.terminal import exact, print_json, say, whose

if TYPE_CHECKING:
    from toolpost.machine.access import Access
    from toolpost.machine.history.conversation import LoadedRun
    from toolpost.runtime.store_client import StoreClient

commands = typer.Typer()

Reason = Annotated[str | None, typer.Option(help="It is kept in the audit.")]


@commands.command()
def pending(tenant: OnlyTenant = None, store: Store = None, as_json: AsJson = False) -> None:
    """List the calls that wait, are deferred or are in doubt, with their exact arguments."""
    from toolpost.journal.reports import listings
    from toolpost.machine.calls.record import call_record

    page = open_client(store).read_now(listings.pending, access_to(tenant))
    calls = [call_record(*found, exact=True) for found in page.items]
    if as_json:
        print_json(calls)
        return
    if not calls:
        say("Nothing waits for a person.")
    for call in calls:
        _print_pending(call)


def _print_pending(call: dict[str, Any]) -> None:
    heading = f"{call['id']}  {call['status']}  {call['tool']}"
    heading += f"  for {whose(call)}  in {call['run_id']}"
    say(heading, bold=True)
    if call["summary"]:
        say(f"    {printable(call['summary'])}")
    for name, value in [*call["arguments"].items(), *(call["bound"] or {}).items()]:
        say(f"    {printable(name)} = {exact(value)}")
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
    print_next_commands(run, app or "APP", records.database)


@commands.command()
def approve(
    call_id: CallId,
    arguments: Annotated[
        str | None, typer.Option(help="Changes to editable arguments, as JSON. It needs --app.")
    ] = None,
    by: By = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    app: OptionalApp = None,
    store: Store = None,
) -> None:
    """Let a waiting call run when its run is resumed."""
    if arguments is not None and app is None:
        raise UsageError("An edit is checked by the tool's own rules, so it needs --app APP.")
    changes = None if arguments is None else json_object(arguments, "--arguments")
    records = open_client(store, app)
    decision = records.decisions.approve(_decider(by, scope, tenant), call_id, changes)
    _report(records, "Approved.", decision, app)


@commands.command()
def deny(
    call_id: CallId,
    reason: Annotated[
        str | None, typer.Option(help="The model reads it, and so may the customer.")
    ] = None,
    by: By = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    store: Store = None,
) -> None:
    """Refuse a waiting call."""
    records = open_client(store)
    decision = records.decisions.deny(_decider(by, scope, tenant), call_id, reason)
    _report(records, "Denied.", decision, None)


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
