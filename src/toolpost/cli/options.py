"""Arguments that several commands share, and what they name."""

import getpass
import importlib
import importlib.util
import re
import sys
import time
from contextlib import redirect_stdout
from datetime import UTC, datetime, tzinfo
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from toolpost.basics.durations import duration_in
from toolpost.basics.errors import ToolpostError, UsageError

if TYPE_CHECKING:
    from toolpost.machine.access import Access, Principal
    from toolpost.runtime.agent import Agent
    from toolpost.runtime.engine import Engine
    from toolpost.runtime.store_client import StoreClient


class Protocol(StrEnum):
    chat = "chat"
    messages = "messages"
    responses = "responses"


App = Annotated[
    str, typer.Argument(metavar="APP", help="toolpost.toml, file.py or module:attribute.")
]
RunId = Annotated[str, typer.Argument(metavar="RUN")]
CallId = Annotated[str, typer.Argument(metavar="CALL")]
Store = Annotated[
    str | None,
    typer.Option(
        help="A path or a postgresql:// URL. "
        "By default the agent's, $TOOLPOST_STORE or the nearest .toolpost/runs.db."
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
By = Annotated[str | None, typer.Option(help="Who decides. By default the system user.")]
Scopes = Annotated[
    list[str] | None,
    typer.Option("--scope", help="A scope that this person holds. Repeat it for more."),
]
For = Annotated[str | None, typer.Option("--principal", help="Who the run acts for.")]
Only = Annotated[str | None, typer.Option("--principal", help="Only this principal's.")]
Tenant = Annotated[str | None, typer.Option(help="The tenant that this person belongs to.")]
OnlyTenant = Annotated[str | None, typer.Option("--tenant", help="Only this tenant's.")]
OptionalApp = Annotated[
    str | None,
    typer.Option("--app", metavar="APP", help="The agent, so that its tools' rules are consulted."),
]
Since = Annotated[
    str | None,
    typer.Option(help="A date or time (ISO 8601, UTC unless it says), or an age: 90m, 12h, 7d."),
]
Until = Annotated[str | None, typer.Option(help="As --since. This moment itself is left out.")]
Month = Annotated[str | None, typer.Option(help="Only this month, such as 2026-01.")]
Zone = Annotated[
    str | None,
    typer.Option(help="Of months, days and dates, such as Asia/Shanghai. By default UTC."),
]
OnlyLabel = Annotated[
    str | None, typer.Option("--label", metavar="NAME=VALUE", help="Only runs with this label.")
]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
BaseUrl = Annotated[str | None, typer.Option(help="The endpoint's address.")]
ProtocolOption = Annotated[Protocol | None, typer.Option(help="The endpoint's protocol.")]


def moment(text: str | None, zone: tzinfo = UTC) -> float | None:
    if text is None:
        return None
    if (age := duration_in(text)) is not None:
        return time.time() - age.total_seconds()
    try:
        parsed = datetime.fromisoformat(text.strip())
    except ValueError:
        raise UsageError(
            f"{text!r} is no time. Write an age such as 7d, or a date such as 2026-01-31."
        ) from None
    return parsed.replace(tzinfo=parsed.tzinfo or zone).timestamp()


def person(name: str | None, scopes: list[str] | None, tenant: str | None = None) -> "Principal":
    from toolpost.machine.access import Principal

    return Principal(name or getpass.getuser(), scopes or (), tenant)


def optional_person(
    name: str | None, scopes: list[str] | None, tenant: str | None
) -> "Principal | None":
    return person(name, scopes, tenant) if name or scopes or tenant else None


def access_to(tenant: str | None, by: "Principal | None" = None) -> "Access":
    """Whoever runs the command holds the store, so with no --tenant it reaches every tenant."""
    from toolpost.machine.access import Access

    return Access.of_whole_store(tenant=tenant, person=by)


def json_object(text: str, option: str) -> dict[str, Any]:
    from toolpost.basics.json_text import StrictError, loads_strict

    try:
        value = loads_strict(text)
    except StrictError as error:
        raise UsageError(f"{option} must be a JSON object, and {error}.") from None
    if not isinstance(value, dict):
        raise UsageError(f'{option} must be a JSON object, such as {{"amount": 20}}.')
    return value


def open_client(
    location: str | None, app: str | None = None, must_exist: bool = False
) -> "StoreClient":
    """A mistyped path must not look like an empty store."""
    from toolpost.journal.store import open_commands_store, open_store
    from toolpost.runtime.store_client import StoreClient

    if app:
        return load_engine(app, location)
    store = open_commands_store(location)
    if store.database.has_workers or Path(store.database.name).exists():
        return StoreClient(store)
    if location or must_exist:
        raise UsageError(f"There is no store at {store.database.name}.")
    return StoreClient(open_store(":memory:"))


def load_engine(target: str, store: str | None = None) -> "Engine":
    from toolpost.runtime.agent import engine_of

    return engine_of(load_agent(target, store))


def load_agent(target: str, store: str | None = None) -> "Agent[Any]":
    from toolpost.runtime.agent import Agent, move_to_store

    if target.lower().endswith(".toml"):
        from toolpost.appfile.load import load

        return load(target, store=store)
    name, attribute = target, ""
    if re.search(r":\w+$", target):
        name, attribute = target.rsplit(":", 1)
    with redirect_stdout(sys.stderr):  # standard output is for the command's own result
        module = _import(name)
    agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
    if not attribute and len(set(map(id, agents.values()))) == 1:
        attribute = next(iter(agents))
    agent = getattr(module, attribute or "agent", None)
    if not isinstance(agent, Agent):
        hint = "Define one: agent = Agent(...)."
        if agents:
            hint = f"Name one, as in {name}:{next(iter(agents))}."
        raise UsageError(f"{target} does not name one Agent. {hint}")
    if store:
        move_to_store(agent, store)
    return agent


def _import(name: str) -> Any:
    from toolpost.basics.redact import Masker

    path = Path(name)
    is_file = name.endswith(".py")
    if is_file and not path.is_file():
        raise UsageError(f"There is no file {name}.")
    sys.path.insert(0, str(path.resolve().parent if is_file else Path.cwd()))
    try:
        spec = (
            importlib.util.spec_from_file_location(_free_name(path.stem), path) if is_file else None
        )
        if spec is None or spec.loader is None:
            return importlib.import_module(name)
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return module
    except ToolpostError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise UsageError(
                f"There is no module {name}. APP is file.py or module:attribute."
            ) from None
        raise UsageError(f"{name} failed to load.\n{Masker().traceback(error)}") from None


def _free_name(stem: str) -> str:
    return (
        f"toolpost_app_{stem}" if stem in sys.modules or stem in sys.stdlib_module_names else stem
    )
