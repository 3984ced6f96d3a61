"""The page of one job."""

from playwright.sync_api import expect

from tests.dashboard.browser.support import IN_BROWSER, act
from tests.support import wait_for_state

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
