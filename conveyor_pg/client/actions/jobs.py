"""What an operator can do to one job by its id, in the words that the CLI and the dashboard show."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

from conveyor_pg._ops.jobs import manage
from conveyor_pg.client.actions import Action, LeftAlone, Reply
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.store import Store
from conveyor_pg.errors import NotFound
from conveyor_pg.values.job import FINISHED, STATES, Job, JobState
from conveyor_pg.values.steps import StepKind


def find_job(store: Store, job_id: int) -> Job[Any]:
    if (job := store.get_job(job_id)) is None:
        raise NotFound(f"there is no job {job_id}; a finished job may have been pruned")
    return job


def end_waits(queue: Queue, job_id: int, kind: StepKind, name: str | None) -> bool:
    """Makes a suspended job's sleeps end now, or its waits time out. Returns whether it had any."""
    return queue._database.run(manage.end_waits(queue.name, job_id, kind, name))


class JobAction(NamedTuple):
    verb: str
    method: Callable[[Queue, int], bool]
    outcome: str
    reaches: tuple[JobState, ...] = ()
    """The states in which it also takes a job's descendants."""

    def apply(self, store: Store, job: Job[Any]) -> str:
        """Changes the job and says what became of it, or raises `LeftAlone`."""
        if self.method(Queue(job.queue_name, store=store), job.id):
            return f"Job {job.id} {self.outcome}."
        current = store.get_job(job.id)
        if current is not None and current.state in ("failed", "cancelled") and self in _RETRIES:
            raise LeftAlone(
                f"Job {job.id} was left alone: a job with newer data has superseded it."
            )
        if current is not None and current.state == "delayed" and self is PROMOTE:
            raise LeftAlone(f"Job {job.id} was left alone: it is waiting for a signal.")
        raise LeftAlone(
            f"Job {job.id} was left alone: it is {current.state if current else 'gone'}."
        )

    def count_descendants(self, store: Store, jobs: Iterable[Job[Any]]) -> int:
        """How many jobs below these in their flows the action reaches too."""
        ids = [job.id for job in jobs]
        return store._database.run(manage.count_descendants(ids, self.reaches))


CANCEL = JobAction(
    "Cancel",
    Queue.cancel,
    "is cancelled, or has been asked to stop",
    tuple(state for state in STATES if state not in FINISHED),
)
REMOVE = JobAction(
    "Remove", Queue.remove, "is removed", tuple(state for state in STATES if state != "active")
)
RETRY = JobAction("Retry", Queue.retry, "will run again")
RETRY_AFRESH = JobAction("Retry", partial(Queue.retry, afresh=True), "will start afresh")
_RETRIES = (RETRY, RETRY_AFRESH)
PROMOTE = JobAction("Promote", Queue.promote, "is due now")


def retry(store: Store, actor: str | None, *, id: int, dry_run: bool = False) -> Reply:
    job = find_job(store, id)
    if dry_run:
        return Reply("It gets all of its attempts again.")
    return Reply(RETRY.apply(store, job))


def cancel(store: Store, actor: str | None, *, id: int, dry_run: bool = False) -> Reply:
    job = find_job(store, id)
    if dry_run:
        return Reply(
            "The jobs below it in a flow are cancelled too. A running job is asked to stop."
        )
    return Reply(CANCEL.apply(store, job))


def promote(store: Store, actor: str | None, *, id: int, dry_run: bool = False) -> Reply:
    job = find_job(store, id)
    if dry_run:
        return Reply("Its delay or sleep ends. Pauses and limits still apply.")
    return Reply(PROMOTE.apply(store, job))


ACTIONS: list[Action] = [retry, cancel, promote]
