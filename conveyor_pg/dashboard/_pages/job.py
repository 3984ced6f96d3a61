"""The page of one job."""

from conveyor_pg import Store
from conveyor_pg.client.actions.jobs import find_job
from conveyor_pg.dashboard._pages.common import PAGE_SIZE, Context, Page, pauses_for
from conveyor_pg.values.job import FINISHED
from conveyor_pg.values.steps import NO_TIMEOUT


def job(store: Store, *, id: int) -> Context:
    found = find_job(store, id)
    children = store.get_jobs(parent_id=id, oldest_first=True, limit=PAGE_SIZE + 1, brief=True)
    return {
        "job": found,
        "due_at": None if found.run_at == NO_TIMEOUT else found.run_at,
        "explanation": None if found.state in FINISHED else store.explain(id),
        "children": children[:PAGE_SIZE],
        "has_more": len(children) > PAGE_SIZE,
        "pauses": pauses_for(store, None, [found, *children]),
    }


PAGES: list[Page] = [job]
