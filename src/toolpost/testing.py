"""For tests: a scripted model, which is a real HTTP server on loopback, and replay."""

import json
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from toolpost.basics.errors import ToolpostError
from toolpost.basics.json_text import dumps
from toolpost.basics.messages import Message, Part, ProtocolName, Reply, Text, ToolCall, Usage
from toolpost.client.model import Model
from toolpost.client.prices import Price
from toolpost.protocols.errors import ProviderError
from toolpost.protocols.server_side import WRITERS, accept
from toolpost.system.threads import block_on

if TYPE_CHECKING:
    from toolpost.replay.findings import Difference
    from toolpost.replay.model import ReplyDifference
    from toolpost.runtime.agent import Agent
    from toolpost.runtime.results import OutputT
    from toolpost.runtime.sandbox import Sandbox

__all__ = ["ScriptedModel", "call", "replay", "sandbox"]


def sandbox(
    agent: "Agent[OutputT]", *, model: Model | str | None = None, deps: Any = None
) -> "Sandbox[OutputT]":
    """A copy of the agent on a fresh store in memory, with every other setting kept.

    It sends no notice, and a hook's exception is raised. Its tools are the real ones, so give it
    `deps` of the test's own. `advance(timedelta)` moves its clock.
    """
    from toolpost.runtime.sandbox import Sandbox

    return Sandbox(agent, model, deps)


def replay(
    agent: "Agent[Any]",
    file: str | os.PathLike[str],
    *,
    model: Model | str | None = None,
    deps: Any = None,
) -> "list[Difference | ReplyDifference]":
    """The calls of an exported conversation whose verdict would differ under this agent.

    With `model`, also the points at which that model would make other calls. Hooks run, with
    `deps` in place of the agent's if they are given. Tools do not, and no store is opened.
    """
    from toolpost.replay.file import ExportedRuns
    from toolpost.replay.findings import Difference, Finding, Unjudged
    from toolpost.replay.model import ModelReplay, model_named
    from toolpost.replay.policy import replay_policy
    from toolpost.runtime.agent import engine_of

    config, runs = engine_of(agent).config, ExportedRuns([file])

    async def judge() -> list[Finding]:
        return [finding async for finding in replay_policy(config, runs, deps)]

    differences: list[Difference | ReplyDifference] = []
    for finding in block_on(judge()):
        if isinstance(finding, Difference):
            differences.append(finding)
        elif isinstance(finding, Unjudged):
            words = f"{finding.tool} ({finding.call_id}) was not judged: {finding.why}."
            warnings.warn(words, stacklevel=2)
    if model is None:
        return differences
    other = model_named(config, model) if isinstance(model, str) else model
    comparison = block_on(ModelReplay(config, other, runs, deps).compare())
    if comparison.stopped:
        raise ToolpostError(comparison.stopped)
    return [*differences, *comparison.differences]


@dataclass(frozen=True)
class _Call:
    name: str
    arguments: str


Turn = str | _Call | Sequence[str | _Call]
Step = Turn | Callable[[list[Message]], Turn]


def call(tool: str, /, **arguments: Any) -> _Call:
    """A tool call in a script."""
    return _Call(tool, to_json(arguments).decode())


class ScriptedModel(Model):
    """Each reply is text, a `call`, a list of those, or a function of the messages so far.

    The reply is chosen by how many the conversation already holds, so a script serves any number of
    runs, and goes on from the right place in another process. `requests` holds each request's body.
    """

    def __init__(
        self, *replies: Step, protocol: ProtocolName = "chat", repeat: bool = False, **options: Any
    ) -> None:
        """With `repeat`, the last reply also serves every request after it."""
        self.requests: list[dict[str, Any]] = []
        server = _Server(replies, repeat, protocol, self.requests)
        threading.Thread(
            target=server.serve_forever, args=(0.2,), name="toolpost-script", daemon=True
        ).start()
        weakref.finalize(self, server.stop).atexit = False
        options.setdefault("price", Price(0, 0))
        super().__init__(
            "scripted",
            protocol=protocol,
            base_url=f"http://127.0.0.1:{server.server_port}",
            **options,
        )
        self.endpoint.direct = True


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(
        self,
        replies: Sequence[Step],
        repeat: bool,
        protocol: ProtocolName,
        requests: list[dict[str, Any]],
    ) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self._replies, self._repeat = replies, repeat
        self._protocol, self._requests = protocol, requests

    def stop(self) -> None:
        threading.Thread(target=lambda: (self.shutdown(), self.server_close()), daemon=True).start()  # type: ignore[func-returns-value]

    def handle_error(self, request: Any, client_address: Any) -> None:
        """A client that leaves early is no error of the script's."""

    def answer(self, body: bytes) -> tuple[int, str, bytes]:
        self._requests.append(json.loads(body))
        request = accept(self._protocol, json.loads(body))
        writer = WRITERS[self._protocol](request)
        try:
            reply = self._reply(request.messages, len(body))
        except Exception as error:
            return (
                400,
                "application/json",
                dumps(writer.error(ProviderError(f"The script failed: {error!r}", 400))),
            )
        if not request.options.stream:
            return 200, "application/json", dumps(writer.whole(reply))
        frames = [
            writer.start(),
            *([writer.piece(("text", reply.message.text))] if reply.message.text else []),
        ]
        return 200, "text/event-stream", b"".join([*frames, writer.end(reply)])

    def _reply(self, messages: list[Message], size: int) -> Reply:
        number = sum(message.role == "assistant" for message in messages)
        if number >= len(self._replies) and not self._repeat:
            raise LookupError(f"it has {len(self._replies)} replies, and the run asked for another")
        step = self._replies[min(number, len(self._replies) - 1)]
        turn = step(messages) if callable(step) else step
        parts: list[Part] = [
            Text(item)
            if isinstance(item, str)
            else ToolCall(f"call_{number}_{i}", item.name, item.arguments)
            for i, item in enumerate([turn] if isinstance(turn, str | _Call) else turn)
        ]
        message = Message("assistant", tuple(parts))
        return Reply(
            message,
            "calls" if message.calls else "end",
            usage=Usage(size // 4, len(dumps(parts)) // 4),
        )


class _Handler(BaseHTTPRequestHandler):
    server: _Server

    def do_POST(self) -> None:
        status, content_type, body = self.server.answer(
            self.rfile.read(int(self.headers["content-length"]))
        )
        self.send_response(status)
        self.send_header("content-type", content_type)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: Any) -> None:
        pass
