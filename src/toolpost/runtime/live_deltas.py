"""What a run says as it happens, masked, for those who follow it from elsewhere.

Live deltas are a preview. Any of them may be lost, and the journal then gives the whole reply.
"""

import asyncio
import logging
from collections.abc import Callable
from typing import Literal

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from toolpost.basics.errors import StoreError
from toolpost.basics.json_text import fix_surrogates
from toolpost.basics.redact import Masker, StreamMasker
from toolpost.journal.database import pubsub
from toolpost.journal.database.base import Database
from toolpost.machine.history.conversation import LoadedRun
from toolpost.runtime.engine import Engine
from toolpost.runtime.results import Delta

_LONGEST_TEXT = 1200  # characters of one delta, which fit a NOTIFY however JSON escapes them
_BATCH_SECONDS = 0.03
_MOST_UNSENT = 10_000

logger = logging.getLogger("toolpost")


class LiveDelta(Struct, frozen=True, omit_defaults=True):
    """`moved` says that the run's journal has grown, and `rested` that its driver has let go."""

    run_id: str
    kind: Literal["text", "reasoning", "progress", "moved", "rested"]
    text: str = ""
    request: int = 0  # the number of the model request that is being answered
    offset: int = 0  # how many characters of that reply, of both kinds, came before
    call_id: str = ""

    @property
    def is_of_reply(self) -> bool:
        return self.kind in ("text", "reasoning")

    @property
    def end(self) -> int:
        return self.offset + len(self.text)


decode = msgspec.json.Decoder(LiveDelta).decode


def with_secrets(secrets: Masker, loaded: LoadedRun) -> Masker:
    """Masks the agent's secrets, and the conversation's sensitive values."""
    return Masker(secrets.spellings, loaded.masker.sensitive)


class _Reply:
    """One reply on its way out. An ending that could begin a masked value is held back."""

    def __init__(self, run_id: str, request: int, masker: Masker) -> None:
        self.request = request
        self._run_id = run_id
        self._offset = 0
        self._text = StreamMasker(masker)
        self._reasoning = StreamMasker(masker)

    def add_reasoning(self, text: str) -> list[LiveDelta]:
        return self._deltas("reasoning", self._reasoning.feed(text))

    def add_text(self, text: str) -> list[LiveDelta]:
        reasoning = self._deltas("reasoning", self._reasoning.flush())
        return reasoning + self._deltas("text", self._text.feed(text))

    def _deltas(self, kind: Literal["text", "reasoning"], text: str) -> list[LiveDelta]:
        deltas = []
        for start in range(0, len(text), _LONGEST_TEXT):
            piece = fix_surrogates(text[start : start + _LONGEST_TEXT])
            deltas.append(LiveDelta(self._run_id, kind, piece, self.request, self._offset))
            self._offset += len(piece)
        return deltas


class Broadcast:
    """Publishes the live deltas of every run that an engine advances."""

    def __init__(self, engine: Engine, publish: Callable[[LiveDelta], None]) -> None:
        self._config = engine.config
        self._publish = publish
        self._replies: dict[str, _Reply] = {}
        engine.followers.append(self)

    def watch(self, loaded: LoadedRun, delta: Delta) -> None:
        for each in self._live_deltas(loaded, delta):
            self._publish(each)

    def moved(self, run_id: str) -> None:
        self._publish(LiveDelta(run_id, "moved"))

    def rested(self, run_id: str) -> None:
        self._replies.pop(run_id, None)
        self._publish(LiveDelta(run_id, "rested"))

    def _live_deltas(self, loaded: LoadedRun, delta: Delta) -> list[LiveDelta]:
        if delta.kind == "text":
            return self._reply(loaded).add_text(delta.text)
        if delta.kind == "reasoning":
            return self._reply(loaded).add_reasoning(delta.text)
        if delta.kind == "progress" and delta.call:
            text = delta.text[:_LONGEST_TEXT]
            return [LiveDelta(delta.run_id, "progress", text, call_id=delta.call.id)]
        return [LiveDelta(delta.run_id, "moved")]

    def _reply(self, loaded: LoadedRun) -> _Reply:
        run = loaded.run
        request = len(run.requests) - 1
        reply = self._replies.get(run.id)
        if reply is None or reply.request != request:
            masker = with_secrets(self._config.masker(), loaded)
            reply = self._replies[run.id] = _Reply(run.id, request, masker)
        return reply


class Relay:
    """Sends a worker's live deltas to the services, with one statement for all of its runs."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unsent: dict[str, list[LiveDelta]] = {}
        self._sending: asyncio.Task[None] | None = None

    def publish(self, delta: LiveDelta) -> None:
        unsent = self._unsent.setdefault(delta.run_id, [])
        if unsent and _continues(unsent[-1], delta):
            unsent[-1] = replace(unsent[-1], text=unsent[-1].text + delta.text)
        elif len(unsent) < _MOST_UNSENT:
            unsent.append(delta)
        if self._sending is None or self._sending.done():
            self._sending = asyncio.create_task(self._send())

    async def _send(self) -> None:
        while self._unsent:
            unsent, self._unsent = self._unsent, {}
            deltas = [delta for of_run in unsent.values() for delta in of_run]
            await self._send_batch([msgspec.json.encode(delta).decode() for delta in deltas])
            await asyncio.sleep(_BATCH_SECONDS)

    async def _send_batch(self, messages: list[str]) -> None:
        try:
            await self._database.read(lambda transaction: pubsub.send(transaction, messages))
        except StoreError as error:
            logger.info("Some live deltas were not sent. %s", error)


def _continues(first: LiveDelta, second: LiveDelta) -> bool:
    is_next = (first.kind, first.request, first.end) == (second.kind, second.request, second.offset)
    return first.is_of_reply and is_next and len(first.text + second.text) <= _LONGEST_TEXT
