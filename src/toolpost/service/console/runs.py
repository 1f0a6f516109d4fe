"""Finding a run, reading what happened in it, and cancelling or resuming it."""

from typing import Annotated, get_args

from fastapi import APIRouter, Form, Response

from toolpost.journal.index import search
from toolpost.journal.runs.read import events_of, find_run
from toolpost.machine import resume
from toolpost.machine.state import RunStatus
from toolpost.service.console import view_models
from toolpost.service.console.inbox import TURNS_A_PAGE, PageNumber
from toolpost.service.console.list_params import PAGE_SIZE, QueryParams, tool_choices
from toolpost.service.console.page_request import PostingForm, ReadingPage

router = APIRouter(prefix="/console/runs")


@router.get("")
async def runs(viewer: ReadingPage, params: QueryParams, before: str = "") -> Response:
    if params.pasted_address:
        return viewer.browser.go(params.pasted_address)
    is_whole = True
    if params.needs_index or params.tool:
        is_whole = await viewer.catch_up()
    filters = params.filters(viewer.browser.zone, params.status)
    start = params.start or before or None
    page = await viewer.engine.read(search.runs, viewer.access, filters, start, PAGE_SIZE)
    rows = [
        view_models.run_view(viewer.access, found) for found in page.items if found.run.id != before
    ]
    return viewer.browser.page(
        "runs.html",
        params=params,
        rows=rows,
        later=page.next,
        statuses=get_args(RunStatus),
        tools=tool_choices(viewer, params, ()),
        spans_tenants=viewer.access.tenant is None,
        is_whole=is_whole,
    )


@router.get("/{run_id}")
async def run(viewer: ReadingPage, params: QueryParams, run_id: str) -> Response:
    found = await viewer.engine.read(find_run, viewer.access, run_id)
    journal = await viewer.engine.read(events_of, run_id)
    return viewer.browser.page(
        "run.html",
        subject=run_id,
        params=params,
        run=view_models.run_view(viewer.access, found),
        timeline=view_models.timeline(viewer.access, found, journal),
        turns=await viewer.engine.read(search.count_turns, found),
    )


@router.get("/{run_id}/conversation")
async def conversation(
    viewer: ReadingPage, params: QueryParams, run_id: str, page: PageNumber = 1
) -> Response:
    found = await viewer.engine.read(find_run, viewer.access, run_id)
    turns = await viewer.engine.read(search.turns, found, None, TURNS_A_PAGE, page - 1)
    return viewer.browser.page(
        "conversation.html",
        back=f"/runs/{run_id}{params.query()}",
        turns=[view_models.turn_view(viewer.access, turn) for turn in turns.shown],
        replaced=turns.replaced,
        page=page,
        has_more=page * TURNS_A_PAGE < turns.total,
    )


@router.get("/{run_id}/cancel")
async def ask_to_cancel(viewer: ReadingPage, params: QueryParams, run_id: str) -> Response:
    found = await viewer.engine.read(find_run, viewer.access, run_id)
    view = view_models.run_view(viewer.access, found)
    if "cancel" not in view["actions"]:
        return viewer.browser.go(f"/runs/{run_id}{params.query()}", "already_over", run_id)
    calls = [view_models.call_view(viewer.access, found, call) for call in found.run.open_calls]
    return viewer.browser.page("cancel.html", params=params, run=view, calls=calls)


@router.post("/{run_id}/cancel")
async def cancel(viewer: PostingForm, params: QueryParams, run_id: str) -> Response:
    before = await viewer.engine.read(find_run, viewer.access, run_id)
    after = await viewer.engine.decisions.cancel(viewer.access, run_id)
    cancelled = after.run.cancelled
    is_mine = not before.run.cancelled and cancelled is not None and cancelled.by == viewer.who.id
    return viewer.browser.go(
        f"/runs/{run_id}{params.query()}", "cancel" if is_mine else "already_over", run_id
    )


@router.post("/{run_id}/resume")
async def resume_run(
    viewer: PostingForm, params: QueryParams, run_id: str, head: Annotated[int, Form()]
) -> Response:
    """`head` is the run as it was shown, so that one allowance is not given twice."""
    found = await viewer.engine.read(find_run, viewer.access, run_id)
    state = found.run
    if state.head != head or "resume" not in view_models.run_view(viewer.access, found)["actions"]:
        return viewer.browser.go(f"/runs/{run_id}{params.query()}", "not_resumed", run_id)
    limits = None
    if not resume.reopens(state, None):
        limits = resume.renewed(state, viewer.engine.config.limits)
    owner = viewer.access.as_owner(state.principal)
    await viewer.engine.decisions.reopen_run(viewer.access, run_id, limits, owner)
    return viewer.browser.go(f"/runs/{run_id}{params.query()}", "resume", run_id)
