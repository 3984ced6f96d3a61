"""pause and resume."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from conveyor_pg import Pause, Queue, Resumed, RunningJob, ShardError, Shards, Store, WaitTimeout
from conveyor_pg._checks import ALL, optional_seconds
from conveyor_pg.cli.app import Exit, json_option, main, stacked, with_store_or_shards
from conveyor_pg.cli.filters import group_option, name_option
from conveyor_pg.cli.output import cell, console, print_json, say, tell
from conveyor_pg.cli.shards import show_each
from conveyor_pg.client.actions import Reply, pauses, perform, shards
from conveyor_pg.values.target import Target

target_options = stacked(
    click.argument("queue", required=False),
    click.option("--all", "every_queue", is_flag=True, help="Every queue, present or future."),
    click.option("--worker", metavar="ID", help="One worker, until its process ends."),
    name_option,
    group_option,
    click.option("--hold", default="default", help="Pauses under different holds are independent."),
    click.option("--reason", help="Why, for the history."),
    json_option,
)


def _queue_name(queue: str | None, every_queue: bool, worker: str | None) -> str:
    if [queue is not None, every_queue, worker is not None].count(True) != 1:
        raise click.UsageError("give exactly one of QUEUE, --all and --worker")
    if worker is not None:
        context = click.get_current_context()
        for option in context.command.params:
            source = context.get_parameter_source(option.name or "")
            is_for_jobs = option.name not in ("worker", "reason", "as_json", "url", "schema")
            if is_for_jobs and source is click.core.ParameterSource.COMMANDLINE:
                raise click.UsageError(f"{option.opts[0]} does not apply to --worker")
    return ALL if queue is None else queue


def _only(store: Store | Shards) -> Store:
    if isinstance(store, Shards):
        raise click.UsageError("a worker belongs to one database, so give --worker one --url")
    return store


def _how_to_lift(paused: Pause) -> str:
    arguments = click.get_current_context().params
    given = " and ".join(f"--{option}" for option in ("url", "schema") if arguments[option])
    where = f", with the same {given}" if given else ""
    return f"To lift it{where}: {paused.resume_command}"


def _show(reply: Reply, as_json: bool) -> None:
    if as_json:
        print_json(reply.result)
    tell(reply, is_quiet=as_json)


@main.command()
@target_options
@click.option("--for", "duration", metavar="30m", help="Resume by itself after this long.")
@click.option("--wait", is_flag=True, help="Return only when none of these jobs is running.")
@click.option("--timeout", metavar="5m", help="Give up waiting after this long. The pause stays.")
@with_store_or_shards
def pause(
    store: Store | Shards,
    queue: str | None,
    every_queue: bool,
    worker: str | None,
    job_name: str | None,
    group: str | None,
    hold: str,
    reason: str | None,
    as_json: bool,
    duration: str | None,
    wait: bool,
    timeout: str | None,
) -> None:
    """Pause a QUEUE, a job name, a group or a worker. Active jobs finish, and no other starts."""
    queue_name = _queue_name(queue, every_queue, worker)
    if worker is not None:
        return _show(perform(pauses.pause_worker, _only(store), id=worker, reason=reason), as_json)
    if timeout is not None and not wait:
        raise click.UsageError("--timeout needs --wait; for a pause that ends by itself, use --for")
    limit = optional_seconds("--timeout", timeout)
    where = {"queue_name": queue_name, "job_name": job_name, "group": group, "hold": hold}
    if isinstance(store, Shards):
        call = partial(shards.pause, store, None, **where, reason=reason, duration=duration)
        reply, *others = show_each(call, tell, as_json).values()
        if not as_json:
            say(f"All {len(others) + 1} shards are paused.")
    else:
        reply = perform(pauses.pause, store, None, **where, reason=reason, duration=duration)
        _show(reply, as_json)
    if not as_json:
        say(_how_to_lift(reply.result))
    if wait:
        _wait(store, reply.result, limit)
        if not as_json:
            say("Idle: none of these jobs is running.")
    return None


def _wait(store: Store | Shards, paused: Pause, limit: float | None) -> None:
    errors = console(stderr=True)
    counts: list[int] = []

    def show(running: list[RunningJob]) -> None:
        if running and counts[-1:] != [len(running)]:
            counts.append(len(running))
            oldest = running[0]
            line = cell(
                f"Waiting for {len(running):,} of {max(counts):,} running jobs; "
                f"the oldest is job {oldest.id} {oldest.name!r} on worker {oldest.worker_id}"
            )
            spinner.update(line) if errors.is_terminal else errors.print(line)

    wait: Callable[..., None]
    if isinstance(store, Shards):
        wait = partial(store.wait_until_idle, paused.queue_name or ALL)
    elif paused.queue_name is None:
        wait = store.wait_until_idle
    else:
        wait = Queue(paused.queue_name, store=store).wait_until_idle
    try:
        with errors.status("Waiting for running jobs") as spinner:
            wait(paused.job_name, limit, group=paused.group, on_progress=show)
    except (WaitTimeout, ShardError) as error:
        error.add_note("The pause stays in force.")
        raise


@main.command()
@target_options
@click.option("--force", is_flag=True, help="Lift every hold on this target.")
@click.option("--ramp", metavar="5m", help="Start slowly, and reach full speed over this time.")
@with_store_or_shards
def resume(
    store: Store | Shards,
    queue: str | None,
    every_queue: bool,
    worker: str | None,
    job_name: str | None,
    group: str | None,
    hold: str,
    reason: str | None,
    as_json: bool,
    force: bool,
    ramp: str | None,
) -> None:
    """Lift one hold on a QUEUE, a job name, a group or a worker, and say what still holds the jobs."""
    queue_name = _queue_name(queue, every_queue, worker)
    if worker is not None:
        reply = perform(pauses.resume_worker, _only(store), id=worker, reason=reason)
        _show(reply, as_json)
        sys.exit(Exit.STILL_PAUSED if reply.result.paused else 0)

    def show(resumed: Resumed) -> None:
        target = Target.parse(queue, job_name, group)
        reply = pauses.describe_resume(target, None if force else hold, ramp, resumed)
        # What still holds the jobs is the answer itself, so it does not go to stderr.
        for line in (reply.message, *reply.warnings):
            say(line)
        for remaining in resumed.remaining:
            say(_how_to_lift(remaining))

    lift = store.resume if isinstance(store, Shards) else store.resume_job_name
    call: Callable[[], Any] = partial(
        lift, queue_name, job_name, group=group, reason=reason, hold=hold, force=force, ramp=ramp
    )
    if isinstance(store, Shards):
        results = list(show_each(call, show, as_json).values())
    else:
        results = [call()]
        (print_json if as_json else show)(results[0])
    if any(resumed.remaining and not resumed.lifted for resumed in results):
        sys.exit(Exit.STILL_PAUSED)
