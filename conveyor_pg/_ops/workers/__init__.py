"""Workers' leases, and the chores of rescue and retention."""

import msgspec

from conveyor_pg._ops import Op, statement
from conveyor_pg._sql import REVISION

MAINTENANCE_BATCH = 1000


class Lease(msgspec.Struct):
    """A worker, as the database knows it."""

    id: str
    queue_name: str
    job_names: list[str] | None
    host: str
    pid: int
    concurrency: int
    lease: float
    paused_locally: bool = False
    job_options: dict[str, dict[str, float]] | None = None
    """For each name, what its definition gives a job that was added without those options."""


def renew_leases(leases: list[Lease]) -> Op[None]:
    yield statement(
        "workers/renew_leases", leases=msgspec.json.encode(leases).decode(), revision=int(REVISION)
    )


def retire_worker(lease: Lease) -> Op[None]:
    yield statement("workers/retire_worker", worker=lease.id)


def forget_dead_workers() -> Op[None]:
    yield statement("workers/forget_dead_workers")


def rescue_jobs(queue_name: str, observed: float) -> Op[list[int]]:
    rows = yield statement(
        "workers/rescue_jobs", queue=queue_name, observed=observed, batch=MAINTENANCE_BATCH
    )
    return [job_id for job_id, _ in rows]


def has_abandoned_jobs(queue_name: str) -> Op[bool]:
    return (yield statement("workers/has_abandoned_jobs", queue=queue_name)) == [(True,)]


def prune_jobs(queue_name: str, state: str, seconds: float) -> Op[int]:
    [(count,)] = yield statement(
        "workers/prune_jobs",
        queue=queue_name,
        state=state,
        seconds=seconds,
        batch=MAINTENANCE_BATCH,
    )
    return int(count)
