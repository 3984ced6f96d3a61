"""Finding jobs and changing many of them."""

import re

import pytest
from playwright.sync_api import expect

from conveyor_pg import NewJob
from conveyor_pg._ops.search import bulk
from conveyor_pg.dashboard._pages import lists
from tests.dashboard.browser.support import IN_BROWSER, poll
from tests.dashboard.test_lists import fail

pytestmark = IN_BROWSER


@pytest.fixture(autouse=True)
def no_search_is_slow(monkeypatch):
    for name in ("FIRST_TRY", "QUICK"):
        monkeypatch.setattr(lists, name, 60)


def confirm(page, button, promise):
    page.get_by_role("button", name=button).click()
    dialog = page.get_by_role("dialog")
    expect(dialog).to_contain_text(promise)
    dialog.get_by_role("button").last.click()
    return dialog


def test_a_number_is_both_an_id_and_text_and_a_slow_search_is_not_polled(
    visit, sync_app, monkeypatch
):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("a", {"order": 2}), NewJob("b")])
    monkeypatch.setattr(lists, "QUICK", 0)
    page = visit()
    page.keyboard.press("/")
    page.keyboard.type(" 2 \n")
    expect(page.locator("#by-id tbody th")).to_have_text("2")
    expect(page.locator("#listing tbody tr")).to_contain_text('{"order": 2}')
    expect(page.locator("#total")).to_contain_text("1 job when last counted")
    queue.add("a", "2")
    poll(page)
    expect(page.locator("#listing tbody tr")).to_have_count(1)
    page.get_by_role("button", name="Search again").click()
    expect(page.locator("#listing tbody tr")).to_have_count(2)
    page.get_by_role("button", name="Count again").click()
    expect(page.locator("#total")).to_contain_text("2 jobs")


def test_a_cause_leads_to_its_jobs_and_retry_all_acts_on_what_is_shown(visit, sync_app, sql):
    queue = sync_app.queue()
    sync_app.store.add_flow(NewJob("a", queue_name="q", children=[NewJob("child")]))
    queue.add_bulk([NewJob("a"), NewJob("b"), NewJob("b")])
    queue.cancel(1)
    fail(sql, "name in ('a', 'b')")
    fail(sql, "id = 5", "Timeout")
    page = visit()
    page.get_by_role("link", name="Failures", exact=True).click()
    expect(page.locator("h1")).to_have_text("4 failed jobs, with 3 causes")
    page.get_by_role("link", name="Timeout").click()
    expect(page.locator("tbody th")).to_have_text(["5"])
    page.go_back()
    confirm(page, "Retry: each Timeout", "This retries 1 job")
    expect(page.locator("h1")).to_have_text("3 failed jobs, with 2 causes")

    page.goto(page.home + "jobs?queue_name=q&state=failed")
    page.locator("#filter").get_by_label("Job name").fill("b ")
    page.get_by_role("button", name="Filter").click()
    expect(page.locator("tbody th")).to_have_text(["4"])
    page.go_back()
    expect(page.locator("tbody th")).to_have_text(["4", "3", "1"])
    expect(page.locator("#filter").get_by_label("Job name")).to_have_value("")
    confirm(page, "Retry all", "3 jobs and 1 descendant, 4 in all: the failed jobs in queue 'q'.")
    expect(page.get_by_role("status")).to_contain_text("Retried 3 jobs and 1 descendant")
    expect(page.locator("#listing")).to_contain_text("No such jobs")


def test_ticks_and_rows_hold_still_and_older_is_older(visit, sync_app, sql):
    first = 2**53 + 1
    sql(f"alter table conveyor.jobs alter id restart with {first}")
    queue = sync_app.queue()
    queue.add_bulk([NewJob("a")] * 52)
    page = visit()
    page.goto(page.home + "jobs")
    rows, boxes = page.locator("tbody th"), page.locator("tbody [type=checkbox]")
    boxes.nth(0).click()
    boxes.nth(2).click(modifiers=["Shift"])
    page.locator("h1").click()
    queue.add_bulk([NewJob("newer")] * 5)
    poll(page)
    expect(page.locator("#total")).to_have_text("57 jobs")
    expect(rows.first).to_have_text(str(first + 51))
    confirm(page, "Cancel: the ticked jobs", re.compile("This cancels 3 jobs.*Ordered jobs behind"))
    expect(page.locator("tbody .cancelled")).to_have_count(3)
    assert [job.id - first for job in queue.get_jobs("cancelled")] == [51, 50, 49]

    rows.first.hover()
    queue.add_bulk([NewJob("newer")] * 5)
    poll(page)
    expect(rows.last).to_have_text(str(first + 7))
    page.get_by_role("link", name="Older").evaluate("link => link.click()")
    expect(rows.first).to_have_text(str(first + 6))
    with page.expect_download() as download:
        page.get_by_role("link", name="JSON Lines").click()
    assert len(download.value.path().read_bytes().splitlines()) == 62


def test_a_long_change_shows_progress_and_says_what_was_done_when_a_proxy_gives_up(
    visit, sync_app, monkeypatch
):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("a")] * 4)
    monkeypatch.setattr(bulk, "BATCH", 1)
    page, steps = visit(), []

    def proxy(route):
        body = route.request.post_data_json
        if body.get("dry_run"):
            return route.continue_()
        steps.append(route)
        return None if len(steps) == 3 else route.continue_(post_data=body | {"timeout": 0.000001})

    page.route("**/api/cancel-jobs", proxy)
    page.goto(page.home + "jobs")
    dialog = confirm(page, "Cancel all", "This cancels 4 jobs")
    expect(dialog).to_contain_text("Cancelled 2 jobs so far")
    expect(dialog.get_by_role("progressbar")).to_be_visible()
    while len(steps) < 3:
        page.wait_for_timeout(5)
    steps[2].fulfill(status=504, body="Gateway Timeout")
    expect(dialog.get_by_role("alert")).to_contain_text("Cancelled 2 jobs so far")
    dialog.get_by_role("button").last.click()
    expect(page.get_by_role("status")).to_contain_text("Cancelled 4 jobs.")


def test_a_list_flags_a_dead_workers_job_and_a_cut_error_leads_to_the_whole(visit, sync_app, sql):
    sync_app.queue().add_bulk([NewJob("a")] * 2)
    fail(sql, "id = 1", message="long " * 200 + "and its end")
    sql("""update conveyor.jobs set state = 'active', worker_id = 'dead', cancel_requested = true
           where id = 2""")
    page = visit()
    page.goto(page.home + "jobs")
    flags = page.locator("tbody tr").first.locator(".badge")
    expect(flags).to_have_text(["active", "Asked to stop", "Its worker is gone"])
    page.get_by_role("link", name="The whole error of job 1").click()
    expect(page.locator("#errors").get_by_text("and its end").last).to_be_visible()
