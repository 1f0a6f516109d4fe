"""Signing in and out."""

import re
from typing import Annotated

from fastapi import APIRouter, Depends, Form, Request, Response

from toolpost.service.console.page_request import TheBrowser, check_form
from toolpost.service.console.sessions import SESSION_COOKIE, SESSION_SECONDS

router = APIRouter()

_OWN_PATH = re.compile(r"(/(?!\.|%2[eE])[\w%.~-]+)*(\?[!-~]*)?", re.ASCII)


@router.get("/")
async def home(browser: TheBrowser) -> Response:
    return browser.go()


@router.get("/console/login")
async def login_page(
    request: Request, browser: TheBrowser, next: str = "", unsent: str = ""
) -> Response:
    if not request.app.state.sessions.takes_tokens:
        return browser.go()
    return browser.page("login.html", problem="unsent" if unsent else None, next=next)


@router.post("/console/login", dependencies=[Depends(check_form)])
async def login(
    request: Request,
    browser: TheBrowser,
    token: Annotated[str, Form()] = "",
    next: Annotated[str, Form()] = "",
) -> Response:
    sessions = request.app.state.sessions
    session = sessions.begin(token)
    if session is None:
        return browser.page("login.html", 401, problem="unknown", next=next)
    await sessions.end(request.cookies.get(SESSION_COOKIE, ""))
    response = browser.go(next if _OWN_PATH.fullmatch(next) else "")
    browser.set_cookie(response, SESSION_COOKIE, session, SESSION_SECONDS)
    return response


@router.post("/console/logout", dependencies=[Depends(check_form)])
async def logout(request: Request, browser: TheBrowser) -> Response:
    await request.app.state.sessions.end(request.cookies.get(SESSION_COOKIE, ""))
    response = browser.go("/login")
    browser.set_cookie(response, SESSION_COOKIE, "", 0)
    return response
