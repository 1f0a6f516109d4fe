"""The answer to /v1/models, in a shape that both SDKs read."""

import asyncio
from contextlib import suppress

from toolpost.basics.json_text import Json, loads
from toolpost.client import http
from toolpost.gateway.settings import Client, Settings, Upstream
from toolpost.protocols.client_side import PROTOCOLS
from toolpost.protocols.decode_reply import MISSHAPEN
from toolpost.protocols.errors import ProviderError

_WAIT_SECONDS = 2  # Claude Code gives up after 3


async def catalogue(settings: Settings, client: Client) -> Json:
    """Exact names, and what the upstreams list under each pattern that forwards names unchanged."""
    patterns = [name for name in settings.models if set(name) & set("*?[")]
    forwarding = {
        name: settings.models[name][0].upstream
        for name in patterns
        if not settings.models[name][0].model
    }
    listed = await asyncio.gather(*map(_listed, forwarding.values()))
    names = [name for name in settings.models if name not in patterns]
    names += [
        name
        for key, found in zip(forwarding, listed, strict=True)
        for name in found
        if settings.match(name) == key
    ]
    data = [
        {"id": name, "object": "model", "created": 0, "owned_by": "toolpost"}
        | {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        for name in dict.fromkeys(names)
        if client.may_use(name)
    ]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    return {"object": "list", "data": data, "has_more": False, **ends}


async def _listed(upstream: Upstream) -> list[str]:
    url = "/models".join(upstream.url.rsplit(PROTOCOLS[upstream.protocol].path, 1))
    with suppress(ProviderError, TimeoutError, *MISSHAPEN):
        async with asyncio.timeout(_WAIT_SECONDS):
            response = await http.send(url, upstream.headers, None, _WAIT_SECONDS, upstream.proxies)
            return [str(model["id"]) for model in loads(await response.read_all(2**23))["data"]]
    return []
