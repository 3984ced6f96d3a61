import asyncio
import dataclasses
import enum
import gc
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import psycopg
import pydantic
import pytest

from conveyor_pg import (
    AsyncQueue,
    AsyncStore,
    AsyncWorker,
    ConveyorError,
    NewJob,
    Queue,
    Store,
    Worker,
)
from conveyor_pg._ops.enqueue import encoding
from tests.support import wait_for


def test_add_returns_the_job_as_stored(queue):
    job = queue.add("mail", {"to": "ada"}, priority=-2, delay="5m", max_attempts=3, timeout=30)
    assert queue.get_job(job.id) == job
    assert (job.queue_name, job.name, job.data) == ("q", "mail", {"to": "ada"})
    assert (job.state, job.priority, job.attempt, job.max_attempts) == ("delayed", -2, 0, 3)
    assert job.run_at - job.created_at == timedelta(minutes=5)


def test_sql_and_python_get_the_same_defaults(queue, sql):
    queue.add("mail")
    sql("insert into conveyor.jobs (queue_name, name) values ('q', 'mail')")
    rows = sql("select to_jsonb(j) - 'id' - 'created_at' - 'run_at' from conveyor.jobs j")
    assert rows[0] == rows[1]


def test_a_future_run_at_is_delayed_from_python_and_sql(queue, sql):
    soon = datetime.now(UTC) + timedelta(hours=1)
    assert queue.add("a", run_at=soon).state == "delayed"
    assert queue.add("a", run_at=soon - timedelta(days=1)).state == "waiting"
    sql("insert into conveyor.jobs (queue_name, name, run_at) values ('q', 'a', %s)", soon)
    assert queue.get_job_counts() == {
        **dict.fromkeys(["waiting-children", "active", "completed", "failed", "cancelled"], 0),
        "waiting": 1,
        "delayed": 2,
    }


def test_bulk_add_keeps_order_across_chunks(queue, sql):
    added = queue.add_bulk(NewJob("a", [n, "x" * 100_000]) for n in range(100))
    assert sql("select id, (data->>0)::int from conveyor.jobs order by id") == [
        (job.id, n) for n, job in enumerate(added)
    ]
    assert queue.add_bulk([]) == []


def test_a_queue_sees_only_its_own_jobs(app):
    job = app.queue("a").add("x")
    assert app.queue("b").get_job(job.id) is None
    assert sum(app.queue("b").get_job_counts().values()) == 0


def test_names_stay_text(queue):
    name = "x'); drop table conveyor.jobs; -- %s %(a)s :b \\ \" \n é 🙂"
    assert queue.get_job(queue.add(name, name).id).name == name


def nested(depth):
    value = []
    for _ in range(depth - 1):
        value = [value]
    return value


@pytest.mark.parametrize(
    "data",
    [None, False, 0, "", "null", "\\u0000", 2**70, 0.1, 1e16, -1.5e300, 5e-324, nested(200)],
    ids=lambda data: repr(data)[:12],
)
def test_a_payload_comes_back_unchanged(sync_app, data):
    queue = sync_app.queue()
    for payload in (data, {"k": data}) if data != nested(200) else (data,):
        assert repr(queue.get_job(queue.add("a", payload).id).data) == repr(payload)


def test_the_documented_conversions(sync_app):
    class Colour(enum.Enum):
        RED = "red"

    queue = sync_app.queue()
    when = datetime(2030, 1, 2, tzinfo=UTC)
    job = queue.add("a", [(1, 2), when, uuid.UUID(int=1), Decimal("1.50"), Colour.RED])
    expected = [[1, 2], "2030-01-02T00:00:00Z", str(uuid.UUID(int=1)), "1.50", "red"]
    assert queue.get_job(job.id).data == expected


@dataclasses.dataclass
class Reading:
    value: float


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


class Loose(pydantic.BaseModel):
    anything: dict


circular = []
circular.append(circular)

BAD_ADDS = [
    ({"name": ""}, ValueError, "empty"),
    ({"name": "__all__"}, ValueError, "reserved"),
    ({"name": "a "}, ValueError, "stray spaces: write 'a'"),
    ({"name": "é" * 128}, ValueError, "255 bytes"),
    ({"name": "a\0"}, ValueError, "NUL"),
    ({"name": 7}, TypeError, "must be a string"),
    ({"data": {"a": [1, float("nan")]}}, ValueError, r"data\['a'\]\[1\] is nan"),
    ({"data": Reading(float("inf"))}, ValueError, r"data\['value'\] is inf"),
    ({"data": Loose(anything={"a": float("nan")})}, ValueError, "nan"),
    ({"data": {"a": "x\0"}}, ValueError, "NUL"),
    ({"data": {"x\0": 1}}, ValueError, "NUL"),
    ({"data": "\ud800"}, ValueError, "surrogate"),
    ({"data": {1: "a"}}, TypeError, "keys are strings"),
    ({"data": {"a": {1}}}, TypeError, "type set"),
    ({"data": b"raw"}, TypeError, "type bytes"),
    ({"data": object()}, TypeError, "type object"),
    ({"data": Login(password="x")}, TypeError, "secret"),
    ({"data": 10**5000}, ValueError, "digits"),
    ({"data": nested(201)}, ValueError, "200 levels"),
    ({"data": circular}, ValueError, "contains itself"),
    ({"data": "x" * 2**24}, ValueError, "16 MiB"),
    ({"priority": "1"}, TypeError, "priority must be an integer"),
    ({"priority": True}, TypeError, "priority must be an integer"),
    ({"priority": 2**31}, ValueError, "2,147,483,647"),
    ({"max_attempts": 0}, ValueError, "max_attempts must be from 1"),
    ({"delay": -1}, ValueError, "delay must be from 0"),
    ({"delay": float("nan")}, ValueError, "delay must be from 0"),
    ({"delay": "soon"}, ValueError, "not a duration"),
    ({"delay": datetime.now(UTC)}, TypeError, "delay must be a timedelta"),
    ({"run_at": datetime(2030, 1, 1)}, ValueError, "no time zone"),  # noqa: DTZ001
    ({"run_at": datetime.now(UTC), "delay": 1}, ValueError, "not both"),
    ({"timeout": 0}, ValueError, "timeout must be from"),
    ({"prority": 1}, TypeError, "no job option 'prority'"),
]


def test_bad_input_names_its_cause_and_writes_nothing(queue, sql):
    for arguments, kind, message in BAD_ADDS:
        arguments = {"name": "a"} | arguments
        with pytest.raises(kind, match=message) as alone:
            queue.add(**arguments)
        with pytest.raises(kind, match=rf"jobs\[1\]: .*{message}") as in_bulk:
            queue.add_bulk([NewJob("good"), NewJob(**arguments)])
        assert isinstance(alone.value, ConveyorError) and isinstance(in_bulk.value, ConveyorError)
    for batch in ([{"name": "a"}], NewJob("a"), "ab"):
        with pytest.raises(TypeError, match="NewJob"):
            queue.add_bulk(batch)
    assert sql.value("select count(*) from conveyor.jobs") == 0


def test_a_batch_past_its_limit_is_refused(sync_app, monkeypatch):
    monkeypatch.setattr(encoding, "MAX_BATCH_BYTES", 1000)
    with pytest.raises(ValueError, match="512 MiB"):
        sync_app.queue().add_bulk([NewJob("a", "x" * 600)] * 2)


@pytest.mark.parametrize(
    "column, value",
    [
        ("name", "''"),
        ("name", "'__all__'"),
        ("name", "' a'"),
        ("queue_name", "'__ALL__'"),
        ("state", "'paused'"),
        ("max_attempts", "0"),
        ("run_at", "'infinity'"),
        ("timeout", "'-1s'"),
    ],
)
def test_sql_is_held_to_the_same_checks(sql, column, value):
    row = {"queue_name": "'q'", "name": "'a'", column: value}
    with pytest.raises(psycopg.errors.CheckViolation, match="must_"):
        sql(f"insert into conveyor.jobs ({', '.join(row)}) values ({', '.join(row.values())})")


def test_all_is_not_a_queue(app):
    with pytest.raises(ValueError, match="reserved"):
        app.queue("__all__")


def test_sync_and_async_do_not_mix(url):
    with pytest.raises(TypeError, match=r"needs store=Store.*\.sync"):
        Queue("q", store=AsyncStore(url))
    with pytest.raises(TypeError, match="needs store=AsyncStore"):
        AsyncQueue("q", store=Store(url))
    with pytest.raises(TypeError, match="needs store=Store"):
        Worker("q", print, store=AsyncStore(url))
    with pytest.raises(TypeError, match="needs store=AsyncStore"):
        AsyncWorker("q", print, store=Store(url))


def test_an_async_queue_serves_many_loops_and_has_a_sync_twin(url):
    queue = AsyncQueue("q", store=AsyncStore(url))
    seen = []
    queue.events.on("waiting", lambda event: seen.append(event.job.name))
    asyncio.run(queue.add("first"))
    asyncio.run(queue.add("second"))
    queue.sync.add("third")
    asyncio.run(queue.store.close())
    assert seen == ["first", "second", "third"]


def test_a_new_loop_closes_the_connections_of_those_that_have_ended(url, sql):
    queue = AsyncQueue("q", store=AsyncStore(url))
    ours = """select count(*) from pg_stat_activity
              where datname = current_database() and application_name = 'conveyor-pg'"""
    gc.disable()
    try:
        for _ in range(3):
            asyncio.run(queue.add("job"))
        wait_for(lambda: sql.value(ours) == 1)
    finally:
        gc.enable()
