"""The commands that report: status, groups, workers, history and explain."""

import time
from contextlib import suppress
from typing import get_args

import click
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from conveyor_pg import (
    Backlog,
    Breaker,
    DatabaseUnavailable,
    GroupLimit,
    GroupPauseStatus,
    GroupStatus,
    Limit,
    PauseStatus,
    Queue,
    Ramp,
    ShardError,
    Shards,
    Status,
    Store,
    WorkerInfo,
)
from conveyor_pg._checks import ALL
from conveyor_pg._display import exact_span, span, with_spans
from conveyor_pg.cli.app import json_option, main, report, with_store, with_store_or_shards
from conveyor_pg.cli.output import cell, console, name_or_all, print_json, say, table
from conveyor_pg.cli.shards import show_each
from conveyor_pg.values.pauses import OfGroups

SHOWN = 10  # rows of a table that could have one for each group


def _with_the_rest(shown: RenderableType, more: int) -> RenderableType:
    return Group(shown, Text(f"and {more:,} more", style="dim")) if more > 0 else shown


def _ends(p: PauseStatus) -> str:
    return f"in {span(p.expires_at - p.paused_at - p.age)}" if p.expires_at else "on resume"


def _pauses(pauses: list[PauseStatus]) -> RenderableType:
    rows = (
        (name_or_all(p.queue_name), name_or_all(p.job_name), p.hold, p.held, p.running, p.age, _ends(p),
         p.paused_by, p.reason)
        for p in pauses
    )  # fmt: skip
    headers = "queue, job name, hold, held, running, age, ends, by, reason"
    return table("Pauses", headers, rows, "Nothing is paused.")


def _group_pauses(pauses: list[GroupPauseStatus], total: int) -> RenderableType:
    rows = (
        (name_or_all(p.queue_name), p.group, name_or_all(p.job_name), p.hold, p.held, p.running, p.age,
         _ends(p) if p.failed_job_id is None else "on retry, removal or resume", p.paused_by, p.reason)
        for p in pauses
    )  # fmt: skip
    headers = "queue, group, job name, hold, held, running, age, ends, by, reason"
    return _with_the_rest(table("Paused groups", headers, rows, ""), total - len(pauses))


def _groups(groups: list[GroupStatus], most: int) -> RenderableType:
    def state(g: GroupStatus) -> Text | None:
        if g.failed_job_id is not None:
            return Text(f"HELD by failed job {g.failed_job_id}", "bold red")
        return Text("PAUSED", "bold yellow") if g.paused else None

    rows = [
        (g.queue_name, g.group, state(g), g.waiting, g.held, g.delayed, g.running, g.failed,
         g.concurrency, g.rate)
        for g in groups[:most]
    ]  # fmt: skip
    headers = "queue, group, state, waiting, held, delayed, running, failed, concurrency, rate"
    shown = table("Busiest groups", headers, rows, "No group has an unfinished or failed job.")
    total = sum({g.queue_name: g.total_groups for g in groups}.values())
    return _with_the_rest(shown, total - len(rows))


def _backlog(backlog: list[Backlog]) -> RenderableType:
    rows = (
        (b.queue_name, b.name, Text("PAUSED", "bold yellow") if b.paused else None,
         b.runnable, b.held, b.delayed, b.running, b.failed, b.oldest_runnable_age,
         b.abandoned or None, b.due_schedules or None)
        for b in backlog
    )  # fmt: skip
    headers = (
        "queue, job name, state, runnable, held, delayed, running, failed, oldest runnable, "
        "abandoned, due schedules"
    )
    return table("Jobs", headers, rows, "No job is unfinished or failed.")


def _workers(workers: list[WorkerInfo]) -> RenderableType:
    def state(w: WorkerInfo) -> Text:
        who = ["its own process"] * w.paused_locally + [w.paused_by or ""] * bool(w.paused_by)
        return (
            Text(cell(f"PAUSED by {' and '.join(who)}").plain, "bold yellow")
            if who
            else cell("live")
        )

    def job_names(w: WorkerInfo) -> str | None:
        names = [name for queue in w.queue_names for name in w.job_names_by_queue[queue] or ()]
        return ", ".join(dict.fromkeys(names)) or None

    rows = (
        (w.id, ", ".join(w.queue_names), job_names(w), w.host, str(w.pid),
         f"{w.running} in batches" if w.has_batches else f"{w.running}/{w.concurrency}", state(w))
        for w in workers
    )  # fmt: skip
    return table(
        "Workers", "id, queue, job names, host, pid, load, state", rows, "No worker is live."
    )


def limits_table(limits: list[Limit]) -> RenderableType:
    rows = (
        (each.queue_name, name_or_all(each.job_name), each.concurrency, each.rate)
        for each in limits
    )
    return table("Limits", "queue, job name, concurrency, rate", rows, "No limits.")


def group_limits_table(limits: list[GroupLimit], total: int) -> RenderableType:
    rows = (
        (each.queue_name, each.group or Text("(each)", "bold"), each.concurrency, each.rate)
        for each in limits
    )
    shown = table("Group limits", "queue, group, concurrency, rate", rows, "No limits.")
    return _with_the_rest(shown, total - len(limits))


def _ramps(ramps: list[Ramp], of_groups: int) -> RenderableType:
    listed = [r for r in ramps if r.group is not None][:SHOWN]
    rows = (
        (r.queue_name, r.group, name_or_all(r.job_name), f"{r.per_second:,.1f}/s",
         exact_span(r.duration), r.started_at or "not yet")
        for r in [r for r in ramps if r.group is None] + listed
    )  # fmt: skip
    shown = table("Ramps", "queue, group, job name, rate now, over, started", rows, "No ramps.")
    return _with_the_rest(shown, of_groups - len(listed))


def _breaker_state(breaker: Breaker) -> Text:
    state: str = breaker.state
    if breaker.group is not None:
        state += f" for {breaker.group!r}"
    elif breaker.open_groups and state == "closed":
        state = f"open for {breaker.open_groups:,} of its groups"
    return Text(state, "" if state == "closed" else "bold yellow")


def breakers_table(breakers: list[Breaker]) -> RenderableType:
    rows = (
        (b.queue_name, b.job_name, _breaker_state(b),
         f"{b.failures} in {exact_span(b.within)}" + (" per group" if b.per_group else ""),
         exact_span(b.cooldown), exact_span(b.ramp), b.retry_at)
        for b in breakers
    )  # fmt: skip
    return table(
        "Breakers",
        "queue, job name, state, trips at, cooldown, ramp, next canary",
        rows,
        "No breakers.",
    )


def render(status: Status) -> RenderableType:
    sections = [_pauses(status.pauses)] if status.pauses or not status.group_pauses else []
    if status.group_pauses:
        total = sum(each.pauses for each in status.group_totals)
        sections.append(_group_pauses(status.group_pauses, total))
    sections.append(_backlog(status.backlog))
    sections += [_groups(status.groups, SHOWN)] if status.groups else []
    sections += [limits_table(status.limits)] if status.limits else []
    if status.group_limits:
        total = sum(each.limits for each in status.group_totals)
        sections.append(group_limits_table(status.group_limits, total))
    if status.ramps:
        sections.append(_ramps(status.ramps, sum(each.ramps for each in status.group_totals)))
    sections += [breakers_table(status.breakers)] if status.breakers else []
    return Group(
        *(part for section in sections for part in (section, "")), _workers(status.workers)
    )


def _status_of_shards(shards: Shards, queue: str | None, watch: bool, as_json: bool) -> None:
    screen = console()

    def read() -> dict[str, Status]:
        try:
            return shards.get_status(queue, groups=SHOWN)
        finally:
            if watch and not as_json:
                screen.clear()

    def show() -> None:
        show_each(read, lambda current: screen.print(render(current), ""), as_json)

    if not watch:
        return show()
    with suppress(KeyboardInterrupt):
        while True:
            try:
                show()
            except ShardError as error:
                report(error)
            time.sleep(1)


@main.command()
@click.argument("queue", required=False)
@click.option("--watch", is_flag=True, help="Refresh every second until Ctrl-C.")
@json_option
@with_store_or_shards
def status(store: Store | Shards, queue: str | None, watch: bool, as_json: bool) -> None:
    """Show what is paused, what is waiting, and who is working."""
    if isinstance(store, Shards):
        _status_of_shards(store, queue, watch, as_json)
        return
    screen = console()

    def show(current: Status) -> None:
        if as_json:
            print_json(current)
        elif live.is_started:
            live.update(render(current), refresh=True)
        else:
            screen.print(render(current))

    live = Live(console=screen, auto_refresh=False)
    if watch and screen.is_terminal and not as_json:
        click.get_current_context().with_resource(live)
    show(store.get_status(queue, groups=SHOWN))
    with suppress(KeyboardInterrupt):
        while watch:
            time.sleep(1)
            try:
                show(store.get_status(queue, groups=SHOWN))
            except DatabaseUnavailable as error:  # Old figures must not look current.
                if live.is_started:
                    live.update(cell(error), refresh=True)
                else:
                    click.echo(cell(error), err=True)


@main.command()
@click.argument("queue")
@click.option("--limit", default=50, show_default=True, help="How many groups to list.")
@json_option
@with_store
def groups(store: Store, queue: str, limit: int, as_json: bool) -> None:
    """List the QUEUE's busiest groups, with their limits and what holds them."""
    found = Queue(queue, store=store).get_groups(limit)
    print_json(found) if as_json else console().print(_groups(found, limit))


@main.command()
@click.argument("queue", required=False)
@json_option
@with_store
def workers(store: Store, queue: str | None, as_json: bool) -> None:
    """List the live workers."""
    found = store.get_workers(queue)
    print_json(found) if as_json else console().print(_workers(found))


@main.command()
@click.argument("queue", required=False)
@click.option("--job-name", metavar="NAME", help="Only what reached jobs of this name.")
@click.option("--group", metavar="GROUP", help="Only what reached jobs of this group.")
@click.option(
    "--of-groups",
    type=click.Choice(get_args(OfGroups)),
    default="people",
    show_default=True,
    help="Without --group, which entries about groups to show.",
)
@click.option("--limit", default=50, show_default=True, help="How many of the latest entries.")
@json_option
@with_store
def history(
    store: Store,
    queue: str | None,
    job_name: str | None,
    group: str | None,
    of_groups: OfGroups,
    limit: int,
    as_json: bool,
) -> None:
    """Show who paused and resumed what, when and why."""
    changes = store.get_pause_history(
        queue, job_name, group=group, limit=limit, of_groups=of_groups
    )
    rows = (
        (c.happened_at, c.action, name_or_all(c.queue_name), name_or_all(c.job_name),
         "(each)" if c.group == ALL else c.group, c.worker_id, c.hold, c.expires_at, c.actor,
         c.reason or (c.detail and with_spans(c.detail)))
        for c in changes
    )  # fmt: skip
    headers = "when, action, queue, job name, group, worker, hold, until, by, reason or detail"
    print_json(changes) if as_json else console().print(table("", headers, rows, "No history."))


@main.command()
@click.argument("job_id", type=int)
@json_option
@with_store
def explain(store: Store, job_id: int, as_json: bool) -> None:
    """Say why a job is not running."""
    explanation = store.explain(job_id)
    if as_json:
        print_json(explanation)
    else:
        for line in explanation.text.split("\n"):
            say(line)
