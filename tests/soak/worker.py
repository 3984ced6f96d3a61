"""The soak's three worker processes. They differ, and any job may go to any of them."""

import asyncio
import os

from conveyor_pg import Batch, Store, Worker, WorkerGroup
from tests.soak import handler
from tests.soak.check import BATCH_SIZE
from tests.soak.notes import write
from tests.soak.step_handler import StepHandler

take_steps = StepHandler(write)


async def handle(job):
    return await handler.handle(job, take_steps)


async def handle_all(jobs):
    kinds = {(job.queue_name, job.name, job.group) for job in jobs}
    write("batch", [job.id for job in jobs], len(kinds))
    return await asyncio.gather(*map(handle, jobs), return_exceptions=True)


BATCHING = {
    "alpha": handle,
    "beta": Batch(handle_all, size=BATCH_SIZE, wait=0.02),
    "gamma": Batch(handle_all, size=BATCH_SIZE),
    "delta": Batch(handle_all, size=BATCH_SIZE),
}
shared = {"store": Store(), "lease": handler.LEASE}
isolated = shared | {"isolation": "process", "max_jobs_per_process": 2000}
worker = [
    WorkerGroup(
        Worker("soak", handle, concurrency=50, **shared),
        Worker(["side", "soak"], BATCHING, concurrency=2, **isolated),
    ),
    Worker({"soak": 3, "side": 1}, BATCHING, concurrency=50, **shared),
    WorkerGroup(
        Worker(["side", "soak"], handle, concurrency=50, **shared),
        Worker("soak", BATCHING, **isolated),
    ),
][int(os.environ["SOAK_SLOT"])]
