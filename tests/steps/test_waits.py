"""A job that waits holds no slot and spends no attempt."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass

import pytest

from conveyor_pg import AsyncSteps, Batch, InvalidValue, NewJob, SignalTimeout, Steps
from conveyor_pg._ops import steps
from conveyor_pg.client.steps import journal
from tests.support import PROMPTLY, stays, wait_for_state, wait_until_asleep


@dataclass
class Answer:
    ok: bool


def await_approval(job):
    try:
        return Steps(job).wait_for("approval", job.data, data_type=Answer).ok
    except SignalTimeout:
        return "timed out"
    except Exception:
        return "swallowed"


def test_a_signal_wakes_its_job_and_the_sender_learns_what_became_of_it(app, queue):
    job = queue.add("n", max_attempts=1)
    app.worker(await_approval)
    assert wait_for_state(queue, job, "delayed").attempt == 0
    assert queue.signal(job.id, "other") == "sent"
    assert queue.get_job(job.id).state == "delayed"
    assert queue.signal(job.id, "approval", Answer(True))
    assert wait_for_state(queue, job, "completed", PROMPTLY).result is True
    refused = [
        queue.signal(job.id, "approval", Answer(False)),
        queue.signal(job.id, "late"),
        queue.signal(job.id + 1, "approval"),
        app.queue("elsewhere").signal(job.id, "approval"),
    ]
    assert refused == ["duplicate", "finished", "missing", "missing"] and not any(refused)


def test_a_signal_that_comes_early_is_kept(sync_app, sql):
    queue = sync_app.queue()
    job = queue.add("n", 0)
    assert (
        sql.value(f"""select conveyor.signal({job.id}, 'approval', '{{"ok": false}}')""") == "sent"
    )
    sync_app.worker(await_approval, start=False).drain()
    assert queue.get_job(job.id).result is False


def test_a_signal_counts_only_once_its_transaction_commits(sync_app, sql, console):
    queue = sync_app.queue()
    job = queue.add("n")
    sync_app.worker(await_approval)
    wait_for_state(queue, job, "delayed")
    wait_until_asleep(sql)
    for ok in (False, True):
        console.rollback()
        assert queue.signal(job.id, "approval", Answer(ok), connection=console)
    stays(lambda: queue.get_job(job.id).state == "delayed", 0.1)
    console.commit()
    assert wait_for_state(queue, job, "completed", PROMPTLY).result is True


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_timeout_is_recorded_so_that_a_replay_agrees(sync_app, timeout):
    queue, seen = sync_app.queue(), []

    def handle(job):
        seen.append(await_approval(job))
        seen.append(queue.signal(job.id, "approval", Answer(True)))
        assert job.attempt == 2

    job = queue.add("n", timeout, backoff=0)
    sync_app.worker(handle)
    wait_for_state(queue, job, "completed", PROMPTLY)
    assert seen == ["timed out", "timed-out"] * 2


def test_a_signal_past_the_limits_is_refused(sync_app, sql):
    queue = sync_app.queue()
    job = queue.add("n")
    with pytest.raises(InvalidValue, match="at most 1 MiB"):
        queue.signal(job.id, "large", "x" * 2**20)
    sql(f"select conveyor.signal({job.id}, n::text) from generate_series(1, 1000) n")
    with pytest.raises(InvalidValue, match="can keep no more signals"):
        queue.signal(job.id, "one more")
    sql("update conveyor.steps set has_timed_out = true")  # These were waits, and no signals.
    assert all(queue.signal(job.id, f"large-{n}", "x" * 10**6) for n in range(16))
    with pytest.raises(InvalidValue, match="can keep no more signals"):
        queue.signal(job.id, "however well it compresses", "x" * 10**6)


def test_branches_share_one_load_and_one_limit(sync_app, monkeypatch):
    queue, loads, exchange = sync_app.queue(), [], steps.exchange_steps

    def count_loads(worker_id, requests):
        loads.extend(request for request in requests if request.loads)
        return exchange(worker_id, requests)

    async def handle(job):
        await asyncio.gather(*(AsyncSteps().sleep(f"nap-{n}", "1h") for n in range(20)))
        await asyncio.gather(*(AsyncSteps().run(name, lambda: "x" * 400) for name in "abc"))

    monkeypatch.setattr(steps, "exchange_steps", count_loads)
    monkeypatch.setattr(journal, "MAX_BYTES", 1000)
    job, worker = queue.add("n"), sync_app.worker(handle, start=False)
    worker.drain()
    assert queue.promote(job.id)
    worker.drain()
    assert len(loads) == 1 and "'c' would take them to" in queue.get_job(job.id).errors[0].message


def test_a_sleep_keeps_its_deadline_and_its_place_in_an_ordered_group(sync_app):
    queue, order = sync_app.queue(), []

    def handle(job):
        with suppress(BaseException):  # Even so, the job is suspended.
            if job.data == "sleeper":
                Steps().sleep("nap", 0.2)
            order.append(job.data)

    first, second = queue.add_bulk(
        [NewJob("n", d, group="g", ordered=True) for d in ("sleeper", 2)]
    )
    queue.add("n", "beside")
    sync_app.worker(handle)
    wait_for_state(queue, second, "completed", PROMPTLY)
    assert order[-2:] == ["sleeper", 2]
    first = queue.get_job(first.id)
    assert first.attempt == 1 and (first.finished_at - first.created_at).total_seconds() >= 0.2


@pytest.mark.parametrize("together", ["gather", "exceptions", "task group"])
def test_branches_finish_their_steps_before_the_job_is_suspended(sync_app, together):
    queue, calls = sync_app.queue(), []

    async def work(name):
        calls.append(name)
        await asyncio.sleep(0.02)

    async def handle(job):
        steps = AsyncSteps()

        async def branch():
            for name in "ab":
                await steps.run(name, work, name)

        parts = [steps.wait_for("x"), steps.wait_for("y", "1h"), branch()]
        if together != "task group":
            return await asyncio.gather(*parts, return_exceptions=together == "exceptions")
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(part) for part in parts]
        return [task.result() for task in tasks]

    job, worker = queue.add("n", max_attempts=1), sync_app.worker(handle, start=False)
    for name in "yx":
        worker.drain()
        assert queue.get_job(job.id).state == "delayed" and calls == ["a", "b"]
        queue.signal(job.id, name, name)
    worker.drain()
    assert queue.get_job(job.id).result == ["x", "y", None] and calls == ["a", "b"]


def test_the_first_of_two_waits_can_decide(sync_app):
    async def handle(job):
        waits = [asyncio.create_task(AsyncSteps().wait_for(name)) for name in ("yes", "no")]
        done, others = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        for other in others:
            other.cancel()
        return await AsyncSteps().run("answer", str.upper, done.pop().result())

    queue = sync_app.queue()
    job, worker = queue.add("n", max_attempts=1), sync_app.worker(handle, start=False)
    worker.drain()
    queue.signal(job.id, "no", "no")
    worker.drain()
    assert queue.get_job(job.id).result == "NO"


def test_one_job_of_a_batch_can_wait_without_failing_the_rest(sync_app):
    queue = sync_app.queue()
    jobs = queue.add_bulk([NewJob("n", max_attempts=1)] * 3)
    queue.signal(jobs[2].id, "approval", Answer(True))
    sync_app.worker(Batch(lambda jobs: [await_approval(job) for job in jobs]), start=False).drain()
    assert [queue.get_job(job.id).state for job in jobs] == ["delayed", "delayed", "completed"]
