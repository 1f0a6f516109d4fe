"""The routes of chat clients, and of a page that shows a person their conversations."""

from collections.abc import AsyncIterator, Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field

from toolpost.basics.errors import NotFoundError
from toolpost.basics.json_text import Json, dumps
from toolpost.journal.runs import conversations
from toolpost.machine import visibility
from toolpost.machine.state import RunStatus
from toolpost.service import schemas
from toolpost.service.bodies import StrictRoute, check_content_type, reply
from toolpost.service.chat import ag_ui, ai_sdk, streams
from toolpost.service.chat.requests import parse
from toolpost.service.chat.turns import Accepted, Chat, own_access
from toolpost.service.dependencies import PageSize, TheEngine, TheService, Who

MAX_BODY_BYTES = 16 * 2**20  # clients send the whole history each time

router = APIRouter(tags=["chat"], route_class=StrictRoute)

RunId = Annotated[str | None, Query(pattern=r"^run_[0-9a-z]{1,60}$")]


class ListedConversation(BaseModel):
    id: str
    title: str
    status: RunStatus = Field(description="Of its latest turn.")
    latest: str = Field(description="The run of its latest turn.")
    updated: str


class ConversationPage(BaseModel):
    conversations: list[ListedConversation]
    next: str | None = Field(description="Pass it as `before` for the next page.")


class TurnRecord(schemas.Run):
    message_id: str


class TurnPage(BaseModel):
    id: str
    turns: list[TurnRecord]
    next: str | None = Field(description="Pass it as `until` for the turns before these.")


def is_chat_turn(path: str) -> bool:
    return path.endswith(("/ag-ui", "/ai-sdk"))


async def _chat(service: TheService, who: Who, conversation_id: str) -> Chat:
    return Chat(service, who, conversation_id)


TheChat = Annotated[Chat, Depends(_chat)]


def _stream(frames: AsyncIterator[bytes], headers: Mapping[str, str]) -> Response:
    unbuffered = {"x-accel-buffering": "no", **headers}
    return StreamingResponse(frames, media_type="text/event-stream", headers=unbuffered)


def _json_body(description: str) -> dict[str, Any]:
    """The body is read only once its sender is known, so FastAPI cannot describe it."""
    content = {"application/json": {"schema": {"type": "object"}}}
    return {"requestBody": {"required": True, "description": description, "content": content}}


@router.post("/ag-ui", response_class=StreamingResponse, openapi_extra=_json_body("RunAgentInput"))
async def ag_ui_turn(service: TheService, who: Who, request: Request) -> Response:
    """One turn for an AG-UI client. With no new message and no decision, it attaches."""
    check_content_type(request)
    body = parse(await request.body(), ag_ui.Request, "an AG-UI request")
    ask = body.ask()
    chat = Chat(service, who, ask.conversation)
    return _stream(streams.for_ag_ui(chat, body, await chat.accept(ask)), {})


@router.post(
    "/ai-sdk", response_class=StreamingResponse, openapi_extra=_json_body("What useChat sends")
)
async def ai_sdk_turn(service: TheService, who: Who, request: Request) -> Response:
    """One turn for a client of the Vercel AI SDK."""
    check_content_type(request)
    body = parse(await request.body(), ai_sdk.Request, "an AI SDK request")
    ask = body.ask()
    chat = Chat(service, who, ask.conversation)
    accepted = await chat.accept(ask)
    return _stream(streams.for_ai_sdk(chat, body.calls_shown(), accepted), ai_sdk.HEADERS)


@router.get("/ai-sdk/{conversation_id:path}/stream", response_class=StreamingResponse)
async def ai_sdk_attach(chat: TheChat) -> Response:
    """The running turn from its start, for `resumeStream`. 204 means that none is running."""
    turn = await streams.running_turn(chat)
    if turn is None:
        return Response(status_code=204)
    return _stream(streams.for_ai_sdk(chat, set(), Accepted.of(turn)), ai_sdk.HEADERS)


@router.get("/ai-sdk/{conversation_id:path}/messages")
async def ai_sdk_messages(chat: TheChat, until: RunId = None, limit: PageSize = 200) -> Response:
    """The history for `useChat`. While `running`, the reply is left for `resumeStream` to bring."""
    running = await streams.running_turn(chat)
    try:
        turns = await chat.turns(until, limit)
    except NotFoundError:  # a page asks before its first message too
        turns = []
    untold = running.run.id if running else None
    messages = streams.history(chat, turns, ai_sdk.messages_of, untold)
    body = {"messages": messages, "running": running is not None, "next": _earlier(turns)}
    return Response(dumps(body), media_type="application/json")


@router.post("/ag-ui/{conversation_id:path}/stop", response_model=schemas.Run)
@router.post("/ai-sdk/{conversation_id:path}/stop", response_model=schemas.Run)
async def stop_turn(chat: TheChat) -> Response:
    """Cancel the current turn. Closing a stream does not."""
    return reply(schemas.Run, visibility.run_for(chat.access, await chat.stop()))


@router.get("/conversations", response_model=ConversationPage)
async def list_conversations(
    engine: TheEngine, who: Who, before: RunId = None, limit: PageSize = 50
) -> Json:
    """The caller's own conversations, the most recent first."""
    access = own_access(who, engine.config.name)
    rows = await engine.read(conversations.listing, access, before, limit + 1)
    next = rows[limit - 1]["latest"] if len(rows) > limit else None
    return {"conversations": rows[:limit], "next": next}


@router.get("/conversations/{conversation_id:path}", response_model=TurnPage)
async def get_conversation(
    chat: TheChat, conversation_id: str, until: RunId = None, limit: PageSize = 50
) -> Response:
    """The latest turns of one of the caller's own conversations, oldest first."""
    turns = await chat.turns(until, limit)
    records = [
        chat.secrets.deep(visibility.run_for(chat.access, conversation))
        | {"message_id": message_id}
        for message_id, conversation in turns
    ]
    return reply(TurnPage, {"id": conversation_id, "turns": records, "next": _earlier(turns)})


def _earlier(turns: list[conversations.Turn]) -> str | None:
    after = turns[0].loaded.run.opened.after if turns else None
    return after[0] if after else None
