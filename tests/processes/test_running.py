"""A handler in a child can do what one in a thread can."""

import logging
import os
import threading

import pytest

from conveyor_pg import AsyncStore, Batch, NewJob
from tests.processes import handlers
from tests.support import App, wait_for, wait_for_state

pytestmark = pytest.mark.slow


def test_progress_logs_middleware_the_store_and_flows_work_in_a_child(sync_app, isolated, caplog):
    caplog.set_level(logging.INFO, "app")
    queue, completed = sync_app.queue(), []
    by_name = handlers.BY_NAME | {"halves": Batch(handlers.halves, size=3)}
    batch = queue.add_bulk([NewJob("halves", n, max_attempts=1) for n in (4, 5, 6)])
    worker = isolated(by_name, middleware=[handlers.tag])
    worker.events.on("completed", lambda event: completed.append(event.job))
    worker.start()

    job = wait_for_state(
        queue, queue.add("chatty", {"x": 1}, meta={"a": "b"}, group="g"), "completed"
    )
    [added] = sync_app.queue("other").get_jobs()
    assert job.result == [1, {"a": "b"}, "g", "chatty", added.id]
    assert (job.logs, job.progress) == (["a line"], {"done": 1})
    [record] = [each for each in caplog.records if each.name == "app"]
    assert (record.getMessage(), record.funcName) == ("at Point(x=1)", "chatty")
    [heard] = wait_for(lambda: [each for each in completed if each.id == job.id])
    assert (heard.data, heard.result, heard.progress) == (
        handlers.Point(1),
        job.result,
        job.progress,
    )

    ended = [queue.get_job(each.id) for each in batch]
    assert [(each.state, each.result) for each in ended] == [
        ("completed", 2),
        ("failed", None),
        ("completed", 3),
    ]

    children = [NewJob("echo", "x" * size) for size in (1, 900_000, 5)]
    root = sync_app.store.add_flow(NewJob("gather", queue_name="q", children=children))
    assert queue.wait_until_finished(root.id, 60) == [[1, 1], [900_000, 900_000], [5, 5]]


def test_errors_and_directives_behave_as_in_a_thread(sync_app, isolated):
    queue, heard = sync_app.queue(backoff="1h"), {}
    worker = isolated(retry_delay=handlers.by_code)
    worker.events.on("failed", lambda event: heard.update({event.job.data: event.error}))
    kinds = ("plain", "awkward", "local", "exit", "final", "snooze", "group", "name")
    added = {kind: queue.add("raises", kind, group="g") for kind in kinds[:-1]}
    with worker:
        wait_for(queue.store.get_pauses, 60)
        added["name"] = queue.add("raises", "name")
        wait_for(lambda: len(queue.store.get_pauses()) == 2)
    jobs = {kind: queue.get_job(job.id) for kind, job in added.items()}

    assert {kind: (type(error).__name__, str(error)) for kind, error in heard.items()} == {
        "plain": ("ValueError", "bad \ud800 value"),
        "awkward": ("Awkward", "code 7"),
        "local": ("Local", "'key'"),
        "exit": ("SystemExit", "2"),
        "final": ("Unrecoverable", "no"),
    }
    assert type(heard["awkward"]) is handlers.Awkward and heard["awkward"].code == 7
    assert isinstance(heard["local"], KeyError)
    for kind, error in heard.items():
        [stored] = jobs[kind].errors
        assert stored.type == type(error).__name__
        assert "in raises" in stored.traceback and "in raises" in str(error.__cause__)
    assert round((jobs["awkward"].run_at - jobs["awkward"].created_at).total_seconds() / 3600) == 7
    assert [(jobs[kind].state, jobs[kind].attempt) for kind in kinds[4:]] == [
        ("failed", 1), ("delayed", 0), ("waiting", 0), ("waiting", 0)
    ]  # fmt: skip
    pauses = {(each.job_name, each.group, each.reason) for each in queue.store.get_pauses()}
    assert pauses == {("raises", None, "Awkward"), (None, "g", None)}


def test_an_async_worker_runs_async_handlers_on_a_loop_that_lasts(url, tmp_path):
    app = App(url, "async")
    with app.cleanup:
        queue, store = app.queue(), app.store.target
        assert isinstance(store, AsyncStore)
        made = handlers.make("AsyncWorker", "q", handlers.on_loop, store=store, isolation="process")
        with type(queue)(made, app.loop):
            first, second = (
                queue.wait_until_finished(queue.add("j", str(tmp_path)).id, 60) for _ in "12"
            )
            assert first == second and second[0] != os.getpid() and second[1]
            (tmp_path / "go").touch()
            wait_for((tmp_path / "went").exists)


def test_drain_stays_in_this_thread_and_until_empty_waits_for_children(sync_app, isolated):
    queue = sync_app.queue()
    job = queue.add("pid")
    isolated(lambda job: threading.get_ident()).drain()
    assert queue.get_job(job.id).result == threading.get_ident()

    jobs = [queue.add("pid") for _ in range(2)]
    isolated(max_jobs_per_process=1).run(until_empty=True)
    assert len({queue.get_job(job.id).result for job in jobs} - {None, os.getpid()}) == 2
