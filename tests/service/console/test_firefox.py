"""The main jobs in Firefox, on PostgreSQL with a worker, for people who are known by a JWT."""

import time
from contextlib import ExitStack

import jwt
import pytest

from apps.refunds import make_agent
from support.browser import firefox
from support.console import PEOPLE, Desk
from support.system import APPS, TOOLPOST, Process, eventually, serving
from toolpost.service import create_app

SECRET = "s" * 64


def behind_a_proxy(app, signed_in):
    """As a proxy that has signed someone in adds their JWT to each request."""

    async def proxy(scope, receive, send):
        if scope["type"] == "http":
            claims = {"iss": "id", "aud": "shop", "exp": time.time() + 60, "tenant": "shop0"}
            claims |= {"sub": signed_in[-1], "scope": " ".join(PEOPLE[signed_in[-1]])}
            header = (b"authorization", f"Bearer {jwt.encode(claims, SECRET)}".encode())
            scope["headers"] = [*scope["headers"], header]
        await app(scope, receive, send)

    return proxy


@pytest.mark.slow
def test_a_customer_chats_an_approver_decides_and_an_operator_settles(postgres, tmp_path):
    store, signed_in = postgres.database(), []
    agent, config = make_agent(tmp_path, store), tmp_path / "service.toml"
    config.write_text(f'[jwt]\nissuer = "id"\naudience = "shop"\nsecret = "{SECRET}"\n')
    worker = (*TOOLPOST, "worker", APPS / "refunds.py", "--store", store)
    with ExitStack() as stack:
        stack.enter_context(Process(*worker, env={"REFUNDS_FOLDER": str(tmp_path)}))
        app = behind_a_proxy(create_app(agent, config=config, token="operator-token"), signed_in)
        desk = Desk(stack.enter_context(serving(app)), agent, tmp_path, "shop0")
        driver = stack.enter_context(firefox())

        def open_as(id, path):
            signed_in.append(id)
            driver.navigate(f"{desk.url}/console{path}")

        def sees(words):
            return driver.find_element("xpath", f"//main[contains(., '{words}')]")

        def press(name):
            can_be_pressed = f"normalize-space() = '{name}' and not(@aria-disabled = 'true')"
            driver.find_element("xpath", f"(//a | //button | //label)[{can_be_pressed}]").click()

        def fill(name, text):
            field = driver.find_element("name", name)
            field.clear()
            field.send_keys(text)

        open_as("ana", "/chat/help")
        fill("message", '{"tool": "refund", "order": "A1", "amount": 90}')
        press("Send")
        sees("It waits for someone in support.")

        denied, _, _ = (desk.refund(order) for order in ("A2", "A3", "A4"))
        open_as("sam", "?q=A1")
        driver.find_element("css selector", "#rows a").click()
        press("Change before approving")
        fill("argument.amount", "80")
        press("Review")
        press("Approve change")
        sees("You changed it to: Refund 80 for A1")
        driver.go_back()
        sees("Refund 80 for A1")
        open_as("sam", f"/calls/{denied}")
        fill("words", "Too late")
        press("Deny")
        sees("You denied: Refund 5 for A2")
        open_as("sam", "/bulk")
        for name in ("Select all that have no warning", "Approve", "Record the decisions"):
            press(name)
        sees("Decisions recorded: 2.")
        eventually(lambda: sorted(desk.paid) == ["A1 80", "A3 5", "A4 5"])

        open_as("ops", f"/calls/{desk.ask('courier', order='B7').pending[0].id}")
        press("It happened")
        press("Settle")
        sees("You settled: courier")
        open_as("ana", "/chat/help")
        sees("All done.")
