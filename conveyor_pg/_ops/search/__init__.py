"""Listing and counting the jobs that match a filter. `scan.py` finds them, and `bulk.py` changes them."""

from datetime import UTC, datetime
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement
from conveyor_pg._ops.jobs.rows import exact_job_from_row, job_from_row, select_jobs
from conveyor_pg._ops.search.scan import Scan, as_array, encode_filter
from conveyor_pg.values.job import Job, JobState
from conveyor_pg.values.options import Duration
from conveyor_pg.values.search import SEARCH_TIMEOUT, Failure, JobFilter

_NEVER = datetime.min.replace(tzinfo=UTC)


def list_jobs(
    chosen: JobFilter,
    limit: int,
    after: int | None,
    oldest_first: bool,
    brief: bool,
    timeout: Duration | UnsetType | None,
) -> Op[list[Job[Any]]]:
    if timeout is UNSET:  # A plain list waits, as its callers do not expect a `SearchTimeout`.
        plain = JobFilter(
            chosen.queue_name, chosen.job_name, chosen.states, parent_id=chosen.parent_id
        )
        timeout = None if chosen == plain else SEARCH_TIMEOUT
    limit, brief = _checks.integer("limit", limit, 1, 10_000), _checks.flag("brief", brief)
    scan = Scan(chosen, after, oldest_first, timeout)
    found: list[Job[Any]] = []
    while len(found) < limit and not scan.is_done and not scan.is_out_of_time:
        if ids := (yield from scan.take(limit - len(found))):
            rows = yield select_jobs(
                "search/read_jobs", ids=as_array(ids), filter=scan.filter, brief=brief
            )
            found += map(job_from_row, rows if oldest_first else reversed(rows))
    return found if len(found) == limit else scan.whole(found)


def read_for_export(ids: list[int], states: tuple[JobState, ...] | None) -> Op[list[Job[Any]]]:
    chosen = yield from encode_filter(JobFilter(states=states))
    rows = yield select_jobs("search/read_jobs", ids=as_array(ids), filter=chosen, brief=False)
    return list(map(exact_job_from_row, rows))


def count_jobs(chosen: JobFilter, after: int | None, timeout: Duration | None) -> Op[int]:
    scan, count = Scan(chosen, after, False, timeout), 0
    while not scan.is_done and not scan.is_out_of_time:
        count += len((yield from scan.take(50_000)))
    return scan.whole(count)


def get_failures(
    chosen: JobFilter, after: int | None, timeout: Duration | None
) -> Op[list[Failure]]:
    scan = Scan(chosen._replace(states=("failed",)), after, False, timeout)
    causes: dict[tuple[str, ...], Failure] = {}
    while not scan.is_done and not scan.is_out_of_time:
        if ids := (yield from scan.take(5000)):
            for row in (
                yield statement("search/sum_failures", ids=as_array(ids), filter=scan.filter)
            ):
                more, known = Failure(*row), causes.get(row[:3])
                causes[row[:3]] = more if known is None else _combine(known, more)
    return scan.whole(sorted(causes.values(), key=_commonest_first))


def _combine(one: Failure, other: Failure) -> Failure:
    latest = max(one, other, key=lambda failure: failure.last_at or _NEVER)
    first_at = min(filter(None, (one.first_at, other.first_at)), default=None)
    return replace(latest, count=one.count + other.count, first_at=first_at)


def _commonest_first(failure: Failure) -> tuple[int, str, str, str]:
    return -failure.count, failure.queue_name, failure.job_name, failure.error
