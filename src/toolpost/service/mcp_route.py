"""/mcp, and the metadata by which an MCP client finds out where to sign in."""

from typing import TYPE_CHECKING

from fastapi import FastAPI, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from starlette.types import Receive, Scope, Send

from toolpost.basics.json_text import Json
from toolpost.service.settings import as_list
from toolpost.system.service_tables import JwtSettings

if TYPE_CHECKING:
    from toolpost.mcp.http import Endpoint
    from toolpost.mcp.server import Caller

_METADATA = "/.well-known/oauth-protected-resource"


class McpRoute:
    """The SDK is an extra, and slow to import, so it is loaded at the first request."""

    def __init__(self, app: FastAPI, jwt: JwtSettings | None) -> None:
        self._app, self._jwt = app, jwt
        self._endpoint: Endpoint | None = None
        app.router.add_route("/mcp", self, ["GET", "POST", "DELETE"], include_in_schema=False)  # type: ignore[arg-type]
        for path in (_METADATA, f"{_METADATA}/mcp") if jwt else ():
            app.add_api_route(path, self._metadata, include_in_schema=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._endpoint is None:
            from toolpost.mcp.http import Endpoint

            self._endpoint = Endpoint(self._app.state.service.engine, self._identify)
        await self._endpoint(scope, receive, send)

    async def stop(self) -> None:
        if self._endpoint:
            await self._endpoint.stop()

    def _root(self, request: Request) -> str:
        """As clients reach the service."""
        console = self._app.state.service.engine.config.console_url
        own = f"{request.url.scheme}://{request.url.netloc}{request.scope.get('root_path', '')}"
        return str(console.removesuffix("/console")) if console else own

    async def _identify(self, request: Request) -> "Caller | Response":
        from toolpost.mcp.server import Caller

        try:
            who = await self._app.state.authenticator.caller(request)
        except HTTPException as error:
            challenge = f'Bearer resource_metadata="{self._root(request)}{_METADATA}/mcp"'
            headers = {"www-authenticate": challenge if self._jwt else "Bearer"}
            return JSONResponse({"detail": error.detail}, error.status_code, headers)
        most_unfinished = self._app.state.service.most_unfinished
        return Caller(who, f"{self._root(request)}/console", None, most_unfinished)

    async def _metadata(self, request: Request) -> Json:
        """RFC 9728."""
        return {
            "resource": f"{self._root(request)}/mcp",
            "authorization_servers": as_list(self._jwt.issuer) if self._jwt else [],
            "bearer_methods_supported": ["header"],
        }
