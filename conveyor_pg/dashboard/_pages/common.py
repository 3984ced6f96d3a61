"""What several pages need."""

from collections.abc import Callable
from typing import Any

from conveyor_pg import Job, Queue, Store
from conveyor_pg.values.target import Target

Context = dict[str, Any]
Page = Callable[..., Context]

PAGE_SIZE = 50
QUICK = 1.0
"""The seconds that a read may take and still be repeated by each poll."""


def held_ids(store: Store, shown: list[Job[Any]]) -> set[int]:
    """Which of these jobs a pause holds. It costs the same however many other pauses there are."""
    waiting: dict[tuple[str, Target], list[int]] = {}
    for job in shown:
        if job.state == "waiting":
            waiting.setdefault((job.queue_name, Target.of_job(job)), []).append(job.id)
    return {
        job_id
        for (queue_name, target), ids in waiting.items()
        if Queue(queue_name, store=store).is_paused(target.job_name, group=target.group)
        for job_id in ids
    }
