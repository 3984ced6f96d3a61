"""The rules of a queue in plain Python: which jobs may start, given the pauses, limits and order."""

from dataclasses import dataclass, field
from typing import NamedTuple

ALL = "__all__"


@dataclass
class Job:
    id: int
    queue: str
    name: str
    priority: int
    group: str | None
    ordered: bool
    skip_failed: bool
    state: str
    attempt: int = 0
    stalls: int = 0
    is_cancel_requested: bool = False
    owner: tuple | None = None  # the worker, and the claim's number


class Pause(NamedTuple):
    queue: str
    name: str
    hold: str
    group: str

    def covers(self, job):
        return (
            self.queue in (job.queue, ALL)
            and self.name in (job.name, ALL)
            and self.group in (job.group, ALL)
        )


@dataclass
class Model:
    jobs: dict = field(default_factory=dict)
    pauses: set = field(default_factory=set)
    limits: dict = field(default_factory=dict)  # (queue, name): concurrency
    group_limits: dict = field(default_factory=dict)  # (queue, group): concurrency

    def among(self, queue, *states):
        return [job for job in self.jobs.values() if job.queue == queue and job.state in states]

    def move(self, job, state):
        """An ordered job holds its group from when it fails until it is retried or removed."""
        hold = Pause(job.queue, ALL, f"job {job.id}", job.group)
        self.pauses.discard(hold)
        job.state = state
        if state == "failed" and job.ordered and not job.skip_failed:
            self.pauses.add(hold)
        elif state == "removed":
            del self.jobs[job.id]

    def end_attempt(self, job, state):
        is_cancelled = job.is_cancel_requested and state != "completed"
        self.move(job, "cancelled" if is_cancelled else state)

    def head_of(self, job):
        """The ordered job of this one's group that is running, or else the oldest unfinished."""
        unfinished = self.among(job.queue, "waiting", "delayed", "active")
        line = [other for other in unfinished if other.ordered and other.group == job.group]
        return min(line, key=lambda other: (other.state != "active", other.id))

    def is_paused(self, job):
        return job.state != "active" and any(pause.covers(job) for pause in self.pauses)

    def is_behind_another_name(self, job, names):
        """Whether a better job of its group is ready, but for limits, and has none of these names."""
        return any(
            (other.group, other.name in names) == (job.group, False)
            and (other.priority, other.id) < (job.priority, job.id)
            and not self.is_paused(other)
            and (not other.ordered or other is self.head_of(other))
            for other in self.among(job.queue, "waiting")
        )

    def obstacle(self, job, names=None):
        """Why a job may not start now, or None if it may.

        A worker for only some `names` leaves room in a group for a better job of another name.
        """
        if job.state != "waiting":
            return "its state"
        for pause in self.pauses:
            if pause.covers(job):
                return "a pause" if pause.group == ALL else "its group's pause"
        if job.ordered and job is not self.head_of(job):
            return "its order"
        running = self.among(job.queue, "active")
        for name in (job.name, ALL):
            limit = self.limits.get((job.queue, name))
            if limit and sum(name in (other.name, ALL) for other in running) >= limit:
                return "a limit"
        usual = self.group_limits.get((job.queue, ALL))
        limit = job.group and self.group_limits.get((job.queue, job.group), usual)
        owed = bool(limit and names and self.is_behind_another_name(job, names))
        if limit and sum(other.group == job.group for other in running) + owed >= limit:
            return "its group's limit"
        return None

    def startable(self, queue, names):
        """What a worker for these names could start next, best first."""
        waiting = [job for job in self.among(queue, "waiting") if not names or job.name in names]
        free = [job for job in waiting if not self.obstacle(job, names)]
        return sorted(free, key=lambda job: (job.priority, job.id))

    def count_held(self):
        """The waiting jobs that a pause covers, or whose group's first ordered job it does."""
        return sum(
            self.is_paused(job) or (job.ordered and self.is_paused(self.head_of(job)))
            for job in self.jobs.values()
            if job.state == "waiting"
        )
