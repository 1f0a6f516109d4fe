"""The log line and the metrics of each request. Neither holds any content."""

import logging
import math
import time
from decimal import Decimal
from functools import partial
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from toolpost.basics.json_text import to_text
from toolpost.basics.money import format_amount
from toolpost.basics.redact import printable
from toolpost.client.prices import at_list_price, at_price
from toolpost.gateway.exchange import Exchange

logger = logging.getLogger("toolpost.gateway")

_LINE = (
    "key=%s model=%s upstream=%s protocol=%s status=%d outcome=%s input_tokens=%s"
    " output_tokens=%s cost=%s seconds=%.3f dropped=%s cached_tokens=%d"
)
_LABELS = ("key", "model", "upstream")
_BUCKET_SECONDS = (0.1, 0.5, 1, 2, 5, 15, 60, 300, math.inf)
_CLIENT_LEFT = 499


class RequestMetrics:
    """Labels are names from the settings, never from a client, so their number is bounded."""

    def __init__(self) -> None:
        self.open = 0
        self.registry = registry = CollectorRegistry()
        named = partial(_named, registry)
        named(Gauge, "open_requests", "Requests under way").set_function(lambda: self.open)
        self._requests = named(Counter, "requests", "Requests", (*_LABELS, "status", "outcome"))
        self._tokens = named(Counter, "tokens", "Tokens reported", (*_LABELS, "direction"))
        self._seconds = named(Histogram, "request_seconds", "Durations", buckets=_BUCKET_SECONDS)

    async def close(self, exchange: Exchange) -> None:
        seconds, usage = time.perf_counter() - exchange.began, exchange.usage
        status = exchange.downstream.status or _CLIENT_LEFT
        upstream = exchange.route.upstream.name if exchange.route else "-"
        labels = exchange.client, exchange.pattern, upstream
        self._requests.labels(*labels, str(status), exchange.outcome).inc()
        self._tokens.labels(*labels, "input").inc(max(0, usage.input_tokens or 0))
        self._tokens.labels(*labels, "output").inc(max(0, usage.output_tokens or 0))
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
    route, currency = exchange.route, "USD"
    cost: Decimal | None = None
    if route and route.price:
        cost, currency = at_price(route.price, exchange.usage), route.price.currency
    elif route and (provider := route.upstream.endpoint.list_prices):
        cost = await at_list_price(provider, route.model or exchange.model, exchange.usage)
    return "unknown" if cost is None else f"{format_amount(cost)}{currency}"
