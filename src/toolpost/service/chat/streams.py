"""The response to a chat request, in each protocol."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing

from toolpost.basics.errors import StoreError, ToolpostError
from toolpost.basics.json_text import Json
from toolpost.journal.runs.conversations import Turn
from toolpost.machine import views
from toolpost.machine.history.conversation import LoadedRun
from toolpost.protocols import sse
from toolpost.service.chat import ag_ui, ai_sdk
from toolpost.service.chat.items import Item, reply_id
from toolpost.service.chat.turns import Accepted, Chat
from toolpost.service.errors import store_failure
from toolpost.service.event_stream import KEEP_ALIVE, is_resting

SNAPSHOT_TURNS = 200  # the latest of a thread. /conversations pages through the rest.

_QUIET_SECONDS = 15

MessagesOf = Callable[[str, str, Sequence[Item]], Sequence[Json]]


def history(
    chat: Chat, turns: Iterable[Turn], messages_of: MessagesOf, untold: str | None
) -> list[Json]:
    """The reply of the run `untold` is left out, since a stream will bring it."""
    messages: list[Json] = []
    for message_id, loaded in turns:
        run = loaded.run
        items: list[Item] = []
        if run.id != untold:
            items = chat.narrator().whole(loaded)
        prompt = views.text_of(loaded, run.prompt.text) or ""
        messages += messages_of(message_id, prompt, items)
    return messages


async def for_ag_ui(chat: Chat, request: ag_ui.Request, accepted: Accepted) -> AsyncIterator[bytes]:
    """A request with no message and no decision attaches to the conversation as it stands."""
    writer = ag_ui.Writer(request)

    async def snapshot(untold: str | None = None) -> bytes:
        messages = history(chat, await chat.turns(limit=SNAPSHOT_TURNS), ag_ui.messages_of, untold)
        return sse.frame(writer.snapshot(messages))

    yield sse.frame(writer.start())
    try:
        for each in accepted.decided:
            async for frames in _told(chat, writer.write, each.loaded, each.request):
                yield frames
        turn = None
        if accepted.turn:
            turn = await asyncio.shield(accepted.turn)
        elif not accepted.decided and (turn := await chat.current_turn()):
            yield await snapshot(untold=turn.run.id)
            writer.ask_again(await chat.open_questions(besides=turn.run.id))
        if turn:
            async for frames in _told(chat, writer.write, turn):
                yield frames
        if writer.is_stale:
            yield await snapshot()
        yield sse.frame(writer.finish())
    except ToolpostError as error:
        yield _frames(writer.fail(_problem(error)))


async def for_ai_sdk(chat: Chat, shown: set[str], accepted: Accepted) -> AsyncIterator[bytes]:
    """A response is one message, so it tells the new turn, or else the one that is continued.

    `shown` has the calls of the message that is continued.
    """
    writer = ai_sdk.Writer(shown)
    try:
        if accepted.turn:
            while not (await asyncio.wait([accepted.turn], timeout=_QUIET_SECONDS))[0]:
                yield KEEP_ALIVE
            turn = accepted.turn.result()
            yield sse.frame(writer.start(turn.run.id))
            async for frames in _told(chat, writer.write, turn):
                yield frames
        else:
            yield sse.frame(writer.start(None))
        for each in accepted.decided:
            if shown & each.loaded.run.calls.keys():
                writer.resume(reply_id(each.loaded.run.id, each.request))
                async for frames in _told(chat, writer.write, each.loaded, each.request):
                    yield frames
        yield _frames(writer.finish())
    except ToolpostError as error:
        yield _frames(writer.fail(_problem(error)))
    yield ai_sdk.DONE


async def running_turn(chat: Chat) -> LoadedRun | None:
    turn = await chat.current_turn()
    return None if turn is None or is_resting(turn.run) else turn


async def _told(
    chat: Chat, write: Callable[[Item], Iterable[Json]], turn: LoadedRun, heard_until: int = -1
) -> AsyncIterator[bytes]:
    async with aclosing(chat.narrate(turn.run.id, heard_until)) as items:
        async for item in items:
            if frames := (KEEP_ALIVE if item is None else _frames(write(item))):
                yield frames


def _frames(events: Iterable[Json]) -> bytes:
    return b"".join(map(sse.frame, events))


def _problem(error: ToolpostError) -> str:
    if isinstance(error, StoreError):
        return store_failure(error)
    return str(error)
