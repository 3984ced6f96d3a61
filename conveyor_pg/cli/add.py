"""Adding jobs, one or a file of them."""

from pathlib import Path
from typing import Any, TextIO

import click

from conveyor_pg import InvalidType, InvalidValue, Queue, Store, _checks
from conveyor_pg._payloads.text import parse_json
from conveyor_pg.cli.app import json_option, main, with_store
from conveyor_pg.cli.job_file import JobFile
from conveyor_pg.cli.output import console, print_json, say
from conveyor_pg.client.actions import counted


@main.command()
@click.argument("queue")
@click.argument("name", required=False)
@click.argument("data", default="null")
@click.option(
    "--file", type=click.File(encoding="utf-8-sig"), help="JSON Lines or an array; - is stdin."
)
@click.option("--priority", type=int, help="Lower runs first.")
@click.option("--delay", metavar="5m", help="Wait this long before starting.")
@click.option("--expires", metavar="10m", help="Never start it once this long has passed.")
@click.option("--expires-at", metavar="TIME", help="The same, as an ISO time with its zone.")
@click.option("--max-attempts", type=int, help="Tries in all.")
@click.option("--timeout", metavar="30s", help="The longest that one attempt may run.")
@click.option("--group", metavar="GROUP", help="The tenant or other group that it belongs to.")
@click.option("--ordered", is_flag=True, help="Wait for the group's earlier ordered jobs.")
@click.option("--skip-failed", is_flag=True, help="If it fails for good, let its group go on.")
@click.option(
    "--dedup-key", metavar="KEY", help="Add nothing while an unfinished job has this key."
)
@click.option(
    "--dedup-scope",
    type=click.Choice(["name", "queue"]),
    help="Compare the key with jobs of this name, as by default, or of the whole queue.",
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
    Each line of the file, or each item of its array, is an object with a name, and perhaps data and options:
      {"name": "send-email", "data": {"to": "ada@example.com"}, "delay": "5m"}
    """
    if (name is None) == (file is None):
        raise click.UsageError("give either NAME or --file")
    if options["expires_at"] is not None:
        options["expires_at"] = _checks.parse_moment("--expires-at", options["expires_at"])
    target = Queue(queue, store=store, **options)
    if file is not None:
        return _add_file(target, file, as_json)
    job = target.add(name or "", parse_json("DATA", data))
    if as_json:
        return print_json({field: getattr(job, field) for field in ("id", "state", "is_duplicate")})
    return say(f"{'A duplicate of' if job.is_duplicate else 'Added'} job {job.id}: {job.state}.")


def _add_file(queue: Queue, file: TextIO, as_json: bool) -> None:
    source, label = JobFile(file), Path(file.name).name
    try:
        with console(stderr=True).status("Adding jobs"):
            jobs = queue.add_bulk(source)
    except UnicodeDecodeError as error:
        raise InvalidValue(
            f"{label} is not UTF-8 text: {error.reason}. Nothing was added"
        ) from None
    except (InvalidType, InvalidValue) as error:
        problem = str(error).removeprefix(f"jobs[{error.index}]: ")
        index = len(source.lines) - 1 if error.index is None else error.index
        place = f"line {source.lines[index]}" + (f", item {index + 1}" if source.is_array else "")
        raise InvalidValue(f"{label}, {place}: {problem}. Nothing was added") from None
    duplicates = sum(job.is_duplicate for job in jobs)
    if as_json:
        print_json({"added": len(jobs) - duplicates, "duplicates": duplicates})
    else:
        skipped = f", and skipped {counted(duplicates, 'duplicate')}" if duplicates else ""
        say(f"Added {counted(len(jobs) - duplicates)}{skipped}.")
