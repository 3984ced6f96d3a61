"""How a command that is given several --url options reports on each shard."""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import click

from conveyor_pg import ConveyorError, ShardError, Shards, Store
from conveyor_pg._display import printable
from conveyor_pg.cli.app import Databases, configure_logging
from conveyor_pg.cli.output import print_json
from conveyor_pg.client.actions import Reply
from conveyor_pg.client.actions.shards import call_each
from conveyor_pg.client.shards.calls import failure
from conveyor_pg.client.shards.names import name_shards

T = TypeVar("T")


def heading(name: str) -> None:
    click.secho(f"== {printable(name)} ==", bold=True)


def _entries(results: dict[str, Any], errors: dict[str, BaseException]) -> Iterator[object]:
    for name, result in results.items():
        value = result.result if isinstance(result, Reply) else result
        yield {"shard": name, "result": value, "error": None}
    for name, error in errors.items():
        yield {"shard": name, "result": None, "error": str(error)}


def show_each(
    call: Callable[[], dict[str, T]], show: Callable[[T], object] | None, as_json: bool
) -> dict[str, T]:
    """Shows the results of the shards that gave one, before any error about the others."""

    def show_all(results: dict[str, T], errors: dict[str, BaseException]) -> None:
        if as_json:
            print_json(list(_entries(results, errors)))
        elif show is not None:
            for name, result in results.items():
                heading(name)
                show(result)

    try:
        results = call()
    except ShardError as error:
        show_all(error.results, error.errors)
        raise
    show_all(results, {})
    return results


def all_at_once(
    databases: Databases,
    call: Callable[[int], T],
    show: Callable[[T], object],
    failed_to: str,
    done: str,
    as_json: bool,
) -> dict[str, T]:
    """Calls `call` with each shard's index, and gives up on a shard that does not reply."""
    configure_logging()
    shards = Shards(*[Store(url, schema=schema) for url, schema in databases])
    place = list(shards.stores).index
    return show_each(
        lambda: call_each(shards, lambda name: call(place(name)), failed_to, done), show, as_json
    )


def one_by_one(
    databases: Databases, call: Callable[[int], T], failed_to: str, done: str, as_json: bool
) -> dict[str, T]:
    """Calls `call` with each shard's index, under its heading. One that fails does not stop the rest."""

    def call_all() -> dict[str, T]:
        results: dict[str, T] = {}
        errors: dict[str, BaseException] = {}
        for index, name in enumerate(name_shards(databases)):
            if not as_json:
                heading(name)
            try:
                results[name] = call(index)
            except ConveyorError as error:
                errors[name] = error
                if not as_json:
                    click.echo("It failed: see below.")
        if errors:
            raise failure(failed_to, done, results, errors)
        return results

    return show_each(call_all, None, as_json)
