"""Each key's usage in a store, and its budget. Requests never wait for the store."""

import asyncio
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from toolpost.basics.errors import StoreError
from toolpost.basics.json_text import Json
from toolpost.basics.messages import NO_USAGE, Usage
from toolpost.basics.money import format_amount
from toolpost.basics.redact import printable
from toolpost.gateway.exchange import Exchange
from toolpost.gateway.settings import Client, Route
from toolpost.journal.claims import quotas
from toolpost.journal.database.base import Row, Transaction
from toolpost.journal.reports import costs
from toolpost.journal.store import open_store
from toolpost.machine.access import Access
from toolpost.machine.calls.quotas import Use, explain, is_spent
from toolpost.machine.events import QuotaCharge
from toolpost.protocols.errors import ProviderError

WRITE_SECONDS = 1.0
STALE_SECONDS = 30  # without the store, after which keys that have a budget are turned away

_MOST_UNWRITTEN = 1_000_000
_BYTES_A_TOKEN = 4

logger = logging.getLogger("toolpost.gateway")


class _Request(NamedTuple):
    key: str
    model: str
    route: Route
    usage: Usage
    at: float


class _Batch(NamedTuple):
    id: str
    requests: list[_Request]
    spent: defaultdict[str, Decimal]  # by key, of those that have a budget


class UsageBook:
    def __init__(self, location: str, clients: Iterable[Client]) -> None:
        self._database = open_store(location).database
        self._budgets = {
            client.name: QuotaCharge(client.name, f"key {client.name}", *client.budget)
            for client in clients
            if client.budget
        }
        self._open = _new_batch()
        self._sealed: _Batch | None = None  # which is being written, or must be again
        self._writing: asyncio.Task[None] | None = None
        self._lock = asyncio.Lock()
        self._uses = self._database.write_now(partial(self._store, _new_batch()))
        self._read_at = time.monotonic()

    def start(self) -> None:
        if self._writing is None or self._writing.done():
            self._writing = asyncio.create_task(self._keep_writing())

    async def stop(self) -> None:
        if self._writing:
            self._writing.cancel()
        await self._write_all()

    def check(self, client: Client, model: str, routes: list[Route]) -> None:
        """Raises unless the key may spend, with a status that no client tries again after."""
        self.start()
        budget = self._budgets.get(client.name)
        is_stale = budget and time.monotonic() - self._read_at > STALE_SECONDS
        if is_stale or len(self._open.requests) >= _MOST_UNWRITTEN:
            raise ProviderError("The gateway cannot keep its accounts just now.", 503)
        if budget is None:
            return
        use = self._uses[client.name]
        unwritten = sum(each.spent[client.name] for each in (self._open, self._sealed) if each)
        use = Use(use.used + unwritten, use.frees_at)
        if is_spent(budget, use.used):
            words = f"This key has spent its budget: {explain(budget, use, 'budget')}"
            raise ProviderError(words, 402, "budget_exceeded")
        if any(route.cost_of(model, NO_USAGE) is None for route in routes):
            words = f"This key has a budget, and the model {model!r} has no known price."
            raise ProviderError(words, 403, "model_not_allowed")

    def add(self, exchange: Exchange) -> None:
        route, usage, key = exchange.route, exchange.usage, exchange.client
        if route is None or usage == NO_USAGE:
            return
        self._open.requests.append(_Request(key, exchange.model, route, usage, time.time()))
        if key in self._budgets:
            self._open.spent[key] += route.cost_of(exchange.model, _usage_to_charge(exchange)) or 0

    async def report(self, client: Client) -> Json:
        """One key's own usage, by day and model."""
        await self._write_all()
        access = Access.of_whole_store()
        read = partial(costs.totals, access=access, by=["day", "model"], key=client.name)
        usage = [total.record() for total in await self._database.read(read)]
        budget, standing = self._budgets.get(client.name), None
        if budget:
            used = self._uses[client.name].used
            standing = {"limit": format_amount(budget.limit), "used": format_amount(used)}
        return {"key": client.name, "budget": standing, "usage": usage}

    async def _keep_writing(self) -> None:
        while True:
            await asyncio.shield(self._write())
            await asyncio.sleep(WRITE_SECONDS)

    async def _write_all(self) -> None:
        await self._write()
        if self._open.requests:
            await self._write()

    async def _write(self) -> None:
        async with self._lock:
            if self._sealed is None:
                self._sealed, self._open = self._open._replace(id=_new_id()), _new_batch()
            try:
                if self._sealed.requests or self._budgets:
                    self._uses = await self._database.write(partial(self._store, self._sealed))
                self._sealed, self._read_at = None, time.monotonic()
            except StoreError as error:
                logger.error("Usage cannot be stored now, and is kept in memory. %s", error)

    def _store(self, batch: _Batch, transaction: Transaction) -> dict[str, Use]:
        """A batch whose commit was not answered comes again, and is counted once."""
        rows = [_row(batch.id, number, each) for number, each in enumerate(batch.requests)]
        sql = "SELECT 1 FROM toolpost_gateway_requests WHERE batch = ? LIMIT 1"
        transaction.serialise(f"batch {batch.id}")
        is_new = transaction.row(sql, (batch.id,)) is None
        if is_new:
            transaction.insert("toolpost_gateway_requests", rows)
        uses: dict[str, Use] = {}
        for name, budget in sorted(self._budgets.items()):
            if is_new and batch.spent[name]:
                quotas.spend(transaction, budget, batch.id, batch.spent[name])
            uses |= quotas.uses(transaction, None, "budget", [budget], transaction.now())
        return uses


def _usage_to_charge(exchange: Exchange) -> Usage:
    """What was not counted is estimated, or leaving before the count comes would be free."""
    usage, reader = exchange.usage, exchange.reader
    if usage.total_tokens is not None and (reader is None or reader.raw_stop):
        return usage
    written = reader.word_bytes // _BYTES_A_TOKEN if reader else 0
    return replace(
        usage,
        input_tokens=usage.input_tokens or len(exchange.body) // _BYTES_A_TOKEN,
        output_tokens=max(usage.output_tokens or 0, written),
    )


def _new_batch() -> _Batch:
    return _Batch("", [], defaultdict(Decimal))


def _new_id() -> str:
    """A batch is named as it is sealed, since workers are forked with the same open one."""
    return f"{time.time_ns():x}{os.urandom(4).hex()}"


def _row(batch: str, number: int, request: _Request) -> Row:
    usage, cost = request.usage, request.route.cost_of(request.model, request.usage)
    return {
        "batch": batch,
        "number": number,
        "key": request.key,
        "model": printable(request.model),
        "at": request.at,
        "input_tokens": usage.input_tokens,
        "output_tokens": usage.output_tokens,
        "cache_read_tokens": usage.cache_read_tokens,
        "cost": None if cost is None else format_amount(cost),
        "currency": request.route.currency,
    }
