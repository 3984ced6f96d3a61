"""The overview says what is stuck, and its figures agree with each other."""

from playwright.sync_api import expect

from conveyor_pg import NewJob
from tests.dashboard.browser.support import IN_BROWSER
from tests.support import Recorder, wait_for_state

pytestmark = IN_BROWSER


def test_a_name_that_no_worker_takes_and_a_dead_workers_job_are_flagged(visit, sync_app, sql):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("typo")] * 2)
    sync_app.worker({"send": Recorder()})
    wait_for_state(queue, queue.add("send"), "completed")
    orphan = sync_app.queue("other").add("resize")
    sql("update conveyor.jobs set state = 'active', worker_id = 'dead' where id = %s", orphan.id)
    page = visit()
    expect(page.locator("#untaken")).to_contain_text("typo in q (2 runnable)")
    expect(page.locator("tr", has_text="no worker takes it")).to_contain_text("typo")
    expect(page.locator("#totals")).to_contain_text("Running0")
    expect(page.locator("figure.run-times")).to_contain_text("at most")
    page.locator("#abandoned a").click()
    expect(page.locator("tr", has_text="resize")).to_contain_text("Its worker is gone")
    page.goto(f"{page.home}run-times")
    expect(page.locator("tbody tr")).to_contain_text(["send"])


def test_one_queues_view_says_why_a_pause_of_every_queue_holds_more(visit, sync_app, sql):
    sync_app.queue().add_bulk([NewJob("send")] * 10)
    sync_app.queue("other").add_bulk([NewJob("resize")] * 150)
    sql("insert into paused_job_names (queue_name) values ('__all__')")
    page = visit()
    page.goto(f"{page.home}?queue_name=q")
    expect(page.locator("#headline")).to_have_text("1 pause is holding 10 jobs in this queue")
    expect(page.locator(".pause")).to_contain_text("Held in all queues160")

    page.get_by_role("button", name="Pause…", exact=True).click()
    dialog = page.get_by_role("dialog")
    dialog.locator("[name=queue_name]").select_option("other")
    dialog.locator("[name=job_name]").focus()
    expect(page.locator("#job-names option")).to_have_count(1)
    expect(page.locator("#job-names option")).to_have_attribute("value", "resize")
