"""Browsers that reach nothing but this machine's loopback address."""

import shutil
from contextlib import closing, contextmanager

from playwright.sync_api import expect, sync_playwright

from support.system import free_port, lacking

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        lacking("Chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        launched = playwright.chromium.launch(executable_path=program, args=[offline])
        with closing(launched):
            yield launched


@contextmanager
def firefox():
    """Through Marionette, since Playwright drives only its own build. It sends no reports."""
    from marionette_driver.marionette import Marionette

    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        lacking("Firefox")
    offline = {"network.dns.forceResolve": "127.0.0.1"}
    driver = Marionette(port=free_port(), bin=program, headless=True, prefs=offline)
    try:
        driver.start_session()
        driver.timeout.implicit = 30
        yield driver
    finally:
        driver.quit(in_app=False)
        driver.cleanup()


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)
