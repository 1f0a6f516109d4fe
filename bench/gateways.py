"""The gateway beside a bare proxy, TensorZero and LiteLLM.

The client speaks Chat Completions, the one protocol that all of them serve. toolpost and LiteLLM
check its key. TensorZero is spared that, since its keys need a database.
"""

import asyncio
import json
import signal
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import aiohttp

from bench.common import HERE, cpu_seconds, megabytes, offline, print_table, programs, target
from support.system import Process, free_port

REPEATS = 7
CHUNKS = 200
KEY = "sk-bench-only-0123456789"
HEADERS = {"content-type": "application/json", "authorization": f"Bearer {KEY}"}
MODEL = "tensorzero::model_name::m"  # TensorZero's form, which the others take as any name
UPSTREAMS = {"messages": "Translated for Messages", "chat": "To a Chat upstream"}

TOOLPOST = """
upstreams.only = {{ base_url = "{url}", protocol = "{protocol}", api_key = "upstream-key" }}
models."{model}" = {{ upstream = "only", model = "m"{price} }}
keys.bench.key = "{key}"
"""
PRICE = ", price = { input = 1, output = 2 }"
TENSORZERO = """
[gateway]
disable_pseudonymous_usage_analytics = true
observability.enabled = false

[models.m]
routing = ["only"]

[models.m.providers.only]
type = "{kind}"
model_name = "m"
api_base = "{url}/v1/"
api_key_location = "env::OPENAI_API_KEY"
"""


class Server(NamedTuple):
    url: str
    process: Process


class Job(NamedTuple):
    label: str
    body: bytes
    word: str  # the answer must hold it once for each unit of work
    units: int
    requests: int  # of each client, in each sample
    scale: float
    target: tuple[str, float] | None  # when translated, as a share of TensorZero's CPU
    at_once: int = 1


def body(prompt, rounds=0, **more):
    messages = [{"role": "user", "content": prompt}]
    for n in range(rounds):
        function = {"name": "lookup", "arguments": json.dumps({"order_id": f"A{n}"})}
        call = {"id": f"call_{n}", "type": "function", "function": function}
        result = "The parcel is on its way. " * 69
        messages.append({"role": "assistant", "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
    schema = {"type": "object", "properties": {"order_id": {"type": "string"}}}
    lookup = {"name": "lookup", "description": "Find an order.", "parameters": schema}
    tools = [{"type": "function", "function": lookup}]
    members = {"model": MODEL, "max_tokens": 4000, "messages": messages, "tools": tools}
    return json.dumps(members | more).encode()


PACED = body(f"chunks={CHUNKS} pace=0.002", stream=True)
SMALL = Job("CPU a small request, ms", body("Hi"), "done", 1, 60, 1e3, ("a small request", 1.1))
CROWD = Job("The same, 20 at once, ms", body("Hi"), "done", 1, 6, 1e3, None, at_once=20)
CHUNK = Job("CPU a paced chunk, µs", PACED, "word", CHUNKS, 1, 1e6, ("a chunk", 1.0))
HISTORY = Job(
    "CPU with 200 KB of history, ms", body("Hi", 100), "done", 1, 20, 1e3, ("200 KB", 0.7)
)
JOBS = [SMALL, CROWD, CHUNK, HISTORY]
PROFILED = {"A small request": SMALL, "A paced chunk": CHUNK, "200 KB of history": HISTORY}
PROFILE_SAMPLES = 60


def listening(url, *command):
    port = free_port()
    return Server(f"http://127.0.0.1:{port}/v1", Process(*command, port, env=offline(url)))


def floor(url, protocol, config):
    return listening(url, programs() / "python", "-P", HERE / "floor_proxy.py", url, protocol)


def toolpost(url, protocol, config, module="toolpost", price="", more=""):
    text = TOOLPOST.format(url=url, protocol=protocol, model=MODEL, key=KEY, price=price)
    config.write_text(text + more)
    command = [programs() / "python", "-m", module, "gateway", "--config", config, "--port"]
    return listening(url, *command)


def tensorzero(url, protocol, config):
    kind = "anthropic" if protocol == "messages" else "openai"
    config.write_text(TENSORZERO.format(url=url, kind=kind))
    command = [programs("tensorzero") / "python", "-P", HERE / "tensorzero_gateway.py", config]
    process = Process(*command, env=offline(url))
    return Server(process.wait_for(r"http://\S+/openai/v1")[0], process)


def litellm(url, protocol, config):
    route = {"model": "hosted_vllm/m", "api_base": f"{url}/v1", "api_key": "k"}
    if protocol == "messages":
        route |= {"model": "anthropic/m", "api_base": url}
    settings = {
        "model_list": [{"model_name": MODEL, "litellm_params": route}],
        "litellm_settings": {"telemetry": False},
        "general_settings": {"master_key": KEY},
    }
    config = config.with_suffix(".yaml")
    config.write_text(json.dumps(settings))
    program = programs("litellm") / "litellm"
    return listening(url, program, "--config", config, "--host", "127.0.0.1", "--port")


CONTENDERS = {"Floor": floor, "toolpost": toolpost, "TensorZero": tensorzero, "LiteLLM": litellm}


async def send(session, server, data, word, times):
    async with session.post(f"{server.url}/chat/completions", data=data, headers=HEADERS) as reply:
        text = await reply.text()
    assert reply.status == 200 and text.count(word) >= times, text[:500]


async def until_up(session, server):
    for _ in range(600):
        try:
            return await send(session, server, body("Hi"), "done", 1)
        except aiohttp.ClientConnectionError:
            assert server.process.popen.poll() is None, server.process.output
            await asyncio.sleep(0.2)
    raise TimeoutError(server.process.output)


async def sample(session, server, job):
    async def client():
        for _ in range(job.requests):
            await send(session, server, job.body, job.word, job.units)

    began = cpu_seconds(server.process.popen.pid)
    await asyncio.gather(*[client() for _ in range(job.at_once)])
    spent = cpu_seconds(server.process.popen.pid) - began
    return spent / (job.at_once * job.requests * job.units) * job.scale


async def row(session, servers, job, is_translated):
    """Contenders take turns, and each ratio is of neighbouring samples, so noise hits all alike."""
    turns = [
        {name: await sample(session, server, job) for name, server in servers.items()}
        for _ in range(REPEATS)
    ]
    figures = [statistics.median(turn[name] for turn in turns) for name in servers]
    over_floor, over_rust = (
        statistics.median(turn["toolpost"] / turn[name] for turn in turns)
        for name in ("Floor", "TensorZero")
    )
    if is_translated and job.target:
        target(f"The gateway over TensorZero: {job.target[0]}", over_rust, job.target[1])
    return [job.label, *figures, f"{over_rust:.2f} ×", f"{over_floor:.2f} ×"]


async def measure(heading, servers, is_translated):
    async with aiohttp.ClientSession() as session:
        for server in servers.values():
            await until_up(session, server)
        rows = [await row(session, servers, job, is_translated) for job in JOBS]
    memory = [megabytes(server.process.popen.pid) for server in servers.values()]
    print_table(
        [heading, *servers, "Over TensorZero", "Over the floor"],
        [*rows, ["Memory afterwards, MB", *memory, "", ""]],
    )


async def accounts(plain, keeping):
    """Each sample outlasts the second after which usage is written, so that is counted too."""
    job = SMALL._replace(requests=1500)
    async with aiohttp.ClientSession() as session:
        for server in (plain, keeping):
            await until_up(session, server)
        turns = [
            [await sample(session, server, job) for server in (plain, keeping)]
            for _ in range(REPEATS)
        ]
    added = statistics.median(with_them / without - 1 for without, with_them in turns)
    target("What accounts and a budget add to the gateway", added, 0.1, shown="{:.0%}".format)
    figures = map(statistics.median, zip(*turns, strict=True))
    print_table(["", "With no store", "With accounts and a budget"], [[job.label, *figures]])


async def waves(server):
    levels = [megabytes(server.process.popen.pid)]
    data = body("chunks=100 delay=1", stream=True)
    for _ in range(6):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*[send(session, server, data, "word", 100) for _ in range(500)])
        await asyncio.sleep(2)
        levels.append(megabytes(server.process.popen.pid))
    print_table(
        ["Waves of 500 concurrent streams", *map(str, range(len(levels)))],
        [["Gateway memory afterwards, MB", *levels]],
    )


async def profile(server):
    columns = []
    async with aiohttp.ClientSession() as session:
        await until_up(session, server)
        for number, job in enumerate(PROFILED.values()):
            server.process.popen.send_signal(signal.SIGUSR1)
            for _ in range(PROFILE_SAMPLES):
                await sample(session, server, job)
            server.process.popen.send_signal(signal.SIGUSR1)
            columns.append(json.loads(server.process.wait_for(rf"Window {number}: (.*)\n")[1]))
    rows = [[stage, *(f"{shares[stage]:.0%}" for shares in columns)] for stage in columns[0]]
    print_table(["Share of the gateway's CPU", *PROFILED], rows)


def run(url):
    for protocol, heading in UPSTREAMS.items():
        with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
            servers = {}
            for name, start in CONTENDERS.items():
                servers[name] = start(url, protocol, Path(folder, f"{name}.toml"))
                stack.enter_context(servers[name].process)
            asyncio.run(measure(heading, servers, protocol == "messages"))
            if protocol == "chat":
                asyncio.run(waves(servers["toolpost"]))
    with tempfile.TemporaryDirectory(dir=HERE.parent, prefix=".venv-bench-") as folder:
        more = f'store = "{folder}/usage.db"\nkeys.bench.budget = {{ limit = 99, window = "1d" }}'
        plain = toolpost(url, "messages", Path(folder, "plain.toml"), price=PRICE)
        keeping = toolpost(url, "messages", Path(folder, "keeping.toml"), price=PRICE, more=more)
        with plain.process, keeping.process:
            asyncio.run(accounts(plain, keeping))
        server = toolpost(url, "messages", Path(folder, "sampled.toml"), "bench.sampled_gateway")
        with server.process:
            asyncio.run(profile(server))
