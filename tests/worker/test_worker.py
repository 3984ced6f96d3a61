import asyncio
import dataclasses
import functools
import logging
import threading
import time
from datetime import UTC, datetime
from typing import TypedDict

import msgspec
import pydantic
import pytest

from conveyor_pg import Job, NewJob
from conveyor_pg.worker.completer import Completer
from tests.support import PROMPTLY, Recorder, stays, wait_for, wait_for_state


def test_def_runs_in_a_thread_and_async_def_on_the_loop(app, queue):
    def plain(job):
        return [job.data, threading.current_thread().name.startswith("conveyor-handler")]

    async def coroutine(job):
        return [job.data, asyncio.current_task() is not None]

    app.worker({"plain": plain, "async": coroutine, "wrapped": lambda job: coroutine(job)})
    for name in ("plain", "async", "wrapped"):
        done = wait_for_state(queue, queue.add(name, {"n": 1}), "completed")
        assert (done.result, done.attempt, done.errors) == ([{"n": 1}, True], 1, [])
        assert done.created_at <= done.started_at <= done.finished_at


def test_no_def_handler_waits_for_a_thread_behind_those_that_block(app, queue):
    blocking = 24
    everyone = threading.Barrier(blocking, timeout=PROMPTLY)
    app.worker({"quick": lambda job: None, "block": lambda job: everyone.wait()}, concurrency=40)
    for quick_per_blocking in (0, 1, 5, 20):
        names = (["quick"] * quick_per_blocking + ["block"]) * blocking
        jobs = queue.add_bulk([NewJob(name, max_attempts=1) for name in names])
        wait_for(lambda jobs=jobs: queue.get_job(jobs[-1].id).finished_at)
        assert not everyone.broken


def test_a_handler_sees_the_job_as_stored(app, queue):
    handler = Recorder(is_open=False)
    app.worker(handler)
    job = queue.add("a", [1], priority=3, max_attempts=4)
    [seen] = wait_for(lambda: handler.jobs)
    stored = queue.get_job(job.id)
    fields = (
        "id queue_name name data state priority attempt max_attempts created_at run_at started_at"
    )
    assert [getattr(seen, f) for f in fields.split()] == [
        getattr(stored, f) for f in fields.split()
    ]


@pytest.mark.parametrize("concurrency", [1, 7])
@pytest.mark.parametrize("mode", ["all names", "one paused", "mapping"])
def test_lower_priority_first_then_the_order_added(sync_app, mode, concurrency):
    queue, ran = sync_app.queue(), []

    async def handler(job):
        ran.append(job.id)

    added = queue.add_bulk(
        [NewJob("abcd"[n * n % 7 % 4], priority=n * 7 % 5 - 2) for n in range(300)]
    )
    if mode == "one paused":
        queue.pause("b")
    sync_app.worker(
        dict.fromkeys("acd", handler) if mode == "mapping" else handler, concurrency=concurrency
    )
    runnable = [job for job in added if mode == "all names" or job.name != "b"]
    wait_for(lambda: len(ran) == len(runnable))
    assert ran == [job.id for job in sorted(runnable, key=lambda job: (job.priority, job.id))]


def test_a_new_urgent_job_is_next(sync_app):
    queue, ran = sync_app.queue(), []

    def handler(job):
        ran.append(job.data)
        if job.data == 5:
            queue.add("a", "urgent", priority=-1)

    queue.add_bulk([NewJob("a", n) for n in range(9)])
    sync_app.worker(handler)
    wait_for(lambda: len(ran) == 10)
    assert ran[6] == "urgent"


def test_a_job_that_commits_late_is_not_passed_by_a_worse_priority(sync_app, console):
    queue, ran = sync_app.queue(), []

    def handler(job):
        ran.append(job.name)
        console.commit()

    queue.add("late", connection=console)
    queue.add_bulk([NewJob("first"), NewJob("worse", priority=1)])
    sync_app.worker(handler)
    wait_for(lambda: len(ran) == 3)
    assert ran == ["first", "late", "worse"]


def test_a_worker_claims_only_for_free_slots(app, queue):
    handler = Recorder(is_open=False)
    queue.add_bulk([NewJob("a")] * 10)
    app.worker(handler, concurrency=3)
    wait_for(lambda: len(handler.jobs) == 3)
    stays(lambda: queue.get_job_counts()["active"] == 3)
    handler.gate.set()
    wait_for(lambda: queue.get_job_counts()["completed"] == 10)


def test_a_mapping_leaves_other_names_waiting(app, queue):
    other, mine = queue.add("other"), queue.add("mine")
    app.worker({"mine": Recorder()})
    wait_for_state(queue, mine, "completed")
    assert queue.get_job(other.id).state == "waiting"


def test_retries_back_off_and_each_error_is_kept(app, queue):
    times = []

    def handler(job):
        times.append(time.monotonic())
        assert len(job.errors) == job.attempt - 1
        raise KeyError(f"try {job.attempt}")

    app.worker(handler)
    job = wait_for_state(queue, queue.add("a", max_attempts=3, backoff=0.1), "failed")
    assert [(e.type, e.message, e.attempt) for e in job.errors] == [
        ("KeyError", f"'try {n}'", n) for n in (1, 2, 3)
    ]
    assert "in handler" in job.errors[0].traceback
    assert job.errors[0].at < job.errors[1].at < job.errors[2].at == job.finished_at
    assert times[1] - times[0] >= 0.1 and times[2] - times[1] >= 0.16


def test_the_default_backoff_doubles_from_a_second_with_jitter_and_a_cap(sql):
    def delays(attempt, first=None, longest=None):
        query = """select extract(epoch from conveyor.retry_delay(%s, %s::interval, %s::interval))
                   from generate_series(1, 50)"""
        return {float(seconds) for (seconds,) in sql(query, attempt, first, longest)}

    assert min(delays(1)) >= 1 and max(delays(1)) <= 1.2
    assert min(delays(9)) >= 204 and max(delays(9)) <= 308 and len(delays(9)) > 40
    assert delays(10**9) == {3600}
    assert delays(1, "5s", "5s") == delays(4, "5s", "5s") == {5}


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


class Unformattable(Exception):
    def __getattr__(self, name):
        raise KeyError(name)


@pytest.mark.parametrize(
    "error",
    [
        SystemExit(3),
        KeyboardInterrupt(),
        asyncio.CancelledError(),
        GeneratorExit(),
        Unprintable(),
        Unformattable(),
    ],
    ids=["exit", "interrupt", "cancelled", "generator", "str", "getattr"],
)
def test_anything_raised_is_an_ordinary_failure(app, queue, error, monkeypatch):
    # Unlike the standard handlers, pytest's raises when it cannot format an error.
    monkeypatch.setattr(logging.getLogger("conveyor_pg.worker"), "disabled", True)

    def plain(job):
        raise error

    async def coroutine(job):
        raise error

    app.worker({"plain": plain, "async": coroutine, "fine": Recorder()})
    for name in ("plain", "async"):
        job = wait_for_state(queue, queue.add(name, max_attempts=1), "failed")
        assert job.errors[0].type == type(error).__name__
    wait_for_state(queue, queue.add("fine"), "completed")


def test_what_cannot_be_stored_fails_alone_and_readably(app, queue):
    runs = []

    async def handler(job):
        runs.append(job.name)
        if job.name == "error":
            raise ValueError("a\0b\ud800" + "x" * 100_000)
        return {"result": {"v": "a\0"}, "fine": 1}[job.name]

    error, result, fine = queue.add_bulk(
        [NewJob("error", max_attempts=1), NewJob("result"), NewJob("fine")]
    )
    app.worker(handler, concurrency=3)
    message = wait_for_state(queue, error, "failed").errors[0].message
    assert message.startswith("a\\x00b\\ud800") and len(message) < 3000
    assert (
        "the result['v'] holds a NUL" in wait_for_state(queue, result, "failed").errors[0].message
    )
    assert wait_for_state(queue, fine, "completed").result == 1
    assert runs.count("result") == 1


def test_a_timeout_cancels_an_async_handler(app, queue):
    async def stuck(job):
        await asyncio.sleep(60)

    app.worker(stuck)
    job = wait_for_state(queue, queue.add("a", timeout=0.05, max_attempts=2, backoff=0), "failed")
    assert [error.type for error in job.errors] == ["JobTimeout"] * 2
    assert "in stuck" in job.errors[0].traceback


def test_a_def_handler_past_its_timeout_is_told_and_never_overlapped(app, queue):
    handler = Recorder(is_open=False)
    app.worker(handler, concurrency=5)
    job = queue.add("a", timeout=0.05, max_attempts=2, backoff=0)
    wait_for(lambda: handler.jobs and handler.jobs[0].should_stop)
    stays(lambda: len(handler.jobs) == 1 and queue.get_job(job.id).state == "active")
    with pytest.raises(TimeoutError):
        queue.wait_until_idle(timeout=0.05)
    handler.gate.set()
    assert wait_for(lambda: queue.get_job(job.id).errors)[0].type == "JobTimeout"
    wait_for(lambda: len(handler.jobs) == 2)


@dataclasses.dataclass
class AsDataclass:
    at: datetime
    tags: set[str]
    blob: bytes
    by_id: dict[int, float]


class AsStruct(msgspec.Struct):
    at: datetime
    tags: set[str]
    blob: bytes
    by_id: dict[int, float]


class AsModel(pydantic.BaseModel):
    at: datetime
    tags: set[str]
    blob: bytes
    by_id: dict[int, float]


class AsTypedDict(TypedDict):
    at: datetime


@pytest.mark.parametrize("kind", [AsDataclass, AsStruct, AsModel, AsTypedDict])
def test_typed_payloads_arrive_as_their_type_or_fail_the_attempt(app, queue, kind):
    seen = []

    def handler(job: Job[kind]):
        seen.append(job.data)

    fields = {"at": datetime.now(UTC), "tags": {"x"}, "blob": b"hi", "by_id": {1: 1e20}}
    data = kind(at=fields["at"]) if kind is AsTypedDict else kind(**fields)
    app.worker(handler)
    wait_for_state(queue, queue.add("a", data), "completed")
    wrong = wait_for_state(queue, queue.add("a", {"at": "never"}, max_attempts=1), "failed")
    assert seen == [data]
    assert (wrong.attempt, wrong.errors[0].type) == (1, "PayloadError")
    assert "at" in wrong.errors[0].message


def test_the_type_is_found_through_strings_partials_and_objects(sync_app):
    seen = []

    def as_string(extra, job: "Job[AsTypedDict]", other: "Undefined" = None):  # noqa: F821
        seen.append(job.data)

    class AsObject:
        async def __call__(self, job: Job[AsTypedDict]):
            seen.append(job.data)

    sync_app.worker({"a": functools.partial(as_string, 1), "b": AsObject()})
    data = {"at": datetime.now(UTC)}
    sync_app.queue().add_bulk([NewJob("a", data), NewJob("b", data)])
    wait_for(lambda: len(seen) == 2)
    assert seen == [data, data]


def test_bad_handlers_and_options_are_refused_at_once(app):
    def generator(job):
        yield

    def unresolved(job: "Job[Missing]"):  # noqa: F821
        pass

    for handler, message in [
        ("send", "must be a function"),
        (lambda: None, "one argument"),
        (generator, "generator"),
        (unresolved, "Missing"),
        ({"a": 1}, "must be a function"),
    ]:
        with pytest.raises(TypeError, match=message):
            app.worker(handler)
    with pytest.raises(ValueError, match="empty"):
        app.worker({})
    for option in ("concurrency", "lease", "poll_interval"):
        with pytest.raises(ValueError, match=option):
            app.worker(print, **{option: 0})


@pytest.mark.slow
def test_large_payloads_and_results_travel_whole(sync_app):
    queue = sync_app.queue()
    jobs = queue.add_bulk([NewJob("a", "é" * size) for size in (1, 5000, 3_000_000, 2**23 - 1)])
    sync_app.worker(lambda job: job.data, concurrency=4)
    for job in jobs:
        wait_for(lambda: queue.get_job_counts()["completed"] == 4)
        assert queue.get_job(job.id).result == job.data


def test_one_odd_sql_row_fails_alone(sync_app, sql):
    queue = sync_app.queue()
    sql("""insert into conveyor.jobs (queue_name, name, data, attempt, errors) values
           ('q', 'deep', (repeat('[', 12000) || repeat(']', 12000))::jsonb, 0, null),
           ('q', 'huge number', '1e5000', 0, null),
           ('q', 'odd columns', '1', 2147483647, '"text"'),
           ('q', 'fine', '1', 0, null)""")
    sql("update conveyor.jobs set max_attempts = 1")
    sync_app.worker(Recorder(), concurrency=4)
    wait_for(lambda: sql.value("select count(finished_at) from conveyor.jobs") == 4)
    states = [queue.get_job(n).state for n in (2, 3, 4)]
    assert states == ["failed", "completed", "completed"]
    assert queue.get_job(1).name == "deep" and sync_app.store.get_status().backlog


@pytest.mark.slow
def test_a_locked_row_delays_only_its_own_outcome(sync_app, console):
    queue, handler = sync_app.queue(), Recorder(is_open=False)
    locked, free = queue.add_bulk([NewJob("a")] * 2)
    sync_app.worker(handler, concurrency=2, lease=1.5)
    wait_for(lambda: len(handler.jobs) == 2)
    console("select from conveyor.jobs where id = %s for update", locked.id)
    handler.gate.set()
    wait_for_state(queue, free, "completed")
    wait_for_state(queue, queue.add("a"), "completed")
    stays(lambda: queue.get_job(locked.id).state == "active", 2)
    console.commit()
    assert wait_for_state(queue, locked, "completed").stalls == 0
    assert handler.ids.count(locked.id) == 1


@pytest.mark.slow
def test_retention_prunes_only_finished_jobs(sync_app, sql):
    sql(
        """insert into conveyor.jobs (queue_name, name, state, created_at, run_at, finished_at)
           select 'q', 'n' || n %% 3, state, now() - age, now() + '1 day', now() - age
           from unnest('{completed,cancelled,failed,delayed}'::text[]) state,
                unnest('{23h,25h}'::interval[]) age, generate_series(1, %s) n""",
        1500,
    )
    queue = sync_app.queue()
    queue.pause("held")
    sql(
        "insert into conveyor.jobs (queue_name, name, created_at) values ('q', 'held', '2001-01-01')"
    )
    sync_app.worker(Recorder(), lease=1)
    expected = {"completed": 1500, "cancelled": 1500, "failed": 3000, "delayed": 3000, "waiting": 1}
    wait_for(lambda: expected.items() <= queue.get_job_counts().items())
    sync_app.worker(Recorder(), lease=1, failed_retention="1h")
    wait_for(lambda: queue.get_job_counts()["failed"] == 0)
    assert queue.get_paused_job_names() == ["held"]


def test_close_lets_active_jobs_finish_and_claims_no_more(app, queue):
    handler = Recorder(is_open=False)
    first, second = queue.add_bulk([NewJob("a")] * 2)
    worker = app.worker(handler)
    wait_for(lambda: handler.jobs)
    threading.Timer(0.2, handler.gate.set).start()
    worker.close()
    assert [queue.get_job(job.id).state for job in (first, second)] == ["completed", "waiting"]
    assert app.store.get_workers() == []


def test_past_the_grace_period_jobs_are_released_unspent_and_taken_at_once(app, queue):
    cleaned = []

    async def coroutine(job):
        try:
            await asyncio.sleep(60)
        finally:
            cleaned.append(True)

    plain, successor = Recorder(is_open=False), Recorder()
    jobs = queue.add_bulk([NewJob("plain"), NewJob("async")])
    worker = app.worker({"plain": plain, "async": coroutine}, concurrency=2)
    wait_for(lambda: queue.get_job_counts()["active"] == 2)
    app.worker(successor, concurrency=2, store=app.new_store())
    worker.close(timeout=0.1)
    wait_for(lambda: len(successor.jobs) == 2, PROMPTLY)
    assert cleaned and plain.jobs[0].should_stop
    plain.gate.set()
    for job in jobs:
        done = wait_for_state(queue, job, "completed")
        assert (done.attempt, done.stalls, done.errors) == (1, 0, [])


def test_a_worker_can_start_again_and_close_twice(app, queue):
    worker = app.worker(Recorder(), start=False)
    worker.close()
    for _ in range(2):
        with worker:
            wait_for_state(queue, queue.add("a"), "completed")
    worker.close()


@pytest.mark.slow
def test_a_handler_or_a_listener_can_close_its_own_worker(sync_app):
    queue = sync_app.queue()
    by_handler = sync_app.worker({"a": lambda job: by_handler.close()})
    by_listener = sync_app.worker({"b": Recorder()}, store=sync_app.new_store())
    by_listener.events.on("completed", lambda event: by_listener.store.close())
    queue.add_bulk([NewJob("a"), NewJob("b")])
    wait_for(lambda: not sync_app.store.get_workers(), 10)
    assert queue.get_job_counts()["completed"] == 2


@pytest.mark.slow
def test_a_group_starts_and_closes_its_workers(app):
    workers = [app.worker(Recorder(), name, start=False) for name in "abc"]
    with app.make("WorkerGroup", *workers):
        for name in "abc":
            wait_for_state(app.queue(name), app.queue(name).add("x"), "completed")
    assert app.store.get_workers() == []


@pytest.mark.slow
def test_closing_a_store_closes_everything_that_it_opened(app, queue, sql):
    before = set(threading.enumerate())
    app.worker(Recorder())
    queue.events.on("paused", print)
    wait_for_state(queue, queue.add("a"), "completed")
    app.store.close()
    others = "select count(*) from pg_stat_activity where datname = current_database() and application_name = 'conveyor-pg'"  # noqa: E501
    wait_for(lambda: sql.value(others) == 0)
    wait_for(lambda: not [t for t in set(threading.enumerate()) - before if "conveyor" in t.name])


@pytest.mark.slow
def test_a_subtask_that_exits_does_not_end_the_worker(sync_app):
    async def leave():
        raise SystemExit(1)

    async def handler(job):
        await asyncio.gather(leave())

    queue = sync_app.queue()
    sync_app.worker(handler)
    for _ in range(2):
        job = wait_for_state(queue, queue.add("a", max_attempts=1), "failed")
        assert job.errors[0].type == "SystemExit"


@pytest.mark.slow
def test_sql_can_postpone_a_waiting_job(sync_app, sql):
    queue = sync_app.queue()
    job = queue.add("a")
    sql("update conveyor.jobs set run_at = now() + '1 hour'")
    assert queue.get_job(job.id).state == "delayed"


@pytest.mark.slow
def test_fetches_on_two_connections_keep_priorities_and_the_cap(sync_app, sql, monkeypatch):
    queue, ran, most_active = sync_app.queue(), [], 0
    # A claim keeps its lock on a row that another has just taken, so that job's outcome may wait.
    waited, send_again = [], Completer._send_again
    monkeypatch.setattr(Completer, "_send_again", lambda *args: waited.append(send_again(*args)))

    async def handler(job):
        ran.append((job.priority, job.id))
        return job.id

    jobs = queue.add_bulk([NewJob("a", priority=n % 30) for n in range(20_000)])
    sync_app.worker(handler, concurrency=100)
    while len(ran) < len(jobs):
        most_active = max(
            most_active, sql.value("select count(*) from conveyor.jobs where state = 'active'")
        )
    in_order = sorted((job.priority, job.id) for job in jobs)
    assert sorted(ran) == in_order
    assert [priority for priority, _ in ran] == [priority for priority, _ in in_order]
    wait_for(
        lambda: (
            sql.value("select count(*) from conveyor.jobs where result = to_jsonb(id)") == len(jobs)
        )
    )
    assert 100 <= most_active <= 100 + len(waited)


@pytest.mark.slow
def test_closing_in_the_middle_of_upkeep_is_not_a_fault(app, sql, caplog):
    sql("""create function dawdle() returns trigger language plpgsql as
           'begin perform pg_sleep(3); return null; end';
           create trigger dawdle before delete on conveyor.jobs execute function dawdle();
           insert into conveyor.jobs (queue_name, name, state, finished_at)
           values ('q', 'a', 'completed', now() - interval '2 days')""")
    worker, faults = app.worker(Recorder(), lease=3), []
    worker.events.on("error", faults.append)
    sleeping = (
        "select from pg_stat_activity where wait_event = 'PgSleep' and datname = current_database()"
    )
    wait_for(lambda: sql(sleeping))
    worker.close()
    assert faults == [] and "will retry" not in caplog.text


@pytest.mark.slow
def test_health_tells_a_blocked_loop_from_a_refusal(sync_app, sql):
    gate = threading.Event()

    async def blocking(job):
        gate.wait(30)

    worker = sync_app.worker(blocking, lease=1, start=False)
    assert worker.health == "stopped"
    worker.start()
    wait_for(lambda: worker.health == "ok")
    sync_app.queue().add("a")
    wait_for(lambda: worker.health == "stuck")
    gate.set()
    sql("alter procedure conveyor.fetch_next_jobs rename to hidden")
    wait_for(lambda: worker.health == "refused")
    sql("alter procedure conveyor.hidden rename to fetch_next_jobs")
    wait_for(lambda: worker.health == "ok")
    worker.close()
    assert worker.health == "stopped"


@pytest.mark.parametrize("setting", ["plain", "a paused name", "a limit", "named handlers"])
@pytest.mark.slow
def test_a_job_that_needs_a_later_release_is_left_for_its_workers(sync_app, sql, setting):
    queue, handler = sync_app.queue(), Recorder()
    sql("""insert into conveyor.jobs (queue_name, name, min_revision)
           select 'q', 'a', case when n % 2 = 0 then 2 else 3 end from generate_series(1, 400) n""")
    if setting == "a paused name":
        queue.pause("other")
    elif setting == "a limit":
        queue.set_limit("a", concurrency=5)
    sync_app.worker({"a": handler} if setting == "named handlers" else handler, start=False).drain()
    assert handler.ids == list(range(2, 401, 2))


@pytest.mark.slow
def test_a_worker_ignores_what_a_later_schema_adds_to_a_claim(sync_app, sql):
    source = sql.value("select pg_get_functiondef('conveyor.write_jobs'::regproc)")
    extended = source.replace(" as fields", """ || ',{"colour":"red"},null,false,7' as fields""")
    assert extended != source
    sql(extended)
    job = sync_app.queue().add("a")
    sync_app.worker(Recorder())
    wait_for_state(sync_app.queue(), job, "completed")
