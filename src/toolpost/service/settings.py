"""The service's config file, and the operator's token."""

import os
from dataclasses import dataclass
from urllib.parse import urlsplit

from msgspec.structs import replace

from toolpost.basics.errors import UsageError
from toolpost.machine.access import EVERY_APPROVER, OPERATOR, Principal
from toolpost.runtime.config import AgentConfig
from toolpost.service.cors import validate_origins
from toolpost.system.asgi import is_loopback
from toolpost.system.config_files import Document
from toolpost.system.service_tables import CorsTable, JwtSettings, PrincipalTable

OPERATOR_ID = "operator"  # the principal of TOOLPOST_TOKEN

_SECRET_BYTES = {"HS256": 32, "HS384": 48, "HS512": 64}  # RFC 7518 asks for the hash's size
_PUBLIC_KEY_ALGORITHMS = (
    *("RS256", "RS384", "RS512", "PS256", "PS384", "PS512"),
    *("ES256", "ES384", "ES512", "EdDSA"),
)


@dataclass(frozen=True)
class Settings:
    tokens: dict[str, Principal]
    jwt: JwtSettings | None
    origins: frozenset[str] = frozenset()

    @property
    def secrets(self) -> list[str]:
        jwt_secret = self.jwt.secret if self.jwt else None
        return [*self.tokens, *filter(None, [jwt_secret])]


def read_settings(
    config: str | os.PathLike[str] | None, operator_token: str, agent: AgentConfig
) -> Settings:
    tokens = {operator_token: _operator(agent)} if operator_token else {}
    document = Document.from_toml(config, ["principals", "jwt", "cors"]) if config else agent.file
    if document is None:
        return Settings(tokens, None)
    jwt = document.section("jwt", JwtSettings)
    origins = _origins(document)
    if config and not (jwt or origins or document.names("principals")):
        advice = "Write [principals.NAME] with a token, or [jwt]"
        raise document.mistake("principals", f"there are none. {advice}")
    for name, table in document.tables("principals", PrincipalTable).items():
        place = f"principals.{name}"
        token = document.credential(f"{place}.token", table.token, table.token_env, tokens)
        try:
            tokens[token] = _principal(name, table, tokens)
        except UsageError as error:
            raise document.mistake(place, str(error)) from None
        previous = (table.previous_token, table.previous_token_env)
        if previous != (None, None):
            tokens[document.credential(f"{place}.previous_token", *previous, tokens)] = tokens[
                token
            ]
    return Settings(tokens, jwt and _checked_jwt(document, jwt), origins)


def as_list(value: str | list[str]) -> list[str]:
    return [value] if isinstance(value, str) else value


def _origins(document: Document) -> frozenset[str]:
    cors = document.section("cors", CorsTable)
    try:
        return validate_origins(cors.allowed_origins if cors else ())
    except UsageError as error:
        raise document.mistake("cors.allowed_origins", str(error)) from None


def _operator(agent: AgentConfig) -> Principal:
    """It holds every scope that the tools name, and decides for any that a hook may name."""
    scopes = {OPERATOR}
    for tool in agent.tools.values():
        scopes |= tool.policy.scopes
        if tool.policy.approver:
            scopes.add(tool.policy.fixed_approver or EVERY_APPROVER)
    return Principal(OPERATOR_ID, scopes)


def _principal(name: str, table: PrincipalTable, earlier: dict[str, Principal]) -> Principal:
    id = name if table.id is None else table.id
    if (table.tenant, id) == (None, OPERATOR_ID):
        raise UsageError(
            f'that name is TOOLPOST_TOKEN\'s. Use another, with the scope "{OPERATOR}"'
        )
    if any((other.tenant, other.id) == (table.tenant, id) for other in earlier.values()):
        raise UsageError("an earlier entry has the same id and tenant")
    return Principal(id, table.scopes, table.tenant, table.attributes)


def _checked_jwt(document: Document, jwt: JwtSettings) -> JwtSettings:
    """With the secret read, and the algorithms filled in."""
    for name in ("issuer", "audience", "id_claim", "scopes_claim"):
        if not all(map(str.strip, as_list(getattr(jwt, name)) or [""])):
            raise document.mistake(f"jwt.{name}", "it is empty")
    if jwt.tenant_claim in (True, ""):
        raise document.mistake("jwt.tenant_claim", "name a claim, or write false for no tenants")
    if not 0 <= jwt.leeway_seconds <= 3600:
        raise document.mistake("jwt.leeway_seconds", "it must be from 0 to 3600")
    secret = document.secret("jwt.secret", jwt.secret, jwt.secret_env)
    if bool(secret) == bool(jwt.jwks_url):
        raise document.mistake("jwt", "give either jwks_url, or secret or secret_env")
    if jwt.jwks_url:
        if not _is_private_channel(jwt.jwks_url):
            raise document.mistake("jwt.jwks_url", "it must be https:, or http: on this machine")
        algorithms = jwt.algorithms or list(_PUBLIC_KEY_ALGORITHMS)
        _check_algorithms(document, algorithms, _PUBLIC_KEY_ALGORITHMS, "jwks_url")
        return replace(jwt, secret=None, algorithms=algorithms)
    algorithms = jwt.algorithms or ["HS256"]
    _check_algorithms(document, algorithms, tuple(_SECRET_BYTES), "a secret")
    least = max(_SECRET_BYTES[name] for name in algorithms)
    if len(secret.encode()) < least:
        raise document.mistake("jwt.secret", f"it must be at least {least} bytes")
    return replace(jwt, secret=secret, algorithms=algorithms)


def _check_algorithms(
    document: Document, chosen: list[str], allowed: tuple[str, ...], key: str
) -> None:
    if not set(chosen) <= set(allowed):
        raise document.mistake("jwt.algorithms", f"with {key}, they can be {', '.join(allowed)}")


def _is_private_channel(url: str) -> bool:
    """Whoever can change the keys on their way can sign in as anyone."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return False
    if not parts.hostname:
        return False
    return parts.scheme == "https" or (parts.scheme == "http" and is_loopback(parts.hostname))
