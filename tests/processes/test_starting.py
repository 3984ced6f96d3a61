"""How handlers reach a child, and what happens when they cannot."""

import sys
import textwrap
import threading

import django
import pytest

from conveyor_pg import InvalidValue, Middleware, NewJob
from conveyor_pg.worker.executors.process import pool
from tests.processes import handlers
from tests.support import CLI, ROOT, run, stays, wait_for, wait_for_state

APP = """
    import logging, os, sys, threading
    from dataclasses import dataclass
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, ConsoleSpanExporter
    from conveyor_pg import *
    from conveyor_pg.contrib.opentelemetry import Tracing

    provider = TracerProvider()
    exporter = ConsoleSpanExporter(formatter=lambda span: f"span {span.name}\\n")
    provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1e6))
    trace.set_tracer_provider(provider)
    logging.basicConfig(format="logged %(message)s")

    class Locked(Middleware):
        def __init__(self):
            self.lock = threading.Lock()

    class Flaky(Exception):
        pass

    @dataclass
    class Point:
        x: int

    store = Store(middleware=[Locked()])
    queue = Queue("q", store=store)
    move = queue.define("move", Point)

    @move.handler
    def run_move(job):
        logging.warning("moving")
        return job.data.x

    @queue.task(retry_on=(Flaky,), backoff="1h")
    def fail(how: str):
        if how == "crash":
            os._exit(1)
        raise Flaky if how == "flaky" else KeyError

    def make():
        local = Queue("other", store=store).define("move", Point)
        local.handler(run_move)
        worker = Worker(
            ["q", "other"], [move, fail, local], store=store, isolation="process", middleware=[Tracing()]
        )
        worker.events.on("failed", lambda event: print("flaky", isinstance(event.error, Flaky)))
        return worker

    if __name__ == "__main__":
        make().run(until_empty=True)
"""


@pytest.mark.parametrize(
    "command",
    [
        [sys.executable, "app.py"],
        [sys.executable, "-m", "app"],
        [*CLI, "worker", "app:make", "--until-empty", "--port", "0"],
    ],
    ids=["script", "module", "command"],
)
@pytest.mark.slow
def test_definitions_tasks_logging_and_tracing_reach_a_child(sync_app, sql, tmp_path, command):
    (tmp_path / "app.py").write_text(textwrap.dedent(APP))
    queue = sync_app.queue()
    for name in ("q", "other"):
        sync_app.queue(name).add("move", {"x": 3})
    for how in ("flaky", "other", "crash"):
        queue.add("fail", {"how": how})
    queue.add("move", {"x": 4})
    done = run(command, sync_app.url, cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    assert sql("select state::text, result from conveyor.jobs order by id") == [
        ("completed", 3), ("completed", 3),
        ("delayed", None), ("failed", None), ("delayed", None), ("completed", 4)
    ]  # fmt: skip
    assert done.stderr.count("logged moving") == 3 and done.stdout.count("flaky True") == 1
    assert "span process q" in done.stdout  # The last child flushed it as it exited.


START = 'Worker("q", handle, store=Store(), isolation="process").run()'


@pytest.mark.parametrize(
    "source, message",
    [
        (f"def handle(job): ...\n{START}", "Start the worker under `if __name__"),
        (
            f"def handle(job): ...\nif __name__ == '__main__': ...\n{START}",
            "app.py, which would start",
        ),
        (
            f"if __name__ == '__main__':\n def handle(job): ...\n {START}",
            "and not under `if __name__",
        ),
    ],
    ids=["no guard", "outside the guard", "a handler under the guard"],
)
@pytest.mark.slow
def test_a_script_that_a_child_cannot_import_is_refused(url, tmp_path, source, message):
    (tmp_path / "app.py").write_text(f"from conveyor_pg import *\n{source}")
    done = run([sys.executable, "app.py"], url, cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 1 and message in done.stderr, done.stderr


def test_what_cannot_reach_a_child_is_refused_at_start(sync_app, isolated):
    def closure(job): ...

    locked = Middleware()
    locked.lock = threading.Lock()
    for options, cause in [
        ({"handler": lambda job: None}, "<lambda> is not at the top level"),
        ({"handler": {"a": closure}}, "closure is not at the top level"),
        ({"retry_delay": lambda job, error: 1}, "<lambda>"),
        ({"middleware": [locked]}, "lock"),
    ]:
        with pytest.raises(InvalidValue, match=cause):
            isolated(**options).start()
    with sync_app.store.using(sync_app.url), pytest.raises(InvalidValue, match="real database"):
        isolated().start()


@pytest.mark.parametrize(
    "options, message",
    [
        ({"isolation": "fork"}, '"thread" or "process"'),
        ({"isolation": "thread", "max_memory": "1GB"}, 'needs isolation="process"'),
        ({"max_memory": "lots"}, "is not a size"),
        ({"max_memory": 512}, "give a unit"),
        ({"max_jobs_per_process": 0}, "must be from 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InvalidValue, match=message):
        handlers.make(
            "Worker", "q", handlers.pid, store=handlers.store, **{"isolation": "process"} | options
        )


@pytest.mark.slow
def test_nothing_is_claimed_for_a_child_that_is_slow_or_cannot_start(
    sync_app, isolated, tmp_path, monkeypatch, caplog
):
    caplog.set_level("WARNING", "conveyor_pg.worker")
    monkeypatch.setenv("START_GATE", str(tmp_path))
    slow, broken, starts = (tmp_path / name for name in ("slow", "broken", "starts"))
    queue, worker, faults = sync_app.queue(), isolated(max_jobs_per_process=1), []
    worker.events.on("error", lambda event: faults.append(str(event.error)))
    broken.touch()
    with pytest.raises(InvalidValue, match="could not start: ImportError: half deployed"):
        worker.start()
    broken.unlink()

    worker.start()
    monkeypatch.setattr(pool, "_SLOW_START", 0)
    slow.touch()
    first, second = queue.add("pid"), queue.add("pid")
    wait_for_state(queue, first, "completed")
    wait_for(lambda: starts.read_text() == "...", 60)
    wait_for(lambda: "is still importing" in caplog.text)
    stays(lambda: queue.get_job(second.id).started_at is None)

    broken.touch()
    slow.unlink()
    wait_for(lambda: faults and worker.health == "stuck")
    assert "half deployed" in faults[0] and queue.get_job(second.id).started_at is None
    broken.unlink()
    assert wait_for_state(queue, second, "completed", 60).attempt == 1 and worker.health == "ok"


DJANGO = {
    "settings.py": """
        import os, psycopg.conninfo
        p = psycopg.conninfo.conninfo_to_dict(os.environ["CONVEYOR_DATABASE_URL"])
        engine = "django.db.backends.postgresql"
        DATABASES = {"default": {"ENGINE": engine, "NAME": p.pop("dbname"), "OPTIONS": p}}
        INSTALLED_APPS = ["django.contrib.contenttypes", "conveyor_pg.contrib.django"]
        options = {"packages": ["jobs"], "worker": {"isolation": "process"}}
        backend = "conveyor_pg.contrib.django.backend.ConveyorBackend"
        TASKS = {"default": {"BACKEND": backend, "OPTIONS": options}}
    """,
    "jobs.py": """
        from django.contrib.contenttypes.models import ContentType
        from django.db import connection
        from conveyor_pg import Worker
        from conveyor_pg.contrib.django import get_store

        def handle(job):
            with connection.cursor() as cursor:
                return cursor.execute("select pg_backend_pid()").fetchone()[0]

        worker = Worker("q", handle, store=get_store(), isolation="process")
    """,
}
DJANGO_TASK = """
from django.tasks import task

@task
def pid():
    return handle(None)
"""


@pytest.mark.slow
def test_django_is_set_up_in_a_child_and_its_connections_are_closed(sync_app, sql, tmp_path):
    for name, source in DJANGO.items():
        (tmp_path / name).write_text(textwrap.dedent(source))
    for _ in range(2):
        sync_app.queue().add("job")
    command = [
        sys.executable,
        "-m",
        "django",
        "conveyor",
        "--settings=settings",
        "worker",
        "jobs:worker",
    ]
    done = run([*command, "--until-empty"], sync_app.url, cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 0, done.stderr
    if django.VERSION >= (6,):
        with (tmp_path / "jobs.py").open("a") as module:
            module.write(DJANGO_TASK)
        sync_app.queue("default").add("jobs.pid")
        done = run(
            [*command[:-1], "--until-empty"], sync_app.url, cwd=tmp_path, PYTHONPATH=str(ROOT)
        )
        assert done.returncode == 0, done.stderr
    assert sql.value("select count(distinct result) = count(*) from conveyor.jobs")


@pytest.mark.slow
def test_a_run_until_empty_gives_up_when_no_child_can_start(
    sync_app, isolated, tmp_path, monkeypatch
):
    monkeypatch.setenv("START_GATE", str(tmp_path))
    sync_app.queue().add_bulk([NewJob("pid")] * 2)
    worker = isolated(max_jobs_per_process=1)
    worker.events.on("active", lambda event: (tmp_path / "broken").touch())
    with pytest.raises(InvalidValue, match="half deployed"):
        worker.run(until_empty=True)


def test_max_time_ends_the_wait_for_a_slow_child(isolated, tmp_path, monkeypatch):
    monkeypatch.setenv("START_GATE", str(tmp_path))
    (tmp_path / "slow").touch()
    isolated().run(max_time=0.01)


REDEPLOYED = """
from pathlib import Path
from conveyor_pg import *

store = Store()

@Queue("q", store=store).task(name="before", max_attempts=1)
def deploy():
    Path(__file__).write_text(Path(__file__).read_text().replace("before", "afterwards"))

worker = Worker("q", [deploy], store=store, isolation="process", max_jobs_per_process=1)
"""


@pytest.mark.slow
def test_a_child_whose_code_has_lost_a_name_is_given_no_jobs(sync_app, sql, tmp_path):
    (tmp_path / "app.py").write_text(REDEPLOYED)
    sync_app.queue().add_bulk([NewJob("before")] * 2)
    command = [*CLI, "worker", "app:worker", "--until-empty"]
    done = run(command, sync_app.url, cwd=tmp_path, PYTHONPATH=str(ROOT))
    assert done.returncode == 2 and "restart the worker" in done.stderr, done.stderr
    assert sql("select state::text from conveyor.jobs order by id") == [
        ("completed",),
        ("waiting",),
    ]
