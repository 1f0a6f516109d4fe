"""export and replay."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolpost.basics import money
from toolpost.basics.errors import UsageError
from toolpost.cli.diagnostics import KeyVariable, key_from
from toolpost.cli.options import (
    App,
    AsJson,
    BaseUrl,
    OnlyTenant,
    ProtocolOption,
    RunId,
    Since,
    Store,
    access_to,
    load_engine,
    moment,
)
from toolpost.cli.terminal import ask, complain, is_interactive, print_json, print_table, say

if TYPE_CHECKING:
    from toolpost.client.model import Model
    from toolpost.replay.model import Comparison, ModelReplay, Spending
    from toolpost.replay.recording import Source
    from toolpost.runtime.config import AgentConfig
    from toolpost.runtime.engine import Engine

commands = typer.Typer()

_COUNTS = ("calls", "differ", "unjudged")


@commands.command()
def export(
    run_id: RunId,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="By default, standard output.")
    ] = None,
    tenant: OnlyTenant = None,
    store: Store = None,
) -> None:
    """Write a run's conversation as JSON, with stand-ins for its sensitive values."""
    from toolpost.journal.store import open_commands_store
    from toolpost.replay import file
    from toolpost.replay.store import StoredRuns, untouched

    with untouched(open_commands_store(store).database) as reader:
        recordings = list(StoredRuns(reader, access_to(tenant), of=[run_id]))
    data = file.export(recordings).encode()
    if output is None:
        sys.stdout.buffer.write(data)
        return
    try:
        output.write_bytes(data)
    except OSError as error:
        raise UsageError(f"{output} cannot be written: {error.strerror}.") from None


@commands.command()
def replay(
    app: App,
    targets: Annotated[list[str] | None, typer.Argument(metavar="[RUN... | FILE...]")] = None,
    since: Since = None,
    tenant: OnlyTenant = None,
    model: Annotated[
        str | None, typer.Option(help="Also ask this model: one of the agent's, or provider/name.")
    ] = None,
    base_url: BaseUrl = None,
    protocol: ProtocolOption = None,
    api_key_env: KeyVariable = None,
    price: Annotated[
        str | None, typer.Option(metavar="IN,OUT", help="USD a million tokens, if not listed.")
    ] = None,
    max_cost: Annotated[
        str | None, typer.Option(metavar="AMOUNT", help="Stop before spending more than this.")
    ] = None,
    store: Store = None,
    as_json: AsJson = False,
) -> None:
    """List the recorded calls that would go differently today. Exits with 1 if there is any.

    Hooks run, and tools do not. The store is not written.
    """
    import asyncio

    from toolpost.replay.model import ModelReplay, model_named

    settings = {"base_url": base_url, "protocol": protocol and protocol.value}
    settings |= {"api_key": key_from(api_key_env), "price": _price(price)}
    settings = {name: value for name, value in settings.items() if value}
    if (settings or max_cost) and not model:
        raise UsageError(
            "--base-url, --protocol, --api-key-env, --price and --max-cost need --model."
        )
    limit = None if max_cost is None else money.amount(max_cost, "--max-cost")
    engine = load_engine(app, store)
    other = model_named(engine.config, model, **settings) if model else None

    async def run(runs: "Source") -> dict[str, Any]:
        report = await _report_policy(engine.config, runs, as_json)
        if other:
            replaying = ModelReplay(engine.config, other, runs)
            report["model"] = await _report_model(replaying, other, limit, as_json)
        return report

    with (
        _selected(engine, targets or [], moment(since), tenant) as runs,
        redirect_stdout(sys.stderr if as_json else sys.stdout),  # a hook may print
    ):
        report = asyncio.run(run(runs))
    if as_json:
        print_json(report)
    compared = report.get("model", {})
    differs = any(total["differ"] for total in report["tools"].values())
    raise typer.Exit(int(differs or bool(compared.get("differences") or compared.get("stopped"))))


@contextmanager
def _selected(
    engine: "Engine", targets: list[str], since: float | None, tenant: str | None
) -> Iterator["Source"]:
    from toolpost.replay.file import ExportedRuns
    from toolpost.replay.store import StoredRuns, untouched

    files = [each for each in targets if Path(each).exists() or not _is_run_id(each)]
    run_ids = [each for each in targets if each not in files]
    if [bool(files), bool(run_ids), since is not None].count(True) != 1:
        raise UsageError("Say what to replay, in one way: runs, exported files, or --since 7d.")
    if files:
        yield ExportedRuns(files, tenant)
        return
    with untouched(engine.database) as reader:
        access = access_to(tenant).within(engine.config.name)
        yield StoredRuns(reader, access, of=run_ids, since=since)


def _is_run_id(text: str) -> bool:
    return text.startswith("run_") and "." not in text


def _price(text: str | None) -> Any:
    if text is None:
        return None
    if text.count(",") != 1:
        raise UsageError("--price is two numbers, for input and output, such as 0.3,1.2.")
    return dict(zip(("input", "output"), text.split(","), strict=True))


async def _report_policy(config: "AgentConfig", runs: "Source", as_json: bool) -> dict[str, Any]:
    """Text is printed as it is found, so that a long report is not held in memory."""
    from toolpost.replay.findings import Difference, Unjudged
    from toolpost.replay.policy import replay_policy

    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    unjudged: Counter[str] = Counter()
    differences = []
    async for finding in replay_policy(config, runs):
        totals[finding.tool]["calls"] += 1
        if isinstance(finding, Unjudged):
            totals[finding.tool]["unjudged"] += 1
            unjudged[finding.why] += 1
        elif isinstance(finding, Difference):
            totals[finding.tool]["differ"] += 1
            if as_json:
                differences.append(asdict(finding))
            else:
                say(repr(finding))
    tools = {tool: {name: totals[tool][name] for name in _COUNTS} for tool in sorted(totals)}
    if not as_json:
        if any(total["differ"] for total in tools.values()):
            say()
        rows = [[tool, *total.values()] for tool, total in tools.items()]
        empty = f"There are no calls to replay for the agent {config.name!r}."
        print_table(("TOOL", "CALLS", "DIFFER", "UNJUDGED"), rows, empty)
    for why, count in unjudged.items():
        say(f"Unjudged ({count}): {why}.", "yellow", to=sys.stderr)
    return {"differences": differences, "tools": tools}


async def _report_model(
    replaying: "ModelReplay", model: "Model", limit: Decimal | None, as_json: bool
) -> dict[str, Any]:
    from toolpost.replay.model import check_priced

    if limit is not None:
        await check_priced(model)
    estimate = await replaying.estimate()
    size = f"{estimate.requests} requests, of about {estimate.usage.total_tokens} tokens in all"
    say(f"\n{model.name} will get {size}. Estimated cost: {estimate}.", to=sys.stderr)
    is_free = not (estimate.unpriced or any(estimate.costs.values()))
    must_ask = limit is None and not is_free and is_interactive()
    if must_ask and (ask("Go on? [y/N] ") or "").lower() not in ("y", "yes"):
        return {"differences": [], "estimate": _record(estimate), "stopped": "It was declined."}

    found = await replaying.compare(limit, lambda done: _show_progress(done, estimate.requests))
    if not as_json:
        _print_comparison(found)
    if found.stopped:
        complain(f"Stopped after {found.recorded.requests} of {estimate.requests}. {found.stopped}")
    return {
        "differences": [asdict(difference) for difference in found.differences],
        "estimate": _record(estimate),
        "recorded": _record(found.recorded),
        "replayed": _record(found.replayed),
        "stopped": found.stopped,
    }


def _show_progress(done: int, total: int) -> None:
    """One line on a terminal, and about twenty in a log."""
    is_last = done >= total
    if sys.stderr.isatty():
        sys.stderr.write("\r")
        say(f"Asked {done} of {total}.", to=sys.stderr, end="\n" if is_last else "")
    elif is_last or done % max(1, total // 20) == 0:
        say(f"Asked {done} of {total}.", to=sys.stderr)


def _print_comparison(found: "Comparison") -> None:
    for heading, writes_differ in (("Writes that differ", True), ("Other differences", False)):
        if some := [each for each in found.differences if each.writes_differ == writes_differ]:
            say(f"\n{heading}", bold=True)
            for difference in some:
                say(repr(difference))
    say(f"\n{len(found.differences)} of {found.recorded.requests} replies differ.")
    rows = [
        [side, spent.requests, spent.usage.input_tokens, spent.usage.output_tokens, spent]
        for side, spent in (("recorded", found.recorded), ("replayed", found.replayed))
    ]
    print_table(("", "REQUESTS", "TOKENS IN", "TOKENS OUT", "COST"), rows)


def _record(spent: "Spending") -> dict[str, Any]:
    return {
        "requests": spent.requests,
        "input_tokens": spent.usage.input_tokens,
        "output_tokens": spent.usage.output_tokens,
        "cost": {currency: money.format_amount(cost) for currency, cost in spent.costs.items()},
        "unknown_cost": spent.unpriced,
    }
