"""Adding jobs. One job is a batch of one, and any batch or flow is one statement."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from conveyor_pg import _checks
from conveyor_pg._ops import Op, Statement, T, load_sql
from conveyor_pg._ops.enqueue.encoding import Batch, check_meta
from conveyor_pg._ops.jobs.rows import job_from_row, select_jobs
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values.job import Job, JobState, build_job
from conveyor_pg.values.middleware import Middleware
from conveyor_pg.values.options import DEFAULT_MAX_ATTEMPTS, NewJob

_decode_reply = msgspec.json.Decoder(tuple[int, list[int]]).decode
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def add_job(
    queue_name: str, new: NewJob, defaults: Mapping[str, Any], middleware: Sequence[Middleware]
) -> Op[list[Job[Any]]]:
    add = partial(_add_job, queue_name, new, defaults)
    return _around(middleware, queue_name, [new], add) if middleware else add(None)


def _add_job(
    queue_name: str, new: NewJob, defaults: Mapping[str, Any], meta: Mapping[str, str] | None
) -> Op[list[Job[Any]]]:
    batch = Batch(defaults, meta)
    batch.append(_for_queue(queue_name, new))
    return _insert(queue_name, [new], batch)


def add_jobs(
    queue_name: str,
    jobs: Iterable[NewJob],
    defaults: Mapping[str, Any],
    middleware: Sequence[Middleware],
) -> Op[list[Job[Any]]]:
    news = _as_list("jobs", jobs)
    add = partial(_add_jobs, queue_name, news, defaults)
    return (yield from _around(middleware, queue_name, news, add)) if news else []


def _add_jobs(
    queue_name: str, news: list[NewJob], defaults: Mapping[str, Any], meta: Mapping[str, str]
) -> Op[list[Job[Any]]]:
    batch, index = Batch(defaults, meta), 0
    try:
        for index, new in enumerate(news):  # noqa: B007
            batch.append(_for_queue(queue_name, new))
    except (InvalidType, InvalidValue) as error:
        located = type(error)(f"jobs[{index}]: {error}")
        located.index = index
        raise located from None
    return _insert(queue_name, news, batch)


def _around(
    middleware: Sequence[Middleware],
    queue_name: str,
    news: list[NewJob],
    add: Callable[[Mapping[str, str]], Op[T]],
) -> Op[T]:
    for new in news if middleware else ():  # a hook may rely on this much
        _check_new(new)
    meta: dict[str, str] = {}
    with ExitStack() as entered:
        for each in middleware:
            given = entered.enter_context(each.around_add(queue_name, news))
            meta |= check_meta(f"what {type(each).__name__}.around_add yields", given or {})
        return (yield from add(meta))
    raise InvalidValue("a middleware swallowed the error of an add, so there is no job to return")


def _check_new(new: object) -> None:
    if not isinstance(new, NewJob):
        raise _checks.wrong_type("each job", "a NewJob", new)


def _as_list(what: str, jobs: Iterable[NewJob]) -> list[NewJob]:
    if not isinstance(jobs, Iterable) or isinstance(jobs, str | dict):
        raise _checks.wrong_type(what, "a list of NewJob", jobs)
    return list(jobs)


def _for_queue(queue_name: str, new: NewJob) -> NewJob:
    _check_new(new)
    if new.children or (new.queue_name is not None and new.queue_name != queue_name):
        raise InvalidValue("a job with children, or for another queue, takes store.add_flow")
    return new


def _insert(queue_name: str, news: list[NewJob], batch: Batch) -> Op[list[Job[Any]]]:
    params = {"queue": queue_name, "chunks": batch.encode()}
    if not batch.has_keys:
        sql = load_sql("enqueue/add_chunks" if batch.is_chunked else "enqueue/add_jobs")
        [(reply,)] = yield Statement(sql, params, is_prepared=True)
        return _as_added(queue_name, news, batch, reply)
    jobs = []
    rows = yield select_jobs("enqueue/add_deduplicated_jobs", **params)
    for new, (is_duplicate, *row) in zip(news, rows, strict=True):
        jobs.append(job := job_from_row(row))
        job.is_duplicate, job.data = is_duplicate, job.data if is_duplicate else new.data
    return jobs


def _as_added(queue_name: str, news: list[NewJob], batch: Batch, reply: str) -> list[Job[Any]]:
    """The jobs as the database made them, from their ids and its clock."""
    microseconds, ids = _decode_reply(reply)
    now = _EPOCH + timedelta(microseconds=microseconds)
    jobs: list[Job[Any]] = []
    for run in batch.runs:
        run_at = now + timedelta(seconds=run.delay) if run.delay else run.run_at or now
        state: JobState = "delayed" if run_at > now else "waiting"
        start = len(jobs)
        first = build_job(
            ids[start], run.queue_name or queue_name, run.name, news[start].data, state,
            run.priority, 0, run.max_attempts or DEFAULT_MAX_ATTEMPTS, now, run_at, None,
            run.meta and {"meta": run.meta},
        )  # fmt: skip
        jobs.append(first)
        rest = range(start + 1, start + len(run.data))
        jobs += [replace(first, id=ids[n], data=news[n].data) for n in rest]
        for job in jobs[start + 1 :] if run.meta else ():
            job.meta = dict(job.meta)
    return jobs


def add_flow(root: NewJob, middleware: Sequence[Middleware]) -> Op[Job[Any]]:
    _check_new(root)
    return _around(middleware, root.queue_name or "", [root], partial(_add_flow, root))


def _add_flow(root: NewJob, meta: Mapping[str, str]) -> Op[Job[Any]]:
    """Breadth first, so that siblings share a run and no depth is too deep."""
    news: list[NewJob] = []
    parents: list[int | None] = []
    with_children: set[int] = set()
    batch = Batch({}, meta)
    todo: deque[tuple[NewJob, int | None, str | None]] = deque([(root, None, None)])
    while todo:
        new, parent, inherited = todo.popleft()
        _check_new(new)
        children = _as_list("children", new.children)
        if children and id(new) in with_children:
            raise InvalidValue(f"the job {new.name!r} is in the flow twice, and a flow is a tree")
        with_children.add(id(new))
        queue_name = inherited if new.queue_name is None else new.queue_name
        try:
            batch.append(new, _place(new, queue_name, parent, bool(children)))
            if batch.has_keys:
                raise InvalidValue("a job in a flow cannot have a dedup_key")
        except (InvalidType, InvalidValue) as error:
            raise type(error)(f"in the flow's job {new.name!r:.80}: {error}") from None
        news.append(new)
        parents.append(parent)
        todo.extend((child, len(news), queue_name) for child in children)

    [(reply,)] = yield Statement(load_sql("enqueue/add_flow"), {"chunks": batch.encode()})
    jobs = _as_added("", news, batch, reply)
    families: dict[int, list[Job[Any]]] = {}
    for job, position in zip(jobs, parents, strict=True):
        if position is not None:
            above = jobs[position - 1]
            above.state, above.children = "waiting-children", families.setdefault(position, [])
            families[position].append(job)
            job.parent_id = above.id
    return jobs[0]


def _place(
    new: NewJob, queue_name: str | None, parent: int | None, is_parent: bool
) -> dict[str, Any]:
    if queue_name is None:
        raise InvalidValue("the root of a flow needs a queue_name")
    if new.on_child_failure not in ("fail", "ignore"):
        raise InvalidValue(
            f"on_child_failure must be 'fail' or 'ignore', not {new.on_child_failure!r}"
        )
    return {
        "queue_name": _checks.name("queue_name", queue_name),
        "parent": parent,
        "on_child_failure": new.on_child_failure if is_parent else None,
    }
