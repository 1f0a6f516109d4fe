"""The tool loop beside its peers: plain, with durable writes, and inside their frameworks."""

import json
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from bench.common import HERE, as_fraction, offline, print_table, programs, target

REPEATS = 5
# Each contender's name in the tables, and its environment. None is toolpost's own.
CONTENDERS = {
    "floor": ("Floor", None),
    "toolpost": ("toolpost", None),
    "anthropic_runner": ("Anthropic's runner", "sdks"),
    "openai_sdk": ("openai SDK", "sdks"),
    "openai_agents": ("openai-agents", "openai-agents"),
    "pydantic_ai": ("pydantic-ai", "pydantic-ai"),
    "langgraph": ("LangGraph", "langgraph"),
    "pydantic_ai_dbos": ("pydantic-ai with DBOS", "dbos"),
    "bare_dbos": ("Bare DBOS", "dbos"),
}
FRAMEWORKS = ("openai_agents", "pydantic_ai", "langgraph")
PLAIN = ("floor", "toolpost", "anthropic_runner", "openai_sdk", *FRAMEWORKS)
DURABLE = ("floor", "toolpost", "pydantic_ai_dbos", "langgraph")


class Measure(NamedTuple):
    key: str
    label: str
    times_floor: float | None = None  # these two are targets, where there is one
    share_of_peer: float | None = None
    subject: str = ""


PLAIN_MEASURES = [
    Measure("long", "CPU a round, in a run of 100, ms", 3.5, 5, "A round"),
    Measure("short", "CPU a round, in runs of 5, ms"),
    Measure("chunk", "CPU a paced chunk, µs"),
    Measure("answered", "Start to a first answer, ms"),
    Measure("memory", "Peak memory, MB"),
]
DURABLE_MEASURES = [
    Measure("cpu", "CPU a round, ms", None, 6, "A durable write"),
    Measure("wall", "Time a round, ms"),
    Measure("store", "Store after 60 rounds, KB"),
]


def once(job, name, url, store=None):
    """One job in a new process. The adapters need toolpost's environment, which has the peers."""
    python = programs(None if job == "adapted" else CONTENDERS[name][1]) / "python"
    # The system's own temporary folder may be in memory.
    with tempfile.TemporaryDirectory(dir=HERE.parent, prefix=".venv-bench-") as folder:
        command = [python, "-m", "bench.jobs", job, name, url, store or f"{folder}/runs.db"]
        began = time.time()
        output = subprocess.check_output(command, env=os.environ | offline(url), cwd=HERE.parent)
        figures = json.loads(output.splitlines()[-1])
        figures["store"] = sum(path.stat().st_size for path in Path(folder).iterdir()) / 1000
    if "answered" in figures:
        figures["answered"] = (figures["answered"] - began) * 1000
    return figures


def median_of(turns, name, key):
    return statistics.median(turn[name][key] for turn in turns)


def row(turns, measure):
    """Each ratio is taken within a turn, so that the machine's moods fall on all alike."""
    figures = {name: median_of(turns, name, measure.key) for name in turns[0]}
    best = min(figures.keys() - {"floor", "toolpost"}, key=figures.get)
    over_floor, over_peer = (
        statistics.median(turn["toolpost"][measure.key] / turn[name][measure.key] for turn in turns)
        for name in ("floor", best)
    )
    of_floor, of_peer = f"{over_floor:.2f} ×", as_fraction(over_peer)
    if most := measure.times_floor:
        target(f"{measure.subject} over the floor", over_floor, most)
    if share := measure.share_of_peer:
        target(f"{measure.subject} over the best peer", over_peer, 1 / share, shown=as_fraction)
    return [measure.label, *figures.values(), of_floor, of_peer]


def compare(heading, job, names, measures, url):
    turns = [{name: once(job, name, url) for name in names} for _ in range(REPEATS)]
    labels = [CONTENDERS[name][0] for name in names]
    headings = [heading, *labels, "Over the floor", "Over the best peer"]
    print_table(headings, [row(turns, measure) for measure in measures])


def adapters(url):
    rows, of_reads = [], []
    for name in FRAMEWORKS:
        figures = once("adapted", name, url)
        cells = [CONTENDERS[name][0], figures["own"]]
        for effect in ("read", "write"):
            share = figures[effect] / figures["own"]
            cells.append(f"{figures[effect]:.2f} ms, {share:.0%}")
        of_reads.append(figures["read"] / figures["own"])
        rows.append(cells)
    target("The most that an adapter adds to a read", max(of_reads), 0.1, shown="{:.0%}".format)
    added = [f"Added to a {effect}" for effect in ("read", "write")]
    print_table(["An adapter's CPU", "The framework's own round, ms", *added], rows)


def profile(url):
    shares = once("profiled", "toolpost", url)
    rows = [
        [stage, f"{share:.0%}", f"{shares['call'][stage]:.0%}"]
        for stage, share in shares["round"].items()
    ]
    print_table(["Share of toolpost's CPU", "A round with a read", "An adapter's read"], rows)


def run(url):
    compare("A read", "plain", PLAIN, PLAIN_MEASURES, url)
    compare("A durable write", "durable", DURABLE, DURABLE_MEASURES, url)
    adapters(url)
    profile(url)
