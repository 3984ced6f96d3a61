from contextlib import suppress

import psutil
import pytest

from tests.processes import handlers
from tests.support import wait_for


@pytest.fixture
def isolated(sync_app, monkeypatch):
    """Makes a worker whose handlers run in children."""
    monkeypatch.setenv("CONVEYOR_DATABASE_URL", sync_app.url)

    def isolated(handler=handlers.BY_NAME, **options):
        options = {"store": sync_app.store, "poll_interval": 60, "isolation": "process"} | options
        worker = handlers.make("Worker", "q", handler, **options)
        sync_app.cleanup.callback(worker.close, 0)
        return worker

    return isolated


def pids_of(queue, job):
    """The processes that a running job has reported."""
    return wait_for(lambda: queue.get_job(job.id).progress, 60)


def is_alive(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False
