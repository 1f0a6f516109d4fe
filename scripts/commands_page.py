"""Writes docs/commands.md from the command's own help."""

from pathlib import Path

import typer

from toolpost.cli import app

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"


def text() -> str:
    root = typer.main.get_command(app)
    context = root.make_context("toolpost", [], resilient_parsing=True, terminal_width=100)
    parts = ["# Commands", "This page is made from `toolpost --help` by `make docs`."]
    for name in root.list_commands(context):
        command = root.get_command(context, name)
        own = command.make_context(name, [], parent=context, resilient_parsing=True)
        parts += [f"## {name}", f"```text\n{command.get_help(own)}\n```"]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(text())
