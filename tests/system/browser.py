"""Fixtures for tests of the pages in real Chromium. conftest.py offers them to every file."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from glideway.server.auth import tokens
from glideway.server.storage.store import Store
from tests.support import ROOT, Server

sample = runpy.run_path(str(ROOT / "scripts" / "sample_server.py"))
CHROMIUM = "/usr/bin/chromium"
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
HTML = "<img src=x onerror=alert(1)>&\"'/../?#</title>"
expect.set_options(timeout=30_000)


def elsewhere(function, *arguments, **options):
    """Calls a function that needs an event loop, since Playwright runs its own in this thread."""
    with ThreadPoolExecutor() as pool:
        return pool.submit(function, *arguments, **options).result()


class PageServer(Server):
    """A server that can be sent reports while a browser is open."""

    @property
    def pages(self):
        return f"http://127.0.0.1:{self.port}/"

    def send(self, site, report):
        elsewhere(super().send, site, report)


@pytest.fixture(scope="module")
def browser():
    """Ends with its file, so that the next file's tests can run asyncio in the main thread."""
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def serve(tmp_path, daemons):
    """serve(*flags) starts a server that holds the sample sites."""

    def serve(*flags, sites=None, ages=None, pool=False):
        server = PageServer(tmp_path / f"server{len(daemons)}", *flags)
        if "--no-auth" not in flags:  # a site without a token is not ranked
            with closing(Store(server.state_dir)) as store:
                for site in sample["SITES"]:
                    tokens.add(store, site, "site")
        sample["fill"](server.state_dir, sites or sample["SITES"], ages, pool)
        daemons.append(server.start())
        return server

    return serve


@contextmanager
def watched_page(browser, **options):
    """Fails a test in which a script breaks or comes from data, or a load is blocked or foreign."""
    page, faults = browser.new_page(**options), []
    page.set_default_timeout(60_000)
    page.on("pageerror", faults.append)
    page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
    page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1:") or faults.append(r.url))
    yield page
    page.close()
    assert faults == []


@pytest.fixture
def page(browser):
    with watched_page(browser) as page:
        yield page


@pytest.fixture
def phone(browser):
    """A page on a narrow touch screen."""
    screen = {"width": 360, "height": 700}
    with watched_page(browser, viewport=screen, has_touch=True, is_mobile=True) as page:
        yield page


def hurry(page):
    """Ends the pause before the next refresh, as a return to the tab does."""
    page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
