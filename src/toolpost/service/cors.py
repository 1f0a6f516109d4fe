"""The other sites whose pages may call the JSON routes. There are none unless they are named."""

import re
from collections.abc import Collection, Iterable

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from toolpost.basics.errors import UsageError
from toolpost.machine.access import names

_ORIGIN = re.compile(r"https?://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def validate_origins(origins: Iterable[str]) -> frozenset[str]:
    """Each as a browser writes it in the Origin header."""
    return frozenset(map(_checked, names(origins, "Allowed origins")))


def _checked(given: str) -> str:
    origin = given.strip().lower().removesuffix("/")
    if not _ORIGIN.fullmatch(origin):
        raise UsageError(
            f"{given!r:.200} is not an origin. Write a scheme and a host, such as "
            "https://shop.example or http://localhost:3000, with no path and no wildcard."
        )
    return origin.removesuffix(_DEFAULT_PORTS[origin.partition(":")[0]])


class AllowOrigins:
    """The console is left out: another site must not read its pages with an operator's cookie."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app = app
        self._shared = CORSMiddleware(
            app,
            allow_origins=sorted(origins),
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_credentials=True,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        app = self._app if path.startswith("/console") else self._shared
        await app(scope, receive, send)
