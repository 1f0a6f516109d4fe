"""Environments, processes and tables."""

import re
import subprocess
import sys
from functools import cache
from pathlib import Path

HERE = Path(__file__).parent

# The versions that docs/performance.md was measured with.
PEERS = {
    "sdks": "openai==3.76.1 anthropic==2.25.0",
    "openai-agents": "openai-agents==0.28.0",
    "pydantic-ai": "pydantic-ai-slim[openai]==2.82.0",
    "dbos": "pydantic-ai-slim[openai]==2.82.0 dbos==3.9.0 aiohttp msgspec",
    "langgraph": "langgraph==1.3.6 langchain==1.7.1 langchain-openai==1.8.11 "
    "langgraph-checkpoint-sqlite==3.1.2",
    "litellm": "litellm[proxy]==1.108.22",
    "fastmcp": "fastmcp==4.2.12",
    "tensorzero": "tensorzero==2026.6.0",
}
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "OTEL_SDK_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_TELEMETRY": "False",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "TENSORZERO_DISABLE_PSEUDONYMOUS_USAGE_ANALYTICS": "1",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "FASTMCP_TELEMETRY_MODE": "off",
    "PYDANTIC_AI_NO_BANNER": "1",
    "OPENAI_API_KEY": "none",
}


def offline(url):
    """Telemetry is off, and anything else that calls out meets our own provider as its proxy."""
    return NO_TELEMETRY | {"HTTPS_PROXY": url, "NO_PROXY": "127.0.0.1,localhost"}


@cache
def programs(peer=None):
    """The bin folder of a peer's own environment, which is made on first use."""
    if peer is None:
        return Path(sys.executable).parent
    folder, uv = HERE.parent / ".venv-bench" / peer, [sys.executable, "-m", "uv", "--quiet"]
    if not folder.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    subprocess.run(
        [*uv, "pip", "install", "--compile-bytecode", "--python", folder, *PEERS[peer].split()],
        check=True,
    )
    return folder / "bin"


def cpu_seconds(pid):
    """Of all its threads."""
    return (
        sum(
            int(path.read_text().split()[0])
            for path in Path(f"/proc/{pid}/task").glob("*/schedstat")
        )
        / 1e9
    )


def megabytes(pid, field="VmRSS"):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def number(value):
    if value is None:
        return ""
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def print_table(headings, rows):
    lines = [headings, ["---"] * len(headings), *([number(cell) for cell in row] for row in rows)]
    print("", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


TARGETS = []  # the rows of the table that `python -m bench` ends with


def target(label, ratio, most=None, least=None, shown="{:.2f}".format):
    """Note a measured ratio beside its bound. Gives the ratio as text."""
    holds = ratio <= most if most else ratio >= least
    bound = f"at most {shown(most)}" if most else f"at least {shown(least)}"
    TARGETS.append([label, shown(ratio), bound, "holds" if holds else "**missed**"])
    return shown(ratio)


def as_fraction(ratio):
    return f"1/{1 / ratio:.1f}"


def marked(holds, words):
    return f"{'holds' if holds else 'MISSED'}: {words}"
