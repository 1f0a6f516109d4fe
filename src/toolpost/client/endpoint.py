"""Where requests go, and with which credentials. `Model` and the gateway both use it."""

import inspect
import os
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import lru_cache
from typing import Any
from urllib.parse import urlsplit, urlunsplit

from msgspec.structs import replace

from toolpost.basics.credentials import (
    SHORTEST_SECRET,
    long_enough,
    secrets_among,
    secrets_in_query,
)
from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import digest
from toolpost.basics.messages import ProtocolName
from toolpost.basics.redact import MASK, Masker
from toolpost.client import http, local
from toolpost.client.presets import PRESETS, Preset
from toolpost.protocols.client_side import PROTOCOLS
from toolpost.protocols.encode_request import Dialect, present
from toolpost.protocols.errors import ProviderError
from toolpost.system.threads import workers

KeyFunction = Callable[[], str | Awaitable[str]]

_REMEMBERED_KEYS = 256


class Endpoint:
    """A provider's preset, a `base_url`, or both. Further keywords replace members of `Dialect`."""

    def __init__(
        self,
        provider: str | None,
        wire_name: str = "",
        *,
        protocol: ProtocolName | None = None,
        base_url: str | None = None,
        api_key: str | KeyFunction | None = None,
        headers: Mapping[str, str] | None = None,
        **dialect: Any,
    ) -> None:
        preset = PRESETS[provider] if provider else _preset_for(base_url or "")
        self.provider = provider
        self.wire_name = wire_name
        self.protocol = protocol or preset.protocol_for(wire_name)
        self.base_url = base_url or preset.url_for(self.protocol)
        self.url = endpoint_url(self.base_url, self.protocol)
        origin = _origin(self.url, wire_name)
        self.dialect = replace(preset.dialect, origin=origin, **present(**dialect))
        self.list_prices = preset.prices
        self.key_variables = preset.key_variables.split() if api_key is None else []
        self.direct = provider == "local"  # served by this process, so never through a proxy
        self._api_key = api_key
        self._headers = {name.lower(): value for name, value in (headers or {}).items()}
        self._fixed_secrets = secrets_among(self._headers.items()) + secrets_in_query(self.url)
        self._fetched_keys: deque[str] = deque(maxlen=_REMEMBERED_KEYS)

    def dialect_for(self, wire_name: str) -> Dialect:
        """The dialect of another model at the same address."""
        return replace(self.dialect, origin=_origin(self.url, wire_name))

    def proxies(self) -> list[str | None] | None:
        return None if self.direct else http.proxy_settings()

    def fixed_key(self) -> str:
        """The key that was given as text or is in the environment. Empty if there is none."""
        if isinstance(self._api_key, str):
            return self._api_key.strip()
        return next(filter(None, map(os.environ.get, self.key_variables)), "").strip()

    def headers(self, key: str) -> dict[str, str]:
        return http.credentials(self.protocol, key) | self._headers

    async def access(self) -> tuple[str, str]:
        """The URL and the key for one request."""
        if self.provider == "local":
            address, key = await workers.run(local.serve, self.wire_name)
            return endpoint_url(address, self.protocol), key
        if callable(self._api_key):
            key = await _fetch_key(self._api_key)
            if key not in self._fetched_keys:
                self._fetched_keys.append(key)
            return self.url, key
        key = self.fixed_key()
        if not key and self.key_variables:
            problem = f"There is no API key. Set {self.key_variables[0]}, or pass api_key."
            raise ProviderError(problem, 401, "no_key")
        return self.url, key

    def secrets(self) -> list[str]:
        """The credentials to mask. With a key function this list changes, so ask each time."""
        return long_enough([self.fixed_key(), *self._fetched_keys]) + self._fixed_secrets


@lru_cache(maxsize=256)
def _origin(url: str, wire_name: str) -> str:
    return digest(url, wire_name)[:12]


async def _fetch_key(function: KeyFunction) -> str:
    try:
        key = await workers.run(function)  # a credential library may block on the network
        if inspect.isawaitable(key):
            key = await key
    except Exception as error:  # its text may hold a credential
        problem = f"The api_key function raised {type(error).__name__}."
        raise ProviderError(problem, 503, "no_key") from None
    if not (isinstance(key, str) and key.strip()):
        problem = "The api_key function must return the key as text, and not empty."
        raise ProviderError(problem, 401, "no_key")
    return key.strip()


def _preset_for(base_url: str) -> Preset:
    """A known provider's address has its prices and dialect, but never its key."""
    host = urlsplit(endpoint_url(base_url, "chat")).netloc
    for known in PRESETS.values():
        if urlsplit(known.base_url).netloc == host:
            return Preset(base_url, prices=known.prices, dialect=known.dialect)
    return Preset(base_url)


def endpoint_url(base_url: str, protocol: ProtocolName) -> str:
    try:
        parts = urlsplit(base_url.strip())
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        valid = False
    if not valid:
        raise UsageError(
            "base_url must be an http:// or https:// address, such as https://api.example.com/v1."
        )
    if parts.username or parts.password:
        raise UsageError("base_url must not hold credentials. Pass them as api_key or in headers.")
    ending = PROTOCOLS[protocol].path
    path = parts.path.rstrip("/").removesuffix(ending)
    # Anthropic's SDK adds /v1 itself; OpenAI's takes the path as given.
    if protocol == "messages" or not path:
        path = path.removesuffix("/v1") + "/v1"
    return urlunsplit((parts.scheme, parts.netloc, path + ending, parts.query, ""))


def without_secrets(message: str, secrets: list[str]) -> str:
    """An error's message is cut to a length, so a long token may stand half at its end."""
    message = Masker(secrets).known(message)
    for secret in secrets:
        start = message.find(secret[:SHORTEST_SECRET])
        while start >= 0 and not secret.startswith(message[start:]):
            start = message.find(secret[:SHORTEST_SECRET], start + 1)
        if start >= 0:
            message = message[:start] + MASK
    return message
