"""Counts and run times, which are stored by minute and by hour so that they outlive the jobs."""

import math

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.options import Duration
from conveyor_pg.values.statistics import Activity, RunTimes
from conveyor_pg.values.target import Target

# In seconds. These are the lengths and the ages in resolutions(), in statistics.sql.
# A quarter is a quarter of a minute.
_QUARTER, _MINUTE, _HOUR = 15, 60, 3600
_QUARTERS_KEPT, _MINUTES_KEPT, _HOURS_KEPT = _HOUR, 48 * _HOUR, 720 * _HOUR

_REPORT_BY_MINUTE_UP_TO = 6 * _HOUR
_LATEST_COMMIT = 15.0  # how long after its `finished_at` a job's end is taken to have committed


def count_finished_jobs(queue_name: str, margin: float = _LATEST_COMMIT) -> Op[bool]:
    """The chore. Returns whether it is still catching up."""
    rows = yield statement("statistics/count_finished_jobs", queue=queue_name, margin=margin)
    return rows == [(True,)]


def _resolution(target: Target, seconds: float, step: float) -> int | None:
    """The coarsest stored length that suits the step, or None if the step is finer than any."""
    if step % _HOUR == 0 or seconds > _MINUTES_KEPT:
        return _HOUR
    if step >= _MINUTE:
        return _MINUTE
    fits_quarters = step % _QUARTER == 0 and seconds <= _QUARTERS_KEPT
    return _QUARTER if fits_quarters and target.job_name is None else None


def get_activity(target: Target, last: Duration, points: int, exact: bool) -> Op[list[Activity]]:
    points = _checks.integer("points", points, 1, 1000)
    seconds = _checks.seconds("last", last, at_least=1)
    milliseconds = round(1000 * seconds / points)
    step = milliseconds / 1000
    if (resolution := _resolution(target, seconds, step)) is None:
        rows = yield statement(
            "statistics/work_out_activity",
            **target.params,
            points=points,
            milliseconds=milliseconds,
        )
        return [Activity(*row) for row in rows]
    step = resolution * math.ceil(step / resolution)
    if step * points > _MINUTES_KEPT:  # Rounding up may have taken it past the minutes.
        resolution, step = _HOUR, _HOUR * math.ceil(step / _HOUR)
    rows = yield statement(
        "statistics/get_activity",
        **target.params,
        resolution=resolution,
        step=step,
        points=points,
        exact=_checks.flag("exact", exact),
    )
    return [Activity(*row) for row in rows]


def get_run_times(target: Target, last: Duration, limit: int) -> Op[list[RunTimes]]:
    seconds = _checks.seconds("last", last, at_least=1)
    if seconds > _HOURS_KEPT:
        raise InvalidValue(f"run times are kept for 30 days, so last cannot be {last!r}")
    rows = yield statement(
        "statistics/get_run_times",
        **target.params,
        seconds=seconds,
        resolution=_MINUTE if seconds <= _REPORT_BY_MINUTE_UP_TO else _HOUR,
        limit=_checks.integer("limit", limit, 1, 1_000_000),
    )
    return [RunTimes(*row) for row in rows]
