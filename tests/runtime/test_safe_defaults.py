"""Results that were once wrong under default settings."""

import asyncio
import os
import time
from pathlib import Path

import pytest

from support.provider import error
from support.shop import REFUND, statuses
from support.system import python, toolpost
from support.wire import calls
from toolpost import Agent, Principal, ToolError, tool
from toolpost.journal.reports.audit import audit
from toolpost.journal.reports.pagination import Filters
from toolpost.machine.access import Access
from toolpost.runtime.agent import engine_of


@pytest.mark.parametrize("goes_on", ["never", "by name", "by after"])
def test_the_writes_of_a_failed_turn_go_to_a_person_once_its_conversation_has_moved_on(
    shop, goes_on
):
    agent, name = shop.agent(confirm=False).sync, "c" if goes_on == "by name" else None
    shop.provider.script(error(400))
    failed = agent.run("Refund it", conversation=name)
    if goes_on != "never":
        shop.provider.script("Fine.")
        agent.run("Never mind", conversation=name, after=None if name else failed)
    shop.provider.script(calls(REFUND), "Done.")
    (call,) = agent.resume(failed.id).calls
    assert (call.status, call.rule) == (
        ("done", None) if goes_on == "never" else ("waiting", "withdrawn")
    )


def test_a_refusal_by_one_task_of_a_write_leaves_it_in_doubt():
    async def refuse():
        raise ToolError("No phone number.")

    async def tell():
        """Tell."""
        async with asyncio.TaskGroup() as group:
            group.create_task(refuse())

    for effect, status in (("write", "in_doubt"), ("read", "failed")):
        agent = Agent(None, [tool(effect=effect, confirm=False)(tell)], store=":memory:")
        assert agent.sync.call("tell").status == status


def test_a_call_that_ran_is_in_the_audit_of_the_period_in_which_it_started(versions):
    agent = Agent(None, [versions.tool()], store=versions.store)
    call = agent.sync.call("refund", {"order": "A1"})
    midnight = time.time()
    agent.sync.approve(call.id, by="li")
    agent.sync.resume(call.run_id)
    periods = (Filters(until=midnight), Filters(since=midnight))
    assert [
        len([*audit(engine_of(agent).database, Access.of_whole_store(), each)]) for each in periods
    ] == [0, 1]


def test_staff_are_told_which_scope_a_call_lacked_and_the_model_is_not(shop):
    shop.provider.script(calls(REFUND), "Sorry.")
    run = shop.agent(scopes={"orders:refund"}).sync.run("Refund", principal=Principal("ana"))
    assert (statuses(run), "orders:refund" in run.calls[0].note) == (["refused"], True)
    assert "orders:refund" not in run.calls[0].result


PROGRAM = """
from toolpost import Agent, tool

@tool(effect="write", confirm=False, key=lambda ctx: 1)
def refund():
    print("paid")

Agent(None, [refund]).sync.call(refund)
"""


@pytest.fixture
def project(monkeypatch):
    monkeypatch.delenv("TOOLPOST_STORE")
    for folder in ("shop/jobs", "elsewhere"):
        os.makedirs(folder)
    Path("shop/pyproject.toml").touch()
    Path("shop/jobs/app.py").write_text(PROGRAM)
    return Path("shop/jobs/app.py").absolute()


def test_the_default_store_is_in_the_programs_project_and_the_command_finds_it(project):
    assert [python(project, cwd=each).stdout for each in ("elsewhere", "shop")] == ["paid\n", ""]
    assert "refund" in toolpost("audit", cwd="shop/jobs").stdout
    assert os.listdir("elsewhere") == []


def test_a_store_in_the_working_folder_is_never_left_behind(project):
    python(project, cwd="elsewhere", env=os.environ | {"TOOLPOST_STORE": ".toolpost/runs.db"})
    again = python(project, cwd="elsewhere")
    assert (again.stdout, "now links to it" in again.stderr) == ("", True)
    assert python(project, cwd="shop").stdout == ""
    python(project, env=os.environ | {"TOOLPOST_STORE": ".toolpost/runs.db"})
    assert "There are two stores" in python(project, expect=1).stderr


DJANGO = """
import django
from django.conf import settings
from django.db import connections
from toolpost import Agent, tool

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}})
django.setup()
used = []

def query(ctx=None):
    connections["default"].cursor().execute("SELECT 1")
    used.append(connections["default"])
    return True

@tool(effect="read", check=query)
def look():
    return query()

assert Agent(None, [look]).sync.call(look).status == "done"
print([each.connection for each in used])
"""


def test_a_tool_or_a_hook_that_uses_djangos_orm_leaves_no_connection_open():
    assert python("-c", DJANGO).stdout == "[None, None]\n"
