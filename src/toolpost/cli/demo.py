"""demo."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from toolpost.basics.errors import UsageError
from toolpost.cli.diagnostics import KeyVariable, key_from
from toolpost.cli.options import BaseUrl, Port, ProtocolOption

commands = typer.Typer()

_FOLDER = Path(".toolpost")
_STORE = ".toolpost/demo.db"


@commands.command()
def demo(
    model: Annotated[
        str | None, typer.Option(help="A real model, as provider/name. By default, a scripted one.")
    ] = None,
    base_url: BaseUrl = None,
    protocol: ProtocolOption = None,
    api_key_env: KeyVariable = None,
    serve: Annotated[
        bool, typer.Option("--serve", help="Open the approval console on the order desk.")
    ] = False,
    port: Port = 8000,
    store: Annotated[
        str | None,
        typer.Option(help=f"With --serve: a path or a postgresql:// URL. By default {_STORE}."),
    ] = None,
) -> None:
    """See an order desk ask before a refund, and pay it once through a crash and a deploy."""
    from toolpost.cli import demo_tour
    from toolpost.demo.desk import make_agent, make_model

    settings = {
        "name": model,
        "base_url": base_url,
        "protocol": protocol and protocol.value,
        "api_key": key_from(api_key_env),
    }
    if serve:
        store = store or _STORE
        demo_tour.serve(make_agent(_FOLDER, make_model(**settings), store=store), port)
        return
    if store:
        raise UsageError("--store goes with --serve. The tour keeps nothing.")
    with tempfile.TemporaryDirectory(prefix="toolpost-demo-", ignore_cleanup_errors=True) as folder:
        agent = make_agent(Path(folder), make_model(**settings))
        raise typer.Exit(0 if demo_tour.play(agent, Path(folder), settings) else 1)
