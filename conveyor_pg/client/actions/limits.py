"""Limits, breakers and schedules. The result of a dry run is the settings that stand, as they are typed."""

from datetime import timedelta

from msgspec import UNSET, UnsetType

from conveyor_pg import _checks
from conveyor_pg._checks import ALL
from conveyor_pg._display import exact_span, quoted
from conveyor_pg.client.actions import Action, Reply, counted
from conveyor_pg.client.actions.mistakes import missing_units, unknown_names
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.store import Store
from conveyor_pg.errors import InvalidValue, NotFound
from conveyor_pg.values.status import Breaker, GroupLimit, Limit
from conveyor_pg.values.target import Target


def _limit_target(queue_name: str, job_name: str | None, group: str | None) -> Target:
    """The group "__all__" stands for the default of each group."""
    if job_name is not None and group is not None:
        raise InvalidValue("a limit is on a job name or on a group, not on both")
    if group == ALL:
        return Target.parse(queue_name)._replace(group=ALL)
    return Target.parse(queue_name, job_name, group)


def _find_limit(queue: Queue, target: Target) -> Limit | GroupLimit | None:
    if target.group is None:
        return next((each for each in queue.get_limits() if Target.of(each) == target), None)
    return next((g for g in queue.get_group_limits() if (g.group or ALL) == target.group), None)


def _allowance(concurrency: int | None, rate: str | None) -> str:
    return " and ".join(filter(None, [f"{concurrency:,} at once" if concurrency else None, rate]))


def _describe_default(queue: Queue, target: Target) -> str:
    """A sentence on the default for each group, if the target is one group and there is a default."""
    if target.group in (None, ALL) or not (
        default := _find_limit(queue, target._replace(group=ALL))
    ):
        return ""
    allowance = _allowance(default.concurrency, default.rate)
    return f" Where it has no setting of its own, that of each group applies: {allowance}."


def set_limit(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    group: str | None = None,
    concurrency: int | UnsetType | None = UNSET,
    rate: str | UnsetType | None = UNSET,
    dry_run: bool = False,
) -> Reply:
    queue, target = Queue(queue_name, store=store), _limit_target(queue_name, job_name, group)
    fallback = _describe_default(queue, target)
    limit: Limit | GroupLimit
    if dry_run:
        limit = _find_limit(queue, target) or Limit(queue_name, job_name, None, None)
        before = _allowance(limit.concurrency, limit.rate)
        after = _allowance(
            limit.concurrency if concurrency is UNSET else concurrency,
            limit.rate if rate is UNSET else rate,
        )
        own = " of its own" if fallback else ""
        message = (
            f"The limit on {target} is {before}."
            if before
            else f"There is no limit{own} on {target}."
        )
        if after != before:
            message += (
                f" This makes it {after}, on all workers together."
                if after
                else " This removes it."
            )
        standing = {"concurrency": limit.concurrency, "rate": limit.rate}
        return Reply(message + fallback, standing, unknown_names(store, target))
    if group is None:
        limit = queue.set_limit(job_name, concurrency=concurrency, rate=rate, actor=actor)
    else:
        limit = queue.set_group_limit(group, concurrency=concurrency, rate=rate, actor=actor)
    if now := _allowance(limit.concurrency, limit.rate):
        return Reply(f"Limited {target} to {now}.{fallback}", limit)
    return Reply(f"Removed the limit on {target}. Any other limit on these jobs stays.", limit)


def clear_limit(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    group: str | None = None,
    dry_run: bool = False,
) -> Reply:
    queue, target = Queue(queue_name, store=store), _limit_target(queue_name, job_name, group)
    others = "Any other limit on these jobs stays."
    if dry_run:
        if limit := _find_limit(queue, target):
            allowance = _allowance(limit.concurrency, limit.rate)
            return Reply(f"This removes the limit of {allowance} on {target}. {others}")
    elif (
        queue.clear_limit(job_name, actor=actor)
        if group is None
        else queue.clear_group_limit(group, actor=actor)
    ):
        return Reply(f"Removed the limit on {target}. {others}")
    raise NotFound("there is no such limit")


def _find_breaker(queue: Queue, job_name: str) -> Breaker | None:
    return next(
        (b for b in queue.get_breakers() if (b.job_name, b.group) == (job_name, None)), None
    )


def breaker_settings(breaker: Breaker) -> dict[str, str]:
    """Its settings as they would be typed into a form."""
    return {
        "failures": str(breaker.failures),
        "within": exact_span(breaker.within),
        "cooldown": exact_span(breaker.cooldown),
        "ramp": exact_span(breaker.ramp),
        "per_group": str(breaker.per_group).lower(),
    }


def _as_setting(what: str, value: str | float | None) -> str:
    if value is None:
        return "0s" if what == "ramp" else "the default"
    if what in ("failures", "per_group"):
        return str(value).lower()
    return exact_span(timedelta(seconds=_checks.seconds(what, value)))


def set_breaker(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str,
    failures: int | UnsetType | None = UNSET,
    within: str | float | UnsetType | None = UNSET,
    cooldown: str | float | UnsetType | None = UNSET,
    ramp: str | float | UnsetType | None = UNSET,
    per_group: bool | UnsetType = UNSET,
    dry_run: bool = False,
) -> Reply:
    queue, target = Queue(queue_name, store=store), Target.parse(queue_name, job_name)
    warnings = missing_units(window=within, cooldown=cooldown, ramp=ramp)
    if not dry_run:
        queue.set_breaker(
            job_name, failures, within, cooldown, ramp=ramp, per_group=per_group, actor=actor
        )
    breaker = _find_breaker(queue, job_name)
    standing = breaker_settings(breaker) if breaker else {}
    message = f"There is no breaker on {target}."
    if breaker:
        then = f", then ramps up over {standing['ramp']}" if breaker.ramp else ""
        message = (
            f"The breaker on {target} pauses {'a group' if breaker.per_group else 'the name'} after "
            f"{counted(breaker.failures, 'failure')} in {standing['within']}, and tries one job after "
            f"{standing['cooldown']}{then}."
        )
    if not dry_run:
        return Reply(message, None, warnings)
    given = {
        "failures": failures,
        "within": within,
        "cooldown": cooldown,
        "ramp": ramp,
        "per_group": per_group,
    }
    typed = {what: _as_setting(what, value) for what, value in given.items() if value is not UNSET}
    changes = ", ".join(
        f"{what.replace('_', ' ')} to {text}"
        for what, text in typed.items()
        if text != standing.get(what)
    )
    if not breaker:
        message += (
            f" This adds one{changes and ', and sets '}{changes}. What is blank gets its default."
        )
    elif changes:
        message += f" This changes {changes}, and nothing else."
    return Reply(message, standing, warnings + unknown_names(store, target))


def clear_breaker(
    store: Store, actor: str | None, *, queue_name: str, job_name: str, dry_run: bool = False
) -> Reply:
    queue = Queue(queue_name, store=store)
    breaker = _find_breaker(queue, job_name)
    if breaker is None or not (dry_run or queue.clear_breaker(job_name, actor=actor)):
        raise NotFound("there is no such breaker")
    message = f"{'This removes' if dry_run else 'Removed'} the breaker on {Target.of(breaker)}."
    if pauses := (breaker.state != "closed") + breaker.open_groups:
        return Reply(
            message, None, (f"That lifts {counted(pauses, 'pause')} of its own, with no ramp.",)
        )
    return Reply(message)


def remove_schedule(
    store: Store, actor: str | None, *, queue_name: str, key: str, dry_run: bool = False
) -> Reply:
    queue = Queue(queue_name, store=store)
    schedule = next((each for each in store.get_schedules(queue_name) if each.key == key), None)
    if schedule is None or not (dry_run or queue.remove_schedule(key)):
        raise NotFound("there is no such schedule")
    return Reply(
        f"{'This removes' if dry_run else 'Removed'} the schedule {quoted(key)} of "
        f"{Target.of_job(schedule)}. "
        "Jobs that it has added stay, and code that declares it will add it again."
    )


ACTIONS: list[Action] = [set_limit, clear_limit, set_breaker, clear_breaker, remove_schedule]
