"""The console's pages, with 10,000 runs stored and with 100,000."""

import asyncio
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from datetime import date, timedelta
from decimal import Decimal

import httpx2

from bench.common import HERE, print_table
from support.system import Postgres, serving
from toolpost import Agent, Model, Price, Principal, tool
from toolpost.journal.index import daily_costs
from toolpost.journal.runs.ids import first_id_at
from toolpost.runtime.agent import engine_of
from toolpost.service import OPERATOR, create_app
from toolpost.service.console.indexer import Indexer

SIZES = (10_000, 100_000)
UNINDEXED = 1000  # the newest runs, which the indexer is timed on
TRIES = 9

_PERSON, _ORDER = "user-template", "999999999"
_PEOPLE = {
    "operator of all tenants": Principal("root", {OPERATOR}),
    "operator": Principal("operator", {OPERATOR}, "shop"),
    "approver": Principal("boss", {"finance"}, "shop"),
    "customer": Principal("user-7", tenant="shop"),
}
_LAST_WEEK = date.today() - timedelta(7)
PAGES = [
    ("operator", ""),
    ("operator", "?queue=in_doubt"),
    ("approver", ""),
    ("approver", "?q=A1000020"),
    ("approver", "?queue=decided"),
    ("approver", "?queue=decided&q=A1000021"),
    ("approver", "/calls/{call}"),
    ("customer", ""),
    ("operator of all tenants", "/runs"),
    ("operator of all tenants", "/runs?principal=user-7"),
    ("operator", "/runs"),
    ("operator", "/runs?status=failed"),
    ("operator", "/runs?status=waiting"),
    ("operator", "/runs?status=failed&q=refund"),
    ("operator", "/runs?principal=user-7"),
    ("operator", "/runs?tool=lookup"),
    ("operator", f"/runs?until={_LAST_WEEK}"),
    ("operator", "/runs?q=A1000021"),
    ("operator", "/runs?q=refund"),
    ("operator", "/runs?q=茶壶"),
    ("operator", "/runs?q=absent"),
    ("operator", "/runs/{run}"),
    ("customer", "/runs"),
    ("customer", "/runs?q=refund"),
    ("operator", "/costs"),
    ("customer", "/costs"),
    ("customer", "/chat/new"),
]

# What differs in a copy of a run. Every other column is as in the original.
_TEXTS = {"id", "run_id", "run", "call_id", "conversation", "turn", "principal", "title", "body"}
_TIMES = {"created", "updated", "at", "spent_at", "decided"}
_JOURNAL = {"runs": "id", "events": "run_id", "calls": "run_id", "requests": "run_id"}
_INDEX = {"words": "run", "deciders": "run"}


@tool(effect="write", approver="finance", cost="0.02")
def lookup(order_id: str) -> str:
    return "ok"


def originals(agent):
    """A run that waits, and one that was approved and done."""
    prompt = f"Please refund order A{_ORDER}, 茶壶碎了. rounds=1"
    waiting, done = (
        agent.sync.run(prompt, principal=Principal(_PERSON, tenant="shop")) for _ in range(2)
    )
    agent.sync.approve(done.pending[0].id, by=_PEOPLE["approver"])
    agent.sync.resume(done.id)
    asyncio.run(Indexer(engine_of(agent)).catch_up())
    return waiting.id, done.id


def plan(size, waiting, done):
    """Over 30 days, for 100 people, each run with its own order.

    One run in twenty waits, for one of ten people, so that a customer's inbox fills a page.
    """
    now = time.time()
    for number in range(size):
        age = 30 * daily_costs.DAY * (1 - number / size)
        yield {
            "original": done if number % 20 else waiting,
            "stem": first_id_at(now - age).removeprefix("run_"),
            "person": f"user-{number // 20 % (100 if number % 20 else 10)}",
            "order_number": str(1_000_000 + number),
            "age": age,
            "is_new": int(number >= size - UNINDEXED),
        }


def _copied(column):
    if column in _TIMES:
        return f"{column} - age"
    if column == "is_stale":
        return "is_new"
    if column == "word":
        return f"replace(word, '{_ORDER}', order_number)"
    if column in _TEXTS:
        renamed = f"replace(replace({column}, substr(original, 5), stem), '{_PERSON}', person)"
        return f"replace({renamed}, '{_ORDER}', order_number)"
    return column


def multiply(transaction, copies):
    """Copying real runs with their index is much quicker than running them."""
    transaction.execute("""
        CREATE TEMPORARY TABLE copies (
            original TEXT, stem TEXT, person TEXT, order_number TEXT, age FLOAT, is_new INTEGER
        )
    """)
    transaction.insert("copies", copies)
    for table, key in (_JOURNAL | _INDEX).items():
        columns = list(transaction.row(f"SELECT * FROM toolpost_{table} LIMIT 1").keys())
        transaction.execute(f"""
            INSERT INTO toolpost_{table} SELECT {", ".join(map(_copied, columns))}
            FROM copies CROSS JOIN toolpost_{table}
            WHERE {key} = original {"AND is_new = 0" if table in _INDEX else ""}
        """)
    spent = daily_costs.of_runs(transaction, list({copy["original"] for copy in copies}))
    alike = Counter(
        (copy["original"], copy["person"], int(copy["age"] // daily_costs.DAY))
        for copy in copies
        if not copy["is_new"]
    )
    items = [
        item._replace(
            principal=person,
            day=item.day - days,
            times=item.times * count,
            cost=str(Decimal(item.cost) * count),
        )
        for (original, person, days), count in alike.items()
        for item in spent[original]
    ]
    daily_costs.book(transaction, items, [])


def filled(url, store, size):
    """An agent with that many runs, the ids of its oldest, and the runs indexed a second."""
    model = Model("m", base_url=url, stream=False, price=Price(3, 15))
    agent = Agent(model, [lookup], store=store)
    database = engine_of(agent).database
    copies = list(plan(size, *originals(agent)))

    def fill(transaction):
        if database.has_workers:
            transaction.execute("SET LOCAL idle_in_transaction_session_timeout = 0")
        multiply(transaction, copies)
        if database.has_workers:  # as its autovacuum would
            transaction.execute("ANALYZE")

    database.write_now(fill, seconds=1800)
    began = time.perf_counter()
    assert asyncio.run(Indexer(engine_of(agent)).catch_up(1800))
    rate = UNINDEXED / (time.perf_counter() - began)
    stem = copies[0]["stem"]
    return agent, {"run": f"run_{stem}", "call": f"call_{stem}_1_1"}, rate


def compare(url, kind, stores):
    """The two sizes take turns, and each page's best time counts."""
    with ExitStack() as stack:
        served, rates = [], []
        for store, size in zip(stores, SIZES, strict=True):
            agent, ids, rate = filled(url, store, size)
            app = create_app(agent, authenticate=lambda request: _PEOPLE[request.headers["who"]])
            client = httpx2.Client(base_url=stack.enter_context(serving(app)), timeout=60)
            served.append((stack.enter_context(client), ids))
            rates.append(rate)
        rows = []
        for who, page in PAGES:
            tries = [[_milliseconds(*each, who, page) for each in served] for _ in range(TRIES)]
            small, large = map(min, zip(*tries, strict=True))
            verdict = "holds" if large <= 2 * small else "MISSED"
            rows.append([f"/console{page}, as {who}", small, large, large / small, verdict])
    headings = [f"{kind}, ms", *(f"{size:,} runs" for size in SIZES), "Ratio", "At most 2"]
    print_table(headings, [*rows, ["Runs indexed a second", *rates, None, None]])


def _milliseconds(client, ids, who, page):
    reply = client.get("/console" + page.format_map(ids), headers={"who": who})
    assert reply.status_code == 200, (page, reply.status_code)
    if "q=A" in page:
        assert reply.text.count('class="headline"') == 1, page
    return reply.elapsed.total_seconds() * 1000


def run(url):
    with tempfile.TemporaryDirectory(dir=HERE.parent) as folder:
        compare(url, "SQLite", [f"{folder}/{size}.db" for size in SIZES])
    with Postgres() as server:
        compare(url, "PostgreSQL", [server.database() for _ in SIZES])
