"""Starting, reading, resuming and cancelling runs."""

from datetime import datetime
from typing import Annotated

from fastapi import APIRouter, Header, HTTPException, Response
from fastapi.responses import StreamingResponse
from msgspec.structs import replace

from toolpost.journal.reports import listings
from toolpost.journal.reports.periods import seconds_of
from toolpost.journal.runs.read import find_run
from toolpost.machine import visibility
from toolpost.machine.access import Access, label_from
from toolpost.machine.history.conversation import LoadedRun
from toolpost.machine.state import RunStatus
from toolpost.runtime.new_runs import RunOptions, new_run
from toolpost.service import schemas
from toolpost.service.bodies import StrictRoute, reply
from toolpost.service.dependencies import (
    CallerAccess,
    IdempotencyKey,
    InTenant,
    PageSize,
    TheEngine,
    TheService,
    Who,
)
from toolpost.service.event_stream import event_frames

router = APIRouter(route_class=StrictRoute)

_RECONCILE_WAIT_SECONDS = 10


def _shown(access: Access, loaded: LoadedRun, status: int = 200) -> Response:
    return reply(schemas.Run, visibility.run_for(access, loaded), status)


@router.post("/runs", status_code=202, response_model=schemas.Run)
async def start_run(
    service: TheService,
    who: Who,
    access: CallerAccess,
    body: schemas.NewRun,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Accept a run. It advances in the background."""
    engine = service.engine
    if body.after is not None:
        await engine.read(find_run, access, body.after)
    options = RunOptions(
        principal=who, after=body.after, conversation=body.conversation, key=idempotency_key or None
    )
    new = new_run(engine.config, body.prompt, options | {"labels": body.labels})
    return _shown(access, await engine.submit(new, service.most_unfinished), 202)


@router.get("/runs", response_model=schemas.RunPage)
async def list_runs(
    engine: TheEngine,
    access: InTenant,
    status: RunStatus | None = None,
    principal: str | None = None,
    since: datetime | None = None,
    label: str | None = None,
    before: str | None = None,
    limit: PageSize = 50,
) -> Response:
    """Newest first. A `since` with no offset is in UTC."""
    rows = await engine.read(
        listings.runs,
        access,
        status=status,
        principal=principal,
        since=seconds_of(since),
        label=label_from(label),
        before=before,
        limit=limit + 1,
    )
    last = rows[limit - 1]["id"] if len(rows) > limit else None
    return reply(schemas.RunPage, {"runs": rows[:limit], "next": last})


@router.get("/runs/{run_id}", response_model=schemas.Run)
async def get_run(engine: TheEngine, access: CallerAccess, run_id: str) -> Response:
    return _shown(access, await engine.read(find_run, access, run_id))


@router.get("/runs/{run_id}/events", response_class=StreamingResponse)
async def follow_run(
    service: TheService,
    access: CallerAccess,
    run_id: str,
    deltas: bool = False,
    last_event_id: Annotated[int, Header(ge=0)] = 0,
) -> StreamingResponse:
    """The run's events as they happen, as server-sent events. The stream ends when the run does.

    With `deltas`, it also carries text, reasoning and progress as they are written.
    """
    loaded = await service.engine.read(find_run, access, run_id)
    frames = event_frames(service.engine, service.feed, access, loaded, last_event_id, deltas)
    return StreamingResponse(
        frames, media_type="text/event-stream", headers={"x-accel-buffering": "no"}
    )


@router.post("/runs/{run_id}/resume", response_model=schemas.Run)
async def resume_run(
    service: TheService, access: CallerAccess, run_id: str, body: schemas.Resumption | None = None
) -> Response:
    """Let a failed or stopped run go on, or ask a tool what became of its call in doubt."""
    engine = service.engine
    run = (await engine.read(find_run, access, run_id)).run
    limits = None
    if body and body.limits:
        if not access.is_operator:
            raise HTTPException(403, "Only an operator may change a run's limits.")
        limits = replace(run.limits, **body.limits.model_dump(exclude_unset=True))
        await engine.config.check_priced(limits)
    owner = access.as_owner(run.principal)
    if run.status != "in_doubt":
        return _shown(access, await engine.decisions.reopen_run(access, run_id, limits, owner))
    # No worker takes a run in doubt, so its reconcile hook is called here.
    await service.runner.drive(
        engine.resume(access, run_id, owner, limits), _RECONCILE_WAIT_SECONDS
    )
    return _shown(access, await engine.read(find_run, access, run_id))


@router.post("/runs/{run_id}/cancel", response_model=schemas.Run)
async def cancel_run(engine: TheEngine, access: CallerAccess, run_id: str) -> Response:
    return _shown(access, await engine.decisions.cancel(access, run_id))
