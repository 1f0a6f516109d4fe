"""Who a request is from."""

import logging
import time
from collections.abc import Awaitable, Callable, Container

from fastapi import HTTPException, Request

from toolpost.basics.credentials import fingerprint
from toolpost.basics.redact import printable
from toolpost.machine.access import Principal
from toolpost.service.jwts import JwtVerifier, RefusedTokenError, looks_like_jwt
from toolpost.service.settings import Settings
from toolpost.tools.execution import call_hook

Authenticate = Callable[[Request], Principal | Awaitable[Principal | None] | None]

logger = logging.getLogger("toolpost.service")


class Authenticator:
    """Tries the config's tokens, then JWTs, then the host's own function."""

    def __init__(
        self, settings: Settings, authenticate: Authenticate | None, origins: Container[str]
    ) -> None:
        self._origins = origins
        self._people = {fingerprint(token): person for token, person in settings.tokens.items()}
        self._verifier = JwtVerifier(settings.jwt) if settings.jwt else None
        self._authenticate = authenticate
        self._logged_at = float("-inf")

    async def caller(self, request: Request) -> Principal:
        """For the API, which takes no session cookie."""
        may_use_cookies = "authorization" not in request.headers  # the host's own
        if may_use_cookies and request.headers.get("origin", "") not in self._origins:
            refuse_cross_site(request)
        if (principal := await self.identify(request)) is None:
            raise _unauthorised("Send a valid token as Authorization: Bearer.")
        return principal

    async def identify(self, request: Request) -> Principal | None:
        """A JWT that nothing accepts is a 401 that says why."""
        token = _bearer_token(request)
        if principal := self._people.get(fingerprint(token)):
            return principal
        refusal = None
        if self._verifier and looks_like_jwt(token):
            try:
                return await self._verifier.principal(token)
            except RefusedTokenError as error:
                refusal = str(error)
        if self._authenticate:
            found = await call_hook(self._authenticate, request)
            if isinstance(found, Principal):
                return found
        if token:
            self._log_refusal(request, refusal or "The token is not known.")
        if refusal:
            raise _unauthorised(refusal)
        return None

    def _log_refusal(self, request: Request, why: str) -> None:
        """At most once a second, since anyone can send one."""
        if time.monotonic() - self._logged_at >= 1:
            self._logged_at = time.monotonic()
            sender = request.client.host if request.client else "an unknown address"
            logger.warning("A token from %s was refused. %s", printable(sender), printable(why))


def _unauthorised(detail: str) -> HTTPException:
    return HTTPException(401, detail, {"www-authenticate": "Bearer"})


def _bearer_token(request: Request) -> str:
    scheme, _, token = request.headers.get("authorization", "").partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def refuse_cross_site(request: Request) -> None:
    if request.method in ("GET", "HEAD"):
        return
    site, origin = request.headers.get("sec-fetch-site"), request.headers.get("origin")
    same = (
        site in ("same-origin", "none")
        if site
        else origin is None or origin.partition("://")[2] == request.headers.get("host")
    )
    if not same:
        raise HTTPException(403, "Requests from another site are refused.")
