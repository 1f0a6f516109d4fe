"""Reviewing a tool set."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations
from typing import Literal, NamedTuple

from toolpost.basics.json_text import to_text
from toolpost.basics.redact import Masker
from toolpost.basics.text import estimate_tokens as tokens_in
from toolpost.diagnose.schemas import flaws_of
from toolpost.machine.toolset import SEARCH_TOOL, Toolset
from toolpost.runtime.config import AgentConfig, with_steps
from toolpost.runtime.tool_search import index_of
from toolpost.system.threads import block_on
from toolpost.tools.tool import Tool

_FEWEST_WORDS = 3
_OVERLAP = 0.75
_MANY_TOKENS = 8000
_FILLER = re.compile(
    "an?|the|of|for|to|and|or|by|in|on|with|its?|this|that|is|from|given|some|any|does|do"
    "|things?|stuff|data|tool|function|helper|handles?|process(es)?|various|misc|todo|tbd|used?|call"
)
_SYNONYMS = dict.fromkeys(("fetch", "find", "lookup", "query", "read", "retrieve", "load"), "get")
_SQL = re.compile(
    r"\bSELECT\s.{1,200}?\sFROM\s"
    r"|(?i:\bselect\s+(\*|\w+(,\s*\w+)*)\s+from\s+\w+\s+(where|join|limit)\b"
    r"|\bselect\s+\*\s+from\b|\binsert\s+into\s+\w+\s*(\(|values)"
    r"|\bupdate\s+\w+\s+set\s+\w+\s*="
    r"|\bdelete\s+from\s+\w+\s+where\b)|\b(CREATE|DROP|ALTER)\s+TABLE\b|\bDELETE\s+FROM\b",
    re.DOTALL,
)
_CREDENTIAL_NAME = re.compile(
    r"(^|_)(password|passwd|secret|api_?key|access_?token|auth_?token)$", re.IGNORECASE
)


class Finding(NamedTuple):
    level: Literal["error", "warning"]
    kind: str
    where: str
    problem: str
    fix: str


def estimate_tokens(tool: Tool) -> int:
    definition = {"name": tool.name, "description": tool.description, "parameters": tool.schema}
    return tokens_in(to_text(definition))


def review(config: AgentConfig) -> list[Finding]:
    tools, mask = list(config.tools.values()), config.masker()
    findings = [
        Finding("error", "unavailable", name, "Its server cannot be reached.", "Start that server.")
        for name in sorted(config.unavailable)
    ]
    if isinstance(config.instructions, str):
        findings += _leaks("instructions", config.instructions, mask)
    findings += [
        each for tool in with_steps(tools) for each in (*_trial(tool, mask), *_steps(tool))
    ]
    for tool in tools:
        findings += [
            *_leaks(tool.name, f"{tool.description}\n{to_text(tool.schema)}", mask),
            *_wording(tool),
        ]
        findings += [*_schema(tool), *_safety(tool)]
    findings += [finding for pair in combinations(tools, 2) for finding in _overlap(*pair)]
    toolset = _offered_to_a_model(config)
    if toolset.tokens > _MANY_TOKENS:
        problem = f"The definitions cost about {toolset.tokens} tokens on every round."
        fix = "Pass defer_loading=True, or narrow each run with tools=[...]."
        findings.append(Finding("warning", "tokens", "all tools", problem, fix))
    for name, offer in toolset.offers.items():
        if offer.is_deferred and name not in index_of(toolset).search(offer.spec.description):
            problem = "A search for its own description would not find it."
            fix = "Describe what sets it apart, or give it defer_loading=False."
            findings.append(Finding("warning", "unfindable", name, problem, fix))
    return findings


def _offered_to_a_model(config: AgentConfig) -> Toolset:
    return config.toolset(config.anyone, config.masker(), for_model=True)


def tokens_when_deferred(config: AgentConfig) -> int:
    """Of a first request, if every tool that does not say otherwise were deferred."""
    tools = {name: tool for name, tool in config.tools.items() if name != SEARCH_TOOL}
    return _offered_to_a_model(replace(config, tools=tools, defer_loading=True)).tokens


@cache
def _words(text: str) -> set[str]:
    """Meaningful words. Chinese has no spaces, so each pair of its characters counts as one."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", text).lower()
    words = {
        _SYNONYMS.get(word, word).removesuffix("s")
        for word in re.findall(r"[^\W_\u3400-\u9fff]+", spaced)
        if not _FILLER.fullmatch(word)
    }
    return words | set(re.findall(r"(?=([\u3400-\u9fff]{2}))", text))


def _wording(tool: Tool) -> Iterator[Finding]:
    fix = "Say in its docstring or description what it does, when to use it, and what it cannot do."
    words = _words(tool.description)
    if not tool.description.strip():
        yield Finding("error", "description", tool.name, "It has no description.", fix)
    elif len(words) < _FEWEST_WORDS or words <= _words(tool.name):
        yield Finding(
            "warning",
            "description",
            tool.name,
            "Its description is vague, or only repeats its name.",
            fix,
        )


def _overlap(first: Tool, second: Tool) -> Iterator[Finding]:
    ours, theirs = _words(first.description), _words(second.description)
    fix = "Merge them, or say in each description when to use it and not the other."
    where = f"{first.name}, {second.name}"
    if _words(first.name) == _words(second.name) != set():
        yield Finding("warning", "overlap", where, "Their names mean the same.", fix)
    elif ours and len(ours & theirs) / len(ours | theirs) >= _OVERLAP:
        yield Finding("warning", "overlap", where, "Their descriptions are almost the same.", fix)


def _leaks(where: str, text: str, mask: Masker) -> Iterator[Finding]:
    if mask(text) != text:
        fix = "Take it out, pass it to the tool through deps=, and replace the credential."
        yield Finding("error", "credential", where, "The model would read a credential here.", fix)
    if _SQL.search(text):
        yield Finding(
            "error",
            "sql",
            where,
            "The model would read SQL here.",
            "Describe the purpose, not the query.",
        )


def _schema(tool: Tool) -> Iterator[Finding]:
    for flaw in flaws_of(tool.schema):
        yield Finding("error", "schema", tool.name, flaw.problem, flaw.fix)


def _steps(tool: Tool) -> Iterator[Finding]:
    for step in tool.policy.steps[:-1]:
        if step.effect != "read" and step.policy.undo is None:
            problem = f"Its step {step.name} has no undo, so a later failure leaves it half done."
            yield Finding(
                "error", "undo", tool.name, problem, "Give it undo=, or make it the last."
            )


def _trial(tool: Tool, mask: Masker) -> Iterator[Finding]:
    if tool.try_out and (problem := block_on(tool.try_out())):
        words = f"Its database does not take its statement: {mask(problem)}"
        yield Finding("error", "statement", tool.name, words, "Mend it, or migrate the database.")


def _safety(tool: Tool) -> Iterator[Finding]:
    if tool.effect != "read" and not (
        tool.policy.scopes or tool.policy.check or tool.policy.may_ask
    ):
        problem = "It has a side effect, with neither a permission nor a confirmation."
        yield Finding(
            "error",
            "unguarded",
            tool.name,
            problem,
            "Add scopes= or check=, or remove confirm=False.",
        )
    policy = tool.policy
    is_bounded = policy.approver or policy.approvals != 1 or policy.check or policy.quotas
    if tool.effect != "read" and policy.may_ask and not is_bounded:
        problem = "Whoever asks for it can approve it, and no check or quota bounds it."
        fix = "Add approver=, so that someone else decides, or check= or quotas=."
        yield Finding("warning", "self-approval", tool.name, problem, fix)
    for name in tool.schema.get("properties", {}).keys() - tool.policy.sensitive:
        if _CREDENTIAL_NAME.search(name):
            fix = "Get it from ctx.deps, or list it in sensitive=."
            yield Finding(
                "error",
                "credential",
                tool.name,
                f"The model is asked for the credential {name!r}.",
                fix,
            )
    if tool.signature.open_result:
        fix = "Annotate it with a model, a dataclass or a TypedDict, whose fields alone are sent."
        yield Finding(
            "warning",
            "result",
            tool.name,
            "Its result declares no fields, so the model gets all of it.",
            fix,
        )
