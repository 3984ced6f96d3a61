"""Workers, limits, breakers and schedules."""

import re

from playwright.sync_api import expect

from conveyor_pg import Batch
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


def test_settings_times_and_text_are_shown_as_they_are(visit, sync_app):
    reason = "a\N{NO-BREAK SPACE}b 日本\N{IDEOGRAPHIC SPACE}語 می\u200cزند 👩\u200d💻\tend"
    queue = sync_app.queue()
    queue.every("1500ms", "tick")
    queue.cron("0 9 * * *", "digest", tz="Asia/Tokyo")
    queue.set_limit(concurrency=3)
    queue.set_breaker("send-email", cooldown="1h 1s", per_group=True)
    queue.pause("send-email", hold="breaker", reason=reason)
    worker = sync_app.worker(Batch(Recorder(), size=64), "other", concurrency=2)
    sync_app.store.pause_worker(worker.id, reason="bad disk")
    page = visit()
    assert page.locator(".reason").text_content() == reason
    expect(page.get_by_role("article")).to_contain_text("when a canary succeeds")
    page.goto(page.home + "schedules")
    expect(page.locator("tbody")).to_contain_text(re.compile("09:00:00 JST.*every 1.5s", re.S))
    page.goto(page.home + "workers")
    expect(page.locator("tbody")).to_contain_text(re.compile("up to 2 batches.*bad disk", re.S))

    page.goto(page.home + "limits")
    dialog = page.get_by_role("dialog")
    page.get_by_role("button", name="Change: 'send-email' in queue 'q'").click()
    expect(dialog.get_by_label("Try one again after")).to_have_value("1h 1s")
    expect(dialog.locator("[name=per_group]")).to_have_value("true")
    page.keyboard.press("Escape")
    page.get_by_role("button", name="New limit…").click()
    dialog.locator("[name=queue_name]").select_option("other")
    expect(dialog).to_contain_text("There is no limit")
    page.keyboard.press("Escape")
    queue.add("a")
    page.get_by_role("button", name="New limit…").click()
    dialog.locator("[name=queue_name]").select_option("q")
    expect(dialog.get_by_label("At once")).to_have_attribute("placeholder", "3")
