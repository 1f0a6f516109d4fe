"""Runs a second on one PostgreSQL server, beside DBOS. A run is two requests and one write."""

import statistics

from bench.common import print_table, target
from bench.loops import CONTENDERS, median_of, once
from support.system import Postgres

REPEATS = 3
NAMES = ("toolpost", "bare_dbos", "pydantic_ai_dbos")
JOBS = {
    "concurrent": "Begun in the process, 32 at once",
    "queued": "Taken from the queue by one worker",
}


def row(job, url, server):
    turns = [
        {name: once(job, name, url, server.database(migrated=name == "toolpost")) for name in NAMES}
        for _ in range(REPEATS)
    ]
    rates = {name: median_of(turns, name, "rate") for name in NAMES}
    ratio = statistics.median(
        turn["toolpost"]["rate"] / turn["bare_dbos"]["rate"] for turn in turns
    )
    if job == "queued":
        target("Queued runs a second over bare DBOS", ratio, least=1.5)
    cells = [f"{rates[name]:.0f} ({median_of(turns, name, 'cpu'):.1f} ms)" for name in NAMES]
    return [JOBS[job], *cells, f"{ratio:.2f} ×"]


def run(url):
    with Postgres(durable=True) as server:
        rows = [row(job, url, server) for job in JOBS]
    labels = [CONTENDERS[name][0] for name in NAMES]
    print_table(["Runs a second (and CPU a run)", *labels, "Over bare DBOS"], rows)
