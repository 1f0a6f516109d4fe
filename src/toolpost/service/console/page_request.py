"""What every page starts from: who is looking, in which language, and how to answer them."""

import hmac
import secrets
from dataclasses import dataclass
from typing import Annotated, Any
from urllib.parse import quote, unquote, urlencode

from fastapi import Depends, Form, HTTPException, Request, Response
from fastapi.responses import HTMLResponse, RedirectResponse

from toolpost.journal.claims import switches
from toolpost.journal.reports import listings
from toolpost.machine.access import OPERATOR, Access, Principal
from toolpost.runtime.engine import Engine
from toolpost.service.auth import refuse_cross_site
from toolpost.service.console import formats, translations
from toolpost.service.console.sessions import SESSION_COOKIE, name_of
from toolpost.service.dependencies import TheEngine, require_auditor

_CSRF_COOKIE = "toolpost_csrf"
_RECEIPT_COOKIE = "toolpost_receipt"
_ZONE_COOKIE = "toolpost_zone"  # the page's script sets it
_POLL_HEADER = "x-toolpost-poll"
_RECEIPT_SECONDS = 60


class Browser:
    """A request from a browser, whose person may not have signed in."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.root = _root(request)
        self.zone = formats.zone_named(unquote(request.cookies.get(_ZONE_COOKIE, "UTC")))

    def page(self, template: str, status: int = 200, subject: str = "", **values: Any) -> Response:
        """A receipt that was left for this `subject` is shown, once."""
        request = self.request
        who: Principal | None = getattr(request.state, "toolpost_visitor", None)
        csrf = request.cookies.get(_CSRF_COOKIE) or secrets.token_urlsafe()
        receipt = self._receipt_for(subject)
        language = translations.preferred(request.headers.get("accept-language", ""))
        html = (
            translations.templates(language)
            .get_template(template)
            .render(
                root=self.root,
                zone=self.zone,
                csrf=csrf,
                who=who,
                person_name=name_of(who) if who else "",
                is_staff=getattr(request.state, "toolpost_is_staff", False),
                is_operator=who is not None and OPERATOR in who.scopes,
                agent=request.app.state.service.engine.config.name,
                can_chat=bool(request.app.state.service.engine.config.models),
                takes_tokens=request.app.state.sessions.takes_tokens,
                receipt=receipt,
                switched_off=getattr(request.state, "toolpost_switched_off", []),
                may_audit=getattr(request.state, "toolpost_may_audit", False),
                **values,
            )
        )
        response = HTMLResponse(html, status)
        self.set_cookie(response, _CSRF_COOKIE, csrf, None)
        if receipt:
            self.set_cookie(response, _RECEIPT_COOKIE, "", 0)
        return response

    def go(self, path: str = "", receipt: str = "", subject: str = "") -> Response:
        response = RedirectResponse(self.root + path, 303)
        if receipt:
            self.set_cookie(response, _RECEIPT_COOKIE, f"{receipt}.{subject}", _RECEIPT_SECONDS)
        return response

    def set_cookie(self, response: Response, name: str, value: str, seconds: int | None) -> None:
        secure = self.request.url.scheme == "https"
        response.set_cookie(
            name, value, seconds, path=self.root, secure=secure, httponly=True, samesite="lax"
        )

    def _receipt_for(self, subject: str) -> str | None:
        receipt, _, about = self.request.cookies.get(_RECEIPT_COOKIE, "").partition(".")
        is_due = subject and about == subject and _POLL_HEADER not in self.request.headers
        return receipt if is_due else None


@dataclass(frozen=True)
class PageRequest:
    browser: Browser
    engine: Engine
    who: Principal
    access: Access

    async def catch_up(self) -> bool:
        """Whether the index now has every run."""
        is_whole: bool = await self.browser.request.app.state.indexer.catch_up()
        return is_whole


async def _browser(request: Request) -> Browser:
    return Browser(request)


TheBrowser = Annotated[Browser, Depends(_browser)]


async def _viewer(request: Request, browser: TheBrowser, engine: TheEngine) -> PageRequest:
    known = request.app.state
    who: Principal | None = await known.sessions.person(request.cookies.get(SESSION_COOKIE, ""))
    who = who or await known.authenticator.identify(request)
    if who is None:
        raise HTTPException(401, "Sign in first.")
    request.state.toolpost_visitor = who
    access = Access.of_visitor(who, engine.config.name)
    request.state.toolpost_may_audit = access.may_audit
    off = request.state.toolpost_switched_off = await engine.read(switches.history, access, True)
    request.state.toolpost_is_staff = bool(off) and await _is_staff(engine, access)
    return PageRequest(browser, engine, who, access)


async def _is_staff(engine: Engine, access: Access) -> bool:
    """Customers hold scopes too. Staff hold one that sees all, or that decides calls."""
    if access.may_audit or not access.approves.isdisjoint(engine.config.named_approvers):
        return True
    return bool(access.approves) and await engine.read(listings.has_any_to_decide, access)


ReadingPage = Annotated[PageRequest, Depends(_viewer)]


async def _auditing(viewer: ReadingPage) -> PageRequest:
    await require_auditor(viewer.access)
    return viewer


AuditorsPage = Annotated[PageRequest, Depends(_auditing)]


async def check_form(request: Request, csrf: Annotated[str, Form()] = "") -> None:
    refuse_cross_site(request)
    expected = request.cookies.get(_CSRF_COOKIE, "")
    if not (csrf and hmac.compare_digest(csrf.encode(), expected.encode())):
        raise HTTPException(403, "old_form")


async def _acting(
    _: Annotated[None, Depends(check_form)],
    viewer: ReadingPage,
    person: Annotated[str, Form()] = "",
) -> PageRequest:
    """Tabs share their cookies, so a form names the person that its page was shown to."""
    if person and person != name_of(viewer.who):
        raise HTTPException(409, "other_person")
    return viewer


PostingForm = Annotated[PageRequest, Depends(_acting)]


def _root(request: Request) -> str:
    return f"{request.scope.get('root_path', '')}/console"


def is_page(request: Request) -> bool:
    return str(request.scope["path"]).startswith(_root(request))


def refusal(request: Request, status: int, detail: str) -> Response:
    """`detail` is a word that the template knows, or a sentence for developers."""
    browser = Browser(request)
    if status == 401 and request.app.state.sessions.takes_tokens:
        return browser.go(f"/login{_way_back(request)}")
    return browser.page("refusal.html", status, code=status, detail=detail)


def _way_back(request: Request) -> str:
    """So that a link in a notice still leads to its call after signing in."""
    path = request.scope["path"].removeprefix(_root(request))
    if request.method == "POST":
        return "?unsent=1"
    address = quote(path) + (f"?{request.url.query}" if request.url.query else "")
    return f"?{urlencode({'next': address})}" if address else ""
