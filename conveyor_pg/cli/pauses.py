"""pause and resume."""

import sys
from collections.abc import Callable

import click

from conveyor_pg import Pause, Queue, RunningJob, Store, WaitTimeout
from conveyor_pg._checks import ALL, optional_seconds
from conveyor_pg.cli.app import Command, Exit, json_option, main, with_store
from conveyor_pg.cli.output import cell, console, print_json, say, tell
from conveyor_pg.client.actions import Reply, pauses, perform
from conveyor_pg.values.target import Target


def target_options(command: Command) -> Command:
    decorators: list[Callable[[Command], Command]] = [
        click.argument("queue", required=False),
        click.option("--all", "every_queue", is_flag=True, help="Every queue, present or future."),
        click.option("--worker", metavar="ID", help="One worker, until its process ends."),
        click.option("--job-name", metavar="NAME", help="Only jobs of this name."),
        click.option("--group", metavar="GROUP", help="Only jobs of this group."),
        click.option(
            "--hold", default="default", help="Pauses under different holds are independent."
        ),
        click.option("--reason", help="Why, for the history."),
        json_option,
    ]
    for decorator in reversed(decorators):
        command = decorator(command)
    return command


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


def _show(reply: Reply, as_json: bool) -> None:
    if as_json:
        print_json(reply.result)
    tell(reply, is_quiet=as_json)


@main.command()
@target_options
@click.option("--for", "duration", metavar="30m", help="Resume by itself after this long.")
@click.option("--wait", is_flag=True, help="Return only when none of these jobs is running.")
@click.option("--timeout", metavar="5m", help="Give up waiting after this long. The pause stays.")
@with_store
def pause(
    store: Store,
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
        return _show(perform(pauses.pause_worker, store, id=worker, reason=reason), as_json)
    if timeout is not None and not wait:
        raise click.UsageError("--timeout needs --wait; for a pause that ends by itself, use --for")
    limit = optional_seconds("--timeout", timeout)
    where = {"queue_name": queue_name, "job_name": job_name, "group": group, "hold": hold}
    reply = perform(pauses.pause, store, None, **where, reason=reason, duration=duration)
    _show(reply, as_json)
    paused = reply.result
    if not as_json:
        say(f"To lift it: {paused.resume_command}")
    if wait:
        _wait(store if paused.queue_name is None else Queue(queue_name, store=store), paused, limit)
        if not as_json:
            say("Idle: none of these jobs is running.")
    return None


def _wait(scope: Store | Queue, paused: Pause, limit: float | None) -> None:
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

    try:
        with errors.status("Waiting for running jobs") as spinner:
            scope.wait_until_idle(paused.job_name, limit, group=paused.group, on_progress=show)
    except WaitTimeout as error:
        error.add_note("The pause stays in force.")
        raise


@main.command()
@target_options
@click.option("--force", is_flag=True, help="Lift every hold on this target.")
@click.option("--ramp", metavar="5m", help="Start slowly, and reach full speed over this time.")
@with_store
def resume(
    store: Store,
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
        reply = perform(pauses.resume_worker, store, id=worker, reason=reason)
        _show(reply, as_json)
        sys.exit(Exit.STILL_PAUSED if reply.result.paused else 0)
    resumed = store.resume_job_name(
        queue_name, job_name, group=group, reason=reason, hold=hold, force=force, ramp=ramp
    )
    if as_json:
        print_json(resumed)
    else:
        target = Target.parse(queue, job_name, group)
        reply = pauses.describe_resume(target, None if force else hold, ramp, resumed)
        for line in (
            reply.message,
            *reply.warnings,
        ):  # What still holds the jobs is the answer itself.
            say(line)
        for remaining in resumed.remaining:
            say(f"To lift it: {remaining.resume_command}")
    if resumed.remaining and not resumed.lifted:
        sys.exit(Exit.STILL_PAUSED)
