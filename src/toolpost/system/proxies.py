"""The one rule for which proxy a request goes through, whoever sends it."""

from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass


def proxy_for(url: str) -> str | None:
    """By the usual variables. aiohttp's own `trust_env` would also send what is in .netrc."""
    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    if not proxy or proxy_bypass(f"{parts.hostname}:{port}"):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"
