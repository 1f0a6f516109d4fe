"""Upstreams, routes and client keys."""

import multiprocessing
import os
import time
from dataclasses import dataclass
from decimal import Decimal
from fnmatch import fnmatchcase
from typing import Annotated, Literal, NamedTuple

from msgspec import Meta, Struct
from msgspec.structs import astuple

from toolpost.basics.credentials import fingerprint
from toolpost.basics.durations import duration
from toolpost.basics.errors import UsageError
from toolpost.basics.messages import NO_USAGE, ProtocolName, Usage
from toolpost.basics.money import amount
from toolpost.basics.redact import Masker
from toolpost.client.endpoint import Endpoint
from toolpost.client.presets import PRESETS
from toolpost.client.prices import Price, at_price, list_price
from toolpost.gateway.learned_dialects import LearnedDialects
from toolpost.protocols.errors import ProviderError
from toolpost.system.config_files import Document

Positive = Annotated[int, Meta(gt=0)]


class UpstreamTable(Struct, forbid_unknown_fields=True):
    provider: str | None = None
    base_url: str | None = None
    protocol: ProtocolName | None = None
    api_key: str | None = None
    api_key_env: str | None = None
    headers: dict[str, str] = {}
    normalize: bool = False
    timeout: Annotated[float, Meta(gt=0)] = 600
    max_tokens: Positive | None = None
    max_tokens_field: Literal["max_tokens", "max_completion_tokens"] | None = None
    reasoning_field: str | None = None
    reasoning_effort: bool = True
    inline_system: Literal["keep", "user"] | None = None
    cache: bool = True


class _PriceTable(Struct, forbid_unknown_fields=True):
    input: float | str
    output: float | str
    cache_read: float | str | None = None
    cache_write: float | str | None = None
    currency: str = "USD"


class _RouteTable(Struct, forbid_unknown_fields=True):
    upstream: str
    model: str | None = None
    price: _PriceTable | None = None


class _ModelTable(_RouteTable, forbid_unknown_fields=True):
    fallbacks: list[_RouteTable] = []


class _BudgetTable(Struct, forbid_unknown_fields=True):
    limit: Decimal
    window: str | None = None


class _KeyTable(Struct, forbid_unknown_fields=True):
    key: str | None = None
    key_env: str | None = None
    models: tuple[str, ...] = ("*",)
    requests_per_minute: Positive | None = None
    budget: _BudgetTable | None = None
    metrics: bool = False


class Upstream:
    """A named endpoint. Its key is read once, so that a missing one stops the start."""

    def __init__(self, name: str, table: UpstreamTable, key: str) -> None:
        _check_provider(table)
        self.name, self.table = name, table
        key_is_given = bool(key) or table.api_key is not None
        self.endpoint = endpoint = Endpoint(
            table.provider,
            protocol=table.protocol,
            base_url=table.base_url,
            api_key=key if key_is_given else None,
            headers=table.headers,
            max_tokens_field=table.max_tokens_field,
            reasoning_field=table.reasoning_field,
            inline_system=table.inline_system,
            cache=table.cache,
            most_tokens=table.max_tokens,
            refused=None if table.reasoning_effort else frozenset({"reasoning_effort"}),
        )
        self.protocol, self.url = endpoint.protocol, endpoint.url
        if endpoint.key_variables and not endpoint.fixed_key():
            raise UsageError(
                f"there is no API key. Set {endpoint.key_variables[0]}, "
                "or name another variable in api_key_env"
            )
        try:
            self.headers = endpoint.headers(endpoint.fixed_key())
        except ProviderError as error:
            raise UsageError(error.message) from None
        self.mask = Masker(endpoint.secrets())
        self.proxies = endpoint.proxies()
        self.learned = LearnedDialects()
        self.streams_usage = endpoint.dialect.stream_usage  # until it refuses to


def _check_provider(table: UpstreamTable) -> None:
    providers = [name for name in PRESETS if name != "local"]
    if table.provider is None:
        if not (table.base_url and table.protocol):
            raise UsageError("give a provider, or both base_url and protocol")
    elif table.provider not in providers:
        raise UsageError(f"provider must be one of {', '.join(providers)}")


@dataclass(frozen=True)
class Route:
    upstream: Upstream
    model: str | None = None  # None forwards the client's name
    price: Price | None = None

    @property
    def currency(self) -> str:
        return self.price.currency if self.price else "USD"

    def cost_of(self, asked_for: str, usage: Usage) -> Decimal | None:
        """The first look at list prices loads a large table."""
        if self.price:
            return at_price(self.price, usage)
        provider = self.upstream.endpoint.list_prices
        return list_price(provider, self.model or asked_for, usage) if provider else None


class Budget(NamedTuple):
    limit: Decimal
    seconds: float | None


@dataclass
class Client:
    name: str
    models: tuple[str, ...] = ("*",)
    per_minute: int | None = None
    sees_all: bool = False  # in /metrics
    budget: Budget | None = None

    def __post_init__(self) -> None:
        # When its allowance will be whole again, in memory that forked workers share.
        self._full_at = multiprocessing.Value("d", 0) if self.per_minute else None

    def may_use(self, model: str) -> bool:
        return any(model == pattern or fnmatchcase(model, pattern) for pattern in self.models)

    def spend(self) -> float:
        """Count a request. Above 0, it is refused, and this is how many seconds to wait."""
        if self.per_minute is None or self._full_at is None:
            return 0
        with self._full_at.get_lock():
            now = time.monotonic()
            full_at: float = max(self._full_at.value, now) + 60 / self.per_minute
            if (wait := full_at - now - 60) > 1e-6:
                return wait
            self._full_at.value = full_at
        return 0


@dataclass(frozen=True)
class Settings:
    models: dict[str, list[Route]]
    # By the key's hash, so that a look-up's timing says nothing about a key.
    clients: dict[bytes, Client]
    store: str | None = None

    def match(self, model: str) -> str | None:
        """An exact name wins, and then the first pattern."""
        return (
            model
            if model in self.models
            else next((name for name in self.models if fnmatchcase(model, name)), None)
        )


def for_one_upstream(base_url: str, protocol: ProtocolName, key: str, normalize: bool) -> Settings:
    table = UpstreamTable(base_url=base_url, protocol=protocol, normalize=normalize)
    return Settings({"*": [Route(Upstream("upstream", table, key.strip()))]}, {})


def from_file(path: str | os.PathLike[str]) -> Settings:
    document = Document.from_toml(path, ("store", "upstreams", "models", "keys"))
    upstreams = {}
    for name, table in document.tables("upstreams", UpstreamTable).items():
        key = document.secret(f"upstreams.{name}.api_key", table.api_key, table.api_key_env)
        try:
            upstreams[name] = Upstream(name, table, key)
        except UsageError as error:
            raise document.mistake(f"upstreams.{name}", str(error)) from None
    models = {}
    for name, model in document.tables("models", _ModelTable).items():
        try:
            models[name] = [_route(table, upstreams) for table in (model, *model.fallbacks)]
        except UsageError as error:
            raise document.mistake(f"models.{name}", str(error)) from None
    if not models:
        raise document.mistake(
            "models", 'there are none. To forward every name, write [models."*"] with an upstream'
        )
    settings = Settings(models, {}, document.store())
    keys: set[str] = set()
    for name, entry in document.tables("keys", _KeyTable).items():
        keys.add(key := document.credential(f"keys.{name}.key", entry.key, entry.key_env, keys))
        client = Client(name, entry.models, entry.requests_per_minute, entry.metrics)
        settings.clients[fingerprint(key)] = client
        try:
            client.budget = _budget(entry.budget, client, settings) if entry.budget else None
        except UsageError as error:
            raise document.mistake(f"keys.{name}.budget", str(error)) from None
        for pattern in entry.models:
            if not (
                settings.match(pattern) or any(fnmatchcase(known, pattern) for known in models)
            ):
                raise document.mistake(
                    f"keys.{name}.models", f"{pattern!r} matches nothing under [models]"
                )
    return settings


def _budget(table: _BudgetTable, client: Client, settings: Settings) -> Budget:
    if settings.store is None:
        raise UsageError('a budget needs store = "usage.db" at the top of the file')
    names = [name for name in settings.models if client.may_use(name)]
    names += [pattern for pattern in client.models if settings.match(pattern)]
    currencies = set()
    for name in names:
        for route in settings.models[settings.match(name) or name]:
            currencies.add(route.currency)
            if route.cost_of(name, NO_USAGE) is None:
                raise UsageError(f"the model {name!r} has no known price. Give it one")
    if len(currencies) > 1:
        raise UsageError("its models must be priced in one currency")
    seconds = duration(table.window).total_seconds() if table.window is not None else None
    return Budget(amount(table.limit, "limit"), seconds)


def _route(table: _RouteTable, upstreams: dict[str, Upstream]) -> Route:
    if table.upstream not in upstreams:
        raise UsageError(
            f"there is no upstream {table.upstream!r}. "
            f"The upstreams are: {', '.join(upstreams) or 'none'}"
        )
    price = Price(*astuple(table.price)) if table.price else None
    return Route(upstreams[table.upstream], table.model, price)
