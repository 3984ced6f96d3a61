"""Pausing and resuming jobs and workers."""

from conveyor_pg.client.actions import Action, Reply
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.store import Store
from conveyor_pg.values.pauses import Resumed
from conveyor_pg.values.target import Target


def pause(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    group: str | None = None,
    reason: str | None = None,
    duration: str | float | None = None,
    hold: str = "default",
    dry_run: bool = False,
) -> Reply:
    if dry_run:
        return Reply("")
    made = store.pause_job_name(
        queue_name, job_name, group=group, reason=reason, duration=duration, hold=hold, actor=actor
    )
    return Reply(f"Paused {Target.of(made)}.", made)


def resume(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    group: str | None = None,
    reason: str | None = None,
    ramp: str | float | None = None,
    hold: str = "default",
    force: bool = False,
    dry_run: bool = False,
) -> Reply:
    if dry_run:
        return Reply("")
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
    return Reply(" ".join((lifted or ["There was no such pause."]) + remaining), resumed)


def canary(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    count: int,
    job_name: str | None = None,
    group: str | None = None,
    dry_run: bool = False,
) -> Reply:
    if dry_run:
        return Reply("")
    ids = Queue(queue_name, store=store).canary(count, job_name, group=group, actor=actor)
    return Reply(f"Let {len(ids):,} through. The pause stays.", [str(each) for each in ids])


def pause_worker(
    store: Store, actor: str | None, *, id: str, reason: str | None = None, dry_run: bool = False
) -> Reply:
    if dry_run:
        return Reply("")
    return Reply(f"Paused worker {id}.", store.pause_worker(id, reason=reason, actor=actor))


def resume_worker(
    store: Store, actor: str | None, *, id: str, reason: str | None = None, dry_run: bool = False
) -> Reply:
    if dry_run:
        return Reply("")
    worker = store.resume_worker(id, reason=reason, actor=actor)
    but = " Its own process still has it paused." if worker.paused else ""
    return Reply(f"Resumed worker {id}.{but}", worker)


ACTIONS: list[Action] = [pause, resume, canary, pause_worker, resume_worker]
