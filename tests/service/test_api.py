import json
import re

import httpx2
from fastapi import FastAPI

from apps.bank import effects
from support.shop import REFUND, Shop, fail
from support.system import APPS, TOOLPOST, Process, eventually, serving
from support.wire import calls
from toolpost import Limits, Principal
from toolpost.service import create_app


def test_a_run_is_started_decided_and_continued(shop, serve):
    service = serve(shop.agent(scopes="refund", cost=2))
    run = service.waiting()
    call = run["pending"][0]
    assert (call["arguments"], run["text"]) == ({"order": "A1", "amount": "5"}, None)
    assert (
        service("clerk", "POST", "/runs", {"prompt": "More", "after": run["id"]}).status_code == 409
    )
    assert service("clerk", "POST", f"/calls/{call['id']}/approve").json()["decided_by"] == "clerk"
    assert (
        service("clerk", "POST", f"/calls/{call['id']}/deny", {"reason": "No"}).status_code == 409
    )
    done = service.until("done", run)
    assert (done["text"], done["cost"]["tools"], done["usage"]["input_tokens"], len(shop.paid)) == (
        "Done.",
        "2",
        20,
        1,
    )
    later = service("clerk", "POST", "/runs", {"prompt": "More", "after": run["id"]}).json()
    assert service.until("done", later)["after"] == run["id"]


def test_one_principal_cannot_read_stream_continue_cancel_or_decide_anothers_run(shop, serve):
    service = serve(shop.agent())
    run = service.waiting()
    path, call = f"/runs/{run['id']}", f"/calls/{run['pending'][0]['id']}"
    tries = [
        ("GET", path),
        ("GET", f"{path}/events"),
        ("GET", f"/console{path}"),
        ("POST", f"{path}/cancel"),
    ]
    tries += [
        ("POST", "/runs", {"prompt": "x", "after": run["id"]}),
        ("POST", f"{call}/approve"),
        ("POST", f"{call}/deny"),
    ]
    tries += [("POST", f"{call}/settle", {"happened": True})]
    for who in ("other", "boss"):
        assert [service(who, *attempt).status_code for attempt in tries] == [404] * len(tries)
        assert [
            service(who, "GET", path).json() for path in ("/runs?principal=clerk", "/calls")
        ] == [
            {"runs": [], "next": None},
            {"calls": [], "next": None},
        ]
        assert not any(
            run["id"][4:] in service(who, "GET", page).text
            for page in ("/console", "/console/runs")
        )
    assert {service("nobody", *attempt).status_code for attempt in tries} == {401, 303}
    assert service("operator", "GET", path).json()["status"] == "waiting"


def test_an_approver_decides_what_their_scope_covers_and_sees_no_more(shop, serve):
    service = serve(shop.agent(fail, approver="finance", sensitive=["order"]))
    run = service.waiting()
    call = f"/calls/{run['pending'][0]['id']}"
    assert run["pending"][0]["arguments"]["order"] == "[masked]"
    assert service("boss", "GET", "/calls").json()["calls"][0]["arguments"]["order"] == "A1"
    assert service("boss", "GET", f"/runs/{run['id']}").status_code == 404
    assert [service(who, "POST", f"{call}/approve").status_code for who in ("clerk", "boss")] == [
        403,
        200,
    ]
    service.until("in_doubt", run)
    assert [
        service(who, "POST", f"{call}/settle", {"happened": True}).status_code
        for who in ("clerk", "boss")
    ] == [
        403,
        200,
    ]
    service.until("done", run)


def test_the_requester_never_settles_and_an_operator_may(shop, serve):
    service = serve(shop.agent(fail))
    run = service.waiting()
    call = f"/calls/{run['pending'][0]['id']}"
    service("clerk", "POST", f"{call}/approve")
    service.until("in_doubt", run)
    assert [
        service(who, "POST", f"{call}/settle", {"happened": False}).status_code
        for who in ("clerk", "operator")
    ] == [403, 200]


def test_events_stream_live_and_resume_by_id(shop, serve):
    service = serve(shop.agent())
    run = service.waiting()
    path, lines = f"/runs/{run['id']}/events", []
    with service.http.stream(
        "GET", path, headers={"authorization": "Bearer clerk-token"}
    ) as response:
        for line in response.iter_lines():
            lines.append(line)
            if '"type":"paused"' in line:
                service("clerk", "POST", f"/calls/{run['pending'][0]['id']}/approve")
                service.until("done", run)
    ids = [int(line[4:]) for line in lines if line.startswith("id: ")]
    assert ids == list(range(1, len(ids) + 1)) and json.loads(lines[-2][6:])["text"] == "Done."
    assert service("clerk", "GET", path, last_event_id="4").text.splitlines() == lines[12:]


def test_keys_pages_and_limits(shop, serve, provider):
    service = serve(shop.agent(), max_unfinished_runs=3)
    provider.script(calls(REFUND))

    def start(key, prompt="Go", who="clerk"):
        return service(who, "POST", "/runs", {"prompt": prompt}, idempotency_key=key)

    ids = [start(key).json()["id"] for key in "abc"]
    assert (start("a").json()["id"], start("a", "Other").status_code) == (ids[0], 409)
    assert (start("d").status_code, start("d", who="other").status_code) == (429, 202)
    first = service("clerk", "GET", "/runs?limit=2").json()
    second = service("clerk", "GET", f"/runs?limit=2&before={first['next']}").json()
    assert ([run["id"] for run in first["runs"] + second["runs"]], second["next"]) == (
        ids[::-1],
        None,
    )
    assert service("clerk", "POST", f"/runs/{ids[0]}/cancel").json()["status"] == "cancelled"
    assert [
        run["id"] for run in service("clerk", "GET", "/runs?status=cancelled").json()["runs"]
    ] == ids[:1]
    assert start("d").status_code == 202


def test_bad_requests_are_refused_cleanly(shop, serve):
    service, auth = (
        serve(shop.agent()),
        {"authorization": "Bearer clerk-token", "content-type": "application/json"},
    )
    bodies = [
        b'{"prompt":"x","scopes":["finance"]}',
        b'{"prompt":" "}',
        b'{"prompt":5}',
        b"{",
        b'{"prompt":"\\ud800","\\ud800":1}',
    ]
    assert {
        service.http.post("/runs", content=body, headers=auth).status_code for body in bodies
    } == {422}
    as_curl_sends = auth | {"content-type": "application/x-www-form-urlencoded"}
    assert (
        "Content-Type"
        in service.http.post("/runs", content=b'{"prompt":"x"}', headers=as_curl_sends).text
    )
    assert service.http.post("/runs", content=b"[" * 10**5, headers=auth).status_code in (400, 422)
    assert service.http.post("/runs", content=iter([b" " * 2**21]), headers=auth).status_code == 413
    assert service.http.post("/runs", headers={"origin": "http://["}).status_code == 403
    paths = (
        "/runs/%00",
        "/runs?principal=%00&before=%00",
        "/runs?status=x",
        "/metrics",
        "/healthz",
    )
    assert [service("clerk", "GET", path).status_code for path in paths] == [
        404,
        200,
        422,
        403,
        200,
    ]
    assert 'toolpost_runs{status="waiting"} 0' in service("operator", "GET", "/metrics").text
    assert "/calls/{call_id}/settle" in service.http.get("/openapi.json").json()["paths"]


def test_an_expired_confirmation_moves_the_run_on_by_itself(provider, serve):
    service = serve(Shop(provider, "runs.db").agent(agent={"limits": Limits(approval_seconds=0.3)}))
    provider.by_results({0: calls(REFUND)})
    assert (
        service.until("done", service("clerk", "POST", "/runs", {"prompt": "Go"}).json())["calls"][
            0
        ]["status"]
        == "expired"
    )


def test_a_run_with_its_own_deps_is_left_to_its_starter(provider, serve):
    shop = Shop(provider, "runs.db")
    service = serve(agent := shop.agent(lambda ctx: ctx.deps))
    own = shop.waiting(agent, deps="mine")
    agent.sync.approve(own.pending[0].id, by="boss")
    service.waiting()
    assert agent.sync.resume(own.id, deps="mine").calls[0].result == "mine"


def test_it_mounts_under_a_prefix_with_the_hosts_own_sign_in(provider):
    host = FastAPI()
    agent = Shop(provider, "runs.db").agent()
    host.mount(
        "/agent",
        create_app(
            agent,
            authenticate=lambda request: (name := request.cookies.get("user")) and Principal(name),
        ),
    )
    with (
        serving(host) as url,
        httpx2.Client(base_url=f"{url}/agent", cookies={"user": "clerk"}) as http,
    ):
        run = http.post("/runs", json={"prompt": "Go"}).json()
        eventually(lambda: http.get(f"/runs/{run['id']}").json()["text"] == "Done.")
        assert (
            http.post(
                f"/runs/{run['id']}/cancel", headers={"origin": "https://example.com"}
            ).status_code
            == 403
        )
        links = re.findall(r'(?:href|src)="([^"#]+)"', http.get("/console/runs").text)
        clerk = httpx2.Client(base_url=url, cookies={"user": "clerk"}, follow_redirects=True)
        assert {(link[:14], clerk.get(link).status_code) for link in links} == {
            ("/agent/console", 200)
        }
        assert httpx2.get(f"{url}/agent/runs").status_code == 401


def test_serve_prints_a_token_and_picks_runs_up_after_a_kill(provider, tmp_path):
    provider.by_results({0: calls(("pay", {"n": 1}))})
    command, env = (
        (*TOOLPOST, "serve", APPS / "bank.py", "--port", 0),
        {"PROVIDER": provider.url, "LEASE": "1", "UNATTENDED": "1"},
    )
    with Process(*command, env=env | {"PAY_SECONDS": "100"}) as first:
        auth = {"authorization": "Bearer " + first.wait_for(r"start is: (\S+)\n")[1]}
        run = httpx2.post(
            f"{first.url}/runs", json={"prompt": "Go"}, headers=auth, timeout=60
        ).json()
        eventually(lambda: effects(tmp_path))
    with Process(*command, env=env | {"TOOLPOST_TOKEN": "operator-token"}) as second:
        auth = {"authorization": "Bearer operator-token"}
        eventually(
            lambda: (
                httpx2.get(f"{second.url}/runs/{run['id']}", headers=auth, timeout=60).json()[
                    "status"
                ]
                == "in_doubt"
            )
        )
        assert "operator-token" not in second.output
    assert len(effects(tmp_path)) == 1


def test_a_sensitive_value_stays_masked_in_later_turns(provider, serve):
    service = serve(Shop(provider, "runs.db").agent(sensitive=["order"]))
    run = service.waiting(call=("refund", {"order": "PLANTED", "amount": 1}))
    service("clerk", "POST", f"/runs/{run['id']}/cancel")
    later = service("clerk", "POST", "/runs", {"prompt": "And PLANTED?", "after": run["id"]})
    assert (later.json()["prompt"], "PLANTED" in service("operator", "GET", "/runs").text) == (
        "And [masked]?",
        False,
    )
