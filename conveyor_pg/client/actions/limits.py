"""Limits, breakers and schedules."""

from msgspec import UNSET, UnsetType

from conveyor_pg.client.actions import Action, Reply
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.store import Store
from conveyor_pg.errors import NotFound
from conveyor_pg.values.target import Target


def set_limit(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    concurrency: int | UnsetType | None = UNSET,
    rate: str | UnsetType | None = UNSET,
    dry_run: bool = False,
) -> Reply:
    if dry_run:
        return Reply("")
    queue = Queue(queue_name, store=store)
    limit = queue.set_limit(job_name, concurrency=concurrency, rate=rate, actor=actor)
    parts = [limit.concurrency and f"{limit.concurrency:,} at once", limit.rate]
    if not (now := " and ".join(part for part in parts if part)):
        return Reply(f"There is now no limit on {Target.of(limit)}.", limit)
    return Reply(f"Limited {Target.of(limit)} to {now}.", limit)


def clear_limit(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    dry_run: bool = False,
) -> Reply:
    if dry_run:
        return Reply("")
    return _removed("limit", Queue(queue_name, store=store).clear_limit(job_name, actor=actor))


def set_breaker(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str,
    failures: int | UnsetType | None = UNSET,
    within: str | float | UnsetType | None = UNSET,
    cooldown: str | float | UnsetType | None = UNSET,
    ramp: str | float | UnsetType | None = UNSET,
    per_group: bool | UnsetType = UNSET,
    dry_run: bool = False,
) -> Reply:
    if dry_run:
        return Reply("")
    queue = Queue(queue_name, store=store)
    queue.set_breaker(
        job_name, failures, within, cooldown, ramp=ramp, per_group=per_group, actor=actor
    )
    return Reply(f"Set a breaker on {Target(queue_name, job_name)}.")


def clear_breaker(
    store: Store, actor: str | None, *, queue_name: str, job_name: str, dry_run: bool = False
) -> Reply:
    if dry_run:
        return Reply("")
    return _removed("breaker", Queue(queue_name, store=store).clear_breaker(job_name, actor=actor))


def remove_schedule(
    store: Store, actor: str | None, *, queue_name: str, key: str, dry_run: bool = False
) -> Reply:
    if dry_run:
        return Reply("")
    return _removed("schedule", Queue(queue_name, store=store).remove_schedule(key))


def _removed(what: str, existed: bool) -> Reply:
    if not existed:
        raise NotFound(f"there is no such {what}")
    return Reply(f"Removed the {what}.")


ACTIONS: list[Action] = [set_limit, clear_limit, set_breaker, clear_breaker, remove_schedule]
