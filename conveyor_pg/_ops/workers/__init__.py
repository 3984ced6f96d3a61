"""Workers' leases, and the chores of rescue and retention."""

import msgspec

from conveyor_pg._ops import Op, statement
from conveyor_pg._sql import REVISION

MAINTENANCE_BATCH = 1000


class ServedQueue(msgspec.Struct):
    """What a worker takes from one of its queues."""

    queue_name: str
    job_names: list[str] | None = None
    job_options: dict[str, dict[str, float]] | None = None
    """For each name, what its definition gives a job that was added without those options."""
    batches: dict[str, tuple[int, float]] | None = None


class Lease(msgspec.Struct):
    """A worker, as the database knows it."""

    id: str
    queues: list[ServedQueue]
    host: str
    pid: int
    concurrency: int
    lease: float
    paused_locally: bool = False
    is_lifo: bool = False

    @property
    def queue_name(self) -> str:
        """Its first queue."""
        return self.queues[0].queue_name


def renew_leases(leases: list[Lease]) -> Op[None]:
    yield statement(
        "workers/renew_leases", leases=msgspec.json.encode(leases).decode(), revision=int(REVISION)
    )


def retire_worker(lease: Lease) -> Op[None]:
    yield statement("workers/retire_worker", worker=lease.id)


def forget_dead_workers() -> Op[bool]:
    """Like any chore, it returns whether there is more to do."""
    yield statement("workers/forget_dead_workers")
    return False


def take_chore_turn(worker_id: str, chores: str, patience: float) -> Op[bool]:
    rows = yield statement(
        "workers/take_chore_turn", worker=worker_id, chores=chores, patience=float(patience)
    )
    return rows == [(True,)]


def get_live_workers(queue_name: str) -> Op[tuple[set[str], float | None]]:
    """Also returns when a lease last lapsed."""
    [(ids, last_lapse)] = yield statement("workers/get_live_workers", queue=queue_name)
    return set(ids), last_lapse


def rescue_jobs(queue_name: str, observed: float) -> Op[list[int]]:
    rows = yield statement(
        "workers/rescue_jobs", queue=queue_name, observed=observed, batch=MAINTENANCE_BATCH
    )
    return [job_id for job_id, _ in rows]


def has_abandoned_jobs(queue_name: str) -> Op[bool]:
    return (yield statement("workers/has_abandoned_jobs", queue=queue_name)) == [(True,)]


def has_due_jobs(queue_name: str) -> Op[bool]:
    return (yield statement("workers/has_due_jobs", queue=queue_name)) == [(True,)]


class Sweep(msgspec.Struct):
    """One pass of retention over a queue's jobs in one state. Its times are the server's, as text."""

    since: str | None
    """It looks only at jobs that finished from then on, or at all of them."""
    until: str | None = None
    at_name: str | None = None
    at_time: str | None = None
    names: int = 0
    kept: int = 0
    """How many jobs it has read that are due, but must be kept."""


def prune_jobs(queue_name: str, state: str, seconds: float, sweep: Sweep) -> Op[bool]:
    """Takes the sweep a short way further, and returns whether it is done."""
    [(sweep.at_name, sweep.at_time, cutoff, names, kept)] = yield statement(
        "workers/prune_jobs",
        queue=queue_name,
        state=state,
        seconds=seconds,
        since=sweep.since,
        at_name=sweep.at_name,
        at_time=sweep.at_time,
    )
    sweep.until = sweep.until or cutoff
    sweep.names += names
    sweep.kept += kept
    return sweep.at_name is None
