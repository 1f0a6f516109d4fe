"""The web application: its own sign-in and pages, with toolpost mounted at /assistant."""

from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, Form, HTTPException, Request, Response
from fastapi.responses import RedirectResponse
from fastapi.staticfiles import StaticFiles
from fastapi.templating import Jinja2Templates
from standardwebhooks import Webhook, WebhookVerificationError
from starlette.middleware.sessions import SessionMiddleware

from toolpost import Principal
from toolpost.service import OPERATOR, create_app

from .assistant import make_agent
from .settings import Settings
from .shop import Database, Shop
from .tickets import make_ticket_api

HERE = Path(__file__).parent
# An operator sees all of their own shop's runs and costs, and can settle a ticket in doubt.
SCOPES = {"customer": [], "support": ["support"], "finance": ["support", "finance", OPERATOR]}
ALERTS = {"call.waiting": "Asked", "call.in_doubt": "In doubt", "call.expired": "Expired"}

pages = Jinja2Templates(HERE / "pages")


def make_app(settings: Settings) -> FastAPI:
    database = Database(settings.folder)
    database.create()

    def signed_in(request: Request) -> Principal | None:
        """All that toolpost needs of a sign-in: who this is, in which shop, with which scopes."""
        id = request.session.get("person")
        if request.headers.get("x-shown-to", id) != id:  # a tab from before someone else signed in
            return None
        for person in database.query("SELECT * FROM people WHERE id = :id", id=id):
            scopes, name = SCOPES[person["role"]], person["name"]
            return Principal(person["id"], scopes, person["shop"], {"name": name})
        return None

    assistant = create_app(make_agent(settings), authenticate=signed_in)

    # A mounted app's lifespan runs only if its host runs it. This one lets started writes finish.
    app = FastAPI(lifespan=assistant.router.lifespan_context, openapi_url=None)
    app.add_middleware(SessionMiddleware, secret_key=settings.session_secret, same_site="strict")
    app.mount("/assistant", assistant)
    app.mount("/ticket-api", make_ticket_api(database, settings.ticket_key))
    app.mount("/static", StaticFiles(directory=HERE / "static"))

    @app.get("/")
    def home(request: Request) -> Response:
        who = signed_in(request)
        if who is None:
            people = database.query("SELECT * FROM people")
            return pages.TemplateResponse(request, "sign_in.html", {"people": people})
        if who.scopes:
            sql = "SELECT text FROM alerts WHERE shop = :shop ORDER BY rowid DESC LIMIT 20"
            alerts = database.query(sql, shop=who.tenant)
            return pages.TemplateResponse(request, "staff.html", {"who": who, "alerts": alerts})
        orders = Shop(database, who).orders()
        return pages.TemplateResponse(request, "chat.html", {"who": who, "orders": orders})

    @app.post("/sign-in")
    def sign_in(request: Request, person: Annotated[str, Form()] = "") -> Response:
        """Anyone can be anyone here. Put your own check of a password or a token in its place."""
        request.session["person"] = person
        return RedirectResponse("/", 303)

    @app.post("/webhook")
    async def take_notice(request: Request) -> None:
        verifier = Webhook(settings.webhook_secret)
        try:
            notice = verifier.verify(await request.body(), dict(request.headers))
        except (WebhookVerificationError, ValueError):
            raise HTTPException(401) from None
        call, customer = notice["call"], notice["principal"]
        if notice["type"] in ALERTS and (call["approver"] or call["status"] == "in_doubt"):
            text = f"{ALERTS[notice['type']]}: {call['summary']}, for {customer['id']}"
            sql = "INSERT OR IGNORE INTO alerts VALUES (:id, :shop, :text)"  # it can come twice
            database.query(sql, id=notice["id"], shop=customer["tenant"], text=text)

    return app
