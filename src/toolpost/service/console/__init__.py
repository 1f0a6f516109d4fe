"""The console: server-rendered pages for approvers, operators and managers.

inbox                       the queues, and one call's page
call_forms, edit_form       what the buttons of that page do
edit_fields                 the fields of an edit, and reading what was typed
bulk                        deciding many calls at once
runs, costs, chat, audit    the other sections
switches                    the stop switch
login, sessions             who is at the browser
page_request, list_params   what every page starts from, and the filters of its list
view_models, formats        what templates are given, and how values are written
translations                the templates in each language. Every sentence is in a template.
indexer                     keeping the journal's index up to date
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from fastapi import APIRouter, FastAPI
from fastapi.staticfiles import StaticFiles

from toolpost.machine.access import Principal
from toolpost.service.console import (
    audit,
    bulk,
    call_forms,
    chat,
    costs,
    edit_form,
    inbox,
    login,
    runs,
    switches,
)
from toolpost.service.console.indexer import Indexer
from toolpost.service.console.page_request import is_page, refusal
from toolpost.service.console.sessions import Sessions

__all__ = ["install", "is_page", "refusal"]


def install(app: FastAPI, tokens: dict[str, Principal]) -> None:
    """People sign in with one of `tokens`, or are known to `app.state.authenticator`."""
    engine = app.state.service.engine
    app.state.sessions = Sessions(engine, tokens)
    app.state.indexer = indexer = Indexer(engine)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        async with indexer.in_background():
            yield

    router = APIRouter(lifespan=lifespan)
    for section in (login, inbox, edit_form, call_forms, bulk, runs, costs, chat, audit, switches):
        router.include_router(section.router)
    app.include_router(router, include_in_schema=False)
    app.mount("/console/static", StaticFiles(directory=Path(__file__).with_name("static")))
