"""Pauses that jobs bring about: circuit breakers, and `raise PauseJobName`."""

import json
import sys
import time
from datetime import timedelta
from itertools import pairwise

import pytest

from conveyor_pg import Job, NewJob, PauseJobName, Snooze, Unrecoverable
from conveyor_pg.doctor import examine
from tests.support import PROMPTLY, Recorder, changed, run, stays, wait_for, wait_for_state


@pytest.mark.slow
def test_a_handler_pauses_its_name_for_everyone_and_keeps_its_attempt(app, queue):
    runs, errors = [], []

    def handler(job):
        runs.append(job)
        if job.started_at < runs[0].started_at + timedelta(seconds=0.5):
            raise PauseJobName("700ms", reason="HTTP 429")

    queue.pause("a", hold="start")
    jobs = queue.add_bulk([NewJob("a", max_attempts=1)] * 20)
    for _ in range(2):
        app.worker({"a": handler}, concurrency=3, store=app.new_store()).events.on(
            "error", errors.append
        )
    app.worker({"b": Recorder()})
    queue.resume("a", hold="start")
    [pause] = wait_for(lambda: [c for c in queue.get_pause_history() if c.hold == "handler"][:1])
    assert (pause.job_name, pause.hold, pause.reason) == ("a", "handler", "HTTP 429")
    wait_for_state(queue, queue.add("b"), "completed")
    assert [wait_for_state(queue, job, "completed").errors for job in jobs] == [[]] * 20
    assert {job.attempt for job in runs} == {1} and not errors
    assert not [job for job in runs if pause.happened_at < job.started_at < pause.expires_at]


class Vendor:
    def __init__(self):
        self.is_up, self.calls = False, 0

    def __call__(self, job):
        self.calls += 1
        if not self.is_up:
            raise ConnectionError(f"refused {job.name}")


@pytest.mark.slow
def test_a_breaker_trips_waits_longer_after_each_bad_canary_and_ramps_back(app, queue):
    vendor, heard = Vendor(), []
    app.store.subscribe("q", lambda event: heard.append(event.type))
    queue.add_bulk([NewJob("a", backoff=0.01, max_attempts=100)] * 200)
    queue.set_breaker("a", failures=5, within="1m", cooldown=0.1, ramp=0.5)
    for _ in range(2):
        app.worker({"a": vendor}, concurrency=2, store=app.new_store())
    [pause] = wait_for(queue.get_pauses)
    assert (pause.hold, pause.paused_by, pause.reason) == (
        "breaker",
        "breaker",
        "ConnectionError",
    )
    assert "breaker" in queue.explain(200).obstacles
    wait_for(lambda: queue.get_breakers()[0].trips >= 4)
    canaries = [c.happened_at for c in queue.get_pause_history() if c.action == "canary"]
    assert vendor.calls <= 25
    gaps = [(later - earlier).total_seconds() for earlier, later in pairwise(canaries)]
    assert gaps[0] >= 0.2 and gaps[1] >= 0.4
    vendor.is_up = True
    wait_for(lambda: queue.get_job_counts()["completed"] == 200)
    assert queue.get_breakers()[0].state == "closed" and queue.get_pauses() == []
    assert heard[:3] == ["queue:breaker", "queue:paused", "queue:canary"]
    assert heard[-2:] == ["queue:resumed", "queue:ramp"]


def test_only_recent_failures_of_its_own_name_count(sync_app):
    queue = sync_app.queue(max_attempts=1)
    queue.set_breaker("a", failures=2, within=0.05)
    sync_app.worker(Vendor(), concurrency=5)
    queue.add_bulk([NewJob("b")] * 5)
    for _ in range(3):
        wait_for_state(queue, queue.add("a"), "failed")
        stays(lambda: not queue.get_pauses(), 0.1)


@pytest.mark.slow
def test_a_slow_canary_is_not_blamed_for_an_attempt_that_failed_after_the_breaker_opened(sync_app):
    queue = sync_app.queue(backoff=0)
    queue.set_breaker("a", cooldown=0.1, ramp=0)

    def handler(job):
        if job.attempt == 1:
            queue.pause("a", hold="breaker")
            raise ConnectionError
        time.sleep(1)  # Meanwhile the breaker looks at its canary several times.

    sync_app.worker(handler)
    wait_for_state(queue, queue.add("a"), "completed")
    wait_for(lambda: not queue.get_pauses(), 10)


@pytest.mark.slow
def test_a_breaker_never_lifts_or_passes_a_persons_pause(sync_app):
    queue, vendor = sync_app.queue(backoff=0), Vendor()
    queue.set_breaker("a", failures=1, cooldown=0.2, ramp=0)
    sync_app.worker(vendor)
    job = queue.add("a", max_attempts=100)
    wait_for(queue.get_pauses)
    mine = queue.pause("a", reason="investigating")
    queue.wait_until_idle()
    vendor.is_up, calls = True, vendor.calls
    stays(lambda: vendor.calls == calls and mine in queue.get_pauses(), 1)
    queue.resume("a")
    wait_for_state(queue, job, "completed")
    wait_for(lambda: not queue.get_pauses())


@pytest.mark.slow
def test_a_person_can_lift_or_clear_a_breaker(sync_app, cli):
    queue = sync_app.queue(max_attempts=1)
    settings = ["--failures", 2, "--cooldown", "1h", "--json"]
    assert json.loads(cli("breaker", "q", "a", *settings).stdout)[0]["state"] == "closed"
    sync_app.worker(Vendor())
    for lift in (
        ["resume", "q", "--job-name", "a", "--hold", "breaker"],
        ["breaker", "q", "a", "--clear"],
    ):
        wait_for_state(queue, queue.add("a"), "failed")
        stays(lambda: not queue.is_paused("a"), 0.1)
        queue.add("a")
        wait_for(lambda: queue.is_paused("a"))
        assert "open" in cli("status").stdout
        assert cli(*lift).returncode == 0 and not queue.is_paused("a")
    assert queue.get_breakers() == [] and "cleared" in cli("history").stdout


@pytest.mark.slow
@pytest.mark.alone
def test_the_outage_example_recovers_with_a_breaker_and_not_without(url, tmp_path):
    done = run([sys.executable, "examples/safe_recovery.py", tmp_path / "chart.svg"], url)
    with_breaker, without = (json.loads(line) for line in done.stdout.splitlines())
    assert (with_breaker["completed"], with_breaker["overloads"]) == (10_000, 0)
    assert without["overloads"] >= 1 and without["completed"] < 10_000
    assert (tmp_path / "chart.svg").read_text().startswith("<svg")


def test_a_canary_that_proves_nothing_is_followed_by_a_cooldown(sync_app):
    queue, runs = sync_app.queue(), []

    def handler(job):
        runs.append(job)
        raise Snooze("1h") if job.id > 1 else RuntimeError

    queue.set_breaker("a", failures=1, cooldown=0.2)
    sync_app.worker(handler)
    queue.add("a", max_attempts=1)
    wait_for(queue.get_pauses)
    queue.add_bulk([NewJob("a")] * 50)
    wait_for(lambda: len(runs) >= 3)
    assert (runs[2].started_at - runs[1].started_at).total_seconds() >= 0.2


@pytest.mark.slow
def test_a_console_that_holds_a_breakers_or_handlers_pause_stalls_no_worker(sync_app, console):
    queue, vendor = sync_app.queue(), Vendor()

    def pauses_its_name(job):
        raise PauseJobName("1h")

    queue.set_breaker("a", failures=1, cooldown=0.2)
    sync_app.worker({"a": vendor, "b": Recorder(), "c": pauses_its_name})
    queue.add("a", backoff=0, max_attempts=100)
    wait_for(queue.get_pauses)
    console("update paused_job_names set reason = 'thinking'")
    console("insert into paused_job_names values ('q', 'c', 'handler')")
    vendor.is_up = True
    wait_for_state(queue, queue.add("c"), "delayed", PROMPTLY)
    stays(lambda: wait_for_state(queue, queue.add("b"), "completed", PROMPTLY), 0.6)
    console.rollback()
    queue.add("a")  # On a loaded machine, the first may have been retried before the trip.
    wait_for(lambda: not queue.get_pauses())


@pytest.mark.slow
def test_settings_that_are_left_out_take_the_same_defaults_everywhere(queue, sql, cli):
    queue.set_breaker("python")
    sql("select conveyor.set_breaker('q', 'sql')")
    assert cli("breaker", "q", "cli").returncode == 0
    queue.set_breaker("python-no-ramp", ramp=0)
    assert {
        b.job_name: (b.failures, b.within.seconds, b.cooldown.seconds, b.ramp.seconds)
        for b in queue.get_breakers()
    } == dict.fromkeys(["python", "sql", "cli"], (5, 60, 30, 60)) | {
        "python-no-ramp": (5, 60, 30, 0)
    }


@pytest.mark.parametrize("by", ["python", "sql", "cli"])
def test_a_change_to_a_breaker_keeps_what_is_left_out_and_none_clears(sync_app, sql, cli, by):
    queue = sync_app.queue()
    change, clear = {
        "python": (
            lambda: queue.set_breaker("a", failures=9),
            lambda: queue.set_breaker("a", within=None, ramp=None),
        ),
        "sql": (
            lambda: sql("select conveyor.set_breaker('q', 'a', failures => 9)"),
            lambda: sql("select conveyor.set_breaker('q', 'a', within => null, ramp => null)"),
        ),
        "cli": (
            lambda: cli("breaker", "q", "a", "--failures", 9),
            lambda: cli("breaker", "q", "a", "--within", "none", "--ramp", "none"),
        ),
    }[by]

    def settings():
        [b] = queue.get_breakers()
        return b.failures, b.within.seconds, b.cooldown.seconds, b.ramp.seconds

    queue.set_breaker("a", 2, 10, 20, ramp=40)
    queue.set_breaker("a")
    change()
    assert settings() == (9, 10, 20, 40)
    clear()
    assert settings() == (9, 60, 20, 0) and len(queue.get_pause_history()) == 3


@pytest.mark.slow
def test_a_jobs_own_fault_does_not_count_even_in_a_canary(sync_app):
    queue = sync_app.queue(max_attempts=1)

    def handler(job: Job[str]):
        if job.data != "good":
            raise {"bad": Unrecoverable, "outage": ConnectionError}[job.data]

    def drain(*payloads):
        queue.add_bulk([NewJob("a", data) for data in payloads])
        sync_app.worker(handler, start=False).drain()
        return queue.get_breakers()[0].state

    queue.set_breaker("a", failures=1, cooldown="1h", ramp=0)
    assert drain("bad", "bad", {"does not": "fit"}) == "closed"
    assert drain("outage") == "open"
    *_, good = queue.add_bulk([NewJob("a", data) for data in ("bad", 7, "good")])
    queue.set_breaker("a", cooldown=0.05)
    sync_app.worker(handler)
    wait_for_state(queue, good, "completed")
    wait_for(lambda: queue.get_breakers()[0].state == "closed")
    assert queue.get_breakers()[0].trips == 1
    assert [c.action for c in queue.get_pause_history()].count("canary") == 3


def test_new_settings_apply_at_once_to_a_breaker_that_is_closed_or_open(sync_app):
    queue, vendor = sync_app.queue(max_attempts=1), Vendor()
    queue.set_breaker("a", failures=5, cooldown="1h", ramp=0)
    sync_app.worker(vendor)
    wait_for_state(queue, queue.add("a"), "failed")
    queue.set_breaker("a", failures=1)
    retry_at = wait_for(lambda: queue.get_breakers()[0].retry_at, PROMPTLY)
    queue.set_breaker("a", cooldown="3h")
    assert queue.get_breakers()[0].retry_at == retry_at + timedelta(hours=2)
    vendor.is_up, job = True, queue.add("a")
    queue.set_breaker("a", cooldown=0.01)
    wait_for_state(queue, job, "completed", PROMPTLY)
    wait_for(lambda: not queue.get_pauses(), PROMPTLY)


def test_a_breaker_tries_another_job_when_its_canary_is_cancelled(sync_app):
    queue = sync_app.queue()
    first, second = queue.add_bulk([NewJob("a")] * 2)
    queue.set_breaker("a", cooldown=0.1)
    sync_app.worker({"b": Recorder()})
    queue.pause("a", hold="breaker")
    wait_for(lambda: queue.get_breakers()[0].state == "testing")
    queue.cancel(first.id)
    wait_for(lambda: (queue.get_pause_history()[-1].detail or "").endswith(f"jobs {second.id}"))


def test_failures_that_two_workers_commit_together_trip_a_breaker(sync_app, sql, console):
    queue = sync_app.queue()
    queue.set_breaker("a", failures=2)
    sql("select conveyor.tend_breakers('q')")
    sql("""insert into conveyor.jobs (queue_name, name, state, worker_id)
           values ('q', 'a', 'active', 'w'), ('q', 'a', 'active', 'w')""")
    for job_id, connection in enumerate((console, sql), 1):
        failure = [{"id": job_id, "claim": 0, "state": "failed", "error": {"type": "OSError"}}]
        connection(
            "select conveyor.settle_and_claim('w', 'q', 0, null, null, null, null, null, %s)",
            json.dumps(failure),
        )
    wait_for(lambda: sql.value("select conveyor.tend_breakers('q')"))
    assert not queue.is_paused("a")
    console.commit()
    sync_app.worker(Recorder())
    wait_for(lambda: queue.is_paused("a"), PROMPTLY)


@pytest.mark.slow
def test_only_an_errors_type_reaches_an_operator(new_role, sync_app, url, sql):
    stores, heard = {}, []
    for part in ("operator", "worker"):
        sync_app.store.grant(role := new_role(), part)
        stores[part] = sync_app.new_store(changed(url, user=role, password="secret"))
        if part == "operator":
            operator_role = role

    def handler(job):
        error = ConnectionError(f"declined: {job.data}")
        raise error if job.name == "a" else PauseJobName("1h", reason=error)

    operator = sync_app.queue(store=stores["operator"])
    stores["operator"].subscribe(None, heard.append)
    operator.set_breaker("a", failures=1, cooldown=0.05)
    jobs = [sync_app.queue().add(name, "card 4111", backoff=0) for name in "ab"]
    worker = sync_app.worker(handler, store=stores["worker"])
    wait_for(lambda: operator.get_breakers()[0].trips >= 2 and operator.is_paused("b"))
    worker.close()
    seen = [stores["operator"].get_status(), *(operator.explain(job.id) for job in jobs)]
    seen.append(examine(changed(url, user=operator_role, password="secret")))
    assert {pause.reason for pause in operator.get_pauses()} == {"ConnectionError"}
    for table, column in sql(
        """select attrelid::regclass::text, attname from pg_attribute join pg_class c on c.oid = attrelid
           where relnamespace = 'conveyor'::regnamespace and relkind in ('r', 'v') and attnum > 0
             and has_column_privilege(%s, attrelid, attnum, 'select')""",
        operator_role,
    ):
        seen.append(sql(f'select "{column}" from {table}'))
    operator.resume("a", hold="breaker")
    wait_for(lambda: heard[-1].type == "queue:resumed")
    assert "4111" not in repr([seen, heard, operator.get_pause_history()])
    assert "4111" in sync_app.queue().get_job(jobs[0].id).errors[0].message


@pytest.mark.parametrize("later, changes", [("1h", 0), ("59m", 0), ("2h", 1)])
def test_a_handlers_request_that_adds_little_writes_nothing_and_its_job_still_waits(
    sync_app, sql, later, changes
):
    queue, started, asked = sync_app.queue(), Recorder(is_open=False), {}

    def handler(job):
        started(job)
        if job.data:
            wait_for(lambda: queue.is_paused("a"))
        pause = PauseJobName(job.data or "1h", reason=f"HTTP 429 for job {job.id}")
        asked[job.id] = sql.value("select clock_timestamp()") + timedelta(seconds=pause.seconds)
        raise pause

    queue.add_bulk([NewJob("a")] + [NewJob("a", later)] * 5)
    sync_app.worker(handler, concurrency=6)
    wait_for(lambda: len(started.jobs) == 6)
    started.gate.set()
    queue.wait_until_idle()
    assert [c.action for c in queue.get_pause_history()] == ["paused"] + ["changed"] * changes
    [pause] = queue.get_pauses()
    for job in queue.get_jobs():
        assert job.attempt == 0 and max(job.run_at, pause.expires_at) >= asked[job.id]
