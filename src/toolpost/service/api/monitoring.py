"""Health and metrics."""

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, generate_latest

from toolpost.basics.json_text import Json
from toolpost.journal import outbox
from toolpost.journal.claims import switches
from toolpost.journal.reports import listings
from toolpost.service.bodies import StrictRoute
from toolpost.service.dependencies import InTenant, Operator, TheEngine

router = APIRouter(route_class=StrictRoute)


@router.get("/healthz")
async def health(engine: TheEngine) -> Json:
    """A 503 unless the store takes a write."""
    await engine.check_writable()
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
async def metrics(engine: TheEngine, _: Operator, access: InTenant) -> Response:
    """For operators, in Prometheus's format."""
    unfinished = await engine.read(listings.unfinished, access)
    notices, notice_age = await engine.read(outbox.backlog, access)
    registry = CollectorRegistry()

    def gauge(name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(f"toolpost_{name}", meaning, labels, registry=registry)

    runs = gauge("runs", "Unfinished runs", "status")
    stalest = gauge("oldest_run_seconds", "The longest that a run has gone unchanged", "status")
    for status, (count, age) in unfinished.items():
        runs.labels(status).set(count)
        stalest.labels(status).set(age)
    oldest = gauge("oldest_waiting_call_seconds", "The longest wait for a decision", "approver")
    for scope, age in (await engine.read(listings.longest_waits, access)).items():
        oldest.labels(scope).set(age)
    disabled = gauge("disabled", "What is switched off. An empty label is all", "tool", "tenant")
    for switch in await engine.read(switches.history, access, only_off=True):
        disabled.labels(switch["tool"] or "", switch["tenant"] or "").set(1)
    gauge("undelivered_notices", "Notices that some receiver has not taken").set(notices)
    gauge("oldest_notice_seconds", "The age of the oldest undelivered notice").set(notice_age)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
