"""limit, canary and breaker."""

from typing import Any

import click

from conveyor_pg import NotFound, Queue, Store
from conveyor_pg._checks import ALL
from conveyor_pg.cli.app import json_option, main, with_store
from conveyor_pg.cli.filters import group_option, name_option
from conveyor_pg.cli.output import console, print_json, say, tell
from conveyor_pg.cli.status import SHOWN, breakers_table, group_limits_table, limits_table
from conveyor_pg.client.actions import limits as actions
from conveyor_pg.client.actions import pauses, perform


def _given(settings: dict[str, str | None], *, count: str) -> dict[str, Any]:
    """The options that were given, with "none" as None, and the one named `count` as a number."""
    given: dict[str, Any] = {
        name: None if value.strip().lower() == "none" else value
        for name, value in settings.items()
        if value is not None
    }
    if (typed := given.get(count)) is not None:
        try:
            given[count] = int(typed)
        except ValueError:
            raise click.UsageError(f"--{count} takes a number or none, not {typed!r}") from None
    return given


@main.command()
@click.argument("queue")
@name_option
@click.option("--group", metavar="NAME", help="Limit this group, in place of the default.")
@click.option("--each-group", is_flag=True, help="Set the default limit of each group.")
@click.option("--concurrency", metavar="N", help="The most that may run at once, on all workers.")
@click.option("--rate", metavar="100/s", help="The most that may start in a period.")
@click.option("--clear", is_flag=True, help="Remove the limit.")
@json_option
@with_store
def limit(
    store: Store,
    queue: str,
    job_name: str | None,
    group: str | None,
    each_group: bool,
    clear: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Set or clear a limit, and list the QUEUE's limits.

    An option that is left out stays as it is, and the value "none" clears one.
    """
    chosen = Queue(queue, store=store)
    given = _given(settings, count="concurrency")
    if clear and given:
        raise click.UsageError("--clear takes neither --concurrency nor --rate")
    if (job_name is not None) + (group is not None) + each_group > 1:
        raise click.UsageError("give only one of --job-name, --group and --each-group")
    is_for_groups = each_group or group is not None
    if given or clear:
        action = actions.clear_limit if clear else actions.set_limit
        where = {"queue_name": queue, "job_name": job_name, "group": ALL if each_group else group}
        tell(perform(action, store, None, **where, **given), is_quiet=as_json)

    limits = [] if is_for_groups else chosen.get_limits()
    of_groups = [g for g in chosen.get_group_limits() if group is None or g.group in (None, group)]
    if as_json:
        print_json(of_groups if is_for_groups else limits)
        return
    if limits or not of_groups:
        console().print(limits_table(limits))
    if of_groups:
        console().print(group_limits_table(of_groups[:SHOWN], len(of_groups)))


@main.command()
@click.argument("queue")
@click.argument("count", type=int)
@name_option
@group_option
@json_option
@with_store
def canary(
    store: Store, queue: str, count: int, job_name: str | None, group: str | None, as_json: bool
) -> None:
    """Let COUNT held jobs through while their pause stays, and say which."""
    reply = perform(
        pauses.canary, store, queue_name=queue, count=count, job_name=job_name, group=group
    )
    if ids := [int(each) for each in reply.result]:
        tell(reply, is_quiet=as_json)
    if as_json:
        print_json({"job_ids": ids})
    elif ids:
        say(f"To see how one did: conveyor-pg jobs show {ids[0]}")
    if not ids:
        raise NotFound("no waiting job is held by this pause alone")


@main.command()
@click.argument("queue")
@click.argument("job_name", required=False)
@click.option("--failures", metavar="N", help="This many failed attempts...")
@click.option("--within", metavar="DURATION", help="...in this time pause the name.")
@click.option("--cooldown", metavar="DURATION", help="The wait before a canary.")
@click.option("--ramp", metavar="DURATION", help="The ramp after a good canary.")
@click.option("--per-group/--no-per-group", default=None, help="Trip for the failing group alone.")
@click.option("--clear", is_flag=True, help="Remove the breaker, and lift its pauses.")
@json_option
@with_store
def breaker(
    store: Store,
    queue: str,
    job_name: str | None,
    per_group: bool | None,
    clear: bool,
    as_json: bool,
    **settings: Any,
) -> None:
    """Set or clear the circuit breaker of JOB_NAME, and list the QUEUE's breakers.

    An option that is left out stays as it is, and the value "none" clears one.
    """
    chosen, given = Queue(queue, store=store), _given(settings, count="failures")
    if per_group is not None:
        given["per_group"] = per_group
    if clear and given:
        raise click.UsageError("--clear takes no settings")
    if job_name is None:
        if clear or given:
            raise click.UsageError("give the JOB_NAME")
    else:
        action = actions.clear_breaker if clear else actions.set_breaker
        tell(perform(action, store, queue_name=queue, job_name=job_name, **given), is_quiet=as_json)
    breakers = chosen.get_breakers()
    print_json(breakers) if as_json else console().print(breakers_table(breakers))
