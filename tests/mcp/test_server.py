import asyncio
import json
import os
import subprocess
import sys
from decimal import Decimal

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from apps.bank import effects, make_agent
from support.system import APPS, TOOLPOST, Process, serving, toolpost
from toolpost import Agent, Principal, tool
from toolpost.service import create_app


def serving_bank(provider, wait):
    arguments = [
        *TOOLPOST[1:],
        "mcp",
        str(APPS / "bank.py"),
        "--principal",
        "clerk",
        "--wait",
        str(wait),
    ]
    return Client(
        StdioServerParameters(
            command=sys.executable,
            args=arguments,
            env={"PROVIDER": provider.url, "TOOLPOST_STORE": os.environ["TOOLPOST_STORE"]},
        )
    )


async def ask(client, name, **arguments):
    result = await client.call_tool(name, arguments)
    return result.is_error, result.content[0].text


async def test_the_official_client_drives_our_server(provider, tmp_path):
    agent = make_agent(provider.url, None, tmp_path)
    async with serving_bank(provider, 0.1) as client:
        assert [each.name for each in (await client.list_tools()).tools] == [
            "look",
            "reserve",
            "pay",
        ]
        assert await ask(client, "look", n=7) == (False, "7")
        assert [
            (await ask(client, *wrong[:1], **wrong[1]))[0]
            for wrong in (("look", {"n": "7"}), ("other", {}))
        ] == [
            True,
            True,
        ]
        first, again = await ask(client, "pay", n=1), await ask(client, "pay", note="", n=1.0)
        (run,) = await agent.runs("waiting")
        assert first == again and run.pending[0].id in first[1] and "pending" in first[1]
        await agent.approve(run.pending[0].id, by="boss")
    async with serving_bank(provider, 60) as client:
        assert await ask(client, "pay", n=1) == (False, "paid")
        assert "already done" in (await ask(client, "pay", n=1, note="again"))[1]
        asking = asyncio.create_task(ask(client, "pay", n=2))
        while not (waiting := await agent.runs("waiting")):
            await asyncio.sleep(0.05)
        await agent.deny(waiting[0].pending[0].id, by="boss", reason="Too much.")
        assert await asking == (True, "Not run: a person denied this call. Reason: Too much.")
    audit = json.loads(toolpost("audit", "--json", "--principal", "clerk").stdout)
    assert [call["status"] for call in audit] == [
        "done",
        "refused",
        "refused",
        "done",
        "refused",
        "denied",
    ]
    assert (len(effects(tmp_path)), provider.requests) == (1, [])


async def test_our_http_server_needs_its_token(provider):
    with Process(
        *TOOLPOST,
        "mcp",
        APPS / "bank.py",
        "--port",
        0,
        env={"PROVIDER": provider.url, "TOOLPOST_TOKEN": "t"},
    ) as server:
        assert httpx2.post(f"{server.url}/mcp", timeout=60).status_code == 401
        async with (
            httpx2.AsyncClient(headers={"authorization": "Bearer t"}, timeout=60) as http,
            Client(streamable_http_client(f"{server.url}/mcp", http_client=http)) as client,
        ):
            assert await ask(client, "look", n=7) == (False, "7")


def test_a_number_reaches_its_tool_with_every_digit(tmp_path):
    (tmp_path / "app.py").write_text(
        "from decimal import Decimal\nfrom toolpost import Agent, tool\n"
        "@tool(effect='read')\ndef echo(n: Decimal): return str(n)\nagent = Agent(None, [echo])"
    )
    client = {"name": "raw", "version": "1"}
    greeting = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    call = '{"name": "echo", "arguments": {"n": 12345678901234567.89}}'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*TOOLPOST, "mcp", "app.py"], **pipes) as server:
        for id, method, params in (
            (1, "initialize", json.dumps(greeting)),
            (2, "tools/call", call),
        ):
            message = f'{{"jsonrpc": "2.0", "id": {id}, "method": "{method}", "params": {params}}}'
            print(message, file=server.stdin, flush=True)
            answer = server.stdout.readline()
    assert "12345678901234567.89" in answer


def test_a_number_keeps_every_digit_over_http():
    @tool(effect="read")
    def echo(n: Decimal):
        """Echo."""
        return str(n)

    app = create_app(Agent(None, [echo]), authenticate=lambda request: Principal("ana"))
    client = {"name": "raw", "version": "1"}
    greeting = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client}
    call = '{"name": "echo", "arguments": {"n": 12345678901234567.89}}'
    headers = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    with serving(app) as url:
        for id, method, params in (
            (1, "initialize", json.dumps(greeting)),
            (2, "tools/call", call),
        ):
            message = f'{{"jsonrpc": "2.0", "id": {id}, "method": "{method}", "params": {params}}}'
            answer = httpx2.post(f"{url}/mcp", content=message, headers=headers, timeout=60)
            headers["mcp-session-id"] = answer.headers["mcp-session-id"]
    assert "12345678901234567.89" in answer.text
