"""Finding the right tool on BFCL, beside pydantic-ai's search, and what many tools cost.

The data is the Berkeley Function Calling Leaderboard's, from the package bfcl-eval.
"""

import json
import subprocess
import sys
import tempfile
import time
import zipfile
from pathlib import Path

from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets._tool_search import keywords_search

from bench.common import print_table
from toolpost import Agent, Tool
from toolpost.basics.messages import ToolSpec
from toolpost.testing import ScriptedModel
from toolpost.tools.search import ToolIndex

PACKAGE = "bfcl-eval==2026.3.23"


def bfcl():
    """The tools by name, and each request with the name of its right tool."""
    tools, requests = {}, []
    with tempfile.TemporaryDirectory() as folder:
        download = [sys.executable, "-m", "pip", "download", "-qq", "--no-deps", "-d", folder]
        subprocess.run([*download, PACKAGE], check=True)
        with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
            for name in ("multiple", "simple_python"):
                files = [
                    f"bfcl_eval/data/{each}BFCL_v4_{name}.json" for each in ("", "possible_answer/")
                ]
                cases, answers = ([*map(json.loads, wheel.read(f).splitlines())] for f in files)
                for case, answer in zip(cases, answers, strict=True):
                    for each in case["function"]:
                        spec = ToolSpec(each["name"], each["description"], each["parameters"])
                        tools.setdefault(spec.name, spec)
                    (right,) = answer["ground_truth"][0]
                    requests.append((case["question"][0][-1]["content"], right))
    return tools, requests


def milliseconds(work, items):
    began = time.process_time()
    results = [work(item) for item in items]
    return results, (time.process_time() - began) * 1000 / len(items)


def start_cost(specs):
    definitions = [
        {"name": f"t{n}", "description": spec.description} for n, spec in enumerate(specs)
    ]
    tools = [Tool.from_schema(each, lambda arguments: 1, effect="read") for each in definitions]
    agent = Agent(ScriptedModel("Hello."), tools, store=":memory:", defer_loading=True)
    agent.sync.run("Hi")
    return milliseconds(agent.sync.run, ["Hi"] * 200)[1]


def run(url):
    tools, requests = bfcl()
    specs, queries = list(tools.values()), [query for query, _ in requests]
    theirs = [ToolDefinition(name=spec.name, description=spec.description) for spec in specs]
    searches = {
        "toolpost": ToolIndex(specs).search,
        "pydantic-ai": lambda query: keywords_search(None, [query], theirs)[:5],
    }
    rows = []
    for name, search in searches.items():
        found, cost = milliseconds(search, queries)
        hits = sum(right in five for five, (_, right) in zip(found, requests, strict=True))
        rows.append([name, f"{hits / len(requests):.1%}", cost])
    print_table([f"{len(specs)} tools, {len(requests)} requests", "Among five", "CPU (ms)"], rows)
    many = (specs * 3)[:1200]
    costs = [
        milliseconds(ToolIndex(many).search, queries)[1],
        start_cost(many),
        start_cost(many[:10]),
    ]
    print_table(["A search of 1,200 (ms)", "A short run with 1,200", "With 10"], [costs])
