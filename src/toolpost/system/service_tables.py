"""[principals], [jwt] and [cors], which both the service's config and an app's file may have."""

from typing import Any

from msgspec import Struct


class PrincipalTable(Struct, forbid_unknown_fields=True):
    token: str | None = None
    token_env: str | None = None
    previous_token: str | None = None  # which also counts, while the other replaces it
    previous_token_env: str | None = None
    scopes: list[str] = []
    tenant: str | None = None
    id: str | None = None  # for two tenants' people of one id, since tables' names must differ
    attributes: dict[str, Any] = {}


class CorsTable(Struct, forbid_unknown_fields=True):
    allowed_origins: list[str]


class JwtSettings(Struct, forbid_unknown_fields=True, kw_only=True):
    issuer: str | list[str]
    audience: str
    jwks_url: str | None = None
    secret: str | None = None
    secret_env: str | None = None
    algorithms: list[str] = []
    leeway_seconds: float = 0
    id_claim: str = "sub"
    tenant_claim: str | bool = "tenant"  # false says that there are no tenants
    scopes_claim: str | list[str] = "scope"
    attribute_claims: list[str] = []
