"""Limits, canaries and breakers. The database enforces all of them."""

from msgspec import UNSET, UnsetType

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement
from conveyor_pg._ops.pauses import who_and_why
from conveyor_pg.values.options import Duration
from conveyor_pg.values.status import Breaker, Limit, Ramp
from conveyor_pg.values.target import Target, from_row


def set_limit(
    target: Target,
    concurrency: int | UnsetType | None,
    rate: str | UnsetType | None,
    actor: str | None,
) -> Op[Limit]:
    # A new limit replaces both parts of the old, so a part that was left out is cleared.
    concurrency = None if concurrency is UNSET else concurrency
    rate = None if rate is UNSET else rate
    [row] = yield statement(
        "limits/set_limit",
        **target.params,
        **who_and_why(actor, None),
        concurrency=None
        if concurrency is None
        else _checks.integer("concurrency", concurrency, 1, 10**9),
        rate=None if rate is None else _checks.text("rate", rate, 100).strip().lower(),
    )
    return from_row(Limit, row)


def clear_limit(target: Target, actor: str | None) -> Op[bool]:
    rows = yield statement("limits/clear_limit", **target.params, **who_and_why(actor, None))
    return bool(rows)


def get_limits(target: Target) -> Op[list[Limit]]:
    rows = yield statement("limits/get_limits", **target.params)
    return [from_row(Limit, row) for row in rows]


def get_ramps(target: Target) -> Op[list[Ramp]]:
    rows = yield statement("limits/get_ramps", **target.params)
    return [from_row(Ramp, row) for row in rows]


def canary(target: Target, count: int, actor: str | None) -> Op[list[int]]:
    rows = yield statement(
        "limits/canary",
        **target.params,
        **who_and_why(actor, None),
        count=_checks.integer("count", count, 1, 1000),
    )
    return [job_id for (job_id,) in rows]


def set_breaker(
    queue_name: str,
    job_name: str,
    failures: int | None,
    within: Duration | None,
    cooldown: Duration | None,
    ramp: Duration | None,
    actor: str | None,
) -> Op[None]:
    """None means that a setting was left out. `conveyor.set_breaker` has the defaults."""
    yield statement(
        "limits/set_breaker",
        **who_and_why(actor, None),
        queue=queue_name,
        name=_checks.name("job_name", job_name),
        failures=None if failures is None else _checks.integer("failures", failures, 1, 100_000),
        within=_checks.optional_seconds("within", within, at_least=0.001),
        cooldown=_checks.optional_seconds("cooldown", cooldown, at_least=0.01),
        ramp=_checks.optional_seconds("ramp", ramp),
    )


def clear_breaker(queue_name: str, job_name: str, actor: str | None) -> Op[bool]:
    name = _checks.name("job_name", job_name)
    [(existed,)] = yield statement(
        "limits/clear_breaker", queue=queue_name, name=name, **who_and_why(actor, None)
    )
    return bool(existed)


def get_breakers(target: Target) -> Op[list[Breaker]]:
    rows = yield statement("limits/get_breakers", **target.params)
    return [Breaker(*row) for row in rows]


def tend_breakers(queue_name: str) -> Op[bool]:
    """Moves each of the queue's breakers on to its next state, and returns whether any changed."""
    return (yield statement("limits/tend_breakers", queue=queue_name)) == [(True,)]
