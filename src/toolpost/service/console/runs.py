"""Finding a run, reading what happened in it, and cancelling or resuming it."""

import re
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

_ID = re.compile(r"(run|call)_[0-9a-z]{22}(_\d+_\d+(_[su]\d+)*)?", re.ASCII)


@router.get("")
async def runs(visit: ReadingPage, params: QueryParams, before: str = "") -> Response:
    if pasted := _ID.fullmatch(params.q.strip()):
        return visit.browser.go(f"/{pasted[1]}s/{pasted[0]}")
    is_whole = True
    if params.q or params.tool:
        is_whole = await visit.catch_up()
    filters = params.filters(visit.browser.zone, params.status)
    start = params.start or before or None
    page = await visit.engine.read(search.runs, visit.access, filters, start, PAGE_SIZE)
    rows = [
        view_models.run_view(visit.access, found) for found in page.items if found.run.id != before
    ]
    return visit.browser.page(
        "runs.html",
        params=params,
        rows=rows,
        later=page.next,
        statuses=get_args(RunStatus),
        tools=tool_choices(visit, params, ()),
        spans_tenants=visit.access.tenant is None,
        is_whole=is_whole,
    )


@router.get("/{run_id}")
async def run(visit: ReadingPage, run_id: str) -> Response:
    found = await visit.engine.read(find_run, visit.access, run_id)
    journal = await visit.engine.read(events_of, run_id)
    return visit.browser.page(
        "run.html",
        subject=run_id,
        run=view_models.run_view(visit.access, found),
        timeline=view_models.timeline(visit.access, found, journal),
        turns=await visit.engine.read(search.count_turns, found),
    )


@router.get("/{run_id}/conversation")
async def conversation(visit: ReadingPage, run_id: str, page: PageNumber = 1) -> Response:
    found = await visit.engine.read(find_run, visit.access, run_id)
    turns, count = await visit.engine.read(search.turns, found, None, TURNS_A_PAGE, page - 1)
    return visit.browser.page(
        "conversation.html",
        back=f"/runs/{run_id}",
        turns=[view_models.turn_view(visit.access, turn) for turn in turns],
        page=page,
        has_more=page * TURNS_A_PAGE < count,
    )


@router.get("/{run_id}/cancel")
async def ask_to_cancel(visit: ReadingPage, run_id: str) -> Response:
    found = await visit.engine.read(find_run, visit.access, run_id)
    view = view_models.run_view(visit.access, found)
    if "cancel" not in view["actions"]:
        return visit.browser.go(f"/runs/{run_id}", "already_over", run_id)
    calls = [view_models.call_view(visit.access, found, call) for call in found.run.open_calls]
    return visit.browser.page("cancel.html", run=view, calls=calls)


@router.post("/{run_id}/cancel")
async def cancel(visit: PostingForm, run_id: str) -> Response:
    before = await visit.engine.read(find_run, visit.access, run_id)
    after = await visit.engine.decisions.cancel(visit.access, run_id)
    cancelled = after.run.cancelled
    is_mine = not before.run.cancelled and cancelled is not None and cancelled.by == visit.who.id
    return visit.browser.go(f"/runs/{run_id}", "cancel" if is_mine else "already_over", run_id)


@router.post("/{run_id}/resume")
async def resume_run(visit: PostingForm, run_id: str, head: Annotated[int, Form()]) -> Response:
    """`head` is the run as it was shown, so that one allowance is not given twice."""
    found = await visit.engine.read(find_run, visit.access, run_id)
    state = found.run
    if state.head != head or "resume" not in view_models.run_view(visit.access, found)["actions"]:
        return visit.browser.go(f"/runs/{run_id}", "not_resumed", run_id)
    limits = None
    if not resume.reopens(state, None):
        limits = resume.renewed(state, visit.engine.config.limits)
    owner = visit.access.as_owner(state.principal)
    await visit.engine.decisions.reopen_run(visit.access, run_id, limits, owner)
    return visit.browser.go(f"/runs/{run_id}", "resume", run_id)
