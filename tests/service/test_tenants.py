"""Another tenant's user, approver and operator, with the same ids, reach nothing of Acme's."""

import inspect
import re
from dataclasses import dataclass

import pytest
from fastapi.routing import iter_route_contexts

from support.provider import error
from support.wire import calls
from toolpost import Agent, Context, ForbiddenError, NotFoundError, Principal, Quota, tool
from toolpost.runtime.agent import engine_of
from toolpost.service import OPERATOR, create_app

PLANTED = "PLANTED"
SCOPES = {"ana": [], "li": ["support"], "ops": [OPERATOR]}
# An operator with no tenant sees every tenant, and so is no stranger.
STRANGERS = ["globex-ana", "globex-li", "globex-ops", "plain-ana", "plain-li"]


def principal(name):
    prefix, _, id = name.rpartition("-")
    return Principal(id, SCOPES[id], {"": "acme", "plain": None}.get(prefix, prefix))


def make_agent(provider, store):
    quota = Quota(
        "refunds", 10_000, amount=lambda ctx: "7770.25" if is_planted(ctx) else 1, per="tenant"
    )
    options = {"effect": "write", "approver": "support", "editable": {"memo"}}

    def is_planted(ctx):
        return ctx.arguments["memo"] == f"{PLANTED} done"

    @tool(key=lambda ctx: ctx.arguments["order"], quotas=[quota], **options)
    def refund(ctx: Context, order: str, memo: str):
        """Refund an order, which ends as its name says."""
        if order == "in_doubt":
            raise ConnectionError
        return ctx.defer() if order == "deferred" else memo

    return Agent(provider.model(), [refund], store=store)


@dataclass
class Acme:
    """What Ana of Acme has in the store."""

    agent: Agent
    calls: dict
    runs: dict

    def rows(self):
        def read(transaction):
            runs = "SELECT id FROM toolpost_runs WHERE tenant = 'acme'"
            queries = [
                f"SELECT * FROM toolpost_events WHERE run_id IN ({runs}) ORDER BY run_id, seq",
                "SELECT * FROM toolpost_totals WHERE tenant = 'acme'",
                "SELECT * FROM toolpost_conversations WHERE tenant = 'acme' ORDER BY name",
            ]
            return [[dict(row) for row in transaction.rows(sql)] for sql in queries]

        return engine_of(self.agent).read_now(read)

    def shows_in(self, text):
        marks = [PLANTED, "7772.25", *(id.removeprefix("run_") for id in self.runs.values())]
        return any(mark in text for mark in marks)


@pytest.fixture
def acme(provider, store):
    agent, ana, runs, made = make_agent(provider, store), principal("ana"), {}, {}
    for status in ("waiting", "deferred", "in_doubt", "done"):
        provider.by_results(
            {0: calls(("refund", {"order": status, "memo": f"{PLANTED} {status}"}))}
        )
        run = agent.sync.run(PLANTED, principal=ana, key=status, conversation=status)
        if status != "waiting":
            agent.sync.approve(run.pending[0].id, by=principal("li"))
            run = agent.sync.resume(run.id)
        assert run.calls[0].status == status
        runs[status], made[status] = run.id, run.calls[0].id
    provider.script(error(404), "Done.")
    runs["failed"] = agent.sync.run(PLANTED, principal=ana).id
    provider.requests.clear()
    return Acme(agent, made, runs)


def attempts(acme):
    """For each route, the requests that aim at Acme's things: (path, body)."""
    run, call = acme.runs, acme.calls
    own_refund = {"tool": "refund", "arguments": {"order": "done", "memo": "mine"}}
    ag_ui = {"threadId": "waiting", "runId": "r", "messages": []}
    ag_ui_approval = {
        "interruptId": call["waiting"],
        "status": "resolved",
        "payload": {"approved": True},
    }
    answered = {"type": "tool-refund", "toolCallId": call["waiting"], "state": "approval-responded"}
    answered["approval"] = {"id": call["waiting"], "approved": True}
    ai_sdk_approval = {"id": "m", "role": "assistant", "parts": [answered]}

    def get(*paths):
        return [(path, None) for path in paths]

    def listing(path):
        if path == "/conversations":
            return get(path)
        by_person = [] if path in ("/calls", "/quotas") else [f"{path}?principal=ana"]
        return get(path, f"{path}?tenant=acme", f"{path}?tenant=", *by_person)

    return {
        "GET /runs": listing("/runs"),
        "GET /calls": listing("/calls"),
        "GET /quotas": listing("/quotas"),
        "GET /metrics": listing("/metrics"),
        "GET /runs/{run_id}": get(f"/runs/{run['waiting']}"),
        "GET /runs/{run_id}/events": get(f"/runs/{run['done']}/events"),
        "GET /calls/{call_id}": get(*(f"/calls/{id}" for id in call.values())),
        "GET /console": listing("/console")
        + get(*(f"/console?queue={queue}" for queue in ("in_doubt", "deferred", "decided"))),
        "GET /console/runs": listing("/console/runs") + get("/console/runs?q=waiting"),
        "GET /console/chat": get("/console/chat"),
        "GET /console/chat/{name:path}": get("/console/chat/waiting"),
        **{
            f"GET /console/calls/{{call_id}}{end}": get(f"/console/calls/{call['waiting']}{end}")
            for end in ("", "/conversation", "/edit", "/release", "/undo")
        },
        **{
            f"GET /console/runs/{{run_id}}{end}": get(f"/console/runs/{run['waiting']}{end}")
            for end in ("/conversation", "/cancel")
        },
        "GET /console/costs": listing("/console/costs"),
        "GET /console/runs/{run_id}": get(f"/console/runs/{run['waiting']}"),
        "GET /conversations": listing("/conversations"),
        "GET /conversations/{conversation_id:path}": get(
            "/conversations/done", f"/conversations/done?until={run['done']}"
        ),
        "GET /ai-sdk/{conversation_id:path}/messages": get("/ai-sdk/waiting/messages"),
        "GET /ai-sdk/{conversation_id:path}/stream": get("/ai-sdk/waiting/stream"),
        "POST /ai-sdk/{conversation_id:path}/stop": [("/ai-sdk/waiting/stop", {})],
        "POST /ag-ui/{conversation_id:path}/stop": [("/ag-ui/waiting/stop", {})],
        "POST /ag-ui": [
            ("/ag-ui", ag_ui),
            ("/ag-ui", ag_ui | {"resume": [ag_ui_approval]}),
        ],
        "POST /ai-sdk": [("/ai-sdk", {"id": "waiting", "messages": [ai_sdk_approval]})],
        "POST /runs": [
            ("/runs", {"prompt": "Go", "after": run["done"]}),
            ("/runs", {"prompt": "Go", "conversation": "done"}),
        ],
        "POST /calls": [("/calls", own_refund | {"conversation": "done"})],
        "POST /runs/{run_id}/resume": [
            (f"/runs/{run[status]}/resume", {}) for status in ("failed", "in_doubt")
        ],
        "POST /calls/{call_id}/approve": [
            (f"/calls/{call['waiting']}/approve", body)
            for body in ({"arguments": {"memo": "x"}}, {})
        ],
        "POST /calls/{call_id}/deny": [(f"/calls/{call['waiting']}/deny", {})],
        "POST /calls/{call_id}/settle": [(f"/calls/{call['in_doubt']}/settle", {"happened": True})],
        "POST /calls/{call_id}/complete": [(f"/calls/{call['deferred']}/complete", {"result": 1})],
        "POST /calls/{call_id}/release": [(f"/calls/{call['done']}/release", {})],
        "POST /runs/{run_id}/cancel": [(f"/runs/{run['waiting']}/cancel", {})],
        "POST /console/calls/{call_id}/{action}": [
            (f"/console/calls/{call['waiting']}/approve", {}),
            (f"/console/calls/{call['waiting']}/deny", {}),
            (f"/console/calls/{call['in_doubt']}/settle", {"happened": "true"}),
            (f"/console/calls/{call['deferred']}/complete", {"happened": "true"}),
            (f"/console/calls/{call['done']}/release", {}),
        ],
        "POST /console/calls/{call_id}/edit": [
            (f"/console/calls/{call['waiting']}/edit", {"version": 1})
        ],
        "POST /console/runs/{run_id}/resume": [
            (f"/console/runs/{run['done']}/resume", {"head": 1})
        ],
        "POST /console/chat/{name:path}": [("/console/chat/done", {"key": "k", "message": "Hi"})],
        "POST /console/runs/{run_id}/cancel": [(f"/console/runs/{run['waiting']}/cancel", {})],
        "GET /audit": listing("/audit") + get("/audit?format=csv"),
        "GET /console/audit": listing("/console/audit") + get("/console/audit?csv=true"),
        "GET /console/bulk": listing("/console/bulk") + get("/console/bulk?queue=in_doubt"),
        "GET /switches": get("/switches"),
        "GET /console/switches": get("/console/switches"),
        "POST /disable": [("/disable", {"tenant": "acme"})],
        "POST /enable": [("/enable", {"tenant": "acme"})],
        "POST /console/switches": [("/console/switches", {"to": "off", "tenant": "acme"})],
        "POST /calls/{call_id}/undo": [(f"/calls/{call['done']}/undo", {})],
        "POST /calls/{call_id}/reopen": [(f"/calls/{call['waiting']}/reopen", {})],
        "POST /console/calls/{call_id}/reopen": [(f"/console/calls/{call['waiting']}/reopen", {})],
        "POST /erase": [
            ("/erase", {"principal": "ana", "tenant": "acme"}),
            ("/erase", {"principal": "ana"}),
        ],
    }


WELL_FORMED = (200, 202, 204, 303, 403, 404, 409)
READ_NO_RUN = {
    "GET /",
    "GET /healthz",
    "GET /openapi.json",
    "GET /tools",
    "GET /console/login",
    "GET /console/calls/{call_id}/{action}",
    "POST /console/login",
    "POST /console/logout",
}
# These answer 200 whatever became of the call, so they cannot be walked with the rest.
APART = {"POST /console/bulk", "POST /mcp", "GET /mcp", "DELETE /mcp"}


def send(service, who, route, path, body):
    method = route.split()[0]
    if not route.startswith("POST /console"):
        return service(who, method, path, body)
    headers = {"authorization": f"Bearer {who}-token", "cookie": "toolpost_csrf=x"}
    return service.http.post(path, data=body | {"csrf": "x"}, headers=headers)


@pytest.mark.parametrize("store", ["sqlite"], indirect=True)
def test_every_route_is_walked(acme):
    found = {
        f"{method} {route.path}"
        for route in iter_route_contexts(create_app(acme.agent, token="t").routes)
        for method in route.methods or ()
        if method not in ("HEAD", "OPTIONS")
    }
    assert found == attempts(acme).keys() | READ_NO_RUN | APART


def test_no_route_reaches_another_tenant(acme, serve_shops, provider):
    service, before = serve_shops(acme.agent), acme.rows()
    walk = [(route, *request) for route, some in attempts(acme).items() for request in some]
    by_id = [step for step in walk if acme.shows_in(repr(step))]
    for who in STRANGERS:
        for step in walk:
            answer = send(service, who, *step)
            assert PLANTED not in answer.text, (who, step)
            if step in by_id:
                is_cursor = "?until=" in step[1]  # into the stranger's own conversation
                assert answer.status_code == 404 or is_cursor, (who, step)
            else:
                assert answer.status_code in WELL_FORMED, (who, step, answer.text)
                assert not acme.shows_in(answer.text), (who, step)
            if step[0] == "POST /runs" and answer.is_success:
                service.until("done", answer.json(), who)
        several = {"choice": "deny", "calls": f"{acme.calls['waiting']} 1"}
        assert "not recorded" in send(service, who, "POST /console", "/console/bulk", several).text
    assert acme.rows() == before
    assert provider.requests and not any(PLANTED.encode() in seen.raw for seen in provider.requests)
    for who, count in (("globex-ops", 0), ("ops", 1)):
        metrics = service(who, "GET", "/metrics").text
        assert f'toolpost_runs{{status="in_doubt"}} {count}.0' in metrics

    # The same requests do reach those things when they come from Acme's own people.
    for path in ("/conversations", "/conversations/done", "/ai-sdk/waiting/messages"):
        assert acme.shows_in(service("ana", "GET", path).text)
    for path in ("/runs", "/calls", "/quotas", "/console/runs"):
        assert acme.shows_in(service("ops", "GET", path).text)
    for step in by_id:
        who = "ops" if re.search("{(run|call)_id}", step[0]) else "ana"
        assert send(service, who, *step).status_code != 404, step
    assert acme.rows() != before


def test_no_method_reaches_another_tenant(acme, provider):
    sync, run, call, before = acme.agent.sync, acme.runs, acme.calls, acme.rows()
    mine = {"order": "done", "memo": "mine"}
    by_id = {
        "get": lambda who: sync.get(run["waiting"], who),
        "resume": lambda who: sync.resume(run["failed"], who),
        "stream_resume": lambda who: list(sync.stream_resume(run["failed"], who)),
        "run": lambda who: sync.run("Go", principal=who, after=run["done"]),
        "stream": lambda who: list(sync.stream("Go", principal=who, after=run["done"])),
        "approve": lambda who: sync.approve(call["waiting"], by=who, arguments={"memo": "x"}),
        "deny": lambda who: sync.deny(call["waiting"], by=who),
        "settle": lambda who: sync.settle(call["in_doubt"], happened=True, by=who),
        "complete": lambda who: sync.complete(call["deferred"], result="x", by=who),
        "release": lambda who: sync.release(call["done"], by=who),
        "undo": lambda who: sync.undo(call["done"], by=who),
        "reopen": lambda who: sync.reopen(call["waiting"], by=who),
        "cancel": lambda who: sync.cancel(run["waiting"], who),
    }
    by_name = {
        "run": lambda who: sync.run("Go", principal=who, key="done", conversation="done").messages,
        "call": lambda who: sync.call("refund", mine, who, key="waiting", conversation="done"),
        "runs": lambda who: sync.runs(principal=who),
        "audit": lambda who: list(sync.audit(principal=who)),
        "erase": sync.erase,
    }
    takes_a_person = {
        name
        for name, method in inspect.getmembers(Agent, inspect.isfunction)
        if inspect.signature(method).parameters.keys() & {"principal", "by", "options"}
        and not name.startswith("_")
    }
    assert takes_a_person == by_id.keys() | by_name.keys() | {"disable", "enable"}
    for who in map(principal, STRANGERS):
        for attempt in by_id.values():
            with pytest.raises(NotFoundError):
                attempt(who)
        for switch in (sync.disable, sync.enable):
            with pytest.raises(ForbiddenError):
                switch(tenant="acme", by=who)
        for name, attempt in by_name.items():
            assert not acme.shows_in(repr(attempt(who))), (who, name)
    assert acme.rows() == before
    assert provider.requests and not any(PLANTED.encode() in seen.raw for seen in provider.requests)
    assert acme.shows_in(repr(by_name["runs"](principal("ana"))))
