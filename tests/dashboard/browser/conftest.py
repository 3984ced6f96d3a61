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

expect.set_options(timeout=20_000)


@pytest.fixture(scope="package")
def browser():
    found = map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))
    path = need(next(filter(None, found), None), "Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def visit(browser, sync_app):
    """Signs in. The test fails if any script raises, opens an alert or reaches another host."""
    auth, trouble = TokenAuth(name="on-call"), []
    app = Starlette(routes=[Mount("/ops/queues", Dashboard(sync_app.store, authenticate=auth))])
    with ExitStack() as cleanup:
        address = cleanup.enter_context(serving(app))

        def visit(**options):
            page = cleanup.enter_context(browser.new_context(**options)).new_page()
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("dialog", lambda alert: (trouble.append(alert.message), alert.dismiss()))
            page.on("console", lambda m: "Content Security" in m.text and trouble.append(m.text))
            page.on("request", lambda r: "//127.0.0.1:" in r.url or trouble.append(r.url))
            page.goto(f"{address}/ops/queues/?token={auth.token}")
            assert page.url == f"{address}/ops/queues/"
            page.home = page.url
            return page

        yield visit
    assert trouble == []
