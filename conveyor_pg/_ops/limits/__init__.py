"""Limits, canaries and breakers. The database enforces all of them."""

from collections.abc import Sequence

from msgspec import UNSET, UnsetType

from conveyor_pg import _checks
from conveyor_pg._ops import Op, statement
from conveyor_pg._ops.pauses import who_and_why
from conveyor_pg.values.options import Duration
from conveyor_pg.values.pauses import Pause
from conveyor_pg.values.status import Breaker, GroupLimit, Limit, Ramp
from conveyor_pg.values.target import Target, from_row

# What `conveyor.set_limit` and `conveyor.set_breaker` take for a setting that is left out.
_SAME_NUMBER, _SAME_RATE = -(2**31), "(unchanged)"


def _count(what: str, value: int | UnsetType | None, highest: int) -> int | None:
    if value is UNSET:
        return _SAME_NUMBER
    return None if value is None else _checks.integer(what, value, 1, highest)


def _seconds(what: str, value: Duration | UnsetType | None, at_least: float) -> float | None:
    return _SAME_NUMBER if value is UNSET else _checks.optional_seconds(what, value, at_least)


def _limit_params(
    concurrency: int | UnsetType | None, rate: str | UnsetType | None, actor: str | None
) -> dict[str, object]:
    if rate is not None:
        rate = _SAME_RATE if rate is UNSET else _checks.text("rate", rate, 100)
    count = _count("concurrency", concurrency, 10**9)
    return {"concurrency": count, "rate": rate, **who_and_why(actor, None)}


def set_limit(
    target: Target,
    concurrency: int | UnsetType | None,
    rate: str | UnsetType | None,
    actor: str | None,
) -> Op[Limit]:
    params = _limit_params(concurrency, rate, actor)
    [row] = yield statement("limits/set_limit", **target.params, **params)
    return from_row(Limit, row)


def clear_limit(target: Target, actor: str | None) -> Op[bool]:
    rows = yield statement("limits/clear_limit", **target.params, **who_and_why(actor, None))
    return bool(rows)


def get_limits(target: Target) -> Op[list[Limit]]:
    rows = yield statement("limits/get_limits", **target.params)
    return [from_row(Limit, row) for row in rows]


def set_group_limit(
    queue_name: str,
    group: str | None,
    concurrency: int | UnsetType | None,
    rate: str | UnsetType | None,
    actor: str | None,
) -> Op[GroupLimit]:
    group, params = _checks.target("group", group), _limit_params(concurrency, rate, actor)
    [row] = yield statement("limits/set_group_limit", queue=queue_name, group=group, **params)
    return GroupLimit(*row)


def clear_group_limit(queue_name: str, group: str | None, actor: str | None) -> Op[bool]:
    group, params = _checks.target("group", group), who_and_why(actor, None)
    rows = yield statement("limits/clear_group_limit", queue=queue_name, group=group, **params)
    return bool(rows)


def get_group_limits(target: Target, limit: int | None = None) -> Op[list[GroupLimit]]:
    rows = yield statement("limits/get_group_limits", **target.params, limit=limit)
    return [GroupLimit(*row) for row in rows]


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


def get_canaries(pauses: Sequence[Pause]) -> Op[list[dict[str, list[int]]]]:
    """For each pause, the ids of the jobs that were let past it, by what has become of them."""
    found: list[dict[str, list[int]]] = [{} for _ in pauses]
    if pauses:
        targets = [Target.of(pause).params for pause in pauses]
        columns = {f"{key}s": [each[key] for each in targets] for key in ("queue", "name", "group")}
        rows = yield statement("limits/get_canaries", **columns, holds=[p.hold for p in pauses])
        for place, job_id, outcome in rows:
            found[place - 1].setdefault(outcome, []).append(job_id)
    return found


def set_breaker(
    queue_name: str,
    job_name: str,
    failures: int | UnsetType | None,
    within: Duration | UnsetType | None,
    cooldown: Duration | UnsetType | None,
    ramp: Duration | UnsetType | None,
    per_group: bool | UnsetType,
    actor: str | None,
) -> Op[None]:
    yield statement(
        "limits/set_breaker",
        **who_and_why(actor, None),
        queue=queue_name,
        name=_checks.name("job_name", job_name),
        failures=_count("failures", failures, 100_000),
        within=_seconds("within", within, at_least=0.001),
        cooldown=_seconds("cooldown", cooldown, at_least=0.01),
        ramp=_seconds("ramp", ramp, at_least=0),
        per_group=None if per_group is UNSET else _checks.flag("per_group", per_group),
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
    """Moves a batch of the breakers that need a look on, and returns whether there were any."""
    return (yield statement("limits/tend_breakers", queue=queue_name)) == [(True,)]
