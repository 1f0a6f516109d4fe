"""A tool: a function, its schema, and the rules for calling it."""

import copy
import functools
import inspect
import re
import sys
from collections import deque
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any, Concatenate, Generic, Self, Unpack, overload

from typing_extensions import ParamSpec, TypeVar

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, digest
from toolpost.machine.toolset import UNDO_PREFIX
from toolpost.tools.context import Context, Hook
from toolpost.tools.policy import ToolOptions as ToolOptions
from toolpost.tools.policy import policy_from
from toolpost.tools.schema.signature import FunctionSignature, SchemaSignature
from toolpost.tools.schema.validation import normal_form

R = TypeVar("R", default=Any, covariant=True)
P = ParamSpec("P", default=...)
BoundP = ParamSpec("BoundP")

MOST_REMEMBERED = 64  # of the credentials that a tool's hooks have given

_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema")
_OTHER_FIELDS = {"type", "name", "description", "strict", "parameters"}


class Tool(Generic[R, P]):
    """Made by `@tool` or `Tool.from_schema`. Calling it calls the plain function, unguarded."""

    def __init__(
        self,
        function: Callable[P, R],
        signature: FunctionSignature | SchemaSignature,
        options: ToolOptions,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", str(options["name"])):
            raise UsageError("a name is 1 to 64 letters, digits, _ or -")
        self.function: Callable[..., R] = function
        self.signature = signature
        self.policy = policy_from(options, signature.schema, signature.renamed)
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UsageError("a generator cannot be a tool")
        if self.policy.transaction is not None:
            from toolpost.tools.transactions.databases import check_fits

            check_fits(self.policy.transaction, inspect.iscoroutinefunction(function))
        self.name = options["name"]
        self.names = (*self.policy.formerly, self.name)  # oldest first
        self.description = options.get("description") or signature.description
        self.schema = signature.schema
        self.effect = self.policy.effect
        # For a source of tools that adds values of its own: gives those for an approver to see.
        self.bind: Hook | None = None
        self.returns = signature.returns
        self.takes_only_context = False
        self.passes_json_on = isinstance(signature, SchemaSignature)  # as text, from elsewhere
        self.secrets: set[str] = set()  # of the server behind it, if there is one
        self._latest_secrets: deque[str] = deque(maxlen=MOST_REMEMBERED)
        # For `toolpost check`: gives what is wrong with the tool, found without changing anything.
        self.try_out: Callable[[], Coroutine[Any, Any, str | None]] | None = None

    @classmethod
    def from_schema(
        cls,
        definition: Mapping[str, Any],
        handler: Callable[..., Any],
        **options: Unpack[ToolOptions],
    ) -> "Tool":
        """A tool from its JSON definition, in the form of any of the three protocols."""
        if not isinstance(definition, Mapping):
            raise UsageError("Tool.from_schema takes a tool's JSON definition as a dict.")
        body = definition.get("function", definition)
        options["name"] = options.get("name") or body.get("name", "")
        with declaring(options["name"]):
            description = body.get("description") or ""
            return cls(handler, SchemaSignature(_schema_in(body), description, handler), options)

    @functools.cached_property
    def definition(self) -> str:
        """A digest that differs for another version of this tool, as far as that can be seen."""
        policy = self.policy
        options = (policy.confirm, policy.approver, policy.approvals, policy.key)
        needs = [_code_of(option) if callable(option) else option for option in options]
        return digest(self.effect, normal_form(self.schema), needs, self.signature.constants)

    @property
    def runs_hooks(self) -> bool:
        """Whether admitting a call runs any of the application's code, or draws on a quota."""
        return bool(self.bind) or self.policy.has_admission_hooks

    def reversed(self, hook: Hook) -> "Tool":
        """Its `undo` as a tool: a write with the same arguments, about which nobody is asked."""
        undo = copy.copy(self)
        undo.names = tuple(UNDO_PREFIX + name for name in self.names)
        undo.name, undo.effect, undo.bind = undo.names[-1], "write", None
        undo.function, undo.takes_only_context, undo.passes_json_on = hook, True, False
        options: ToolOptions = {"effect": "write", "confirm": False, "repeat": "allow"}
        options |= {"timeout": self.policy.timeout, "transaction": self.policy.transaction}
        undo.policy = policy_from(options, self.schema, {})
        undo.returns = None
        return undo

    def remember_secrets(self, secrets: set[str]) -> None:
        """The credentials that its hooks have lately given are masked too."""
        if fresh := secrets - self.secrets:
            forgotten = set(self._latest_secrets)
            self._latest_secrets.extend(fresh)
            # A new set, since another thread may be reading the old one.
            self.secrets = (self.secrets - forgotten) | set(self._latest_secrets) | secrets

    @property
    def takes_context(self) -> bool:
        return self.takes_only_context or self.signature.takes_context

    def call_with(self, context: Context) -> Any:
        if self.takes_only_context:
            return self.function(context)
        arguments, keywords = self.signature.bind(context)
        return self.function(*arguments, **keywords)

    def __call__(self, /, *arguments: P.args, **keywords: P.kwargs) -> R:
        return self.function(*arguments, **keywords)

    @overload
    def __get__(self, instance: None, owner: type | None = None) -> Self: ...

    @overload
    def __get__(
        self: "Tool[R, Concatenate[Any, BoundP]]", instance: object, owner: type | None = None
    ) -> "Tool[R, BoundP]": ...

    def __get__(self, instance: object, owner: type | None = None) -> "Tool[R, ...]":
        if instance is None or not self.signature.unbound:
            return self
        bound = copy.copy(self)
        bound.function = self.function.__get__(instance, owner)
        bound.signature = copy.copy(self.signature)
        bound.signature.unbound = False
        return bound

    def __repr__(self) -> str:
        return f"Tool({self.name!r}, effect={self.effect!r})"


def tool(
    function: None = None, /, **options: Unpack[ToolOptions]
) -> Callable[[Callable[P, R]], Tool[R, P]]:
    """Declare a function as a tool. Its signature and docstring become what the model is shown.

    A hook is a function of one `Context`, plain or async. One that raises or hangs refuses the
    call. Hooks can run more than once for a call, so they should change nothing.

    Keyword Args:
        effect (str): Required. "read" changes nothing. "idempotent" is safe to run again with the
            same `ctx.idempotency_key`. "write" is anything else.
        name (str): 1 to 64 letters, digits, _ or -. By default the function's.
        description (str): By default the docstring's.
        formerly (list[str]): Its earlier names, oldest first.
        scopes (set[str]): The principal needs all of them, or the tool is not offered.
        check (Hook): Only True allows the call. Raise `ToolError` to tell the model why not.
        confirm (bool | Hook): Whether a person must approve: by default, unless it is a read. A
            hook waives that only by returning False.
        approver (str | Hook): Only a principal with this scope, who did not ask, may decide.
        approvals (int | Hook): How many different people must approve. By default 1.
        summary (Hook): Gives a sentence for the approver to read.
        preview (Hook): Gives a JSON value that says what the call would change. It is taken again
            before the call runs, and if it differs the approver is asked again.
        expires (timedelta): Its own time for an approval, in place of `Limits.approval_seconds`.
        escalate (tuple[timedelta, str]): After that time, that scope may decide too.
        editable (set[str]): The arguments that an approver may change.
        quotas (list[Quota]): Caps on how much may be done.
        key (Hook): Gives a JSON-like business key, or None. The tool runs once for each key in a
            tenant.
        repeat (str): "allow" turns repeat detection off.
        reconcile (Hook): Says what became of a call in doubt: True, False, None or its result.
        transaction (Any): An `Engine`, an `AsyncEngine`, `sql.Django()`, or a hook that gives one.
            All the tool's effects go through `ctx.connection`, and happen exactly once.
        undo (Hook): Reverses a done call, whose result is `ctx.result`. It runs at most once, in
            the tool's `transaction` if there is one.
        steps (list[Tool]): Makes it an action: it has no effect but these tools', which it calls
            with `ctx.step`. If one does not succeed, those before it are undone.
        timeout (float): Seconds, for the tool and for each hook. By default 60.
        cost (Decimal): Charged for each attempt, in the currency of the agent's first model.
        parallel (bool): For reads. Neighbouring calls that all have it run together.
        sensitive (set[str]): The arguments to mask in reports.
        defer_loading (bool): Whether the model is shown it only once a search has found it.
        keep (set[str]): The arguments that stay in the audit after `erase` and `purge`.
        reveal (set[str]): Result fields that the model needs, though they look like credentials.
    """
    # Postponed annotations may name classes that are local to the caller.
    namespace = dict(sys._getframe(1).f_locals)  # noqa: SLF001

    def declare(function: Callable[..., Any]) -> Tool[Any, Any]:
        name = options.get("name", _name_of(function))
        with declaring(name):
            return Tool(function, FunctionSignature(function, namespace), options | {"name": name})

    if function is not None:  # with no parentheses, so the missing effect is reported
        declare(function)
    return declare


def _code_of(hook: Callable[..., Any]) -> list[str]:
    """What can be seen of a hook without running it. The functions that it calls cannot."""
    if not inspect.isfunction(hook):
        return []
    code = hook.__code__
    enclosed = []
    for cell in hook.__closure__ or ():
        with suppress(ValueError):  # its variable has no value yet
            enclosed.append(cell.cell_contents)
    values = (*code.co_consts, *(hook.__defaults__ or ()), *enclosed)
    constants = [ascii(value) for value in values if isinstance(value, str | int | float)]
    return [code.co_code.hex(), *code.co_names, *constants]


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, functools.partial) and not hasattr(function, "__name__"):
        function = function.func
    return getattr(function, "__name__", type(function).__name__)


def _schema_in(body: Mapping[str, Any]) -> Json:
    for field in _SCHEMA_FIELDS:
        if body.get(field) is not None:
            schema: Json = body[field]
            return schema
    if stray := body.keys() - _OTHER_FIELDS:
        listed = ", ".join(sorted(stray))
        raise UsageError(f"its schema belongs under parameters or input_schema, not {listed}")
    return {"type": "object", "properties": {}, "additionalProperties": False}


@contextmanager
def declaring(name: object) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"Tool {name!r}: {str(error).rstrip('.')}.") from None
