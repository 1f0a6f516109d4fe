"""One call of an operation: ask the hooks, send the request, and read the outcome."""

import asyncio
import time
from functools import partial
from typing import Any, Unpack

from toolpost.basics.credentials import secrets_in_headers
from toolpost.basics.errors import ToolError
from toolpost.basics.json_text import Json, dumps, loads, to_text
from toolpost.basics.redact import MASK, Masker
from toolpost.openapi import credentials
from toolpost.openapi.http import NoReplyError, Reply, Request, exchange
from toolpost.openapi.inputs import Input, Inputs, Values
from toolpost.openapi.outcomes import Selection, failure_of, result_of
from toolpost.openapi.request import RequestBuilder
from toolpost.tools.context import Context, Hook
from toolpost.tools.execution import GENERATED, DoubtError, call_hook, shown_if_steady
from toolpost.tools.headers import SettingError, as_not_sent, validate_headers
from toolpost.tools.policy import ToolOptions
from toolpost.tools.tool import Tool

MAX_REPLY_BYTES = 8 * 2**20

_CONNECT_SECONDS = 15
_SHORTEST_WAIT_SECONDS = 0.25
_LATE_SECONDS = 300  # past its timeout, a write's reply can still settle the doubt
_HOOKS_SHARE = 0.9  # of the timeout: a call must end as "not sent" before it is put in doubt


class OperationHandler:
    """The handler behind one operation's `tool`."""

    def __init__(
        self,
        definition: Json,
        inputs: Inputs,
        builder: RequestBuilder,
        headers: dict[str, str] | Hook,
        fields: Selection | None,
        **options: Unpack[ToolOptions],
    ) -> None:
        self._inputs = inputs
        self._builder = builder
        self._headers = headers
        self._fields = fields
        self._hooks = [(each, given) for each, given in inputs.bound if callable(given)]
        self._constants = [
            (each, _as_json(each, given))
            for each, given in inputs.bound
            if given is not None and not callable(given)
        ]
        self._fixed_secrets = credentials.in_bound(self._constants)
        if not callable(headers):
            self._fixed_secrets |= secrets_in_headers(headers)
        self.tool = Tool.from_schema(definition, self._call, **options)
        self.tool.secrets |= self._fixed_secrets
        if self.tool.policy.may_ask and (self._constants or self._hooks):
            self.tool.bind = self._shown_to_approver

    async def _shown_to_approver(self, ctx: Context) -> Json:
        plain = [(each, hook) for each, hook in self._hooks if not credentials.is_secret(each)]
        with as_not_sent(ctx):
            first, second = [await self._hooked_values(ctx, plain) for _ in range(2)]
        shown = {
            _label(each): MASK for each, _ in self._inputs.bound if credentials.is_secret(each)
        }
        for each, value in self._constants:
            shown.setdefault(_label(each), value)
        for (each, value), (_, again) in zip(first, second, strict=True):
            shown[_label(each)] = shown_if_steady(ctx, value, again)
        return shown

    async def _call(self, ctx: Context, arguments: Json) -> str:
        given = self._inputs.values_of(arguments)
        effect = self.tool.effect
        seconds = min(ctx.deadline - time.time(), self.tool.policy.timeout)
        deadline = time.monotonic() + seconds
        bound, headers = await self._ask_hooks(ctx, seconds * _HOOKS_SHARE)
        secrets = credentials.in_bound(bound) | secrets_in_headers(headers)
        self.tool.remember_secrets(secrets)
        build = partial(self._builder.build, given + bound, headers, ctx.idempotency_key, effect)
        reply = await self._send(build(), deadline)
        # The first request with this idempotency key is still at work, and will have a result.
        while effect == "idempotent" and reply.status == 409 and reply.retry_after is not None:
            wait = max(reply.retry_after, _SHORTEST_WAIT_SECONDS)
            if time.monotonic() + wait + _SHORTEST_WAIT_SECONDS >= deadline:
                raise DoubtError("The API was still at work on this request when time ran out.")
            await asyncio.sleep(wait)
            try:
                reply = await self._send(build(), deadline)
            except ToolError as error:  # which speaks only for this request
                raise ConnectionError(str(error)) from None
        return result_of(reply, effect, self._fields, Masker(secrets))

    async def _send(self, request: Request, deadline: float) -> Reply:
        seconds = deadline - time.monotonic()
        if seconds <= 0:
            raise ToolError("Not sent: its time had run out.")
        try:
            return await exchange(
                request,
                connect_seconds=min(seconds / 2, _CONNECT_SECONDS),
                total_seconds=seconds + _LATE_SECONDS,  # the runtime itself cancels a read
                limit=MAX_REPLY_BYTES,
            )
        except NoReplyError as error:
            raise failure_of(error, self.tool.effect) from None

    async def _ask_hooks(self, ctx: Context, seconds: float) -> tuple[Values, dict[str, str]]:
        """The bound values and the headers. Whatever goes wrong here, nothing has been sent."""
        with as_not_sent(ctx):
            async with asyncio.timeout(seconds):
                headers = self._headers
                if callable(headers):
                    headers = validate_headers(await call_hook(headers, ctx))
                return self._constants + await self._values_to_send(ctx), headers

    async def _values_to_send(self, ctx: Context) -> Values:
        """What an approver was shown is what is sent. Only the other hooks are asked now."""
        journaled = ctx._bound if self.tool.bind else None  # noqa: SLF001
        shown = {
            name: value
            for name, value in loads(journaled or "{}").items()
            if value != GENERATED and MASK not in to_text(value)
        }
        approved = [(each, shown[_label(each)]) for each, _ in self._hooks if _label(each) in shown]
        rest = [(each, hook) for each, hook in self._hooks if _label(each) not in shown]
        return approved + await self._hooked_values(ctx, rest)

    async def _hooked_values(self, ctx: Context, hooks: Values) -> Values:
        answers: dict[int, Any] = {}  # a hook that fills two places is asked once
        values = []
        for each, hook in hooks:
            if id(hook) not in answers:
                answers[id(hook)] = await call_hook(hook, ctx)
            value = _as_json(each, answers[id(hook)])
            if value in (None, "", []):  # to leave out a tenant, say, could widen the request
                raise SettingError(f"the hook that binds {each.name} gave no value")
            values.append((each, value))
        return values


def _label(each: Input) -> str:
    """Its name, and its place too unless that is the body."""
    return each.name if each.place == "body" else f"{each.name} ({each.place})"


def _as_json(each: Input, value: Any) -> Any:
    """A UUID, a date or a Decimal is bound as JSON would write it."""
    try:
        return loads(dumps(value))
    except (TypeError, ValueError):
        kind = type(value).__name__
        raise SettingError(f"{each.name} is bound to a {kind}, which is not JSON") from None
