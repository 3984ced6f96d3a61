"""A closer look at one job, for a person. Each read is bounded, however large the job or its flow."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from conveyor_pg._ops import Op, statement
from conveyor_pg._ops.jobs.rows import job_from_row, select_jobs
from conveyor_pg.values.job import Job, JobState
from conveyor_pg.values.steps import Step, StepKind

_WORST_FIRST = (
    "failed", "cancelled", "waiting-children", "active", "delayed", "waiting", "completed"
)  # fmt: skip
_LEVELS = 6
_JOBS_IN_A_TREE = 150
_FIRST_LEVEL, _LOWER_LEVEL = 25, 8  # how many children are shown for each parent
_SAMPLES = 3  # of completed children that are too many to show
_MOST_COUNTED = 100_000  # in each state, shared among the parents of a level


class Standing(NamedTuple):
    """What decides the effect of an action on a job."""

    may_restart: bool = False
    keeps_its_time: bool = False
    superseded_by: int | None = None
    has_steps: bool = False
    is_needed_by_parent: bool = False
    is_parent: bool = False
    awaited_kinds: Sequence[StepKind] = ()


def get_brief_jobs(ids: list[int]) -> Op[list[Job[Any]]]:
    rows = (yield select_jobs("jobs/get_brief_jobs", ids=ids)) if ids else []
    return [job_from_row(row) for row in rows]


def get_standing(job_id: int) -> Op[Standing]:
    rows = yield statement("jobs/describe_job", id=job_id)
    return Standing(*rows[0]) if rows else Standing()


def count_retried_below(job_id: int) -> Op[int]:
    [(count,)] = yield statement("jobs/count_retried_below", id=job_id)
    return int(count)


def get_data_text(job_id: int, most_bytes: int) -> Op[str | None]:
    rows = yield statement("jobs/get_data_text", id=job_id, most=most_bytes)
    return rows[0][0] if rows else None


def get_latest_steps(job_id: int, limit: int, chars: int) -> Op[tuple[list[Step], int]]:
    """Some steps, oldest first, and how many there are. A result is the start of its JSON text."""
    rows = yield statement("steps/get_latest_steps", id=job_id, limit=limit, chars=chars)
    return [Step(*row[1:]) for row in rows], rows[0][0] if rows else 0


class Tally(NamedTuple):
    """A job's children in one state."""

    state: JobState
    total: int
    is_capped: bool


class Branch:
    def __init__(self, job_id: int) -> None:
        self.id = job_id
        self.job: Job[Any] | None = None  # It may have been deleted between two reads.
        self.tallies: list[Tally] = []
        self.children: list[Branch] = []

    @property
    def is_whole(self) -> bool:
        return len(self.children) == sum(tally.total for tally in self.tallies)

    @property
    def has_failure(self) -> bool:
        is_failed = self.job is not None and self.job.state == "failed"
        counted = any(tally.state == "failed" for tally in self.tallies)
        return is_failed or counted or any(child.has_failure for child in self.children)


def get_flow(job_id: int) -> Op[tuple[Branch, list[Job[Any]]]]:
    """The top of the tree below a job, with the branches that have failures first, and its jobs."""
    root = Branch(job_id)
    branches, level = {job_id: root}, [root]
    for depth in range(_LEVELS + 1):
        shown = _FIRST_LEVEL if depth == 0 else _LOWER_LEVEL if depth < _LEVELS else 0
        parents, most = [branch.id for branch in level], _MOST_COUNTED // len(level)
        rows = yield statement(
            "jobs/get_children_by_state", parents=parents, states=list(_WORST_FIRST), shown=shown, most=most
        )  # fmt: skip
        level = []
        for parent_id, state, total, ids in sorted(rows, key=lambda r: _WORST_FIRST.index(r[1])):
            parent = branches[parent_id]
            parent.tallies.append(Tally(state, total, total == most))
            # A level takes at most half of what is left, so that a wide one hides no deeper cause.
            room = (_JOBS_IN_A_TREE - len(branches) - len(level)) // 2
            if state == "completed" and total > shown:
                ids = ids[:_SAMPLES]
            for child_id in ids[: max(0, min(room, shown - len(parent.children)))]:
                if child_id not in branches:
                    branches[child_id] = Branch(child_id)
                    parent.children.append(branches[child_id])
                    level.append(branches[child_id])
        if not level:
            break
    jobs = yield from get_brief_jobs(list(branches)[1:])
    for job in jobs:
        branches[job.id].job = job
    for branch in branches.values():
        branch.children.sort(key=lambda child: not child.has_failure)
    return root, jobs
