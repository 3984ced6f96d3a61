"""Looking at jobs and changing them, and schedules."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import click

from conveyor_pg import JobState, NotFound, Queue, Store
from conveyor_pg._display import printable, span
from conveyor_pg.cli.app import Command, Exit, json_option, main, with_store
from conveyor_pg.cli.output import console, print_json, say, table
from conveyor_pg.client.actions import Action, LeftAlone, perform
from conveyor_pg.client.actions import jobs as one_job
from conveyor_pg.client.actions.jobs import find_job
from conveyor_pg.values.job import FINISHED, STATES, parse_state

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")
name_option = click.option("--job-name", metavar="NAME", help="Only jobs of this name.")


class StateChoice(click.Choice[str]):
    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        return str(parse_state(choice)).lower()


@main.group()
def jobs() -> None:
    """List, show, edit, retry, cancel and remove jobs."""


@jobs.command("list")
@click.argument("queue")
@click.option("--state", type=StateChoice(STATES))
@name_option
@click.option("--limit", default=50, show_default=True)
@click.option("--after", type=int, metavar="ID", help="The last id of the page before.")
@json_option
@with_store
def list_jobs(
    store: Store,
    queue: str,
    state: JobState | None,
    job_name: str | None,
    limit: int,
    after: int | None,
    as_json: bool,
) -> None:
    """List a queue's jobs, newest first."""
    found = store.get_jobs(queue, state, job_name, limit=limit, after=after, brief=not as_json)
    if as_json:
        return print_json([job.as_dict() for job in found])
    rows = (
        (str(job.id), job.name, job.state, f"{job.attempt}/{job.max_attempts}", job.created_at,
         f"{job.errors[-1].type}: {job.errors[-1].message:.60}" if job.errors else None)
        for job in found
    )  # fmt: skip
    return console().print(
        table("", "id, name, state, attempt, created, last error", rows, "No such job.")
    )


def _selection(command: Command) -> Command:
    ids = click.argument("job_ids", type=int, nargs=-1)
    queue = click.option("--queue", help="In place of ids: the matching jobs of this queue.")
    return ids(queue(name_option(yes_option(json_option(with_store(command))))))


def _confirm_and_act(
    verb: str, count: int, detail: str, yes: bool, as_json: bool, act: Callable[[], int]
) -> None:
    """Says how many jobs it will touch, asks, and reports."""
    if count and not yes:
        click.confirm(
            f"{verb} {count:,} {'job' if count == 1 else 'jobs'}{detail}?", abort=True, err=True
        )
    changed = act() if count else 0
    if as_json:
        print_json({"changed": changed})
    else:
        say(f"{verb}: done for {changed:,} of {count:,}.")


def _act_on_ids(
    action: Action, store: Store, job_ids: tuple[int, ...], yes: bool, as_json: bool
) -> None:
    """Says what it would do to each job, asks once, and says what happened to each."""
    chosen = {job_id: find_job(store, job_id).state for job_id in job_ids}

    def apply(job_id: int, dry_run: bool) -> bool:
        # A job that completes while the question is open must not be run again unasked.
        is_again = getattr(action, "func", None) is one_job.retry and chosen[job_id] == "completed"
        extra = {"completed": True} if is_again else {}
        try:
            reply = perform(action, store, None, id=job_id, dry_run=dry_run, **extra)
        except LeftAlone as refusal:
            click.echo(printable(str(refusal)), err=True)
            return False
        if dry_run or not as_json:
            click.echo(printable(reply.message), err=dry_run)
        for warning in reply.warnings:
            click.echo(printable(f"Warning: {warning}"), err=True)
        return True

    able = [job_id for job_id in chosen if yes or apply(job_id, dry_run=True)]
    if able and not yes:
        click.confirm("Go ahead?", abort=True, err=True)
    changed = sum(apply(job_id, dry_run=False) for job_id in able)
    if as_json:
        print_json({"changed": changed})
    if changed < len(chosen):
        sys.exit(Exit.FAILED)


def _by_queue(job_ids: tuple[int, ...], queue: str | None, *filters: object) -> str | None:
    if bool(job_ids) == (queue is not None) or (job_ids and any(f is not None for f in filters)):
        raise click.UsageError("give either job ids, or --queue with its filters")
    return queue


@jobs.command()
@click.option("--afresh", is_flag=True, help="Forget their steps and signals first.")
@_selection
def retry(
    store: Store,
    job_ids: tuple[int, ...],
    queue: str | None,
    job_name: str | None,
    afresh: bool,
    yes: bool,
    as_json: bool,
) -> None:
    """Run finished jobs again: by id, or every failed job of --queue."""
    if (queue := _by_queue(job_ids, queue, job_name)) is None:
        return _act_on_ids(partial(one_job.retry, afresh=afresh), store, job_ids, yes, as_json)
    retry_all = partial(Queue(queue, store=store).retry_jobs, job_name, afresh=afresh)
    count = retry_all(dry_run=True)
    return _confirm_and_act("Retry", count, " that failed", yes, as_json, retry_all)


@jobs.command()
@click.argument("job_ids", type=int, nargs=-1, required=True)
@yes_option
@json_option
@with_store
def cancel(store: Store, job_ids: tuple[int, ...], yes: bool, as_json: bool) -> None:
    """Cancel waiting or running jobs."""
    _act_on_ids(one_job.cancel, store, job_ids, yes, as_json)


@jobs.command()
@click.option(
    "--state", type=StateChoice([*FINISHED, "unstarted"]), help="With --queue: which jobs."
)
@click.option("--older-than", metavar="7d", help="With a finished --state.")
@_selection
def remove(
    store: Store,
    job_ids: tuple[int, ...],
    queue: str | None,
    job_name: str | None,
    state: Any,
    older_than: str | None,
    yes: bool,
    as_json: bool,
) -> None:
    """Delete jobs: by id, or those of --queue in one --state."""
    if (queue := _by_queue(job_ids, queue, job_name, state, older_than)) is None:
        return _act_on_ids(one_job.remove, store, job_ids, yes, as_json)
    if state is None or (state == "unstarted" and older_than):
        raise click.UsageError("--queue needs a --state, and --older-than a finished one")
    chosen = Queue(queue, store=store)

    def run(dry_run: bool = False) -> int:
        if state == "unstarted":
            return chosen.purge(job_name, dry_run=dry_run)
        return chosen.clean(state, job_name, older_than=older_than or 0, dry_run=dry_run)

    return _confirm_and_act(
        "Remove",
        run(dry_run=True),
        f" ({state}), and any below them in a flow",
        yes,
        as_json,
        run,
    )


@main.command()
@click.argument("queue", required=False)
@click.option("--remove", "key", metavar="KEY", help="Remove this schedule of QUEUE.")
@yes_option
@json_option
@with_store
def schedules(store: Store, queue: str | None, key: str | None, yes: bool, as_json: bool) -> None:
    """List schedules, or remove one."""
    if key is not None:
        if queue is None:
            raise click.UsageError("--remove needs a QUEUE")
        if not yes:
            click.confirm(f"Remove the schedule {key!r}?", abort=True, err=True)
        if not Queue(queue, store=store).remove_schedule(key):
            raise NotFound(f"queue {queue!r} has no schedule {key!r}")
    found = store.get_schedules(queue)
    rows = (
        (s.queue_name, s.key, s.name, f"every {span(s.every)}" if s.every else f"{s.cron} ({s.tz})",
         s.runs, s.next_run_at or "ended")
        for s in found
    )  # fmt: skip
    headers = "queue, key, job name, when, runs, next run"
    print_json(found) if as_json else console().print(table("", headers, rows, "No schedules."))
