"""OpenTelemetry spans. The GenAI conventions still change, so every attribute is named here."""

import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from urllib.parse import urlsplit

from toolpost.basics.json_text import Json, to_text
from toolpost.basics.messages import Message, Reply, Usage
from toolpost.client.model import Model
from toolpost.machine.calls.record import call_record
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.state import RunState
from toolpost.runtime.run_context import RunContext

_CAPTURE = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"
_PROVIDERS = {"gemini": "gcp.gemini", "mistral": "mistral_ai", "moonshot": "moonshot_ai"}


class Span:
    """A span, or nothing where the application does no tracing."""

    def __init__(self, api: Any = None, span: Any = None) -> None:
        self._api, self._span = api, span

    def __bool__(self) -> bool:
        return self._span is not None

    def id(self) -> str | None:
        context = self._span and self._span.get_span_context()
        if context and context.is_valid:
            return f"{context.trace_id:032x}-{context.span_id:016x}"
        return None

    def current(self) -> AbstractContextManager[object]:
        if not self:
            return nullcontext()
        # An exception's text may hold secrets, so only its type is recorded.
        return self._api.use_span(self._span, record_exception=False, set_status_on_exception=False)  # type: ignore[no-any-return]

    def set(self, attributes: Json) -> None:
        self._span.set_attributes(
            {name: value for name, value in attributes.items() if value is not None}
        )

    def fail(self, kind: str) -> None:
        self._span.set_attribute("error.type", kind)
        self._span.set_status(self._api.StatusCode.ERROR)

    def end(self) -> None:
        self._span.end()


_NO_SPAN = Span()


def _api() -> Any:
    """An application that traces has imported the API and set a provider, so we import nothing."""
    api = sys.modules.get("opentelemetry.trace")
    if api is None or isinstance(api.get_tracer_provider(), api.ProxyTracerProvider):
        return None
    return api


def _start(api: Any, operation: str, target: str, attributes: Json, **options: Any) -> Span:
    span = Span(api, api.get_tracer("toolpost").start_span(f"{operation} {target}", **options))
    span.set({"gen_ai.operation.name": operation, **attributes})
    return span


@contextmanager
def _within(span: Span) -> Iterator[Span]:
    try:
        with span.current():
            yield span
    except BaseException as error:
        span.fail(type(error).__name__)
        raise
    finally:
        span.end()


def run(run_id: str, agent: str, earlier: str | None = None) -> AbstractContextManager[Span]:
    if not (api := _api()):
        return nullcontext(_NO_SPAN)
    links = []
    if earlier:
        trace_id, span_id = (int(part, 16) for part in earlier.split("-"))
        links.append(api.Link(api.SpanContext(trace_id, span_id, is_remote=True)))
    attributes = {"gen_ai.agent.name": agent, "toolpost.run.id": run_id}
    return _within(_start(api, "invoke_agent", agent, attributes, links=links))


def rested(span: Span, state: RunState) -> None:
    if span:
        span.set({"toolpost.run.status": state.status})
        if state.status == "failed":
            span.fail("provider")


def request(model: Model, state: RunState) -> AbstractContextManager[Span]:
    if not (api := _api()):
        return nullcontext(_NO_SPAN)
    provider = model.endpoint.provider or (
        "anthropic" if model.protocol == "messages" else "openai"
    )
    attributes = {
        "gen_ai.provider.name": _PROVIDERS.get(provider, provider),
        "gen_ai.request.model": model.endpoint.wire_name,
        "gen_ai.request.max_tokens": model.max_tokens,
        "server.address": urlsplit(model.endpoint.url).hostname,
        "toolpost.run.id": state.id,
    }
    return _within(
        _start(api, "chat", model.endpoint.wire_name, attributes, kind=api.SpanKind.CLIENT)
    )


def replied(span: Span, reply: Reply, history: Sequence[Message], run_context: RunContext) -> None:
    if span:
        span.set(
            {
                "gen_ai.response.finish_reasons": [reply.raw_stop or reply.stop],
                **_usage(reply.usage),
            }
        )
        # A prompt may hold a sensitive argument before any call has shown what it is.
        if _captures() and not run_context.state.toolset.sensitive:
            inputs, outputs = (
                _messages(history, run_context),
                _messages([reply.message], run_context),
            )
            span.set({"gen_ai.input.messages": inputs, "gen_ai.output.messages": outputs})


def execution(call: CallState, state: RunState) -> Span:
    if not (api := _api()):
        return _NO_SPAN
    attributes = {
        "gen_ai.tool.name": call.tool,
        "gen_ai.tool.call.id": call.id,
        "gen_ai.tool.type": "function",
        "toolpost.tool.effect": call.effect,
        "toolpost.run.id": state.id,
    }
    return _start(api, "execute_tool", call.tool, attributes)


def executed(span: Span, call: CallState, run_context: RunContext) -> None:
    if not span:
        return
    if call.status != "done":
        span.fail(call.status)
    if _captures():
        record = call_record(run_context.loaded, call)
        arguments = run_context.dependencies.mask(to_text(record["arguments"]))
        span.set(
            {"gen_ai.tool.call.arguments": arguments, "gen_ai.tool.call.result": record["result"]}
        )
    span.end()


def _captures() -> bool:
    return os.environ.get(_CAPTURE, "").lower() in ("true", "span_only", "span_and_event")


def _usage(usage: Usage) -> Json:
    return {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens or None,
    }


def _messages(messages: Sequence[Message], run_context: RunContext) -> str:
    texts = [
        (
            message.role,
            run_context.loaded.masker.known(run_context.dependencies.mask(message.text)),
        )
        for message in messages
        if message.text
    ]
    return to_text(
        [{"role": role, "parts": [{"type": "text", "content": text}]} for role, text in texts]
    )
