"""Reading many jobs with little memory, though any of them may hold 16 MiB."""

from collections.abc import Iterator
from typing import Any

from conveyor_pg._ops import search
from conveyor_pg._ops.jobs import previews
from conveyor_pg.client.filters import Selection
from conveyor_pg.client.store import Store
from conveyor_pg.values.job import Job

PAGE = 500
BYTES_AT_ONCE = 16 * 1024 * 1024


def newest_id(store: Store) -> int:
    return max((job.id for job in store.get_jobs(limit=1, brief=True)), default=0)


def preview_payloads(store: Store, jobs: list[Job[Any]], length: int) -> dict[int, str | None]:
    """The start of each payload's JSON, or None for a large one."""
    found = store._database.run(previews.get_previews([job.id for job in jobs], length))
    return {job_id: preview.data for job_id, preview in found.items()}


def read_all(store: Store, chosen: Selection) -> Iterator[Job[Any]]:
    """Every match for an export, oldest first. It leaves out the jobs that are added after it begins."""
    after, newest = 0, newest_id(store)
    while after < newest:
        page = store.get_jobs(
            **chosen.arguments, after=after, oldest_first=True, limit=PAGE, brief=True, timeout=None
        )
        for ids in _by_size(store, [job.id for job in page if job.id <= newest]):
            yield from store._database.run(search.read_for_export(ids, chosen.states))
        after = page[-1].id if len(page) == PAGE else newest


def _by_size(store: Store, ids: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    size = 0
    for job_id, preview in sorted(store._database.run(previews.get_previews(ids, 0)).items()):
        if batch and size + preview.most_bytes > BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
        batch.append(job_id)
        size += preview.most_bytes
    if batch:
        yield batch
