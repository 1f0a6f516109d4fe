"""Knowing callers by the JWTs that a product already issues."""

import asyncio
import logging
import time
from typing import Any

import jwt
from fastapi import HTTPException

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json
from toolpost.machine.access import ANONYMOUS, Principal
from toolpost.service.settings import OPERATOR_ID, as_list
from toolpost.system.service_tables import JwtSettings
from toolpost.system.threads import workers

FRESH_SECONDS = 300  # then the issuer's keys are fetched again
STALE_SECONDS = 3600  # for which they still count while the issuer cannot be reached
BETWEEN_FETCHES_SECONDS = 10  # since anyone can send a token that names an unknown key

_FETCH_SECONDS = 5
_PROBLEMS: dict[type[Exception], str] = {
    jwt.ExpiredSignatureError: "has expired",
    jwt.ImmatureSignatureError: "is not valid yet",
    jwt.InvalidSignatureError: "has a wrong signature",
    jwt.InvalidAlgorithmError: "names an algorithm that is not its key's",
    jwt.InvalidIssuerError: "is from another issuer",
    jwt.InvalidAudienceError: "is for another audience",
}

logger = logging.getLogger("toolpost.service")


class RefusedTokenError(Exception):
    """The message is for the token's sender, and quotes no secret."""

    def __init__(self, problem: str) -> None:
        super().__init__(f"The token {problem}.")


def looks_like_jwt(token: str) -> bool:
    return token.count(".") == 2


class JwtVerifier:
    def __init__(self, settings: JwtSettings) -> None:
        self._settings = settings
        self._keys = _IssuerKeys(settings.jwks_url) if settings.jwks_url else None

    async def principal(self, token: str) -> Principal:
        """Raises RefusedTokenError."""
        try:
            return _principal_from(await self._claims(token), self._settings)
        except jwt.MissingRequiredClaimError as error:
            raise RefusedTokenError(f"has no claim {error.claim!r}") from None
        except (jwt.PyJWTError, RecursionError) as error:
            raise RefusedTokenError(_PROBLEMS.get(type(error), "is malformed")) from None
        except UsageError as error:
            raise RefusedTokenError(f"cannot be used. {str(error).rstrip('.')}") from None

    async def _claims(self, token: str) -> Json:
        settings = self._settings
        header = jwt.get_unverified_header(token)
        algorithm = header.get("alg")
        if str(algorithm).lower() == "none" or token.endswith("."):
            raise RefusedTokenError("is not signed")
        if algorithm not in settings.algorithms:
            taken = ", ".join(settings.algorithms)
            raise RefusedTokenError(f"is signed with an algorithm other than {taken}")
        key = await self._keys.named(header.get("kid")) if self._keys else settings.secret
        kind = jwt.decode(token, options={"verify_signature": False}).get("token_use")
        claims: Json = jwt.decode(
            token,
            key or "",
            settings.algorithms,
            issuer=settings.issuer,
            audience=None if kind == "access" else settings.audience,
            leeway=settings.leeway_seconds,
            # An issuer's clock may be ahead of ours, and its ids may be numbers.
            options={
                "require": ["exp"],
                "verify_iat": False,
                "verify_sub": False,
                "verify_aud": kind != "access",
            },
        )
        _check_use(claims, settings.audience)
        return claims


def _check_use(claims: Json, audience: str) -> None:
    """Cognito marks its tokens, and names an access token's client in place of an audience."""
    if claims.get("token_use") == "id":
        raise RefusedTokenError("is an ID token. Send the access token")
    named = claims.get("aud")
    audiences = [*(named if isinstance(named, list) else [named]), claims.get("client_id")]
    if claims.get("token_use") == "access" and audience not in audiences:
        raise jwt.InvalidAudienceError


def _principal_from(claims: Json, settings: JwtSettings) -> Principal:
    id = _name(claims, settings.id_claim, "its user")
    tenant = None
    if isinstance(settings.tenant_claim, str):
        tenant = _name(claims, settings.tenant_claim, "its tenant")
    if tenant is None and id in (OPERATOR_ID, ANONYMOUS.id):
        raise RefusedTokenError(f"names the user {id!r}, which is reserved")
    scopes = [scope for claim in as_list(settings.scopes_claim) for scope in _scopes(claims, claim)]
    found = {name: _claim(claims, name) for name in settings.attribute_claims}
    attributes = {name: value for name, value in found.items() if value is not None}
    return Principal(id, scopes, tenant, attributes)


def _scopes(claims: Json, claim: str) -> list[str]:
    scopes = _claim(claims, claim) or []
    if isinstance(scopes, str):
        return scopes.split()
    if not (isinstance(scopes, list) and all(isinstance(scope, str) for scope in scopes)):
        raise RefusedTokenError(f"must give {claim!r} as text or a list of text")
    return scopes


def _name(claims: Json, claim: str, what: str) -> str:
    value = _claim(claims, claim)
    if value in (None, ""):
        raise RefusedTokenError(f"has no claim {claim!r} to name {what}")
    if type(value) not in (str, int):
        raise RefusedTokenError(f"must give {claim!r} as text or a whole number")
    return str(value)


def _claim(claims: Json, name: str) -> Any:
    """A name with dots is a claim's own, such as a URL, or else a path into nested claims."""
    if name in claims:
        return claims[name]
    found: Any = claims
    for step in name.split("."):
        found = found.get(step) if isinstance(found, dict) else None
    return found


class _IssuerKeys:
    """The keys at a JWKS address. They are fetched in a thread, by one request for all."""

    def __init__(self, url: str) -> None:
        self._client = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=_FETCH_SECONDS)
        self._keys: dict[str | None, jwt.PyJWK] = {}
        self._fetched_at = self._tried_at = float("-inf")
        self._fetch: asyncio.Task[None] | None = None

    async def named(self, key_id: str | None) -> jwt.PyJWK:
        if key_id is None:
            raise RefusedTokenError("names no key in its header's kid")
        if key_id not in self._keys or self._age > FRESH_SECONDS:
            self._start_fetch()
        is_at_hand = key_id in self._keys and self._age <= STALE_SECONDS
        if self._fetch and not is_at_hand:
            await asyncio.wait([self._fetch], timeout=_FETCH_SECONDS)
        if self._age > STALE_SECONDS:
            raise HTTPException(503, "The token's issuer cannot be reached. Try again later.")
        if key_id not in self._keys:
            raise RefusedTokenError("is signed with a key that its issuer does not list")
        return self._keys[key_id]

    @property
    def _age(self) -> float:
        return time.monotonic() - self._fetched_at

    def _start_fetch(self) -> None:
        if self._fetch is None and time.monotonic() - self._tried_at >= BETWEEN_FETCHES_SECONDS:
            self._tried_at = time.monotonic()
            self._fetch = asyncio.create_task(self._refresh())

    async def _refresh(self) -> None:
        try:
            keys = await workers.run(self._client.get_signing_keys)
        except (jwt.PyJWTError, OSError, ValueError) as error:
            logger.error("The keys at jwt.jwks_url cannot be fetched. %s", error)
        else:
            self._keys = {key.key_id: key for key in keys}
            self._fetched_at = time.monotonic()
        finally:
            self._fetch = None
