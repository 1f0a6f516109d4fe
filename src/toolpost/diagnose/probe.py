"""Finding out what an endpoint supports, with harmless tools that are never run."""

import copy
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from toolpost.basics.json_text import Json, StrictError, loads_strict
from toolpost.basics.messages import (
    NO_USAGE,
    Message,
    Options,
    Reply,
    ToolResult,
    ToolSpec,
    Usage,
    text_message,
)
from toolpost.basics.redact import Masker
from toolpost.client.model import Model
from toolpost.client.session import ModelSession
from toolpost.protocols.decode_reply import HIDDEN_TRUNCATION
from toolpost.protocols.errors import ProviderError

# refused: the endpoint answered with an error. ignored: the model did not do it.
# broken: the reply is unsound.
Verdict = Literal["ok", "refused", "ignored", "broken", "skipped"]

_CAP = 1024
_TIGHT_CAP = 24
_LOOKUP = "Check where order A1001 is now."
_BOTH = "Check where the orders A1001 and B2002 are now. Call the tool for both at once."
_NOT_STREAMED = "a whole reply to a streamed request"
_CHINESE = "你好，世界"


def _spec(name: str, description: str, *parameters: str) -> ToolSpec:
    properties = {parameter: {"type": "string"} for parameter in parameters}
    return ToolSpec(
        name,
        description,
        {"type": "object", "properties": properties, "required": list(parameters)},
    )


_ORDER = _spec("get_order_status", "Say where an order is.", "order_id")
_TIME = _spec("get_time", "Give the current time.")
_NOTE = _spec("save_note", "Save a note with exactly the given text.", "text")


@dataclass
class Report:
    model: str
    protocol: str
    checks: list[Json] = field(default_factory=list)
    quirks: set[str] = field(default_factory=set)
    usage: Usage = NO_USAGE  # of the replies that reported any
    requests: int = 0
    settings: Json = field(default_factory=dict)


class _FindingError(Exception):
    def __init__(self, verdict: Verdict, detail: str) -> None:
        self.verdict, self.detail = verdict, detail


class Probe:
    def __init__(self, model: Model) -> None:
        self._model = copy.copy(model)
        self._model.endpoint = copy.copy(model.endpoint)  # its dialect may be changed
        self._model.stream, self._model.max_tokens = False, None
        self._replies: list[tuple[bool, Reply]] = []
        self._first: Reply | None = None
        self._can_be_parallel = False
        self.report = Report(model.name, model.protocol)

    async def run(self, progress: Callable[[str], None]) -> Report:
        checks: dict[str, Callable[[], Awaitable[None]]] = {
            "basic call": self._basic,
            "result round trip": self._round_trip,
            "streaming": self._streaming,
            "tool_choice required": lambda: self._forced(tool_choice="required"),
            "tool_choice named": lambda: self._forced(forced_tool=_TIME.name),
            "parallel calls": self._parallel,
            "parallel calls off": self._serial,
            "no-argument call": self._no_arguments,
            "Chinese arguments": self._chinese,
            "honest truncation": self._truncation,
            "usage": self._usage,
        }
        for name, check in checks.items():
            progress(name)
            verdict, detail = "ok", ""
            try:
                if name not in ("basic call", "streaming") and not self._replies:
                    raise _FindingError("skipped", "no request has succeeded")
                await check()
            except _FindingError as finding:
                mask = Masker(self._model.endpoint.secrets())
                verdict, detail = finding.verdict, mask(finding.detail)
            self.report.checks.append({"check": name, "verdict": verdict, "detail": detail})
        return self.report

    async def _ask(
        self,
        conversation: str | list[Message],
        *tools: ToolSpec,
        model: Model | None = None,
        **options: Any,
    ) -> Reply:
        model = model or self._model
        channel, report = ModelSession(model), self.report
        messages = (
            [text_message("user", conversation)] if isinstance(conversation, str) else conversation
        )
        report.requests += 1
        options.setdefault("max_tokens", _CAP)
        try:
            reply = await channel.ask(
                messages, Options("", tools=list(tools), **options), lambda _: None
            )
        except ProviderError as error:
            refused = 400 <= error.status < 500 and error.status not in (408, 429)
            raise _FindingError(
                "refused" if refused else "broken", channel.explain(error)
            ) from None
        self._replies.append((model.stream, reply))
        report.quirks |= reply.quirks | (
            {_NOT_STREAMED} if model.stream and not channel.streamed else set()
        )
        report.usage += NO_USAGE if reply.usage.total_tokens is None else reply.usage
        return reply

    def _variant(self, **settings: Any) -> Model:
        model = copy.copy(self._model)
        vars(model).update(settings)
        return model

    async def _basic(self) -> None:
        try:
            reply = await self._ask(_LOOKUP, _ORDER)
        except _FindingError as finding:
            if self._model.protocol != "chat" or not any(
                word in finding.detail for word in ("max_tokens", "max_completion")
            ):
                raise
            dialect = self._model.endpoint.dialect
            other = (
                "max_completion_tokens"
                if dialect.max_tokens_field == "max_tokens"
                else "max_tokens"
            )
            self._model.endpoint.dialect = replace(dialect, max_tokens_field=other)
            reply = await self._ask(_LOOKUP, _ORDER)
            self.report.settings["max_tokens_field"] = other
        _expect(reply, _ORDER, {"order_id": "A1001"})
        self._first = reply

    async def _round_trip(self) -> None:
        if self._first is None:
            raise _FindingError("skipped", "there is no call to answer")
        results = tuple(
            ToolResult(call.id, "The order is in Timbuktu.") for call in self._first.message.calls
        )
        reply = await self._ask(
            [text_message("user", _LOOKUP), self._first.message, Message("tool", results)], _ORDER
        )
        if "timbuktu" not in reply.message.text.lower():
            raise _FindingError("ignored", "the answer does not use the result")

    async def _streaming(self) -> None:
        whole_works = bool(self._replies)
        try:
            reply = await self._ask(_LOOKUP, _ORDER, model=self._variant(stream=True))
            _expect(reply, _ORDER, {"order_id": "A1001"})
        except _FindingError as finding:
            if whole_works and (finding.verdict != "ignored" or self._first):
                self.report.settings["stream"] = False
            raise
        if not whole_works:  # some endpoints only stream
            self._model.stream = True
        if _NOT_STREAMED in self.report.quirks:
            raise _FindingError("ignored", "the reply came whole")

    async def _forced(self, **choice: Any) -> None:
        reply = await self._ask("Say hello.", _ORDER, _TIME, max_tokens=_CAP // 4, **choice)
        _expect(reply, _TIME if "forced_tool" in choice else None)

    async def _parallel(self) -> None:
        self._can_be_parallel = len(_expect(await self._ask(_BOTH, _ORDER), _ORDER)) > 1
        if not self._can_be_parallel:
            raise _FindingError("ignored", "it made one call")

    async def _serial(self) -> None:
        calls = _expect(
            await self._ask(_BOTH, _ORDER, model=self._variant(parallel_tool_calls=False)), _ORDER
        )
        if len(calls) > 1:
            raise _FindingError("ignored", f"it made {len(calls)} calls")
        if not self._can_be_parallel:
            raise _FindingError(
                "skipped", "the field is accepted, but the model makes one call anyway"
            )

    async def _no_arguments(self) -> None:
        _expect(await self._ask("What time is it? Use the tool.", _TIME), _TIME, {})

    async def _chinese(self) -> None:
        text = str(
            _expect(await self._ask(f"Save a note with this text: {_CHINESE}", _NOTE), _NOTE)[
                0
            ].get("text")
        )
        if any(sign in text for sign in ("\ufffd", "\\u", "ä½", "??")):
            raise _FindingError("broken", f"the text came garbled: {text[:40]}")
        if "你好" not in text or "世界" not in text:
            raise _FindingError("ignored", f"the model wrote {text[:40]!r}")

    async def _truncation(self) -> None:
        words = " ".join(f"item {number}," for number in range(1, 61))
        reply = await self._ask(
            f"Save a note with this text: {words}", _NOTE, max_tokens=_TIGHT_CAP
        )
        if HIDDEN_TRUNCATION in reply.quirks:
            raise _FindingError(
                "broken", f"a reply that used up the cap ended with {reply.raw_stop!r}"
            )
        if reply.stop != "length":
            _expect(reply, _NOTE)
            raise _FindingError("ignored", "the reply was not cut")

    async def _usage(self) -> None:
        if silent := {
            "streamed" if stream else "whole"
            for stream, r in self._replies
            if r.usage.total_tokens is None
        }:
            raise _FindingError("ignored", f"{' and '.join(sorted(silent))} replies report none")


def _expect(reply: Reply, tool: ToolSpec | None, arguments: Json | None = None) -> list[Json]:
    """The arguments of the reply's calls, if they are what was asked for."""
    if reply.stop in ("unknown", "missing_calls"):
        raise _FindingError("broken", f"it ended with {reply.raw_stop!r} and no usable call")
    if reply.stop != "calls":
        raise _FindingError(
            "ignored", "it ran out of tokens" if reply.stop == "length" else "it made no call"
        )
    try:
        given = [loads_strict(call.arguments) for call in reply.message.calls]
    except StrictError as error:
        raise _FindingError(
            "broken", f"it ended with {reply.raw_stop!r}, but its arguments are not JSON: {error}"
        ) from None
    if not all(isinstance(value, dict) for value in given):
        raise _FindingError("broken", "its arguments are not an object")
    if tool and (called := reply.message.calls[0].name) != tool.name:
        raise _FindingError("ignored", f"it called {called[:64]}")
    if arguments is not None and given[0] != arguments:
        raise _FindingError("ignored", "it gave other arguments than it was asked for")
    return given
