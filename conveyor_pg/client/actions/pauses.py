"""Pausing and resuming jobs and workers."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from conveyor_pg import _checks
from conveyor_pg._display import exact_span, quoted, span, utc
from conveyor_pg._ops import limits, pauses
from conveyor_pg.client.actions import Action, Reply, counted
from conveyor_pg.client.actions.mistakes import missing_units, unknown_names
from conveyor_pg.client.queue import Queue
from conveyor_pg.client.store import Store
from conveyor_pg.errors import NotFound
from conveyor_pg.values.pauses import Pause, Resumed, this_user
from conveyor_pg.values.status import WorkerInfo
from conveyor_pg.values.target import Target

_MOST_NAMED = 10
_MAX_REASON_BYTES = 4096


def find_canaries(store: Store, of_pauses: Sequence[Pause]) -> list[dict[str, list[int]]]:
    """For each pause, the ids of the jobs that were let past it, by what has become of them."""
    return store._database.run(limits.get_canaries(of_pauses))


def _overlapping(store: Store, target: Target) -> list[Pause]:
    found = store.get_pauses(target.queue_name, group=target.group, limit=_MOST_NAMED)
    return [pause for pause in found if Target.of(pause).overlaps(target)]


def find_holds(store: Store, target: Target) -> list[Pause]:
    """The pauses that each hold every job of the target."""
    found = store._database.run(pauses.get_pauses(target))
    return [pause for pause in found if Target.of(pause).covers(target)]


def _is_at(pause: Pause, target: Target, hold: str | None) -> bool:
    return Target.of(pause) == target and hold in (None, pause.hold)


def _until(end: datetime | None) -> str:
    if end is None:
        return "until it is resumed"
    return f"until {utc(end)} (in {span(end - datetime.now(UTC))})"


def _length(what: str, duration: str | float | None) -> timedelta | None:
    seconds = _checks.optional_seconds(what, duration, at_least=0.001)
    return None if seconds is None else timedelta(seconds=seconds)


def _with_both_authors(standing: Pause, actor: str, reason: str | None) -> str | None:
    """A pause bears the name of whoever made it, so anyone else's reason is signed, and added."""
    theirs = standing.reason or ""
    if reason is None or (actor == standing.paused_by and " adds: " not in theirs):
        return reason
    if reason == theirs or (added := f"{actor} adds: {reason}") in theirs:
        return None
    room = max(0, _MAX_REASON_BYTES - len(added.encode(errors="replace")) - 1)
    return f"{theirs.encode()[:room].decode(errors='ignore')}\n{added}".lstrip()


def _describe_reach(store: Store, target: Target) -> str:
    """How many jobs a pause would reach. The backlog is not counted by group."""
    if target.group is not None:
        return "Running jobs finish, and no other starts."
    backlog = store.get_status(target.queue_name, groups=0, exact=False).backlog
    rows = [row for row in backlog if target.job_name in (None, row.name)]
    about = "about " if any(row.estimated for row in rows) else ""
    waiting = counted(sum(row.runnable + row.held for row in rows), "waiting job")
    running = counted(sum(row.running for row in rows), "running job")
    return f"It holds {about}{waiting} and any that come, and lets {running} finish."


def pause(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    group: str | None = None,
    reason: str | None = None,
    duration: str | float | None = None,
    hold: str = "default",
    dry_run: bool = False,
) -> Reply:
    target = Target.parse_explicit(queue_name, job_name, group)
    length = _length("duration", duration)
    what = f"{target} under hold {quoted(_checks.name('hold', hold))}"
    warnings = missing_units(duration=duration)
    ends = [None if length is None else datetime.now(UTC) + length]
    for standing in _overlapping(store, target):
        if _is_at(standing, target, hold):
            why = f": {quoted(standing.reason)}" if standing.reason else ""
            warnings += (
                f"It was paused already, by {quoted(standing.paused_by)}, "
                f"{_until(standing.expires_at)}{why}. Pauses under one hold merge, and the later "
                "end stands. For a pause of your own, use another hold.",
            )
            reason = _with_both_authors(standing, actor or this_user(), reason)
            ends.append(standing.expires_at)
    if dry_run:
        end = None if None in ends else max(filter(None, ends))
        message = f"This pauses {what}, {_until(end)}. {_describe_reach(store, target)}"
        return Reply(message, None, warnings + unknown_names(store, target))
    made = store.pause_job_name(
        queue_name, job_name, group=group, reason=reason, duration=duration, hold=hold, actor=actor
    )
    return Reply(f"Paused {what}, {_until(made.expires_at)}.", made, warnings)


def resume(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    job_name: str | None = None,
    group: str | None = None,
    reason: str | None = None,
    ramp: str | float | None = None,
    hold: str = "default",
    force: bool = False,
    dry_run: bool = False,
) -> Reply:
    target = Target.parse_explicit(queue_name, job_name, group)
    standing = _overlapping(store, target)
    ours = [pause for pause in standing if _is_at(pause, target, None if force else hold)]
    resumed = Resumed(ours, [pause for pause in standing if pause not in ours])
    # A second click must not go on to lift the hold of a failed ordered job, as the default hold can.
    if not dry_run and (ours or group is None):
        resumed = store.resume_job_name(
            queue_name,
            job_name,
            group=group,
            reason=reason,
            hold=hold,
            force=force,
            ramp=ramp,
            actor=actor,
        )
    return describe_resume(target, None if force else hold, ramp, resumed, dry_run=dry_run)


def describe_resume(
    target: Target,
    hold: str | None,
    ramp: str | float | None,
    resumed: Resumed,
    dry_run: bool = False,
) -> Reply:
    """Says what a resume lifted, and what still holds the jobs. `hold` is None if it was forced."""
    length, remaining = _length("ramp", ramp), resumed.remaining
    is_held = any(Target.of(pause).covers(target) for pause in remaining)
    said = [f"{'This lifts' if dry_run else 'Lifted'}: {pause}." for pause in resumed.lifted]
    if not said:
        under = "" if hold is None else f" under hold {quoted(hold)}"
        said.append(
            f"Nothing {'to lift' if dry_run else 'lifted'}: there is no pause of {target}{under}."
        )
    if is_held:
        said.append("None of these jobs can start yet.")
    elif not remaining:
        said.append(f"Nothing {'else ' if dry_run else ''}holds these jobs.")
    if resumed.lifted and length:
        when = ", once nothing holds them" if is_held else ""
        said.append(f"They will ramp up over {exact_span(length)}{when}.")
    warnings = [f"Still paused: {pause}." for pause in remaining[:_MOST_NAMED]]
    if remaining[_MOST_NAMED:] or sum(p.group is not None for p in remaining) >= _MOST_NAMED:
        warnings.append(f"Only the first {_MOST_NAMED} of the pauses that remain are named.")
    if any(pause.paused_by == "order" for pause in resumed.lifted):
        warnings.append(
            "The group goes on without its failed ordered job. To keep the order, retry that job."
        )
    return Reply(" ".join(said), resumed, (*warnings, *missing_units(ramp=ramp)))


def canary(
    store: Store,
    actor: str | None,
    *,
    queue_name: str,
    count: int,
    job_name: str | None = None,
    group: str | None = None,
    dry_run: bool = False,
) -> Reply:
    queue, target = Queue(queue_name, store=store), Target.parse(queue_name, job_name, group)
    if dry_run:
        holding = find_holds(store, target)
        if len(holding) != 1:
            problem = f"A canary gets past exactly one pause, and {target} has {len(holding)}."
            return Reply(problem, None, tuple(f"Held: {p}." for p in holding[:_MOST_NAMED]))
        if holding[0].paused_by == "order":
            return Reply("A canary cannot pass a failed ordered job. Retry that job instead.")
        most = counted(_checks.integer("count", count, 1, 1000))
        return Reply(
            f"This lets up to {most} past hold {quoted(holding[0].hold)}, once each. The pause stays."
        )
    ids = [str(each) for each in queue.canary(count, job_name, group=group, actor=actor)]
    if not ids:
        return Reply("Let none through.", ids, ("No waiting job is held by this pause alone.",))
    whose = "" if group is None else f" for group {quoted(group)}"
    listed = " ".join(ids[:50]) + (" and more" if ids[50:] else "")
    message = f"Let {len(ids):,} of {count:,} through{whose}: {listed}. The pause stays."
    if any(not worker.paused for worker in store.get_workers(queue_name)):
        return Reply(message, ids)
    return Reply(message, ids, ("No worker of this queue is taking jobs, so none has started.",))


def _find_worker(store: Store, id: str) -> WorkerInfo:
    for worker in store.get_workers():
        if worker.id == id:
            return worker
    raise NotFound(f"no live worker has the id {id!r}: see `conveyor-pg workers`")


def _describe_worker(worker: WorkerInfo) -> str:
    queues = ", ".join(map(quoted, worker.queue_names))
    return f"Worker {worker.id} of {'queues' if worker.queue_names[1:] else 'queue'} {queues}"


def _describe_state(worker: WorkerInfo) -> str:
    state = "paused" if worker.paused else "taking jobs"
    return f"{_describe_worker(worker)} is {state}; {worker.running} running."


def pause_worker(
    store: Store, actor: str | None, *, id: str, reason: str | None = None, dry_run: bool = False
) -> Reply:
    worker = _find_worker(store, id)
    already = (
        (f"It was paused already, by {quoted(worker.paused_by)}.",) if worker.paused_by else ()
    )
    if dry_run:
        running = counted(worker.running, "running job")
        effect = f"will finish {running}, and take no more until it is resumed or restarted"
        return Reply(f"{_describe_worker(worker)} {effect}.", None, already)
    worker = store.pause_worker(id, reason=reason, actor=actor)
    return Reply(_describe_state(worker), worker, already)


def resume_worker(
    store: Store, actor: str | None, *, id: str, reason: str | None = None, dry_run: bool = False
) -> Reply:
    if not dry_run:
        worker = store.resume_worker(id, reason=reason, actor=actor)
        return Reply(_describe_state(worker), worker)
    if (worker := _find_worker(store, id)).paused_locally:
        return Reply(
            f"{_describe_worker(worker)} will stay paused, as its own process has paused it too."
        )
    return Reply(f"{_describe_worker(worker)} will take jobs again.")


ACTIONS: list[Action] = [pause, resume, canary, pause_worker, resume_worker]
