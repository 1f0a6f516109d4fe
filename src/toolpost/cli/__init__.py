"""The `toolpost` command. Each command imports what it needs, so that the rest start quickly."""

import gc
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from toolpost.basics.errors import ToolpostError, UsageError
from toolpost.cli import (
    costs,
    decisions,
    demo,
    diagnostics,
    init,
    openapi,
    removal,
    replay,
    reports,
    run,
    servers,
    switches,
)
from toolpost.cli.terminal import complain

_OBJECTS_BETWEEN_COLLECTIONS = 10_000  # one long request or one import makes thousands

_SECTIONS = {
    "Get started": ("demo", "init", "check", "probe", "openapi"),
    "Run": ("run", "call", "resume", "cancel"),
    "Decide": ("pending", "approve", "deny", "settle", "complete", "release", "reopen"),
    "Stop and mend": ("disable", "undo", "enable"),
    "Look back": ("runs", "show", "audit", "costs", "quotas", "export", "replay"),
    "Remove": ("purge", "erase"),
    "Serve": ("serve", "worker", "gateway", "mcp", "migrate"),
}


class _SectionedGroup(TyperGroup):
    """Typer groups commands only with rich, which would slow the start of every command."""

    def list_commands(self, ctx: Any) -> list[str]:
        return [name for names in _SECTIONS.values() for name in names]

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in _SECTIONS.items():
            rows = [(name.ljust(8), self.commands[name].get_short_help_str(200)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)


app = typer.Typer(
    cls=_SectionedGroup,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (
    demo,
    init,
    run,
    decisions,
    reports,
    costs,
    removal,
    diagnostics,
    replay,
    openapi,
    servers,
    switches,
):
    app.add_typer(group.commands)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("toolpost"))
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Let a model call your functions safely. New here? Try: toolpost demo"""


def main() -> None:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app(prog_name="toolpost")
    except ToolpostError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
