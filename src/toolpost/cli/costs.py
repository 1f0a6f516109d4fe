"""costs and quotas."""

from dataclasses import replace
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

import typer

from toolpost.basics.errors import UsageError
from toolpost.basics.money import format_amount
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
from toolpost.cli.terminal import print_json, print_table, share

if TYPE_CHECKING:
    from toolpost.journal.reports.costs import Total

commands = typer.Typer()


@commands.command()
def costs(
    by: Annotated[
        list[str] | None,
        typer.Option(
            help="day (the default), model, tool, principal, tenant or key. Repeat to combine."
        ),
    ] = None,
    principal: Only = None,
    tenant: OnlyTenant = None,
    agent: Annotated[
        str | None, typer.Option(help="Only the agent of this name, as its console shows.")
    ] = None,
    since: Since = None,
    until: Until = None,
    month: Month = None,
    timezone: Zone = None,
    label: OnlyLabel = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Add up model and tool costs, keeping currencies apart."""
    from toolpost.journal.reports.costs import GROUPINGS, totals
    from toolpost.journal.reports.periods import within_month, zone_named
    from toolpost.machine.access import label_from

    words = list(dict.fromkeys(word.strip() for item in by or ["day"] for word in item.split(",")))
    if set(words) - set(GROUPINGS):
        raise UsageError(f"--by takes {', '.join(GROUPINGS)}.")
    zone = zone_named(timezone)
    start, end = within_month(month, zone, moment(since, zone), moment(until, zone))
    found = open_client(store).read_now(
        totals,
        replace(access_to(tenant), agent=agent),
        words,
        principal=principal,
        since=start,
        until=end,
        zone=zone,
        label=label_from(label),
    )
    if as_json:
        print_json([total.record() for total in found])
        return
    rows = [_row(total) for total in found]
    print_table(list(rows[0]) if rows else [], [row.values() for row in rows], "Nothing was spent.")


def _row(total: "Total") -> dict[str, object]:
    return {word.upper(): label for word, label in total.group.items()} | {
        "REQUESTS": total.requests,
        "TOKENS IN": _partly(total.input_tokens, total.unknown_usage, total.requests),
        "CACHED": share(total.cached_tokens, total.input_tokens),
        "TOKENS OUT": _partly(total.output_tokens, total.unknown_usage, total.requests),
        "MODEL COST": _partly(format_amount(total.model_cost), total.unknown_cost, total.requests),
        "CALLS": total.calls,
        "TOOL COST": format_amount(total.tool_cost),
        "CURRENCY": total.currency,
    }


def _partly(known: object, unknown: int, requests: int) -> str:
    if not unknown:
        return str(known)
    return "unknown" if unknown == requests else f"{known} + unknown"


@commands.command()
def quotas(
    name: Annotated[str | None, typer.Option(help="Only the quota or budget of this name.")] = None,
    principal: Only = None,
    tenant: OnlyTenant = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Show how much of each quota and budget is used."""
    from toolpost.journal.claims.quotas import report
    from toolpost.machine.access import Access

    access = Access.of_whole_store(tenant=tenant, owner=principal)
    totals = open_client(store).read_now(report, access, name)
    if as_json:
        print_json(totals)
        return
    rows = [
        [total[field] for field in ("name", "kind", "tenant", "used", "limit")]
        + [_window(total["window_seconds"]), total["subject"]]
        for total in totals
    ]
    headings = ("NAME", "KIND", "TENANT", "USED", "LIMIT", "WINDOW", "WHOSE")
    print_table(headings, rows, "No quota or budget has been drawn on.")


def _window(seconds: float | None) -> str:
    if seconds is None:
        return "for ever"
    return str(timedelta(seconds=seconds)).removesuffix(", 0:00:00")
