"""The soak's worker process. It writes what it sees to a file of its own, one JSON array a line."""

import asyncio
import json
import logging
import os
import resource
import threading
import time
from pathlib import Path

from conveyor_pg import AsyncSteps, Snooze, Store, Worker
from conveyor_pg.values.steps import Suspended
from tests.soak.step_handler import StepHandler

record = Path(os.environ["SOAK_FOLDER"], f"{os.getpid()}.jsonl").open("a", buffering=1)  # noqa: SIM115


def write(*fields):
    record.write(json.dumps(fields) + "\n")


take_steps = StepHandler(write)


async def handle(job):
    claimed_at = job.started_at.timestamp()
    write("run", job.id, job.name, job.group, claimed_at, time.time())
    try:
        return await follow_plan(job, claimed_at)
    except Suspended:
        write("failed", job.id, claimed_at)
        raise
    finally:
        write("end", job.id, claimed_at, time.time())


async def follow_plan(job, claimed_at):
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
    if "steps" in job.data:
        await take_steps(job, claimed_at)
    if "slow step" in job.data:  # No other claim has a step of this name to get in its way.
        await AsyncSteps().run(
            f"slow {claimed_at}", asyncio.sleep, job.data["slow step"], claimed_at
        )
    await asyncio.sleep(job.data.get("sleep", 0))
    if job.attempt <= job.data.get("failures", 0):
        write("failed", job.id, claimed_at)
        raise RuntimeError("as planned")
    return claimed_at


def report_resources():
    while True:
        peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        write("resources", threading.active_count(), len(list(Path("/dev/fd").iterdir())), peak_mib)
        time.sleep(1)


logging.getLogger("conveyor_pg.worker").addFilter(
    lambda entry: "as planned" not in entry.getMessage()
)
threading.Thread(target=report_resources, daemon=True).start()
worker = Worker(
    "soak", handle, store=Store(), concurrency=50, lease=float(os.environ["SOAK_LEASE"])
)
