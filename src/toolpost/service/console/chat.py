"""Talking to the agent, with approvals in the conversation."""

import secrets
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Form, Response

from toolpost.basics.errors import ConflictError
from toolpost.basics.json_text import digest
from toolpost.journal.runs import conversations
from toolpost.journal.runs.create import CrowdedError
from toolpost.machine.access import Access
from toolpost.machine.state import RunState
from toolpost.runtime.new_runs import RunOptions, new_run
from toolpost.service.console import view_models
from toolpost.service.console.page_request import PageRequest, PostingForm, ReadingPage
from toolpost.service.dependencies import Service, TheService
from toolpost.service.schemas import MAX_PROMPT_LENGTH

router = APIRouter(prefix="/console/chat")

_CHATS_LISTED = 30
_TURNS_SHOWN = 20


@router.get("")
async def new_chat(viewer: ReadingPage) -> Response:
    """It has its name from the start, so that its draft survives a reload."""
    return viewer.browser.go(f"/chat/chat-{secrets.token_hex(8)}")


@router.get("/{name:path}")
async def chat(viewer: ReadingPage, service: TheService, name: str, before: str = "") -> Response:
    """`before` pages the list of chats."""
    return await _page(viewer, service, name, before=before)


@router.post("/{name:path}")
async def say(
    viewer: PostingForm,
    service: TheService,
    name: str,
    key: Annotated[str, Form(max_length=64)],
    message: Annotated[str, Form()] = "",
) -> Response:
    """`key` is the form's own, so that a message which is sent twice is one turn."""
    if text := message.replace("\r\n", "\n").strip():
        if len(text) > MAX_PROMPT_LENGTH:
            return await _page(viewer, service, name, "long", text)
        options = RunOptions(principal=viewer.who, conversation=name, key=digest(key, text))
        new = new_run(viewer.engine.config, text, options)
        try:
            await viewer.engine.submit(new, service.most_unfinished)
        except CrowdedError:
            return await _page(viewer, service, name, "crowded", text)
        except ConflictError:
            return await _page(viewer, service, name, "busy", text)
    return viewer.browser.go(f"/chat/{quote(name)}")


async def _page(
    viewer: PageRequest,
    service: Service,
    name: str,
    problem: str | None = None,
    unsent: str = "",
    before: str = "",
) -> Response:
    engine = viewer.engine
    own = Access.of_owner(viewer.who).within(engine.config.name)
    turns = []
    if await engine.read(conversations.named, own, name):
        turns = await engine.read(conversations.turns, own, name, limit=_TURNS_SHOWN)
    chats = await engine.read(conversations.listing, own, before or None, _CHATS_LISTED + 1)
    await service.feed.start()
    return viewer.browser.page(
        "chat.html",
        409 if problem else 200,
        subject="chat",
        name=name,
        turns=[
            view_models.turn_view(viewer.access, turn.loaded, to_decide=True)
            | {"writing": _being_written(service, turn.loaded.run)}
            for turn in turns
        ],
        has_earlier=bool(turns and turns[0].loaded.run.opened.after),
        chats=chats[:_CHATS_LISTED],
        before=before,
        older=chats[_CHATS_LISTED - 1]["latest"] if len(chats) > _CHATS_LISTED else None,
        key=secrets.token_hex(16),
        problem=problem,
        unsent=unsent,
    )


def _being_written(service: Service, run: RunState) -> str:
    """The reply so far, which its driver has already masked."""
    if run.status != "running" or not run.requests or run.requests[-1].finished is not None:
        return ""
    with service.feed.subscribe(run.id) as subscription:
        deltas = list(subscription.deltas)
    latest = len(run.requests) - 1
    return "".join(each.text for each in deltas if each.kind == "text" and each.request == latest)
