"""Prometheus metrics, the example alerts, and a worker's probes."""

import asyncio
import http.client
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass

import pytest
import yaml
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from psycopg.conninfo import conninfo_to_dict

from conveyor_pg import InvalidType, Job, NewJob, Snooze, Store, WorkerGroup
from conveyor_pg.contrib.prometheus import QueueCollector, instrument
from conveyor_pg.worker.supervisor.probes import HealthReporter, SharedHealth, probe
from tests.conftest import Sql
from tests.support import (
    CLI,
    ROOT,
    Recorder,
    changed,
    environment,
    kill,
    run,
    wait_for,
    wait_for_state,
)


class Scrape:
    def __init__(self, source):
        text = source if isinstance(source, str) else generate_latest(source).decode()
        self.samples = [
            s for family in text_string_to_metric_families(text) for s in family.samples
        ]

    def __call__(self, name, *by, **where):
        """The values of `conveyor_{name}` whose labels match `where`, keyed by the labels `by`."""
        found = {
            "/".join(sample.labels[label] for label in by): sample.value
            for sample in self.samples
            if sample.name == f"conveyor_{name}" and where.items() <= sample.labels.items()
        }
        return found if by else found.get("")


def collecting(store, **options):
    registry = CollectorRegistry(auto_describe=True)
    registry.register(QueueCollector(getattr(store, "target", store), **options))
    return registry


def get(port, path):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=20)) as connection:
        connection.request("GET", path)
        reply = connection.getresponse()
        return reply.status, reply.read().decode()


def port_of(process):
    return int(wait_for(lambda: re.search(r"on http://127\.0\.0\.1:(\d+)\n", process.log()))[1])


def wait_for_probe(port, path, status, state):
    wait_for(lambda: get(port, path) == (status, f"{state}\n"), interval=0.02)


def test_jobs_are_counted_by_state_with_runnable_and_held_apart(app, sql):
    queue, handler = app.queue(), Recorder(is_open=False)
    queue.add_bulk([NewJob("free")] * 2 + [NewJob("held")] * 3 + [NewJob("free", delay="1h")])
    sql("update conveyor.jobs set created_at = created_at - interval '1h', run_at = run_at - "
        "interval '1h' where state = 'waiting'")  # fmt: skip
    queue.pause("held")
    app.worker({"busy": handler, "idle": handler}, concurrency=3)
    wait_for_state(queue, queue.add("busy"), "active")

    scrape = Scrape(collecting(app.store))
    jobs = scrape("jobs", "job_name", "state", queue="q")
    assert {key: count for key, count in jobs.items() if count} == {
        "free/runnable": 2,
        "free/delayed": 1,
        "held/held": 3,
        "busy/running": 1,
    }
    assert len(jobs) == 4 * 5 and scrape("up") == 1
    assert scrape("demand", "queue") == {"q": 3}
    ages = scrape("oldest_runnable_age_seconds", "job_name")
    assert ages.pop("free") >= 3600 and ages == {"held": 0, "busy": 0, "idle": 0}


def test_only_unpaused_workers_that_take_a_name_are_eligible_for_it(sync_app):
    sync_app.queue().add("b", delay="1h")
    sync_app.worker({"a": print}, concurrency=3)
    sync_app.store.pause_worker(sync_app.worker(print).id)
    sync_app.worker(print).pause()
    registry = collecting(sync_app.store)
    wait_for(lambda: Scrape(registry)("workers", "state") == {"active": 1, "paused": 2})
    assert Scrape(registry)("eligible_workers", "job_name") == {"a": 1, "b": 0}
    assert Scrape(registry)("worker_slots", queue="q") == 3


def test_each_pause_has_an_age_what_it_holds_and_any_end(sync_app, sql):
    queue, registry = sync_app.queue(), collecting(sync_app.store)
    queue.add_bulk([NewJob("a"), NewJob("b")])
    sql("""insert into paused_job_names (queue_name, job_name, paused_at)
           values ('q', 'a', now() - interval '2h')""")
    timed = sync_app.store.pause_all(duration="1h", hold="deploy")
    scrape, by = Scrape(registry), ("queue", "job_name", "hold")
    assert scrape("pause_age_seconds", hold="default") >= 7200
    assert scrape("pause_held_jobs", *by) == {"q/a/default": 1, "__all__/__all__/deploy": 2}
    assert scrape("pause_end_timestamp_seconds", "hold") == {"deploy": timed.expires_at.timestamp()}
    queue.resume("a")
    assert Scrape(registry)("pause_age_seconds", "hold").keys() == {"deploy"}


def test_an_operator_can_scrape(new_role, sync_app, url):
    sync_app.queue().add("a")
    sync_app.store.grant(role := new_role(), "operator")
    store = sync_app.new_store(changed(url, user=role, password="secret"))
    assert Scrape(collecting(store))("jobs", state="runnable") == 1


def test_registering_does_no_io_and_a_missing_database_is_a_value(url, caplog):
    asked = []
    with Store(lambda: asked.append(1) or changed(url, dbname="missing")) as store:
        registry = collecting(store)
        assert not asked
        assert [(s.name, s.value) for s in Scrape(registry).samples] == [("conveyor_up", 0)]
    assert "missing" in caplog.text


def test_scrapes_of_a_blocked_database_give_up_and_do_not_pile_up(sync_app, console, sql):
    blocked = """select count(*) from pg_stat_activity
                 where wait_event_type = 'Lock' and datname = current_database()"""
    registry = collecting(sync_app.store, timeout=0.2)
    console("lock conveyor.jobs")
    assert [Scrape(registry)("up") for _ in range(3)] == [0, 0, 0]
    assert wait_for(lambda: sql.value(blocked)) == 1
    console.rollback()
    wait_for(lambda: Scrape(registry)("up"))


def test_outcomes_are_what_committed_and_durations_are_of_handlers(app):
    @dataclass
    class Typed:
        number: int

    def typed(job: Job[Typed]): ...

    def snooze(job):
        raise Snooze("1h")

    async def slow(job):
        await asyncio.sleep(60)

    handlers = {"flaky": lambda job: 1 / (job.attempt - 1), "typed": typed}
    worker = app.worker(handlers | {"slow": slow, "snooze": snooze}, start=False)
    registry, queue = CollectorRegistry(), app.queue()
    for _ in range(2):
        instrument(getattr(worker, "target", worker), registry=registry)
    queue.add_bulk(
        [NewJob("snooze"), NewJob("flaky", backoff=0), NewJob("typed", "no number", max_attempts=1)]
    )
    queue.add("slow", timeout=0.05, max_attempts=1)
    worker.start()

    wait_for(lambda: sum(Scrape(registry)("attempts_total", "job_name", "outcome").values()) == 4)
    scrape = Scrape(registry)
    attempts = scrape("attempts_total", "job_name", "outcome", queue="q")
    assert len(attempts) == 4 * 3
    assert {key for key, count in attempts.items() if count} == {
        "flaky/retried",
        "flaky/completed",
        "typed/failed",
        "slow/failed",
    }
    runs = scrape("handler_duration_seconds_count", "job_name")
    assert runs == {"flaky": 2, "typed": 0, "slow": 1, "snooze": 1}
    assert scrape("handler_duration_seconds_sum", job_name="slow") > 0


def test_a_lost_job_counts_as_a_stall_and_not_as_an_outcome(sync_app, sql):
    handler, registry, queue = Recorder(is_open=False), CollectorRegistry(), sync_app.queue()
    worker = sync_app.worker(handler, start=False)
    instrument(WorkerGroup(worker, sync_app.worker(print, "r", start=False)), registry=registry)
    worker.start()
    wait_for_state(queue, queue.add("a"), "active")
    sql("delete from conveyor.jobs")
    handler.gate.set()
    wait_for(lambda: Scrape(registry)("stalls_total") == 1)
    assert Scrape(registry)("attempts_total", outcome="completed") == 0


def test_misuse_is_explained(sync_app, caplog):
    with pytest.raises(InvalidType, match="a worker or a group"):
        instrument(sync_app.store)
    with pytest.raises(InvalidType, match="a Store or an AsyncStore"):
        QueueCollector(sync_app.queue())
    instrument(sync_app.worker(print), registry=CollectorRegistry())
    assert "before start()" in caplog.text


def test_the_alerts_and_the_manual_name_only_what_is_exported(sync_app):
    queue, registry = sync_app.queue(), collecting(sync_app.store)
    instrument(worker := sync_app.worker(lambda job: None, start=False), registry=registry)
    queue.set_breaker("a", per_group=True)
    queue.add("a")
    worker.drain()
    queue.pause(duration="1h")
    scrape = Scrape(registry)
    assert scrape("breaker_state", "state") == {"closed": 1, "open": 0, "testing": 0}

    [group] = yaml.safe_load((ROOT / "examples/alerts.yml").read_text())["groups"]
    for rule in group["rules"]:
        grouped = ",".join(re.findall(r"\b(?:by|on) \((.*?)\)", rule["expr"]))
        labels = {*re.findall(r"\w+", grouped), *re.findall(r"\$labels\.(\w+)", str(rule))}
        for name, selector in re.findall(r"conveyor_(\w+)(\{.*?\})?", rule["expr"]):
            matching = dict(re.findall(r'(\w+)="(\w+)"', selector))
            assert scrape(name, *labels, *re.findall(r"(\w+)!=", selector), **matching), rule
    manual = (ROOT / "docs/operations/monitoring.md").read_text("utf-8")
    assert set(re.findall(r"^\| `(conveyor_\w+)`", manual, re.M)) == {
        re.sub(r"_(bucket|count|sum)$", "", sample.name)
        for sample in scrape.samples
        if not sample.name.endswith("_created")
    }


@pytest.mark.slow
def test_the_metrics_command_prints_once_and_exits_3_without_a_database(sync_app, cli, url):
    sync_app.queue().add('é "quoted"')
    done = cli("metrics")
    assert done.returncode == 0
    assert Scrape(done.stdout)("jobs", "job_name", state="runnable") == {'é "quoted"': 1}
    done = cli("metrics", as_url=changed(url, dbname="missing"))
    assert (done.returncode, Scrape(done.stdout)("up")) == (3, 0)


@pytest.mark.slow
def test_the_metrics_command_serves_until_it_is_terminated(sync_app, url):
    command = [*CLI, "metrics", "--port", "0"]
    with subprocess.Popen(command, env=environment(url), stderr=subprocess.PIPE, text=True) as it:
        try:
            port = int(it.stderr.readline().rpartition(":")[2])
            sync_app.queue().add("a")
            assert Scrape(get(port, "/metrics")[1])("jobs", state="runnable") == 1
            assert (get(port, "/live")[0], get(port, "/other")[0]) == (200, 404)
            it.terminate()
            assert (it.wait(20), it.stderr.read()) == (0, "")
        finally:
            kill(it)


GATED = """
    def wait(name):
        while not os.path.exists(name):
            time.sleep(0.01)
"""


@pytest.mark.slow
def test_a_blocked_loop_fails_liveness_but_start_up_an_outage_and_shutdown_do_not(
    sync_app, spawn, tmp_path, url, server_url
):
    source = """
    import contextlib
    async def block(job):
        wait("unblock")
    @contextlib.asynccontextmanager
    async def worker():
        wait("start")
        async with AsyncStore() as store:
            yield AsyncWorker("q", block, store=store, lease=1, poll_interval=0.05)
        wait("exit")
    """
    port = port_of(process := spawn(GATED + source, "--port", "0"))
    assert (get(port, "/live"), get(port, "/ready")) == ((200, "starting\n"), (503, "starting\n"))
    (tmp_path / "start").touch()
    wait_for_probe(port, "/ready", 200, "ok")

    sync_app.queue().add("a")
    wait_for_probe(port, "/live", 503, "stuck")
    (tmp_path / "unblock").touch()
    wait_for_probe(port, "/ready", 200, "ok")
    wait_for(lambda: Scrape(get(port, "/metrics")[1])("attempts_total", outcome="completed"))

    database = conninfo_to_dict(url)["dbname"]
    with Sql.connect(server_url, autocommit=True) as admin:
        admin(f"alter database {database} allow_connections false")
        admin("select pg_terminate_backend(pid) from pg_stat_activity where datname = %s", database)
        wait_for_probe(port, "/ready", 503, "no-database")
        wait_for_probe(port, "/live", 200, "no-database")
        admin(f"alter database {database} allow_connections true")
    wait_for_probe(port, "/ready", 200, "ok")

    process.terminate()
    wait_for_probe(port, "/ready", 503, "stopping")
    assert get(port, "/live") == (200, "stopping\n")
    (tmp_path / "exit").touch()
    assert process.wait(20) == 0 and "Traceback" not in process.log()


def test_a_worker_that_stays_stopped_fails_liveness(sync_app):
    workers, shared = [sync_app.worker(print), sync_app.worker(print)], SharedHealth()
    with HealthReporter(shared, patience=0.1) as watch:
        watch.follow(workers)
        wait_for(lambda: probe("/ready", [shared])[0] == 200)
        workers[0].close()
        wait_for(lambda: probe("/live", [shared]) == (503, "stopped\n"))


@pytest.mark.slow
def test_several_processes_share_one_port_and_counts_outlive_a_process(
    sync_app, spawn, tmp_path, monkeypatch
):
    def completed():
        return Scrape(get(port, "/metrics")[1])("attempts_total", outcome="completed")

    source = """
    wait("start")
    worker = Worker("q", lambda job: wait("finish") or os.getpid(), store=Store())
    """
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    (tmp_path / "start").touch()
    port = port_of(supervisor := spawn(GATED + source, "--port", "0", "--processes", "2"))
    wait_for_probe(port, "/ready", 200, "ok")
    queue = sync_app.queue()
    jobs = queue.add_bulk([NewJob("a")] * 2)
    wait_for(lambda: queue.get_job_counts()["active"] == 2)
    (tmp_path / "finish").touch()
    victim, survivor = (wait_for_state(queue, job, "completed").result for job in jobs)
    wait_for(lambda: len(list(temporary.glob("*/counter_*"))) == 2 and completed() == 2)

    (tmp_path / "start").unlink()
    os.kill(victim, signal.SIGKILL)
    wait_for_probe(port, "/ready", 503, "starting")
    assert get(port, "/live")[0] == 200 and completed() == 2
    (tmp_path / "start").touch()
    wait_for_probe(port, "/ready", 200, "ok")

    os.kill(survivor, signal.SIGTERM)  # a clean exit, which is not replaced
    wait_for_probe(port, "/live", 503, "stopped")
    supervisor.terminate()
    assert supervisor.wait(20) == 0 and list(temporary.iterdir()) == []


@pytest.mark.slow
def test_a_port_in_use_is_refused_before_the_application_loads(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        done = cli("worker", "not_there:worker", "--port", port)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert f"port {port}: Address already in use" in done.stderr


def test_an_empty_host_does_not_mean_every_interface(cli):
    done = cli("worker", "not_there:worker", "--port", "0", "--host", "")
    assert done.returncode == 2 and "--host is empty" in done.stderr


@pytest.mark.slow
def test_without_the_extras_probes_work_and_the_rest_says_what_to_install(url):
    hide = "import sys; sys.modules.update(prometheus_client=None, opentelemetry=None)\n"
    imports = """
for extra in ("prometheus", "opentelemetry"):
    try:
        __import__(f"conveyor_pg.contrib.{extra}")
    except ImportError as error:
        print(error)
"""
    command = [sys.executable, "-c", hide + imports + "from conveyor_pg.cli import main; main()"]
    done = run([*command, "metrics"], url)
    assert re.findall(r'pip install "\.\[(\w+)\]"', done.stdout) == ["prometheus", "opentelemetry"]
    assert done.returncode == 1 and done.stderr.endswith('pip install ".[prometheus]"\n')

    command += ["worker", "examples.emails:worker", "--port", "0"]
    with subprocess.Popen(
        command, cwd=ROOT, env=environment(url), stderr=subprocess.PIPE, text=True
    ) as worker:
        try:
            port = int(worker.stderr.readline().rpartition(":")[2])
            wait_for_probe(port, "/ready", 200, "ok")
            status, text = get(port, "/metrics")
            assert status == 501 and ".[prometheus]" in text
        finally:
            kill(worker)
