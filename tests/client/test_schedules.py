import random
import time
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from conveyor_pg._ops.schedules import next_cron_tick
from tests.support import PROMPTLY, Recorder, stays, wait_for, wait_until_asleep


def test_a_new_schedule_wakes_a_worker_and_stops_at_max_runs(app, queue, sql):
    handler = Recorder()
    app.worker(handler)
    wait_until_asleep(sql)
    queue.every(0.1, "tick", {"n": 1}, max_runs=3, priority=2)
    wait_for(lambda: handler.jobs, 0.1 + PROMPTLY)
    wait_for(lambda: len(handler.jobs) == 3)
    queue.every(0.1, "tick", {"n": 1}, max_runs=3, priority=2)
    stays(lambda: len(handler.jobs) == 3)
    assert {(job.name, job.data["n"], job.priority) for job in handler.jobs} == {("tick", 1, 2)}
    [schedule] = queue.get_schedules()
    assert (schedule.key, schedule.runs, schedule.next_run_at) == ("tick", 3, None)


def test_registering_again_keeps_its_place_and_new_timing_resets_it(queue):
    first = queue.every("1h", "a", 1)
    again = queue.every("1h", "a", 2)
    assert (again.next_run_at, again.data) == (first.next_run_at, 2)
    assert queue.every("2h", "a").next_run_at > first.next_run_at + timedelta(minutes=59)
    daily = queue.cron("@daily", "a", key="nightly", tz=ZoneInfo("Asia/Tokyo"))
    assert daily.next_run_at.astimezone(UTC).strftime("%H:%M") == "15:00"
    assert queue.cron("@daily", "b").next_run_at.astimezone(UTC).hour == 0
    assert [queue.remove_schedule("a"), queue.remove_schedule("a")] == [True, False]
    assert [schedule.key for schedule in queue.get_schedules()] == ["b", "nightly"]


@pytest.mark.slow
def test_start_and_end_bound_the_ticks(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder()
    sync_app.worker(handler)
    start = sql.value("select date_trunc('second', now()) + '2 s'")
    queue.cron("* * * * * *", "a", start=start, end=start + timedelta(seconds=1))
    wait_for(lambda: queue.get_schedules()[0].next_run_at is None and len(handler.jobs) == 2)
    assert [job.run_at for job in handler.jobs] == [start, start + timedelta(seconds=1)]


@pytest.mark.slow
def test_each_tick_fires_once_while_five_workers_restart_and_every_run_fails(sync_app, sql):
    queue, rng = sync_app.queue(), random.Random(1)
    workers = [sync_app.worker(lambda job: 1 / 0, store=sync_app.new_store()) for _ in range(5)]
    queue.every(0.05, "tick", max_runs=40, backoff="1h")
    while queue.get_schedules()[0].next_run_at:
        (worker := rng.choice(workers)).close()
        worker.start()
        time.sleep(0.02)
    wait_for(lambda: queue.get_job_counts()["delayed"] == 40)
    assert sql.value("select count(*) from conveyor.jobs") == 40
    gaps = [
        b - a for (a,), (b,) in pairwise(sql("select created_at from conveyor.jobs order by id"))
    ]
    assert sum(gaps, timedelta()) > timedelta(seconds=0.05 * 30)


def test_ticks_are_distinct_and_do_not_drift(sync_app):
    handler = Recorder()
    for _ in range(3):
        sync_app.worker(handler, store=sync_app.new_store())
    sync_app.queue().every(0.03, "tick", max_runs=20)
    wait_for(lambda: len(handler.jobs) == 20)
    ticks = {job.run_at for job in handler.jobs}
    assert len(ticks) == 20 and {
        (tick - min(ticks)) % timedelta(seconds=0.03) for tick in ticks
    } == {timedelta()}


@pytest.mark.parametrize("during", ["a pause", "an outage"])
def test_ten_missed_ticks_leave_one_run_waiting(sync_app, during):
    queue, handler = sync_app.queue(), Recorder()
    queue.pause()
    worker = sync_app.worker(handler, start=during == "a pause")
    first = queue.every(0.05, "tick").next_run_at
    time.sleep(0.5)
    worker.start()
    wait_for(lambda: queue.get_schedules()[0].next_run_at > first + timedelta(seconds=0.5))
    assert queue.get_job_counts()["waiting"] == queue.get_schedules()[0].runs == 1
    queue.resume()
    wait_for(lambda: len(handler.jobs) >= 3)


@pytest.mark.parametrize(
    "day", [datetime(2027, 3, 27, tzinfo=UTC), datetime(2027, 10, 30, tzinfo=UTC)]
)
def test_a_daily_tick_fires_once_a_day_across_a_clock_change(day):
    # From every ten minutes, as workers that restart at any time would ask.
    moments = [day + timedelta(minutes=10 * n) for n in range(6 * 48)]
    ticks = [next_cron_tick("30 2 * * *", "Europe/Paris", moment) for moment in moments]
    assert all(tick > moment for tick, moment in zip(ticks, moments, strict=True))
    dates = [tick.astimezone(ZoneInfo("Europe/Paris")).date() for tick in sorted(set(ticks))]
    assert [later - earlier for earlier, later in pairwise(dates)] == [timedelta(days=1)] * 2


def test_a_bad_schedule_is_refused(queue):
    now = datetime.now(UTC)
    for call, message in [
        (lambda: queue.cron("61 * * * *", "a"), "Bad minute"),
        (lambda: queue.cron("@sometimes", "a"), "not a cron expression"),
        (lambda: queue.cron("0 0 30 2 *", "a"), "day-of-month"),
        (lambda: queue.cron("@daily", "a", tz="Mars/Base"), "not a time zone"),
        (lambda: queue.every(0, "a"), "interval"),
        (lambda: queue.every(1, "a", delay=1), "cannot take the option delay"),
        (lambda: queue.every(1, "a", float("nan")), "JSON"),
        (lambda: queue.every(1, "a", start=now, end=now - timedelta(1)), "before start"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert queue.get_schedules() == []


def test_a_schedule_that_a_worker_cannot_read_stops_no_other(sync_app, sql, caplog):
    queue, handler = sync_app.queue(), Recorder()
    queue.cron("* * * * * *", "broken")
    sql("update conveyor.schedules set tz = 'Mars/Base', next_run_at = now()")
    queue.every(0.05, "fine", max_runs=5)
    sync_app.worker(handler)
    wait_for(lambda: handler.names == ["fine"] * 5)
    assert caplog.text.count("cannot run here") == 1
