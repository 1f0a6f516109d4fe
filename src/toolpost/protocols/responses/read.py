"""Reading a Responses reply."""

from toolpost.jsontext import Json, is_json, loads, loads_exact, mend, source
from toolpost.messages import Opaque, Part, Reasoning, Text, ToolCall
from toolpost.protocols.failures import ProtocolError, from_document
from toolpost.protocols.reading import Draft, Reader, openai_usage, string

UNOFFERED_CALL = "a call of a built-in tool that was not offered"

_TERMINAL = {f"response.{status}" for status in ("completed", "incomplete", "failed", "cancelled")}
_THOUGHTS = ("response.reasoning_summary_text.delta", "response.reasoning_text.delta")
# Items that wait for the client's answer. Replayed without one, they make the next request fail.
_CLIENT_CALLS = {
    *("custom_tool_call", "shell_call", "local_shell_call"),
    *("apply_patch_call", "computer_call", "mcp_approval_request"),
}


class _Item:
    def __init__(self, members: Json) -> None:
        self.members = members
        self.done = False
        self.words: list[str] = []
        self.draft = Draft()


class ResponsesReader(Reader):
    def __init__(self, origin: str | None = None, cap: int | None = None) -> None:
        super().__init__(origin, cap)
        self._items: list[_Item] = []
        self._by_key: dict[object, _Item] = {}
        self._output: list[Json] = []

    def _read_whole(self, document: Json) -> None:
        if isinstance(document, list) or "output" not in document:
            raise from_document(document)
        self._read_ending(document, "")

    def _read_event(self, event: Json, name: bytes, data: bytes) -> None:
        kind = event.get("type") or name.decode()
        if kind == "response.output_text.delta":
            self._item(event, "message").words.append(words := string(event["delta"]))
            self._show("text", words)
        elif kind in _THOUGHTS:
            self._show("reasoning", string(event["delta"]))
        elif kind == "response.function_call_arguments.delta":
            self._add_arguments(self._item(event, "function_call").draft, event.get("delta"))
        elif kind == "response.output_item.added":
            self._open(event, loads_exact(data)["item"])
        elif kind == "response.output_item.done":
            members = loads_exact(data)["item"]
            item = self._find(event, members.get("id") or members.get("call_id"), members["type"])
            if item is None or (item.done and item.members.get("call_id") != members.get("call_id")):
                item = self._open(event, members)
            item.members, item.done = members, True
        elif kind in _TERMINAL:
            self._read_ending(loads_exact(data)["response"], kind.removeprefix("response."))
            self.ended = True
        elif kind == "error" or event.get("error"):
            raise from_document(event)

    def _read_done(self) -> None:
        """Some gateways add Chat's sentinel. It is no ending in this protocol."""

    def _open(self, event: Json, members: Json) -> _Item:
        self._count_part()
        self._items.append(item := _Item(members))
        for key in (event.get("output_index"), members.get("id"), members.get("call_id"), (members["type"],)):
            self._by_key[key] = item
        return item

    def _find(self, event: Json, id: object, kind: str) -> _Item | None:
        """By id, else by index, since some servers change ids; with no index either, the last of its kind."""
        index = event.get("output_index")
        item = (id is not None and self._by_key.get(id)) or self._by_key.get((kind,) if index is None else index)
        at_index = self._by_key.get(index) if index is not None else None
        if item and at_index and at_index.members.get("id") == item.members.get("id"):
            item = at_index  # ids repeat
        return item if item and item.members["type"] == kind else None

    def _item(self, event: Json, kind: str) -> _Item:
        return self._find(event, event.get("item_id"), kind) or self._open(event, {"type": kind})

    def _read_ending(self, response: Json, announced: str) -> None:
        if usage := response.get("usage"):
            self.usage = openai_usage(usage, "input_tokens", "output_tokens")
        statuses = (announced, response.get("status"))
        if response.get("error") or "failed" in statuses:
            raise from_document(response.get("error") or "The response failed, and the provider gave no reason.")
        self._output = response.get("output") or []
        self._note_stop((response.get("incomplete_details") or {}).get("reason"))
        for status in statuses:
            self._note_stop(status)

    def _parts(self) -> list[Part]:
        streamed = [part for item in self._items for part in self._item_parts(item)]
        final = [part for members in self._output for part in self._item_parts(_finished(members))]
        streamed_calls, final_calls = _calls(streamed), _calls(final)
        if not final or len(final_calls) < len(streamed_calls):  # Codex's server ends with an empty output
            return streamed
        if any(not _agree(early, late) for early, late in zip(streamed_calls, final_calls, strict=False)):
            raise ProtocolError("the streamed calls differ from those in the final response")
        sealed = iter([part for part in streamed if isinstance(part, Reasoning)])
        return [_best(next(sealed, part), part) if isinstance(part, Reasoning) else part for part in final]

    def _item_parts(self, item: _Item) -> list[Part]:
        members = item.members
        kind = members["type"]
        native = {key: members[key] for key in ("id", "phase", "namespace", "caller") if members.get(key)} or None
        if kind == "message":
            content = members.get("content") or ()
            self.refusal = "".join([string(part.get("refusal")) for part in content]) or self.refusal
            text = "".join([string(part.get("text")) for part in content]) if item.done else ""
            text = mend(text or "".join(item.words))
            return [Text(text, native)] if text else []
        if kind == "function_call":
            return [self._function_call(item, native)]
        if not item.done:  # the opening copy of an item may be partial
            return []
        members = loads(source(members))
        if kind == "reasoning":
            pieces = members.get("summary") or members.get("content") or ()
            kept = {key: members[key] for key in ("id", "content", "encrypted_content") if members.get(key)}
            text = mend("".join([string(piece.get("text")) for piece in pieces]))
            return [Reasoning(text, {"type": kind, "summary": members.get("summary") or [], **kept})]
        if kind in _CLIENT_CALLS or members.get("execution") == "client":
            self.quirks.add(UNOFFERED_CALL)
            return []
        return [Opaque(members)]

    def _function_call(self, item: _Item, native: Json | None) -> ToolCall:
        members = item.members
        if members.get("status") == "incomplete":
            self._note_stop("max_output_tokens")
        stated = Draft(string(members.get("call_id")), string(members.get("name")), native)
        self._add_arguments(stated, members.get("arguments"))
        streamed = Draft(stated.id, stated.name, native)
        streamed.fragments = ([] if item.done else stated.fragments) + item.draft.fragments
        call, from_deltas = self._call(stated), self._call(streamed)
        if not item.done and not streamed.fragments and not self._output:
            self._note_stop("unfinished_call")
        if not (item.done and stated.fragments):
            return from_deltas
        if not _agree(from_deltas, call):
            raise ProtocolError("a call's streamed arguments differ from its final ones")
        return call


def _finished(members: Json) -> _Item:
    item = _Item(members)
    item.done = True
    return item


def _calls(parts: list[Part]) -> list[ToolCall]:
    return [part for part in parts if isinstance(part, ToolCall)]


def _agree(early: ToolCall, late: ToolCall) -> bool:
    """False only if both copies are whole and say different things."""
    if early.arguments in (late.arguments, "{}") or not (is_json(early.arguments) and is_json(late.arguments)):
        return early.name in ("", late.name)
    return early.name in ("", late.name) and bool(loads(early.arguments) == loads(late.arguments))


def _best(done: Reasoning, final: Reasoning) -> Reasoning:
    return done if done.native.get("encrypted_content") and done.native.get("id") == final.native.get("id") else final
