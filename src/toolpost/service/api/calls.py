"""Making calls with no model, and deciding those that wait for someone."""

from fastapi import APIRouter, Response

from toolpost.journal import events, listings
from toolpost.machine import visibility
from toolpost.machine.conversation import Conversation
from toolpost.machine.people import Access
from toolpost.runtime.starting import CallOptions, new_call
from toolpost.service import shapes
from toolpost.service.bodies import StrictRoute, reply
from toolpost.service.context import (
    CallerAccess,
    IdempotencyKey,
    InTenant,
    PageSize,
    TheEngine,
    TheService,
    Who,
)

router = APIRouter(route_class=StrictRoute)


def _shown(access: Access, conversation: Conversation, call_id: str) -> Response:
    call = conversation.run.calls[call_id]
    return reply(shapes.Call, visibility.call_for(access, conversation, call))


@router.get("/tools", response_model=shapes.ToolList)
async def list_tools(engine: TheEngine, who: Who) -> Response:
    """The tools that the caller's scopes allow, as a model would be offered them."""
    config = engine.config
    toolset = config.toolset(config.allowed(who), config.masker())
    tools = [
        {
            "name": name,
            "effect": offer.effect,
            "description": offer.spec.description,
            "schema": offer.spec.schema,
        }
        for name, offer in toolset.offers.items()
    ]
    return reply(shapes.ToolList, {"tools": tools})


@router.post("/calls", response_model=shapes.Call)
async def make_call(
    service: TheService,
    who: Who,
    access: CallerAccess,
    body: shapes.NewCall,
    idempotency_key: IdempotencyKey = None,
) -> Response:
    """Put one call through the whole way, and answer with it whatever became of it."""
    engine = service.engine
    options = CallOptions(
        principal=who, conversation=body.conversation, key=idempotency_key or None
    )
    new = new_call(engine.config, body.tool, body.arguments, options)
    started = engine.start(new, most_unfinished=service.most_unfinished)
    conversation = await service.runner.drive_to_rest(started)
    (call_id,) = conversation.run.calls
    return _shown(access, conversation, call_id)


@router.get("/calls", response_model=shapes.Inbox)
async def list_pending_calls(
    engine: TheEngine, access: InTenant, after: str | None = None, limit: PageSize = 50
) -> Response:
    """The calls that wait, are deferred or are in doubt, oldest first."""
    page = await engine.read(listings.pending, access, after, limit)
    calls = [visibility.call_for(access, *found) for found in page.items]
    return reply(shapes.Inbox, {"calls": calls, "next": page.next})


@router.get("/calls/{call_id}", response_model=shapes.Call)
async def get_call(engine: TheEngine, access: CallerAccess, call_id: str) -> Response:
    conversation, _ = await engine.read(events.find_call, access, call_id)
    return _shown(access, conversation, call_id)


@router.post("/calls/{call_id}/approve", response_model=shapes.Call)
async def approve_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: shapes.Approval | None = None
) -> Response:
    body = body or shapes.Approval()
    approved = await engine.decisions.approve(access, call_id, body.arguments, body.version)
    return _shown(access, approved, call_id)


@router.post("/calls/{call_id}/deny", response_model=shapes.Call)
async def deny_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: shapes.Denial | None = None
) -> Response:
    body = body or shapes.Denial()
    denied = await engine.decisions.deny(access, call_id, body.reason, body.version)
    return _shown(access, denied, call_id)


@router.post("/calls/{call_id}/settle", response_model=shapes.Call)
async def settle_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: shapes.Settlement
) -> Response:
    """Say what became of a call in doubt."""
    settled = await engine.decisions.settle(
        access, call_id, body.happened, body.result, body.version
    )
    return _shown(access, settled, call_id)


@router.post("/calls/{call_id}/complete", response_model=shapes.Call)
async def complete_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: shapes.Completion
) -> Response:
    """Give a deferred call its outcome."""
    completed = await engine.decisions.complete(access, call_id, body.result, body.error)
    return _shown(access, completed, call_id)


@router.post("/calls/{call_id}/release", response_model=shapes.Call)
async def release_call(
    engine: TheEngine, access: CallerAccess, call_id: str, body: shapes.Release | None = None
) -> Response:
    """Say that a done call was undone outside, so that its key and its quota are free again."""
    body = body or shapes.Release()
    return _shown(access, await engine.decisions.release(access, call_id, body.reason), call_id)
