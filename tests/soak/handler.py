"""The soak's handler, which runs on release 0.1 too. It follows the plan that is in a job's data."""

import asyncio
import logging
import os
import resource
import signal
import threading
import time
from pathlib import Path

from conveyor_pg import Snooze
from tests.soak.notes import write

LEASE = float(os.environ["SOAK_LEASE"])
# A child process inherits this from its worker.
WORKER_PID = int(os.environ.setdefault("SOAK_WORKER_PID", str(os.getpid())))
BORN_AT = time.monotonic()


async def handle(job, take_steps=None):
    claimed_at, group = job.started_at.timestamp(), getattr(job, "group", None)
    write("run", job.id, claimed_at, time.time(), WORKER_PID, job.queue_name, job.name, group)
    try:
        return await follow_plan(job, claimed_at, take_steps)
    finally:
        write("end", job.id, claimed_at, time.time())


async def follow_plan(job, claimed_at, take_steps):
    if "crash" in job.data and os.getpid() != WORKER_PID and time.monotonic() > BORN_AT + 5:
        write("crashed", WORKER_PID, time.time())
        os.kill(os.getpid(), signal.SIGKILL)
    if "children" in job.data and job.data["children"] != sum(bool(c.result) for c in job.children):
        write("early parent", job.id)
    if "tick" in job.data:
        write("tick", job.id, job.run_at.timestamp())
    if "snooze" in job.data and not job.progress:
        job.update_progress("snoozed")
        write("failed", job.id, claimed_at)
        raise Snooze(0.05)
    if "doomed" in job.data and not job.progress:  # It has one attempt, and is retried by hand.
        job.update_progress("failed once")
        write("failed", job.id, claimed_at)
        raise RuntimeError("as planned")
    if "steps" in job.data or "slow step" in job.data:
        await take_steps(job, claimed_at)
    await asyncio.sleep(job.data.get("sleep", 0))
    if job.attempt <= job.data.get("failures", 0) or time.time() < job.data.get("down until", 0):
        write("failed", job.id, claimed_at)
        raise RuntimeError("as planned")
    return claimed_at


def report_resources():
    while True:
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        files = len(list(Path("/dev/fd").iterdir()))
        write("resources", WORKER_PID, threading.active_count(), files, peak_mib)
        time.sleep(1)


logging.getLogger("conveyor_pg.worker").addFilter(
    lambda entry: not any(word in entry.getMessage() for word in ("as planned", "SIGKILL"))
)
if os.getpid() == WORKER_PID:
    threading.Thread(target=report_resources, daemon=True).start()
