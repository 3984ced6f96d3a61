"""Between steps, a job gives way to a shutdown, and a pausable one to a pause too."""

import threading
import time

import pytest

from conveyor_pg import AsyncSteps, NewJob, Steps
from conveyor_pg.client.steps import core
from tests.support import PROMPTLY, wait_for, wait_for_state


class ThreeSteps:
    """Its second step waits for `gate`."""

    def __init__(self, pausable):
        self.pausable, self.begun, self.gate = pausable, [], threading.Event()

    def __call__(self, job):
        steps = Steps(job, pausable=self.pausable)
        for name in "abc":
            steps.run(name, self.work, name)

    def work(self, name):
        self.begun.append(name)
        assert name != "b" or self.gate.wait(20)


@pytest.mark.parametrize("target", ["name", "queue", "group", "worker", "locally"])
def test_a_pausable_job_stops_after_the_step_under_way(sync_app, target):
    queue, store, handler = sync_app.queue(), sync_app.store, ThreeSteps(pausable=True)
    job = queue.add("n", group="acme", max_attempts=1)
    worker = sync_app.worker(handler)
    wait_for(lambda: "b" in handler.begun)
    pause, resume = {
        "name": (lambda: queue.pause("n"), lambda: queue.resume("n")),
        "queue": (queue.pause, queue.resume),
        "group": (lambda: queue.pause(group="acme"), lambda: queue.resume(group="acme")),
        "worker": (lambda: store.pause_worker(worker.id), lambda: store.resume_worker(worker.id)),
        "locally": (worker.pause, worker.resume),
    }[target]
    pause()
    handler.gate.set()
    assert wait_for_state(queue, job, "waiting").attempt == 0 and handler.begun == ["a", "b"]
    resume()
    wait_for_state(queue, job, "completed", PROMPTLY)
    assert handler.begun == ["a", "b", "c"]


def test_a_job_that_is_not_pausable_runs_on(sync_app):
    queue, handler = sync_app.queue(), ThreeSteps(pausable=False)
    job = queue.add("n")
    sync_app.worker(handler)
    wait_for(lambda: "b" in handler.begun)
    queue.pause()
    handler.gate.set()
    wait_for_state(queue, job, "completed")


def test_a_pause_that_commits_between_steps_is_seen_before_the_next(sync_app):
    queue, begun = sync_app.queue(), []

    def handle(job):
        Steps(pausable=True).run("a", begun.append, "a")
        queue.pause()
        time.sleep(0.02)
        Steps(pausable=True).run("b", begun.append, "b")

    queue.add("n")
    sync_app.worker(handle, start=False).drain()
    assert begun == ["a"]


def test_quick_steps_in_the_handlers_transaction_give_way_too(sync_app, console, monkeypatch):
    monkeypatch.setattr(core, "_FRESH_SECONDS", 60)
    queue, begun = sync_app.queue(), []

    def handle(job):
        Steps(pausable=True).run("a", lambda: bool(queue.pause()), connection=console)
        console.commit()
        Steps(pausable=True).run("b", begun.append, "b")

    job = queue.add("n")
    sync_app.worker(handle, start=False).drain()
    assert (queue.get_job(job.id).state, begun) == ("waiting", [])


@pytest.mark.parametrize("group", [None, "acme"])
@pytest.mark.parametrize("is_paused_again", [False, True])
def test_a_canary_gives_way_only_to_a_pause_that_it_did_not_pass(sync_app, group, is_paused_again):
    queue, handler = sync_app.queue(), ThreeSteps(pausable=True)
    job = queue.add("n", group=group)
    queue.pause("n", group=group)
    queue.canary(1, "n", group=group)
    sync_app.worker(handler)
    wait_for(lambda: "b" in handler.begun)
    if is_paused_again:
        queue.resume("n", group=group)
        queue.pause("n", group=group)
    handler.gate.set()
    wait_for_state(queue, job, "waiting" if is_paused_again else "completed")


def test_any_job_with_steps_gives_way_to_a_shutdown(sync_app):
    queue, handler = sync_app.queue(), ThreeSteps(pausable=False)
    job = queue.add("n")
    worker = sync_app.worker(handler)
    wait_for(lambda: "b" in handler.begun)
    (closing := threading.Thread(target=worker.close)).start()
    wait_for(lambda: worker._engine.is_closing)
    handler.gate.set()
    closing.join()
    now = queue.get_job(job.id)
    assert (now.state, now.attempt, handler.begun) == ("waiting", 0, ["a", "b"])


def test_a_cancel_is_heeded_at_the_next_step(sync_app):
    queue = sync_app.queue()
    job = queue.add("n")
    sync_app.worker(lambda job: [Steps().run(str(n), time.sleep, 0.01) for n in range(5000)])
    wait_for_state(queue, job, "active")
    queue.cancel(job.id)
    wait_for_state(queue, job, "cancelled", PROMPTLY)


@pytest.mark.slow
def test_after_each_of_200_pauses_a_job_finishes_at_most_one_step(sync_app, sql):
    async def handle(job):
        steps = AsyncSteps(pausable=True)
        for number in range(40):
            await steps.run(str(number), int)

    queue = sync_app.queue()
    queue.add_bulk([NewJob("n", group="acme")] * 2000)
    sync_app.worker(handle, concurrency=3)
    latest = "select coalesce(max(created_at), now()) from conveyor.steps"
    most = """select coalesce(max(count), 0) from (
                select count(*) from conveyor.steps where (job_id, name) not in (select * from seen)
                group by job_id) late"""
    sql("create temporary table seen (job_id bigint, name text)")
    for number in range(200):
        before, target = sql.value(latest), {"group": "acme"} if number % 2 else {}
        wait_for(lambda before=before: sql.value(latest) > before, interval=0.001)
        queue.pause(**target)
        sql("truncate seen; insert into seen select job_id, name from conveyor.steps")
        wait_for(lambda: not sql.value("select count(*) from conveyor.jobs where state = 'active'"))
        assert sql.value(most) <= 1
        sql("delete from conveyor.jobs where state = 'completed'")
        queue.resume(**target)


def test_a_canary_that_runs_a_step_and_then_waits_closes_its_breaker(sync_app):
    def handle(job):
        Steps().run("draft", lambda: 1 / job.data)
        Steps().wait_for("approval")

    queue = sync_app.queue()
    queue.set_breaker("n", failures=1, cooldown=0.05, ramp=None)
    queue.add("n", 0, max_attempts=1)
    sync_app.worker(handle)
    wait_for(lambda: queue.get_breakers()[0].state != "closed")
    wait_for_state(queue, queue.add("n", 1), "delayed")
    wait_for(lambda: queue.get_breakers()[0].state == "closed")
