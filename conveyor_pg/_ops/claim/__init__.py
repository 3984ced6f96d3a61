"""A worker's operations: the claim, leases, rescue and retention."""

from datetime import datetime
from typing import Any, Literal, NamedTuple

import msgspec

from conveyor_pg._ops import Op, Statement, load_sql, statement
from conveyor_pg._ops.jobs import decode, get_children
from conveyor_pg.values.job import JobError

UPKEEP_BATCH = 1000
PAYLOADS_AT_ONCE = 32  # at most 512 MiB


class Lease(msgspec.Struct):
    """A worker, as the database knows it."""

    id: str
    queue_name: str
    job_names: list[str] | None
    host: str
    pid: int
    concurrency: int
    lease: float
    paused_locally: bool = False


class Claim(msgspec.Struct, array_like=True, order=True, gc=False):
    """A claimed job, in the field order of the function claim_jobs. Claims sort in run order."""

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
    extras: dict[str, Any] | None = None  # fields of Job that most jobs do not have


class Outcome(msgspec.Struct, omit_defaults=True, order=True, gc=False):
    """How a claim ended. With no `error`, a job that goes back keeps its attempt unspent."""

    id: int
    claim: int
    state: Literal["completed", "failed", "delayed", "waiting", "cancelled"]
    result: bytes | None = None
    error: dict[str, Any] | None = None
    delay: float | None = None  # None: the job's own backoff


class Fetched(NamedTuple):
    claims: list[Claim] | None  # None: the database could not tell just now
    unrecorded: list[tuple[int, int, bool]]  # id, claim, and whether the job is still ours
    next_due: float | None  # None: it did not look
    chores_due: bool
    throttled_for: float | None  # until a rate that is used up allows more


_encode = msgspec.json.Encoder().encode
_decode_fetched = msgspec.json.Decoder(Fetched, strict=False).decode  # timestamps are epochs


def _array(numbers: list[int]) -> str | None:
    return "{" + _encode(numbers)[1:-1].decode() + "}" if numbers else None


def fetch_next_jobs(
    lease: Lease, outcomes: list[Outcome], slots: int, cursor: Claim | None
) -> Op[Fetched]:
    """Records `outcomes` and claims up to `slots` jobs, in one commit."""
    completed = sorted([outcome for outcome in outcomes if outcome.state == "completed"])
    results = returned = None
    if any([outcome.result for outcome in completed]):  # noqa: C419  # a list is faster
        results = f"[{b','.join([outcome.result or b'null' for outcome in completed]).decode()}]"
    if len(completed) < len(outcomes):
        returned = _encode([o for o in outcomes if o.state != "completed"]).decode()
    params = {
        "worker": lease.id,
        "queue": lease.queue_name,
        "slots": str(slots),
        "last_priority": cursor and str(cursor.priority),
        "last_id": cursor and str(cursor.id),
        "ids": _array([outcome.id for outcome in completed]),
        "claims": _array([outcome.claim for outcome in completed]),
        "results": results,
        "returned": returned,
    }
    [(reply,)] = yield Statement(load_sql("claim/fetch_next_jobs"), params, is_prepared=True)
    fetched = _decode_fetched(reply)
    if fetched.claims:
        fetched.claims.sort()
    return fetched


def load_payloads(claims: list[Claim]) -> Op[None]:
    """Fills in what did not travel with the claims. A deleted job's `data` stays None."""
    for start in range(0, len(claims), PAYLOADS_AT_ONCE):
        by_id = {claim.id: claim for claim in claims[start : start + PAYLOADS_AT_ONCE]}
        for job_id, data, errors, progress, is_parent in (
            yield statement("claim/get_payloads", ids=list(by_id))
        ):
            claim = by_id[job_id]
            claim.data = data
            claim.extras = (claim.extras or {}) | {
                "stalls": claim.stalls,
                "errors": decode(errors, list[JobError], []),
                "progress": decode(progress),
                "children": (yield from get_children(job_id)) if is_parent else (),
            }


def get_claims(lease: Lease) -> Op[dict[tuple[int, int], bool]]:
    """Each (id, claim) on record for this worker, and whether someone has asked to cancel it."""
    rows = yield statement("claim/get_claims", queue=lease.queue_name, worker=lease.id)
    return {(job_id, claim): is_cancelled for job_id, claim, is_cancelled in rows}


def pause_from_handler(lease: Lease, claim: Claim, seconds: float, reason: str | None) -> Op[bool]:
    """False if someone else is writing that pause just now."""
    rows = yield statement(
        "claim/pause_from_handler",
        worker=lease.id,
        id=claim.id,
        claim=claim.claim,
        seconds=seconds,
        reason=reason,
    )
    return rows == [(True,)]


def renew_leases(leases: list[Lease]) -> Op[None]:
    yield statement("workers/renew_leases", leases=_encode(leases).decode())


def retire_worker(lease: Lease) -> Op[None]:
    yield statement("workers/retire_worker", worker=lease.id)


def forget_dead_workers() -> Op[None]:
    yield statement("workers/forget_dead_workers")


def rescue_jobs(queue_name: str, observed: float) -> Op[list[int]]:
    rows = yield statement(
        "workers/rescue_jobs", queue=queue_name, observed=observed, batch=UPKEEP_BATCH
    )
    return [job_id for (job_id,) in rows]


def prune_jobs(queue_name: str, state: str, seconds: float) -> Op[int]:
    [(count,)] = yield statement(
        "workers/prune_jobs", queue=queue_name, state=state, seconds=seconds, batch=UPKEEP_BATCH
    )
    return int(count)
