"""Durable steps: what a handler asks of its worker, what the worker writes, and signals."""

import msgspec

from conveyor_pg import _checks, _payloads
from conveyor_pg._ops import Op, Statement, load_sql, statement
from conveyor_pg._payloads.round_trip import write_instance
from conveyor_pg.errors import InvalidValue
from conveyor_pg.values.steps import SignalResult, StepKind

_NOTHING = msgspec.Raw()


class Request(msgspec.Struct, omit_defaults=True, gc=False):
    """With no `kind`, it only asks whether the job may go on."""

    kind: StepKind | None = None
    name: str | None = None
    result: msgspec.Raw = _NOTHING  # For children, the jobs to add.
    seconds: float | None = None  # until a sleep ends, or a wait times out
    writes: bool = False  # It may store a step, so the job must be marked as having some.
    loads: bool = False  # The reply must have all of the job's steps.
    pausable: bool = False  # The reply must say whether a pause covers the job.
    # The worker fills these in.
    place: int = 0  # among the requests of one call
    id: int = 0
    claim: int = 0


class Stored(msgspec.Struct, array_like=True, gc=False):
    """A step, as the database has it."""

    place: int  # of the request that it answers
    kind: str
    name: str
    result: msgspec.Raw
    is_finished: bool = True
    has_timed_out: bool = False
    child_ids: list[int] | None = None  # Its result is then the ids of those that did not complete.


class Reply(msgspec.Struct, omit_defaults=True, gc=False):
    """A worker's answer to a `Request`."""

    steps: list[Stored] | None = None
    must_yield: bool = False  # No further step may begin.
    is_lost: bool = False  # The attempt is over, and the request may not have been carried out.
    error: str | None = None
    # With `loads`, what a write in the handler's own transaction needs.
    claim: int = 0
    schema: str = ""


class Exchanged(msgspec.Struct, gc=False):
    """See the function exchange_steps."""

    lost: set[int]
    busy: set[int]
    held: set[int]
    steps: list[Stored]


encode = msgspec.json.Encoder().encode
decode_request = msgspec.json.Decoder(Request).decode
decode_reply = msgspec.json.Decoder(Reply).decode
_decode_exchanged = msgspec.json.Decoder(Exchanged).decode

LOST = encode(Reply(is_lost=True))


def exchange_steps(worker_id: str, requests: list[Request]) -> Op[Exchanged]:
    params = {"worker": worker_id, "requests": encode(requests).decode()}
    [(reply,)] = yield Statement(load_sql("steps/exchange_steps"), params, is_prepared=True)
    return _decode_exchanged(reply)


def get_transaction_id() -> Op[str]:
    """Of the caller's transaction. In autocommit, each statement would have its own."""
    [(first,)] = yield statement("steps/get_transaction_id")
    [(second,)] = yield statement("steps/get_transaction_id")
    if first != second:
        raise InvalidValue(
            "connection is in autocommit, so a step's writes would commit without the step. "
            "Run the step inside a transaction"
        )
    return str(first)


def save_step(job_id: int, claim: int, name: str, result: bytes, began_in: str) -> Op[None]:
    text = result.decode()
    yield statement(
        "steps/save_step", id=job_id, claim=claim, name=name, result=text, began_in=began_in
    )


def signal(queue_name: str, job_id: int, name: str, data: object) -> Op[SignalResult]:
    [(result,)] = yield statement(
        "steps/signal",
        id=_checks.job_id(job_id),
        name=_checks.name("the signal's name", name),
        data=_payloads.encode("data", data, write_instance).decode(),
        queue=queue_name,
    )
    return SignalResult(result)
