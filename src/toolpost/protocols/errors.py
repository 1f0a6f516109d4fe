"""How providers report failure, read into one exception."""

import re
from collections.abc import Mapping
from typing import Any

from toolpost.basics.json_text import Json, fix_surrogates, loads, to_text
from toolpost.protocols import error_patterns

_MAX_MESSAGE = 1000
_MESSAGE_MEMBERS = ("message", "msg", "error_msg")

HTML_PAGE = "html_page"

_SEARCHED_LENGTH = 2000


class ProviderError(Exception):
    """A request brought no usable reply."""

    def __init__(self, message: str, status: int = 502, code: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.kind = ""  # the error's `type`
        self.param = ""  # the member of the request that it blames
        self.headers: Mapping[str, str] = {}
        self.body: bytes | None = None  # as the provider sent it, if it was a whole reply
        self.http_status = status  # 200 for an error inside a success

    @property
    def words(self) -> str:
        """All that the provider said, for matching."""
        return f"{self.code} {self.kind} {self.param} {self.message}"

    @property
    def overflow(self) -> bool:
        """Whether the conversation is too long for the model."""
        rate_limited = self.status == 429 or self.code == "rate_limit_exceeded"
        if rate_limited:
            return False
        if error_patterns.OVERFLOW.search(self.words):
            return True
        if self.status not in (400, 413, 422, 500) or error_patterns.ANOTHER_LIMIT.search(
            self.words
        ):
            return False
        sentences = re.split(r"[.!?]\s|。", self.message[:_SEARCHED_LENGTH])
        return any(
            error_patterns.CONTEXT.search(each) and error_patterns.TOO_MUCH.search(each)
            for each in sentences
        )

    @property
    def stale_reasoning(self) -> bool:
        """Whether the provider no longer accepts reasoning that it issued."""
        return self.status == 400 and bool(error_patterns.STALE_REASONING.search(self.words))

    @property
    def empty_account(self) -> bool:
        return self.status == 402 or bool(error_patterns.EMPTY_ACCOUNT.search(self.words))

    @property
    def blocked(self) -> bool:
        """Whether the provider's content policy refused the request."""
        return any(map(error_patterns.POLICY_CODE.search, (self.code, self.kind)))

    @property
    def passing(self) -> bool:
        """Whether the same request may succeed, though the status blames the request."""
        return self.status in (400, 422) and bool(error_patterns.PASSING.search(self.words))

    @property
    def retryable(self) -> bool:
        if (told := self.headers.get("x-should-retry")) in ("true", "false"):
            return told == "true"
        wrong_address = self.code == HTML_PAGE and self.body is None
        if self.empty_account or self.blocked or self.overflow or wrong_address:
            return False
        return self.status in (408, 409, 429) or self.status >= 500 or self.passing


class ProtocolError(ProviderError):
    """The reply is cut short, malformed or ambiguous."""

    def __init__(self, problem: str, code: str = "bad_upstream_reply") -> None:
        super().__init__(f"Unusable reply: {problem}.", 502, code)


def reports_failure(document: Json) -> bool:
    """Whether a successful response holds a failure that is not under `error`."""
    if _minimax_failure(document):
        return True
    if any(document.get(name) for name in ("choices", "content", "output")):
        return False
    code = document.get("code") or document.get("error_code")
    failed = document.get("success") is False or code not in (None, "0", 200, "200")
    return failed and any(document.get(name) for name in (*_MESSAGE_MEMBERS, "errors"))


def _minimax_failure(document: Json) -> Json | None:
    report = document.get("base_resp")
    if not (isinstance(report, dict) and isinstance(code := report.get("status_code"), int)):
        return None
    if code == 0:
        return None
    return {
        "message": report.get("status_msg") or f"error {code}",
        "code": str(code),
        "status_code": error_patterns.STATUS_OF_MINIMAX_CODE.get(code),
    }


def from_document(document: Any, status: int | None = None) -> ProviderError:
    """Read an error object in any of the shapes that providers use."""
    error = document
    if isinstance(document, dict):
        nested = (document.get(name) for name in ("error", "detail", "errors"))
        error = next(filter(None, nested), None) or _minimax_failure(document) or document
    if isinstance(error, list) and len(error) == 1:  # Google wraps the object in a list
        return from_document(error[0], status)
    fields = error if isinstance(error, dict) else {}
    failure = ProviderError(fix_surrogates(_message(error, fields))[:_MAX_MESSAGE])
    failure.kind, failure.param = _name(fields.get("type")), _name(fields.get("param"))
    failure.code = _name(fields.get("code")) or failure.kind
    failure.status = failure.http_status = status or _implied_status(failure, fields)
    return failure


def _message(error: object, fields: Json) -> str:
    message = next(filter(None, map(fields.get, _MESSAGE_MEMBERS)), error)
    text = message if isinstance(message, str) else to_text(message)
    if isinstance(place := fields.get("loc"), list):  # FastAPI names the refused field apart
        text = f"{'.'.join(map(str, place))}: {text}"
    metadata = fields.get("metadata")
    if isinstance(metadata, dict) and isinstance(cause := metadata.get("raw"), str):
        text = f"{text}: {cause}"  # OpenRouter's own words are only "Provider returned error"
    return text


def _name(value: object) -> str:
    return fix_surrogates(value)[:100] if isinstance(value, str) else ""


def _implied_status(failure: ProviderError, fields: Json) -> int:
    """The status that an error inside a 200 would have had."""
    for code in (fields.get("status_code"), fields.get("code")):
        if re.fullmatch(r"[45][0-9][0-9]", str(code)):
            return int(str(code))
    for name in (failure.code, failure.kind):
        if name in error_patterns.STATUS_OF_CODE:
            return error_patterns.STATUS_OF_CODE[name]
    if failure.blocked or error_patterns.BAD_IMAGE_CODE.search(failure.code):
        return 400
    return 402 if failure.empty_account else 502


def from_response(status: int, body: bytes, headers: Mapping[str, str]) -> ProviderError:
    try:
        error = from_document(loads(body), status)
    except (ValueError, RecursionError):
        text = " ".join(body[:_MAX_MESSAGE].decode(errors="replace").split())
        if text.startswith("<"):
            error = ProviderError("An HTML page, not an API reply.", status, HTML_PAGE)
        else:
            error = ProviderError(text, status)
    error.headers, error.body = headers, body
    return error
