"""Reading a Messages reply."""

from toolpost.basics.json_text import Json, fix_surrogates, loads, loads_exact, to_text
from toolpost.basics.messages import Opaque, Part, Reasoning, Text, Usage
from toolpost.protocols.decode_reply import PartialCall, ReplyDecoder, count, string, tier_of
from toolpost.protocols.errors import ProtocolError, from_document


class _Block:
    def __init__(self, start: Json) -> None:
        self.start = start
        self.kind = string(start["type"])
        self.words: list[str] = []
        self.draft = PartialCall(string(start.get("id")), string(start.get("name")))
        if start.get("caller") not in (None, {"type": "direct"}):
            self.draft.native = {"caller": start["caller"]}


class MessagesReplyDecoder(ReplyDecoder):
    def __init__(self, origin: str | None = None, cap: int | None = None) -> None:
        super().__init__(origin, cap)
        self._blocks: list[_Block] = []
        self._by_index: dict[object, _Block] = {}
        self._counts: dict[str, int] = {}
        self._opening_stop = ""

    def _read_whole(self, document: Json) -> None:
        if isinstance(document, list) or document.get("error") or document.get("type") == "error":
            raise from_document(document)
        if "content" not in document:
            raise ProtocolError("it has no content")
        self._read_message(document)

    def _read_event(self, event: Json, name: bytes, data: bytes) -> None:
        kind = event.get("type") or name.decode()
        if kind == "content_block_delta":
            self._read_delta(self._by_index[event.get("index")], event["delta"])
        elif kind == "content_block_start":
            self._open(event.get("index"), loads_exact(data)["content_block"])
        elif kind == "message_start":
            if self._blocks:
                raise ProtocolError("a second message began inside the stream")
            self._read_message(loads_exact(data)["message"])
            self._opening_stop, self.raw_stop = (
                self.raw_stop,
                "",
            )  # it counts only once the message has stopped
        elif kind == "message_delta":
            self._note_stop((event.get("delta") or {}).get("stop_reason"))
            self._read_usage(event.get("usage"))
        elif kind == "message_stop":
            self.raw_stop = self.raw_stop or self._opening_stop
            self.ended = True

    def _read_message(self, message: Json) -> None:
        for index, block in enumerate(message.get("content") or ()):
            self._open(index, block)
        self._note_stop(message.get("stop_reason"))
        self._read_usage(message.get("usage"))

    def _open(self, index: object, start: Json) -> None:
        self._resume_calls()
        known = self._by_index.get(index)
        unused = (
            known
            and not known.draft.fragments
            and known.start.get("input") in (None, {}, start.get("input"))
        )
        if known and unused and known.draft.id == start.get("id") != "":  # the same opening again
            known.start = start
            return
        self._count_part()
        block = self._by_index[index] = _Block(start)
        self._blocks.append(block)
        if block.kind in ("text", "thinking"):
            self._add_words(block, string(start.get(block.kind)))

    def _add_words(self, block: _Block, words: str) -> None:
        block.words.append(words)
        if block.kind in ("text", "thinking"):
            self._show("text" if block.kind == "text" else "reasoning", words)
        else:
            self._grow(len(words))

    def _read_delta(self, block: _Block, delta: Json) -> None:
        kind = delta.get("type")
        if kind == "text_delta":
            if block.kind != "text":
                raise ProtocolError("text was sent to a block that is not text")
            self._add_words(block, string(delta["text"]))
        elif kind == "input_json_delta":
            if block.kind in ("text", "thinking"):
                raise ProtocolError("arguments were sent to a block that is not a call")
            self._resume_calls()
            self._add_arguments(block.draft, delta.get("partial_json"))
        elif kind == "thinking_delta":
            self._add_words(block, string(delta["thinking"]))
        elif kind == "signature_delta":
            block.start["signature"] = string(delta["signature"])
        elif kind == "compaction_delta":
            self._add_words(block, string(delta["content"]))

    def _read_usage(self, usage: Json | None) -> None:
        """Later counts replace earlier ones. This protocol counts cached input apart."""
        counts, usage = self._counts, usage or {}
        by_lifetime = usage.get("cache_creation")
        if isinstance(by_lifetime, dict):
            usage = usage | by_lifetime
        for name, value in usage.items():
            if (number := count(value)) is not None:
                counts[name] = number
        read = counts.get("cache_read_input_tokens", 0)
        written = counts.get("cache_creation_input_tokens", 0)
        for_an_hour = min(written, counts.get("ephemeral_1h_input_tokens", 0))
        inputs = counts["input_tokens"] + read + written if "input_tokens" in counts else None
        tier = tier_of(usage.get("speed")) or tier_of(usage.get("service_tier")) or self.usage.tier
        self.usage = Usage(inputs, counts.get("output_tokens"), read, written, 0, for_an_hour, tier)

    def _parts(self) -> list[Part]:
        parts = [self._part(block) for block in self._blocks]
        return [part for part in parts if not isinstance(part, Text) or part.text]

    def _part(self, block: _Block) -> Part:
        words, draft = fix_surrogates("".join(block.words)), block.draft
        if block.kind == "text":
            return Text(words)
        if block.kind == "thinking":
            return Reasoning(
                words, {"signature": block.start["signature"]} if "signature" in block.start else {}
            )
        if block.kind == "tool_use":
            given = block.start.get("input")
            if not draft.fragments:
                # With no stop reason, a stream's opening {} is only a placeholder.
                self._add_arguments(
                    draft, given if given or self.raw_stop or not self.streamed else None
                )
            elif given and loads(to_text(given)) != loads(draft.arguments(self.quirks)):
                raise ProtocolError("a call's opening arguments differ from its streamed ones")
            return self._call(draft)
        native = loads(to_text(block.start))
        if draft.fragments:
            native["input"] = loads(draft.arguments(self.quirks))
        return Opaque(native | {"content": words} if words else native)
