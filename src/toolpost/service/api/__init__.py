"""The JSON routes, one file for each kind of thing that they reach."""

from fastapi import APIRouter

from toolpost.service.api import audit, calls, customers, monitoring, runs, switches

router = APIRouter()
for _routes in (runs, calls, switches, audit, customers, monitoring):
    router.include_router(_routes.router)
