"""The report of run times and waits."""

import click

from conveyor_pg import Store
from conveyor_pg._display import HOW_EXACT, short_time
from conveyor_pg.cli.app import json_option, main, with_store
from conveyor_pg.cli.output import cell, console, print_json, say, table


@main.command("run-times")
@click.argument("queue", required=False)
@click.argument("job_name", required=False)
@click.option("--last", default="24h", show_default=True, help="The period, up to 30d.")
@click.option("--limit", default=50, show_default=True, help="How many of the busiest names.")
@json_option
@with_store
def run_times(
    store: Store, queue: str | None, job_name: str | None, last: str, limit: int, as_json: bool
) -> None:
    """Show how long each name's jobs ran and waited."""
    found = store.get_run_times(queue, job_name, last=last, limit=limit)
    if as_json:
        print_json(found)
        return
    rows = (
        (r.queue_name, r.name, r.completed, r.failed,
         *(time and short_time(time, r.is_sampled)
           for time in (r.run_median, r.run_p95, r.wait_median, r.wait_p95)))
        for r in found
    )  # fmt: skip
    headers = "queue, job name, completed, failed, run median, run p95, wait median, wait p95"
    console().print(table("", headers, rows, "No job finished in that period."))
    if found:
        names = f"{len(found):,} of {found[0].total_names:,}"
        say(f"Names listed: {names}. Jobs that finished since {cell(found[0].since)}. {HOW_EXACT}")
