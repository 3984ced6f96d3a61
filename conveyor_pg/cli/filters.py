"""The options that choose jobs, for every command that lists, counts or changes them."""

import functools
from collections.abc import Callable
from typing import Any

import click

from conveyor_pg.cli.app import Command, stacked
from conveyor_pg.values.job import STATES, parse_state

name_option = click.option("--job-name", metavar="NAME", help="Only jobs of this name.")
group_option = click.option("--group", metavar="GROUP", help="Only jobs of this group.")

_OPTIONS = {
    "job_name": name_option,
    "group": group_option,
    "data": click.option("--data", metavar="JSON", help="The payload contains this."),
    "text": click.option("--text", help="In any case, in the name, payload, result or errors."),
    "meta": click.option("--meta", metavar="KEY=VALUE", multiple=True, help="The meta has this."),
    "error": click.option("--error", metavar="TYPE", help="The last error is of this type."),
    "since": click.option(
        "--since", metavar="2h|TIME", help="Finished, or else added, since then."
    ),
    "until": click.option("--until", metavar="2h|TIME", help="Finished, or else added, by then."),
    "parent_id": click.option("--parent-id", type=int, metavar="ID", help="A child of this job."),
}


class _StateChoice(click.Choice[str]):
    def normalize_choice(self, choice: object, ctx: click.Context | None) -> str:
        return str(parse_state(choice)).lower()


def filter_options(states: tuple[str, ...] = STATES) -> Callable[[Command], Command]:
    """Passes the command those of the options that were given, as `fields` for a `Selection`."""
    options = dict(_OPTIONS)
    if states:
        kind, help = _StateChoice(states), "Only jobs in this state. It may be repeated."
        options = {"state": click.option("--state", type=kind, multiple=True, help=help)} | options

    def decorate(command: Command) -> Command:
        @functools.wraps(command)
        def run(**arguments: Any) -> None:
            given = {key: arguments.pop(key) for key in options}
            fields = {key: value for key, value in given.items() if value not in (None, ())}
            if "meta" in fields:
                fields["meta"] = _parse_meta(fields["meta"])
            command(fields=fields, **arguments)

        return stacked(*options.values())(run)

    return decorate


def _parse_meta(entries: tuple[str, ...]) -> dict[str, str]:
    meta: dict[str, str] = {}
    for entry in entries:
        key, has_value, value = entry.partition("=")
        if not has_value or key in meta:
            raise click.UsageError(f"--meta takes KEY=VALUE, once for each key, not {entry!r}")
        meta[key] = value
    return meta
