"""Reading a Responses reply."""

from msgspec.structs import replace

from toolpost.basics.json_text import (
    Json,
    StrictError,
    escape_lone_surrogates,
    fix_surrogates,
    is_json,
    loads,
    loads_exact,
    loads_strict,
    to_text,
)
from toolpost.basics.messages import Opaque, Part, Reasoning, Text, ToolCall
from toolpost.protocols.decode_reply import PartialCall, ReplyDecoder, openai_usage, string
from toolpost.protocols.errors import ProtocolError, from_document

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
        self.draft = PartialCall()
        self.closing = ""  # the arguments, as the event after their deltas gives them

    def has_arguments(self) -> bool:
        return bool(self.draft.fragments or self.closing or self.members.get("arguments"))


class ResponsesReplyDecoder(ReplyDecoder):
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
            members = loads_exact(data)["item"]
            known = members.get("call_id") and self._find(event, members.get("id"), members["type"])
            if not (
                known
                and all(known.members.get(key) == members.get(key) for key in ("id", "call_id"))
            ):
                self._open(event, members)
        elif kind == "response.function_call_arguments.done":
            self._item(event, "function_call").closing = string(event.get("arguments"))
        elif kind == "response.output_item.done":
            members = loads_exact(data)["item"]
            item = self._find(event, members.get("id") or members.get("call_id"), members["type"])
            if item is None or (
                item.done and item.members.get("call_id") != members.get("call_id")
            ):
                item = self._open(event, members)
            item.members, item.done = members, True
        elif kind in _TERMINAL:
            self._read_ending(loads_exact(data)["response"], kind.removeprefix("response."))
            self.ended = True

    def _open(self, event: Json, members: Json) -> _Item:
        self._count_part()
        self._items.append(item := _Item(members))
        for key in (
            event.get("output_index"),
            members.get("id"),
            members.get("call_id"),
            (members["type"],),
        ):
            self._by_key[key] = item
        return item

    def _find(self, event: Json, id: object, kind: str) -> _Item | None:
        """By id; else by index, since some servers change ids; else the last of its kind."""
        index = event.get("output_index")
        item = (id is not None and self._by_key.get(id)) or self._by_key.get(
            (kind,) if index is None else index
        )
        at_index = self._by_key.get(index) if index is not None else None
        if item and at_index and at_index.members.get("id") == item.members.get("id"):
            item = at_index  # ids repeat
        return item if item and item.members["type"] == kind else None

    def _item(self, event: Json, kind: str) -> _Item:
        return self._find(event, event.get("item_id"), kind) or self._open(event, {"type": kind})

    def _read_ending(self, response: Json, announced: str) -> None:
        if usage := response.get("usage"):
            tier = response.get("service_tier")
            self.usage = openai_usage(usage, "input_tokens", "output_tokens", tier)
        statuses = (announced, response.get("status"))
        if response.get("error") or "failed" in statuses:
            raise from_document(
                response.get("error") or "The response failed, and the provider gave no reason."
            )
        self._output = response.get("output") or []
        self._note_stop((response.get("incomplete_details") or {}).get("reason"))
        for status in statuses:
            self._note_stop(status)

    def _parts(self) -> list[Part]:
        streamed = [part for item in self._items for part in self._item_parts(item)]
        final = [part for members in self._output for part in self._item_parts(_finished(members))]
        streamed_calls, final_calls = _calls(streamed), _calls(final)
        if not final or len(final_calls) < len(
            streamed_calls
        ):  # Codex's server ends with an empty output
            if any(
                item.members["type"] == "function_call"
                and not item.done
                and not item.has_arguments()
                for item in self._items
            ):
                self._note_stop("unfinished_call")
            return streamed
        calls = iter(
            [*map(_later_copy, streamed_calls, final_calls), *final_calls[len(streamed_calls) :]]
        )
        sealed = iter([part for part in streamed if isinstance(part, Reasoning)])
        return [
            next(calls)
            if isinstance(part, ToolCall)
            else _best(next(sealed, part), part)
            if isinstance(part, Reasoning)
            else part
            for part in final
        ]

    def _item_parts(self, item: _Item) -> list[Part]:
        members = item.members
        kind = members["type"]
        native = {
            key: members[key] for key in ("id", "phase", "namespace", "caller") if members.get(key)
        } or None
        if kind == "message":
            content = members.get("content") or ()
            self.refusal = (
                "".join([string(part.get("refusal")) for part in content]) or self.refusal
            )
            text = "".join([string(part.get("text")) for part in content]) if item.done else ""
            text = fix_surrogates(text or "".join(item.words))
            return [Text(text, native)] if text else []
        if kind == "function_call":
            return [self._function_call(item, native)]
        if not item.done:  # the opening copy of an item may be partial
            return []
        members = loads(to_text(members))
        if kind == "reasoning":
            pieces = members.get("summary") or members.get("content") or ()
            kept = {
                key: members[key]
                for key in ("id", "content", "encrypted_content")
                if members.get(key)
            }
            text = fix_surrogates("".join([string(piece.get("text")) for piece in pieces]))
            return [
                Reasoning(text, {"type": kind, "summary": members.get("summary") or [], **kept})
            ]
        if kind in _CLIENT_CALLS or members.get("execution") == "client":
            self.quirks.add(UNOFFERED_CALL)
            return []
        return [Opaque(members)]

    def _function_call(self, item: _Item, native: Json | None) -> ToolCall:
        members = item.members
        if members.get("status") == "incomplete":
            self._note_stop("max_output_tokens")
        elif item.done and members.get("status") == "in_progress" and not item.has_arguments():
            self._note_stop("unfinished_call")
        stated = PartialCall(string(members.get("call_id")), string(members.get("name")), native)
        self._add_arguments(stated, members.get("arguments"))
        streamed = PartialCall(stated.id, stated.name, native)
        streamed.fragments = ([] if item.done else stated.fragments) + item.draft.fragments
        call = self._call(streamed)
        call = _later_copy(call, replace(call, arguments=escape_lone_surrogates(item.closing)))
        return _later_copy(call, self._call(stated)) if item.done else call


def _finished(members: Json) -> _Item:
    item = _Item(members)
    item.done = True
    return item


def _calls(parts: list[Part]) -> list[ToolCall]:
    return [part for part in parts if isinstance(part, ToolCall)]


def _later_copy(early: ToolCall, late: ToolCall) -> ToolCall:
    """A stream gives a call up to four times. An early flaw stands: servers repair late copies."""
    if early.name not in ("", late.name):
        raise ProtocolError("two copies of one call differ")
    if early.arguments in ("", "{}", late.arguments):
        return late if late.arguments else replace(late, arguments=early.arguments)
    try:
        value = loads_strict(early.arguments)
    except StrictError:
        return replace(late, arguments=early.arguments)
    if is_json(late.arguments) and value != loads_strict(late.arguments):
        raise ProtocolError("two copies of one call differ")
    return replace(late, arguments=late.arguments or early.arguments)


def _best(done: Reasoning, final: Reasoning) -> Reasoning:
    return (
        done
        if done.native.get("encrypted_content") and done.native.get("id") == final.native.get("id")
        else final
    )
