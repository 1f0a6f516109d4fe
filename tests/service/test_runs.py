"""Conversations, resuming, erasing, and what customers and operators each see."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta
from urllib.parse import quote

from support.provider import error
from support.shop import LOOKUP, REFUND, Shop, fail
from support.system import eventually
from support.wire import calls
from toolpost import Agent, Limits, Principal
from toolpost.journal.runs import leases
from toolpost.runtime import store_client


def start(service, who="ana", **body):
    return service(who, "POST", "/runs", {"prompt": "Go"} | body).json()


def resume(service, who, run, **body):
    return service(who, "POST", f"/runs/{run['id']}/resume", body)


def test_a_named_conversation_goes_on_while_a_call_waits(shop, serve_shops, provider):
    service = serve_shops(shop.agent())
    provider.script(calls(REFUND), "It is pending.")
    first = service.until("waiting", start(service, conversation="chat-1"))
    second = service.until("done", start(service, conversation="chat-1"))
    assert (second["after"], second["conversation"]) == (first["id"], "chat-1")
    assert start(service, "li", conversation="chat-1")["after"] is None
    assert "printable" in start(service, conversation="")["detail"]


def test_a_failed_run_is_resumed_and_its_providers_error_is_for_operators(
    shop, serve_shops, provider
):
    service = serve_shops(shop.agent(agent={"instructions": "House rules."}))
    provider.script(error(404, "no such model in account org-123"), "Done.")
    run = service.until("failed", start(service))
    path = f"/runs/{run['id']}"
    for page in (path, f"{path}/events", f"/console{path}"):
        assert "org-123" in service("ops", "GET", page).text, page
        shown = service("ana", "GET", page).text
        for private in ("org-123", provider.url, "House rules.", "Look an order up."):
            assert private not in shown, page
    whole = service("ops", "GET", path).json()
    assert (whole["instructions"], len(whole["tools"])) == ("House rules.", 2)
    assert resume(service, "ana", run).json()["status"] == "running"
    assert service.until("done", run)["text"] == "Done."
    assert resume(service, "ana", run).json()["status"] == "done"


def test_only_an_operator_raises_a_stopped_runs_limits(shop, serve_shops, provider):
    service = serve_shops(shop.agent(agent={"limits": Limits(rounds=1, calls=7)}))
    provider.script(calls(LOOKUP), "Done.")
    run = service.until("stopped", start(service))
    assert resume(service, "ana", run, limits={"rounds": 5}).status_code == 403
    assert resume(service, "ana", run).json()["status"] == "stopped"
    for bad in ({"rounds": 0}, {"rounds": None}, {"round": 5}, {"cost": "-1"}, {"cost": 1.5}):
        assert resume(service, "ops", run, limits=bad).status_code == 422, bad
    assert resume(service, "ops", run, limits={"rounds": 5}).json()["status"] == "running"
    service.until("done", run)


def test_a_resume_by_the_owner_brings_their_current_scopes(provider, serve_shops):
    agent = Shop(provider, "runs.db").agent(scopes="refund", confirm=False)
    provider.script(error(404), calls(REFUND), "Done.")
    run = agent.sync.run("Go", principal=Principal("ana", {"refund"}, "acme"))
    service = serve_shops(agent)
    done = service.until("done", resume(service, "ana", {"id": run.id}).json())
    assert done["calls"][0]["status"] == "refused"


def test_resuming_a_run_in_doubt_asks_its_tool_again(shop, serve_shops, provider):
    known = []
    agent = shop.agent(fail, confirm=False, reconcile=lambda ctx: bool(known) or None)
    service = serve_shops(agent)
    provider.by_results({0: calls(REFUND)})
    run = service.until("in_doubt", start(service))
    assert resume(service, "ana", run).json()["status"] == "in_doubt"
    known.append(True)
    resume(service, "ana", run)
    eventually(lambda: agent.sync.get(run["id"]).status == "done")
    assert len(shop.paid) == 1


def test_runs_are_filtered_by_time_and_tenant(shop, serve_shops):
    service = serve_shops(shop.agent())
    ids = [start(service, who)["id"] for who in ("ana", "globex-ana", "plain-ana")]

    def listed(query, who="operator"):
        return [run["id"] for run in service(who, "GET", f"/runs?{query}").json()["runs"]]

    assert [listed(f"tenant={name}") for name in ("acme", "globex", "")] == [[id] for id in ids]
    assert (listed("tenant=acme", "ops"), listed("tenant=globex", "ops")) == (ids[:1], [])
    earlier = datetime.now(UTC) - timedelta(hours=1)
    assert listed(f"since={earlier.date()}") == ids[::-1]
    assert listed(f"since={quote(f'{earlier:%Y-%m-%dT%H:%M:%S}-02:00')}") == []
    assert service("ana", "GET", "/runs?since=yesterday").status_code == 422


def test_an_operator_erases_a_person_of_their_tenant(shop, serve_shops):
    service = serve_shops(shop.agent())
    runs = [start(service, who, prompt="PLANTED") for who in ("ana", "globex-ana")]

    def erase(who, **body):
        return service(who, "POST", "/erase", {"principal": "ana"} | body)

    def prompts():
        return [service("operator", "GET", f"/runs/{run['id']}").json()["prompt"] for run in runs]

    assert (erase("ana").status_code, erase("ops", tenant="globex").status_code) == (403, 403)
    assert erase("operator").json() == {"runs": 0}
    assert (erase("ops").json(), prompts()) == ({"runs": 1}, ["[erased]", "PLANTED"])
    assert erase("operator", tenant="globex").json() == {"runs": 1}
    assert prompts() == ["[erased]"] * 2


def test_metrics_count_undelivered_notices_within_the_operators_tenant(shop, serve_shops):
    service = serve_shops(shop.agent(agent={"notify": [fail]}))
    for who in ("ana", "globex-ana", "globex-li"):
        service.until("done", start(service, who))
    for who, count in (("ops", 1), ("globex-ops", 2), ("operator", 3)):
        assert f"toolpost_undelivered_notices {count}.0" in service(who, "GET", "/metrics").text
    for id, tenant in (("ana", "acme"), ("ana", "globex"), ("li", "globex")):
        service.agent.sync.erase(Principal(id, tenant=tenant))  # or they are tried for ever


def test_health_fails_while_no_write_succeeds(serve, monkeypatch):
    monkeypatch.setattr(store_client, "_HEALTH_SECONDS", 0.2)
    service = serve(Agent(None, store="runs.db"))
    eventually(lambda: service.http.get("/healthz").status_code == 200)
    with closing(sqlite3.connect("runs.db", timeout=leases.LEASE_SECONDS)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert service("operator", "GET", "/runs").status_code == 200
        answer = service.http.get("/healthz")
        assert (answer.status_code, "runs.db" in answer.text) == (503, False)
    eventually(lambda: service.http.get("/healthz").status_code == 200)
