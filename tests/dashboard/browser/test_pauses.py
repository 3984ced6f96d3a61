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
    expect(page.get_by_role("status")).to_contain_text("Resumed every job in queue 'q'.")
    assert sync_app.store.get_pauses() == []
