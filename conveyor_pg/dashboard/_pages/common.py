"""What several pages need."""

from collections.abc import Callable
from typing import Any

from conveyor_pg import Job, Pause, Store

Context = dict[str, Any]
Page = Callable[..., Context]

PAGE_SIZE = 50


def pauses_for(store: Store, queue_name: str | None, shown: list[Job[Any]]) -> set[Pause]:
    """The pauses that may hold these jobs, however many other groups are paused."""
    groups = {None, *(job.group for job in shown if job.state == "waiting")}
    return {p for group in groups for p in store.get_pauses(queue_name, group=group, limit=0)}
