"""Lists of jobs."""

from conveyor_pg import JobState, Store
from conveyor_pg.dashboard._pages.common import PAGE_SIZE, Context, Page, pauses_for
from conveyor_pg.values.job import STATES


def jobs(
    store: Store,
    *,
    queue_name: str | None = None,
    state: JobState | None = None,
    job_name: str | None = None,
    parent_id: int | None = None,
    after: int | None = None,
) -> Context:
    found = store.get_jobs(
        queue_name,
        state,
        job_name,
        parent_id=parent_id,
        after=after,
        limit=PAGE_SIZE + 1,
        brief=True,
    )
    return {
        "jobs": found[:PAGE_SIZE],
        "has_more": len(found) > PAGE_SIZE,
        "states": STATES,
        "pauses": pauses_for(store, queue_name, found),
    }


PAGES: list[Page] = [jobs]
