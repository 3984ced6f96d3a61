"""The page of groups."""

import re

from playwright.sync_api import expect

from conveyor_pg import NewJob
from tests.dashboard.browser.support import IN_BROWSER, act

pytestmark = IN_BROWSER


def test_a_group_is_found_limited_paused_tried_and_resumed(visit, sync_app):
    queue, about = sync_app.queue(), "every job of group 'Quiet' in queue 'q'"
    queue.add_bulk(
        [NewJob("a", group=f"g{n // 2}") for n in range(80)] + [NewJob("a", group="Quiet")]
    )
    page = visit()
    page.goto(page.home + "groups?queue_name=q")
    expect(page.locator("#groups")).to_contain_text("the 30 busiest of 41")
    page.get_by_label("Name contains").fill("qui")
    page.keyboard.press("Enter")
    expect(page.locator("#groups tbody tr")).to_have_count(1)
    [found] = page.request.get(page.home + "api/groups?containing=QUI").json()
    assert (found["group"], found["total_groups"]) == ("Quiet", 1)

    act(page, f"Limit: {about}", concurrency="2")
    expect(page.locator("#groups")).to_contain_text("2 at once")
    act(page, f"Pause: {about}")
    act(page, f"Canary: {about}")
    expect(page.get_by_role("article")).to_contain_text("1 canary not started")
    act(page, f"Resume: {about}")
    expect(page.get_by_role("article")).to_have_count(0)
    act(page, "Limit each group…", rate="5/s")
    expect(page.locator("#groups")).to_contain_text("2 at once, 5/s")
    page.get_by_role("button", name=f"Limit: {about}").click()
    expect(page.get_by_role("dialog")).to_contain_text("that of each group applies: 5/s")
    page.keyboard.press("Escape")
    act(page, "Breaker for each group…", job_name="a")
    expect(page.get_by_role("status")).to_contain_text(
        re.compile("pauses a group after 5 failures")
    )
    act(page, "Breaker for each group…", job_name="a", per_group="", failures="9")
    expect(page.get_by_role("status")).to_contain_text("pauses a group after 9 failures")
