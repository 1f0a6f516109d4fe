"""The manual's examples run, its links lead somewhere, and it has the public names."""

import importlib
import inspect
import os
import re
import runpy
import sys
from pathlib import Path

import pytest
import typer

import toolpost
from support.frameworks import NO_TELEMETRY
from support.system import ROOT, python
from support.wire import calls
from toolpost import Agent
from toolpost.cli import app
from toolpost.diagnose.check import review
from toolpost.runtime.agent import engine_of
from toolpost.service import create_app
from toolpost.tools.policy import ToolOptions

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FILES = {
    "gateway.md": "gateway.toml",
    "service.md": "service.toml",
    "chat.md": "service.toml",
    "integrations.md": "mcp.json",
    "file.md": "toolpost.toml",
    "README.md": "toolpost.toml",
    "openapi.md": "helpdesk.json",
}
REDIRECT = """
from msgspec.structs import replace
from toolpost.client.presets import PRESETS
PRESETS["deepseek"] = replace(PRESETS["deepseek"], base_url={url!r})
"""


def blocks(page, languages):
    return re.findall(
        rf"^```(?:{languages})\n(.*?)^```",
        page.read_text(encoding="utf-8"),
        re.DOTALL | re.MULTILINE,
    )


def deepseek(seen):
    last = seen.body["messages"][-1]
    replies = {
        "Check": calls(("get_order_status", {"order_id": "A1001"})),
        "Refund": calls(("refund_order", {"order_id": "A1002", "amount": 49.9})),
        "Quote": '{"total": 12, "days": 2}',
    }
    return replies.get(last["content"].split()[0], "Done.") if last["role"] == "user" else "Done."


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python|toml")], ids=lambda page: page.name
)
def test_the_examples_run(page, provider, monkeypatch):
    provider.answer = deepseek
    for name in (
        "DEEPSEEK_API_KEY",
        "RESELLER_KEY",
        "SUPPORT_KEY",
        "CUSTOMER_1_TOKEN",
        "APPROVER_1_TOKEN",
        "ANA_TOKEN",
        "LI_TOKEN",
        "ACCOUNTS_TOKEN",
    ):
        monkeypatch.setenv(name, f"value-of-{name}")
    monkeypatch.setenv("OPENAI_API_KEY", "value-of-OPENAI_API_KEY")
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    for name, value in NO_TELEMETRY.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    for text in blocks(page, "toml|json"):
        Path(FILES[page.name]).write_text(text)
    if Path("toolpost.toml").exists():
        assert "git_git_commit" in Agent.from_file("toolpost.toml")._engine.config.tools
    if page.name == "service.md":
        create_app(Agent("ollama/x"), config="service.toml")
    Path("example.py").write_text(
        "\n".join([REDIRECT.format(url=provider.url), *blocks(page, "python")]), encoding="utf-8"
    )
    assert python("example.py").stderr == ""


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_tests_exist(page):
    text = page.read_text(encoding="utf-8")
    for path, _, anchor in (
        link.partition("#") for link in re.findall(r"\]\((?!https:)([^)]+)\)", text)
    ):
        target = page.parent / path if path else page
        assert target.exists()
        if (
            anchor and target.name != "api.md"
        ):  # whose anchors are made, and checked, by `make docs`
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]
    suite = "".join(
        path.read_text(encoding="utf-8") for path in (ROOT / "tests").rglob("test_*.py")
    )
    assert [name for name in re.findall(r"`(test_\w+)`", text) if f"def {name}(" not in suite] == []


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (
            "toolpost",
            "Agent Call ConflictError Context Delta File ForbiddenError Image Limits Message Model "
            "NotFoundError Notice Price Principal Quota Run StoreError Tool ToolError "
            "ToolpostError Usage UsageError Webhook tool",
        ),
        ("toolpost.testing", "ScriptedModel call replay sandbox"),
        ("toolpost.mcp", "connect load"),
        ("toolpost.openapi", "load"),
        ("toolpost.gateway", "create_app"),
        ("toolpost.service", "AUDITOR OPERATOR create_app"),
        ("toolpost.sql", "Django change query"),
    ],
)
def test_the_export_list(module, names):
    imported = importlib.import_module(module)
    assert imported.__all__ == names.split()
    assert all(getattr(imported, name) for name in imported.__all__)


@pytest.mark.parametrize(
    ("missing", "command", "extra"),
    [
        ("fastapi", ["serve", "toolpost.demo:agent"], "server"),
        ("prometheus_client", ["gateway", "--config", "x"], "server"),
        ("psycopg", ["runs", "--store", "postgresql://x"], "postgres"),
        ("mcp", ["mcp", "toolpost.demo:agent"], "mcp"),
    ],
)
def test_a_missing_extra_gives_one_line(missing, command, extra):
    script = f"import sys; sys.modules[{missing!r}] = None; from toolpost.cli import main; main()"
    (line,) = python("-c", script, *command, expect=1).stderr.splitlines()
    assert line.endswith(f'pip install ".[{extra}]"')


def test_the_commands_page_is_the_commands_help():
    page = runpy.run_path(str(ROOT / "scripts" / "commands_page.py"))
    assert page["PAGE"].read_text() == page["text"](), "Run: make docs"


def test_every_command_is_in_a_section_of_the_help():
    root = typer.main.get_command(app)
    assert sorted(root.list_commands(None)) == sorted(root.commands)


def test_every_option_of_an_agent_and_a_tool_is_in_its_docstring():
    options = list(inspect.signature(toolpost.Agent).parameters)
    assert [name for name in options if f"{name}: " not in toolpost.Agent.__init__.__doc__] == []
    assert [
        name for name in ToolOptions.__annotations__ if f"{name} (" not in toolpost.tool.__doc__
    ] == []


def test_the_readmes_refund_cannot_be_approved_by_whoever_asks_for_it():
    example = blocks(ROOT / "README.md", "python")[0]
    Path("example.py").write_text(example.partition("\nagent = ")[0], encoding="utf-8")
    agent = Agent(None, [runpy.run_path("example.py")["refund_order"]])
    assert "self-approval" not in {finding.kind for finding in review(engine_of(agent).config)}
