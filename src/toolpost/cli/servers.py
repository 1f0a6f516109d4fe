"""serve, gateway, mcp, worker and migrate."""

import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolpost.basics.errors import UsageError
from toolpost.cli.options import (
    App,
    BaseUrl,
    For,
    Host,
    Port,
    ProtocolOption,
    Scopes,
    Store,
    Tenant,
    load_agent,
    load_engine,
    optional_person,
)
from toolpost.cli.terminal import log_to_stderr, say

if TYPE_CHECKING:
    from toolpost import Agent

commands = typer.Typer()

Config = Annotated[Path | None, typer.Option(help="A TOML file.")]


def _token() -> str:
    import secrets

    if not (token := os.environ.get("TOOLPOST_TOKEN", "").strip()):
        token = secrets.token_urlsafe(24)
        say(f"TOOLPOST_TOKEN is not set, so the token for this start is: {token}")
    return token


def serve_agent(
    agent: "Agent[Any]",
    host: str,
    port: int,
    config: Path | None = None,
    most_unfinished: int = 100,
    origins: Sequence[str] = (),
) -> None:
    from toolpost.runtime.agent import engine_of
    from toolpost.runtime.notifications.chats import ChatAddress
    from toolpost.service import create_app
    from toolpost.system import asgi

    database = engine_of(agent).database
    database.read_now(lambda _: None)  # an unusable store is an error at start
    service = create_app(
        agent,
        config=config,
        token=_token(),
        max_unfinished_runs=most_unfinished,
        allowed_origins=origins,
    )
    log_to_stderr()
    workers = "\nRuns advance in `toolpost worker`." if database.has_workers else ""

    def announce(url: str) -> None:
        for receiver in engine_of(agent).config.notify:
            if isinstance(receiver, ChatAddress):
                receiver.console_url = receiver.console_url or f"{url}/console"
        say(f"Serving on {url}, with the console at {url}/console{workers}")

    asgi.serve(service, host, port, 3, announce)


@commands.command()
def serve(
    app: App,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    config: Config = None,
    max_unfinished_runs: Annotated[int, typer.Option(min=1, help="For each principal.")] = 100,
    allow_origin: Annotated[
        list[str] | None, typer.Option(help="A site whose pages may call the API. Repeat for more.")
    ] = None,
    store: Store = None,
) -> None:
    """Serve runs over HTTP, with the approval console."""
    serve_agent(load_agent(app, store), host, port, config, max_unfinished_runs, allow_origin or ())


@commands.command()
def gateway(
    config: Config = None,
    base_url: BaseUrl = None,
    protocol: ProtocolOption = None,
    normalize: Annotated[
        bool, typer.Option("--normalize", help="Re-encode on the same protocol too.")
    ] = False,
    host: Host = "127.0.0.1",
    port: Port = 8080,
    workers: Annotated[int, typer.Option(min=1, help="Processes, which share all limits.")] = 1,
) -> None:
    """Translate between Chat Completions, Messages and Responses."""
    if workers > 1:  # prometheus_client reads this as it is imported
        metrics = tempfile.TemporaryDirectory(prefix="toolpost-metrics-")
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = metrics.name
    from toolpost.gateway import create_app
    from toolpost.system import asgi

    by_file = config and not (base_url or protocol or normalize)
    by_flags = base_url and protocol and not config
    if not (by_file or by_flags):
        raise UsageError("Give either --config FILE, or --base-url URL with --protocol P.")
    app = create_app(
        config,
        base_url=base_url,
        protocol=protocol.value if protocol else None,
        normalize=normalize,
    )
    if not (app.asks_for_keys or asgi.is_loopback(host)):
        raise UsageError(
            f"Anyone who reaches {host} could spend your key. "
            "Add client keys under [keys] in --config."
        )
    log_to_stderr()
    asgi.serve(app, host, port, 300, lambda url: say(f"Gateway on {url}"), workers)


@commands.command()
def mcp(
    app: App,
    principal: For = None,
    scope: Scopes = None,
    tenant: Tenant = None,
    wait: Annotated[
        float, typer.Option(min=0, help="Seconds that a call waits for a person's decision.")
    ] = 25,
    port: Annotated[
        int | None, typer.Option(help="Serve streamable HTTP on this loopback port, not stdio.")
    ] = None,
    store: Store = None,
) -> None:
    """Serve an agent's tools to MCP clients."""
    import asyncio

    from toolpost.machine.access import ANONYMOUS
    from toolpost.mcp.http import for_one_token
    from toolpost.mcp.server import Caller, ToolServer
    from toolpost.system import asgi

    who = optional_person(principal, scope, tenant) or ANONYMOUS
    engine = load_engine(app, store)
    caller = Caller(who, engine.config.console_url, wait)
    log_to_stderr()
    if port is None:
        asyncio.run(ToolServer(engine, lambda _: caller).serve_stdio())
    else:
        asgi.serve(
            for_one_token(engine, caller, _token()),
            "127.0.0.1",
            port,
            3,
            lambda url: say(f"MCP on {url}/mcp", to=sys.stderr),
        )


@commands.command()
def worker(
    app: App,
    concurrency: Annotated[int, typer.Option(min=1, help="Runs at once.")] = 32,
    store: Store = None,
) -> None:
    """Advance the runs of a PostgreSQL store."""
    import asyncio

    from toolpost.worker import work

    engine = load_engine(app, store)
    log_to_stderr()
    asyncio.run(work(engine, concurrency))


@commands.command()
def migrate(store: Store = None) -> None:
    """Prepare a store, or bring it up to this version."""
    from toolpost.journal.database.tables import VERSION
    from toolpost.journal.store import open_commands_store

    database = open_commands_store(store).database
    if database.has_workers:
        from toolpost import worker

        worker.migrate(database)
    database.read_now(lambda _: None)
    say(f"{database.name} is ready, at format {VERSION}.")
