"""The log line and the metrics of each request. Neither holds any content."""

import logging
import math
import os
import time
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.multiprocess import MultiProcessCollector

from toolpost.basics.json_text import to_text
from toolpost.basics.money import format_amount
from toolpost.basics.redact import printable
from toolpost.client.prices import load_list_prices
from toolpost.gateway.exchange import Exchange
from toolpost.gateway.settings import Client

logger = logging.getLogger("toolpost.gateway")

_LINE = (
    "key=%s model=%s upstream=%s protocol=%s status=%d outcome=%s input_tokens=%s"
    " output_tokens=%s cost=%s seconds=%.3f dropped=%s cached_tokens=%d"
)
_LABELS = ("key", "model", "upstream")
_BUCKET_SECONDS = (0.1, 0.5, 1, 2, 5, 15, 60, 300, math.inf)
_CLIENT_LEFT = 499


class _OfOneKey(NamedTuple):
    registry: CollectorRegistry
    key: str

    def collect(self) -> Iterator[Any]:
        for family in self.registry.collect():
            family.samples = [
                s for s in family.samples if s.labels.get("key", self.key) == self.key
            ]
            yield family


class RequestMetrics:
    """Labels are names from the settings, never from a client, so their number is bounded."""

    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        if os.environ.get("PROMETHEUS_MULTIPROC_DIR"):  # where every worker keeps its figures
            self.registry = CollectorRegistry()
            MultiProcessCollector(self.registry)  # type: ignore[no-untyped-call]
        named = partial(_named, own)
        self.open = named(Gauge, "open_requests", "Requests under way", multiprocess_mode="livesum")
        self._counters = cache(self._counters_of)
        self._requests = named(Counter, "requests", "Requests", (*_LABELS, "status", "outcome"))
        self._tokens = named(Counter, "tokens", "Tokens reported", (*_LABELS, "direction"))
        self._seconds = named(Histogram, "request_seconds", "Durations", buckets=_BUCKET_SECONDS)

    def seen_by(self, client: Client) -> Any:
        """A key sees only its own usage, unless it is the one that collects metrics."""
        return self.registry if client.sees_all else _OfOneKey(self.registry, client.name)

    def _counters_of(self, labels: tuple[str, ...], status: int, outcome: str) -> list[Counter]:
        tokens = [self._tokens.labels(*labels, direction) for direction in ("input", "output")]
        return [self._requests.labels(*labels, str(status), outcome), *tokens]

    async def close(self, exchange: Exchange) -> None:
        seconds, usage = time.perf_counter() - exchange.began, exchange.usage
        status = exchange.downstream.status or _CLIENT_LEFT
        upstream = exchange.route.upstream.name if exchange.route else "-"
        labels = exchange.client, exchange.pattern, upstream
        requests, inputs, outputs = self._counters(labels, status, exchange.outcome)
        requests.inc()
        inputs.inc(max(0, usage.input_tokens or 0))
        outputs.inc(max(0, usage.output_tokens or 0))
        self._seconds.observe(seconds)
        if logger.isEnabledFor(logging.INFO):
            logger.info(
                _LINE,
                exchange.client,
                printable(to_text(exchange.model[:100])),
                upstream,
                exchange.protocol,
                status,
                exchange.outcome,
                "unknown" if usage.input_tokens is None else usage.input_tokens,
                "unknown" if usage.output_tokens is None else usage.output_tokens,
                await _cost(exchange),
                seconds,
                exchange.dropped or "-",
                usage.cache_read_tokens,
            )


def _named(
    registry: CollectorRegistry, kind: Any, name: str, *described: Any, **options: Any
) -> Any:
    return kind(f"toolpost_gateway_{name}", *described, registry=registry, **options)


async def _cost(exchange: Exchange) -> str:
    route = exchange.route
    if route and not route.price and route.upstream.endpoint.list_prices:
        await load_list_prices()
    cost = route.cost_of(exchange.model, exchange.usage) if route else None
    return f"{format_amount(cost)}{route.currency}" if route and cost is not None else "unknown"
