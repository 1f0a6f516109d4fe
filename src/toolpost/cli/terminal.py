"""Printing. Text from models, tools and users is escaped here, and is never read as markup."""

import json
import logging
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TextIO

import typer

from toolpost.basics.redact import printable, prose

COLOURS = {
    **dict.fromkeys(("done", "ok", "approved"), "green"),
    **dict.fromkeys(("waiting", "stopped", "expired", "ignored", "warning", "refused"), "yellow"),
    **dict.fromkeys(("in_doubt", "failed", "denied", "broken", "error"), "red"),
}


def say(
    text: str = "",
    colour: str | None = None,
    *,
    to: TextIO | None = None,
    end: str = "\n",
    bold: bool = False,
) -> None:
    text = prose(text)
    styled = (colour or bold) and not os.environ.get("NO_COLOR")
    typer.echo(
        (typer.style(text, fg=colour, bold=bold) if styled else text) + end, file=to, nl=False
    )


def complain(text: str) -> None:
    say(text, "red", to=sys.stderr)


def exact(value: object) -> str:
    """One line of JSON in which nothing is invisible."""
    return printable(json.dumps(value, ensure_ascii=False, default=str))


def brief(text: str, length: int = 160) -> str:
    if len(text) > length:
        return printable(text[:length]) + "…"
    return printable(text)


def share(part: int, whole: int | None) -> str:
    return f"{part / whole:.0%}" if whole else ""


def whose(record: Mapping[str, object]) -> str:
    """The person that a run or a call is for."""
    if record["tenant"]:
        return f"{record['principal']} of {record['tenant']}"
    return str(record["principal"])


def print_json(value: object) -> None:
    print(printable(json.dumps(value, ensure_ascii=False, indent=2, default=str), keep="\n"))


def print_table(
    headings: Sequence[str], rows: Iterable[Iterable[object]], empty: str = "Nothing to show."
) -> None:
    """The last column wraps, and the others, which hold ids that people copy, never do."""
    from rich.cells import cell_len
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    cells = [[printable("" if cell is None else str(cell)) for cell in row] for row in rows]
    if not cells:
        say(empty)
        return
    table = Table(box=None, pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(Text(printable(heading)), no_wrap=heading != headings[-1], overflow="fold")
    for row in cells:
        table.add_row(*(Text(cell, COLOURS.get(cell, "")) for cell in row))
    fixed = sum(
        max(map(cell_len, column)) + 2 for column in list(zip(headings, *cells, strict=True))[:-1]
    )
    console = Console(width=max(Console().width if sys.stdout.isatty() else 10_000, fixed + 30))
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def is_interactive() -> bool:
    return sys.stdin is not None and sys.stdin.isatty()


def ask(question: str) -> str | None:
    """None at the end of input."""
    say(question, to=sys.stderr, end="", bold=True)
    line = sys.stdin.readline()
    return line.strip() if line else None


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    logger = logging.getLogger("toolpost")
    if not logger.hasHandlers():  # the app may have set up its own
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
