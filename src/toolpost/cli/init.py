"""init: a first toolpost.toml."""

import json
from pathlib import Path
from typing import Annotated

import typer

from toolpost.basics.credentials import SHORTEST_SECRET
from toolpost.basics.errors import UsageError
from toolpost.cli.terminal import say

commands = typer.Typer()


@commands.command()
def init(
    source: Annotated[
        str, typer.Argument(help="An editor's mcp.json, an MCP address or an OpenAPI description.")
    ],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file to write.")] = Path(
        "toolpost.toml"
    ),
) -> None:
    """Write a toolpost.toml in which every tool needs approval."""
    from toolpost.appfile.starter import TOKEN_VARIABLE, Starter

    if output.exists():
        raise UsageError(f"{output} is already there. Remove it, or name another with --output.")
    starter = Starter(output.absolute().parent)
    text = starter.text_from(source)
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"{output} cannot be written: {error.strerror}.") from None
    for problem in starter.problems:
        say(problem, "yellow")
    say(f"Wrote {output}, with no secret in it. Set these variables:")
    token = f"a token that you make up, of {SHORTEST_SECRET} characters or more"
    for name, meaning in ({TOKEN_VARIABLE: token} | starter.variables).items():
        say(f"  {name}: {meaning}")
    entry = {"type": "http", "url": "http://127.0.0.1:8000/mcp"}
    headers = {"Authorization": f"Bearer ${{{TOKEN_VARIABLE}}}"}
    say(f"Then run `toolpost serve {output}`, and give your editor this in place of its servers:")
    say(json.dumps({"mcpServers": {"toolpost": entry | {"headers": headers}}}, indent=2))
    say("Approve calls at /console with the token that `serve` prints. Keep it from the editor.")
