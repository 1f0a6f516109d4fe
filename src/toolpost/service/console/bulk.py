"""Deciding many calls at once. Each is its own decision, on the version that was shown."""

from typing import Annotated, Literal

from fastapi import APIRouter, Form, Response

from toolpost.basics.errors import ConflictError, ForbiddenError, NotFoundError, UsageError
from toolpost.basics.json_text import Json
from toolpost.journal.index import search
from toolpost.journal.runs.read import find_call
from toolpost.machine.visibility import needs_own_decision
from toolpost.service.console import view_models
from toolpost.service.console.call_forms import Action, decision
from toolpost.service.console.list_params import ListParams, QueryParams
from toolpost.service.console.page_request import PageRequest, PostingForm, ReadingPage

router = APIRouter(prefix="/console/bulk")

_MOST_AT_ONCE = 200

Choice = Literal["approve", "deny", "happened", "not_happened"]
_DECISIONS: dict[Choice, tuple[Action, bool | None]] = {
    "approve": ("approve", None),
    "deny": ("deny", None),
    "happened": ("settle", True),
    "not_happened": ("settle", False),
}


@router.get("")
async def choose(viewer: ReadingPage, params: QueryParams, ticked: bool = False) -> Response:
    return await _page(viewer, params, ticked=ticked, decided=[], missed={})


@router.post("")
async def decide(
    viewer: PostingForm,
    params: QueryParams,
    choice: Annotated[Choice, Form()],
    calls: Annotated[list[str], Form(default_factory=list, max_length=_MOST_AT_ONCE)],
    words: Annotated[str, Form()] = "",
) -> Response:
    """Each of `calls` is an id and a version. One that cannot be decided does not stop the rest."""
    action, happened = _DECISIONS[choice]
    decided: list[Json] = []
    missed: dict[str, Json | None] = {}
    for call_id, _, version in (each.partition(" ") for each in calls):
        shown = None
        try:
            loaded, call = await viewer.engine.read(find_call, viewer.access, call_id)
            shown = view_models.call_view(viewer.access, loaded, call)
            if action != "deny" and needs_own_decision(call):
                raise ConflictError
            after = await decision(viewer, call_id, action, int(version), words.strip(), happened)
            decided.append(view_models.call_view(viewer.access, after, after.run.calls[call_id]))
        except (ConflictError, ForbiddenError, NotFoundError, UsageError, ValueError):
            missed[call_id] = shown
    return await _page(viewer, params, ticked=False, decided=decided, missed=missed)


async def _page(
    viewer: PageRequest,
    params: ListParams,
    ticked: bool,
    decided: list[Json],
    missed: dict[str, Json | None],
) -> Response:
    queue = "in_doubt" if params.queue == "in_doubt" else "waiting"
    is_whole = await viewer.catch_up() if params.needs_index else True
    filters = params.filters(viewer.browser.zone, queue)
    start = params.start or None
    page = await viewer.engine.read(search.pending, viewer.access, filters, start, _MOST_AT_ONCE)
    rows = [view_models.call_view(viewer.access, *found, to_decide=True) for found in page.items]
    return viewer.browser.page(
        "bulk.html",
        params=params,
        queue=queue,
        rows=[row for row in rows if row["needs_me"]],
        later=page.next,
        is_whole=is_whole,
        ticked=ticked,
        decided=decided,
        missed=missed,
    )
