"""A user's program, for type checkers only. Each marked line must be an error, and no other."""

from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import assert_type

from conveyor_pg import (
    AsyncQueue,
    AsyncSteps,
    AsyncStore,
    AsyncWorker,
    Job,
    JobEvent,
    JobState,
    Middleware,
    NewJob,
    NewSchedule,
    Pause,
    Queue,
    SignalResult,
    Step,
    Steps,
    Store,
    Worker,
    WorkerGroup,
    chain,
    get_current_job,
)
from conveyor_pg.dashboard import Dashboard, TokenAuth
from conveyor_pg.testing import assert_enqueued, make_job, run_due_jobs


@dataclass
class Charge:
    cents: int


class Tenant(Middleware):
    @contextmanager
    def around_add(self, queue_name: str, jobs: Sequence[NewJob]) -> Generator[Mapping[str, str]]:
        yield {"tenant": "acme"}

    @contextmanager
    def around_handler(self, job: Job) -> Generator[None]:
        assert_type(job.meta["tenant"], str)
        yield


store = Store(middleware=[Tenant()])
queue = Queue("q", store=store, max_attempts=3)
charge = queue.define("charge", Charge)


@charge.handler
def pay(job: Job[Charge]) -> int:
    return job.data.cents


async def untyped(job: Job) -> None:
    job.log(job.data["anything"])


def report(event: JobEvent) -> None:
    assert_type(event.job.state, JobState)


worker = Worker("q", [charge], store=store)
worker.events.on("failed", report)
with (
    WorkerGroup(worker, Worker("q", {"a": pay, "b": untyped}, store=store)),
    queue.paused() as held,
):
    assert_type(held, Pause)
assert_type(charge.add(Charge(1), delay=timedelta(minutes=5)).data, Charge)
assert_type(pay(make_job(Charge(1))), int)
assert_type(run_due_jobs(worker)[0].id, int)
assert_type(store.get_status().backlog[0].held, int)
Dashboard(store, authenticate=TokenAuth())
Dashboard(store, authenticate=lambda request: request.headers.get("x-user"))


@queue.task
def resize(image_id: int, width: int = 200) -> Charge:
    return Charge(get_current_job().attempt + image_id + width)


@queue.task(max_attempts=5, retry_on=(OSError, KeyError), aliases=["get"])
async def fetch(url: str, *, name: str = "") -> list[int]:
    return [len(url + name)]


Worker("q", [resize, fetch, charge], store=store)
assert_type(resize(7), Charge)
assert_type(resize.wait_until_finished(resize.using(delay="5m").add(7, width=1)), Charge)
assert_type(fetch.wait_until_finished(fetch.add("a", name="b").id, timeout=1), list[int])
assert_type(fetch.result_of(assert_enqueued(queue, fetch)[0]), list[int])
assert_type(resize.result_of(resize.add_bulk([(7,), {"image_id": 8}])[0]), Charge)
resize.using(tz="Europe/Paris", overlap=False).cron("@daily", 7)
charge.every("1h", Charge(1), overlap=False, priority=1)
queue.set_schedules([NewSchedule(resize.new(7), cron="@daily")], version=2)
links = resize.using(priority=1), partial(resize, width=1), charge, NewJob("n")
store.add_flow(chain(fetch.new("a"), *links))
print(len(Steps().children("sizes", [resize.new(7)], on_child_failure="ignore")))

chain(fetch, resize)  # wrong
chain(fetch.new("a"), len)  # wrong
resize.add("seven")  # wrong
resize.using(group="acme").add()  # wrong
resize.new(7, height=1)  # wrong
resize.cron("@daily", "seven")  # wrong
resize.using(countdown=5)  # wrong
resize.delay(7)  # wrong
fetch.add("a", "b")  # wrong
queue.task(max_retries=3)  # wrong
charge.cron("@daily", 5)  # wrong
charge.add("five")  # wrong
charge.add(Charge(1), dellay=1)  # wrong
pay(make_job("five"))  # wrong
queue.get_jobs("paused")  # wrong
Queue("q", store=AsyncStore())  # wrong


def with_steps(job: Job[Charge]) -> None:
    steps = Steps(job, pausable=True)
    assert_type(steps.run("pay", pay, job), int)
    assert_type(steps.run("charge", Charge, 5, connection=object()), Charge)
    assert_type(steps.run("resize", resize, 7), Charge)
    assert_type(steps.run("lambda", lambda: job.data), Charge)
    assert_type(steps.wait_for("approval", "3d", data_type=Charge), Charge)
    assert_type(queue.signal(job.id, "approval", Charge(1)), SignalResult)
    assert_type(queue.get_steps(job.id), list[Step])
    steps.run("pay", pay, "five")  # wrong
    steps.run("pay", pay(job))  # wrong
    steps.sleep("nap")  # wrong


async def with_async_steps(job: Job[Charge]) -> None:
    steps = AsyncSteps()
    assert_type(await steps.run("fetch", fetch, "a"), list[int])
    assert_type(await steps.run("pay", pay, job), int)
    assert_type(await steps.wait_for("approval", data_type=Charge), Charge)
    print(steps.run("pay", pay, job) + 1)  # wrong


async def main() -> None:
    async with AsyncStore() as store, AsyncWorker("q", untyped, store=store) as worker:
        queue = AsyncQueue("q", store=store)
        assert_type((await queue.define("charge", Charge).add(Charge(1))).data, Charge)
        assert_type(queue.sync.add("a").id, int)
        assert_type((await run_due_jobs(worker))[0].id, int)
        print(queue.add("a").id + 1)  # wrong

        @queue.task(timeout=5)
        async def count(text: str) -> int:
            return len(text)

        assert_type(await count("a"), int)
        assert_type(await count.wait_until_finished(await count.add("a")), int)
        assert_type(count.sync.wait_until_finished(count.sync.add("a")), int)
        await count.add(1)  # wrong
