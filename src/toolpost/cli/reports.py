"""runs, show and audit."""

import sys
from enum import StrEnum
from typing import Annotated, Any, get_args

import typer

from toolpost.basics.errors import UsageError
from toolpost.basics.redact import printable
from toolpost.cli.options import (
    AsJson,
    Month,
    Only,
    OnlyLabel,
    OnlyTenant,
    Since,
    Store,
    Until,
    Zone,
    access_to,
    moment,
    open_client,
)
from toolpost.cli.terminal import COLOURS, brief, exact, print_json, print_table, say, share, whose

commands = typer.Typer()

Record = dict[str, Any]


class Export(StrEnum):
    table = "table"
    jsonl = "jsonl"
    csv = "csv"


def _check_status(status: str | None, kind: Any) -> None:
    if status not in (None, *get_args(kind)):
        raise UsageError(f"--status must be one of {', '.join(get_args(kind))}.")


@commands.command()
def runs(
    status: Annotated[str | None, typer.Option(help="Only runs in this status.")] = None,
    principal: Only = None,
    tenant: OnlyTenant = None,
    since: Since = None,
    label: OnlyLabel = None,
    before: Annotated[str | None, typer.Option(help="Only runs older than this run.")] = None,
    limit: Annotated[int, typer.Option(min=0, help="How many, newest first. 0 is all.")] = 50,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """List runs."""
    from toolpost.journal.reports import listings
    from toolpost.machine.access import label_from
    from toolpost.machine.state import RunStatus

    _check_status(status, RunStatus)
    found = open_client(store).read_now(
        listings.runs,
        access_to(tenant),
        status=status,
        principal=principal,
        since=moment(since),
        label=label_from(label),
        before=before,
        limit=limit,
    )
    if as_json:
        print_json(found)
        return
    rows = [
        (run["id"], run["status"], whose(run), run["created"][:19], run["title"]) for run in found
    ]
    headings = ("RUN", "STATUS", "PRINCIPAL", "STARTED (UTC)", "PROMPT")
    print_table(headings, rows, "There are no such runs.")


@commands.command()
def show(
    id: Annotated[str, typer.Argument(metavar="RUN_OR_CALL")],
    tenant: OnlyTenant = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show one call, or one run with its requests, calls, decisions and costs."""
    from toolpost.journal.runs.read import find_call, find_run
    from toolpost.machine import views
    from toolpost.machine.calls.record import call_record

    client = open_client(store)
    if id.startswith("call_"):
        _print_call(call_record(*client.read_now(find_call, access_to(tenant), id)), as_json)
        return
    loaded = client.read_now(find_run, access_to(tenant), id)
    run = views.run_record(loaded) | views.offer_record(loaded)
    if as_json:
        print_json(run)
        return
    _print_opening(run)
    for round in views.timeline(loaded.run, run):
        if round["request"]:
            _print_request(round["request"])
        for call in round["calls"]:
            outcome = _decisions(call) + " ".join(filter(None, [call["result"], call["note"]]))
            indent = "      " if call["parent"] or call["undoes"] else "  "
            say(
                f"{indent}→ {brief(call['tool'], 64)} {exact(call['arguments'])}  {call['id']}",
                "cyan",
            )
            say(f"{indent}← {call['status']}: {brief(outcome, 400)}")
    cost = run["cost"]
    model = "unknown" if cost["model"] is None else f"{cost['model']} {cost['model_currency']}"
    tools = f"{cost['tools']} {cost['tools_currency']}"
    say(f"\n{_tokens(run['usage'])}. Model cost {model}. Tool cost {tools}.")


def _print_call(call: Record, as_json: bool) -> None:
    if as_json:
        print_json(call)
        return
    for name, value in call.items():
        if value:
            say(f"{name}: {printable(value) if isinstance(value, str) else exact(value)}")


def _print_opening(run: Record) -> None:
    heading = f"{run['id']}  {run['status']}  for {whose(run)}  {run['created']}"
    say(heading, COLOURS.get(run["status"]), bold=True)
    if run["reason"]:
        say(run["reason"])
    if run["partly_done"]:
        say("It is partly done: one write stands, and a later one did not succeed.", "yellow")
    details = {
        "Conversation": run["conversation"],
        "After": run["after"],
        "Instructions": run["instructions"],
        "Tools": ", ".join(tool["name"] for tool in run["tools"]),
    }
    for label, text in details.items():
        if text:
            say(f"{label}: {text}")
    if run["prompt"]:
        say(f"> {run['prompt']}")


def _print_request(request: Record) -> None:
    heading = f"{request['model']}, {_known(request['seconds'])} s, {_tokens(request['usage'])}"
    if request["summary"]:
        heading += ", to summarise the history"
    say(f"\n{heading}", bold=True)
    if words := request["error"] or request["text"]:
        say(words)


def _known(value: object) -> object:
    return "unknown" if value is None else value


def _tokens(usage: Record) -> str:
    words = f"{_known(usage['input_tokens'])} tokens in"
    if usage["cache_read_tokens"]:
        words += f" ({share(usage['cache_read_tokens'], usage['input_tokens'])} cached)"
    return f"{words}, {_known(usage['output_tokens'])} out"


def _decisions(call: Record) -> str:
    people = {
        "edited": call["edited_by"],
        "approved": " and ".join(call["approved_by"]),
        "denied": call["decided_by"] if call["decision"] == "denied" else None,
        "completed": call["completed_by"],
        "settled": call["settled_by"],
        "released": call["released_by"],
        "undone": call["undone_by"],
    }
    people["refused"] = (
        f"the rule {call['rule']}" if call["status"] == "refused" and call["rule"] else None
    )
    words = [f"{verb} by {who}" for verb, who in people.items() if who]
    if call["flagged"]:
        words.insert(0, "CONTRADICTED")
    return f"[{', '.join(words)}] " if words else ""


@commands.command()
def audit(
    run: Annotated[str | None, typer.Option(help="Only this run's.")] = None,
    tool: Annotated[str | None, typer.Option(help="Only calls of this tool.")] = None,
    principal: Only = None,
    tenant: OnlyTenant = None,
    status: Annotated[str | None, typer.Option(help="Only calls in this status.")] = None,
    since: Since = None,
    until: Until = None,
    month: Month = None,
    timezone: Zone = None,
    label: OnlyLabel = None,
    approver: Annotated[
        str | None, typer.Option(help="Only calls that this person approved, or this scope had to.")
    ] = None,
    effect: Annotated[str | None, typer.Option(help="read, idempotent or write.")] = None,
    happened: Annotated[
        bool, typer.Option("--happened", help="Only writes that took effect and still stand.")
    ] = False,
    switches: Annotated[
        bool, typer.Option("--switches", help="List the uses of disable and enable instead.")
    ] = False,
    format: Annotated[Export, typer.Option(help="jsonl and csv hold every field.")] = Export.table,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """List every call: who asked, who decided and why, and what happened."""
    from toolpost.journal.claims.switches import history as switch_history
    from toolpost.journal.reports.audit import as_csv, audit, checked
    from toolpost.journal.reports.pagination import Filters
    from toolpost.journal.reports.periods import zone_named
    from toolpost.machine.access import label_from

    client, access, zone = open_client(store), access_to(tenant), zone_named(timezone)
    filters = Filters(
        run=run,
        tool=tool,
        principal=principal,
        status=status,
        since=moment(since, zone),
        until=moment(until, zone),
        label=label_from(label),
        approver=approver,
        effect=effect,
        happened=happened,
    )
    filters = checked(filters, month, timezone)
    if switches and (filters != Filters() or format is not Export.table):
        raise UsageError("--switches takes only --tenant, --json and --store.")
    if switches:
        _print_switches(client.read_now(switch_history, access), as_json)
        return
    calls = audit(client.database, access, filters)
    if as_json:
        print_json(list(calls))
    elif format is Export.jsonl:
        sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]
        sys.stdout.writelines(f"{exact(call)}\n" for call in calls)
    elif format is Export.csv:
        sys.stdout.reconfigure(encoding="utf-8", newline="")  # type: ignore[union-attr]
        sys.stdout.writelines(as_csv(client.database, access, filters))
    else:
        headings = ("TIME (UTC)", "CALL", "PRINCIPAL", "TOOL", "STATUS", "SECONDS", "DETAILS")
        print_table(headings, map(_audit_row, calls), "There are no such calls.")


def _print_switches(switches: list[Record], as_json: bool) -> None:
    names = ("disabled_at", "disabled_by", "tool", "tenant", "enabled_at", "enabled_by", "reason")
    if as_json:
        print_json(switches)
    else:
        rows = [[switch[name] for name in names] for switch in switches]
        print_table([name.upper() for name in names], rows, "Nothing was ever switched off.")


def _audit_row(call: Record) -> list[object]:
    outcome = brief(call["result"] or call["note"] or "")
    details = f"{_decisions(call)}{brief(exact(call['arguments']))} → {outcome}"
    tool = brief(call["tool"], 40)
    return [
        call["time"][:19],
        call["id"],
        whose(call),
        tool,
        call["status"],
        call["seconds"],
        details,
    ]
