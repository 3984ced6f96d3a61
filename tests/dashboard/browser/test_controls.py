"""Workers, limits, breakers and schedules."""

import re

from playwright.sync_api import expect

from tests.dashboard.browser.support import IN_BROWSER, act
from tests.support import Recorder, wait_for

pytestmark = IN_BROWSER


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
