"""The stop switch."""

from fastapi import APIRouter, Response

from toolpost.journal.claims import switches
from toolpost.service import schemas
from toolpost.service.bodies import StrictRoute, reply
from toolpost.service.dependencies import Auditor, CallerAccess, TheEngine

router = APIRouter(route_class=StrictRoute)


@router.get("/switches", response_model=schemas.SwitchList)
async def list_switches(engine: TheEngine, access: CallerAccess, _: Auditor) -> Response:
    """Each time that something was switched off, and whether it is on again."""
    return reply(schemas.SwitchList, {"switches": await engine.read(switches.history, access)})


@router.post("/disable", status_code=204)
async def disable(engine: TheEngine, access: CallerAccess, body: schemas.Disabling) -> None:
    """For operators. Once this has answered, no such call starts in any process."""
    await engine.stop_switch.disable(access, body.tool, body.tenant, body.reason)


@router.post("/enable", status_code=204)
async def enable(engine: TheEngine, access: CallerAccess, body: schemas.Enabling) -> None:
    """For operators."""
    await engine.stop_switch.enable(access, body.tool, body.tenant)
