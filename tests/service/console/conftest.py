from contextlib import closing

import pytest

from support.console import desks


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def served(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("console")
    store = str(folder / "runs.db")
    if request.param == "postgres":
        store = request.getfixturevalue("postgres").database()
    with desks(folder, store) as each:
        yield each


@pytest.fixture
def desk(served):
    return next(served)


@pytest.fixture
def visit(browser, desk):
    """Opens a page as someone, in a browser of their own."""
    problems = []

    def open_page(id, path="", **options):
        context = browser.new_context(base_url=desk.url, timezone_id="Asia/Shanghai", **options)
        with closing(desk.client(id)) as client:
            cookie = {"name": "toolpost_session", "value": client.cookies["toolpost_session"]}
        context.add_cookies([cookie | {"domain": "127.0.0.1", "path": "/console"}])
        page = context.new_page()
        page.on("pageerror", problems.append)
        page.on("console", lambda said: "Security" in said.text and problems.append(said.text))
        page.goto("/console" + path)
        return page

    yield open_page
    browser.close_pages()
    assert problems == []
