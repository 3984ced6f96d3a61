import asyncio
import random
import sys
import time
from datetime import UTC, datetime, timedelta, timezone
from itertools import pairwise
from zoneinfo import ZoneInfo

import pytest

from conveyor_pg import AsyncQueue, AsyncStore, InvalidValue, NewJob
from conveyor_pg._ops.schedules.timing import next_cron_tick
from conveyor_pg.doctor import examine
from tests.support import PROMPTLY, Recorder, run, stays, wait_for, wait_until_asleep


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


def test_registering_again_keeps_its_place_and_new_timing_resets_it(app, queue):
    first = queue.every("1h", "a", 1)
    again = app.queue().every("1h", "a", 2)
    assert (again.next_run_at, again.data) == (first.next_run_at, 2)
    assert queue.every("2h", "a", key="a").next_run_at > first.next_run_at + timedelta(minutes=59)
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


@pytest.mark.slow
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
        (lambda: queue.cron("@daily", "a", tz="../etc/passwd"), "not a time zone"),
        (lambda: queue.cron("0 0 * * 9-2", "a"), "Bad day-of-week"),
        (lambda: queue.cron("0 0 * * MONTH", "a"), "Bad day-of-week"),
        (lambda: queue.every(1, "a", children=[NewJob("b")]), "no children"),
        (lambda: queue.every(0, "a"), "interval"),
        (lambda: queue.every(1, "a", delay=1), "cannot take the option delay"),
        (lambda: queue.every(1, "a", float("nan")), "JSON"),
        (lambda: queue.every(1, "a", start=now, end=now - timedelta(1)), "before start"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert queue.get_schedules() == []


@pytest.mark.slow
def test_schedules_that_a_worker_cannot_read_stop_no_other_and_doctor_names_them(
    sync_app, sql, url, caplog
):
    queue, handler = sync_app.queue(), Recorder()
    queue.cron("* * * * * *", "broken")
    sql("update conveyor.schedules set tz = 'Mars/Base', next_run_at = now() - interval '1 h'")
    sql("""insert into conveyor.schedules (queue_name, key, job, cron, tz, next_run_at)
           select queue_name, 'copy-' || n, job, cron, tz, next_run_at
           from conveyor.schedules, generate_series(1, 2500) n""")
    queue.every(0.05, "fine", max_runs=5)
    sync_app.worker(handler)
    wait_for(lambda: handler.names == ["fine"] * 5)
    assert caplog.text.count("cannot run here") == 1
    [finding] = [each for each in examine(url) if each.check == "schedules"]
    assert finding.remedy and "'Mars/Base' is not a time zone" in finding.message
    assert finding.message.startswith("'broken' in queue 'q' and 2,500 more like it cannot fire")


def test_a_second_schedule_under_a_default_key_is_refused(queue):
    for _ in range(2):
        first = queue.cron("0 9 * * *", "digest", {"team": "sales", "n": 1})
    assert queue.cron("0 9 * * *", "digest", {"n": 1, "team": "sales"}, tz="utc") == first
    for second in [
        lambda: queue.cron("0 17 * * *", "digest", first.data),
        lambda: queue.cron("0 9 * * *", "digest", {"team": "support"}),
        lambda: queue.cron("0 9 * * *", "digest", first.data, tz="Asia/Tokyo"),
        lambda: queue.every("1h", "digest", first.data),
    ] * 2:
        with pytest.raises(InvalidValue, match="give each its own key="):
            second()
    assert queue.get_schedules() == [first]
    queue.cron("0 17 * * *", "digest", key="evening")
    assert queue.cron("0 8 * * *", "digest", key="digest").cron == "0 8 * * *"
    queue.remove_schedule("digest")
    assert queue.cron("0 7 * * *", "digest").cron == "0 7 * * *"


def test_of_two_schedules_that_are_saved_at_once_under_a_default_key_one_is_refused(url):
    async def save_both():
        async with AsyncStore(url) as store:
            queue = AsyncQueue("q", store=store)
            saves = (queue.every(interval, "a") for interval in ("1h", "2h"))
            return await asyncio.gather(*saves, return_exceptions=True), await queue.get_schedules()

    (saved, refusal), stored = asyncio.run(save_both())
    assert stored == [saved] and isinstance(refusal, InvalidValue)


@pytest.mark.parametrize("max_runs", [None, 1])
def test_a_new_name_under_an_old_key_fires_while_the_old_names_job_waits(sync_app, max_runs):
    queue, handler = sync_app.queue(), Recorder()
    queue.every(0.05, "cleanup", key="nightly", max_runs=max_runs)
    sync_app.worker({"cleanup-v2": handler})
    wait_for(lambda: queue.get_job_counts()["waiting"])
    queue.every(0.05, "cleanup-v2", key="nightly", max_runs=max_runs)
    wait_for(lambda: handler.jobs)


def test_a_start_that_has_just_passed_is_the_first_run_and_an_old_one_only_sets_the_ticks(
    sync_app, sql
):
    queue, handler = sync_app.queue(), Recorder()
    start = sql.value("select date_trunc('second', now() at time zone 'UTC')").replace(tzinfo=UTC)
    for _ in range(2):
        queue.every("1h", "interval", start=start, end=start + timedelta(minutes=30))
        queue.cron(f"{start:%S %M %H} * * *", "cron", start=start)
        old = queue.every("1h", "old", start=start - timedelta(minutes=90))
        sync_app.worker(handler, start=False).drain()
    assert sorted((job.name, job.run_at) for job in handler.jobs) == [
        ("cron", start),
        ("interval", start),
    ]
    assert old.next_run_at == start + timedelta(minutes=30)


def test_a_missed_tick_does_not_run_after_the_end_and_is_no_backlog(sync_app, sql):
    queue, handler = sync_app.queue(), Recorder()
    for name in ("ended", "open"):
        queue.every("1m", name)
    sql("""update conveyor.schedules set next_run_at = now() - interval '5 min',
           end_at = now() + case key when 'ended' then interval '-1 min' else '1 h' end""")
    assert [(row.name, row.due_schedules) for row in queue.get_backlog()] == [("open", 1)]
    sync_app.worker(handler, start=False).drain()
    assert handler.names == ["open"]
    assert [(each.runs, bool(each.next_run_at)) for each in queue.get_schedules()] == [
        (0, False),
        (1, True),
    ]


def test_a_time_zone_is_read_as_people_write_it(sync_app):
    queue = sync_app.queue()
    for tz, stored, hour in [
        ("utc", "UTC", "00:00"),
        (timezone(timedelta(0), "zero"), "UTC", "00:00"),
        (" asia/tokyo", "Asia/Tokyo", "15:00"),
        ("Asia/Hong Kong", "Asia/Hong_Kong", "16:00"),
        (timezone(timedelta(hours=5, minutes=30)), "UTC+05:30", "18:30"),
        (timezone(timedelta(hours=-3), "BRT"), "UTC-03:00", "03:00"),
        ("+0200", "UTC+02:00", "22:00"),
        ("gmt-5", "UTC-05:00", "05:00"),
        ("etc/gmt-5", "Etc/GMT-5", "19:00"),
    ]:
        saved = queue.cron("@daily", "a", key="k", tz=tz)
        assert (saved.tz, f"{saved.next_run_at.astimezone(UTC):%H:%M}") == (stored, hour)


@pytest.mark.slow
def test_a_machine_with_no_time_zone_files_still_knows_every_zone(url):
    program = """from conveyor_pg import Queue, Store
print(Queue("q", store=Store()).cron("@daily", "a", tz="US/Eastern").tz)"""
    assert run([sys.executable, "-c", program], url, PYTHONTZPATH="").stdout == "US/Eastern\n"


@pytest.mark.parametrize(
    "typed, plain",
    [
        ("0 9 * * SAT-SUN", "0 9 * * 6,0"),
        ("0 9 * * fri-mon", "0 9 * * 5,6,0,1"),
        ("0 9 * * MON-SUN", "0 9 * * *"),
        ("0 9 * * 7-2", "0 9 * * 0,1,2"),
        ("0 9 * * Tues, Thursday", "0 9 * * 2,4"),
        ("0 9 1 November - feb *", "0 9 1 11,12,1,2 *"),
        ("0 22-4/2 * * *", "0 22,0,2,4 * * *"),
        ("0 0 9 ? * friday#2", "0 9 * * 5#2"),
        ("0 9 L * ?", "0 9 L * *"),
    ],
)
def test_a_cron_expression_is_read_as_people_write_it(typed, plain):
    def ticks(expression):
        moment = datetime(2027, 1, 1, tzinfo=UTC)
        return [moment := next_cron_tick(expression, "UTC", moment) for _ in range(15)]

    assert ticks(typed) == ticks(plain)
