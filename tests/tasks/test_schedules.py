"""Schedules on tasks and definitions, without overlap, and declared as a set."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from conveyor_pg import InvalidType, InvalidValue, NewJob, NewSchedule
from conveyor_pg.worker.maintenance.scheduler import Scheduler


def hourly(*names):
    return [NewSchedule(NewJob(name), cron="@hourly") for name in names]


def keys(schedules):
    return [schedule.key for schedule in schedules]


def test_a_schedule_checks_its_data_and_leaves_out_defaults_that_it_cannot_have(sync_app, sql):
    queue = sync_app.queue(delay=5)
    count = queue.define("count", set[int], dedup_key=True, priority=2)
    task = queue.task(lambda team: None, name="digest", dedup_key=True)
    assert count.cron("@daily", {1}, tz="Europe/Paris", overlap=False).tz == "Europe/Paris"
    count.every("1h", {2}, key="often", priority=1)
    queue.set_schedules([NewSchedule(task.new("sales"), every="1h")])
    assert sql("select job from conveyor.schedules order by key") == [
        ({"name": "count", "data": [[1]], "priority": 2},),
        ({"name": "digest", "data": [{"team": "sales"}]},),
        ({"name": "count", "data": [[2]], "priority": 1},),
    ]
    with pytest.raises(InvalidType, match="does not fit"):
        count.cron("@daily", "one")
    with pytest.raises(InvalidValue, match="cannot take the option dedup_key"):
        count.cron("@daily", {1}, dedup_key="mine")


@pytest.mark.parametrize("overlap", [True, False])
def test_without_overlap_a_tick_adds_nothing_until_the_last_job_has_finished(
    sync_app, sql, overlap
):
    sync_app.queue().every("1h", "sync", overlap=overlap)

    def adds_job_after(change):
        sql(f"update conveyor.jobs set {change}")
        before = sql.value("select runs from conveyor.schedules")
        sql("update conveyor.schedules set next_run_at = now()")
        sync_app.store._database.run(Scheduler("q")())
        return sql.value("select runs from conveyor.schedules") > before

    assert adds_job_after("priority = 0") and not adds_job_after("priority = 0")
    assert adds_job_after("state = 'active', worker_id = 'w', started_at = now()") == overlap
    assert adds_job_after("state = 'delayed', worker_id = null, run_at = now() + '1 h'") == overlap
    assert adds_job_after("state = 'failed', finished_at = now()")


def test_a_set_removes_only_what_it_declared_and_an_older_version_changes_nothing(queue, caplog):
    queue.every("1h", "by-hand")
    queue.every("1h", "adopted")
    queue.set_schedules(hourly("theirs"), name="billing")
    before = queue.set_schedules(hourly("kept", "deleted", "adopted", "released"), version=1)
    queue.cron("@hourly", "released")
    assert queue.set_schedules(hourly("kept", "new"), version=2)[0] == before[2]
    assert keys(queue.set_schedules(hourly("kept", "deleted"), version=1)) == ["kept", "new"]
    assert "version 1 is older than 2" in caplog.text
    for bad, message in [
        (hourly("twice", "twice"), "two schedules have the key"),
        ([NewSchedule(NewJob("a"))], "either a cron expression or an interval"),
        ([NewSchedule(NewJob("a"), every=5, tz="Asia/Tokyo")], "tz is for cron"),
        ([NewJob("a")], "must be a NewSchedule"),
    ]:
        with pytest.raises((InvalidType, InvalidValue), match=message):
            queue.set_schedules(hourly("first") + bad)
    assert queue.set_schedules([]) == []
    assert keys(queue.get_schedules()) == ["by-hand", "released", "theirs"]


def test_sets_that_are_declared_at_once_do_not_mix(sync_app):
    queue = sync_app.queue()
    with ThreadPoolExecutor(4) as threads:
        list(
            threads.map(
                lambda n: queue.set_schedules(hourly(f"{n}a", f"{n}b"), version=n), range(20)
            )
        )
    assert keys(queue.get_schedules()) == ["19a", "19b"]
