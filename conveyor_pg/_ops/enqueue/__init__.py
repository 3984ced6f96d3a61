"""Adding jobs. Any job, batch or flow is one statement."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from msgspec.structs import replace

from conveyor_pg import _checks, _payloads
from conveyor_pg._ops import Op, Statement, T, load_sql
from conveyor_pg._ops.enqueue import encoding
from conveyor_pg._ops.enqueue.encoding import JobEncoder, check_meta, is_stream
from conveyor_pg._ops.enqueue.merging import MAX_SHARE_BYTES, decode_receipt
from conveyor_pg._ops.jobs.rows import job_from_row, select_jobs
from conveyor_pg.errors import InvalidType, InvalidValue
from conveyor_pg.values.directives import Unrecoverable
from conveyor_pg.values.job import Job, JobState, build_job
from conveyor_pg.values.middleware import Middleware
from conveyor_pg.values.options import DEFAULT_MAX_ATTEMPTS, NewJob

# A step's add shares its call with other jobs' steps, so it must not take long.
MAX_STEP_JOBS = 20_000
MAX_STEP_BYTES = 16 * 1024 * 1024

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def add_job(
    queue_name: str, new: NewJob, defaults: Mapping[str, Any], middleware: Sequence[Middleware]
) -> Op[list[Job[Any]]]:
    add = partial(_add_job, queue_name, new, defaults)
    return _around(middleware, queue_name, [new], add) if middleware else add(None)


def _add_job(
    queue_name: str, new: NewJob, defaults: Mapping[str, Any], meta: Mapping[str, str] | None
) -> Op[list[Job[Any]]]:
    batch = JobEncoder(defaults, meta)
    batch.append(_for_queue(queue_name, new))
    return _insert(queue_name, batch)


def add_jobs(
    queue_name: str,
    jobs: Iterable[NewJob],
    defaults: Mapping[str, Any],
    middleware: Sequence[Middleware],
) -> Op[list[Job[Any]]]:
    _check_iterable("jobs", jobs)
    if not middleware:
        return (yield from _add_jobs(queue_name, jobs, defaults, None))
    news = _read_stream(jobs) if is_stream(jobs) else list(jobs)
    add = partial(_add_jobs, queue_name, news, defaults)
    return (yield from _around(middleware, queue_name, news, add)) if news else []


def _add_jobs(
    queue_name: str,
    jobs: Iterable[NewJob],
    defaults: Mapping[str, Any],
    meta: Mapping[str, str] | None,
) -> Op[list[Job[Any]]]:
    batch = JobEncoder(defaults, meta)
    batch.has_stream = is_stream(jobs)
    for index, new in enumerate(jobs):
        try:
            batch.append(_for_queue(queue_name, new))
        except (InvalidType, InvalidValue) as error:
            raise _located(error, index) from None
    return (yield from _insert(queue_name, batch)) if batch.runs else []


def _read_stream(jobs: Iterable[NewJob]) -> list[NewJob]:
    """Middleware is shown every job before any is encoded, so the limits need a pass of their own."""
    news, size = [], 0
    for index, new in enumerate(jobs):
        try:
            _check_new(new)
            size += _payloads.least_size("data", new.data)
            if size > encoding.MAX_STREAM_BYTES or index >= encoding.MAX_STREAM_JOBS:
                raise encoding.stream_too_long()
        except (InvalidType, InvalidValue) as error:
            raise _located(error, index) from None
        news.append(new)
    return news


def _located(error: InvalidType | InvalidValue, index: int) -> Exception:
    located = type(error)(f"jobs[{index}]: {error}")
    located.index = index
    return located


def _around(
    middleware: Sequence[Middleware],
    queue_name: str,
    news: list[NewJob],
    add: Callable[[Mapping[str, str]], Op[T]],
) -> Op[T]:
    with around_add(middleware, queue_name, news) as meta:
        return (yield from add(meta))


@contextmanager
def around_add(
    middleware: Sequence[Middleware], queue_name: str, news: list[NewJob]
) -> Iterator[Mapping[str, str]]:
    """Enters the middleware, and gives the meta that it has for these jobs."""
    for new in news if middleware else ():  # a hook may rely on this much
        _check_new(new)
    meta: dict[str, str] = {}
    with ExitStack() as entered:
        for each in middleware:
            given = entered.enter_context(each.around_add(queue_name, news))
            if given:
                checked = check_meta(f"what {type(each).__name__}.around_add yields", given)
                meta = check_meta("the middleware's meta", meta | checked) if meta else checked
        yield meta
        return
    raise InvalidValue("a middleware swallowed the error of an add, so there is no job to return")


def _check_new(new: object) -> None:
    if not isinstance(new, NewJob):
        raise _checks.wrong_type("each job", "a NewJob", new)


def _check_iterable(what: str, jobs: Iterable[NewJob]) -> None:
    if not isinstance(jobs, Iterable) or isinstance(jobs, str | dict):
        raise _checks.wrong_type(what, "a list of NewJob", jobs)


def _for_queue(queue_name: str, new: NewJob) -> NewJob:
    _check_new(new)
    if new.children or (new.queue_name is not None and new.queue_name != queue_name):
        raise InvalidValue("a job with children, or for another queue, takes store.add_flow")
    return new


def _insert(queue_name: str, batch: JobEncoder) -> Op[list[Job[Any]]]:
    is_small = len(batch.data) == 1 and batch.size <= MAX_SHARE_BYTES
    share = (queue_name, batch.runs[0]) if is_small else None
    if simple := batch.as_simple_job(queue_name):
        [(reply,)] = yield Statement(load_sql("enqueue/add_job"), simple, True, share)
        return _as_added(queue_name, batch, reply)
    params = {"queue": queue_name, "chunks": batch.encode()}
    if not batch.has_keys:
        sql = load_sql("enqueue/add_chunks" if batch.is_chunked else "enqueue/add_jobs")
        [(reply,)] = yield Statement(sql, params, True, share)
        return _as_added(queue_name, batch, reply)
    jobs = []
    rows = yield select_jobs("enqueue/add_deduplicated_jobs", **params)
    for data, (is_duplicate, *row) in zip(batch.data, rows, strict=True):
        jobs.append(job := job_from_row(row))
        job.is_duplicate, job.data = is_duplicate, job.data if is_duplicate else data
    return jobs


def _as_added(queue_name: str, batch: JobEncoder, reply: str) -> list[Job[Any]]:
    """The jobs as the database made them, from their ids and its clock."""
    microseconds, ids = decode_receipt(reply)
    now = _EPOCH + _MICROSECOND * microseconds
    jobs: list[Job[Any]] = []
    data = batch.data
    for run in batch.runs:
        run_at = now + timedelta(seconds=run.delay) if run.delay else run.run_at or now
        state: JobState = "delayed" if run_at > now else "waiting"
        start = len(jobs)
        first = build_job(
            ids[start], run.queue_name or queue_name, run.name, data[start], state,
            run.priority, 0, run.max_attempts or DEFAULT_MAX_ATTEMPTS, now, run_at, None,
            run.meta and {"meta": run.meta},
        )  # fmt: skip
        if run.expires or run.expires_at:
            ends = (run.expires_at, run.expires and now + timedelta(seconds=run.expires))
            first.expires_at = min(end for end in ends if end)
        jobs.append(first)
        if run.groups:
            first.group, first.ordered = run.groups[0], run.ordered
        if len(run.data) == 1:
            continue
        rest = range(start + 1, start + len(run.data))
        if run.groups:
            groups = zip(rest, run.groups[1:], strict=True)
            jobs += [replace(first, id=ids[n], data=data[n], group=group) for n, group in groups]
        else:
            jobs += [replace(first, id=ids[n], data=data[n]) for n in rest]
        for job in jobs[start + 1 :] if run.meta else ():
            job.meta = dict(job.meta)
    return jobs


def add_flow(root: NewJob, middleware: Sequence[Middleware]) -> Op[Job[Any]]:
    _check_new(root)
    return _around(middleware, root.queue_name or "", [root], partial(_add_flow, root))


class _Parent(NamedTuple):
    """What a job in a flow hands down to its children."""

    position: int | None = None
    queue_name: str | None = None
    group: str | None = None
    ordered_name: str | None = None  # of it or an ancestor, if one is ordered
    expires: float | None = None
    expires_at: datetime | None = None


def encode_children(job: Job[Any], children: list[NewJob], meta: Mapping[str, str]) -> str:
    """For a step: flows whose roots are the children of a running job."""
    ordered_name = job.name if job.ordered else None
    above = _Parent(None, job.queue_name, job.group, ordered_name, None, job.expires_at)
    batch = JobEncoder({}, meta)
    for _ in _walk_flow(batch, children, above):
        if len(batch.data) > MAX_STEP_JOBS or batch.size > MAX_STEP_BYTES:
            raise Unrecoverable(
                f"one step may add {MAX_STEP_JOBS:,} jobs, with their descendants, and 16 MiB of "
                "data. Split them among several steps, or pass keys in place of large values"
            )
    return batch.encode()


def _walk_flow(batch: JobEncoder, roots: list[NewJob], above: _Parent) -> Iterator[int | None]:
    """Appends each job, and yields its parent's position.

    Breadth first, so that siblings share a run and no depth is too deep.
    """
    seen: dict[int, NewJob] = {}  # the jobs that have children, by identity
    todo: deque[tuple[Iterable[NewJob], _Parent]] = deque([(roots, above)])
    while todo:
        siblings, parent = todo.popleft()
        for new in siblings:
            _check_new(new)
            children = _children_of(new, batch)
            if children and id(new) in seen:
                raise InvalidValue(
                    f"the job {new.name!r} is in the flow twice, and a flow is a tree"
                )
            try:
                batch.append(new, _place(new, parent, bool(children)))
                run = batch.runs[-1]
                if batch.has_keys:
                    raise InvalidValue("a job in a flow cannot have a dedup_key")
                if run.ordered and parent.ordered_name:
                    raise InvalidValue(
                        f"it cannot be ordered, as {parent.ordered_name!r} above it is. That job "
                        "comes first in the order but runs last, so they could wait for each "
                        "other for ever. Give one of them ordered=False"
                    )
            except (InvalidType, InvalidValue) as error:
                raise type(error)(f"in the flow's job {new.name!r:.80}: {error}") from None
            yield parent.position
            if children:
                seen[id(new)] = new
                ordered_name = run.name if run.ordered else parent.ordered_name
                expiry = run.expires, run.expires_at
                this = _Parent(len(batch.data), run.queue_name, batch.group, ordered_name, *expiry)
                todo.append((children, this))


def _add_flow(root: NewJob, meta: Mapping[str, str]) -> Op[Job[Any]]:
    batch = JobEncoder({}, meta)
    parents = list(_walk_flow(batch, [root], _Parent()))
    [(reply,)] = yield Statement(load_sql("enqueue/add_flow"), {"chunks": batch.encode()})
    jobs = _as_added("", batch, reply)
    families: dict[int, list[Job[Any]]] = {}
    for job, position in zip(jobs, parents, strict=True):
        if position is not None:
            above = jobs[position - 1]
            above.state, above.children = "waiting-children", families.setdefault(position, [])
            families[position].append(job)
            job.parent_id = above.id
    return jobs[0]


def _children_of(new: NewJob, batch: JobEncoder) -> Iterable[NewJob]:
    """False if there are none. Of an iterator, it reads only the first."""
    _check_iterable("children", new.children)
    if not is_stream(new.children):
        return new.children
    batch.has_stream = True
    rest = iter(new.children)
    first = list(islice(rest, 1))
    return first and chain(first, rest)


def _place(new: NewJob, parent: _Parent, is_parent: bool) -> dict[str, Any]:
    queue_name = parent.queue_name if new.queue_name is None else new.queue_name
    if queue_name is None:
        raise InvalidValue("the root of a flow needs a queue_name")
    if new.on_child_failure not in ("fail", "ignore"):
        raise InvalidValue(
            f"on_child_failure must be 'fail' or 'ignore', not {new.on_child_failure!r}"
        )
    rule = new.on_child_failure if new._result_goes_to is None else f"pass {new._result_goes_to}"
    expiry = {"expires": parent.expires, "expires_at": parent.expires_at}
    return {option: value for option, value in expiry.items() if value} | {
        "queue_name": _checks.name("queue_name", queue_name),
        "parent": parent.position,
        "group": parent.group,
        "on_child_failure": rule if is_parent else None,
    }
