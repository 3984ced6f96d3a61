"""Carries to a child what its jobs have besides their claims: meta, errors, progress and children."""

import asyncio
import pickle
from collections.abc import Callable
from concurrent.futures import Future
from itertools import islice
from typing import Any

from conveyor_pg.values.job import Job, PartialJob
from conveyor_pg.worker.attempt import Attempt

_SIBLINGS_AT_ONCE = 5000


def pack_details(attempts: list[Attempt]) -> bytes | None:
    """None if there are none, as for most jobs."""
    details = {}
    for place, attempt in enumerate(attempts):
        job = attempt.job
        if attempt.claim.details or job.errors or job.children or job.progress is not None:
            fields = {
                "errors": job.errors,
                "progress": job.progress,
                **(attempt.claim.details or {}),
            }
            details[place] = fields, [_loaded_fields(child) for child in job.children]
            attempt.claim.details = None
    return pickle.dumps(details) if details else None


def unpack_children(
    packed: list[dict[str, Any]], ask: Callable[[bytes], Future[bytes]]
) -> list[Job[Any]]:
    """What the worker has not loaded of a child is asked for when it is first used."""
    lacking: dict[str, dict[int, Job[Any]]] = {}

    def read(job_id: int, field: str) -> None:
        wanted = [job_id, *islice(lacking[field], _SIBLINGS_AT_ONCE)]
        values = pickle.loads(ask(pickle.dumps((field, wanted))).result())
        for each_id, value in values.items():
            if (child := lacking[field].get(each_id)) is not None:
                setattr(child, field, value)
                lacking[field].pop(each_id, None)

    children: list[Job[Any]] = []
    for fields in packed:
        left_out: dict[str, Any] = {
            name: None for name in Job.__struct_fields__ if name not in fields
        }
        child: Job[Any] = Job(**fields, **left_out)
        children.append(PartialJob.without(child, left_out, read) if left_out else child)
        for field in left_out:
            lacking.setdefault(field, {})[child.id] = children[-1]
    return children


async def read_children(attempt: Attempt, request: bytes) -> bytes:
    """The worker's answer: a field of the first child named, and of those that came with it."""
    field, wanted = pickle.loads(request)
    by_id = {child.id: child for child in attempt.job.children}
    await asyncio.to_thread(getattr, by_id[wanted[0]], field)
    return pickle.dumps({n: getattr(by_id[n], field) for n in wanted if _has(by_id[n], field)})


def _loaded_fields(job: Job[Any]) -> dict[str, Any]:
    return {field: getattr(job, field) for field in Job.__struct_fields__ if _has(job, field)}


def _has(job: Job[Any], field: str) -> bool:
    try:
        object.__getattribute__(job, field)
    except AttributeError:
        return False
    return True
