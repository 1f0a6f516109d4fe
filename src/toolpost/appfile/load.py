"""Building an agent from a file."""

import logging
import os
import threading
import time
from collections.abc import Iterable
from concurrent import futures
from dataclasses import replace
from typing import Any

from toolpost.appfile.sources import Source, quota_from, sources_in
from toolpost.appfile.tables import AppFile, QuotaTable
from toolpost.basics.errors import ToolpostError, UpstreamError, UsageError
from toolpost.journal.default_location import DEFAULT_PATH
from toolpost.machine.limits import Limits
from toolpost.runtime.agent import Agent, engine_of
from toolpost.runtime.config import validate_tools
from toolpost.runtime.engine import Engine
from toolpost.system.config_files import Document
from toolpost.system.service_tables import CorsTable, JwtSettings, PrincipalTable
from toolpost.system.threads import workers
from toolpost.tools.tool import Tool

START_SECONDS = 20.0  # for all servers at once. A slower one's tools come later.
RETRY_SECONDS = 5.0

_SETTINGS = {
    "name": str,
    "instructions": str,
    "console_url": str,
    "notify": list[str],
    "after_failure": str,
    "defer_loading": bool,
}

logger = logging.getLogger("toolpost")


def load(
    path: str | os.PathLike[str], tools: Iterable[Tool] = (), store: str | None = None
) -> Agent:
    document = Document.from_toml(path, AppFile.__struct_fields__).with_variables()
    tables = document.tables("quotas", QuotaTable)
    quotas = {name: quota_from(document, name, table) for name, table in tables.items()}
    budgets = document.section("budgets", list[str]) or []
    if unknown := set(budgets) - quotas.keys():
        raise document.mistake("budgets", f"there is no [quotas.{min(unknown)}]")
    settings: dict[str, Any] = {
        name: document.section(name, kind) for name, kind in _SETTINGS.items()
    }
    model: Any = document.section("model", str | list[str])  # type: ignore[arg-type]
    limits = _limits(document)
    _check_service_tables(document)
    loadings = {source: _begin_loading(source) for source in sources_in(document, quotas)}
    futures.wait(loadings.values(), START_SECONDS)
    tools, down = list(tools), []
    for source, loading in loadings.items():
        try:
            tools += loading.result(timeout=0)
        except (UpstreamError, TimeoutError) as error:
            why = str(error) or f"It gave no answer in {START_SECONDS:g} seconds."
            logger.warning(
                "%s is down, and its tools will come when it is up. %s", source.place, why
            )
            down.append(source)
    store = store or document.store() or os.environ.get("TOOLPOST_STORE")
    try:
        agent: Agent = Agent(
            model,
            tools,
            limits=limits,
            store=store or document.path_to(str(DEFAULT_PATH)),
            budgets=[quotas[name] for name in budgets],
            **{name: value for name, value in settings.items() if value is not None},
        )
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    engine, lock = engine_of(agent), threading.Lock()
    unavailable = frozenset(name for source in down for name in source.names)
    engine.reconfigure(replace(engine.config, file=document, unavailable=unavailable))
    for source in down:
        waiting = (engine, source, loadings[source], lock)
        threading.Thread(target=_wait_for, args=waiting, daemon=True).start()
    return agent


def _check_service_tables(document: Document) -> None:
    """Their form alone, since only a server needs the tokens."""
    document.tables("principals", PrincipalTable)
    document.section("jwt", JwtSettings)
    document.section("cors", CorsTable)


def _limits(document: Document) -> Limits | None:
    if unknown := set(document.names("limits")).difference(Limits.__struct_fields__):
        listed = ", ".join(Limits.__struct_fields__)
        raise document.mistake(f"limits.{min(unknown)}", f"there is no such limit, only {listed}")
    return document.section("limits", Limits)


def _begin_loading(source: Source) -> futures.Future[list[Tool]]:
    """In a daemon thread, since an executor would wait for a hung server at exit."""
    loading: futures.Future[list[Tool]] = futures.Future()

    def load_tools() -> None:
        try:
            loading.set_result(source.tools())
        except Exception as error:
            loading.set_exception(error)

    workers.start(load_tools)
    return loading


def _wait_for(
    engine: Engine, source: Source, loading: futures.Future[list[Tool]], lock: threading.Lock
) -> None:
    """Its pending calls are kept meanwhile."""
    while True:
        try:
            found = loading.result()
            with lock:
                config = engine.config
                tools = validate_tools([*config.tools.values(), *found])
                unavailable = config.unavailable - source.names
                engine.reconfigure(replace(config, tools=tools, unavailable=unavailable))
        except UpstreamError:
            time.sleep(RETRY_SECONDS)
            loading = _begin_loading(source)
            continue
        except ToolpostError as error:
            logger.error("%s is up, and cannot be used. %s", source.place, error)
        else:
            logger.info("%s is up, and its tools are offered.", source.place)
        return
