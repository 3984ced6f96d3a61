"""A step runs once, and a later attempt gets its result back."""

import asyncio
import threading
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial

import psycopg
import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from conveyor_pg import AsyncSteps, InvalidValue, Steps
from conveyor_pg.client.steps import journal
from tests.support import PROMPTLY, engine_url, stays, wait_for, wait_for_state


@dataclass
class Draft:
    words: tuple[str, ...]
    at: datetime
    tags: set[int]


NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


def write_draft(word, calls) -> "Draft":
    calls.append(word)
    return Draft((word,), NOON, {1})


def run_one(app, handler, **options):
    queue = app.queue()
    job = queue.add("n", **{"backoff": 0} | options)
    app.worker(handler, start=False).drain()
    return queue.get_job(job.id)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_retry_gets_just_what_the_first_run_got(app, is_async):
    calls, seen = [], []
    plain = {"z": (1, 2.0), "a": 1e300, "none": None}
    steps = [
        ("draft", partial(write_draft, "hello"), calls),
        ("plain", lambda calls: calls.append("plain") or plain, calls),
        ("nothing", calls.append, "nothing"),
    ]

    def handle(job):
        seen.append([Steps(job).run(*step) for step in steps])
        assert job.attempt == 2

    async def handle_async(job):
        seen.append([await AsyncSteps().run(*step) for step in steps])
        assert job.attempt == 2

    assert run_one(app, handle_async if is_async else handle).state == "completed"
    assert calls == ["hello", "plain", "nothing"]
    expected = [Draft(("hello",), NOON, {1}), plain | {"z": [1, 2.0]}, None]
    assert repr(seen) == repr([expected, expected])


def test_a_step_has_committed_when_run_returns_and_goes_with_its_job(sync_app, sql):
    def handle(job):
        Steps().run("one", str, 1)
        return sql.value("select result from conveyor.steps")

    job = run_one(sync_app, handle)
    assert job.result == "1" and sync_app.queue().remove(job.id)
    assert sql.value("select count(*) from conveyor.steps") == 0
    run_one(sync_app, handle)
    sql("truncate conveyor.jobs")
    assert sql.value("select count(*) from conveyor.steps") == 0


def test_a_function_that_raises_may_be_tried_again_under_its_name(sync_app):
    def handle(job):
        with pytest.raises(ZeroDivisionError):
            Steps().run("divide", divmod, 1, 0)
        return Steps().run("divide", divmod, 7, 2)

    assert run_one(sync_app, handle).result == [3, 1]


def misdeclared(calls) -> int:
    calls.append(1)
    return "seven"


def test_a_result_that_does_not_fit_its_type_is_not_worked_out_again(sync_app):
    calls = []
    job = run_one(sync_app, lambda job: Steps().run("n", misdeclared, calls), max_attempts=2)
    assert [error.type for error in job.errors] == ["PayloadError"] * 2 and calls == [1]


def unresolved() -> "Missing":  # noqa: F821
    raise AssertionError


async def blocks_the_loop(job):
    Steps(job).run("a", int)


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (lambda job: [Steps().run("a", int) for _ in "12"], "already had a step named 'a'"),
        (lambda job: Steps().run("a", Steps().sleep, "b", 1), "'b' is inside the step 'a'"),
        (lambda job: Steps().run("a", 7), "must be the function itself"),
        (lambda job: Steps().run("", int), "a step's name"),
        (lambda job: Steps().run("a", asyncio.sleep, 0), "is async: use AsyncSteps"),
        (lambda job: Steps().run("a", unresolved), "name 'Missing' is not defined"),
        (lambda job: Steps().run("a", threading.Lock), "the result of the step 'a'"),
        (lambda job: Steps().run("a", str, "x" * 200), "may come to 16 MiB"),
        (lambda job: [Steps().run(name, int) for name in "abcd"], "'d' would be one more"),
        (blocks_the_loop, "would block this event loop"),
    ],
)
def test_a_mistake_is_named(sync_app, monkeypatch, handler, message):
    monkeypatch.setattr(journal, "MAX_STEPS", 3)
    monkeypatch.setattr(journal, "MAX_BYTES", 100)
    assert message in run_one(sync_app, handler, max_attempts=1).errors[0].message


def test_steps_need_a_running_job():
    with pytest.raises(InvalidValue, match="steps need a running job"):
        Steps()


@pytest.mark.parametrize("by", ["psycopg", "sqlalchemy"])
def test_with_a_connection_a_step_commits_with_its_writes_or_not_at_all(sync_app, url, sql, by):
    sql("create table charges (attempt integer)")
    engine = create_engine(engine_url(url, "psycopg"))
    sync_app.cleanup.callback(engine.dispose)

    def handle(job):
        with psycopg.connect(url) if by == "psycopg" else Session(engine) as connection:
            insert = f"insert into charges values ({job.attempt}) returning attempt"
            charge = partial(connection.execute, insert if by == "psycopg" else text(insert))
            charged = Steps().run("charge", lambda: charge().fetchone()[0], connection=connection)
            Steps().run("beside", int)  # The open transaction must not hold this up.
            assert job.attempt > 1
            connection.commit()
        assert job.attempt > 2
        return charged

    assert run_one(sync_app, handle).result == 2
    assert sql("select * from charges") == [(2,)]


@pytest.mark.parametrize("autocommit", [True, False])
def test_a_step_whose_writes_would_commit_without_it_is_refused(sync_app, url, autocommit):
    def handle(job):
        with psycopg.connect(url, autocommit=autocommit) as connection:
            Steps().run("charge", connection.commit, connection=connection)

    job = run_one(sync_app, handle, max_attempts=2)
    assert ("in autocommit" if autocommit else "committed or rolled") in job.errors[0].message
    assert job.attempt == (2 if autocommit else 1)


@pytest.mark.parametrize("in_transaction", [False, True])
def test_a_stale_attempt_records_nothing(sync_app, url, sql, in_transaction):
    sql("create table charges (run integer)")
    runs, returned = [], []

    def charge(connection):
        runs.append(1)
        connection.execute(f"insert into charges values ({len(runs)})")
        if len(runs) == 1:
            sql("update conveyor.jobs set state = 'waiting'")  # as a rescue does
        return len(runs)

    def handle(job):
        with psycopg.connect(url) as connection:
            given = connection if in_transaction else None
            returned.append(Steps().run("charge", charge, connection, connection=given))

    assert run_one(sync_app, handle).state == "completed"
    assert returned == [2] and sql("select * from charges") == [(2,)]


def test_an_attempt_that_freezes_before_it_commits_holds_nothing_up(sync_app, url, sql):
    sql("create table charges (run integer)")
    queue, runs, thaw, errors = sync_app.queue(), [], threading.Event(), []

    def handle(job):
        with psycopg.connect(url) as connection:
            insert = f"insert into charges values ({len(runs)})"
            Steps().run("a", lambda: connection.execute(insert).rowcount, connection=connection)
            runs.append(1)
            if len(runs) == 1:
                thaw.wait(20)
                with pytest.raises(psycopg.Error, match="no longer owns") as caught:
                    connection.commit()
                errors.append(caught)

    job = queue.add("n")
    sync_app.worker(handle, concurrency=1)
    wait_for(lambda: runs)
    sql("set lock_timeout = '5s'; update conveyor.jobs set state = 'waiting'")  # as a rescue does
    sync_app.worker(handle)
    wait_for_state(queue, job, "completed")
    thaw.set()
    wait_for(lambda: errors)
    assert sql("select * from charges") == [(1,)]
    assert sql("select kind, name from conveyor.steps") == [("run", "a")]


@pytest.mark.parametrize(
    "setting",
    [
        "set transaction isolation level serializable",
        "set constraints all immediate",
        "set local session_replication_role = replica",
    ],
)
def test_a_step_is_stored_whatever_the_settings_of_its_transaction(sync_app, url, sql, setting):
    def handle(job):
        with psycopg.connect(url) as connection:
            connection.execute(f"{setting}; select 1")
            Steps().run("a", int, connection=connection)

    assert run_one(sync_app, handle, max_attempts=1).state == "completed"
    stored = "select kind, has_steps, min_revision from conveyor.steps, conveyor.jobs"
    assert sql(stored) == [("run", True, 2)]


def test_a_shared_lock_on_one_job_holds_up_no_other_jobs_steps(sync_app, console):
    queue, locked = sync_app.queue(), threading.Event()
    first = queue.add("n")
    sync_app.worker(lambda job: Steps().run("a", locked.wait), concurrency=2)
    wait_for_state(queue, first, "active")
    console.execute("select from conveyor.jobs for share")
    locked.set()
    wait_for_state(queue, queue.add("n"), "completed")
    console.rollback()
    wait_for_state(queue, first, "completed")


def test_a_step_waits_out_a_lock_on_its_job_and_a_lost_connection(sync_app, sql, console):
    queue, locked, returned = sync_app.queue(), threading.Event(), []
    job = queue.add("n")
    sync_app.worker(lambda job: returned.append(Steps().run("a", locked.wait)))
    wait_for_state(queue, job, "active")
    console.execute("select from conveyor.jobs for update")
    locked.set()
    stays(lambda: not returned, 0.1)
    sql("""select pg_terminate_backend(pid) from pg_stat_activity
           where datname = current_database() and query like 'call %%'""")
    console.rollback()
    assert wait_for(lambda: returned, PROMPTLY) == [True]


def test_a_step_that_the_database_refuses_fails_alone(sync_app, sql):
    sql("alter table conveyor.steps add check (name <> 'bad')")
    queue = sync_app.queue()
    jobs = [queue.add("n", name, max_attempts=1) for name in ("a", "bad", "c")]

    async def handle(job):
        await AsyncSteps().run(job.data, int)

    sync_app.worker(handle, concurrency=3)
    for job, state in zip(jobs, ("completed", "failed", "completed"), strict=True):
        wait_for_state(queue, job, state)
