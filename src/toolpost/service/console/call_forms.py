"""What the buttons of a call's page do. Each answers with what really became of the decision."""

from collections.abc import Awaitable
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import APIRouter, Form, Response

from toolpost.basics.errors import ConflictError, UsageError
from toolpost.journal.runs.read import find_call
from toolpost.machine import visibility
from toolpost.machine.calls.transitions import CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.service.console.inbox import call_page
from toolpost.service.console.list_params import QueryParams
from toolpost.service.console.page_request import PageRequest, PostingForm, ReadingPage
from toolpost.service.dependencies import TheService

router = APIRouter(prefix="/console/calls/{call_id}")

Action = Literal["approve", "deny", "settle", "complete", "release", "undo"]


@router.get("/release")
async def ask_to_release(viewer: ReadingPage, params: QueryParams, call_id: str) -> Response:
    return await call_page(viewer, params, call_id, "release.html")


@router.get("/undo")
async def ask_to_undo(viewer: ReadingPage, params: QueryParams, call_id: str) -> Response:
    return await call_page(viewer, params, call_id, "undo.html")


@router.post("/reopen")
async def ask_again(
    viewer: PostingForm, service: TheService, params: QueryParams, call_id: str
) -> Response:
    try:
        loaded = await service.runner.drive_to_rest(viewer.engine.reopen(viewer.access, call_id))
    except (ConflictError, UsageError) as error:
        problem = {"kind": "unusable", "action": "reopen", "detail": str(error), "words": ""}
        return await call_page(viewer, params, call_id, status=409, problem=problem)
    run, call = loaded.run, loaded.run.first_call
    is_in_reach = visibility.sees(viewer.access, run, call)
    return viewer.browser.go(f"/calls/{call.id if is_in_reach else quote(call_id)}")


@router.get("/{action}")
async def reopened(
    viewer: ReadingPage, params: QueryParams, call_id: str, action: Action | Literal["reopen"]
) -> Response:
    """A refused decision leaves its address in the browser."""
    return viewer.browser.go(f"/calls/{quote(call_id)}{params.query()}")


@router.post("/{action}")
async def decide(
    viewer: PostingForm,
    params: QueryParams,
    call_id: str,
    action: Action,
    version: Annotated[int | None, Form()] = None,
    words: Annotated[str, Form()] = "",
    happened: Annotated[bool | None, Form()] = None,
    chat: Annotated[str, Form()] = "",
) -> Response:
    _, before = await viewer.engine.read(find_call, viewer.access, call_id)
    try:
        after = await decision(viewer, call_id, action, version, words.strip(), happened)
    except ConflictError:
        problem = {"kind": "conflict", "action": action, "version": version, "words": words}
        return await call_page(viewer, params, call_id, status=409, problem=problem)
    except UsageError as error:
        problem = {"kind": "unusable", "action": action, "detail": str(error), "words": words}
        return await call_page(viewer, params, call_id, status=422, problem=problem)
    is_news = _acts_on(before) != _acts_on(after.run.calls[call_id])
    receipt = action if is_news else "repeated" if action in ("approve", "deny") else "known"
    if chat:
        return viewer.browser.go(f"/chat/{quote(chat)}", receipt, "chat")
    return viewer.browser.go(f"/calls/{call_id}{params.query()}", receipt, call_id)


def decision(
    viewer: PageRequest,
    call_id: str,
    action: Action,
    version: int | None,
    words: str,
    happened: bool | None,
) -> Awaitable[LoadedRun]:
    decisions, access = viewer.engine.decisions, viewer.access
    if action == "approve":
        return decisions.approve(access, call_id, version=version, reason=words)
    if action == "deny":
        return decisions.deny(access, call_id, words, version)
    if action == "release":
        return decisions.release(access, call_id, words)
    if action == "undo":
        return decisions.undo(access, call_id, words)
    if happened is None:
        raise UsageError("Say whether it happened.")
    if action == "settle":
        return decisions.settle(access, call_id, happened, words or None, version)
    if happened:
        return decisions.complete(access, call_id, words or None, is_tools_own=False)
    return decisions.complete(access, call_id, error=words or "It did not happen.")


def _acts_on(call: CallState) -> tuple[object, ...]:
    """The engine lets a person repeat a decision in silence, and then none of these changes."""
    return (
        call.votes,
        call.settlement,
        call.completion,
        call.release,
        call.undo_request,
        call.flagged,
        call.was_cleared,
    )
