"""Reads the results of a step's children from the jobs that were loaded with their parent."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

import msgspec

from conveyor_pg import _checks
from conveyor_pg._ops import enqueue, jobs
from conveyor_pg._ops.steps import Stored
from conveyor_pg.errors import ChildFailed, JobFailed
from conveyor_pg.values.job import Job
from conveyor_pg.values.options import NewJob


def read_given(children: Iterable[NewJob]) -> list[NewJob]:
    """The children as a checked list. It stops just past the limit, as an iterator may never end."""
    if not isinstance(children, Iterable) or isinstance(children, str | bytes | dict):
        raise _checks.wrong_type("children", "a list of NewJob", children)
    given = list(islice(children, enqueue.MAX_STEP_JOBS + 1))
    for new in given:
        if not isinstance(new, NewJob):
            raise _checks.wrong_type("each child", "a NewJob", new)
    return given


def are_loaded(step: Stored, loaded: dict[int, Job[Any]]) -> bool:
    """Whether each child had ended as the step says it has, when this attempt began."""
    failed = _failed_ids(step)
    return all(
        child in loaded
        and loaded[child].finished_at
        and (loaded[child].state == "completed") != (child in failed)
        for child in step.child_ids or ()
    )


def read_results(
    parent: Job[Any], step: Stored, loaded: dict[int, Job[Any]], given: list[NewJob], ignore: bool
) -> list[Any]:
    """Each child's result, in the order stored, or its `ChildFailed` if failures are ignored.

    A replay may give another list, so `given` only supplies each task's result type, by its name.
    """
    readers: dict[tuple[str | None, str], Callable[[object], Any]] = {
        (new.queue_name, new.name): new._origin.read_result
        for new in given
        if new._origin and new._origin.read_result
    }
    failed, results = _failed_ids(step), []
    for child_id in step.child_ids or ():
        child = loaded.get(child_id)
        if child is not None and child.state == "completed" and child_id not in failed:
            read = readers.get((child.queue_name, child.name))
            results.append(child.result if read is None else read(child.result))
            continue
        error = ChildFailed(f"in the step {step.name!r}, {_describe(child_id, child)}", child)
        error._step = parent.id, step.name
        if not ignore:
            raise error
        results.append(error)
    return results


def read_test_results(step: Stored, given: list[NewJob]) -> list[Any]:
    """For a job from `make_job`, whose children exist only as their results."""
    results = list(msgspec.json.decode(step.result))
    for place, new in enumerate(given[: len(results)]):
        if new._origin and new._origin.read_result:
            results[place] = new._origin.read_result(results[place])
    return results


def _failed_ids(step: Stored) -> set[int]:
    return set(msgspec.json.decode(step.result)) if step.child_ids else set()


def _describe(child_id: int, child: Job[Any] | None) -> str:
    if child is None:
        return f"job {child_id} has been deleted"
    try:
        jobs.result_of(child, child_id, child.queue_name)
    except JobFailed as error:
        return str(error)
    return f"job {child_id} {child.name!r} did not complete, though it has been retried since"
