import subprocess
import sys

import pytest

from support.shop import statuses
from support.system import APPS
from toolpost import ToolpostError, mcp

READ = {"act": {"effect": "read", "parallel": True}}
WRITE = {"act": {"confirm": False}}


@pytest.mark.parametrize("status", [400, 404])
@pytest.mark.parametrize("allow", [READ, WRITE], ids=["reads", "writes"])
def test_calls_share_one_new_session_when_theirs_has_expired(peer, use, allow, status):
    tools = mcp.connect(url=peer.url, allow=allow)
    peer.sessions.clear()
    peer.lost_session_status = status
    run = use(tools, *[{"n": n} for n in range(4)])
    assert (statuses(run), len(peer.sessions)) == (["done"] * 4, 1)
    assert {call["n"] for call in peer.calls} == {0, 1, 2, 3}


@pytest.mark.parametrize("status", [200, 400, 404, 500])
def test_a_protocol_error_reaches_the_model_or_leaves_a_write_in_doubt(peer, use, status):
    peer.answer = {"error": {"code": -32602, "message": "Use a date."}}
    peer.call_status = status
    run = use(mcp.connect(url=peer.url, allow=WRITE))
    assert (run.status, len(peer.calls), "Use a date." in run.reason) == ("in_doubt", 1, True)
    [call] = use(mcp.connect(url=peer.url, allow=READ)).calls
    assert (call.status, "Use a date." in call.result) == ("failed", True)


@pytest.mark.parametrize("status", [401, 403])
@pytest.mark.parametrize("allow", [READ, WRITE], ids=["read", "write"])
def test_refused_credentials_are_named_and_never_quoted(peer, use, caplog, allow, status):
    address = {"url": peer.url, "headers": {"Authorization": "Bearer PLANTED"}}
    tools = mcp.connect(**address, allow=allow)
    peer.refusal = status
    [call] = use(tools).calls
    with pytest.raises(ToolpostError) as raised:
        mcp.connect(**address, allow=allow)
    assert call.status == "failed"
    for said in (call.result, caplog.text, str(raised.value)):
        assert f"HTTP {status}" in said and "credentials" in said and "PLANTED" not in said
    peer.refusal = None
    assert statuses(use(tools)) == ["done"]


FORKING = """
import gc, os, sys
from toolpost import Context, mcp
from toolpost.system.threads import block_on

[tool] = mcp.connect(**{address!r}, allow={{{name!r}: {{"effect": "read"}}}})
print(block_on(tool(Context(), {{}})), flush=True)
for child_calls in (False, True):
    if os.fork() == 0:
        gc.collect()
        if child_calls:
            print(block_on(tool(Context(), {{}})), flush=True)
        sys.exit()
    assert os.wait()[1] == 0
    print(block_on(tool(Context(), {{}})), flush=True)
"""


def forking(address, name):
    script = FORKING.format(address=address, name=name)
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=90)
    assert done.returncode == 0 and b"Traceback" not in done.stderr, done.stderr.decode()
    return done.stdout.decode().splitlines()


def test_a_forked_child_starts_its_own_server_and_leaves_its_parents_running():
    address = {"command": sys.executable, "args": [str(APPS / "mcp_server.py")]}
    first, after_idle_child, in_child, after_child = forking(address, "pid")
    assert first == after_idle_child == after_child != in_child


def test_a_forked_child_opens_its_own_session_and_never_ends_its_parents(peer):
    opened = []

    class Recording(set):
        def add(self, session):
            opened.append(session)
            super().add(session)

    peer.sessions = Recording()
    assert forking({"url": peer.url}, "act") == ["fine"] * 4
    assert len(opened) == 2
