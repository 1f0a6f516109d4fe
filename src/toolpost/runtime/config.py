"""What an agent is made of."""

import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter
from typing import Any, Literal

from toolpost.basics.errors import UsageError
from toolpost.basics.messages import NO_USAGE, ToolSpec
from toolpost.basics.redact import Masker
from toolpost.client.model import Model, cost_of
from toolpost.machine.access import Principal, names
from toolpost.machine.limits import Limits
from toolpost.machine.toolset import MOST_TOOLS_SHOWN, SEARCH_TOOL, OfferedTool, Toolset
from toolpost.runtime.notifications.chats import ChatAddress
from toolpost.runtime.notifications.receivers import Receiver, Webhook
from toolpost.runtime.tool_search import search_tools
from toolpost.runtime.typed_output import Output
from toolpost.system.config_files import Document
from toolpost.tools.quota import Quota
from toolpost.tools.tool import Tool

Instructions = str | Callable[[Principal, Any], Any]
DepsFactory = Callable[[Principal], Any]

_MOST_TOOLSETS = 64
_SECRETS_OF = attrgetter("secrets")


@dataclass(frozen=True, kw_only=True)
class AgentConfig:
    name: str
    models: Sequence[Model]
    tools: dict[str, Tool]
    instructions: Instructions
    limits: Limits
    deps: Any
    deps_factory: DepsFactory | None
    secrets: set[str]  # the service adds its own tokens
    output: Output | None
    budgets: Sequence[Quota]
    after_failure: Literal["continue", "skip"]
    notify: Sequence[Receiver | Webhook]
    defer_loading: bool | None = None
    console_url: str | None = None  # of the service, for links
    file: Document | None = None  # that it was read from
    unavailable: frozenset[str] = frozenset()  # tools whose server could not be reached yet
    raises_hook_errors: bool = False  # in a sandbox
    loaded: float = field(default_factory=lambda: time.time())  # by this machine's clock
    _maskers: dict[frozenset[str], Masker] = field(
        default_factory=dict, init=False
    )  # the latest alone
    _toolsets: dict[object, Toolset] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and re.fullmatch(r"[\w .-]{1,64}", self.name)):
            raise UsageError(
                f"An agent's name is 1 to 64 letters, digits, spaces, _ . or -, not {self.name!r}."
            )
        if not (isinstance(self.instructions, str) or callable(self.instructions)):
            raise UsageError("instructions must be text, or a function of (principal, deps).")
        if self.deps_factory is not None and not callable(self.deps_factory):
            raise UsageError("deps_factory must be a function of one Principal.")
        if self.deps_factory is not None and self.deps is not None:
            raise UsageError("Pass deps or deps_factory, not both.")
        if self.after_failure not in ("continue", "skip"):
            raise UsageError('after_failure must be "continue" or "skip".')
        if not isinstance(self.defer_loading, bool | None):
            raise UsageError("defer_loading must be True, False or None.")
        if SEARCH_TOOL in self.tools and self.may_defer:
            raise UsageError(f"{SEARCH_TOOL} is how a model finds deferred tools. Rename yours.")
        for budget in self.budgets:
            if budget.amount or budget.over != "refuse":
                raise UsageError(
                    f"The budget {budget.name!r} counts what a run costs, and stops the run, "
                    "so it takes neither amount nor over."
                )

    @property
    def currency(self) -> str:
        return currency_of(self.models[0]) if self.models else "USD"

    @cached_property
    def tools_by_any_name(self) -> dict[str, Tool]:
        """With steps, undos, and the names that tools had before a rename."""
        tools = with_steps(self.tools.values())
        tools += [tool.reversed(tool.policy.undo) for tool in tools if tool.policy.undo]
        own = {name: tool for tool in tools for name in tool.names}
        return {SEARCH_TOOL: search_tools} | own if self.may_defer else own

    @cached_property
    def may_defer(self) -> bool:
        tools = list(self.tools.values())
        return any(self._is_deferred(tool, len(tools)) for tool in tools)

    def _is_deferred(self, tool: Tool, among: int) -> bool:
        """The tool's own word wins."""
        choices = (tool.policy.defer_loading, self.defer_loading, among > MOST_TOOLS_SHOWN)
        return next(choice for choice in choices if choice is not None)

    @cached_property
    def _with_steps(self) -> list[Tool]:
        return with_steps(self.tools.values())

    @cached_property
    def roster(self) -> frozenset[str]:
        tools = self.tools_by_any_name
        return frozenset(
            name
            for name, tool in tools.items()
            if tool.effect != "read" and not tool.takes_only_context
        )

    @cached_property
    def definitions(self) -> dict[str, str]:
        return {name: tool.definition for name, tool in self.tools_by_any_name.items()}

    @cached_property
    def renames(self) -> list[tuple[str, ...]]:
        """The names of each tool that has had several."""
        return sorted({tuple(tool.names) for tool in self._with_steps if len(tool.names) > 1})

    @cached_property
    def named_approvers(self) -> frozenset[str]:
        """The scopes that decide calls, apart from those that a hook chooses."""
        policies = [tool.policy for tool in self._with_steps]
        approvers = [each.fixed_approver for each in policies if each.fixed_approver is not None]
        return frozenset(
            [*approvers, *(each.escalation[1] for each in policies if each.escalation)]
        )

    def masker(self) -> Masker:
        """Of today's secrets, since keys are read from the environment and can rotate."""
        secrets = set(self.secrets)
        secrets.update(*filter(None, map(_SECRETS_OF, self._with_steps)))
        secrets.update(*(model.endpoint.secrets() for model in self.models))
        secrets.update(
            *(each.secrets for each in self.notify if isinstance(each, Webhook | ChatAddress))
        )
        known = frozenset(secrets)
        masker = self._maskers.get(known)
        if masker is None:
            self._maskers.clear()
            masker = self._maskers[known] = Masker(known)
        return masker

    def allowed(
        self, principal: Principal, chosen: Iterable[Tool | str] | None = None
    ) -> list[Tool]:
        """The tools that a principal is offered, narrowed to those `chosen`."""
        wanted = self.tools.keys() if chosen is None else _names_of(chosen)
        if unknown := sorted(wanted - self.tools.keys()):
            listed = ", ".join(unknown)
            raise UsageError(f"tools= narrows the agent's tools, which do not include {listed}.")
        return [
            tool
            for name, tool in self.tools.items()
            if name in wanted and tool.policy.scopes <= principal.scopes
        ]

    def toolset(
        self,
        principal: Principal,
        mask: Masker,
        chosen: Iterable[Tool | str] | None = None,
        for_model: bool = False,
    ) -> Toolset:
        """Made once for each choice of tools, and not once a turn. Only a model's are deferred."""
        wanted = None if chosen is None else _names_of(chosen)
        defers = for_model and self.may_defer
        choice = (principal.scopes & self.anyone.scopes, wanted, frozenset(mask.spellings), defers)
        if toolset := self._toolsets.get(choice):
            return toolset
        if len(self._toolsets) >= _MOST_TOOLSETS:
            self._toolsets.clear()
        tools = self.allowed(principal, wanted)
        withheld = set(self.tools.values()).difference(tools)
        sensitive = {name for tool in withheld for name in tool.policy.sensitive}
        offers = [
            _offer(tool, mask, defers and self._is_deferred(tool, len(tools))) for tool in tools
        ]
        if any(offer.is_deferred for offer in offers):
            offers.insert(0, _offer(search_tools, mask))
        return self._toolsets.setdefault(choice, Toolset(offers, sensitive))

    @cached_property
    def anyone(self) -> Principal:
        """Someone who would be offered every tool."""
        return Principal("anyone", [s for tool in self.tools.values() for s in tool.policy.scopes])

    async def check_priced(self, limits: Limits | None) -> None:
        if not (self.budgets or (limits and limits.cost is not None)):
            return
        what = "A budget" if self.budgets else "A cost limit"
        for model in self.models:
            if await cost_of(model, NO_USAGE) is None:
                advice = "Pass Model(..., price=Price(...))."
                raise UsageError(f"{what} needs the price of {model.name}. {advice}")
        if len({currency_of(model) for model in self.models}) > 1:
            raise UsageError(f"{what} needs all of the agent's models priced in one currency.")


def with_steps(tools: Iterable[Tool]) -> list[Tool]:
    """Each once. A method is bound anew at each access, so its policy is what is compared."""
    every = [each for tool in tools for each in (tool, *tool.policy.steps)]
    return list({(tool.name, id(tool.policy)): tool for tool in every}.values())


def currency_of(model: Model) -> str:
    return model.price.currency if model.price else "USD"


def _names_of(tools: Iterable[Tool | str]) -> frozenset[str]:
    listed = [tools] if isinstance(tools, str | Tool) else tools
    return names([tool.name if isinstance(tool, Tool) else tool for tool in listed], "tools")


def _offer(tool: Tool, mask: Masker, is_deferred: bool = False) -> OfferedTool:
    policy = tool.policy
    return OfferedTool(
        ToolSpec(tool.name, mask.known(tool.description), mask.deep(tool.schema)),
        tool.effect,
        asks=policy.may_ask,
        parallel=policy.parallel,
        cost=policy.cost,
        sensitive=tuple(sorted(policy.sensitive)),
        definition=tool.definition,
        is_deferred=is_deferred,
        can_undo=policy.undo is not None,
        steps=tuple(_offer(step, mask) for step in policy.steps),
    )


# Checking what callers pass


def validate_models(given: Model | str | Sequence[Model | str] | None) -> list[Model]:
    if given is None:
        return []
    listed = [given] if isinstance(given, Model | str) else list(given)
    if not (listed and all(listed)):
        raise UsageError("An agent needs a model, such as 'deepseek/deepseek-v4-pro', or None.")
    return [each if isinstance(each, Model) else Model(each) for each in listed]


def validate_tools(tools: Iterable[Tool]) -> dict[str, Tool]:
    found: dict[str, Tool] = {}
    for tool in tools:
        if not isinstance(tool, Tool):
            name = getattr(tool, "__name__", type(tool).__name__)
            raise UsageError(
                f'{name!r} is not a tool. Declare it with @tool(effect="read"), or "write".'
            )
        if tool.signature.unbound:
            raise UsageError(
                f"Tool {tool.name!r} is a method: pass it from an instance, not from its class."
            )
        if tool.name in found:
            raise UsageError(
                f"Tool {tool.name!r} is declared twice. Give one of them another name=."
            )
        found[tool.name] = tool
    every_name = Counter(name for tool in with_steps(found.values()) for name in tool.names)
    if shared := [name for name, count in every_name.items() if count > 1]:
        raise UsageError(
            f"The name {shared[0]!r} is claimed twice. Steps need names of their own too, and a "
            "name in formerly= belongs to that one tool."
        )
    return found


def validate_secrets(given: Iterable[str | None]) -> set[str]:
    secrets = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(secret, str | None) for secret in secrets):
        raise UsageError("secrets must be the secret values themselves, as strings.")
    return set(filter(None, secrets))


def validate_receivers(given: Any, console_url: str | None) -> list[Receiver | Webhook]:
    is_list = isinstance(given, Iterable) and not isinstance(given, str)
    receivers = list(filter(None, given if is_list else [given]))
    if not all(isinstance(each, Webhook | str) or callable(each) for each in receivers):
        raise UsageError(
            "notify must be a list of addresses, Webhooks and functions of one Notice."
        )
    return [ChatAddress(each, console_url) if isinstance(each, str) else each for each in receivers]


def validate_limits(value: object) -> Limits | None:
    if value is None or isinstance(value, Limits):
        return value
    kind = type(value).__name__
    raise UsageError(f"limits must be a Limits, such as Limits(rounds=20), not a {kind}.")


def validate_principal(value: object) -> Principal | None:
    if value is None or isinstance(value, Principal):
        return value
    kind = type(value).__name__
    raise UsageError(f"principal must be a Principal, such as Principal('ana'), not a {kind}.")
