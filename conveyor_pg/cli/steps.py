"""Sending a signal to a job, and showing its steps."""

import json
import sys
from collections.abc import Iterator

import click

from conveyor_pg import Queue, SignalResult, Step, Store
from conveyor_pg.cli.app import Exit, json_option, main, with_store
from conveyor_pg.cli.job_file import parse_json
from conveyor_pg.cli.output import cell, print_json, say

_FIRST, _LAST = 5, 15
_RESULT_CHARS = 100

_VERDICTS = {
    SignalResult.SENT: (0, "Sent the signal {name} to job {id}."),
    SignalResult.DUPLICATE: (
        Exit.DUPLICATE,
        "Not sent: job {id} already has a signal {name}, and keeps that one.",
    ),
    SignalResult.TIMED_OUT: (
        Exit.TIMED_OUT,
        "Not sent: job {id} has given up waiting for the signal {name}.",
    ),
    SignalResult.FINISHED: (Exit.FAILED, "Not sent: job {id} has finished."),
    SignalResult.MISSING: (
        Exit.NOT_FOUND,
        "Not sent: there is no job {id}; a finished job may have been pruned.",
    ),
}


@main.command()
@click.argument("job_id", type=int)
@click.argument("name")
@click.argument("data", default="null")
@json_option
@with_store
def signal(store: Store, job_id: int, name: str, data: str, as_json: bool) -> None:
    """Send a job the signal NAME, with DATA as JSON. One that comes before the wait is kept.

    \b
    Exit codes: 0 sent, 1 the job has finished, 4 its wait has timed out,
                6 no such job, 7 it already has a signal of that name.
    """
    value, job = parse_json("DATA", data), store.get_job(job_id)
    result = SignalResult.MISSING
    if job is not None:
        result = Queue(job.queue_name, store=store).signal(job_id, name, value)
    code, words = _VERDICTS[result]
    if as_json:
        print_json({"result": result})
    else:
        say(words.format(id=job_id, name=json.dumps(name, ensure_ascii=False)))
    sys.exit(code)


def describe_steps(steps: list[Step]) -> Iterator[str]:
    """A line for each of the first and the last few."""
    hidden = len(steps) - _FIRST - _LAST
    if hidden <= 1:
        yield from map(_describe, steps)
    else:
        yield from map(_describe, steps[:_FIRST])
        yield f"... and {hidden:,} more, which --json lists ..."
        yield from map(_describe, steps[-_LAST:])


def _describe(step: Step) -> str:
    subject = f"{step.kind} {json.dumps(step.name, ensure_ascii=False)}"
    if step.finished_at is None:
        until = f", until {cell(step.due_at)}" if step.due_at else ""
        return f"{subject} unfinished since {cell(step.created_at)}{until}"
    ending = (
        f"{subject} {'timed out' if step.has_timed_out else 'finished'} at {cell(step.finished_at)}"
    )
    if step.result is None:
        return ending
    result = json.dumps(step.result, ensure_ascii=False)
    cut = f"... ({len(result):,} characters)" if len(result) > _RESULT_CHARS else ""
    return f"{ending}: {result[:_RESULT_CHARS]}{cut}"
