"""Deletes finished jobs once their retention has passed, and the leases of long-dead workers."""

from conveyor_pg._ops import Op, workers


def prune(queue_name: str, retention: dict[str, float]) -> Op[bool]:
    has_more = False
    for state, seconds in retention.items():
        pruned = yield from workers.prune_jobs(queue_name, state, seconds)
        has_more |= pruned == workers.MAINTENANCE_BATCH
    if not has_more:
        yield from workers.forget_dead_workers()
    return has_more
