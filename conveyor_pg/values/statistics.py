"""How much work there was, and how long it took."""

from datetime import datetime, timedelta

import msgspec


class Activity(msgspec.Struct, frozen=True):
    """One stretch of time: the jobs that finished in it, and those that were waiting at its end."""

    start: datetime
    length: timedelta
    completed: int
    failed: int
    waiting: int
    run_median: timedelta | None = None
    """With `run_p95`, as in `RunTimes`. None if no job ran, or the stretch is too short to store."""
    run_p95: timedelta | None = None
    estimated: list[str] = []
    """Which of "completed", "failed" and "waiting" come from a sample."""


class RunTimes(msgspec.Struct, frozen=True):
    """How long one name's jobs ran and waited, in the attempt that completed or failed them.

    The counts are exact. A time is rounded by up to 5%, is at least 1 ms, and is None if no job ran.
    """

    queue_name: str
    name: str
    since: datetime
    """The start of the period: a whole minute or, for more than six hours, a whole hour."""
    completed: int
    failed: int
    run_median: timedelta | None
    """From the claim until the outcome was recorded."""
    run_p95: timedelta | None
    wait_median: timedelta | None
    """From when the job fell due until the claim, time spent held included."""
    wait_p95: timedelta | None
    is_sampled: bool
    """Whether the times come from a random sample, as they do above 100 jobs in 15 seconds."""
    total_names: int
    """How many names finished a job in the period, listed or not."""
