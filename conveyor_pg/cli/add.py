"""Adding jobs, one or a file of them."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, TextIO

import click
from rich.progress import track

from conveyor_pg import InvalidType, InvalidValue, NewJob, Queue, Store
from conveyor_pg.cli.app import json_option, main, with_store
from conveyor_pg.cli.output import console, print_json, say

_NOT_OPTIONS = {"queue_name", "children", "on_child_failure"}


@main.command()
@click.argument("queue")
@click.argument("name", required=False)
@click.argument("data", default="null")
@click.option("--file", type=click.File(encoding="utf-8-sig"), help="JSON Lines, or - for stdin.")
@click.option("--priority", type=int, help="Lower runs first.")
@click.option("--delay", metavar="5m", help="Wait this long before starting.")
@click.option("--max-attempts", type=int, help="Tries in all.")
@click.option("--timeout", metavar="30s", help="The longest that one attempt may run.")
@click.option(
    "--dedup-key", metavar="KEY", help="Add nothing while an unfinished job has this key."
)
@json_option
@with_store
def add(
    store: Store,
    queue: str,
    name: str | None,
    data: str,
    file: TextIO | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Add a job called NAME to QUEUE, with DATA as JSON; or every job in a file, or none.

    \b
    Each line of the file is an object with a name, and perhaps data and options:
      {"name": "send-email", "data": {"to": "ada@example.com"}, "delay": "5m"}
    """
    if (name is None) == (file is None):
        raise click.UsageError("give either NAME or --file")
    target = Queue(queue, store=store, **options)
    if file is not None:
        return _add_file(target, file, as_json)
    try:
        payload = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise InvalidValue(f"DATA is not JSON: {error}") from None
    job = target.add(name or "", payload)
    if as_json:
        return print_json({field: getattr(job, field) for field in ("id", "state", "is_duplicate")})
    return say(f"{'A duplicate of' if job.is_duplicate else 'Added'} job {job.id}: {job.state}.")


def _add_file(queue: Queue, file: TextIO, as_json: bool) -> None:
    errors, label = console(stderr=True), Path(file.name).name
    try:
        lines = [(n, line) for n, line in enumerate(file, 1) if line.strip()]
    except UnicodeDecodeError as error:
        raise InvalidValue(
            f"{label} is not UTF-8 text: {error.reason}. Nothing was added"
        ) from None
    news: list[NewJob] = []
    try:
        shown = track(lines, "Reading", console=errors, transient=True)
        for _, line in shown if errors.is_terminal else lines:
            news.append(_parse(line))
        with errors.status(f"Adding {len(news):,} jobs"):
            jobs = queue.add_bulk(news)
    except (InvalidType, InvalidValue) as error:
        index = len(news) if error.index is None else error.index
        problem = str(error).removeprefix(f"jobs[{index}]: ")
        raise InvalidValue(
            f"{label}, line {lines[index][0]}: {problem}. Nothing was added"
        ) from None
    duplicates = sum(job.is_duplicate for job in jobs)
    if as_json:
        print_json({"added": len(jobs) - duplicates, "duplicates": duplicates})
    else:
        say(
            f"Added {len(jobs) - duplicates:,} jobs"
            + (f"; {duplicates:,} were duplicates." if duplicates else ".")
        )


def _parse(line: str) -> NewJob:
    try:
        fields = json.loads(line)
    except (ValueError, RecursionError) as error:
        problem = getattr(error, "msg", error)
        raise InvalidValue(
            f"malformed JSON ({problem}); each line must be one whole object"
        ) from None
    if not isinstance(fields, dict) or "name" not in fields:
        raise InvalidValue('each line must be an object with a "name"')
    for field in fields.keys() & _NOT_OPTIONS:
        raise InvalidValue(f"a file cannot set {field!r}")
    if isinstance(fields.get("run_at"), str):
        try:
            fields["run_at"] = datetime.fromisoformat(fields["run_at"])
        except ValueError as error:
            raise InvalidValue(f"run_at: {error}") from None
    new = NewJob(fields.pop("name"), fields.pop("data", None))
    # Data frames export whole numbers as 2.0, so those become integers. add_bulk checks the rest.
    options = {
        key: int(v) if isinstance(v, float) and v.is_integer() else v for key, v in fields.items()
    }
    new.options = options  # type: ignore[assignment]
    return new
