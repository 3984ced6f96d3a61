"""The page of one job."""

import msgspec

from conveyor_pg import Store
from conveyor_pg.client.actions.editing import get_editable
from conveyor_pg.client.actions.jobs import find_job, get_flow, get_latest_steps, is_abandoned
from conveyor_pg.dashboard._pages.common import PAGE_SIZE, Context, Page, held_ids
from conveyor_pg.values.job import FINISHED
from conveyor_pg.values.steps import NO_TIMEOUT

_RESULT_CHARS = 2000
_MOST_POLLED_BYTES = 1024 * 1024


def job(store: Store, *, id: int) -> Context:
    found = find_job(store, id)
    flow, below = get_flow(store, id)
    steps, step_count = get_latest_steps(store, id, PAGE_SIZE, _RESULT_CHARS + 1)
    is_running, attempts = found.state == "active", found.attempts
    has_cause_below = found.state == "failed" and any(
        error.type == "ChildFailed" for error in found.errors[-1:]
    )
    return {
        "job": found,
        "due_at": None if found.run_at == NO_TIMEOUT else found.run_at,
        "explanation": store.explain(id)
        if found.state not in FINISHED or has_cause_below
        else None,
        "is_abandoned": is_abandoned(store, found),
        "editable": None if is_running else get_editable(store, id),
        "attempts": attempts,
        "has_unmarked_logs": sum(len(each.logs) for each in attempts) < len(found.logs),
        "steps": steps,
        "step_count": step_count,
        "result_chars": _RESULT_CHARS,
        "flow": flow,
        "held_ids": held_ids(store, [found, *below]),
        "is_large": len(msgspec.json.encode([found.data, found.result])) > _MOST_POLLED_BYTES,
    }


PAGES: list[Page] = [job]
