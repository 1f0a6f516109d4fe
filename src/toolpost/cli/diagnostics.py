"""check and probe."""

import os
import sys
from typing import Annotated

import typer

from toolpost.basics.errors import UsageError
from toolpost.basics.redact import Masker
from toolpost.cli.options import App, AsJson, BaseUrl, ProtocolOption, load_engine
from toolpost.cli.terminal import COLOURS, print_json, print_table, say

commands = typer.Typer()

KeyVariable = Annotated[
    str | None, typer.Option("--api-key-env", help="The environment variable that holds the key.")
]


@commands.command()
def check(
    app: App,
    ignore: Annotated[
        list[str] | None, typer.Option(help="A kind of finding to leave out. Repeat it for more.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Review an agent's tools. Exits with 1 if it finds anything."""
    from toolpost.diagnose.check import estimate_tokens, review, tokens_when_deferred

    config = load_engine(app).config
    findings = [finding for finding in review(config) if finding.kind not in (ignore or ())]
    tokens = {name: estimate_tokens(tool) for name, tool in config.tools.items()}
    deferred = tokens_when_deferred(config)
    if as_json:
        found = [finding._asdict() for finding in findings]
        print_json({"findings": found, "tokens": tokens, "tokens_when_deferred": deferred})
    else:
        for finding in findings:
            say(
                f"{finding.level} [{finding.kind}] {finding.where}: {finding.problem}",
                COLOURS[finding.level],
            )
            say(f"    {finding.fix}")
        say(
            f"Findings: {len(findings)}. Tools: {len(tokens)}, "
            f"costing about {sum(tokens.values())} tokens a round, or {deferred} with deferral."
        )
    raise typer.Exit(1 if findings else 0)


def key_from(variable: str | None) -> str | None:
    if variable and not os.environ.get(variable):
        raise UsageError("--api-key-env must be the name of an environment variable that is set.")
    return os.environ[variable] if variable else None


@commands.command()
def probe(
    model: Annotated[
        str, typer.Argument(metavar="MODEL", help="provider/name, or a name with --base-url.")
    ],
    base_url: BaseUrl = None,
    protocol: ProtocolOption = None,
    api_key_env: KeyVariable = None,
    as_json: AsJson = False,
) -> None:
    """Find out which tool-calling features an endpoint supports.

    Exits with 1 unless a basic call works.
    """
    import asyncio

    from toolpost.client.model import Model
    from toolpost.diagnose.probe import Probe

    given = {"protocol": protocol and protocol.value, "base_url": base_url}
    target = Model(
        model,
        protocol=protocol.value if protocol else None,
        base_url=base_url,
        api_key=key_from(api_key_env),
    )
    shows_progress = sys.stderr.isatty() and not as_json
    report = asyncio.run(
        Probe(target).run(
            lambda name: say(f"Trying: {name}", to=sys.stderr) if shows_progress else None
        )
    )
    settings = [
        repr(model),
        *(
            f"{name}={value!r}"
            for name, value in (given | report.settings).items()
            if value is not None
        ),
    ]
    if api_key_env:
        settings.append(f"api_key=os.environ[{api_key_env!r}]")
    line = Masker(target.endpoint.secrets()).known(f"Model({', '.join(settings)})")
    spent = {
        "requests": report.requests,
        "input_tokens": report.usage.input_tokens,
        "output_tokens": report.usage.output_tokens,
    }
    if as_json:
        found = {
            "checks": report.checks,
            "quirks": sorted(report.quirks),
            "spent": spent,
            "settings": line,
        }
        print_json({"model": report.model, "protocol": report.protocol, **found})
    else:
        print_table(("CHECK", "VERDICT", "DETAIL"), [list(row.values()) for row in report.checks])
        say(
            "\nrefused: by the endpoint. ignored: not done by the model, or by the endpoint. "
            "broken: an unsound reply."
        )
        say(f"Quirks: {'; '.join(sorted(report.quirks)) or 'none seen'}.")
        say(
            "Spent: {requests} requests, {input_tokens} tokens in, {output_tokens} out.".format(
                **spent
            )
        )
        say(f"Use: {line}")
    passed = {row["check"] for row in report.checks if row["verdict"] == "ok"}
    raise typer.Exit(0 if passed & {"basic call", "streaming"} else 1)
