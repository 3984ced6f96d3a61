"""The command runs every kind of worker, with probes and metrics. Django's has the most layers."""

import http.client
import re
import subprocess
import sys

import psutil
import pytest

from tests.support import ROOT, environment, has_ended, kill, wait_for, wait_for_state

MANAGE = [sys.executable, "-m", "django", "conveyor"]
APP = """
import os, time
from conveyor_pg import *

store = Store()
urgent, bulk = Queue("urgent", store=store), Queue("bulk", store=store)

@urgent.task
def double(n: int) -> int:
    return 2 * n

@bulk.task
def hang() -> None:
    time.sleep(600)

def count(jobs):
    return [len(jobs)] * len(jobs)

worker = WorkerGroup(
    Worker({"urgent": 3, "bulk": 1}, [double, hang], store=store, isolation="process"),
    Worker(["feed", "idle"], {"count": Batch(count)}, store=store, lifo=True),
)
"""


def get(port, path):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=20)
    try:
        connection.request("GET", path)
        return connection.getresponse().read().decode()
    finally:
        connection.close()


@pytest.mark.slow
def test_processes_queues_batches_and_tasks(sync_app, url, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    (tmp_path / "mine.py").write_text('INSTALLED_APPS = ["conveyor_pg.contrib.django"]')
    urgent, bulk, feed = map(sync_app.queue, ("urgent", "bulk", "feed"))
    batched, _ = feed.add("count"), feed.add("count")
    hung = bulk.add("hang", {}, timeout=0.05, max_attempts=1)
    log = tmp_path / "log"
    with log.open("w") as stderr:
        process = subprocess.Popen(
            [*MANAGE, "worker", "app:worker", "--port", "0", "--reload"],
            cwd=tmp_path,
            env=environment(url, PYTHONPATH=str(ROOT), DJANGO_SETTINGS_MODULE="mine"),
            stderr=stderr,
        )
    try:
        [port] = map(int, wait_for(lambda: re.findall(r"1:(\d+)\n", log.read_text())))
        assert wait_for_state(feed, batched, "completed").result == 2
        assert wait_for_state(bulk, hung, "failed", 60).errors[-1].type == "JobTimeout"
        assert wait_for_state(urgent, urgent.add("double", {"n": 4}), "completed").result == 8
        wait_for(lambda: get(port, "/ready") == get(port, "/live") == "ok\n")
        for labels in (
            'double",outcome="completed",queue="urgent',
            'hang",outcome="failed",queue="bulk',
        ):
            line = f'conveyor_attempts_total{{job_name="{labels}"}} 1.0'
            wait_for(lambda line=line: line in get(port, "/metrics"))
        family = psutil.Process(process.pid).children(recursive=True)
        process.terminate()
        assert process.wait(60) == 0
    finally:
        kill(process)
    assert "will be replaced" not in log.read_text()  # Its child was killed, so it had not hung.
    wait_for(lambda: all(map(has_ended, family)))
