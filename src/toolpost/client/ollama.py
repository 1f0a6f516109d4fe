"""Ollama drops the start of a history that is too long, and says nothing. So we ask it first."""

from contextlib import suppress
from urllib.parse import urlsplit

from toolpost.basics.json_text import dumps, loads
from toolpost.client import http
from toolpost.client.endpoint import Endpoint
from toolpost.protocols.errors import ProviderError

_PORT = 11434
_MOST_BYTES = 2**20


def serves(endpoint: Endpoint) -> bool:
    return endpoint.provider == "ollama" or urlsplit(endpoint.url).port == _PORT


async def served_context(endpoint: Endpoint, headers: dict[str, str], timeout: float) -> int | None:
    """The tokens that the model is served with. It is loaded if it was not, as a request would."""
    root, model = endpoint.url.partition("/v1/")[0], endpoint.wire_name

    async def ask(path: str, body: bytes | None = None) -> bytes:
        response = await http.send(root + path, headers, body, timeout, endpoint.proxies())
        try:
            return await response.read_all(_MOST_BYTES)
        finally:
            response.release()

    async def look() -> int | None:
        names = (model.lower(), f"{model.lower()}:latest")
        loaded = loads(await ask("/api/ps"))["models"]
        return next(
            (int(each["context_length"]) for each in loaded if each["name"].lower() in names), None
        )

    with suppress(ProviderError, ValueError, LookupError, TypeError):  # the request will say why
        if tokens := await look():
            return tokens
        await ask("/api/generate", dumps({"model": model, "stream": False}))
        return await look()
    return None
