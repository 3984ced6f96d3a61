"""The API's POST requests, which the pages' buttons use too. Keyword arguments are the body."""

from collections.abc import Callable
from typing import NamedTuple

from msgspec import UNSET, UnsetType
from starlette.exceptions import HTTPException

from conveyor_pg import NotFound, Queue, Resumed, Store
from conveyor_pg.client.job_actions import CANCEL, PROMOTE, RETRY, JobAction, LeftAlone, find_job
from conveyor_pg.values.target import Target


class Done(NamedTuple):
    message: str
    result: object = None


def pause(
    store: Store,
    actor: str,
    *,
    queue_name: str,
    job_name: str | None = None,
    group: str | None = None,
    reason: str | None = None,
    duration: str | float | None = None,
    hold: str = "default",
) -> Done:
    made = store.pause_job_name(
        queue_name, job_name, group=group, reason=reason, duration=duration, hold=hold, actor=actor
    )
    return Done(f"Paused {Target.of(made)}.", made)


def resume(
    store: Store,
    actor: str,
    *,
    queue_name: str,
    job_name: str | None = None,
    group: str | None = None,
    reason: str | None = None,
    ramp: str | float | None = None,
    hold: str = "default",
    force: bool = False,
) -> Done:
    target = Target.parse_explicit(queue_name, job_name, group)
    # A second click must not go on to lift the hold of a failed ordered job, as the default hold can.
    held = store.get_pauses(queue_name, group=group) if group is not None and not force else None
    if held is not None and (target, hold) not in [(Target.of(p), p.hold) for p in held]:
        resumed = Resumed([], [p for p in held if Target.of(p).overlaps(target)])
    else:
        resumed = store.resume_job_name(
            queue_name,
            job_name,
            group=group,
            reason=reason,
            hold=hold,
            force=force,
            ramp=ramp,
            actor=actor,
        )
    lifted = [f"Resumed {Target.of(p)}." for p in resumed.lifted[:1]]
    remaining = [f"Still paused: {other}." for other in resumed.remaining[:3]]
    return Done(" ".join((lifted or ["There was no such pause."]) + remaining), resumed)


def canary(
    store: Store,
    actor: str,
    *,
    queue_name: str,
    count: int,
    job_name: str | None = None,
    group: str | None = None,
) -> Done:
    ids = Queue(queue_name, store=store).canary(count, job_name, group=group, actor=actor)
    return Done(f"Let {len(ids):,} through. The pause stays.", [str(each) for each in ids])


def set_limit(
    store: Store,
    actor: str,
    *,
    queue_name: str,
    job_name: str | None = None,
    concurrency: int | UnsetType | None = UNSET,
    rate: str | UnsetType | None = UNSET,
) -> Done:
    queue = Queue(queue_name, store=store)
    limit = queue.set_limit(job_name, concurrency=concurrency, rate=rate, actor=actor)
    parts = [limit.concurrency and f"{limit.concurrency:,} at once", limit.rate]
    if not (now := " and ".join(part for part in parts if part)):
        return Done(f"There is now no limit on {Target.of(limit)}.", limit)
    return Done(f"Limited {Target.of(limit)} to {now}.", limit)


def clear_limit(store: Store, actor: str, *, queue_name: str, job_name: str | None = None) -> Done:
    return _removed("limit", Queue(queue_name, store=store).clear_limit(job_name, actor=actor))


def set_breaker(
    store: Store,
    actor: str,
    *,
    queue_name: str,
    job_name: str,
    failures: int | UnsetType | None = UNSET,
    within: str | float | UnsetType | None = UNSET,
    cooldown: str | float | UnsetType | None = UNSET,
    ramp: str | float | UnsetType | None = UNSET,
    per_group: bool | UnsetType = UNSET,
) -> Done:
    queue = Queue(queue_name, store=store)
    queue.set_breaker(
        job_name, failures, within, cooldown, ramp=ramp, per_group=per_group, actor=actor
    )
    return Done(f"Set a breaker on {Target(queue_name, job_name)}.")


def clear_breaker(store: Store, actor: str, *, queue_name: str, job_name: str) -> Done:
    return _removed("breaker", Queue(queue_name, store=store).clear_breaker(job_name, actor=actor))


def remove_schedule(store: Store, actor: str, *, queue_name: str, key: str) -> Done:
    return _removed("schedule", Queue(queue_name, store=store).remove_schedule(key))


def _removed(what: str, existed: bool) -> Done:
    if not existed:
        raise NotFound(f"there is no such {what}")
    return Done(f"Removed the {what}.")


def pause_worker(store: Store, actor: str, *, id: str, reason: str | None = None) -> Done:
    return Done(f"Paused worker {id}.", store.pause_worker(id, reason=reason, actor=actor))


def resume_worker(store: Store, actor: str, *, id: str, reason: str | None = None) -> Done:
    worker = store.resume_worker(id, reason=reason, actor=actor)
    but = " Its own process still has it paused." if worker.paused else ""
    return Done(f"Resumed worker {id}.{but}", worker)


def retry(store: Store, actor: str, *, id: int) -> Done:
    return _change_job(store, id, RETRY)


def cancel(store: Store, actor: str, *, id: int) -> Done:
    return _change_job(store, id, CANCEL)


def promote(store: Store, actor: str, *, id: int) -> Done:
    return _change_job(store, id, PROMOTE)


def _change_job(store: Store, id: int, action: JobAction) -> Done:
    try:
        return Done(action.apply(store, find_job(store, id)))
    except LeftAlone as refusal:
        raise HTTPException(409, str(refusal)) from None


def retry_failed(store: Store, actor: str, *, queue_name: str, job_name: str | None = None) -> Done:
    count = Queue(queue_name, store=store).retry_jobs(job_name)
    return Done(f"Retried {count:,}.", count)


CHANGES: list[Callable[..., Done]] = [
    pause,
    resume,
    canary,
    set_limit,
    clear_limit,
    set_breaker,
    clear_breaker,
    remove_schedule,
    pause_worker,
    resume_worker,
    retry,
    cancel,
    promote,
    retry_failed,
]
