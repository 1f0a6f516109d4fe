import pytest

from toolpost import Agent, tool

PEOPLE = {
    "ana": ("acme", []),
    "eve": ("acme", ["toolpost:auditor"]),
    "ops": ("acme", ["toolpost:operator"]),
    "spy": ("globex", ["toolpost:auditor"]),
}
CONFIG = "".join(
    f'[principals.{name}]\ntoken = "{name}-token-1"\ntenant = "{tenant}"\nscopes = {scopes}\n'
    for name, (tenant, scopes) in PEOPLE.items()
)


@tool(effect="write", sensitive={"card"})
def pay(card: str) -> None:
    """Pay."""


@pytest.fixture
def ask(serve, store):
    service = serve(Agent(None, [pay], store=store), CONFIG)
    return lambda who, *request: service(None, *request, authorization=f"Bearer {who}-token-1")


def new_call(ask):
    body = {"tool": "pay", "arguments": {"card": "4111-2222"}, "labels": {"ticket": "7"}}
    return ask("ana", "POST", "/calls", body).json()


def test_an_auditor_reads_their_tenant_masked_and_changes_nothing(ask):
    call = new_call(ask)
    reads = [f"/calls/{call['id']}", "/audit?label=ticket%3D7", "/audit?format=csv&tool=pay"]
    for path in [*reads, f"/runs/{call['run_id']}"]:
        text = ask("eve", "GET", path).text
        assert call["id"] in text and "4111" not in text
        assert call["run_id"] not in ask("spy", "GET", path).text.replace("no run 'run_", "")
    assert ask("ana", "GET", "/audit").status_code == 403
    changes = [
        f"/calls/{call['id']}/{verb}" for verb in ("approve", "deny", "release", "undo", "reopen")
    ]
    changes += [f"/runs/{call['run_id']}/{verb}" for verb in ("cancel", "resume")]
    assert {ask("eve", "POST", path, {}).status_code for path in [*changes, "/disable"]} == {403}


def test_an_operator_switches_their_own_tenant_and_the_metrics_say_so(ask):
    new_call(ask)
    assert ask("ops", "POST", "/disable", {"tool": "pay", "tenant": "globex"}).status_code == 403
    assert ask("ops", "POST", "/disable", {"tool": "pay", "reason": "Testing"}).status_code == 204
    assert (new_call(ask)["rule"], ask("spy", "GET", "/switches").json()) == (
        "disabled",
        {"switches": []},
    )
    metrics = ask("ops", "GET", "/metrics").text
    assert 'toolpost_disabled{tenant="acme",tool="pay"} 1.0' in metrics
    assert 'toolpost_oldest_waiting_call_seconds{approver=""}' in metrics
    ask("ops", "POST", "/enable", {"tool": "pay"})
    assert new_call(ask)["status"] == "waiting"
