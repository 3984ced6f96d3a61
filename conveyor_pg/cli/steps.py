"""Sending a signal to a job, and showing its steps."""

import json
import sys
from collections.abc import Iterator

import click

from conveyor_pg import Queue, SignalResult, Step, Store
from conveyor_pg._display import quoted
from conveyor_pg._payloads.text import parse_json
from conveyor_pg.cli.app import Exit, json_option, main, with_store
from conveyor_pg.cli.output import cell, print_json, say
from conveyor_pg.client.actions.jobs import SIGNAL_VERDICTS

_FIRST, _LAST = 5, 15
_RESULT_CHARS = 100

_EXIT_FOR = {
    SignalResult.SENT: 0,
    SignalResult.DUPLICATE: Exit.DUPLICATE,
    SignalResult.TIMED_OUT: Exit.TIMED_OUT,
    SignalResult.FINISHED: Exit.FAILED,
    SignalResult.MISSING: Exit.NOT_FOUND,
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
    if as_json:
        print_json({"result": result})
    else:
        say(SIGNAL_VERDICTS[result].format(id=job_id, name=quoted(name)))
    sys.exit(_EXIT_FOR[result])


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
