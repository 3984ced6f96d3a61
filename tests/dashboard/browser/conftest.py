import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

from conveyor_pg.dashboard import Dashboard, TokenAuth
from tests.support import need
from tests.web import serving

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
LEAN = ["--disable-gpu", "--disable-software-rasterizer"]

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    path = need(next(filter(None, found), None), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET + LEAN)


@pytest.fixture(scope="package")
def tab(browser):
    """Most tests share one tab, since starting its process costs more than a test does."""
    return browser.new_page()


@pytest.fixture
def visit(browser, tab, sync_app):
    """Signs in. The test fails if any script raises, opens an alert or reaches another host.

    Options are for a new context. A test that changes the clock must ask for one.
    """
    auth, trouble = TokenAuth(name="on-call"), []
    app = Starlette(routes=[Mount("/ops/queues", Dashboard(sync_app.store, authenticate=auth))])
    watchers = {
        "pageerror": lambda error: trouble.append(error),
        "dialog": lambda alert: (trouble.append(alert.message), alert.accept()),
        "console": lambda m: "Content Security" in m.text and trouble.append(m.text),
        "request": lambda r: "//127.0.0.1:" in r.url or trouble.append(r.url),
    }
    with ExitStack() as cleanup:
        address = cleanup.enter_context(serving(app))

        def visit(width=1280, **options):
            page = (
                cleanup.enter_context(browser.new_context(**options)).new_page() if options else tab
            )
            page.set_viewport_size({"width": width, "height": 720})
            page.mouse.move(0, 0)
            for event, watcher in watchers.items():
                page.on(event, watcher)
                cleanup.callback(page.remove_listener, event, watcher)
            cleanup.callback(page.context.clear_cookies)
            cleanup.callback(page.unroute_all, behavior="ignoreErrors")
            # A file with no script ends the polls, and keeps the tab in the same process.
            cleanup.callback(page.goto, f"{address}/ops/queues/static/icon.svg")
            page.goto(f"{address}/ops/queues/?token={auth.token}")
            assert page.url == f"{address}/ops/queues/"
            page.home = page.url
            return page

        yield visit
    assert trouble == []
