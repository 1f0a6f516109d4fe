"""The Vercel AI SDK: reading its requests, and writing its chunks and messages."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Literal

from msgspec import Struct

from toolpost.basics.json_text import Json
from toolpost.basics.messages import Attachment
from toolpost.service.chat import items as told
from toolpost.service.chat.requests import Answer, Ask, Said, attachment

HEADERS = {"x-vercel-ai-ui-message-stream": "v1"}
DONE = b"data: [DONE]\n\n"

_CUT_SHORT = ("failed", "stopped", "cancelled")  # such a turn has a reply, even with no parts
_ON_SERVER = {"providerExecuted": True}  # without it, the client tries to run the tool itself


class _Approval(Struct):
    id: str
    approved: bool | None = None
    reason: str | None = None


class _Part(Struct, rename="camel"):
    type: str
    text: str = ""
    url: str = ""
    media_type: str = ""
    filename: str | None = None
    tool_call_id: str | None = None
    state: str | None = None
    approval: _Approval | None = None


class _Message(Struct):
    id: str
    role: str
    parts: list[_Part] = []

    def answers(self) -> Iterator[Answer]:
        for part in self.parts if self.role == "assistant" else ():
            approval = part.approval
            if part.state == "approval-responded" and approval and approval.approved is not None:
                yield Answer(approval.id, approval.approved, approval.reason)

    def content(self) -> Iterator[str | Attachment]:
        for part in self.parts:
            if part.type == "text":
                yield part.text
            elif part.type == "file":
                yield attachment(part.url, part.media_type, part.filename)


class Request(Struct, rename="camel"):
    id: str
    messages: list[_Message]
    trigger: Literal["submit-message", "regenerate-message"] = "submit-message"
    message_id: str | None = None

    def ask(self) -> Ask:
        answers = [answer for message in self.messages for answer in message.answers()]
        said = None
        if self.continued() is None and self.messages and self.messages[-1].role == "user":
            again = self.trigger == "regenerate-message"
            said = Said(self.messages[-1].id, list(self.messages[-1].content()), again)
        return Ask(self.id, said, answers)

    def continued(self) -> _Message | None:
        """The assistant's message to which the client will add what it is sent."""
        if self.trigger != "submit-message":
            return None
        named = [message for message in self.messages if message.id == self.message_id]
        candidates = named or self.messages
        if candidates and candidates[-1].role == "assistant":
            return candidates[-1]
        return None

    def calls_shown(self) -> set[str]:
        message = self.continued()
        parts = message.parts if message else []
        return {part.tool_call_id for part in parts if part.tool_call_id}


def assistant_id(run_id: str) -> str:
    return f"{run_id}_reply"


class Writer:
    """One response, which builds or continues one assistant's message.

    With `sendAutomaticallyWhen`, the client sends its answers once every call of the last step has
    an answer or an output, and again for as long as an answer has no output. So questions never
    share the last step with a call that is still open, and a notice has a step of its own.
    """

    def __init__(self, calls_shown: Iterable[str] = ()) -> None:
        self._calls = set(calls_shown)
        self._step: str | None = None
        self._is_in_step = False  # of this response: a message that is continued has its own
        self._notice: told.Waiting | None = None
        self._open: tuple[told.Kind, str] | None = None
        self._numbers = count()
        self._ending: told.Ending | None = None

    def start(self, run_id: str | None) -> Json:
        """A message that is continued must not be given an id, or the client shows it twice."""
        if run_id is None:
            return {"type": "start"}
        metadata = {"runId": run_id}
        return {"type": "start", "messageId": assistant_id(run_id), "messageMetadata": metadata}

    def resume(self, reply_id: str) -> None:
        """The client's last step is this reply's, so the rest of its calls go there."""
        self._step = reply_id

    def write(self, item: told.Item) -> Iterator[Json]:
        if isinstance(item, told.Words):
            yield from self._enter(item.reply_id)
            yield from self._words(item.kind, item.text)
            return
        yield from self._close()
        match item:
            case told.Discard():
                yield {"type": "reset-step"}
            case told.Called():
                yield from self._call(item, item.reply_id)
            case told.Progress():
                data = {"toolCallId": item.call_id, "text": item.text}
                yield {"type": "data-progress", "data": data, "transient": True}
            case told.Result():
                yield _output(item)
            case told.Waiting():
                self._notice = item
            case told.Ending():
                yield from self._end(item)

    def finish(self) -> Iterator[Json]:
        yield from self._enter(None)
        ending = self._ending
        if ending is None:
            yield {"type": "finish"}
        elif ending.problem:
            yield {"type": "error", "errorText": ending.problem}
        else:
            reason = "tool-calls" if ending.questions else "stop"
            metadata = {"runId": ending.run_id, "status": ending.status}
            yield {"type": "finish", "finishReason": reason, "messageMetadata": metadata}

    def fail(self, problem: str) -> Iterator[Json]:
        yield from self._enter(None)
        yield {"type": "error", "errorText": problem}

    def _enter(self, step: str | None) -> Iterator[Json]:
        if step == self._step:
            return
        yield from self._close()
        if self._is_in_step:
            yield {"type": "finish-step"}
        if step:
            yield {"type": "start-step"}
        self._step, self._is_in_step = step, step is not None

    def _words(self, kind: told.Kind, text: str, extra: Json | None = None) -> Iterator[Json]:
        if self._open is None or self._open[0] != kind:
            yield from self._close()
            self._open = (kind, str(next(self._numbers)))
            yield {"type": f"{kind}-start", "id": self._open[1], **(extra or {})}
        yield {"type": f"{kind}-delta", "id": self._open[1], "delta": text}

    def _close(self) -> Iterator[Json]:
        if self._open:
            (kind, id), self._open = self._open, None
            yield {"type": f"{kind}-end", "id": id}

    def _call(self, call: told.Called, step: str) -> Iterator[Json]:
        if call.call_id not in self._calls:
            self._calls.add(call.call_id)
            yield from self._enter(step)
            named = {"toolCallId": call.call_id, "toolName": call.tool, "input": call.arguments}
            yield {"type": "tool-input-available", **named, **_ON_SERVER}

    def _end(self, ending: told.Ending) -> Iterator[Json]:
        self._ending, notice = ending, self._notice
        asks_in_last_step = any(each.call.call_id in self._calls for each in ending.questions)
        if notice and not asks_in_last_step:
            yield from self._enter(notice.id)
            yield from self._words("text", notice.text, _marked(notice))
            yield from self._close()
        for question in ending.questions:
            yield from self._question(question)

    def _question(self, question: told.Question) -> Iterator[Json]:
        yield from self._call(question.call, question.call.reply_id)
        request = {"approvalId": question.id, "toolCallId": question.call.call_id}
        if question.message:
            request["reason"] = question.message
        yield {"type": "tool-approval-request", **request}


def _marked(notice: told.Waiting) -> Json:
    return {"providerMetadata": {"toolpost": {"notice": notice.status}}}


def _output(result: told.Result) -> Json:
    id = {"toolCallId": result.call_id}
    if result.refused_approval:
        return {"type": "tool-output-denied", **id}
    if result.is_done:
        return {"type": "tool-output-available", **id, "output": result.text, **_ON_SERVER}
    return {"type": "tool-output-error", **id, "errorText": result.text, **_ON_SERVER}


class _Reply:
    """An assistant's message, as the client would have built it from the stream."""

    def __init__(self) -> None:
        self.parts: list[Json] = []
        self._calls: dict[str, Json] = {}
        self._step = ""

    def add(self, item: told.Item) -> None:
        match item:
            case told.Words():
                self._append(item.reply_id, {"type": item.kind, "text": item.text, "state": "done"})
            case told.Called():
                self._add_call(item)
            case told.Result():
                self._calls[item.call_id] |= _outcome(item)
            case told.Waiting():
                text = {"type": "text", "text": item.text, "state": "done"}
                self._append(item.id, text | _marked(item))
            case told.Ending():
                for question in item.questions:
                    self._add_question(question)

    def _add_call(self, call: told.Called) -> None:
        part = {"type": f"tool-{call.tool}", "toolCallId": call.call_id, "input": call.arguments}
        self._calls[call.call_id] = part | {"state": "input-available"} | _ON_SERVER
        self._append(call.reply_id, self._calls[call.call_id])

    def _add_question(self, question: told.Question) -> None:
        self._add_call(question.call)
        approval = {"id": question.id}
        if question.message:
            approval["requestReason"] = question.message
        self._calls[question.call.call_id] |= {"state": "approval-requested", "approval": approval}

    def _append(self, step: str, part: Json) -> None:
        if step != self._step:
            self._step = step
            self.parts.append({"type": "step-start"})
        self.parts.append(part)


def _outcome(result: told.Result) -> Json:
    if result.refused_approval:
        approval = {"id": result.refused_approval, "approved": False}
        return {"state": "output-denied", "approval": approval}
    if result.is_done:
        return {"state": "output-available", "output": result.text}
    return {"state": "output-error", "errorText": result.text}


def messages_of(message_id: str, prompt: str, items: Sequence[told.Item]) -> Sequence[Json]:
    """One turn. Its items are none, or they end with its `Ending`."""
    asked = {"id": message_id, "role": "user", "parts": [{"type": "text", "text": prompt}]}
    reply = _Reply()
    for item in items:
        reply.add(item)
    ending = items[-1] if items else None
    if not isinstance(ending, told.Ending) or not (reply.parts or ending.status in _CUT_SHORT):
        return [asked]
    metadata = {"runId": ending.run_id, "status": ending.status}
    id = assistant_id(ending.run_id)
    return [asked, {"id": id, "role": "assistant", "metadata": metadata, "parts": reply.parts}]
