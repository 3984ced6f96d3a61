"""Log records say which job they are about."""

import logging
import threading

import pytest

from conveyor_pg import JobLogFilter
from conveyor_pg.values.log_fields import FIELDS
from tests.support import wait_for


def fields(caplog, words):
    [record] = wait_for(lambda: [each for each in caplog.records if words in each.getMessage()])
    return tuple(getattr(record, name) for name in FIELDS)


def test_our_records_about_a_job_have_its_fields(sync_app, sql, caplog):
    queue, gate = sync_app.queue(), threading.Event()
    handlers = {"bad": lambda job: 1 / 0, "hung": lambda job: gate.wait(60)}
    worker = sync_app.worker(handlers, concurrency=2, poll_interval=0.05)
    sync_app.cleanup.callback(gate.set)
    worker.events.on("failed", lambda event: {}["missing"])
    bad = queue.add("bad", group="acme", max_attempts=1)
    assert fields(caplog, "for good") == (bad.id, "bad", "q", 1, "acme", worker.id)
    assert fields(caplog, "event listener")[:5] == (bad.id, "bad", "q", 1, "acme")

    hung = queue.add("hung", timeout=0.01)
    assert fields(caplog, "past its timeout") == (hung.id, "hung", "q", 1, None, worker.id)
    sql("delete from conveyor.jobs where id = %s", hung.id)
    assert fields(caplog, "no longer owns") == (hung.id, "hung", "q", 1, None, worker.id)


def test_the_filter_marks_each_handlers_records_with_its_own_job(sync_app, caplog):
    log, both_running = logging.getLogger("app"), threading.Barrier(2)

    def in_thread(job):
        both_running.wait(20)
        log.warning("from %s", job.data)

    async def on_loop(job):
        log.warning("from the loop", extra={"conveyor_group": "mine"})

    queue = sync_app.queue()
    caplog.handler.addFilter(marking := JobLogFilter())
    sync_app.cleanup.callback(caplog.handler.removeFilter, marking)
    jobs = [queue.add("t", "one"), queue.add("t", "two", group="acme"), queue.add("a")]
    worker = sync_app.worker({"t": in_thread, "a": on_loop}, concurrency=3)
    log.warning("from outside")
    assert fields(caplog, "from one") == (jobs[0].id, "t", "q", 1, None, worker.id)
    assert fields(caplog, "from two") == (jobs[1].id, "t", "q", 1, "acme", worker.id)
    assert fields(caplog, "from the loop") == (jobs[2].id, "a", "q", 1, "mine", worker.id)
    assert fields(caplog, "from outside") == (None,) * 6


def log_from_a_child(job):
    logging.getLogger("app").warning("from a child")


@pytest.mark.slow
def test_a_record_that_a_child_process_forwards_keeps_its_job(sync_app, caplog):
    caplog.handler.addFilter(marking := JobLogFilter())
    sync_app.cleanup.callback(caplog.handler.removeFilter, marking)
    job = sync_app.queue().add("a")
    worker = sync_app.worker(log_from_a_child, isolation="process")
    assert fields(caplog, "from a child") == (job.id, "a", "q", 1, None, worker.id)
