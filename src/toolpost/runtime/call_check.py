"""Gathering what today's tool and its hooks say of a call. machine/calls/admission.py judges it."""

import copy
import logging
import time
from collections.abc import Sequence
from decimal import Decimal
from functools import partial
from typing import Any

from msgspec.structs import replace
from pydantic_core import to_jsonable_python

from toolpost.basics import money
from toolpost.basics.errors import ToolError, UsageError
from toolpost.basics.json_text import Json, digest, is_json, loads, loads_strict, to_text
from toolpost.basics.messages import Message
from toolpost.basics.redact import printable
from toolpost.basics.text import cut_to_bytes
from toolpost.machine import events as ev
from toolpost.machine.access import validate_name
from toolpost.machine.calls.admission import Claims, Facts, HookFailure, Moment, screen, verdict
from toolpost.machine.calls.identity import Action
from toolpost.machine.calls.quotas import subject_of
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun, done_calls
from toolpost.runtime.dependencies import Charges, Dependencies
from toolpost.runtime.interrupts import WaitEndedError
from toolpost.tools.context import Hook
from toolpost.tools.execution import call_hook, sole_cause
from toolpost.tools.quota import Quota
from toolpost.tools.results.render import render
from toolpost.tools.schema.arguments import Arguments, OutgrownError, check_schema, parse_arguments
from toolpost.tools.schema.canonical_values import canonical
from toolpost.tools.schema.validation import InvalidError
from toolpost.tools.tool import Tool

_LONGEST_SUMMARY = 2000
_LONGEST_LABEL = 200

logger = logging.getLogger("toolpost")


class _HookFailedError(Exception):
    def __init__(self, hook: str, note: str = "", message: str | None = None) -> None:
        self.failure = HookFailure(hook, note, message)


class CallCheck:
    """One look at one call. `tool` and `arguments` are there if the facts let the call run."""

    tool: Tool
    arguments: Arguments

    def __init__(self, dependencies: Dependencies, loaded: LoadedRun, call: CallState) -> None:
        """This validates the arguments. `run_hooks` runs the hooks."""
        self.call = call
        self.charges = Charges(call.id)
        self._dependencies = dependencies
        self._loaded = loaded
        self._state = loaded.run
        self._give_up = float("inf")
        self.facts = self._validated()

    @property
    def is_refused(self) -> bool:
        return screen(self._state, self.call, self.facts) is not None

    async def run_hooks(self, seconds: float, imported: Sequence[Message] = ()) -> None:
        """Run the hooks in the order of the way. Raises WaitEndedError if the run must stop."""
        if self.is_refused:
            return
        self._give_up = time.time() + seconds
        try:
            if not await self._is_allowed():
                hook = _named("check", self.tool.policy.check)
                self.facts = replace(self.facts, allowed=False, refused_by=hook)
            elif not self.call.attempts:
                self.facts = await self._with_policy(self.facts, imported)
        except _HookFailedError as error:
            self.facts = replace(self.facts, failure=error.failure)

    def verdict(self, claims: Claims, moment: Moment) -> list[ev.Event]:
        """The one place where a call is judged, for the driver, for an edit and for a replay."""
        return verdict(self._state, self.call, self.facts, claims, moment)

    def of(self, loaded: LoadedRun, call: CallState) -> "CallCheck":
        """The same facts, for the call as a transaction has loaded it again."""
        moved = copy.copy(self)
        moved.call, moved._loaded, moved._state = call, loaded, loaded.run  # noqa: SLF001
        return moved

    # The arguments

    def _validated(self) -> Facts:
        tool = self._dependencies.config.tools_by_any_name.get(self.call.tool)
        if tool is None or self.call.offer is None:
            return Facts(effect=None, scopes=tool.policy.scopes if tool else frozenset())
        self.tool = tool
        facts = partial(
            Facts,
            effect=tool.effect,
            scopes=tool.policy.scopes,
            definition=tool.definition,
            has_receipt=tool.policy.transaction is not None,
            is_action=bool(tool.policy.steps),
            names=tool.names,
        )
        try:
            self.arguments = arguments_of(tool, self.call, self._state.limits.argument_depth)
            action = self._action_of(self.arguments)
            values = self._values(action)
        except OutgrownError:
            return facts(outgrown=True)
        except (InvalidError, ToolError) as error:
            return facts(invalid=self._dependencies.masked(str(error)))
        except Exception as error:
            self._log(f"Validating the arguments of {tool.name} raised", error)
            return facts(failure=HookFailure("validation", _raised(error)))
        return facts(values=values, action=action)

    def _action_of(self, arguments: Arguments) -> Action | None:
        policy = self.tool.policy
        if not (policy.detects_repeats or (policy.may_ask and not self.call.has_effect)):
            return None
        return Action(
            names=self.tool.names,
            forms=arguments.forms(),
            tenant=self._state.opened.tenant,
            roster=self._dependencies.config.roster,
        )

    def _values(self, action: Action | None) -> ev.Values:
        call, arguments = self.call, self.arguments
        journaled = call.values or ev.Values()
        masked = self._dependencies.mask.deep(arguments.shown)
        kept = {name: masked[name] for name in masked if name in self.tool.policy.keep}
        shown = to_text(masked)
        return ev.Values(
            arguments=None if shown == to_text(loads(call.given)) else shown,
            source=journaled.source or arguments.with_defaults(),
            bound=journaled.bound
            if self.tool.bind
            else self._as_bound(self.tool.signature.constants),
            kept=to_text(self._loaded.masker.deep(kept)) if kept else None,
            fingerprints=action.fingerprints(action.names[:1]) if action else (),
        )

    def _as_bound(self, values: Json) -> str | None:
        return to_text(self._dependencies.mask.deep(values)) if values else None

    # The hooks

    async def _is_allowed(self) -> bool:
        if self.tool.policy.check is None:
            return True
        allowed = await self._ask("check", self.tool.policy.check)
        if not isinstance(allowed, bool):
            raise self._unusable("check", allowed, "only True allows a call")
        return allowed

    async def _with_policy(self, facts: Facts, imported: Sequence[Message]) -> Facts:
        policy = self.tool.policy
        facts = await self._with_bound(await self._with_key(facts))
        return replace(
            facts,
            draws=tuple([await self._draw(quota) for quota in policy.quotas]),
            confirm=await self._value_of("confirm", policy.confirm) is not False,
            request=ev.ApprovalRequest(
                approver=await self._approver(),
                approvals=await self._approvals(),
                summary=await self._summary(),
                editable=tuple(sorted(policy.editable)),
                preview=await self._preview(),
                seconds=policy.approval_seconds,
                escalation=policy.escalation,
            ),
            imported=await self._result_in(imported, facts.action),
        )

    async def _with_bound(self, facts: Facts) -> Facts:
        """Values that change by themselves stay as shown, once they have cost a second approval."""
        if self.tool.bind is None or len(self.call.grants) > 1:
            return facts
        bound = self._as_bound(await self._ask("bind", self.tool.bind))
        return replace(facts, values=replace(facts.values, bound=bound))

    async def _with_key(self, facts: Facts) -> Facts:
        key = await self._value_of("key", self.tool.policy.key)
        if key is None or facts.action is None:
            return facts
        action = replace(facts.action, key=self._by_value("key", key))
        (exact,) = action.key_digests(action.names[:1])
        (folded,) = action.folded_key_digests(action.names[:1])
        values = replace(facts.values, key=exact, folded_key=folded)
        return replace(facts, action=action, values=values)

    async def _draw(self, quota: Quota) -> ev.QuotaCharge:
        amount = Decimal(1)
        if quota.amount:
            given = await self._ask(f"quota {quota.name!r}", quota.amount)
            amount = self._amount(quota, given)
        draw = draw_on(quota, "", amount)
        if isinstance(quota.per, str):
            return replace(draw, subject=subject_of(self._state, quota.per))
        subject = await self._ask(f"quota {quota.name!r}", quota.per)
        return replace(
            draw,
            subject=digest(self._by_value(f"quota {quota.name!r}", subject)),
            label=label_of(self._loaded.masker.known(self._dependencies.masked(str(subject)))),
        )

    def _amount(self, quota: Quota, given: Any) -> Decimal:
        try:
            return money.amount(given, "amount")
        except UsageError:
            words = f"the amount for {quota.name!r} must be a number from 0 to 10**15."
            raise _HookFailedError("quota", message=words) from None

    async def _approver(self) -> str | None:
        approver = await self._value_of("approver", self.tool.policy.approver)
        try:
            return None if approver is None else validate_name(approver, "approver")
        except UsageError:
            raise self._unusable("approver", approver, "it must name one scope") from None

    async def _approvals(self) -> int:
        count = await self._value_of("approvals", self.tool.policy.approvals)
        if type(count) is not int or count < 1:
            raise self._unusable("approvals", count, "it must be a whole number from 1")
        return count

    async def _summary(self) -> str:
        summary = await self._value_of("summary", self.tool.policy.summary)
        if not isinstance(summary, str | None):
            raise self._unusable("summary", summary, "it must be text")
        text = self._dependencies.masked(summary or "")
        return text if len(text) <= _LONGEST_SUMMARY else f"{text[:_LONGEST_SUMMARY]}…"

    async def _preview(self) -> str | None:
        """Masked and capped as a result is. One that was cut ends in a digest of all of it."""
        policy, mask = self.tool.policy, self._dependencies.mask
        if (value := await self._value_of("preview", policy.preview)) is None:
            return None
        try:
            whole, _ = render(value, mask=mask, reveal=policy.reveal)
        except (ValueError, TypeError, RecursionError):
            raise self._unusable("preview", value, "it must be a JSON-like value") from None
        shown = cut_to_bytes(whole, self._state.limits.result_bytes)
        if shown != whole:
            return to_text(f"{shown} ({digest(whole)[:8]})")
        return to_text(whole) if isinstance(value, str) or not is_json(whole) else whole

    async def _value_of(self, name: str, option: Any) -> Any:
        return await self._ask(name, option) if callable(option) else option

    async def _ask(self, name: str, hook: Hook, arguments: Arguments | None = None) -> Any:
        """A hook that raises or hangs denies."""
        timeout, waiter = self.tool.policy.timeout, self._dependencies.waiter
        seconds = min(timeout, self._give_up - time.time())
        try:
            values = (arguments or self.arguments).copy_of_values()
            context = self._dependencies.context(
                self._state, self.call, values, seconds, self.charges
            )
            return await waiter.wait(call_hook(hook, context), seconds)
        except WaitEndedError:
            if waiter.must_stop or seconds < timeout:
                raise
            note = f"gave no answer in {timeout:g} seconds"
            logger.error("The %s hook of %s %s (%s)", name, self.tool.name, note, self.call.id)
            raise _HookFailedError(_named(name, hook), note) from None
        except Exception as raised:
            error = sole_cause(raised)
            if isinstance(error, ToolError):
                note, words = (
                    self._dependencies.note_of(error),
                    self._dependencies.masked(str(error)),
                )
                raise _HookFailedError(_named(name, hook), note, words) from None
            if self._dependencies.config.raises_hook_errors:
                raise
            self._log(f"The {name} hook of {self.tool.name} raised", error)
            raise _HookFailedError(_named(name, hook), _raised(error)) from None

    def _by_value(self, name: str, answer: Any) -> Any:
        try:
            to_jsonable_python(answer)  # an arbitrary object would be a new one every time
            value = canonical(answer)
            digest(value)  # half of a surrogate pair has no bytes
            return value
        except (ValueError, TypeError):
            raise self._unusable(name, answer, "it must be a JSON-like value") from None

    def _unusable(self, name: str, answer: object, rule: str) -> _HookFailedError:
        note = f"gave a {type(answer).__name__} that cannot be used: {rule}"
        logger.error("The %s hook of %s %s.", name, self.tool.name, note)
        return _HookFailedError(f"{name} hook", note)

    def _log(self, what: str, error: BaseException) -> None:
        self._dependencies.log_error(self._loaded, what, error)

    # Imported history

    async def _result_in(self, history: Sequence[Message], action: Action | None) -> str | None:
        """The result of the same write, if history from elsewhere shows it as done."""
        if not (action and self.call.has_effect):
            return None
        for made, result in reversed(done_calls(history)):
            if made.name in action.names and await self._is_same_write(made.arguments, action):
                return result
        return None

    async def _is_same_write(self, text: str, action: Action) -> bool:
        tool = self.tool
        try:
            given = parse_arguments(tool.schema, text, True, self._state.limits.argument_depth)
            arguments = Arguments(tool, given)
            if any(form in action.forms for form in arguments.forms()):
                return True
        except Exception:  # history can hold anything, and validators can raise anything
            return False
        if action.key is None or tool.policy.key is None:
            return False
        try:
            key = self._by_value("key", await self._ask("key", tool.policy.key, arguments))
        except _HookFailedError:
            return False
        return replace(action, key=key).folded_key_digests([""]) == action.folded_key_digests([""])


def arguments_of(tool: Tool, call: CallState, depth: int) -> Arguments:
    """Generated defaults are made once, journaled, and not checked against the schema."""
    offered = call.offer.spec.schema if call.offer else tool.schema
    given = parse_arguments(offered, call.given, call.coerce, depth)
    check_schema(tool, given, offered)
    filled = loads_strict(call.values.source) if call.values and call.values.source else None
    return Arguments(tool, given, filled)


def draw_on(quota: Quota, subject: str, amount: Decimal = ev.ZERO) -> ev.QuotaCharge:
    window = quota.window.total_seconds() if quota.window else None
    return ev.QuotaCharge(quota.name, subject, quota.limit, window, amount, quota.over == "confirm")


def label_of(text: str) -> str:
    return printable(text[:_LONGEST_LABEL]) or '""'


def _named(option: str, hook: object) -> str:
    name = getattr(hook, "__name__", "<lambda>")
    return f"{option} hook" if name == "<lambda>" else f"{option} hook {name}"


def _raised(error: BaseException) -> str:
    return f"raised {type(error).__name__}, and the log has the traceback"
