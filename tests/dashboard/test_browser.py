"""The dashboard in Chromium, mounted under a path, beside live workers."""

import re
import shutil
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount

from conveyor_pg import NewJob, Unrecoverable
from conveyor_pg.dashboard import Dashboard, TokenAuth
from tests.support import Recorder, need, stays, wait_for, wait_for_state
from tests.web import serving

MARKUP = """<img src=x onerror=alert(1)></pre></title>"'><script>alert(2)</script>{{7*7}}"""
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]

expect.set_options(timeout=20_000)

# These share one process, so that only one browser is started.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("browser")]


@pytest.fixture(scope="module")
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


def act(page, button, **fields):
    """Presses a button, fills in its dialog by field name, and confirms."""
    page.get_by_role("button", name=button, exact=True).click()
    dialog = page.get_by_role("dialog")
    for name, value in fields.items():
        field = dialog.locator(f"[name={name}]")
        field.select_option(value) if name == "queue_name" else field.fill(value)
    dialog.get_by_role("button").last.click()
    return dialog


def test_pause_canary_and_resume_with_a_live_worker(visit, sync_app):
    queue, handler = sync_app.queue(), Recorder()
    sync_app.worker({"send": handler, "other": handler})
    page = visit()
    expect(page.locator("h1")).to_have_text("Nothing is paused")

    dialog = act(page, "Pause: 'send' in queue 'q'", reason="vendor down", duration="whenever")
    expect(dialog.get_by_role("alert")).to_contain_text("is not a duration")
    dialog.get_by_label("For how long").fill("30m")
    page.keyboard.press("Enter")
    expect(dialog).to_be_hidden()
    queue.add_bulk([NewJob("send")] * 3 + [NewJob("other")])
    expect(page.locator("h1")).to_have_text("1 pause is holding 3 jobs")
    expect(page.get_by_role("article")).to_contain_text(
        re.compile(r"vendor down\s+by on-call.*in (29m|30m)", re.S)
    )
    expect(page.locator(".backlog .bands rect")).to_have_count(1)
    wait_for(lambda: handler.names == ["other"])

    act(page, "Canary: 'send' in queue 'q'")
    expect(page.locator("h1")).to_have_text("1 pause is holding 2 jobs")
    act(page, "Resume: 'send' in queue 'q'", ramp="1s")
    expect(page.locator("h1")).to_have_text("Nothing is paused")
    wait_for(lambda: handler.names.count("send") == 3)
    assert [(c.action, c.actor) for c in queue.get_pause_history()] == [
        (action, "on-call") for action in ("paused", "canary", "resumed", "ramp")
    ]


def test_a_pause_from_psql_appears_by_itself_and_is_lifted_by_keyboard(visit, sync_app, psql):
    sync_app.queue().add("a")
    page = visit()
    link = page.get_by_role("button", name="Pause: 'a' in queue 'q'", exact=True)
    link.focus()
    for queue_name in ("q", "above"):  # new rows above the focus
        sync_app.queue(queue_name).add("A", delay="1h")
    assert (
        psql("INSERT INTO paused_job_names (queue_name, hold) VALUES ('q', 'db')").returncode == 0
    )
    expect(page.locator("h1")).to_have_text("1 pause is holding 1 job")
    expect(page).to_have_title(re.compile(r"^\(1 paused\)"))
    expect(link).to_be_focused()

    for _ in range(50):
        page.keyboard.press("Shift+Tab")
        if page.evaluate("document.activeElement.textContent") == "Resume…":
            break
    page.keyboard.press("Enter")
    expect(page.get_by_role("dialog")).to_contain_text("Resume every job in queue 'q'")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_have_text("Resumed every job in queue 'q'.")
    assert sync_app.store.get_pauses() == []


def test_old_figures_never_look_current(visit, sql):
    page = visit()
    sql("alter view conveyor.pause_status rename to hidden")
    expect(page.locator("#stale")).to_contain_text("conveyor-pg migrate")
    sql("alter view conveyor.hidden rename to pause_status")
    expect(page.locator("#stale")).to_be_hidden()
    page.get_by_role("button", name="Live").click()
    act(page, "Pause…", queue_name="__all__")
    expect(page.locator("h1")).to_contain_text("1 pause")
    expect(page.locator("#stale")).to_contain_text("updates are off")


def test_markup_is_inert_and_every_page_fits_a_dark_phone(visit, sync_app):
    def handler(job):
        job.log(MARKUP)
        job.update_progress(MARKUP)
        raise Unrecoverable(MARKUP)

    name = f"{MARKUP}\r\n\N{RIGHT-TO-LEFT OVERRIDE}x"
    queue = sync_app.queue(MARKUP)
    sync_app.worker({name: handler}, MARKUP)
    job = queue.add(name, {MARKUP: MARKUP}, dedup_key=MARKUP, meta={MARKUP: MARKUP})
    wait_for_state(queue, job, "failed")
    queue.every("1h", name)
    queue.set_limit(name, rate="1/s")
    queue.set_breaker(name)
    queue.pause(name, reason=MARKUP, hold=MARKUP, actor=MARKUP)
    held = queue.add(name)

    page = visit(viewport={"width": 360, "height": 740}, color_scheme="dark", is_mobile=True)
    expect(page.locator("figure")).to_have_count(2)
    paths = ["jobs", "workers", "limits", "schedules", "history", f"job?id={job.id}"]
    for path in [*paths, f"job?id={held.id}", ""]:
        page.goto(page.home + path)
        expect(page.locator("main")).to_contain_text("<script>alert(2)</script>{{7*7}}")
        assert "\N{RIGHT-TO-LEFT OVERRIDE}" not in page.content()
        assert page.locator("main img, body script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 18, 24)"
    page.get_by_role("button", name="Resume").click()
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text(f"Resumed '{MARKUP[:20]}")
    assert not queue.is_paused(name)


def test_a_job_with_a_large_id_is_found_explained_cancelled_and_retried(visit, sync_app, sql):
    big = 2**53 + 1
    sql(f"alter table conveyor.jobs alter id restart with {big}")
    queue = sync_app.queue()
    job = queue.add("a", {"account": big + 2})
    queue.add("b", delay="1h")
    queue.pause(reason="stocktaking")
    page = visit()
    page.get_by_role("link", name="Jobs", exact=True).click()
    page.get_by_label("State").select_option("waiting")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody tr")).to_have_count(1)
    page.get_by_role("link", name=str(big)).click()
    expect(page.locator("#why")).to_contain_text("stocktaking")
    expect(page.locator("pre")).to_contain_text(f'"account": {big + 2}')
    act(page, f"Cancel: job {big}")
    wait_for_state(queue, job, "cancelled")
    act(page, f"Retry: job {big}")
    wait_for_state(queue, job, "waiting")


def test_workers_limits_breakers_and_schedules_are_changed_from_their_pages(visit, sync_app):
    queue, worker = sync_app.queue(), sync_app.worker(Recorder())
    queue.every("1h", "tick")
    page = visit()
    page.goto(page.home + "workers")
    act(page, f"Pause: worker {worker.id}")
    expect(page.locator("tbody")).to_contain_text("by on-call")
    act(page, f"Resume: worker {worker.id}")
    wait_for(lambda: not sync_app.store.get_workers()[0].paused)

    page.goto(page.home + "limits")
    act(page, "New limit…", queue_name="q", concurrency="3")
    act(page, "Change: every job in queue 'q'", rate="9/s")
    wait_for(lambda: [(each.concurrency, each.rate) for each in queue.get_limits()] == [(3, "9/s")])
    act(page, "New limit…", queue_name="q", concurrency="4")
    expect(page.locator("#limits tbody")).to_contain_text(re.compile(r"4\s*9/s"))
    act(page, "Change: every job in queue 'q'", rate="")
    wait_for(lambda: [(each.concurrency, each.rate) for each in queue.get_limits()] == [(4, None)])
    act(page, "Remove: every job in queue 'q'")
    act(page, "New breaker…", queue_name="q", job_name="a", failures="2", cooldown="1500ms")
    expect(page.locator("#breakers")).to_contain_text("2 failures in 1m")
    assert queue.get_limits() == []
    act(page, "Change: 'a' in queue 'q'", failures="7", ramp="")
    [breaker] = wait_for(lambda: [each for each in queue.get_breakers() if each.failures == 7])
    assert (breaker.cooldown.total_seconds(), breaker.ramp.total_seconds()) == (1.5, 0)

    page.goto(page.home + "schedules")
    act(page, "Remove: tick")
    expect(page.locator("main")).to_contain_text("No schedules")
    act(page, "Pause…", queue_name="__all__", job_name="a")
    wait_for(lambda: sync_app.queue("any").is_paused("a"))


def test_a_page_on_another_port_cannot_use_the_signed_in_cookie(visit, sync_app):
    page = visit()
    with serving(Starlette(routes=[Mount("/", HTMLResponse("another site"))])) as other:
        page.goto(other)
        with page.expect_request(f"{page.home}api/pause"):
            page.evaluate(
                """url => fetch(url, {method: "POST", mode: "no-cors", credentials: "include",
                                      body: '{"queue_name": "q"}'}).catch(() => null)""",
                f"{page.home}api/pause",
            )
    stays(lambda: sync_app.store.get_pauses() == [])
