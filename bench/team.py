"""Fifty MCP clients that read: directly, through FastMCP's proxy, and guarded at /mcp."""

import asyncio
import socket
import statistics
import tempfile
import time
from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import httpx2
from mcp import Client
from mcp.client.streamable_http import streamable_http_client

from bench.common import HERE, cpu_seconds, offline, print_table, programs, target
from support.system import TOOLPOST, Process, eventually, free_port

CLIENTS = 50
CALLS = 6  # of each client, in each sample
REPEATS = 5
FILE = """
store = "runs.db"
mcp.shop.url = "{url}"
mcp.shop.tools.lookup = {{ name = "lookup", effect = "read" }}
"""


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def connect(stack, url, number):
    headers = {"authorization": f"Bearer token-of-{number}"}
    http = httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False)
    await stack.enter_async_context(http)
    return await stack.enter_async_context(Client(streamable_http_client(url, http_client=http)))


async def sample(clients, servers):
    """The median time of a call, and the CPU of all its servers for one, in milliseconds."""
    times = []

    async def ask(client):
        for _ in range(CALLS):
            began = time.perf_counter()
            result = await client.call_tool("lookup", {"order_id": "A1"})
            times.append(time.perf_counter() - began)
            assert "on its way" in result.content[0].text, result

    before = sum(cpu_seconds(each.popen.pid) for each in servers)
    await asyncio.gather(*map(ask, clients))
    spent = sum(cpu_seconds(each.popen.pid) for each in servers) - before
    return statistics.median(times) * 1000, spent / len(times) * 1000


async def measure(ways):
    async with AsyncExitStack() as stack:
        teams = {
            name: [await connect(stack, url, number) for number in range(CLIENTS)]
            for name, (url, _) in ways.items()
        }
        turns = [
            {name: await sample(teams[name], servers) for name, (_, servers) in ways.items()}
            for _ in range(REPEATS + 1)
        ][1:]
    rows = []
    for place, (label, what) in enumerate([("Time a call, ms", "time"), ("CPU a call, ms", "CPU")]):
        figures = [[turn[name][place] for name in ways] for turn in turns]
        added = statistics.median((ours - bare) / (theirs - bare) for bare, theirs, ours in figures)
        target(f"The {what} that /mcp adds to a read over what FastMCP's proxy adds", added, 1)
        over_direct = statistics.median(ours / bare for bare, _, ours in figures)
        medians = map(statistics.median, zip(*figures, strict=True))
        rows.append([label, *medians, f"{over_direct:.2f} ×"])
    print_table([f"{CLIENTS} clients", *ways, "Over a direct call"], rows)


def run(url):
    with ExitStack() as stack:

        def start(*command, port):
            process = stack.enter_context(Process(*command, env=offline(url)))
            eventually(lambda: is_listening(port))
            return f"http://127.0.0.1:{port}/mcp", process

        folder = tempfile.TemporaryDirectory(dir=HERE.parent, prefix=".venv-bench-")
        file, script = Path(stack.enter_context(folder), "toolpost.toml"), HERE / "mcp_servers.py"
        direct, upstream = start(programs() / "python", "-P", script, p := free_port(), port=p)
        theirs, proxy = start(
            programs("fastmcp") / "python", "-P", script, p := free_port(), direct, port=p
        )
        people = [f'principals.p{n}.token = "token-of-{n}"\n' for n in range(CLIENTS)]
        file.write_text(FILE.format(url=direct) + "".join(people))
        ours, guard = start(*TOOLPOST, "serve", file, "--port", p := free_port(), port=p)
        ways = {
            "Direct": (direct, [upstream]),
            "FastMCP's proxy": (theirs, [upstream, proxy]),
            "toolpost": (ours, [upstream, guard]),
        }
        asyncio.run(measure(ways))
