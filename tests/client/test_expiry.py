"""An expired job never starts. It ends cancelled, with the error Expired, held or not."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from conveyor_pg import Batch, InvalidValue, JobCancelled, NewJob, Snooze
from conveyor_pg._ops import claim, workers
from conveyor_pg.worker.maintenance.expirer import Expirer
from tests.support import (
    PROMPTLY,
    Recorder,
    changed,
    count_index_reads,
    wait_for,
    wait_for_state,
    wait_until_asleep,
)

PAST = datetime(2001, 1, 1, tzinfo=UTC)
FUTURE = datetime(2101, 1, 1, 0, 0, 0, 123456, tzinfo=UTC)


def lapse(sql, *jobs):
    sql("update conveyor.jobs set expires_at = now() where id = any (%s)", [job.id for job in jobs])


def drain(app, handler=None, **options):
    seen = Recorder()
    app.worker(handler or seen, start=False, **options).drain()
    return seen.ids


def ending(queue, job):
    job = queue.get_job(job.id)
    return job.state, *(error.type for error in job.errors[-1:])


EXPIRED = ("cancelled", "Expired")


def test_every_way_of_adding_takes_an_expiry(sync_app, sql, cli):
    queue, hour = sync_app.queue(expires="1h"), timedelta(hours=1)
    keyed = queue.add("a", dedup_key="k", expires="5h")
    root = sync_app.store.add_flow(
        NewJob("a", queue_name="q", expires="1h", children=[NewJob("a"), NewJob("a", expires="2h")])
    )
    relative = [queue.add("a"), *queue.add_bulk([NewJob("a")] * 2), root, *root.children]
    absolute = [
        queue.add("a", expires_at=FUTURE, meta={"k": "v"}),
        queue.add("a", expires_at=FUTURE, group="g"),
        queue.add("a", expires_at=FUTURE, dedup_key="k", dedup_replace=True),
    ]
    assert absolute[-1].id == keyed.id
    assert {job.expires_at - job.created_at for job in relative} == {hour}
    assert {job.expires_at for job in absolute} == {FUTURE}
    assert all(queue.get_job(j.id).expires_at == j.expires_at for j in relative + absolute)

    assert cli("add", "q", "a", "--expires-at", FUTURE.isoformat()).returncode == 0
    line = json.dumps({"name": "a", "expires_at": FUTURE.isoformat()})
    assert cli("add", "q", "--file", "-", "--expires", "1h", stdin=line).returncode == 0
    with sql.cursor().copy(
        "copy conveyor.jobs (queue_name, name, max_attempts, max_stalls, expires_at) from stdin"
    ) as copy:
        copy.write_row(("q", "a", 1, 1, FUTURE))
    sql("insert into conveyor.jobs (queue_name, name) values ('q', 'a')")
    sql("update conveyor.jobs set expires_at = %s where expires_at is null", FUTURE)
    queue.every("1d", "a", start=datetime.now(UTC))

    seen = Recorder()
    drain(sync_app, seen)
    assert len(seen.jobs) == 14
    assert all(job.expires_at in (FUTURE, job.created_at + hour) for job in seen.jobs)
    assert sql("select distinct min_revision from conveyor.jobs") == [(2,)]
    assert sql.value("select count(*) from conveyor.expiries") == 14
    queue.clean("completed")
    assert sql.value("select count(*) from conveyor.expiries") == 0


def test_what_could_never_start_is_refused(sync_app, sql):
    queue = sync_app.queue(expires="10m")
    for options, message in (
        ({"expires": 1, "expires_at": FUTURE}, "not both"),
        ({"expires": 0}, "expires must be from"),
        ({"expires_at": datetime(2101, 1, 1)}, "no time zone"),  # noqa: DTZ001
        ({"delay": "1h"}, "due in 3600 s, but expires in 600 s"),
        ({"run_at": FUTURE}, "could never start"),
        ({"run_at": FUTURE, "expires_at": FUTURE}, "is not after run_at"),
    ):
        with pytest.raises(InvalidValue, match=message):
            queue.add("a", **options)
    with pytest.raises(InvalidValue, match="cannot take the option expires_at"):
        queue.every("1h", "a", expires_at=FUTURE)
    with pytest.raises(Exception, match="must_be_in_the_years"):
        sql(
            "insert into conveyor.jobs (queue_name, name, expires_at) values ('q', 'a', 'infinity')"
        )


def test_no_claim_takes_an_expired_job_however_many_are_in_its_way(sync_app, sql):
    """These fetches have no chores beside them, so the expired jobs stay."""
    run, queue = sync_app.store._database.run, sync_app.queue()
    add = """insert into conveyor.jobs (queue_name, name, expires_at)
             select 'q', 'a', %s from generate_series(1, %s)"""
    ways = {
        "plain": ({}, {}),
        "one name": ({"job_names": ["a"]}, {}),
        "several names": ({"job_names": ["a", "b"]}, {}),
        "batches": ({"batches": {"a": (5, 0)}}, {}),
        "newest first": ({}, {"is_lifo": True}),
    }
    leases = [
        workers.Lease(way, [workers.ServedQueue("q", **served)], "host", 1, 10, 3600, **options)
        for way, (served, options) in ways.items()
    ]
    run(workers.renew_leases(leases))

    def check(is_backlog):
        for lease in leases:
            live = [queue.add("a", expires="1h").id, queue.add("a", priority=1).id]
            fetched = run(claim.fetch_next_jobs(lease, [], 10, None))
            if is_backlog and lease.is_lifo:  # It gives up on the older jobs, until the next fetch.
                fetched.claims += run(claim.fetch_next_jobs(lease, [], 10, None)).claims
            assert [each.id for each in fetched.claims] == live, lease.id
            assert fetched.chores_due and fetched.has_expired_backlog == is_backlog

    for count in (3, 5000):
        sql(add, PAST, count)
        check(count > 3)
        queue.set_limit("a", concurrency=1000)
        check(count > 3)
        queue.clear_limit("a")

    with sql.transaction():
        before = count_index_reads(sql)
        sql(
            "select conveyor.settle_and_claim('plain', 'q', 10, null, null, null, null, null, null)"
        )
        assert 0 < count_index_reads(sql) - before < 1000


@pytest.mark.parametrize("way", ["plain", "batches", "lifo"])
def test_expired_jobs_end_in_any_state_and_strand_no_group(sync_app, sql, way):
    queue, ran = sync_app.queue(), []
    queue.set_group_limit("limited", concurrency=1)
    queue.pause("held")
    queue.pause(group="held")
    doomed, live = [queue.add("held"), queue.add("a", delay="1h"), queue.add("a", group="held")], []
    for options in ({"group": "g"}, {"group": "limited"}, {"group": "line", "ordered": True}):
        doomed += queue.add_bulk([NewJob("a", **options)] * 4)
        live += queue.add_bulk([NewJob("a", **options)] * 2)
    assert queue.canary(1, "held")
    lapse(sql, *doomed)
    assert queue.canary(1, group="held") == []
    assert queue.explain(doomed[0].id).obstacles == ["expired"]
    assert {(b.name, b.runnable, b.held, b.delayed) for b in queue.get_backlog()} == {
        ("a", 6, 0, 0),
        ("held", 0, 0, 0),
    }

    handler = Batch(ran.extend, size=3) if way == "batches" else ran.append
    drain(sync_app, handler, concurrency=1, lifo=way == "lifo")
    assert sorted(job.id for job in ran) == [job.id for job in live]
    assert {ending(queue, job) for job in doomed} == {EXPIRED}
    assert "as it expired at" in queue.explain(doomed[0].id).text
    assert sql("select * from conveyor.expiries") == []


def test_an_active_job_runs_on_but_does_not_start_again(sync_app, sql):
    queue = sync_app.queue(expires="1h", backoff=0)
    jobs = [queue.add(name) for name in ("completes", "fails", "snoozes")]
    abandoned = queue.add("abandoned")
    sql("update conveyor.jobs set state = 'active', worker_id = 'gone' where id = %s", abandoned.id)
    lapse(sql, abandoned)
    ran = []

    def handle(job):
        ran.append(job.id)
        lapse(sql, job)
        sync_app.store._database.run(Expirer("q")())
        if job.name != "completes":
            raise Snooze(0) if job.name == "snoozes" else RuntimeError()

    drain(sync_app, handle, concurrency=1)
    assert ran == [job.id for job in jobs]
    assert [ending(queue, job) for job in (*jobs, abandoned)] == [("completed",), *[EXPIRED] * 3]


def test_a_sleeping_worker_cancels_a_held_job_on_time_and_its_watchers_are_told(
    new_role, sync_app, sql, url
):
    stores = {}
    for part in ("producer", "worker", "operator"):
        sync_app.store.grant(role := new_role(), part)
        stores[part] = sync_app.new_store(changed(url, user=role, password="secret"))
    queue, changes = sync_app.queue(store=stores["producer"]), []
    sync_app.queue().pause()
    sync_app.worker(Recorder(), store=stores["worker"], lease="10m")
    wait_until_asleep(sql)
    with queue.watch(changes.append):
        job = queue.add("a", expires=0.1)
        with pytest.raises(JobCancelled, match=r"Expired: it expired at .* before it could start"):
            queue.wait_until_finished(job.id, PROMPTLY)
        wait_for(lambda: [change.type for change in changes] == ["cancelled"])
    operator = sync_app.queue(store=stores["operator"])
    assert "expired" in operator.explain(job.id).text and operator.get_backlog() == []

    sync_app.queue().resume()
    assert sync_app.queue().retry(job.id)
    assert wait_for_state(queue, job, "completed").expires_at is None


def test_a_locked_job_holds_up_no_other_and_is_not_forgotten(sync_app, console):
    queue = sync_app.queue(expires_at=PAST)
    locked, other = queue.add("a"), queue.add("a")
    console("select from conveyor.jobs where id = %s for update", locked.id)
    sync_app.store._database.run(Expirer("q")())
    assert (ending(queue, locked), ending(queue, other)) == (("waiting",), EXPIRED)
    console.rollback()
    assert drain(sync_app) == [] and ending(queue, locked) == EXPIRED


def test_a_parent_fails_for_an_expired_child_and_expires_with_its_whole_flow(sync_app):
    queue, add_flow = sync_app.queue(), sync_app.store.add_flow
    stale = [NewJob("child", expires_at=PAST)]
    strict = add_flow(NewJob("a", queue_name="q", children=stale))
    lenient = add_flow(NewJob("a", queue_name="q", children=stale, on_child_failure="ignore"))
    whole = add_flow(NewJob("a", queue_name="q", expires_at=PAST, children=[NewJob("child")]))
    assert drain(sync_app) == [lenient.id]
    assert queue.get_job(strict.id).errors[0].message.endswith("(child) expired")
    assert queue.explain(strict.id).text.endswith('"child", expired.')
    assert ending(queue, whole) == ending(queue, whole.children[0]) == EXPIRED
    assert queue.retry(whole.id)
    assert drain(sync_app) == [whole.children[0].id, whole.id]


def test_an_expired_job_stands_in_for_no_new_one_before_any_worker_has_cancelled_it(sync_app, sql):
    queue = sync_app.queue()
    for replaces in (False, True):
        old = queue.add("a", dedup_key=str(replaces), expires_at=PAST)
        new = queue.add("a", dedup_key=str(replaces), dedup_replace=replaces)
        assert not new.is_duplicate and ending(queue, old) == EXPIRED
    throttled = queue.add("a", dedup_key="k", dedup_window="1h", expires_at=PAST)
    assert queue.add("a", dedup_key="k").id == throttled.id

    queue.pause()
    queue.every("1d", "tick", start=datetime.now(UTC), expires="1h")
    drain(sync_app)
    lapse(sql, *queue.get_jobs("waiting", "tick"))
    assert sql.value("select conveyor.tick_adds_job(s) from conveyor.schedules s")
