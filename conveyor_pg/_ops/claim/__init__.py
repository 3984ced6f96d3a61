"""Claiming jobs, and the writes that a claim entitles a worker to."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from conveyor_pg._ops import Op, Statement, load_sql, statement
from conveyor_pg._ops.workers import Lease
from conveyor_pg.values.directives import HandlerPause, PauseGroup
from conveyor_pg.values.job import Job, build_job


class Claim(msgspec.Struct, array_like=True, order=True, gc=False):
    """A claimed job, in the field order of the function write_jobs. Claims sort in run order."""

    priority: int
    id: int
    claim: int
    name: str
    attempt: int
    max_attempts: int
    stalls: int
    max_stalls: int
    created_at: datetime
    run_at: datetime
    started_at: datetime
    timeout: float
    parent_id: int
    data: str | None
    details: dict[str, Any] | None = None  # the fields of Job that most jobs do not have
    group: str | None = None
    ordered: bool = False


class Outcome(msgspec.Struct, omit_defaults=True, order=True, gc=False):
    """How a claim ended. With no `error`, a job that goes back keeps its attempt unspent."""

    id: int
    claim: int
    state: Literal["completed", "failed", "delayed", "waiting", "cancelled"]
    result: bytes | None = None
    error: dict[str, Any] | None = None
    delay: float | None = None  # None: the job's own backoff
    is_own_fault: bool = False  # The error says nothing of other jobs, so no breaker counts it.
    is_suspended: bool = False  # Its steps say when it must run again.


class Fetched(msgspec.Struct, array_like=True, gc=False):
    """The reply to a fetch. Like a `Claim`, it ignores what a newer schema appends."""

    claims: list[Claim] | None  # None: the database could not tell just now
    unrecorded: list[tuple[int, int, bool]]  # id, claim, and whether the job is still ours
    next_due: float | None  # None: it did not look
    chores_due: bool
    throttled_for: float | None  # until a used-up rate allows more; 0 if a claim is in the way
    ticket_cursor: tuple[float, float] | None = None  # where the line of groups begins
    check_due: float | None = None  # until a group next needs a look
    is_tripping: bool = False  # These failures complete the count of a whole name's breaker.
    has_expired_backlog: bool = False  # Only a fetch from the head can get past it cheaply.


class Turns(msgspec.Struct, gc=False):
    """What a worker knows of its queue's groups, once one of its claims has found tickets."""

    cursor: tuple[float, float] | None = None


class Ask(msgspec.Struct, omit_defaults=True, gc=False):
    """One queue's part in a fetch from several. The schema's fetch_several.sql explains each field."""

    queue: str
    share: int
    has_outcomes: bool = False
    looks: bool = False
    last_priority: int | None = None
    last_id: int | None = None
    runs_groups: bool = False
    ticket_cursor: str | None = None


class Answer(msgspec.Struct, array_like=True, gc=False):
    """The reply to the `Ask` at `place`."""

    place: int
    offered: int
    filled: int
    fetched: Fetched


_encode = msgspec.json.Encoder().encode
_decode_fetched = msgspec.json.Decoder(Fetched, strict=False).decode  # timestamps are epochs
_decode_answers = msgspec.json.Decoder(
    tuple[list[tuple[int, int, bool]], list[Answer]], strict=False
).decode


def _array(numbers: Sequence[float] | None) -> str | None:
    return "{" + _encode(numbers)[1:-1].decode() + "}" if numbers else None


def sort_claims(lease: Lease, claims: list[Claim]) -> None:
    """Puts them in the order that they must start."""
    claims.sort(key=(lambda claim: (claim.priority, -claim.id)) if lease.is_lifo else None)


def _outcome_params(outcomes: list[Outcome]) -> dict[str, str | None]:
    completed = sorted([outcome for outcome in outcomes if outcome.state == "completed"])
    results = returned = None
    if any([outcome.result for outcome in completed]):  # noqa: C419  # a list is faster
        results = f"[{b','.join([outcome.result or b'null' for outcome in completed]).decode()}]"
    if len(completed) < len(outcomes):
        returned = _encode([o for o in outcomes if o.state != "completed"]).decode()
    return {
        "ids": _array([outcome.id for outcome in completed]),
        "claims": _array([outcome.claim for outcome in completed]),
        "results": results,
        "returned": returned,
    }


def fetch_next_jobs(
    lease: Lease,
    outcomes: list[Outcome],
    slots: int,
    cursor: Claim | None,
    skips_last_stalls: bool = False,
    turns: Turns | None = None,
    stride: int = 0,
) -> Op[Fetched]:
    """Records `outcomes` and claims up to `slots` jobs, in one commit.

    `stride` is how far apart the ids of the worker's last jobs were, if it knows. A `cursor` that
    has a group is no place among the jobs that have none, so only its priority is sent.
    """
    params = _outcome_params(outcomes) | {
        "worker": lease.id,
        "queue": lease.queue_name,
        "slots": str(slots),
        "last_priority": cursor and str(cursor.priority),
        "last_id": cursor and (str(cursor.id) if cursor.group is None else "0"),
        "skips_last_stalls": "t" if skips_last_stalls else "f",
        "runs_groups": "f" if turns is None else "t",
        "ticket_cursor": turns and _array(turns.cursor),
        "reach": str(stride * (2 * slots + 8)) if stride and cursor else None,
    }
    [(reply,)] = yield Statement(load_sql("claim/fetch_next_jobs"), params, is_prepared=True)
    fetched = _decode_fetched(reply)
    if fetched.claims:
        sort_claims(lease, fetched.claims)
    return fetched


def ask_for(
    queue: str,
    share: int,
    cursor: Claim | None,
    turns: Turns | None,
    has_outcomes: bool,
    looks: bool,
) -> Ask:
    ask = Ask(queue, share, has_outcomes, looks)
    if cursor is not None:
        ask.last_priority, ask.last_id = cursor.priority, cursor.id if cursor.group is None else 0
    if turns is not None:
        ask.runs_groups, ask.ticket_cursor = True, _array(turns.cursor)
    return ask


def fetch_from_queues(
    lease: Lease,
    outcomes: list[Outcome],
    slots: int,
    asks: list[Ask],
    skips_last_stalls: bool = False,
) -> Op[tuple[list[tuple[int, int, bool]], list[Answer]]]:
    """`fetch_next_jobs` for several queues. Returns the unrecorded outcomes, and the answers."""
    params = _outcome_params(outcomes) | {
        "worker": lease.id,
        "asks": _encode(asks).decode(),
        "slots": str(slots),
        "skips_last_stalls": "t" if skips_last_stalls else "f",
    }
    [(reply,)] = yield Statement(load_sql("claim/fetch_from_queues"), params, is_prepared=True)
    unrecorded, answers = _decode_answers(reply)
    for answer in answers:
        if answer.fetched.claims:
            sort_claims(lease, answer.fetched.claims)
    return unrecorded, answers


def job_from_claim(queue_name: str, c: Claim) -> Job[Any]:
    """Its data is not yet decoded, as only its handler knows the type."""
    details = c.details
    if c.stalls or c.parent_id:
        details = {"stalls": c.stalls, "parent_id": c.parent_id or None} | (details or {})
    job = build_job(
        c.id, queue_name, c.name, None, "active", c.priority, c.attempt, c.max_attempts,
        c.created_at, c.run_at, c.started_at, details,
    )  # fmt: skip
    if details and "expires_at" in details:
        job.expires_at = datetime.fromtimestamp(details["expires_at"], UTC)
    if c.group is not None:
        job.group, job.ordered = c.group, c.ordered
    return job


def save_progress(worker_id: str, updates: Iterable[bytes]) -> Op[set[int]]:
    """Each update is a JSON object. Returns the ids of the jobs that were written."""
    encoded = f"[{b','.join(updates).decode()}]"
    rows = yield statement("claim/save_progress", worker=worker_id, updates=encoded)
    return {job_id for (job_id,) in rows}


def get_claims(lease: Lease) -> Op[dict[tuple[int, int], bool]]:
    """Each (id, claim) on record for this worker, and whether someone has asked to cancel it."""
    queues = [each.queue_name for each in lease.queues]
    rows = yield statement("claim/get_claims", queues=queues, worker=lease.id)
    return {(job_id, claim): is_cancelled for job_id, claim, is_cancelled in rows}


def check_claims(lease: Lease, ids: Sequence[int]) -> Op[dict[tuple[int, int], bool]]:
    """The part of `get_claims` that is about these jobs, at a cost that other workers do not add to."""
    if not ids:
        return {}
    rows = yield statement("claim/check_claims", ids=_array(list(ids)), worker=lease.id)
    return {(job_id, claim): is_cancelled for job_id, claim, is_cancelled in rows}


def pause_from_handlers(
    worker_id: str, requests: Sequence[tuple[Claim, HandlerPause]]
) -> Op[set[int]]:
    """Takes requests of one kind. Returns the ids of the jobs whose pause may end too soon."""
    encoded = _encode(
        [
            {"id": c.id, "claim": c.claim, "seconds": p.seconds, "reason": p.reason}
            for c, p in requests
        ]
    )
    rows = yield statement(
        "claim/pause_from_handler",
        worker=worker_id,
        requests=encoded.decode(),
        is_for_group=isinstance(requests[0][1], PauseGroup),
    )
    return {job_id for (job_id,) in rows}
