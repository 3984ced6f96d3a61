"""What every page shares: staying current, keeping text inert, and who may change things."""

from playwright.sync_api import expect
from starlette.applications import Starlette
from starlette.responses import HTMLResponse
from starlette.routing import Mount

from conveyor_pg import Unrecoverable
from tests.dashboard.browser.support import IN_BROWSER, act, poll
from tests.support import stays, wait_for_state
from tests.web import serving

pytestmark = IN_BROWSER

MARKUP = """<img src=x onerror=alert(1)></pre></title>"'><script>alert(2)</script>{{7*7}}"""
LAYOUT = """[
  document.querySelector(".top").offsetHeight < 60,
  document.documentElement.scrollWidth <= innerWidth,
  [...document.querySelectorAll("table bdi")].filter((w) => w.offsetHeight > 30).map((w) => w.textContent),
]"""


def test_old_figures_never_look_current(visit, sql):
    page = visit()
    sql("alter view conveyor.pause_status rename to hidden")
    poll(page)
    expect(page.locator("#stale")).to_contain_text("conveyor-pg migrate")
    sql("alter view conveyor.hidden rename to pause_status")
    poll(page)
    expect(page.locator("#stale")).to_be_hidden()
    page.get_by_role("button", name="Live").click()
    act(page, "Pause…", queue_name="__all__")
    expect(page.locator("h1")).to_contain_text("1 pause")
    expect(page.locator("#stale")).to_contain_text("updates are off")


def test_an_error_page_can_still_pause(visit, sync_app):
    page = visit()
    page.goto(f"{page.home}job?id=1")
    expect(page.locator("h1")).to_have_text("Not found")
    act(page, "Pause…", queue_name="__all__")
    expect(page.get_by_role("status")).to_contain_text("Paused every job")
    assert sync_app.queue().is_paused()


def test_markup_is_inert_and_every_page_fits_a_dark_phone(visit, sync_app):
    def handler(job):
        job.log(MARKUP)
        job.update_progress(MARKUP)
        raise Unrecoverable(MARKUP)

    name = f"{MARKUP}\r\n\N{RIGHT-TO-LEFT OVERRIDE}x"
    queue = sync_app.queue(MARKUP)
    sync_app.worker({name: handler}, MARKUP)
    job = queue.add(name, {MARKUP: MARKUP}, dedup_key=MARKUP, group=MARKUP, meta={MARKUP: MARKUP})
    wait_for_state(queue, job, "failed")
    queue.every("1h", name)
    queue.set_limit(name, rate="1/s")
    queue.set_breaker(name)
    queue.pause(name, reason=MARKUP, hold=MARKUP, actor=MARKUP)
    held = queue.add(name)

    page = visit(360, color_scheme="dark", is_mobile=True)
    expect(page.locator("figure").first).to_be_visible()
    paths = [
        "jobs",
        "failures",
        "groups",
        "workers",
        "limits",
        "schedules",
        "history",
        f"job?id={job.id}",
    ]
    for path in [*paths, f"job?id={held.id}", ""]:
        page.goto(page.home + path)
        expect(page.locator("main")).to_contain_text("<script>alert(2)</script>{{7*7}}")
        assert "\N{RIGHT-TO-LEFT OVERRIDE}" not in page.content()
        assert page.locator("main img, body script").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(15, 18, 24)"
    page.get_by_role("button", name="Resume").click()
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text(f"Lifted: '{MARKUP[:20]}")
    assert not queue.is_paused(name)


def test_on_a_phone_the_bulk_buttons_and_the_tallest_dialog_fit(visit, sync_app):
    job = sync_app.queue().add("send")
    page = visit(390)
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(f"{page.home}jobs?job_name=send")
    expect(page.get_by_role("button", name="Remove all")).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.goto(f"{page.home}job?id={job.id}")
    page.get_by_role("button", name="Edit").click()
    expect(page.get_by_role("dialog").locator(".preview")).not_to_be_empty()
    expect(page.get_by_role("button", name="Save")).to_be_in_viewport(ratio=1)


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


def test_on_a_laptop_the_top_bar_is_one_line_and_no_word_is_broken(visit, sync_app):
    queue = sync_app.queue("notifications")
    queue.add("acknowledgement", group="internationalisation")
    queue.set_group_limit(concurrency=200, rate="5000/min")
    queue.pause(group="internationalisation")
    page = visit()
    for path in ("", "jobs", "groups"):
        page.goto(page.home + path)
        for width in (900, 1024, 1280, 1440):
            page.set_viewport_size({"width": width, "height": 720})
            assert page.evaluate(LAYOUT) == [True, True, []], (path, width)


def test_long_python_names_wrap_and_push_no_button_off_a_small_laptop(visit, sync_app):
    name = "billing.tasks.reconcile_subscription_invoices_with_ledger"
    queue = sync_app.queue("customer_data_platform_exports")
    sync_app.worker({name: print}, queue.name)
    queue.cron("0 9 * * MON", name, tz="America/Argentina/Buenos_Aires")
    queue.set_breaker(name)
    page = visit(900)
    for path in ("workers", "schedules", "limits"):
        page.goto(page.home + path)
        expect(page.locator("tbody")).to_contain_text(name)
        assert page.evaluate("document.documentElement.scrollWidth") <= 900, path
