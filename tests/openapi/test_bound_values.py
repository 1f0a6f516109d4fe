"""An approver sees the values that the application binds, and those are the ones that are sent."""

import io
import uuid
from contextlib import closing

import pytest

from support.console import Desk, app_of
from support.system import serving, toolpost
from toolpost import Agent
from toolpost.cli.progress import describe

FIELDS = {name: {"type": "string"} for name in ("to", "account", "reference", "nonce", "api_key")}
BODY = {"content": {"application/json": {"schema": {"type": "object", "properties": FIELDS}}}}
DESCRIPTION = {
    "openapi": "3.1.0",
    "paths": {"/pay": {"post": {"operationId": "op", "requestBody": BODY}}},
}


@pytest.fixture
def accounts():
    return ["savings"]


@pytest.fixture
def agent(api, accounts):
    bind = {
        "account": lambda ctx: accounts[-1],
        "reference": lambda ctx: f"ref-{ctx.idempotency_key}",
        "nonce": lambda ctx: uuid.uuid4(),
        "api_key": lambda ctx: "planted-credential",
    }
    return Agent(None, [api.tool(DESCRIPTION, bind=bind)], store=":memory:").sync


def approve(agent, call):
    agent.approve(call.id, by="li")
    return agent.resume(call.run_id).calls[0]


def test_bound_values_are_shown_and_credentials_are_not(api, agent):
    call = agent.call("op", {"to": "bo"})
    made = "[made when it is sent]"
    assert call.bound == {
        "account": "savings",
        "reference": made,
        "nonce": made,
        "api_key": "[masked]",
    }
    assert approve(agent, call).status == "done"
    assert all(
        word.encode() in api.seen[0].body for word in ("savings", call.idempotency_key, "planted")
    )


def test_a_bound_value_that_changes_is_asked_about_again_and_not_for_ever(api, agent, accounts):
    call = agent.call("op", {"to": "bo"})
    accounts.append("payroll")
    again = approve(agent, call)
    assert (again.status, again.bound["account"], api.seen) == ("waiting", "payroll", [])
    accounts.append("a third")
    assert approve(agent, call).status == "done"
    assert b"payroll" in api.seen[0].body


def test_the_console_and_the_command_show_bound_values_to_an_approver(api, tmp_path):
    bind = {"account": "savings", "api_key": "planted-credential"}
    agent = Agent(None, [api.tool(DESCRIPTION, bind=bind, approver="support")])
    with serving(app_of(agent, tmp_path)) as url:
        desk = Desk(url, agent, tmp_path, "shop0")
        call = agent.sync.call("op", {"to": "bo"}, desk.person("ana"))
        with closing(desk.client("sam")) as sam:
            page = sam.read(f"/calls/{call.id}")
    describe(call, prompt := io.StringIO())
    for text in (page, toolpost("pending").stdout, prompt.getvalue()):
        assert "savings" in text
        assert "planted" not in text
