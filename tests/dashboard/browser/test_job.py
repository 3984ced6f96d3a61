"""The page of one job."""

from playwright.sync_api import expect

from conveyor_pg import NewJob, Steps, Unrecoverable
from tests.dashboard.browser.support import IN_BROWSER, act
from tests.support import Recorder, wait_for, wait_for_state

pytestmark = IN_BROWSER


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


def show(page, job):
    page.goto(f"{page.home}job?id={job.id}")
    return page


def preview(page, button):
    page.get_by_role("button", name=button, exact=True).click()
    return page.get_by_role("dialog").locator(".preview")


def confirm(page):
    page.get_by_role("dialog").get_by_role("button").last.click()
    return page.locator(".toast").last


def test_a_job_that_is_asked_to_stop_or_whose_worker_died_says_so(visit, sync_app, sql):
    queue, handler = sync_app.queue(), Recorder(is_open=False)
    job = queue.add("a")
    sync_app.worker(handler)
    wait_for(lambda: handler.jobs)
    page = show(visit(), job)
    expect(preview(page, "Cancel: job 1")).to_contain_text("This asks job 1 'a' to stop.")
    expect(confirm(page)).to_contain_text("has been asked to stop")
    page.reload()
    expect(page.locator("h1")).to_contain_text("Asked to stop")
    expect(page.locator("h1")).not_to_contain_text("gone")
    page.goto(f"{page.home}jobs")
    expect(page.locator("tbody")).to_contain_text("Asked to stop")

    orphan = sync_app.queue("unserved").add("a")
    sql("update conveyor.jobs set state = 'active', worker_id = 'dead' where id = %s", orphan.id)
    expect(show(page, orphan).locator("h1 .badge")).to_have_text(["active", "Its worker is gone"])
    expect(preview(page, "Cancel: job 2")).to_contain_text("until another worker rescues it")


def test_a_retry_says_when_the_job_will_run(visit, sync_app, sql):
    queue = sync_app.queue()
    reminder, snoozed = queue.add("a", delay="3d 1h"), queue.add("a", delay="3d 1h")
    sql("update conveyor.jobs set claim = 1 where id = %s", snoozed.id)
    assert queue.cancel(reminder.id) and queue.cancel(snoozed.id)
    page = show(visit(), reminder)
    expect(preview(page, "Retry: job 1")).to_contain_text("It is due in 3d")
    expect(confirm(page)).to_contain_text("It is due in 3d")
    assert queue.get_job(reminder.id).run_at == reminder.run_at
    said = preview(show(page, snoozed), "Retry: job 2")
    expect(said).to_contain_text("It is due now.Before it was cancelled, it was due in 3d")


def test_a_wide_flow_shows_its_failures_first_and_each_can_be_read_whole(visit, sync_app):
    def handle(job):
        job.log(f"<b>line</b> of attempt {job.attempt}")
        if job.name == "bad":
            raise (KeyError if job.attempt == 1 else Unrecoverable)("long " * 200 + "the end")

    children = [NewJob("good")] * 198 + [NewJob("middle", children=[NewJob("bad", backoff=0)])]
    root = sync_app.store.add_flow(
        NewJob("root", queue_name="q", children=[*children, children[0]])
    )
    sync_app.worker(handle, concurrency=20)
    wait_for_state(sync_app.queue(), root, "failed")
    page = show(visit(), root)
    first = page.locator(".tree li").first
    expect(first).to_contain_text("middle")
    expect(page.locator("#children .heading")).to_contain_text("199 completed")
    first.get_by_role("link", name="Unrecoverable").click()
    latest, earlier = page.locator("#errors details").all()
    expect(latest.get_by_label("The whole message")).to_contain_text("the end")
    expect(latest.locator(".log")).to_have_text("<b>line</b> of attempt 2")
    expect(earlier.locator(".log")).to_have_text("<b>line</b> of attempt 1")


def test_a_job_is_added_edited_signalled_run_again_and_removed(visit, sync_app, sql):
    queue, stored = sync_app.queue(), "select data::text from conveyor.jobs"
    exact = '{"n": 123456789012345678901234567890, "s": "</textarea>\u202eمی\u200cزند", '
    exact += '"x": 0.10000000000000000001}'
    page = visit()
    page.goto(f"{page.home}jobs?queue_name=q")
    act(page, "Add a job…", job_name="a", data_json=exact, delay="1h")
    expect(page.locator(".toast")).to_contain_text("Added job 1")
    assert sql.value(stored) == exact

    job = queue.get_job(1)
    preview(show(page, job), "Edit: job 1")
    payload = page.get_by_role("dialog").get_by_label("Payload")
    assert "\\u202eمی\u200cزند" in payload.input_value()
    payload.fill(payload.input_value().replace('"n": 1', '"n": 9'))
    expect(confirm(page)).to_contain_text("Changed job 1: a new payload.")
    assert sql.value(stored) == exact.replace('"n": 1', '"n": 9')

    queue.update_job(1, data="x" * 100_000)
    expect(act(show(page, job), "Edit: job 1", delay="0")).to_be_hidden()
    assert wait_for_state(queue, job, "waiting").data == "x" * 100_000

    sync_app.worker(lambda job: Steps(job).wait_for("approval"))
    wait_for_state(queue, job, "delayed")
    act(show(page, job), "Send signal: approval", data_json=str(2**64 + 1))
    assert queue.wait_until_finished(1, 20) == 2**64 + 1
    expect(preview(show(page, job), "Run again: job 1")).to_contain_text("done twice")
    confirm(page)
    wait_for_state(queue, job, "delayed")
    act(show(page, job), "Remove: job 1")
    wait_for(lambda: queue.get_job(1) is None)
