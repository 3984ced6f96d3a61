"""Loading what does not travel with a claim: large payloads, and a parent's children.

Each statement reads about a page, so that no job keeps a connection from the others for long.
"""

from collections.abc import Callable, Sequence
from itertools import chain, islice
from typing import Any

import msgspec

from conveyor_pg._ops import Op, Statement
from conveyor_pg._ops.claim import Claim
from conveyor_pg._ops.jobs.rows import decode, decode_details, job_from_row, select_jobs
from conveyor_pg.errors import NotFound
from conveyor_pg.values.job import Job, PartialJob

_PAGE_BYTES = 4 * 1024 * 1024
_PAGE_JOBS = 5000
_PAYLOADS = ("data", "result", "errors", "progress", "logs")  # as read_payloads returns them

RunOp = Callable[[Op[None]], None]


class Children:
    """A parent's children. What they were loaded without is read when a handler first uses it."""

    def __init__(self, run: RunOp) -> None:
        self._run = run
        self.loaded: dict[int, Job[Any]] = {}
        self._lacking: dict[str, dict[int, Job[Any]]] = {field: {} for field in _PAYLOADS}

    def add(self, row: Sequence[Any]) -> None:
        job_id, payloads, left_out, columns = _split(row)
        if left_out is None:  # It has been deleted.
            return
        child = job_from_row(columns, payloads)
        if left_out:
            child = PartialJob.without(child, left_out, self._read)
        for field in left_out:
            self._lacking[field][job_id] = child
        self.loaded[job_id] = child

    def _read(self, job_id: int, field: str) -> None:
        self._run(self._read_page(job_id, field))

    def _read_page(self, wanted_id: int, field: str) -> Op[None]:
        """Siblings fill the page, since a handler that reads one child usually reads them all."""
        lacking = self._lacking[field]
        ids = list(dict.fromkeys([wanted_id, *islice(lacking, _PAGE_JOBS)]))
        for row in (yield _select_children(ids, [field])):
            job_id, payloads, left_out, _ = _split(row)
            if left_out is None and job_id == wanted_id:
                raise NotFound(f"job {job_id} has been deleted, so its {field} cannot be read")
            if left_out is not None and (child := lacking.get(job_id)) is not None:
                value = decode_details({field: payloads[field]})[field]
                setattr(child, field, decode(value) if field == "data" else value)
            lacking.pop(job_id, None)


class Load(msgspec.Struct, eq=False):
    """The loading of one claimed job. If the job has been deleted, its claim's `data` stays None."""

    claim: Claim
    job: Job[Any]
    children: Children
    unread: dict[int, None] | None = None
    """The children still to be read, in order. None until the job's own row has been."""

    @property
    def is_done(self) -> bool:
        return self.unread == {}


def load_payloads(loads: list[Load]) -> Op[None]:
    """Reads one page of the jobs' own rows, with the children of those that have few."""
    by_id = {load.claim.id: load for load in loads}
    rows = yield select_jobs("claim/get_payloads", ids=list(by_id), page=_PAGE_BYTES)
    for owner, child_ids, *row in sorted(rows, key=lambda row: row[0] != row[2]):
        load = by_id[owner]
        if row[0] != owner:
            _add_child(load, row)
            continue
        _, payloads, _, _ = _split(row)
        details = decode_details(payloads)
        load.claim.data, load.unread = details["data"], dict.fromkeys(child_ids or ())
        load.job.errors, load.job.progress = details["errors"], details["progress"]


def load_children(loads: list[Load]) -> Op[None]:
    """Reads one page of children, for the parents that lack the fewest."""
    loads = sorted(loads, key=lambda load: len(load.unread or ()))
    owners = chain.from_iterable(((each, load) for each in load.unread or ()) for load in loads)
    by_child = dict(islice(owners, _PAGE_JOBS))
    # Near a limit on memory this raises MemoryError, where the JSON decoder could crash instead.
    bytes(8 * _PAGE_BYTES)
    for row in (yield _select_children(list(by_child), ["result", "errors"])):
        _add_child(by_child[row[0]], row)


def _add_child(load: Load, row: Sequence[Any]) -> None:
    assert load.unread is not None
    load.children.add(row)
    del load.unread[row[0]]


def _select_children(ids: list[int], wanted: list[str]) -> Statement:
    return select_jobs("claim/get_children", ids=ids, wanted=wanted, page=_PAGE_BYTES)


def _split(row: Sequence[Any]) -> tuple[int, dict[str, Any], list[str] | None, Sequence[Any]]:
    end = 1 + len(_PAYLOADS)
    return row[0], dict(zip(_PAYLOADS, row[1:end], strict=True)), row[end], row[end + 1 :]
