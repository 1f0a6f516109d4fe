"""What checking a quota costs, with a thousand earlier calls and with a million.

Every earlier call drew on the same total and lies inside its window, which slides. They are made by
copying one real call's rows in the tables that admitting a call reads.
"""

import itertools
import statistics
import tempfile
import time
from datetime import timedelta
from decimal import Decimal

from bench.common import HERE, print_table
from support.system import Postgres
from toolpost import Agent, Quota, tool
from toolpost.journal.claims import quotas
from toolpost.journal.runs.read import load_state
from toolpost.runtime.agent import engine_of

SIZES = (1000, 1_000_000)
SAMPLES = 200
WINDOW = timedelta(days=1)
LIMIT = 10**9

_BATCH = 20_000
_orders = itertools.count()


@tool(
    effect="write",
    confirm=False,
    key=lambda ctx: ctx.arguments["order"],
    quotas=[Quota("refunds", LIMIT, WINDOW, amount=lambda ctx: ctx.arguments["amount"])],
)
def refund(order: int, amount: Decimal) -> str:
    """Refund an order."""
    return "paid"


class History:
    """A store with so many earlier calls."""

    def __init__(self, store, size):
        self._agent = Agent(None, [refund], store=store)
        self._database = engine_of(self._agent).database
        first = self.call()
        self._state = self._database.read_now(lambda t: load_state(t, first.run_id))
        self._draws = self._state.calls[first.id].draws
        self._multiply(size)

    def call(self, amount=1, expected="done"):
        made = self._agent.sync.call(refund, {"order": next(_orders), "amount": amount})
        assert made.status == expected, made
        return made

    def refused_call(self):
        """It also finds out when there will be room, which is once the ten oldest have left."""
        self.call(LIMIT - self.check() + 10, "refused")

    def check(self):
        def used(transaction):
            found = quotas.uses(transaction, self._state, "quota", self._draws, time.time())
            return found["refunds"].used

        return self._database.write_now(used, durable=False)

    def _multiply(self, size):
        step = WINDOW.total_seconds() / size
        changes = {
            "calls": {name: f"{name} || n" for name in ("run_id", "id", "conversation", "key")},
            "keys": {"key": "key || n", "call_id": "call_id || n"},
            "usage": {"at": f"at - n * {step}", "source": "source || n"},
        }
        for table, changed in changes.items():
            self._copy(f"toolpost_{table}", changed, size)
        self._execute(f"UPDATE toolpost_totals SET used = '{size}'")
        if self._database.has_workers:
            self._execute("ANALYZE", seconds=300)
        assert size * 0.9 < self.check() <= size

    def _copy(self, table, changed, size):
        (row,) = self._database.read_now(lambda t: t.rows(f"SELECT * FROM {table}"))
        columns = ", ".join(changed.get(name, name) for name in dict(row))
        self._execute(f"CREATE TABLE {table}_original AS SELECT * FROM {table}")
        for start in range(1, size, _BATCH):
            last = min(start + _BATCH, size) - 1
            numbers = f"SELECT {start} UNION ALL SELECT n + 1 FROM t WHERE n < {last}"
            copies = f"WITH RECURSIVE t(n) AS ({numbers}) SELECT {columns} FROM {table}_original, t"
            self._execute(f"INSERT INTO {table} {copies}", seconds=300)

    def _execute(self, sql, seconds=None):
        self._database.write_now(lambda t: t.execute(sql), False, seconds)


MEASURES = {
    "The check alone": History.check,
    "A whole call that fits": History.call,
    "A check, and a whole call that is refused": History.refused_call,
}


def medians(histories, measure):
    """The stores take turns, so that the machine's other work slows them alike."""
    samples = [[] for _ in histories]
    for _ in range(SAMPLES):
        for history, seconds in zip(histories, samples, strict=True):
            began = time.perf_counter()
            measure(history)
            seconds.append(time.perf_counter() - began)
    return [statistics.median(seconds) * 1000 for seconds in samples]


def run(url):
    with tempfile.TemporaryDirectory(dir=HERE.parent) as folder, Postgres(durable=True) as server:
        kinds = {
            "SQLite": [f"{folder}/{size}.db" for size in SIZES],
            "PostgreSQL": [server.database() for _ in SIZES],
        }
        for kind, stores in kinds.items():
            histories = [History(*each) for each in zip(stores, SIZES, strict=True)]
            rows = []
            for name, measure in MEASURES.items():
                few, many = medians(histories, measure)
                rows.append([name, few, many, many / few])
            headings = [f"{size:,} earlier calls" for size in SIZES]
            print_table([f"{kind}, median ms", *headings, "Ratio"], rows)
