"""`conveyor-pg worker --reload`, on real files and processes."""

import os
import re
import signal
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest

from conveyor_pg.worker.supervisor.reloader import _is_source
from tests.support import CLI, ROOT, environment, has_ended, kill, run, wait_for, wait_for_state

pytestmark = pytest.mark.slow

APP = """
import os, subprocess, time
from conveyor_pg import Store, Worker

def handle(job):
    if job.name == "slow":
        job.update_progress(subprocess.Popen(["sleep", "600"]).pid)
        while not os.path.exists(job.data):
            time.sleep(0.01)
    return "VERSION"

worker = Worker("q", handle, store=Store())
"""


@pytest.fixture
def start(url, tmp_path):
    with ExitStack() as cleanup:

        def start(*command, cwd=tmp_path):
            log = tmp_path / "log"
            process = subprocess.Popen(
                command,
                cwd=cwd,
                env=environment(url, PYTHONPATH=str(ROOT), PYTHONDONTWRITEBYTECODE=""),
                stderr=cleanup.enter_context(log.open("w")),
            )
            process.log = log.read_text
            cleanup.callback(kill, process)
            return process

        yield start


def save(path, text):
    """As an editor does, and as if every save fell within one second."""
    path.with_suffix(".new").write_text(text)
    os.utime(path.with_suffix(".new"), (1e9, 1e9))
    path.with_suffix(".new").replace(path)


def test_a_save_restarts_gracefully_and_a_syntax_error_waits_for_the_next(
    sync_app, start, tmp_path
):
    queue, source, gate = sync_app.queue(), tmp_path / "app.py", tmp_path / "gate"
    save(source, APP.replace("VERSION", "one"))
    process = start(*CLI, "worker", "app:worker", "--reload")
    slow = queue.add("slow", str(gate))
    grandchild = psutil.Process(wait_for(lambda: queue.get_job(slow.id).progress))

    save(source, APP.replace("VERSION", "two"))
    wait_for(lambda: "finishing active jobs" in process.log())
    gate.touch()
    assert wait_for_state(queue, slow, "completed").result == "one"
    assert wait_for_state(queue, queue.add("a"), "completed").result == "two"
    wait_for(lambda: has_ended(grandchild))

    save(source, "def broken(:")
    wait_for(lambda: "save a file to start it again" in process.log())
    assert "SyntaxError" in process.log() and sync_app.store.get_workers() == []
    save(source, APP.replace("VERSION", "three"))
    assert wait_for_state(queue, queue.add("a"), "completed").result == "three"

    family = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGINT)
    assert process.wait(30) == 0 and sync_app.store.get_workers() == []
    wait_for(lambda: all(map(has_ended, family)))


def test_django_watches_its_project_and_workers_end_with_a_killed_reloader(
    sync_app, start, tmp_path
):
    project, elsewhere = tmp_path / "project", tmp_path / "elsewhere"
    project.mkdir(), elsewhere.mkdir()
    (project / "manage.py").write_text(
        (ROOT / "examples/django_shop/manage.py").read_text().replace("config.settings", "mine")
    )
    settings = 'INSTALLED_APPS = ["conveyor_pg.contrib.django"]\nANSWER = {}'
    save(project / "mine.py", settings.format(1))
    app = APP.replace('"VERSION"', "settings.ANSWER")
    save(project / "app.py", f"from django.conf import settings\n{app}")
    command = [sys.executable, project / "manage.py", "conveyor", "worker", "app:worker"]
    queue, process = sync_app.queue(), start(*command, "--reload", cwd=elsewhere)
    assert wait_for_state(queue, queue.add("a"), "completed").result == 1
    save(project / "mine.py", settings.format(2))
    wait_for(lambda: len(re.findall("started on", process.log())) == 2)
    assert wait_for_state(queue, queue.add("a"), "completed").result == 2

    family = psutil.Process(process.pid).children(recursive=True)
    kill(process)
    wait_for(lambda: all(map(has_ended, family)))


def test_environments_and_hidden_files_are_not_watched(tmp_path):
    top = tmp_path / ".hidden/project"
    (top / "any-name/bin").mkdir(parents=True)
    (top / "any-name/pyvenv.cfg").touch()
    (top / "conda/conda-meta").mkdir(parents=True)
    watched = ["app.py", "shop/jobs/mail.py", "venv/made_by_hand.py"]
    ignored = ["any-name/bin/x.py", "conda/x.py", ".tox/x.py", "a/.#x.py", "a/site-packages/x.py"]
    assert [name for name in watched + ignored if _is_source(top / name, top)] == watched


def test_without_watchfiles_it_names_the_extra(tmp_path):
    script = "import sys; sys.modules['watchfiles'] = None; import conveyor_pg.cli as c; c.main()"
    done = run([sys.executable, "-c", script, "worker", "app:worker", "--reload"], cwd=tmp_path)
    assert done.returncode == 1
    assert done.stderr == 'Error: --reload needs watchfiles: pip install ".[reload]"\n'
