"""The service as an ASGI app."""

import os
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from toolpost.basics.credentials import long_enough
from toolpost.basics.errors import (
    ConflictError,
    ForbiddenError,
    NotFoundError,
    StoreError,
    ToolpostError,
    UsageError,
)
from toolpost.basics.json_text import fix_surrogates
from toolpost.journal.runs.create import CrowdedError
from toolpost.runtime.agent import Agent, engine_of
from toolpost.service import api, chat, console
from toolpost.service.auth import Authenticate, Authenticator
from toolpost.service.cors import AllowOrigins, validate_origins
from toolpost.service.dependencies import Service
from toolpost.service.errors import store_failure
from toolpost.service.live_feed import Feed
from toolpost.service.mcp_route import McpRoute
from toolpost.service.runner import Runner
from toolpost.service.settings import read_settings

MAX_BODY_BYTES = 2**20

_STATUSES = {
    CrowdedError: 429,
    ConflictError: 409,
    NotFoundError: 404,
    ForbiddenError: 403,
    UsageError: 422,
}
_HEADERS = {
    "content-security-policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; img-src 'self'; form-action 'self'; base-uri 'none'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "referrer-policy": "same-origin",
    "cache-control": "no-store",
}


def create_app(
    agent: Agent[Any],
    *,
    authenticate: Authenticate | None = None,
    config: str | os.PathLike[str] | None = None,
    token: str | None = None,
    max_unfinished_runs: int = 100,
    allowed_origins: Iterable[str] = (),
) -> FastAPI:
    """Callers are known by `config`'s tokens or JWTs, the operator's `token`, or `authenticate`."""
    engine = engine_of(agent)
    operator_token = (token or os.environ.get("TOOLPOST_TOKEN", "")).strip()
    settings = read_settings(config, operator_token, engine.config)
    if not (authenticate or settings.tokens or settings.jwt):
        raise UsageError(
            "Nobody could sign in. Give authenticate, config or token, or set TOOLPOST_TOKEN."
        )
    engine.config.secrets.update(long_enough(settings.secrets))
    origins = validate_origins(allowed_origins) | settings.origins
    runner, feed = Runner(engine), Feed(engine)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        runner.start()
        await feed.start()
        yield
        await mcp.stop()
        await runner.stop()
        await feed.stop()

    # The interactive documentation pages would load scripts from another host.
    app = FastAPI(
        title="toolpost",
        version=version("toolpost"),
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
    )
    app.state.service = Service(engine, runner, max_unfinished_runs, feed)
    app.state.authenticator = Authenticator(settings, authenticate, origins)
    app.include_router(api.router)
    app.include_router(chat.router)
    mcp = McpRoute(app, settings.jwt)
    console.install(app, settings.tokens)
    for kind in (ToolpostError, HTTPException, RequestValidationError):
        app.add_exception_handler(kind, _refusal)
    app.add_middleware(_Guard, runner=runner)
    if origins:
        app.add_middleware(AllowOrigins, origins=origins)
    return app


async def _refusal(request: Request, error: Exception) -> Response:
    status, detail = _explained(error)
    if console.is_page(request):
        return console.refusal(request, status, fix_surrogates(detail))
    headers = error.headers if isinstance(error, HTTPException) else None
    return JSONResponse({"detail": fix_surrogates(detail)}, status, headers)


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    if isinstance(error, RequestValidationError):  # FastAPI's own answer would echo the input
        return 422, "; ".join(map(_problem, error.errors()[:5]))
    if isinstance(error, StoreError):
        return 503, store_failure(error)
    for kind, status in _STATUSES.items():
        if isinstance(error, kind):
            return status, str(error)
    return 500, str(error)


def _problem(item: dict[str, Any]) -> str:
    place = ".".join(map(str, item["loc"]))
    return f"{place[:100]}: {item['msg']}"


class _Guard:
    """Limits bodies, adds the security headers, and starts the runner of a mounted app."""

    def __init__(self, app: ASGIApp, runner: Runner) -> None:
        self._app, self._runner = app, runner

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0
        most = chat.MAX_BODY_BYTES if chat.is_chat_turn(scope.get("path", "")) else MAX_BODY_BYTES

        async def limited() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > most:
                raise HTTPException(413, f"The body is larger than {most} bytes.")
            return message

        async def secured(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        self._runner.start()
        await self._app(scope, limited, secured)
