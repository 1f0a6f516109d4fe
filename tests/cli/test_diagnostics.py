import json

from support.deploys import Versions
from support.provider import error
from support.system import APPS, toolpost
from support.wire import Turn, calls
from toolpost import Agent
from toolpost.diagnose.check import review
from toolpost.runtime.agent import engine_of


def test_check_finds_each_kind_of_flaw():
    done = toolpost("check", APPS / "flawed.py", "--json", expect=1)
    found = json.loads(done.stdout)["findings"]
    assert {(finding["kind"], finding["where"]) for finding in found} == {
        ("description", "silent"),
        ("description", "vague"),
        ("overlap", "get_order, fetch_orders"),
        ("overlap", "track, locate"),
        ("credential", "instructions"),
        ("credential", "sign_in"),
        ("sql", "report"),
        ("schema", "either"),
        ("unguarded", "wipe"),
        ("result", "report"),
        ("tokens", "all tools"),
    }
    assert all(finding["fix"] for finding in found) and "PLANTED" not in done.stdout


def test_check_finds_nothing_in_the_demo():
    assert toolpost("check", "toolpost.demo:agent").stdout.startswith(
        "Findings: 0. Tools: 3, costing about"
    )


def capable(seen):
    text, body = seen.raw.decode(), seen.body
    if seen.exchanges:
        return "It is in Timbuktu."
    if "item 60" in text:
        return calls(("save_note", {}), cut=True)
    if "你好" in text:
        return calls(("save_note", {"text": "你好，世界"}))
    if "get_time" in text:
        return calls(("get_time", {}))
    both = (
        "B2002" in text
        and body.get("parallel_tool_calls") is None
        and "disable_parallel" not in text
    )
    return calls(*[("get_order_status", {"order_id": id}) for id in ["A1001", "B2002"][: 1 + both]])


def probe(provider, protocol="chat", expect=0):
    report = json.loads(
        toolpost(
            "probe",
            "m",
            "--base-url",
            provider.url,
            "--protocol",
            protocol,
            "--json",
            expect=expect,
        ).stdout
    )
    return report, {
        row["check"]: row["verdict"] for row in report["checks"] if row["verdict"] != "ok"
    }


def test_the_probe_passes_a_sound_endpoint(provider, protocol):
    provider.answer = capable
    report, faults = probe(provider, protocol)
    assert (faults, len(report["checks"]), report["spent"]) == (
        {},
        11,
        {"requests": 10, "input_tokens": 100, "output_tokens": 50},
    )


def test_the_probe_tells_refused_from_ignored_from_broken(provider):
    def quirky(seen):
        body = seen.body
        if "max_tokens" in body:
            return error(400, "Use max_completion_tokens instead")
        if body.get("tool_choice") == "required":
            return error(400, "tool_choice is not supported")
        if body.get("tool_choice"):
            return Turn("Hello.", usage=None)
        if body["stream"] or b"item 60" in seen.raw:
            return calls(("save_note", '{"text": "ite', ""))
        return capable(seen)

    provider.answer = quirky
    report, faults = probe(provider)
    assert faults == {
        "streaming": "broken",
        "tool_choice required": "refused",
        "tool_choice named": "ignored",
        "honest truncation": "broken",
        "usage": "ignored",
    }
    assert report["settings"].endswith("max_tokens_field='max_completion_tokens', stream=False)")
    assert report["quirks"] == ["call ids empty or repeated"]


def test_the_probe_stops_early_when_nothing_works(provider):
    provider.script(error(401))
    assert list(probe(provider, expect=1)[1].values()).count("skipped") == 9
    assert len(provider.requests) == 2


def test_check_reports_a_write_that_its_requester_can_approve_without_bound():
    def kinds(**options):
        agent = Agent(None, [Versions(None).tool(**options)])
        return {finding.kind for finding in review(engine_of(agent).config)}

    assert "self-approval" in kinds() & kinds(scopes={"refunds"})
    assert "self-approval" not in kinds(approver="finance") | kinds(check=lambda ctx: True)
