"""What an operator can do to one job by its id."""

from datetime import UTC, datetime
from typing import Any

from conveyor_pg import _checks, _payloads
from conveyor_pg._display import quoted, span, utc
from conveyor_pg._ops.jobs import inspecting, manage
from conveyor_pg._payloads.text import parse_json
from conveyor_pg.client.actions import Action, LeftAlone, Reply, counted
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.store import Store
from conveyor_pg.errors import DatabaseError, NotFound
from conveyor_pg.values.job import FINISHED, STATES, Job, JobState
from conveyor_pg.values.search import NOT_RUNNING, UNFINISHED
from conveyor_pg.values.steps import SignalResult, Step, StepKind

_UNEXPECTED = {"paused", "no-worker", "workers-paused", "ordered", "same-key", "expired"}
_ORDER_GOES_ON = "The later ordered jobs of its group go on without it."

SIGNAL_VERDICTS = {
    SignalResult.SENT: "Sent the signal {name} to job {id}.",
    SignalResult.DUPLICATE: "Not sent: job {id} already has a signal {name}, and keeps that one.",
    SignalResult.TIMED_OUT: "Not sent: job {id} has given up waiting for the signal {name}.",
    SignalResult.FINISHED: "Not sent: job {id} has finished.",
    SignalResult.MISSING: "Not sent: there is no job {id}; a finished job may have been pruned.",
}


def _get_brief(store: Store, job_id: int) -> Job[Any] | None:
    found = store._database.run(inspecting.get_brief_jobs([_checks.job_id(job_id)]))
    return found[0] if found else None


def find_job(store: Store, job_id: int, *, brief: bool = False) -> Job[Any]:
    if (job := _get_brief(store, job_id) if brief else store.get_job(job_id)) is None:
        raise NotFound(f"there is no job {job_id}; a finished job may have been pruned")
    return job


def is_abandoned(store: Store, job: Job[Any]) -> bool:
    """Whether it is active, but its worker is no longer live."""
    return job.state == "active" and all(w.id != job.worker_id for w in store.get_workers())


def end_waits(queue: Queue, job_id: int, kind: StepKind, name: str | None) -> bool:
    """Makes a suspended job's sleeps end now, or its waits time out. Returns whether it had any."""
    return queue._database.run(manage.end_waits(queue.name, job_id, kind, name))


def get_flow(store: Store, job_id: int) -> tuple[inspecting.Branch, list[Job[Any]]]:
    return store._database.run(inspecting.get_flow(job_id))


def get_latest_steps(store: Store, job_id: int, limit: int, chars: int) -> tuple[list[Step], int]:
    return store._database.run(inspecting.get_latest_steps(job_id, limit, chars))


def describe(job: Job[Any]) -> str:
    return f"job {job.id} {quoted(job.name)}"


def obstacles(store: Store, job_id: int) -> tuple[str, ...]:
    """Why a job that someone has just sent on its way will not start, as warnings."""
    try:
        why = store.explain(job_id)
    except (NotFound, DatabaseError):  # The change is made, even if this role may not ask why.
        return ()
    return tuple(why.text.split("\n")[1:]) if _UNEXPECTED.intersection(why.obstacles) else ()


def _when(moment: datetime) -> str:
    return f"in {span(moment - datetime.now(UTC))}, at {utc(moment)}"


def _left_alone(store: Store, job_id: int, reason: str | None = None) -> LeftAlone:
    if reason is None:
        now = _get_brief(store, job_id)
        reason = f"it is {now.state if now else 'gone'}"
    return LeftAlone(f"Job {job_id} was left alone: {reason}.")


def _count_below(store: Store, job_id: int, states: tuple[JobState, ...]) -> int:
    return store._database.run(manage.count_descendants([job_id], states))


def _with_those_below(count: int) -> str:
    return f", with {counted(count)} below it in its flow" if count else ""


def retry(
    store: Store,
    actor: str | None,
    *,
    id: int,
    afresh: bool = False,
    completed: bool = False,
    dry_run: bool = False,
) -> Reply:
    """A completed job runs again only with `completed`: the person may have last seen it failed."""
    job = find_job(store, id, brief=True)
    standing = store._database.run(inspecting.get_standing(id))
    if job.state not in FINISHED or (job.state == "completed" and not completed):
        raise _left_alone(store, id)
    if standing.superseded_by is not None:
        raise _left_alone(store, id, "a job with newer data has superseded it")
    if not standing.may_restart:
        reason = f"its parent, job {job.parent_id}, is running or has steps that read its result"
        raise _left_alone(store, id, reason)
    below = _with_those_below(store._database.run(inspecting.count_retried_below(id)))
    is_later = job.run_at > datetime.now(UTC)
    when = _when(job.run_at) if is_later and standing.keeps_its_time else "now"
    if not dry_run:
        if not store._database.run(manage.retry(job.queue_name, id, afresh, completed)):
            raise _left_alone(store, id)
        start = "start afresh" if afresh else "run again"
        return Reply(f"Job {id} will {start}{below}. It is due {when}.", None, obstacles(store, id))

    message = f"This runs {describe(job)} again with all of its attempts{below}. It is due {when}."
    warnings = []
    if is_later and not standing.keeps_its_time and not standing.has_steps:
        warnings.append(f"Before it was cancelled, it was due {_when(job.run_at)}.")
    if job.state == "completed":
        warnings.append(
            "It has completed already, so its work is done twice. Its result is deleted."
        )
        if standing.is_parent and not standing.has_steps:
            warnings.append("Its children do not run again, and it sees only those still stored.")
    if standing.has_steps and (afresh or job.state == "completed"):
        warnings.append(
            "Its steps and signals are forgotten, and the children of its steps let go."
        )
    elif standing.has_steps:
        message += " Its finished steps do not run again."
    if job.expires_at is not None and job.expires_at <= datetime.now(UTC):
        warnings.append("Its expiry has passed, and is dropped.")
    if standing.is_needed_by_parent:
        message += (
            f" If its parent, job {job.parent_id}, failed for it or is yet to run, that waits."
        )
    if job.ordered:
        message += " It goes ahead of the later ordered jobs of its group."
    return Reply(message, None, tuple(warnings))


def cancel(store: Store, actor: str | None, *, id: int, dry_run: bool = False) -> Reply:
    job = find_job(store, id, brief=True)
    if job.state in FINISHED:
        raise _left_alone(store, id)
    below = _with_those_below(_count_below(store, id, UNFINISHED))
    may_run_on = "It stays active until its handler ends. One that never checks may still complete."
    if is_abandoned(store, job):
        may_run_on = "Its worker is gone, so it stays active until another worker rescues it."
    if dry_run:
        if job.state == "active":
            return Reply(f"This asks {describe(job)} to stop{below}.", None, (may_run_on,))
        message = f"This cancels {describe(job)}{below}."
        if job.parent_id is not None:
            message += f" Its parent, job {job.parent_id}, counts that as a failure of its child."
        if job.ordered:
            message += f" {_ORDER_GOES_ON}"
        return Reply(message)
    if not Queue(job.queue_name, store=store).cancel(id):
        raise _left_alone(store, id)
    now = _get_brief(store, id)
    if now is not None and now.state == "active":
        return Reply(f"Job {id} has been asked to stop{below}.", None, (may_run_on,))
    if now is not None and now.state == "completed":
        return Reply(f"Job {id} was asked to stop, but completed first.")
    return Reply(f"Job {id} is cancelled{below}.")


def promote(store: Store, actor: str | None, *, id: int, dry_run: bool = False) -> Reply:
    job = find_job(store, id, brief=True)
    if job.state != "delayed":
        raise _left_alone(store, id)
    awaited = store._database.run(inspecting.get_standing(id)).awaited_kinds
    if awaited and "sleep" not in awaited:
        raise _left_alone(store, id, "it is waiting for a signal")
    if dry_run:
        ends = "ends the sleep of" if awaited else "ends the delay of"
        message = f"This {ends} {describe(job)}, which is due {_when(job.run_at)}."
        return Reply(f"{message} Pauses and limits still apply.")
    if not Queue(job.queue_name, store=store).promote(id):
        raise _left_alone(store, id)
    return Reply(f"Job {id} is due now.", None, obstacles(store, id))


def remove(store: Store, actor: str | None, *, id: int, dry_run: bool = False) -> Reply:
    job = find_job(store, id, brief=True)
    if job.state == "active":
        raise _left_alone(store, id, "it is running, so cancel it first")
    if store._database.run(inspecting.get_standing(id)).is_needed_by_parent:
        reason = f"it is needed by its parent, job {job.parent_id}. Cancel it, or remove the parent"
        raise _left_alone(store, id, reason)
    count = _count_below(store, id, NOT_RUNNING)
    running = _count_below(store, id, STATES) - count
    warnings = (f"That leaves {counted(running)} running below it.",) if running > 0 else ()
    below = _with_those_below(count)
    if dry_run:
        message = f"This deletes {describe(job)} for good{below}."
        if job.ordered and job.state != "completed":
            message += f" {_ORDER_GOES_ON}"
        return Reply(message, None, warnings)
    if not Queue(job.queue_name, store=store).remove(id):
        raise _left_alone(store, id)
    return Reply(f"Job {id} is removed{below}.", None, warnings)


def signal(
    store: Store,
    actor: str | None,
    *,
    id: int,
    name: str,
    data_json: str | None = None,
    dry_run: bool = False,
) -> Reply:
    job = find_job(store, id, brief=True)
    data = parse_json("the signal's data", data_json or "null")
    _payloads.encode("the signal's data", data)
    waits = [step for step in get_latest_steps(store, id, 1000, 0)[0] if step.finished_at is None]
    is_awaited = ("signal", _checks.name("the signal's name", name)) in (
        (step.kind, step.name) for step in waits
    )
    warnings = () if is_awaited else ("It is not waiting for a signal of that name just now.",)
    if dry_run and job.state not in FINISHED:
        message = (
            f"This sends the signal {quoted(name)} to {describe(job)}. It cannot be taken back."
        )
        return Reply(message, None, warnings)
    queue = Queue(job.queue_name, store=store)
    result = SignalResult.FINISHED if dry_run else queue.signal(id, name, data)
    message = SIGNAL_VERDICTS[result].format(id=id, name=quoted(name))
    if not result:
        raise LeftAlone(message)
    return Reply(message, None, warnings or obstacles(store, id))


ACTIONS: list[Action] = [retry, cancel, promote, remove, signal]
