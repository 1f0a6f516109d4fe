"""The queues, beside one call's own page."""

from dataclasses import replace
from decimal import Decimal
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from toolpost.basics.errors import NotFoundError
from toolpost.basics.json_text import Json
from toolpost.basics.money import format_amount
from toolpost.journal.claims import quotas
from toolpost.journal.database.base import Transaction
from toolpost.journal.index import search
from toolpost.journal.reports.listings import FoundCall
from toolpost.journal.reports.pagination import Page
from toolpost.journal.runs.read import events_of, find_call
from toolpost.machine import visibility
from toolpost.machine.access import Access
from toolpost.machine.calls.quotas import subject_of
from toolpost.machine.calls.transitions import PENDING, CallState
from toolpost.machine.history.conversation import LoadedRun
from toolpost.service.console import view_models
from toolpost.service.console.list_params import PAGE_SIZE, ListParams, QueryParams, tool_choices
from toolpost.service.console.page_request import PageRequest, ReadingPage

router = APIRouter(prefix="/console")

QUEUES = (*PENDING, "expired", "decided", "past")
TURNS_A_PAGE = 50

_RECENT_TURNS = 4

PageNumber = Annotated[int, Query(ge=1, le=10**6)]


@router.get("")
async def inbox(viewer: ReadingPage, params: QueryParams) -> Response:
    if params.pasted_address:
        return viewer.browser.go(params.pasted_address)
    return viewer.browser.page("inbox.html", **await _listing(viewer, params, None))


@router.get("/calls/{call_id}")
async def call(viewer: ReadingPage, params: QueryParams, call_id: str) -> Response:
    return await call_page(viewer, params, call_id)


@router.get("/calls/{call_id}/conversation")
async def conversation(viewer: ReadingPage, call_id: str, page: PageNumber = 1) -> Response:
    found, call = await viewer.engine.read(find_call, viewer.access, call_id)
    turns, count = await viewer.engine.read(
        _turns, viewer.access, found, call, TURNS_A_PAGE, page - 1
    )
    return viewer.browser.page(
        "conversation.html",
        back=f"/calls/{call.id}",
        turns=turns,
        replaced=(),
        page=page,
        has_more=page * TURNS_A_PAGE < count,
    )


async def call_page(
    viewer: PageRequest,
    params: ListParams,
    call_id: str,
    template: str = "call.html",
    status: int = 200,
    **values: Any,
) -> Response:
    found = await viewer.engine.read(find_call, viewer.access, call_id)
    details = await viewer.engine.read(_details, viewer.access, *found)
    listing = await _listing(viewer, params, found)
    values = {"problem": None} | details | listing | values
    return viewer.browser.page(template, status, subject=call_id, **values)


# The list


async def _listing(viewer: PageRequest, params: ListParams, current: FoundCall | None) -> Json:
    is_listed = current is not None and params.queue in QUEUES
    if params.queue not in QUEUES:
        is_listed = current is not None and current[1].status in PENDING
        queue = current[1].status if current and is_listed else "waiting"
        params = replace(params, queue=queue)
    is_whole = True
    if params.needs_index or params.queue == "decided":
        is_whole = await viewer.catch_up()
    page = await _read_queue(viewer, params)
    if params.start and not page.items and not current:  # all from there on have been decided
        params = replace(params, start="")
        page = await _read_queue(viewer, params)
    if current and is_listed and params.queue in PENDING:
        if page.next and page.items and _place(current) > _place(page.items[-1]):
            params = replace(params, start=current[1].id)
            page = await _read_queue(viewer, params)
        page = _keeping(page, current)

    rows = [view_models.call_view(viewer.access, *found) for found in page.items]
    return {
        "params": params,
        "rows": rows,
        "later": page.next,
        "next": _next_address(params, rows, page.next, current and current[1].id),
        "lengths": await viewer.engine.read(search.queue_lengths, viewer.access),
        "many": search.MANY,
        "tools": tool_choices(viewer, params, [row["tool"] for row in rows]),
        "spans_tenants": viewer.access.tenant is None,
        "is_whole": is_whole,
    }


async def _read_queue(viewer: PageRequest, params: ListParams) -> Page[FoundCall]:
    query, status = search.pending, params.queue
    if params.queue not in PENDING:
        query = search.decided if params.queue == "decided" else search.past
        status = params.queue if params.queue == "expired" else ""
    filters = params.filters(viewer.browser.zone, status)
    return await viewer.engine.read(query, viewer.access, filters, params.start or None, PAGE_SIZE)


def _place(found: FoundCall) -> tuple[float, str]:
    return found[1].asked, found[1].id


def _keeping(page: Page[FoundCall], current: FoundCall) -> Page[FoundCall]:
    """A call that was just decided keeps its row for as long as it is open."""
    others = [found for found in page.items if found[1].id != current[1].id]
    return Page(sorted([*others, current], key=_place), page.next)


def _next_address(
    params: ListParams, rows: list[Json], later: str | None, current: str | None
) -> str:
    """The next call that needs this person: below this one, on the next page, or above."""
    ids = [row["id"] for row in rows]
    place = ids.index(current) + 1 if current in ids else 0
    for row in rows[place:]:
        if row["needs_me"] or params.queue not in PENDING:
            return f"/calls/{row['id']}{params.query()}"
    if later:
        return f"/calls/{later}{params.query(start=later)}"
    return params.query(start="")


# The call


def _details(transaction: Transaction, access: Access, loaded: LoadedRun, call: CallState) -> Json:
    run = loaded.run
    turns, count = _turns(transaction, access, loaded, call, _RECENT_TURNS, None)
    return {
        "call": view_models.call_view(access, loaded, call, to_decide=True),
        "description": call.offer.spec.description if call.offer else "",
        "history": view_models.history(access, loaded, call, events_of(transaction, run.id)),
        "original": _original(transaction, access, call),
        "quotas": _quota_use(transaction, access, loaded, call),
        "turns": turns,
        "earlier_turns": count - len(turns),
    }


def _turns(
    transaction: Transaction,
    access: Access,
    loaded: LoadedRun,
    call: CallState,
    size: int,
    page: int | None,
) -> tuple[list[Json], int]:
    """An approver reads what led to a call that is pending, or that they had a part in."""
    run = loaded.run
    acts = (*call.votes, call.edit, call.settlement, call.completion, call.release)
    acted = [act.by for act in acts if act]
    had_part = access.person is not None and access.person.id in acted
    if not (view_models.sees_run(access, run) or call.status in PENDING or had_part):
        return [], 0
    turns = search.turns(transaction, loaded, run.id, size, page)
    views = [
        view_models.turn_view(access, turn, call if turn.run.id == run.id else None)
        for turn in turns.shown
    ]
    return views, turns.total


def _original(transaction: Transaction, access: Access, call: CallState) -> Json | None:
    """The call that this one repeats, if this person may see it."""
    if call.repeat_of is None:
        return None
    try:
        return view_models.call_view(access, *find_call(transaction, access, call.repeat_of))
    except NotFoundError:
        return None


def _quota_use(
    transaction: Transaction, access: Access, loaded: LoadedRun, call: CallState
) -> list[Json]:
    """Whoever asked is shown their own totals, and not those that they share with others."""
    run = loaded.run
    if call.status != "waiting" or call.hold is None:
        return []
    own = (subject_of(run, "principal"), subject_of(run, "conversation"))
    uses = []
    for draw in call.hold.draws:
        if draw.subject in own or visibility.is_staff(access, run):
            used = quotas.used_by(transaction, run, draw, transaction.now())
            whole = max(draw.limit, used + draw.amount) or Decimal(1)
            uses.append(
                {
                    "name": draw.name,
                    "window": draw.window,
                    "used": format_amount(used),
                    "amount": format_amount(draw.amount),
                    "limit": format_amount(draw.limit),
                    "is_over": used + draw.amount > draw.limit,
                    "used_share": float(used / whole) * 100,
                    "amount_share": float(draw.amount / whole) * 100,
                }
            )
    return uses
