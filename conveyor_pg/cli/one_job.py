"""Showing one job, and editing it."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

import click

from conveyor_pg import InvalidValue, Job, JobAttempt, Queue, Store
from conveyor_pg._display import span
from conveyor_pg.cli.app import json_option, with_store
from conveyor_pg.cli.jobs import jobs
from conveyor_pg.cli.output import cell, print_json, say, tell
from conveyor_pg.cli.steps import describe_steps
from conveyor_pg.client.actions import editing, perform
from conveyor_pg.client.actions.jobs import find_job
from conveyor_pg.values.steps import NO_TIMEOUT

_IF_SET = ("meta", "ordered")  # These fields are left out when they are empty or false.


@jobs.command()
@click.argument("job_id", type=int)
@json_option
@with_store
def show(store: Store, job_id: int, as_json: bool) -> None:
    """Show one job in full, with each attempt, and its steps in brief."""
    job = find_job(store, job_id)
    fields, steps = job.as_dict(), Queue(job.queue_name, store=store).get_steps(job_id)
    if as_json:
        return print_json(fields | ({"steps": steps} if steps else {}))
    if job.run_at == NO_TIMEOUT:
        fields["run_at"] = "when a signal comes" if job.state == "delayed" else None
    if fields.pop("cancel_requested") and job.state == "active":
        fields["state"] = "active, and asked to stop"
    for key, value in fields.items():
        if key not in ("errors", "logs") and value is not None and (value or key not in _IF_SET):
            is_json = key in ("data", "result", "progress", "meta") or isinstance(value, int)
            say(f"{key:14}{json.dumps(value, ensure_ascii=False) if is_json else cell(value)}")
    for line in describe_steps(steps):
        say(f"{'step':14}{line}")
    for label, line in _describe_attempts(job):
        say(f"{label:14}{line}")
    return None


def _describe_attempts(job: Job[Any]) -> Iterator[tuple[str, str]]:
    attempts = job.attempts
    are_lines_marked = sum(len(each.logs) for each in attempts) == len(job.logs)
    yield from (("log", line) for line in job.logs if not are_lines_marked)
    for attempt in attempts:
        if attempt.started_at is not None:
            yield f"attempt {attempt.number}", _describe_run(attempt)
        yield from (("log", line) for line in attempt.logs if are_lines_marked)
        if (error := attempt.error) is not None:
            number = "" if error.attempt is None else f"attempt {error.attempt} "
            yield "error", f"{number}at {cell(error.at)}: {error.type}: {error.message}"
            if error is job.errors[-1]:
                yield from (("", line) for line in (error.traceback or "").splitlines())


def _describe_run(attempt: JobAttempt) -> str:
    text = f"started at {cell(attempt.started_at)}"
    if attempt.worker_id is not None:
        text += f" on {attempt.worker_id}"
    if attempt.started_at and attempt.finished_at:
        text += f", and ended after {span(attempt.finished_at - attempt.started_at)}"
    return text


@jobs.command()
@click.argument("job_id", type=int)
@click.option("--data", "data_json", metavar="JSON", help="The whole new payload.")
@click.option("--data-file", type=click.File(encoding="utf-8-sig"), help="The same; - is stdin.")
@click.option("--priority", type=int, help="Lower runs first.")
@click.option("--delay", metavar="5m", help="Make it due this long from now; 0 is now.")
@click.option("--expires", metavar="10m", help="Make it expire this long from now, or never.")
@click.option("--max-attempts", type=int, help="Tries in all.")
@click.option("--timeout", metavar="30s", help="The longest that one attempt may run.")
@click.option("--dry-run", is_flag=True, help="Only say what would change.")
@json_option
@with_store
def update(
    store: Store, job_id: int, data_file: TextIO | None, as_json: bool, **changes: Any
) -> None:
    """Edit a job that is not running. A finished one stays so until `jobs retry`."""
    if data_file is None and all(v is None for key, v in changes.items() if key != "dry_run"):
        raise click.UsageError("give something to change, such as --data or --delay")
    if data_file is not None:
        if changes["data_json"] is not None:
            raise click.UsageError("give --data or --data-file, not both")
        try:
            changes["data_json"] = data_file.read()
        except UnicodeDecodeError as error:
            raise InvalidValue(f"--data-file is not UTF-8 text: {error.reason}") from None
    reply = perform(editing.edit, store, id=job_id, **changes)
    if as_json:
        return print_json({"message": reply.message, "warnings": reply.warnings})
    return tell(reply)
