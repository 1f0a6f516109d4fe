"""A tool's options, checked once and kept as one record."""

from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json
from toolpost.basics.money import Amount, amount
from toolpost.machine.access import names, validate_name
from toolpost.tools.context import Hook
from toolpost.tools.quota import Quota, is_hook, validate_quotas

if TYPE_CHECKING:
    from toolpost.tools.tool import Tool

Effect = Literal["read", "idempotent", "write"]

DEFAULT_TIMEOUT = 60.0

_LATER_HOOKS = ("reconcile", "transaction", "undo")  # which run only after a call has started


class ToolOptions(TypedDict, total=False):
    effect: Effect
    name: str
    description: str
    formerly: Sequence[str]
    scopes: Iterable[str]
    check: Hook | None
    confirm: bool | Hook
    approver: str | Hook | None
    approvals: int | Hook
    summary: Hook | None
    editable: Iterable[str]
    key: Hook | None
    repeat: Literal["detect", "allow"]
    quotas: Iterable[Quota]
    reconcile: Hook | None
    timeout: float
    cost: Amount
    parallel: bool
    sensitive: Iterable[str]
    keep: Iterable[str]
    defer_loading: bool | None
    reveal: Iterable[str]
    transaction: Any
    preview: Hook | None
    expires: timedelta | None
    escalate: tuple[timedelta, str] | None
    undo: Hook | None
    steps: Iterable["Tool"]


@dataclass(frozen=True, kw_only=True)
class Policy:
    """The rules for calling one tool. The docstring of `tool` describes each."""

    effect: Effect
    formerly: tuple[str, ...]
    scopes: frozenset[str]
    check: Hook | None
    confirm: bool | Hook
    approver: str | Hook | None
    approvals: int | Hook
    summary: Hook | None
    editable: frozenset[str]
    key: Hook | None
    detects_repeats: bool
    quotas: tuple[Quota, ...]
    reconcile: Hook | None
    timeout: float
    cost: Decimal
    parallel: bool
    sensitive: frozenset[str]
    keep: frozenset[str]
    defer_loading: bool | None
    reveal: frozenset[str]
    transaction: Any  # a database, a hook that gives one, or None
    preview: Hook | None
    approval_seconds: float | None
    escalation: tuple[float, str] | None
    undo: Hook | None
    steps: tuple["Tool", ...]

    @property
    def fixed_approver(self) -> str | None:
        return self.approver if isinstance(self.approver, str) else None

    @property
    def may_ask(self) -> bool:
        """Whether the options alone can make a call wait for a person."""
        return bool(self.confirm) or any(quota.over == "confirm" for quota in self.quotas)

    @property
    def can_reconcile(self) -> bool:
        return self.reconcile is not None or self.transaction is not None

    @cached_property
    def has_admission_hooks(self) -> bool:
        """Any option that is a function counts, so a new one cannot be forgotten here."""
        options = [value for name, value in vars(self).items() if name not in _LATER_HOOKS]
        return bool(self.quotas) or any(map(callable, options))


def policy_from(options: ToolOptions, schema: Json, aliases: Mapping[str, str | None]) -> Policy:
    """Raises UsageError for options that are wrong, or that contradict each other."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    _check_kinds(given)
    names_people = "approver" in given or "approvals" in given
    sensitive = _argument_names(given, "sensitive", schema, aliases)
    policy = Policy(
        effect=given["effect"],
        formerly=_former_names(given.get("formerly", ())),
        scopes=names(given.get("scopes") or (), "scopes"),
        check=given.get("check"),
        confirm=given.get("confirm", given["effect"] != "read" or names_people),
        approver=given.get("approver") or None,
        approvals=given.get("approvals", 1),
        summary=given.get("summary"),
        editable=_argument_names(given, "editable", schema, aliases),
        key=given.get("key"),
        detects_repeats=given["effect"] != "read" and given.get("repeat") != "allow",
        quotas=validate_quotas(given.get("quotas"), "quotas"),
        reconcile=given.get("reconcile"),
        timeout=given.get("timeout", DEFAULT_TIMEOUT),
        cost=amount(given.get("cost") or 0, "cost"),
        parallel=bool(given.get("parallel")),
        sensitive=sensitive | {name for name, alias in aliases.items() if alias in sensitive},
        defer_loading=given.get("defer_loading"),
        keep=_argument_names(given, "keep", schema, aliases),
        reveal=names(given.get("reveal") or (), "reveal"),
        transaction=given.get("transaction"),
        preview=given.get("preview"),
        approval_seconds=_seconds(given["expires"], "expires") if "expires" in given else None,
        escalation=_escalation(given["escalate"]) if "escalate" in given else None,
        undo=given.get("undo"),
        steps=_steps(given.get("steps", ())),
    )
    _check_combinations(policy, given)
    return policy


def _check_kinds(given: dict[str, Any]) -> None:
    if unknown := given.keys() - ToolOptions.__annotations__.keys():
        raise UsageError(f"there is no option {', '.join(sorted(unknown))}")
    if given.get("effect") not in ("read", "idempotent", "write"):
        raise UsageError('say what it does with effect="read", "idempotent" or "write"')
    if not all(is_hook(given[name]) for name in given.keys() & {"check", "key", "reconcile"}):
        raise UsageError("check, key and reconcile must be functions of one Context")
    for name in given.keys() & {"summary", "preview", "undo"}:
        if not is_hook(given[name]):
            raise UsageError(f"{name} must be a function of one Context")
    confirm = given.get("confirm", True)
    if confirm not in (True, False) and not is_hook(confirm):
        raise UsageError("confirm must be True, False or a function of one Context")
    approver = given.get("approver", "")
    if not (isinstance(approver, str) or is_hook(approver)):
        raise UsageError("approver must be the name of one scope, or a function of one Context")
    approvals = given.get("approvals", 1)
    if not ((type(approvals) is int and approvals >= 1) or is_hook(approvals)):
        raise UsageError("approvals must be a whole number from 1, or a function of one Context")
    if not isinstance(given.get("defer_loading", False), bool):
        raise UsageError("defer_loading must be True or False")
    if given.get("repeat", "detect") not in ("detect", "allow"):
        raise UsageError('repeat must be "detect" or "allow"')
    timeout = given.get("timeout", DEFAULT_TIMEOUT)
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError("timeout must be a number of seconds above 0")


def _check_combinations(policy: Policy, given: dict[str, Any]) -> None:
    for name in ("approver", "approvals"):
        if name in given and not policy.may_ask:
            raise UsageError(f"{name} has no effect with confirm=False")
    if policy.key and given.get("repeat") == "allow":
        raise UsageError('key prevents repeats, so it cannot go with repeat="allow"')
    if policy.effect == "read" and (policy.key or policy.reconcile):
        raise UsageError("key and reconcile are for tools with side effects")
    if policy.transaction is not None and (policy.effect == "read" or policy.reconcile):
        raise UsageError("transaction is for tools with side effects, and replaces reconcile")
    if policy.escalation and policy.escalation[0] >= (policy.approval_seconds or float("inf")):
        raise UsageError("it would expire before it escalates")
    if both := policy.keep & policy.sensitive:
        raise UsageError(f"{min(both)} is sensitive, so keep cannot name it")
    if policy.undo and policy.effect == "read":
        raise UsageError("undo is for tools with side effects")
    has_own_effect = policy.undo or policy.reconcile or policy.transaction is not None
    if policy.steps and (has_own_effect or policy.effect != "write"):
        raise UsageError('steps needs effect="write". Give undo, reconcile and transaction to them')
    if policy.parallel and policy.effect != "read":
        raise UsageError("only a read can be parallel")


def _seconds(given: Any, option: str) -> float:
    if not (isinstance(given, timedelta) and given > timedelta(0)):
        raise UsageError(f"{option} takes a timedelta above 0")
    return given.total_seconds()


def _escalation(given: Any) -> tuple[float, str]:
    if not (isinstance(given, tuple | list) and len(given) == 2):
        raise UsageError('escalate is a time and a scope, as in (timedelta(hours=4), "managers")')
    return _seconds(given[0], "escalate"), validate_name(given[1], "The scope of escalate")


def _steps(given: Any) -> tuple["Tool", ...]:
    steps: tuple[Any, ...] = tuple(given) if isinstance(given, Iterable) else (None,)
    if not all(isinstance(getattr(step, "policy", None), Policy) for step in steps):
        raise UsageError("steps must be a list of tools")
    for step in steps:
        if step.policy.steps:
            raise UsageError(f"its step {step.name} has steps of its own, and steps cannot nest")
    return steps


def _former_names(given: Any) -> tuple[str, ...]:
    """The first is the one that the tool's idempotency keys follow from, so order matters."""
    listed = [given] if isinstance(given, str) else given
    is_one = isinstance(listed, Set) and len(listed) == 1
    if not (isinstance(listed, list | tuple) or is_one):
        raise UsageError("formerly must be a list of its earlier names, oldest first")
    names(listed, "formerly")
    return tuple(listed)


def _argument_names(
    given: dict[str, Any], option: str, schema: Json, aliases: Mapping[str, str | None]
) -> frozenset[str]:
    """As the schema has them. A parameter that `partial` has bound is no argument."""
    listed_names = names(given.get(option) or (), option)
    found = frozenset(filter(None, (aliases.get(name, name) for name in listed_names)))
    if "properties" in schema and (unknown := found - schema["properties"].keys()):
        listed = ", ".join(sorted(unknown))
        raise UsageError(f"{option} names {listed}, which is not one of its arguments")
    return found
