"""What the outside is told, and the webhook that carries it."""

import base64
import binascii
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlsplit

from toolpost.basics.errors import UsageError
from toolpost.basics.json_text import Json, to_text
from toolpost.machine.access import Principal
from toolpost.machine.calls.record import Call, call_from
from toolpost.machine.notices import NoticeType
from toolpost.system.extras import needs

WEBHOOK_SECONDS = 15

_SECRET_PREFIX = "whsec_"


@dataclass(frozen=True)
class Notice:
    """It may be delivered more than once, always with the same `id`."""

    id: str
    type: NoticeType
    run_id: str
    call: Call | None  # None for run.ended
    principal: Principal
    partly_done: bool = False  # one of the run's writes stands, and a later one did not succeed


def notice_from(body: Json) -> Notice:
    call = body["call"] and call_from(body["call"])
    principal = Principal(**body["principal"])
    return Notice(body["id"], body["type"], body["run_id"], call, principal, body["partly_done"])


Receiver = Callable[[Notice], Any]


class RejectedError(Exception):
    """A webhook's receiver did not take a notice."""


class Webhook:
    """Posts each notice as JSON, signed as Standard Webhooks describes. Redirects are failures."""

    def __init__(self, url: str, *, secret: str) -> None:
        """`secret` is base64, with or without the prefix whsec_."""
        with needs("webhooks"):
            import standardwebhooks

        parts = urlsplit(url) if isinstance(url, str) else None
        if not (parts and parts.scheme in ("http", "https") and parts.hostname):
            raise UsageError("A Webhook's address must be an http: or https: URL.")
        if parts.username is not None:
            raise UsageError("A Webhook's address takes no user name. Its signature is the proof.")
        self.url = url
        self.secrets = {_validate_secret(secret)}
        self._signer = standardwebhooks.Webhook(secret)
        self._host = parts.hostname

    def post(self, body: Json) -> None:
        import urllib.request

        from toolpost.system.proxies import proxy_for

        text, now = to_text(body), datetime.now(UTC)
        headers = {
            "content-type": "application/json",
            "user-agent": "toolpost",
            "webhook-id": body["id"],
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": self._signer.sign(body["id"], now, text),
        }
        opener = urllib.request.OpenerDirector()  # with no handler that follows a redirect
        if proxy := proxy_for(self.url):
            opener.add_handler(urllib.request.ProxyHandler({"http": proxy, "https": proxy}))
        opener.add_handler(urllib.request.HTTPHandler())
        opener.add_handler(urllib.request.HTTPSHandler())
        request = urllib.request.Request(self.url, text.encode(), headers)
        try:
            with opener.open(request, timeout=WEBHOOK_SECONDS) as response:
                status = response.status
        except OSError as error:
            raise RejectedError(f"{self._host} cannot be reached: {error}") from None
        if not 200 <= status < 300:
            raise RejectedError(f"{self._host} answered {status}")

    def __repr__(self) -> str:
        return f"Webhook({self._host!r})"  # the path of such an address is often a secret


def _validate_secret(secret: object) -> str:
    encoded = secret.removeprefix(_SECRET_PREFIX) if isinstance(secret, str) else ""
    try:
        key = base64.b64decode(encoded + "=" * (-len(encoded) % 4), validate=True)
    except (binascii.Error, ValueError):
        key = b""
    if not key:
        raise UsageError(
            "A Webhook's secret must be base64, with or without the prefix whsec_. "
            "Make one with: openssl rand -base64 32"
        )
    return encoded
