"""disable and enable."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from toolpost.cli.options import By, OnlyTenant, OptionalApp, Store, access_to, open_client, person
from toolpost.cli.terminal import say

if TYPE_CHECKING:
    from toolpost.machine.access import Access
    from toolpost.runtime.store_client import StoreClient

commands = typer.Typer()

ToolName = Annotated[
    str | None, typer.Argument(metavar="[TOOL]", help="With none, everything but reads.")
]


@commands.command()
def disable(
    tool: ToolName = None,
    reason: Annotated[
        str | None, typer.Option(help="The staff of each tenant that it covers see it.")
    ] = None,
    by: By = None,
    tenant: OnlyTenant = None,
    app: OptionalApp = None,
    store: Store = None,
) -> None:
    """Stop a tool in every process. Waiting and approved calls keep their approvals."""
    client = open_client(store, app, must_exist=True)
    asyncio.run(client.stop_switch.disable(_holder(by), tool, tenant, reason))
    print_what_is_off(client, tenant)


@commands.command()
def enable(
    tool: ToolName = None,
    by: By = None,
    tenant: OnlyTenant = None,
    app: OptionalApp = None,
    store: Store = None,
) -> None:
    """Switch a tool on again."""
    client = open_client(store, app, must_exist=True)
    asyncio.run(client.stop_switch.enable(_holder(by), tool, tenant))
    if not print_what_is_off(client, tenant):
        say("Everything is on.")


def _holder(by: str | None) -> "Access":
    return replace(access_to(None, person(by, None)), is_bare_name=True)


def print_what_is_off(client: "StoreClient", tenant: str | None) -> bool:
    from toolpost.journal.claims import switches

    found = client.read_now(switches.history, access_to(tenant), only_off=True)
    for switch in found:
        what, where = switch["tool"] or "Every write", switch["tenant"] or "every tenant"
        words = f"{what} is off for {where}, by {switch['disabled_by']}. {switch['reason']}"
        say(words.strip(), "yellow")
    return bool(found)
