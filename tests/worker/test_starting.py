"""A start that fails, is refused or is cut short neither hangs nor harms a run that is under way."""

import asyncio
import signal
import threading

import pytest

from conveyor_pg import AsyncStore, AsyncWorker, InvalidValue, Middleware
from tests.support import Recorder, wait_for, wait_for_state


def test_a_bad_schema_in_the_environment_is_raised_to_the_caller(app, monkeypatch):
    monkeypatch.setenv("CONVEYOR_SCHEMA", "x" * 64)
    with pytest.raises(InvalidValue, match="schema must be"):
        app.worker(print)


def test_a_refused_start_leaves_the_running_worker_and_its_job_alone(sync_app):
    queue, handler = sync_app.queue(), Recorder(is_open=False)
    job, worker = queue.add("a"), sync_app.worker(handler)
    wait_for(lambda: handler.jobs)
    with pytest.raises(InvalidValue, match="running already"):
        worker.run(until_empty=True)
    assert worker.health == "ok"
    threading.Thread(target=worker.close).start()
    wait_for(lambda: worker._engine.is_closing)
    with pytest.raises(InvalidValue, match="still closing"):
        worker.start()
    assert not handler.jobs[0].should_stop
    handler.gate.set()
    wait_for_state(queue, job, "completed")


def test_a_loop_can_end_just_after_it_has_begun_to_run_a_worker(url):
    worker = AsyncWorker("q", print, store=AsyncStore(url))

    async def main():
        return asyncio.create_task(worker.run())

    program = threading.Thread(target=asyncio.run, args=[main()], daemon=True)
    program.start()
    program.join(20)
    assert not program.is_alive() and worker.health == "stopped"


def test_a_signal_that_comes_as_a_run_begins_ends_that_run_and_no_later_one(sync_app):
    class SignalsAtTheStart(Middleware):
        def _listen_to(self, events):
            signal.raise_signal(signal.SIGTERM)

    worker = sync_app.worker(Recorder(), middleware=[SignalsAtTheStart()], start=False)
    worker.run()
    assert worker.health == "stopped"
    worker.middleware.clear()
    queue = sync_app.queue()
    first, second = queue.add("a"), queue.add("a")
    worker.run(until_empty=True)
    assert [queue.get_job(job.id).state for job in (first, second)] == ["completed"] * 2
