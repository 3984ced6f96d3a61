"""Finding jobs: lists, counts and failures by cause. Also schedules."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, BinaryIO

import click

from conveyor_pg import Failure, Job, NotFound, Queue, SearchTimeout, Store
from conveyor_pg._display import exact_span, printable
from conveyor_pg.cli.app import Exit, json_option, main, stacked, with_store
from conveyor_pg.cli.filters import filter_options
from conveyor_pg.cli.output import console, print_json, say, table
from conveyor_pg.client.export import Format, export_jobs
from conveyor_pg.client.filters import Selection
from conveyor_pg.client.listing import read_all

yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


@main.group()
def jobs() -> None:
    """List, count, export, show, edit, retry, cancel, promote and remove jobs."""


_search_options = stacked(
    click.argument("queue", required=False),
    click.option("--after", type=int, metavar="ID", help="Go on with the jobs below this id."),
    click.option("--timeout", metavar="10s", help="How long to search for."),
    json_option,
    with_store,
)


def _print_search(
    search: Callable[..., Any],
    paging: dict[str, Any],
    as_json: bool,
    show: Callable[[Any, bool], object],
) -> None:
    """Runs a search and prints it. `show` gets what was found, and whether the search finished.

    The JSON of an unfinished search has another shape, so that no script takes it for the whole.
    """
    try:
        found = search(**{key: value for key, value in paging.items() if value is not None})
    except SearchTimeout as stop:
        if as_json:
            part = _plain(stop.found)
            print_json({"found": part, "after": stop.after, "share_done": stop.share_done})
        else:
            show(stop.found, False)
        click.echo(f"Incomplete: {stop}. To go on, add --after {stop.after}", err=True)
        sys.exit(Exit.TIMED_OUT)
    print_json(_plain(found)) if as_json else show(found, True)


def _plain(found: Any) -> Any:
    if not isinstance(found, list):
        return found
    return [each.as_dict() if isinstance(each, Job) else each for each in found]


@jobs.command("list")
@filter_options()
@click.option("--limit", default=50, show_default=True)
@_search_options
def list_jobs(
    store: Store, queue: str | None, fields: dict[str, Any], as_json: bool, **paging: Any
) -> None:
    """List the matching jobs of QUEUE or of every queue, newest first."""

    def show(found: list[Job[Any]], is_whole: bool) -> None:
        rows = (
            (str(job.id), None if queue == job.queue_name else job.queue_name, job.name, job.group,
             job.state, f"{job.attempt}/{job.max_attempts}", job.created_at,
             f"{job.errors[-1].type}: {job.errors[-1].message:.60}" if job.errors else None)
            for job in found
        )  # fmt: skip
        headers = "id, queue, name, group, state, attempt, created, last error"
        console().print(table("", headers, rows, "No such job." if is_whole else "None so far."))

    chosen = Selection.parse({"queue_name": queue, **fields}).arguments
    _print_search(partial(store.get_jobs, **chosen, brief=not as_json), paging, as_json, show)


@jobs.command()
@filter_options()
@_search_options
def count(
    store: Store, queue: str | None, fields: dict[str, Any], as_json: bool, **paging: Any
) -> None:
    """Count the matching jobs of QUEUE or of every queue."""

    def show(found: int, is_whole: bool) -> None:
        say(str(found) if is_whole else f"at least {found}")

    chosen = Selection.parse({"queue_name": queue, **fields}).arguments
    _print_search(partial(store.count_jobs, **chosen), paging, as_json, show)


@jobs.command()
@filter_options()
@click.argument("queue", required=False)
@click.option(
    "--format", type=click.Choice(["jsonl", "csv"]), help="By default, as --output ends, or jsonl."
)
@click.option(
    "--output", "-o", type=click.File("wb"), default="-", help="In place of standard output."
)
@with_store
def export(
    store: Store, queue: str | None, fields: dict[str, Any], format: Format | None, output: BinaryIO
) -> None:
    """Write every matching job of QUEUE, or of every queue, oldest first."""
    format = format or (
        "csv" if str(getattr(output, "name", "")).lower().endswith(".csv") else "jsonl"
    )
    found = read_all(store, Selection.parse({"queue_name": queue, **fields}))
    for chunk in export_jobs(found, format):
        if output.isatty():
            chunk = printable(
                chunk.decode("utf-8-sig").replace("\r\n", "\n"), keep_lines=True
            ).encode()
        output.write(chunk)


@main.command()
@filter_options(states=())
@_search_options
def failures(
    store: Store, queue: str | None, fields: dict[str, Any], as_json: bool, **paging: Any
) -> None:
    """Group the failed jobs of QUEUE, or of every queue, by name and type of error."""

    def show(found: list[Failure], is_whole: bool) -> None:
        rows = (
            (f.count, f.queue_name, f.job_name, f.error, f.first_at, f.last_at,
             f"job {f.example_id}: {f.example_message:.80}".removesuffix(": "))
            for f in found
        )  # fmt: skip
        headers = f"{'jobs' if is_whole else 'at least'}, queue, name, error, first, last, example"
        console().print(table("", headers, rows, "No failed jobs." if is_whole else "None so far."))

    chosen = Selection.parse({"queue_name": queue, **fields})
    search = partial(store.get_failures, queue, chosen.job_name, **chosen.where)
    _print_search(search, paging, as_json, show)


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
        (s.queue_name, s.key, s.name, f"every {exact_span(s.every)}" if s.every else f"{s.cron} ({s.tz})",
         s.runs, s.next_run_at or "ended")
        for s in found
    )  # fmt: skip
    headers = "queue, key, job name, when, runs, next run"
    print_json(found) if as_json else console().print(table("", headers, rows, "No schedules."))
