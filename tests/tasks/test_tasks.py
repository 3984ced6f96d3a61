"""Functions as tasks: their arguments, results, options and errors."""

import functools
import os
import pickle
import time
from dataclasses import dataclass
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import TypedDict, Unpack
from uuid import UUID

import pydantic
import pytest

from conveyor_pg import (
    AsyncQueue,
    AsyncStore,
    InvalidType,
    InvalidValue,
    Job,
    JobFailed,
    NewJob,
    PayloadError,
    Queue,
    Store,
    Worker,
    get_current_job,
)
from conveyor_pg.testing import assert_enqueued, run_due_jobs, running
from conveyor_pg.worker.executors.process.pickling import Packer
from tests.support import Blocking, wait_for

offline = Queue("q", store=Store())


@offline.task(max_attempts=5)
def resize(image_id: int, width: int = 200, *, box: "Box | None" = None) -> str:
    """Makes it smaller."""
    return f"{image_id} at {width}"


def _double(n):
    return 2 * n


double = AsyncQueue("q", store=AsyncStore()).task(_double, name="double")


@dataclass
class Box:
    corners: set[int]


class User(pydantic.BaseModel):
    born: date


class Extras(TypedDict):
    day: date


def test_a_task_is_added_run_and_read_in_either_api(app, sql, console):
    queue = app.queue(priority=3)

    @queue.task
    def grow(box: Box, by: int = 1) -> Box:
        assert get_current_job().name == "grow"
        return Box({corner + by for corner in box.corners})

    @queue.task(name="squares", max_attempts=2)
    async def square(n: int) -> dict[int, bytes]:
        return {n * n: get_current_job().name.encode()}

    def api(task):
        return Blocking(task, app.loop) if app.is_async else task

    first = api(grow).add(Box({1}))
    [second, third] = api(square.using(group="acme")).add_bulk([(2,), {"n": 3}])
    (grow.sync if app.is_async else grow).using(connection=console).using(delay=5).add(Box({0}))
    console.rollback()
    assert sql(
        "select name, data, priority, max_attempts, group_name from conveyor.jobs order by id"
    ) == [
        ("grow", {"box": {"corners": [1]}}, 3, 10, None),
        ("squares", {"n": 2}, 3, 2, "acme"),
        ("squares", {"n": 3}, 3, 2, "acme"),
    ]
    with pytest.raises(InvalidValue, match="was waiting"):
        grow.result_of(first)
    app.worker([grow, square])
    assert api(grow).wait_until_finished(first, 20) == Box({2})
    assert api(square).wait_until_finished(second.id, 20) == {4: b"squares"}
    queue.wait_until_finished(third.id, 20)
    assert square.result_of(queue.get_job(third.id)) == {9: b"squares"}
    with pytest.raises(InvalidValue, match="is not a job of"):
        api(grow).wait_until_finished(third)
    with pytest.raises(PayloadError, match="return annotation of 'grow'"):
        api(grow).wait_until_finished(third.id)

    assert api(grow).cron("@daily", Box({1})).data == {"box": {"corners": [1]}}
    assert not api(square.using(overlap=False, key="k")).every("1h", n=1).overlap


def test_every_kind_of_parameter_arrives_as_it_was_given(sync_app):
    queue, calls = sync_app.queue(), []

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return function(*args, **kwargs)

        return wrapper

    @queue.task
    @logged
    def typed(
        name: UUID,
        connection: Decimal,
        delay: float,
        user: User,
        late: "Later",
        n: int = None,  # noqa: RUF013
    ):
        calls.append((name, connection, delay, user, late, n))

    @dataclass
    class Later:
        at: datetime

    @queue.task
    def spread(a, b: date = date.min, /, c=3, *rest: date, d, **more: Decimal):
        calls.append((a, b, c, rest, d, more))

    @queue.task
    def unpacked(**extras: Unpack[Extras]):
        calls.append(extras)

    day = date(2030, 1, 31)
    given = (UUID(int=1), Decimal("1.10"), 2, User(born=day), Later(datetime.now(UTC)), None)
    typed.add(*given[:2], delay=2, user=given[3], late=given[4], n=None)
    spread.add([1], d=None)
    job = spread.add(1, day, 4, day, d="d", a=Decimal(5))
    sync_app.store.add_flow(unpacked.new(day=day))
    assert queue.get_job(job.id).data == {
        "a": 1, "b": "2030-01-31", "c": 4, "rest": ["2030-01-31"], "d": "d", "more": {"a": "5"}
    }  # fmt: skip
    assert_enqueued(queue, typed, {"name": UUID(int=1), "user": User(born=day)})
    run_due_jobs(sync_app.worker([typed, spread, unpacked], start=False))
    assert calls == [
        given,
        ([1], date.min, 3, (), None, {}),
        (1, day, 4, (day,), "d", {"a": Decimal(5)}),
        {"day": day},
    ]


def test_a_deploy_may_add_a_default_and_what_does_not_fit_is_retried(sync_app, sql):
    queue = sync_app.queue(backoff="1h")

    @queue.task(retry_on=())
    def greet(who: str = "all", mark: str = "!"):
        return who + mark

    @queue.task(retry_on=())
    def needs(n: int): ...

    sql("insert into conveyor.jobs (queue_name, name) values ('q', 'greet')")
    for data in ({"who": "ada"}, {"who": 1}, {"whom": "ada"}, ["ada"]):
        queue.add("greet", data)
    queue.add("needs")
    run_due_jobs(sync_app.worker([greet, needs], start=False), raise_errors=False)
    done, misfits = (jobs := queue.get_jobs(oldest_first=True))[:2], jobs[2:]
    assert [job.result for job in done] == ["all!", "ada!"]
    problems = [
        "in the argument 'who'",
        "no parameter 'whom'",
        "Expected `object`",
        "lacks the argument 'n'",
    ]
    for job, problem in zip(misfits, problems, strict=True):
        assert job.state == "delayed" and problem in job.errors[0].message


def test_with_retry_on_any_other_error_is_final_but_a_timeout_is_not(sync_app):
    queue = sync_app.queue(backoff="1h")
    errors = {
        "listed": ConnectionResetError(),
        "other": KeyError(),
        "all listed": ExceptionGroup("", [OSError(), OSError()]),
        "some listed": ExceptionGroup("", [OSError(), KeyError()]),
    }

    def fail(how: str):
        while how == "slow" and not get_current_job().should_stop:
            time.sleep(0.005)
        raise errors.get(how, KeyError())

    task = queue.task(fail, retry_on=OSError, retry_delay=lambda job, error: "1 day")
    definition = queue.define("defined", str, retry_on=[OSError])
    definition.handler(lambda job: fail(job.data))
    task.add_bulk([(how,) for how in errors])
    task.using(timeout=0.01).add("slow")
    definition.add_bulk(["listed", "other"])
    queue.set_breaker("defined", failures=2)
    sync_app.worker([task, definition])
    jobs = wait_for(
        lambda: all(j.errors for j in queue.get_jobs()) and queue.get_jobs(oldest_first=True)
    )
    assert [job.state for job in jobs] == [
        *["delayed", "failed"] * 2,
        "delayed",
        "delayed",
        "failed",
    ]
    assert (jobs[0].run_at - jobs[0].created_at).days == 1
    with pytest.raises(JobFailed, match="KeyError"):
        task.result_of(jobs[1])
    wait_for(lambda: queue.is_paused("defined"))  # A breaker counts the final error too.


def test_a_task_is_still_its_function_and_pickles_by_reference():
    assert (resize(7), resize.name, resize.__doc__) == ("7 at 200", "resize", "Makes it smaller.")
    assert pickle.loads(pickle.dumps(resize)) is resize
    assert pickle.loads(Packer().pack([resize, double])) == [resize, double]
    assert pickle.loads(pickle.dumps(resize.using(priority=1))).new(1).options == {
        "max_attempts": 5,
        "priority": 1,
    }
    with pytest.raises(pickle.PicklingError, match="top level"):
        pickle.dumps(offline.task(lambda: None, name="local"))
    with running() as job:
        assert get_current_job() is job
    assert get_current_job(required=False) is None


def _takes_job(job: Job[int]): ...
def _bound(self, n): ...
def _unresolved(n: "Missing"): ...  # noqa: F821
def _generator():
    yield


REFUSED = {
    "missing a required argument: 'image_id'": lambda: resize.add(),
    "too many positional": lambda: resize.add(1, 2, 3),
    "multiple values": lambda: resize.add(1, image_id=1),
    "argument 'image_id' does not fit.*got `str`": lambda: resize.add("1"),
    "argument 'width' does not fit.*got `bool`": lambda: resize.new(1, True),
    "argument 'box' does not fit.*unknown field": lambda: resize.new(
        1, box={"corners": [], "x": 1}
    ),
    "argument 'n' would arrive as str, not date": lambda: double.new(date.min),
    "lone surrogate": lambda: double.sync.add("\ud800"),
    "NaN or infinity": lambda: double.new(float("nan")),
    "holds a NUL": lambda: double.sync.add("\0"),
    r"jobs\[1\]: the argument 'image_id'": lambda: resize.add_bulk([(1,), (None,)]),
    "each call must be a tuple": lambda: resize.add_bulk([1]),
    r"resize.using\(delay=...\)": lambda: resize.add(1, delay=5),
    r"resize.using\(tz=...\)": lambda: resize.cron("@daily", 1, tz="UTC"),
    "overlap is for cron": lambda: resize.using(overlap=False).add(1),
    "cannot take the option delay": lambda: resize.using(delay=1).every(5, 1),
    "cannot take a connection": lambda: resize.using(connection=object()).every(5, 1),
    "cannot keep a connection": lambda: resize.using(connection=object()).new(1),
    "For Celery's countdown, write delay=": lambda: resize.add(1, countdown=5),
    "'eta', which is Celery's: write run_at=": lambda: resize.using(eta=5),
    "'max_retries', which is Celery's": lambda: offline.task(max_retries=3)(_double),
    "'time_limit', which is Celery's": lambda: offline.add_bulk([NewJob("a", time_limit=1)]),
    "bind=True, call get_current_job": lambda: offline.task(_bound),
    "is not given its Job": lambda: offline.task(_takes_job).new(1),
    "'Missing' is not defined": lambda: Worker(
        "q", [offline.task(_unresolved)], store=offline.store
    ),
    "is a generator": lambda: offline.task(_generator),
    "give its task a name=": lambda: offline.task(lambda: None),
    "For a name, write name=": lambda: offline.task("resize"),
    "retry_on must be an exception class": lambda: offline.task(_double, retry_on=[KeyError()]),
    "aliases must be a list": lambda: offline.task(_double, aliases="old"),
    "alias of itself": lambda: offline.define("a", int, aliases=["a"]),
    "two definitions have the name 'resize'": lambda: Worker(
        "q", [resize, offline.task(_double, aliases=["resize"])], store=offline.store
    ),
    "give the worker a list": lambda: Worker("q", {"resize": resize}, store=offline.store),
    "no job is running here": get_current_job,
}


def test_a_mistake_is_refused_before_any_sql_and_celerys_names_are_answered():
    for message, mistake in REFUSED.items():
        with pytest.raises((InvalidType, InvalidValue), match=message):
            mistake()
    with pytest.raises(AttributeError, match=r"delay is Celery's: write resize.add\("):
        resize.delay(1)
    assert not hasattr(resize, "apply_async")


@offline.task(retry_on=ConnectionError, aliases=["end"], backoff="1h")
def leave(how: str) -> set[int]:
    if how == "crash":
        os._exit(3)
    if how != "return":
        raise {"listed": ConnectionResetError, "other": KeyError}[how]
    return {os.getpid()}


@pytest.mark.slow
def test_a_task_runs_in_a_child_process_where_a_crash_is_retried_despite_retry_on(sync_app):
    queue = sync_app.queue()
    queue.add_bulk([NewJob("end", {"how": how}) for how in ("return", "listed", "other", "crash")])
    sync_app.worker([leave], isolation="process")
    wait_for(lambda: queue.get_jobs()[0].errors, timeout=60)
    jobs = queue.get_jobs(oldest_first=True)
    assert [job.state for job in jobs] == ["completed", "delayed", "failed", "delayed"]
    assert leave.result_of(jobs[0]).isdisjoint({os.getpid()})
