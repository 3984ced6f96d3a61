"""Pauses that jobs bring about: circuit breakers, and `raise PauseJobName`."""

import json
import sys
from datetime import timedelta
from itertools import pairwise

import pytest

from conveyor_pg import NewJob, PauseJobName, Snooze
from tests.support import PROMPTLY, Recorder, run, stays, wait_for, wait_for_state


def test_a_handler_pauses_its_name_for_everyone_and_keeps_its_attempt(app, queue):
    runs, errors = [], []

    def handler(job):
        runs.append(job)
        if job.started_at < runs[0].started_at + timedelta(seconds=0.5):
            raise PauseJobName("700ms", reason="HTTP 429")

    queue.pause("a", hold="start")
    jobs = queue.add_bulk([NewJob("a", max_attempts=1)] * 20)
    for _ in range(2):
        app.worker({"a": handler}, concurrency=3, store=app.new_store()).events.on(
            "error", errors.append
        )
    app.worker({"b": Recorder()})
    queue.resume("a", hold="start")
    [pause] = wait_for(lambda: [c for c in queue.get_pause_history() if c.hold == "handler"][:1])
    assert (pause.job_name, pause.hold, pause.reason) == ("a", "handler", "HTTP 429")
    wait_for_state(queue, queue.add("b"), "completed")
    assert [wait_for_state(queue, job, "completed").errors for job in jobs] == [[]] * 20
    assert {job.attempt for job in runs} == {1} and not errors
    assert not [job for job in runs if pause.happened_at < job.started_at < pause.expires_at]


class Vendor:
    def __init__(self):
        self.is_up, self.calls = False, 0

    def __call__(self, job):
        self.calls += 1
        if not self.is_up:
            raise ConnectionError(f"refused {job.name}")


@pytest.mark.slow
def test_a_breaker_trips_waits_longer_after_each_bad_canary_and_ramps_back(app, queue):
    vendor, heard = Vendor(), []
    app.store.subscribe("q", lambda event: heard.append(event.type))
    queue.add_bulk([NewJob("a", backoff=0.01, max_attempts=100)] * 200)
    queue.set_breaker("a", failures=5, within="1m", cooldown=0.1, ramp=0.5)
    for _ in range(2):
        app.worker({"a": vendor}, concurrency=2, store=app.new_store())
    [pause] = wait_for(queue.get_pauses)
    assert (pause.hold, pause.paused_by, pause.reason) == (
        "breaker",
        "breaker",
        "ConnectionError: refused a",
    )
    assert "breaker" in queue.explain(200).obstacles
    wait_for(lambda: queue.get_breakers()[0].trips >= 4)
    canaries = [c.happened_at for c in queue.get_pause_history() if c.action == "canary"]
    assert vendor.calls <= 25
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(canaries)]
    assert gaps[0] >= 0.2 and gaps[1] >= 0.4
    vendor.is_up = True
    wait_for(lambda: queue.get_job_counts()["completed"] == 200)
    assert queue.get_breakers()[0].state == "closed" and queue.get_pauses() == []
    assert heard[:3] == ["queue:breaker", "queue:paused", "queue:canary"]
    assert heard[-2:] == ["queue:resumed", "queue:ramp"]


def test_only_recent_failures_of_its_own_name_count(sync_app):
    queue = sync_app.queue(max_attempts=1)
    queue.set_breaker("a", failures=2, within=0.05)
    sync_app.worker(Vendor(), concurrency=5)
    queue.add_bulk([NewJob("b")] * 5)
    for _ in range(3):
        wait_for_state(queue, queue.add("a"), "failed")
        stays(lambda: not queue.get_pauses(), 0.1)


def test_a_breaker_never_lifts_or_passes_a_persons_pause(sync_app):
    queue, vendor = sync_app.queue(backoff=0), Vendor()
    queue.set_breaker("a", failures=1, cooldown=0.2, ramp=0)
    sync_app.worker(vendor)
    job = queue.add("a", max_attempts=100)
    wait_for(queue.get_pauses)
    mine = queue.pause("a", reason="investigating")
    queue.wait_until_idle()
    vendor.is_up, calls = True, vendor.calls
    stays(lambda: vendor.calls == calls and mine in queue.get_pauses(), 1)
    queue.resume("a")
    wait_for_state(queue, job, "completed")
    wait_for(lambda: not queue.get_pauses())


@pytest.mark.slow
def test_a_person_can_lift_or_clear_a_breaker(sync_app, cli):
    queue = sync_app.queue(max_attempts=1)
    settings = ["--failures", 2, "--cooldown", "1h", "--json"]
    assert json.loads(cli("breaker", "q", "a", *settings).stdout)[0]["state"] == "closed"
    sync_app.worker(Vendor())
    for lift in (
        ["resume", "q", "--job-name", "a", "--hold", "breaker"],
        ["breaker", "q", "a", "--clear"],
    ):
        wait_for_state(queue, queue.add("a"), "failed")
        stays(lambda: not queue.is_paused("a"), 0.1)
        queue.add("a")
        wait_for(lambda: queue.is_paused("a"))
        assert "open" in cli("status").stdout
        assert cli(*lift).returncode == 0 and not queue.is_paused("a")
    assert queue.get_breakers() == [] and "cleared" in cli("history").stdout


@pytest.mark.slow
def test_the_outage_example_recovers_with_a_breaker_and_not_without(url, tmp_path):
    done = run([sys.executable, "examples/safe_recovery.py", tmp_path / "chart.svg"], url)
    with_breaker, without = (json.loads(line) for line in done.stdout.splitlines())
    assert (with_breaker["completed"], with_breaker["overloads"]) == (10_000, 0)
    assert without["overloads"] >= 1 and without["completed"] < 10_000
    assert (tmp_path / "chart.svg").read_text().startswith("<svg")


def test_a_canary_that_proves_nothing_is_followed_by_a_cooldown(sync_app):
    queue, runs = sync_app.queue(), []

    def handler(job):
        runs.append(job)
        raise Snooze("1h") if job.id > 1 else RuntimeError

    queue.set_breaker("a", failures=1, cooldown=0.2)
    sync_app.worker(handler)
    queue.add("a", max_attempts=1)
    wait_for(queue.get_pauses)
    queue.add_bulk([NewJob("a")] * 50)
    wait_for(lambda: len(runs) >= 3)
    assert (runs[2].started_at - runs[1].started_at).total_seconds() >= 0.2


def test_a_console_that_holds_a_breakers_or_handlers_pause_stalls_no_worker(sync_app, console):
    queue, vendor = sync_app.queue(), Vendor()

    def pauses_its_name(job):
        raise PauseJobName("1h")

    queue.set_breaker("a", failures=1, cooldown=0.2)
    sync_app.worker({"a": vendor, "b": Recorder(), "c": pauses_its_name})
    queue.add("a", backoff=0, max_attempts=100)
    wait_for(queue.get_pauses)
    console("update paused_job_names set reason = 'thinking'")
    console("insert into paused_job_names values ('q', 'c', 'handler')")
    vendor.is_up = True
    wait_for_state(queue, queue.add("c"), "delayed", PROMPTLY)
    stays(lambda: wait_for_state(queue, queue.add("b"), "completed", PROMPTLY), 0.6)
    console.rollback()
    wait_for(lambda: not queue.get_pauses())


def test_settings_that_are_left_out_take_the_same_defaults_everywhere(queue, sql, cli):
    queue.set_breaker("python")
    sql("select conveyor.set_breaker('q', 'sql')")
    assert cli("breaker", "q", "cli").returncode == 0
    queue.set_breaker("python-no-ramp", ramp=0)
    assert {
        b.job_name: (b.failures, b.within.seconds, b.cooldown.seconds, b.ramp.seconds)
        for b in queue.get_breakers()
    } == dict.fromkeys(["python", "sql", "cli"], (5, 60, 30, 60)) | {
        "python-no-ramp": (5, 60, 30, 0)
    }
