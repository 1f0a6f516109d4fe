"""/mcp, with the official client, for several people."""

import asyncio
import re
import subprocess
import sys
from contextlib import AsyncExitStack, asynccontextmanager, closing
from pathlib import Path

import httpx2
import pytest
from mcp import Client, types
from mcp.client.streamable_http import streamable_http_client

from support.mcp_peer import Peer
from support.system import TOOLPOST, Process, eventually, serving, toolpost
from toolpost import Agent
from toolpost.appfile import load
from toolpost.service import create_app

PEOPLE = """
[principals.ana]
token = "ana-token"
scopes = ["write"]
[principals.bo]
token = "bo-token-1"
scopes = ["lead"]
"""


@asynccontextmanager
async def client_of(url, token, **options):
    async with (
        httpx2.AsyncClient(headers={"authorization": f"Bearer {token}"}, timeout=60) as http,
        Client(streamable_http_client(f"{url}/mcp", http_client=http), **options) as client,
    ):
        yield client


@pytest.fixture
def team():
    peer = Peer()
    text = f'[mcp.a]\nurl = "{peer.url}"\n[mcp.a.tools.act]\nscopes = ["write"]\n{PEOPLE}'
    jwt = f'[jwt]\nissuer = "https://id.example"\naudience = "a"\nsecret = "{"s" * 40}"'
    Path("toolpost.toml").write_text(text + jwt)
    with serving(create_app(Agent.from_file("toolpost.toml"))) as url:
        yield url, peer
    peer.close()


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_caller_is_asked_in_their_client_and_again_about_a_repeat(team, mode):
    (url, peer), asked, answers = team, [], iter(["accept", "cancel", "decline"])
    link = {"type": "resource_link", "uri": "file:///a", "name": "a"}
    data = {"id": 7, "password": "hunter2hunter2"}
    peer.answer = {"result": {"content": [link], "structuredContent": data}}

    async def answer(context, params):
        asked.append(params.message)
        return types.ElicitResult(action=next(answers), content={"approve": True})

    async with client_of(url, "ana-token", elicitation_callback=answer, mode=mode) as client:
        done, closed, denied = [await client.call_tool("a_act", {"n": 1}) for _ in range(3)]
    assert (done.structured_content, done.content[0].type) == (
        data | {"password": "[masked]"},
        "resource_link",
    )
    assert (
        f"{url}/console/calls/call_" in closed.content[0].text
        and "denied" in denied.content[0].text
    )
    assert "n = 1" in asked[0] and "in the last hour" in asked[1]
    assert peer.calls == [{"n": 1}]


async def test_each_caller_signs_in_and_gets_their_own_tools(team):
    url, _ = team
    async with client_of(url, "bo-token-1") as client:
        assert (await client.list_tools()).tools == []
    async with httpx2.AsyncClient() as http:
        challenge = (await http.post(f"{url}/mcp", json={})).headers["www-authenticate"]
        metadata = (await http.get(challenge.split('"')[1])).json()
    assert (metadata["resource"], metadata["authorization_servers"]) == (
        f"{url}/mcp",
        ["https://id.example"],
    )


def git(*arguments):
    return subprocess.check_output(["git", "-C", "repo", *arguments], text=True)


async def test_a_commit_waits_for_a_colleague_and_is_made_once_across_a_kill():
    Path("repo").mkdir()
    Path("repo/a.txt").write_text("a")
    for command in ("init -q", "config user.name ana", "config user.email a@example.com", "add ."):
        git(*command.split())
    program = Path(sys.executable).with_name("mcp-server-git")
    tool = '[mcp.git.tools.git_commit]\nname = "commit"\napprover = "lead"'
    Path("toolpost.toml").write_text(f'[mcp.git]\ncommand = "{program}"\n{tool}\n{PEOPLE}')
    arguments, told = (
        {"repo_path": str(Path("repo").absolute()), "message": "First"},
        asyncio.Queue(),
    )

    async def progress(done, total, message):
        await told.put(message)

    with Process(*TOOLPOST, "serve", "toolpost.toml", "--port", "0") as server:
        async with client_of(server.url, "ana-token") as client:
            first = (await client.call_tool("commit", arguments)).content[0].text
    assert "someone with the scope lead" in first
    with Process(*TOOLPOST, "serve", "toolpost.toml", "--port", "0") as server:
        async with client_of(server.url, "ana-token") as client, httpx2.AsyncClient() as http:
            again = asyncio.create_task(
                client.call_tool("commit", arguments, progress_callback=progress)
            )
            call_id = (await told.get()).rpartition("/")[2]
            assert call_id in first
            for token, status in (("ana-token", 403), ("bo-token-1", 200)):
                headers = {"authorization": f"Bearer {token}"}
                answer = await http.post(f"{server.url}/calls/{call_id}/approve", headers=headers)
                assert answer.status_code == status
            assert not (await again).is_error
    assert git("log", "--format=%s") == "First\n"


async def test_in_a_starter_file_only_the_token_that_serve_prints_can_approve(monkeypatch):
    monkeypatch.setenv("TOOLPOST_MY_TOKEN", "editor-token")

    async def agree(context, params):
        return types.ElicitResult(action="accept", content={"approve": True})

    with closing(Peer()) as peer:
        toolpost("init", peer.url)
        with Process(*TOOLPOST, "serve", "toolpost.toml", "--port", "0") as server:
            async with client_of(server.url, "editor-token", elicitation_callback=agree) as client:
                answer = await client.call_tool("server_act", {"n": 1})
            call_id = re.search(r"/console/calls/(\w+)", answer.content[0].text)[1]

            def approve(token):
                url, headers = f"{server.url}/calls/{call_id}", {"authorization": f"Bearer {token}"}
                return httpx2.post(f"{url}/approve", headers=headers, json={}).status_code

            assert approve("editor-token") == 403
            assert not peer.calls
            assert approve(server.wait_for(r"this start is: (\S+)")[1]) == 200
            assert len(eventually(lambda: peer.calls)) == 1


async def test_captions_stay_beside_their_images_and_what_is_left_out_is_named(team):
    url, peer = team
    images = [{"type": "image", "data": data, "mimeType": "image/png"} for data in ("AAAA", "BBBB")]
    before, after = ({"type": "text", "text": text} for text in ("Before:", "After:"))
    sound = {"type": "audio", "data": "CCCC", "mimeType": "audio/wav"}
    peer.answer = {"result": {"content": [before, images[0], after, images[1], sound]}}

    async def agree(context, params):
        return types.ElicitResult(action="accept", content={"approve": True})

    async with client_of(url, "ana-token", elicitation_callback=agree) as client:
        result = await client.call_tool("a_act", {})
    assert [getattr(block, "text", None) or block.data for block in result.content] == [
        *("Before:", "AAAA", "After:", "BBBB"),
        "[audio content, which cannot be shown]",
    ]


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_a_client_is_told_when_a_server_that_was_down_brings_its_tools(mode, monkeypatch):
    monkeypatch.setattr(load, "RETRY_SECONDS", 0.05)
    told = asyncio.Event()

    async def hear(message):
        if isinstance(message, types.ToolListChangedNotification):
            told.set()

    async with AsyncExitStack() as stack:
        peer = stack.enter_context(closing(Peer()))
        peer.refusal = 503
        Path("toolpost.toml").write_text(
            f'[mcp.a]\nurl = "{peer.url}"\n[mcp.a.tools.act]\n{PEOPLE}'
        )
        url = stack.enter_context(serving(create_app(Agent.from_file("toolpost.toml"))))
        connecting = client_of(url, "ana-token", mode=mode, message_handler=hear)
        client = await stack.enter_async_context(connecting)
        if mode == "auto":
            news = await stack.enter_async_context(client.listen(tools_list_changed=True))
        assert client.server_capabilities.tools.list_changed
        assert (await client.list_tools()).tools == []
        peer.refusal = None
        await (anext(aiter(news)) if mode == "auto" else told.wait())
        assert [tool.name for tool in (await client.list_tools()).tools] == ["a_act"]
