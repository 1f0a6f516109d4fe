"""Making calls with no model, and deciding those that wait for someone."""

from fastapi import APIRouter, Response

from toolpost.journal.reports import listings
from toolpost.journal.runs.read import find_call
from toolpost.machine import visibility
from toolpost.machine.access import Access
from toolpost.machine.history.conversation import LoadedRun
from toolpost.runtime.new_runs import CallOptions, new_call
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

router = APIRouter(route_class=StrictRoute)


def _shown(access: Access, loaded: LoadedRun, call_id: str, status: int = 200) -> Response:
    call = loaded.run.calls[call_id]
    return reply(schemas.Call, visibility.call_for(access, loaded, call), status)


@router.get("/tools", response_model=schemas.ToolList)
async def list_tools(engine: TheEngine, who: Who) -> Response:
    """The tools that the caller's scopes allow, as a model would be offered them."""
    config = engine.config
    toolset = config.toolset(who, config.masker())
    tools = [
        {
            "name": name,
            "effect": offer.effect,
            "description": offer.spec.description,
            "schema": offer.spec.schema,
        }
        for name, offer in toolset.offers.items()
    ]
    return reply(schemas.ToolList, {"tools": tools})


@router.post("/calls", response_model=schemas.Call)
async def make_call(
    service: TheService,
    who: Who,
    access: CallerAccess,
    body: schemas.NewCall,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Put one call through the whole way, and answer with it whatever became of it."""
    engine = service.engine
    options = CallOptions(
        principal=who, conversation=body.conversation, key=idempotency_key or None
    )
    new = new_call(engine.config, body.tool, body.arguments, options | {"labels": body.labels})
    started = engine.start(new, most_unfinished=service.most_unfinished)
    loaded = await service.runner.drive_to_rest(started)
    return _shown(access, loaded, loaded.run.first_call.id)


@router.get("/calls", response_model=schemas.Inbox)
async def list_pending_calls(
    engine: TheEngine, access: InTenant, after: str | None = None, limit: PageSize = 50
) -> Response:
    """The calls that wait, are deferred or are in doubt, oldest first."""
    page = await engine.read(listings.pending, access, after, limit)
    calls = [visibility.call_for(access, *found) for found in page.items]
    return reply(schemas.Inbox, {"calls": calls, "next": page.next})


@router.get("/calls/{call_id}", response_model=schemas.Call)
async def get_call(engine: TheEngine, access: CallerAccess, call_id: str) -> Response:
    loaded, _ = await engine.read(find_call, access, call_id)
    return _shown(access, loaded, call_id)


@router.post("/calls/{call_id}/approve", response_model=schemas.Call)
async def approve_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: schemas.Approval | None = None
) -> Response:
    body = body or schemas.Approval()
    approved = await engine.decisions.approve(
        access, call_id, body.arguments, body.version, body.reason
    )
    return _shown(access, approved, call_id)


@router.post("/calls/{call_id}/deny", response_model=schemas.Call)
async def deny_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: schemas.Denial | None = None
) -> Response:
    body = body or schemas.Denial()
    denied = await engine.decisions.deny(access, call_id, body.reason, body.version)
    return _shown(access, denied, call_id)


@router.post("/calls/{call_id}/settle", response_model=schemas.Call)
async def settle_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: schemas.Settlement
) -> Response:
    """Say what became of a call in doubt."""
    settled = await engine.decisions.settle(
        access, call_id, body.happened, body.result, body.version
    )
    return _shown(access, settled, call_id)


@router.post("/calls/{call_id}/complete", response_model=schemas.Call)
async def complete_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: schemas.Completion
) -> Response:
    """Give a deferred call its outcome."""
    completed = await engine.decisions.complete(access, call_id, body.result, body.error)
    return _shown(access, completed, call_id)


@router.post("/calls/{call_id}/release", response_model=schemas.Call)
async def release_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: schemas.Release | None = None
) -> Response:
    """Say that a done call was undone outside, so that its key and its quota are free again."""
    body = body or schemas.Release()
    return _shown(access, await engine.decisions.release(access, call_id, body.reason), call_id)


@router.post("/calls/{call_id}/undo", status_code=202, response_model=schemas.Call)
async def undo_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: schemas.Release | None = None
) -> Response:
    """Have a done call's undo run, in the background. The call is `undone` once that succeeds."""
    body = body or schemas.Release()
    return _shown(access, await engine.decisions.undo(access, call_id, body.reason), call_id, 202)


@router.post("/calls/{call_id}/reopen", response_model=schemas.Call)
async def reopen_call(service: TheService, access: CallerAccess, call_id: str) -> Response:
    """Ask an expired call again. The answer is the new call."""
    loaded = await service.runner.drive_to_rest(service.engine.reopen(access, call_id))
    return _shown(access, loaded, loaded.run.first_call.id)
