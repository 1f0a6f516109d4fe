"""Browsers that reach nothing but this machine's loopback address."""

import os
import shutil
import signal
import threading
from contextlib import closing, contextmanager, suppress
from functools import partial

from playwright.sync_api import Error, expect, sync_playwright

from support.system import free_port, lacking

PHONE = {"viewport": {"width": 360, "height": 700}, "has_touch": True, "is_mobile": True}

_CLOSE_SECONDS = 20


class Chromium:
    """Closing has no time limit of its own, so a browser that does not answer is replaced."""

    def __init__(self, launch):
        self._launch, self._browser = launch, None

    def new_context(self, **options):
        if not (self._browser and self._browser.is_connected()):
            self._browser = self._launch()
            found = self._browser.new_browser_cdp_session().send("SystemInfo.getProcessInfo")
            (self._pid,) = [one["id"] for one in found["processInfo"] if one["type"] == "browser"]
        return self._browser.new_context(**options)

    def new_page(self, **options):
        return self.new_context(**options).new_page()

    def close_pages(self):
        for context in self._browser.contexts if self._browser else ():
            self._close(context)

    def close(self):
        if self._browser:
            self._close(self._browser)

    def _close(self, part):
        killer = threading.Timer(_CLOSE_SECONDS, os.kill, (self._pid, signal.SIGKILL))
        killer.start()
        try:
            with suppress(Error):
                part.close()
        finally:
            killer.cancel()


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        lacking("Chromium")
    with sync_playwright() as playwright:
        expect.set_options(timeout=30_000)
        offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        launch = partial(playwright.chromium.launch, executable_path=program, args=[offline])
        with closing(Chromium(launch)) as browser:
            yield browser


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
