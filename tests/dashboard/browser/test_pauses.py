"""Pauses, ramps and canaries."""

import re

from playwright.sync_api import expect

from conveyor_pg import NewJob
from tests.dashboard.browser.support import IN_BROWSER, act
from tests.support import Recorder, wait_for

pytestmark = IN_BROWSER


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
        re.compile(r"vendor down\s+Paused by on-call.*in (29m|30m)", re.S)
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
    expect(page.get_by_role("status")).to_contain_text("Lifted: every job in queue 'q'")
    assert sync_app.store.get_pauses() == []


def test_a_resume_under_two_holds_says_what_still_holds_the_jobs(visit, sync_app):
    queue = sync_app.queue()
    queue.add("a"), sync_app.queue("other").add("a")
    queue.pause("a", reason="bounces")
    sync_app.store.pause_all(hold="deploy")
    page = visit()
    page.get_by_role("button", name="Resume: 'a' in queue 'q'").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Ramp up over").fill("5m")
    expect(dialog).to_contain_text(re.compile("once nothing holds them.*Still paused.*'deploy'"))
    assert len(queue.get_pauses()) == 2
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text(re.compile("Lifted.*'default'.*'deploy'"))
    expect(page.locator("#pauses")).to_contain_text("still held by hold deploy")
    assert "a second" not in page.locator("#pauses").inner_text()

    page.goto(page.home + "?queue_name=q")
    expect(page.locator("h1")).to_have_text("1 pause is holding 1 job in this queue")
    expect(page.get_by_role("article")).to_contain_text(re.compile(r"Held in all queues\s*2"))
    page.goto(page.home + "history")
    expect(page.locator("tr", has_text="resumed, still held")).not_to_contain_text("bounces")
    expect(page.locator(".badge.resumed")).to_have_count(0)


def test_a_card_shows_how_each_canary_ended(visit, sync_app):
    def handler(job):
        if job.data < 2:
            raise KeyError("still down")

    queue = sync_app.queue()
    queue.pause()
    jobs = [queue.add("a", n, backoff="1h") for n in range(6)]
    sync_app.worker(handler)
    page = visit()
    act(page, "Canary: every job in queue 'q'", count="5")
    canaries = page.get_by_role("list", name="Canaries").get_by_role("listitem")
    expect(canaries).to_have_text(
        ["2 canaries failed, and will retry 1 2", "3 canaries completed 3 4 5"]
    )
    expect(canaries.get_by_role("link").first).to_have_attribute("href", f"./job?id={jobs[0].id}")


def test_slips_in_a_pause_are_pointed_out(visit, sync_app):
    queue = sync_app.queue()
    queue.add("send"), sync_app.queue("other").add("elsewhere")
    queue.pause("send", reason="bounces", actor="ada")
    page = visit()
    toasts = page.get_by_role("status")
    dialog = act(page, "Pause: 'send' in queue 'q'", reason="mine", duration="10")
    expect(dialog).to_contain_text("Give a unit")
    dialog.get_by_label("For how long").fill("10m")
    page.keyboard.press("Enter")
    expect(toasts).to_contain_text("paused already, by 'ada', until it is resumed: 'bounces'")
    expect(page.get_by_role("article")).to_contain_text("bounces on-call adds: mine Paused by ada")

    page.get_by_role("button", name="Pause…", exact=True).click()
    dialog.locator("[name=queue_name]").select_option("q")
    dialog.get_by_label("Job name").focus()
    expect(page.locator("#job-names option")).to_have_attribute("value", "send")
    dialog.get_by_label("Job name").fill("sned")
    dialog.get_by_label("For how long").fill("10m")
    expect(dialog).to_contain_text("No job or worker is known for 'sned'")
    page.keyboard.press("Enter")
    expect(toasts).to_contain_text(
        re.compile(r"'sned'.*until 20.* UTC \(in .*no job or worker is known")
    )
    page.goto(page.home + "limits")
    act(page, "New limit…", queue_name="q", job_name="sned", concurrency="1")
    expect(toasts).to_contain_text("The limit stands, but no job or worker is known")
    act(page, "New breaker…", queue_name="q", job_name="sedn")
    expect(toasts).to_contain_text("The breaker stands, but no job or worker is known")
