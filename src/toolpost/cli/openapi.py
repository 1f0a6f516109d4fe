"""openapi: the operations of an API's description, for choosing which to allow."""

from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolpost.cli.options import AsJson
from toolpost.cli.terminal import brief, print_json, print_table, say

if TYPE_CHECKING:
    from toolpost.openapi.tools import OperationSummary

commands = typer.Typer()


@commands.command()
def openapi(
    spec: Annotated[str, typer.Argument(help="A Swagger or OpenAPI description: a file or a URL.")],
    as_json: AsJson = False,
) -> None:
    """List an API's operations, with their effects and sizes in tokens."""
    from toolpost.openapi.tools import survey

    rows = [_row(operation) for operation in survey(spec)]
    if as_json:
        print_json(rows)
        return
    print_table(
        ["OPERATION", "EFFECT", "TOKENS", "ABOUT"],
        map(_cells, rows),
        empty="It describes no operations.",
    )
    if rows:
        usable = sum(row["refused"] is None for row in rows)
        say(f"\n{usable} of {len(rows)} operations can be tools. Name those you want in allow=.")


def _row(operation: "OperationSummary") -> dict[str, Any]:
    from toolpost.diagnose.check import estimate_tokens

    tool = operation.tool
    return {
        "operation": operation.key,
        "route": operation.route,
        "effect": operation.effect,
        "name": tool and tool.name,
        "tokens": tool and estimate_tokens(tool),
        "summary": tool and tool.description.splitlines()[0],
        "refused": operation.refusal,
    }


def _cells(row: dict[str, Any]) -> list[Any]:
    if row["refused"]:
        return [row["operation"], "refused", None, f"{row['route']}: {row['refused']}"]
    about = dict.fromkeys([row["route"], brief(row["summary"], 100)])
    return [row["operation"], row["effect"], row["tokens"], ": ".join(about)]
