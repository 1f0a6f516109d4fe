"""AG-UI: reading its requests, and writing its events and messages."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from msgspec import Struct

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, dumps
from toolpost.basics.messages import Attachment
from toolpost.service.chat import items as told
from toolpost.service.chat.requests import Answer, Ask, Said, attachment, convert


class _Source(Struct, rename="camel"):
    type: Literal["data", "url"]
    value: str
    mime_type: str | None = None


class _Part(Struct):
    type: Literal["text", "image", "document"]
    text: str = ""
    source: _Source | None = None


class _Call(Struct):
    id: str


class _Message(Struct, rename="camel"):
    id: str
    role: str
    content: Any = None  # only that of the new message is read
    tool_calls: list[_Call] | None = None


class _Payload(Struct, rename="camel", forbid_unknown_fields=True):
    """An edit under another name must not pass as a plain approval."""

    approved: bool
    reason: str | None = None
    edited_args: dict[str, Any] | None = None


class _Resume(Struct, rename="camel"):
    interrupt_id: str
    status: Literal["resolved", "cancelled"]
    payload: Any = None


class Request(Struct, rename="camel"):
    """Its tools, state and context are not read."""

    thread_id: str
    run_id: str
    messages: list[_Message] = []
    resume: list[_Resume] | None = None
    forwarded_props: Any = None

    def ask(self) -> Ask:
        return Ask(self.thread_id, self._said(), [_answer(entry) for entry in self.resume or ()])

    def _said(self) -> Said | None:
        if not self.messages or self.messages[-1].role != "user":
            return None
        message, props = self.messages[-1], self.forwarded_props
        again = isinstance(props, dict) and props.get("regenerate") is True
        return Said(message.id, _content(message.content), again)


def _content(content: object) -> list[str | Attachment]:
    if isinstance(content, str):
        return [content]
    parts = convert(content, list[_Part], "text, images or documents")
    return [_read_part(part) for part in parts]


def _read_part(part: _Part) -> str | Attachment:
    if part.type == "text":
        return part.text
    if part.source is None:
        raise UsageError(f"The message's {part.type} has no source.")
    media_type = part.source.mime_type or f"{part.type}/*"
    if part.source.type == "url":
        return attachment(part.source.value, media_type)
    return attachment(f"data:{media_type};base64,{part.source.value}", media_type)


def _answer(entry: _Resume) -> Answer:
    if entry.status == "cancelled":
        return Answer(entry.interrupt_id, approved=False)
    payload = convert(entry.payload, _Payload, 'a payload such as {"approved": true}')
    return Answer(entry.interrupt_id, payload.approved, payload.reason, payload.edited_args)


class Writer:
    """One response. It may tell several turns, and has one ending."""

    def __init__(self, request: Request) -> None:
        self._ids = {"threadId": request.thread_id, "runId": request.run_id}
        self._held = {message.id for message in request.messages}  # what the client already shows
        self._calls = {call.id for each in request.messages for call in each.tool_calls or ()}
        self._open: tuple[told.Kind, str] | None = None
        self._ending: told.Ending | None = None
        self._questions: dict[str, told.Question] = {}
        self.is_stale = False  # the client shows words that only a snapshot can put right

    def start(self) -> Json:
        return {"type": "RUN_STARTED", **self._ids}

    def snapshot(self, messages: list[Json]) -> Json:
        self._held = {message["id"] for message in messages}
        self._calls = {call["id"] for each in messages for call in each.get("toolCalls", ())}
        self.is_stale = False
        return {"type": "MESSAGES_SNAPSHOT", "messages": messages}

    def ask_again(self, questions: Iterable[told.Question]) -> None:
        """For questions of earlier turns, whose calls a snapshot has already shown."""
        self._questions |= {question.id: question for question in questions}

    def write(self, item: told.Item) -> Iterator[Json]:
        if isinstance(item, told.Words):
            yield from self._words(item.kind, _message_id(item), item.text)
            return
        yield from self._close()
        match item:
            case told.Discard():
                self.is_stale = True
                self._held |= {item.reply_id, f"{item.reply_id}_reasoning"}
            case told.Called():
                yield from self._call(item)
            case told.Progress():
                value = {"toolCallId": item.call_id, "text": item.text}
                yield {"type": "CUSTOM", "name": "progress", "value": value}
            case told.Result():
                ids = {"messageId": f"{item.call_id}_result", "toolCallId": item.call_id}
                yield {"type": "TOOL_CALL_RESULT", **ids, "role": "tool", "content": item.text}
            case told.Waiting() if item.id not in self._held:
                yield from self._words("text", item.id, item.text, {"notice": item.status})
                yield from self._close()
            case told.Ending():
                self._ending = item
                for question in item.questions:
                    self._questions[question.id] = question
                    yield from self._call(question.call)

    def finish(self) -> Json:
        finished = {"type": "RUN_FINISHED", **self._ids}
        last, questions = self._ending, self._questions
        if last is None:
            return finished | {"outcome": {"type": "success"}}
        if last.problem:
            return {"type": "RUN_ERROR", "message": last.problem, "code": last.status}
        outcome: Json = {"type": "cancelled" if last.status == "cancelled" else "success"}
        if questions:
            outcome = {"type": "interrupt", "interrupts": list(map(_interrupt, questions.values()))}
        return finished | {
            "outcome": outcome,
            "result": {"runId": last.run_id, "status": last.status},
        }

    def fail(self, problem: str) -> Iterator[Json]:
        yield from self._close()
        yield {"type": "RUN_ERROR", "message": problem}

    def _words(
        self, kind: told.Kind, id: str, text: str, metadata: Json | None = None
    ) -> Iterator[Json]:
        if id in self._held:  # the client would add the words to those that it has
            self.is_stale = True
            return
        if self._open != (kind, id):
            yield from self._close()
            self._open = (kind, id)
            if kind == "reasoning":
                yield {"type": "REASONING_START", "messageId": id}
                yield {"type": "REASONING_MESSAGE_START", "messageId": id, "role": "reasoning"}
            else:
                start: Json = {"type": "TEXT_MESSAGE_START", "messageId": id, "role": "assistant"}
                yield start | {"metadata": metadata} if metadata else start
        yield {"type": f"{kind.upper()}_MESSAGE_CONTENT", "messageId": id, "delta": text}

    def _close(self) -> Iterator[Json]:
        if self._open:
            (kind, id), self._open = self._open, None
            yield {"type": f"{kind.upper()}_MESSAGE_END", "messageId": id}
            if kind == "reasoning":
                yield {"type": "REASONING_END", "messageId": id}

    def _call(self, call: told.Called) -> Iterator[Json]:
        if call.call_id in self._calls:
            return
        self._calls.add(call.call_id)
        id = {"toolCallId": call.call_id}
        named = {"toolCallName": call.tool, "parentMessageId": call.reply_id}
        yield {"type": "TOOL_CALL_START", **id, **named}
        yield {"type": "TOOL_CALL_ARGS", **id, "delta": dumps(call.arguments).decode()}
        yield {"type": "TOOL_CALL_END", **id}


def _message_id(words: told.Words) -> str:
    return f"{words.reply_id}_reasoning" if words.kind == "reasoning" else words.reply_id


def _interrupt(question: told.Question) -> Json:
    """The client refuses a null, so what is absent is left out."""
    interrupt = {
        "id": question.id,
        "reason": "tool_call",
        "toolCallId": question.call.call_id,
        "message": question.message,
        "expiresAt": question.expires,
        "metadata": {"editable": question.editable},
    }
    return {name: value for name, value in interrupt.items() if value is not None}


def messages_of(message_id: str, prompt: str, items: Iterable[told.Item]) -> Sequence[Json]:
    """One turn, as the client would have built it from the stream."""
    messages: dict[str, Json] = {message_id: {"id": message_id, "role": "user", "content": prompt}}

    def add_call(call: told.Called) -> None:
        reply = messages.setdefault(call.reply_id, {"id": call.reply_id, "role": "assistant"})
        function = {"name": call.tool, "arguments": dumps(call.arguments).decode()}
        made = {"id": call.call_id, "type": "function", "function": function}
        reply.setdefault("toolCalls", []).append(made)

    for item in items:
        match item:
            case told.Words():
                id = _message_id(item)
                role = "reasoning" if item.kind == "reasoning" else "assistant"
                messages[id] = {"id": id, "role": role, "content": item.text}
            case told.Called():
                add_call(item)
            case told.Result():
                id = f"{item.call_id}_result"
                result = {"toolCallId": item.call_id, "content": item.text}
                messages[id] = {"id": id, "role": "tool", **result}
            case told.Waiting():
                notice = {"content": item.text, "metadata": {"notice": item.status}}
                messages[item.id] = {"id": item.id, "role": "assistant", **notice}
            case told.Ending():
                for question in item.questions:
                    add_call(question.call)
    return list(messages.values())
