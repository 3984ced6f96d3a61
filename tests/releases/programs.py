"""An application that is written for 0.1: `python programs.py producer|worker`.

It answers each line on stdin with a JSON report, and shuts down when stdin closes. The line "reset"
also makes it forget the statements and the waits that it has seen.
"""

import json
import logging
import os
import re
import sys
import threading
import time
import traceback
from contextlib import suppress
from itertools import count
from pathlib import Path

import psycopg

import conveyor_pg
from conveyor_pg import (
    JobFailed,
    NewJob,
    PauseJobName,
    Queue,
    Snooze,
    Store,
    Unrecoverable,
    Worker,
    _ops,
    doctor,
)

SLOTS = 4
PATIENCE = 60
PART_OF_THE_TOUR = (
    r"^rescued 1 jobs|'the first attempt fails'|Unrecoverable: 'no'|the vendor is down"
    r"|'parent' in 'tour' failed: ChildFailed"
)
OWNER_URL = os.environ["OWNER_URL"]
# A short lease gives its heartbeat a second, which a busy machine may not manage.
LATE_HEARTBEAT = r"^heartbeat will retry: .*(did not answer in|lock timeout)"

store = Store()
stopping = threading.Event()
all_slots = threading.Barrier(SLOTS)
errors, sent = [], set()
counts = {"adds": 0, "jobs": 0, "tours": 0, "late heartbeats": 0}
longest = {"add": 0.0, "job": 0.0}


class ErrorLog(logging.Handler):
    def emit(self, record):
        if re.search(LATE_HEARTBEAT, record.getMessage()):
            counts["late heartbeats"] += 1
        elif not re.search(PART_OF_THE_TOUR, record.getMessage()):
            errors.append(self.format(record))


def note_statements():
    make = _ops.Statement.__new__

    def make_and_note(cls, sql, *args, **kwargs):
        sent.add(sql)
        return make(cls, sql, *args, **kwargs)

    _ops.Statement.__new__ = make_and_note


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still false after {PATIENCE} s"
        time.sleep(0.01)
    return value


def handle(job):
    match job.name:
        case "steady":
            longest["job"] = max(longest["job"], time.time() - job.data)
            counts["jobs"] += 1
        case "meet":  # it can finish only while every slot of this worker runs one
            all_slots.wait(PATIENCE)
        case "report":
            job.update_progress({"done": 1})
            job.log("a line")
            until(lambda: job.should_stop)
        case "fail-once" | "trip" if job.attempt == 1:
            raise RuntimeError("the first attempt fails")
        case "refuse":
            raise Unrecoverable("no")
        case "snooze":
            raise Snooze("1h")
        case "back-off":
            raise PauseJobName("1h", "the vendor is down")
        case "parent":
            return [child.result for child in job.children]
    return [job.data, dict(job.meta)]


def work():
    for name in ("steady", "tour"):
        Worker(name, handle, store=store, concurrency=SLOTS, poll_interval=0.2).start()
    Worker("chores", handle, store=store, lease=6, retention=0.01).start()


def add_steadily():
    queue = Queue("steady", store=store)
    for number in count():
        if stopping.wait(0.01):
            return
        began = time.time()
        queue.add("steady", began, meta={"tenant": "acme"} if number % 2 else None)
        longest["add"] = max(longest["add"], time.time() - began)
        counts["adds"] += 1


def tour():
    """Uses every feature over and over, and checks what comes back."""
    queue = Queue("tour", store=store)
    while not stopping.is_set():
        with psycopg.connect(OWNER_URL) as owner:  # a job as a killed worker leaves it
            [abandoned] = owner.execute(
                """insert into conveyor.jobs (queue_name, name, state, claim, attempt, worker_id, started_at)
                   values ('chores', 'echo', 'active', 1, 1, 'gone', now()) returning id"""
            ).fetchone()
        for part in (adding, failing, managing, scheduling, limiting, pausing, reading):
            part(queue)
        until(lambda: store.get_job(abandoned) is None)  # noqa: B023  # rescued, run and pruned
        counts["tours"] += 1


def result(queue, job):
    return queue.wait_until_finished(job.id, PATIENCE)


def adding(queue):
    assert result(queue, queue.add("echo", 1, meta={"a": "b"}, timeout=60)) == [1, {"a": "b"}]
    assert result(queue, queue.add("echo", "x" * 100_000))[0] == "x" * 100_000
    with psycopg.connect(os.environ["CONVEYOR_DATABASE_URL"]) as connection:
        jobs = queue.add_bulk([NewJob("echo", n) for n in range(5)], connection=connection)
    assert [result(queue, job)[0] for job in jobs] == [0, 1, 2, 3, 4]
    queue.add_bulk([NewJob("later", "x" * 9_000_000, delay="1h")] * 2)  # sent in chunks

    first = queue.add("later", 1, dedup_key="key", delay="1h")
    again = queue.add("later", 2, dedup_key="key", delay="1h", dedup_replace=True)
    assert (again.id, again.is_duplicate, queue.get_job(first.id).data) == (first.id, True, 2)
    assert queue.purge("later") == 3

    children = [NewJob("echo", 1), NewJob("echo", 2)]
    flow = store.add_flow(NewJob("parent", queue_name="tour", children=children))
    assert result(queue, flow) == [[1, {}], [2, {}]] and len(store.get_children(flow.id)) == 2


def failing(queue):
    job = queue.add("fail-once", backoff=0.01)
    result(queue, job)
    assert [error.type for error in queue.get_job(job.id).errors] == ["RuntimeError"]

    flow = store.add_flow(NewJob("parent", queue_name="tour", children=[NewJob("refuse")]))
    with suppress(JobFailed):
        raise AssertionError(result(queue, flow))
    assert queue.get_job(flow.id).errors[-1].type == "ChildFailed"
    with queue.paused("refuse"):  # the parent revives with its child, and then fails with it again
        assert queue.retry_jobs("refuse") == 1
        until(lambda: queue.get_job(flow.id).state == "waiting-children")
    until(lambda: queue.get_job(flow.id).state == "failed")
    assert queue.remove(flow.id)


def managing(queue):
    changes = []
    with queue.watch(changes.append):
        job = queue.add("report", delay="1h")
        assert queue.change_priority(job.id, -1) and queue.promote(job.id)
        until(lambda: "progress" in [change.type for change in changes])
    until(lambda: queue.get_job(job.id).logs == ["a line"])
    assert queue.cancel(job.id)
    until(lambda: queue.get_job(job.id).state == "cancelled")
    assert queue.clean("cancelled") >= 1

    job = queue.add("snooze")
    until(lambda: queue.get_job(job.id).state == "delayed")
    assert queue.explain(job.id) and queue.remove(job.id)


def scheduling(queue):
    queue.cron("0 0 1 1 *", "tick", key="yearly")
    queue.every(1, "tick", key="tick", max_runs=1)
    job_id = until(lambda: {s.key: s for s in queue.get_schedules()}["tick"].last_job_id)
    queue.wait_until_finished(job_id, PATIENCE)
    assert queue.remove_schedule("tick") and queue.remove_schedule("yearly")


def limiting(queue):
    queue.set_limit("echo", concurrency=1, rate="1000/s")
    for job in queue.add_bulk([NewJob("echo")] * 3):
        result(queue, job)
    assert [limit.concurrency for limit in queue.get_limits()] == [1] and queue.clear_limit("echo")

    job = queue.add("trip", delay="1h", backoff="1h")
    queue.set_breaker("trip", failures=1, cooldown=0.1, ramp=1)
    queue.promote(job.id)
    until(
        lambda: queue.is_paused("trip")
    )  # A quick retry could beat the trip, and leave no canary.
    queue.promote(job.id)
    result(queue, job)
    until(lambda: [breaker.state for breaker in queue.get_breakers()] == ["closed"])
    assert queue.clear_breaker("trip")


def pausing(queue):
    events = []
    with store.subscribe("tour", events.append):
        queue.pause("echo", reason="why")
        until(lambda: events)
    queue.wait_until_idle("echo", PATIENCE)
    first, second = queue.add_bulk([NewJob("echo"), NewJob("echo")])
    assert queue.canary(1, "echo") == [first.id]
    result(queue, first)
    assert [pause.held for pause in store.get_status("tour").pauses] == [1]
    assert queue.is_paused("echo") and queue.resume("echo", ramp=1).lifted
    result(queue, second)

    job = queue.add("back-off")
    until(lambda: queue.is_paused("back-off"))
    until(lambda: queue.get_job(job.id).state != "active")
    assert queue.remove(job.id) and queue.resume("back-off", force=True).lifted
    assert queue.get_pause_history("back-off")[-1].action == "resumed"

    worker = min(store.get_workers("tour"), key=lambda worker: worker.started_at)
    assert store.pause_worker(worker.id).paused and not store.resume_worker(worker.id).paused


def reading(queue):
    assert queue.get_jobs("completed", limit=2) and store.get_jobs("tour", brief=True, limit=2)
    assert queue.get_job_counts()["completed"] and "echo" in store.get_job_names()["tour"]
    assert "tour" in store.get_queue_names() and store.get_activity("tour", last="1m")
    store.get_ramps()
    queue.get_backlog()
    assert doctor.examine(OWNER_URL)
    with Store(OWNER_URL) as owner:
        owner.grant(os.environ["SPARE_ROLE"], "operator")


def noting_errors(function):
    try:
        function()
    except Exception:
        errors.append(traceback.format_exc())


def report():
    files = (Path(_ops.__file__).parent / "sql").glob("*.sql")
    unsent = [file.stem for file in files if _ops.load_sql(file.stem) not in sent]
    facts = {"errors": errors, "unsent": unsent, "longest": longest, "code": conveyor_pg.__file__}
    print(json.dumps(facts | counts), flush=True)


def main(program):
    logging.getLogger("conveyor_pg").addHandler(ErrorLog(logging.WARNING))
    note_statements()
    tasks = {"worker": [work], "producer": [add_steadily, tour]}[program]
    threads = [threading.Thread(target=noting_errors, args=[task]) for task in tasks]
    for thread in threads:
        thread.start()
    for line in sys.stdin:
        if line == "reset\n":
            sent.clear()
            longest.update(add=0.0, job=0.0)
        report()
    stopping.set()
    for thread in threads:
        thread.join()
    store.close()
    report()


if __name__ == "__main__":
    main(sys.argv[1])
