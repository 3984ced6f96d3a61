"""Changing the jobs that match a filter. It goes in batches, so that no lock is held for long."""

import inspect
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement
from conveyor_pg._ops.jobs.manage import advance_flows
from conveyor_pg._ops.search.scan import Scan, as_array
from conveyor_pg.errors import DatabaseError, InvalidValue
from conveyor_pg.values.job import FINISHED
from conveyor_pg.values.options import Duration
from conveyor_pg.values.search import (
    NOT_RUNNING,
    UNFINISHED,
    UNSTARTED,
    BulkCount,
    JobFilter,
    check_states,
)

BATCH = 1000
_AFRESH_BATCH = 50  # Each job may have 10,000 steps to delete.

# The states that each action of `change_jobs` applies to.
STATES_FOR: dict[str, Sequence[str]] = {
    "retry": FINISHED,
    "retry afresh": FINISHED,
    "cancel": UNFINISHED,
    "promote": ("delayed",),
    "remove": NOT_RUNNING,
    "clean": FINISHED,
    "purge": UNSTARTED,
}


def retry(
    queue_name: str,
    state: object,
    job_name: str | None,
    dry_run: bool,
    afresh: bool,
    options: Mapping[str, Any],
) -> Op[BulkCount]:
    action = "retry afresh" if _checks.flag("afresh", afresh) else "retry"
    states = check_states(state, STATES_FOR[action])
    return change(action, queue_name, states, job_name, dry_run, options)


def clean(
    queue_name: str,
    state: object,
    job_name: str | None,
    older_than: Duration,
    dry_run: bool,
    options: Mapping[str, Any],
) -> Op[BulkCount]:
    if (age := _checks.seconds("older_than", older_than)) and "until" in options:
        raise InvalidValue("give older_than or until, not both")
    states = check_states(state, FINISHED)
    where = {"until": timedelta(seconds=age), **options}
    return change("clean", queue_name, states, job_name, dry_run, where)


def change(
    action: str,
    queue_name: str,
    state: object,
    job_name: str | None,
    dry_run: bool,
    options: Mapping[str, Any],
) -> Op[BulkCount]:
    where = dict(options)
    on_progress, timeout = where.pop("on_progress", None), where.pop("timeout", None)
    if inspect.iscoroutinefunction(on_progress) or not (
        on_progress is None or callable(on_progress)
    ):
        raise _checks.wrong_type("on_progress", "a plain function", on_progress)
    after, through = where.pop("after", None), where.pop("through", None)
    chosen = _check_filter(action, queue_name, state, job_name, where)
    dry_run = _checks.flag("dry_run", dry_run)
    reruns = action == "retry" and "completed" in (chosen.states or ())
    size = _AFRESH_BATCH if reruns or action == "retry afresh" else BATCH

    # Oldest first, so that a parent comes before its children.
    scan, tally = Scan(chosen, after, True, timeout, through), _Tally(chosen)
    try:
        while not scan.is_done and not scan.is_out_of_time:
            if batch := tally.not_yet_reached((yield from scan.take(size))):
                params = {"ids": as_array(batch), "filter": scan.filter, "dry_run": dry_run}
                [reply] = yield statement("search/change_jobs", action=action, **params)
                tally.add(batch, *reply)
            if on_progress is not None:
                on_progress(int(tally.count), scan.share_done)
    except DatabaseError as error:
        if tally.count and not dry_run:
            error.add_note(f"Earlier batches have changed {tally.count:,} of the jobs.")
        raise
    if tally.count and not dry_run:
        yield from advance_flows()
    return scan.whole(tally.count)


def _check_filter(
    action: str, queue_name: str, state: object, job_name: str | None, where: dict[str, Any]
) -> JobFilter:
    """A slip, such as a variable that is None, must not make a change reach every job."""
    if queue_name is None:
        raise InvalidValue(f"queue_name is None: for every queue, write {_checks.ALL!r}")
    chosen = JobFilter.parse(queue_name, None, job_name, where)
    for key, value in where.items():
        if value is None:
            raise InvalidValue(f"{key} is None: leave it out to {action} jobs whatever their {key}")
    if action == "remove" and state is None and chosen == JobFilter(chosen.queue_name):
        raise InvalidValue("say which jobs to remove, with state= or another filter")
    allowed = STATES_FOR[action]
    return chosen._replace(states=check_states(allowed if state is None else state, allowed))


class _Tally:
    """Counts each job once, though a batch also reaches the jobs of later ones through their flows."""

    def __init__(self, chosen: JobFilter) -> None:
        self._ids = chosen.ids
        self._ahead: set[int] = set()  # what has been reached, and the scan has yet to pass
        self.count = BulkCount()

    def not_yet_reached(self, found: list[int]) -> list[int]:
        if found:
            self._ahead = {job_id for job_id in self._ahead if job_id >= found[0]}
        return [job_id for job_id in found if job_id not in self._ahead]

    def add(
        self,
        batch: list[int],
        reached: list[int],
        matching: list[int],
        running: list[int],
        disowned: list[int],
    ) -> None:
        new = set(reached) - self._ahead
        matches = new.intersection(matching)
        if self._ids is not None:
            matches &= self._ids
        before, self.count = self.count, BulkCount(self.count + len(matches))
        self.count.descendants = before.descendants + len(new - matches)
        self.count.running = before.running + len(new.intersection(running))
        self.count.skipped = before.skipped + len(set(batch) - new)
        self._ahead.update(new, disowned)
