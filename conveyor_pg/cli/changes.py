"""Retrying, cancelling, promoting and removing jobs: by their ids, or by a filter."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import click
from rich.progress import BarColumn, Progress, TaskProgressColumn

from conveyor_pg import BulkCount, Store
from conveyor_pg._checks import ALL, seconds
from conveyor_pg._display import printable
from conveyor_pg.cli.app import Command, Exit, json_option, stacked, with_store
from conveyor_pg.cli.filters import filter_options
from conveyor_pg.cli.jobs import jobs, yes_option
from conveyor_pg.cli.output import console, print_json, warn
from conveyor_pg.client.actions import Action, LeftAlone, Reply, bulk, counted, perform
from conveyor_pg.client.actions import jobs as one_job
from conveyor_pg.client.actions.jobs import find_job
from conveyor_pg.client.filters import Selection
from conveyor_pg.client.listing import newest_id
from conveyor_pg.values.search import UNSTARTED


class _Flags(NamedTuple):
    """Whether a change is previewed, confirmed and made, and how it is reported."""

    yes: bool
    dry_run: bool
    as_json: bool

    @property
    def looks_first(self) -> bool:
        return self.dry_run or not self.yes

    def tell(self, reply: Reply, is_preview: bool) -> None:
        is_answer = self.dry_run or not is_preview
        if not (is_answer and self.as_json):
            click.echo(printable(reply.message), err=not is_answer)
        warn(reply)

    def confirm(self) -> None:
        if not self.yes:
            click.confirm("Go ahead?", abort=True, err=True)

    def conclude(self, count: int) -> None:
        if self.as_json:
            print_json({"would_change" if self.dry_run else "changed": int(count)})


def _change_command(states: tuple[str, ...]) -> Callable[[Command], Command]:
    return stacked(
        click.argument("job_ids", type=int, nargs=-1),
        click.option("--queue", help="In place of ids: the matching jobs of this queue."),
        click.option("--all-queues", is_flag=True, help="The matching jobs of every queue."),
        filter_options(states),
        click.option("--dry-run", is_flag=True, help="Only say what it would touch."),
        yes_option,
        json_option,
        with_store,
    )


def _change(
    one: Action,
    many: bulk.BulkAction,
    call: Callable[..., BulkCount],
    store: Store,
    states: tuple[str, ...],
    *,
    job_ids: tuple[int, ...],
    queue: str | None,
    all_queues: bool,
    fields: dict[str, Any],
    **flags: bool,
) -> None:
    """Applies `one` to each id, or `call` to a filter. `states` are the filter's if it names none."""
    if [bool(job_ids), queue is not None, all_queues].count(True) != 1 or (job_ids and fields):
        raise click.UsageError("give either job ids, or --queue or --all-queues with any filters")
    if job_ids:
        return _act_on_ids(one, store, job_ids, _Flags(**flags))
    chosen = Selection.parse({"queue_name": queue, "state": states, **fields})
    return _act_on_matches(many, call, store, chosen, _Flags(**flags))


def _act_on_ids(action: Action, store: Store, job_ids: tuple[int, ...], flags: _Flags) -> None:
    """Says what it would do to each job, asks once, and says what happened to each."""
    chosen = {job_id: find_job(store, job_id, brief=True).state for job_id in job_ids}

    def apply(job_id: int, dry_run: bool) -> bool:
        # A job that completes while the question is open must not be run again unasked.
        is_again = getattr(action, "func", None) is one_job.retry and chosen[job_id] == "completed"
        extra = {"completed": True} if is_again else {}
        try:
            flags.tell(perform(action, store, None, id=job_id, dry_run=dry_run, **extra), dry_run)
        except LeftAlone as refusal:
            click.echo(printable(str(refusal)), err=True)
            return False
        return True

    able = [job_id for job_id in chosen if not flags.looks_first or apply(job_id, dry_run=True)]
    if able and not flags.dry_run:
        flags.confirm()
        able = [job_id for job_id in able if apply(job_id, dry_run=False)]
    flags.conclude(len(able))
    if len(able) < len(chosen):
        sys.exit(Exit.FAILED)


def _act_on_matches(
    action: bulk.BulkAction,
    call: Callable[..., BulkCount],
    store: Store,
    chosen: Selection,
    flags: _Flags,
) -> None:
    """Jobs that are added while the question is open are left alone."""
    arguments = chosen.arguments | {"queue_name": chosen.queue_name or ALL}
    through = newest_id(store)

    def apply(dry_run: bool) -> int:
        count = _with_progress(
            "Counted" if dry_run else action.did,
            partial(call, **arguments, through=through, dry_run=dry_run),
        )
        flags.tell(action.describe(chosen, bulk.Tally.of_whole(count), dry_run), dry_run)
        return count

    count = apply(dry_run=True) if flags.looks_first else None
    if count != 0 and not flags.dry_run:
        flags.confirm()
        count = apply(dry_run=False)
    flags.conclude(count or 0)


def _with_progress(did: str, call: Callable[..., BulkCount]) -> BulkCount:
    terminal = console(stderr=True)
    columns = "{task.description}", BarColumn(), TaskProgressColumn()
    bar = Progress(*columns, console=terminal, transient=True, disable=not terminal.is_terminal)
    task = bar.add_task("Searching", total=1)

    def on_progress(count: int, share_done: float) -> None:
        bar.update(task, completed=share_done, description=f"{did} {counted(count)}")

    try:
        with bar:
            return call(on_progress=on_progress)
    except KeyboardInterrupt:
        click.echo(f"{bar.tasks[0].description} or more when it was interrupted.", err=True)
        raise


@jobs.command()
@click.option("--afresh", is_flag=True, help="Forget their steps and signals first.")
@_change_command(bulk.RETRY.states)
def retry(store: Store, afresh: bool, **arguments: Any) -> None:
    """Run finished jobs again: by id, or the failed ones that match."""
    one, call = partial(one_job.retry, afresh=afresh), partial(store.retry_jobs, afresh=afresh)
    _change(one, bulk.RETRY_AFRESH if afresh else bulk.RETRY, call, store, ("failed",), **arguments)


@jobs.command()
@_change_command(bulk.CANCEL.states)
def cancel(store: Store, **arguments: Any) -> None:
    """Cancel waiting or running jobs: by id, or those that match."""
    _change(one_job.cancel, bulk.CANCEL, store.cancel_jobs, store, bulk.CANCEL.states, **arguments)


@jobs.command()
@_change_command(bulk.PROMOTE.states)
def promote(store: Store, **arguments: Any) -> None:
    """Make delayed jobs due now: by id, or those that match."""
    _change(one_job.promote, bulk.PROMOTE, store.promote_jobs, store, ("delayed",), **arguments)


@jobs.command()
@click.option("--older-than", metavar="7d", help="With a finished --state.")
@_change_command((*bulk.REMOVE.states, "unstarted"))
def remove(store: Store, older_than: str | None, fields: dict[str, Any], **arguments: Any) -> None:
    """Delete jobs: by id, or those that match and are in a --state."""
    states = fields.get("state", ())
    action = bulk.PURGE if "unstarted" in states else bulk.removal_of(fields)
    if not (states or arguments["job_ids"]):
        raise click.UsageError("give either job ids, or a queue and a --state")
    if older_than is not None:
        if action is not bulk.CLEAN or "until" in fields:
            raise click.UsageError("--older-than needs a finished --state, and no --until")
        is_bare = older_than.replace(".", "").strip().isdigit()
        fields["until"] = seconds("--older-than", older_than) if is_bare else older_than

    def purge(state: object, **rest: Any) -> BulkCount:
        return store.purge(**rest)

    call = getattr(store, action.method)
    if action is bulk.PURGE:
        if len(set(states)) > 1:
            raise click.UsageError("--state unstarted cannot go with another")
        call, fields["state"] = purge, UNSTARTED
    _change(one_job.remove, action, call, store, (), fields=fields, **arguments)
