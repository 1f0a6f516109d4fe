import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest

from apps.mcp_server import NAMES
from support.shop import statuses
from support.system import APPS, Process
from support.wire import calls
from toolpost import Agent, ToolpostError, UsageError, mcp

SERVER = {"command": sys.executable, "args": [str(APPS / "mcp_server.py")]}
READ = {"effect": "read"}


def approved(provider, tools, name, between=lambda: None):
    provider.script(calls((name, {})), "Done.")
    agent = Agent(provider.model(), tools)
    run = agent.sync.run("Go")
    agent.sync.approve(run.pending[0].id, by="boss")
    return (between() or agent).sync.resume(run.id)


def test_a_real_server_is_driven_through_a_read_and_a_confirmed_write(provider, tmp_path):
    def git(*arguments):
        return subprocess.run(
            ["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *arguments],
            check=True,
            capture_output=True,
            text=True,
        ).stdout

    git("init", "-q")
    git("commit", "--allow-empty", "-qm", "First")
    tools = mcp.connect(
        command=sys.executable,
        args=["-m", "mcp_server_git"],
        allow={"git_log": READ, "git_create_branch": {}},
    )
    here = {"repo_path": str(tmp_path)}
    provider.script(
        calls(
            ("git_log", here),
            ("git_create_branch", here | {"branch_name": "fix"}),
            ("git_reset", here),
        ),
        "Done.",
    )
    agent = Agent(provider.model(), tools, store=":memory:")
    run = agent.sync.run("Go")
    assert ("First" in run.calls[0].result, git("branch", "--list", "fix")) == (True, "")
    agent.sync.approve(run.pending[0].id, by="boss")
    assert statuses(asyncio.run(agent.resume(run.id))) == ["done", "done", "refused"]
    assert git("branch", "--list", "fix").strip() == "fix"


def test_a_config_file_with_pages_long_and_clashing_names_images_and_secrets(provider, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "PLANTED-token")
    servers = {
        "a": SERVER | {"env": {"API_TOKEN": "${MY_TOKEN}"}, "autoApprove": []},
        "b": SERVER,
        "unused": {"command": "missing"},
    }
    Path("mcp.json").write_text(json.dumps({"mcpServers": servers}), encoding="utf-8-sig")
    tools = mcp.load("mcp.json", allow={"a": dict.fromkeys(NAMES[:4], READ), "b": ["echo"]})
    assert [(len(each.name) <= 64, each.effect) for each in tools] == [(True, "read")] * 4 + [
        (True, "write")
    ]
    provider.script(calls(*[(each.name, {"n": 1}) for each in tools[:4]]), "Done.")
    run = Agent(provider.model("messages"), tools).sync.run("Go")
    assert (statuses(run), run.calls[1].result) == (
        ["done", "done", "done", "failed"],
        f"{NAMES[1]} {{'n': 1}} [masked]",
    )
    assert provider.last.results[2][1]["source"]["data"] == "AAAA"


def test_a_write_that_errs_or_loses_its_connection_is_in_doubt_and_sent_once(provider):
    tools = mcp.connect(**SERVER, allow=["fail", "crash", "echo"])
    runs = [approved(provider, tools, name) for name in ("fail", "crash", "echo")]
    assert [run.status for run in runs] == ["in_doubt", "in_doubt", "done"]
    assert (Path("calls").read_text().split(), "reported an error: fail" in runs[0].reason) == (
        ["fail", "crash", "echo"],
        True,
    )


@pytest.mark.parametrize("restarted", [False, True])
def test_a_changed_definition_stops_a_write_until_the_application_has_loaded_it(
    provider, restarted
):
    def change():
        Path("description").write_text("Now it does more.")
        return restarted and Agent(provider.model(), mcp.connect(**SERVER, allow=["echo"]))

    run = approved(provider, mcp.connect(**SERVER, allow=["echo"]), "echo", change)
    assert (run.calls[0].status == "done", Path("calls").exists()) == (restarted, restarted)


def test_streamable_http_and_its_loss(provider):
    with Process(SERVER["command"], *SERVER["args"], "http") as server:
        tools = mcp.connect(url=f"{server.url}/mcp", allow=["echo", "crash"])
        assert [
            statuses(approved(provider, tools, name)) for name in ("echo", "crash", "echo")
        ] == [
            ["done"],
            ["in_doubt"],
            ["failed"],
        ]
    assert Path("calls").read_text().split() == ["echo", "crash"]


def test_mistakes_are_named():
    with pytest.raises(UsageError, match=r"no tool typo\. It has: echo"):
        mcp.connect(**SERVER, allow=["typo"])
    with pytest.raises(ToolpostError, match="no-such-program cannot be used"):
        mcp.connect(command="no-such-program", allow=["x"])
    for text, words in (
        ("{,}", "line 1"),
        ('{"mcpServers": {"a": {"command": "x", "args": "y"}}}', "mcpServers.a.args"),
        ("{}", "no server 'a'"),
    ):
        Path("mcp.json").write_text(text)
        with pytest.raises(UsageError, match=words):
            mcp.load("mcp.json", allow={"a": ["x"]})


def test_credentials_in_a_servers_arguments_are_secrets():
    extra = ["--header", "X-Api-Key: PLANTED-header", "http://host/mcp?token=PLANTED-query"]
    wrapped = ["-c", 'exec "$0" "$1"', SERVER["command"], *SERVER["args"], *extra]
    (tool,) = mcp.connect(command="sh", args=wrapped, allow=["echo"])
    assert {"PLANTED-header", "PLANTED-query"} <= tool.secrets


def test_arguments_as_one_string_are_refused():
    with pytest.raises(UsageError, match="a list of words"):
        mcp.connect(command="npx", args="-y server", allow=["echo"])
