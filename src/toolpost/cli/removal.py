"""purge and erase."""

import asyncio
from typing import Annotated

import typer

from toolpost.cli.options import (
    AsJson,
    OnlyLabel,
    OnlyTenant,
    Store,
    Tenant,
    access_to,
    moment,
    open_client,
)
from toolpost.cli.terminal import print_json, say

commands = typer.Typer()


@commands.command()
def purge(
    older_than: Annotated[str, typer.Option(help="An age such as 90d, or a date.")],
    tenant: OnlyTenant = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Remove old finished runs. Keys stay, and so do the earlier turns of runs that stay."""
    removed = open_client(store).purge(access_to(tenant), moment(older_than) or 0)
    if as_json:
        print_json({"removed": removed})
    else:
        say(f"Removed {_runs(removed)}.")


@commands.command()
def erase(
    principal: Annotated[str | None, typer.Argument(metavar="[PRINCIPAL]")] = None,
    label: OnlyLabel = None,
    tenant: Tenant = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """Remove all that a person typed and was told. Their keys and their costs stay."""
    from toolpost.machine.access import Principal, label_from

    person = None if principal is None else Principal(principal, tenant=tenant)
    erased = asyncio.run(open_client(store).erase(person, label_from(label), tenant))
    if as_json:
        print_json({"erased": erased})
    elif erased or tenant:
        say(f"Erased {_runs(erased)}.")
    else:
        say("Erased 0 runs. A person who belongs to a tenant needs --tenant.")


def _runs(count: int) -> str:
    return "1 run" if count == 1 else f"{count} runs"
