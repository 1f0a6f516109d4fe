"""Notices for people, sent to Apprise's addresses: Slack, Feishu, DingTalk, mail and more."""

import re
from urllib.parse import urlsplit

from toolpost.basics.credentials import long_enough
from toolpost.basics.errors import UsageError
from toolpost.runtime.notifications.receivers import Notice, RejectedError
from toolpost.system.extras import needs

DEFAULT_CONSOLE_URL = "http://127.0.0.1:8000/console"

_SENTENCES = {
    "call.waiting": "{tool} waits for a decision{scope}.",
    "call.overdue": "{tool} is overdue, and waits for a decision{scope}.",
    "call.in_doubt": "Nobody knows whether {tool} happened. It needs settling{scope}.",
    "call.expired": "{tool} expired, with no decision{scope}.",
}


def message_of(notice: Notice, console_url: str) -> str | None:
    """Chats read mentions and links in text, so nothing that a model wrote is in it."""
    call = notice.call
    if call is None:
        words = "A run is partly done: one write stands, and a later one did not succeed."
        return f"{words} {console_url}/runs/{notice.run_id}" if notice.partly_done else None
    scope = call.escalated_to or call.approver or ""  # which a hook may have made from arguments
    named = f" by {scope}" if re.fullmatch(r"[\w-]{1,40}", scope) else ""
    sentence = _SENTENCES[notice.type].format(tool=call.tool, scope=named)
    return f"{sentence} {console_url}/calls/{call.id}"


class ChatAddress:
    def __init__(self, url: str, console_url: str | None) -> None:
        with needs("notify"):
            import apprise

        self.url = url.strip()
        self.console_url = console_url
        self._apprise = apprise.Apprise()
        if not self._apprise.add(self.url):
            raise UsageError(
                "An address in notify is not one that Apprise knows, such as slack://."
            )
        parts = urlsplit(self.url)
        tokens = [part for part in re.split(r"[/:@?&=]", self.url) if len(part) >= 20]
        self.secrets = set(long_enough([self.url, parts.password or "", *tokens]))
        self._kind = parts.scheme

    def __call__(self, notice: Notice) -> None:
        message = message_of(notice, self.console_url or DEFAULT_CONSOLE_URL)
        if message and not self._apprise.notify(message, "toolpost", body_format="text"):
            raise RejectedError(f"The {self._kind} address did not take it.")
