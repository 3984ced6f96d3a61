"""What all commands share: the main command, the database options, logging and exit codes."""

import functools
import logging
import signal
import sys
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import click

from conveyor_pg import (
    ConveyorError,
    DatabaseUnavailable,
    InvalidType,
    InvalidValue,
    NotFound,
    SchemaError,
    ShardError,
    Shards,
    Store,
    WaitTimeout,
)
from conveyor_pg._display import printable

Command = Callable[..., None]
Databases = list[tuple[str | None, str | None]]


class Exit(IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    NO_DATABASE = 3
    TIMED_OUT = 4
    STILL_PAUSED = 5
    NOT_FOUND = 6
    DUPLICATE = 7


_EXIT_FOR = {
    InvalidValue: Exit.BAD_INPUT,
    InvalidType: Exit.BAD_INPUT,
    DatabaseUnavailable: Exit.NO_DATABASE,
    SchemaError: Exit.NO_DATABASE,
    WaitTimeout: Exit.TIMED_OUT,
    NotFound: Exit.NOT_FOUND,
}


def report(error: ConveyorError) -> Exit:
    for line in (f"Error: {error}", *getattr(error, "__notes__", ())):
        click.echo(printable(line, keep_lines=True), err=True)
    return exit_code(error)


def exit_code(error: BaseException) -> Exit:
    if isinstance(error, ShardError):
        codes = set(map(exit_code, error.errors.values()))
        return Exit.NO_DATABASE if codes == {Exit.NO_DATABASE} else Exit.FAILED
    return _EXIT_FOR.get(type(error), Exit.FAILED)


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record), keep_lines=True)


class _Fallback(logging.StreamHandler):  # type: ignore[type-arg]
    """Prints the records that none of the application's own handlers takes."""

    def emit(self, record: logging.LogRecord) -> None:
        logger: logging.Logger | None = logging.getLogger(record.name)
        while logger is not None:
            for other in logger.handlers:
                is_real = not isinstance(other, _Fallback | logging.NullHandler)
                if is_real and record.levelno >= other.level and other.filter(record):
                    return
            logger = logger.parent
        super().emit(record)


def configure_logging(
    level: str | None = None, default: str = "WARNING", layout: str = "%(levelname)s: %(message)s"
) -> None:
    """Unless the user has asked for a `level`, a root logger that is already set up is left alone."""
    root = logging.getLogger()
    if level is None and root.handlers:
        return
    root.setLevel(level or default)
    if not any(isinstance(handler, _Fallback) for handler in root.handlers):
        root.addHandler(fallback := _Fallback())
        fallback.setFormatter(_Formatter(layout))
    if level is not None:
        for ours in map(logging.getLogger, ("conveyor_pg", "conveyor_pg.worker")):
            ours.setLevel(level)
            ours.disabled = False  # dictConfig() turns off the loggers that it does not name.


def exit_on_termination() -> None:
    """Lets `with` blocks clean up after `kill` or a closed terminal, as they do after Ctrl-C."""
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):
        signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))


class _Group(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ConveyorError as error:
            ctx.exit(report(error))


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="conveyor-pg")
def main() -> None:
    """A PostgreSQL job queue with a pause that you can trust.

    The database is --url, else CONVEYOR_DATABASE_URL, else DATABASE_URL, else libpq's PG*
    variables.

    \b
    Exit codes: 0 done, 1 failed, 2 bad input, 3 no database or no schema,
                4 timed out, 5 nothing lifted and still paused, 6 not found,
                7 a duplicate signal.
    """


def stacked(*decorators: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """One decorator that stands for these, written one above the other."""

    def decorate(command: Command) -> Command:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _only_one(context: click.Context, option: click.Parameter, urls: tuple[str, ...]) -> str | None:
    if urls[1:]:
        raise click.UsageError(
            "this command takes one --url, so run it once for each database. Only pause, resume, "
            "status, migrate and doctor take several"
        )
    return urls[0] if urls else None


_URL_HELP = "The database, if not the one in the environment."
_SCHEMA_HELP = "Our schema, if not CONVEYOR_SCHEMA or `conveyor`."


def with_databases(command: Command) -> Command:
    """Passes the command a list of each database's URL and schema as its first argument."""

    @functools.wraps(command)
    def run(url: tuple[str, ...], schema: tuple[str, ...], **arguments: object) -> None:
        if url[1:] and not all(map(str.strip, url)):  # It would stand for the environment's.
            raise click.UsageError("one --url is empty: is a shell variable not set?")
        urls = url or (None,)
        if not url[1:] or not schema[1:]:
            schemas = (schema[-1:] or (None,)) * len(urls)
        elif len(schemas := schema) != len(urls):
            raise click.UsageError("give --schema once, or once for each --url")
        command(list(zip(urls, schemas, strict=True)), **arguments)

    url = click.option("--url", multiple=True, help=f"{_URL_HELP} Repeat it for each shard.")
    schema = click.option(
        "--schema", multiple=True, help=f"{_SCHEMA_HELP} Once, or for each --url."
    )
    return url(schema(run))


def with_store_or_shards(command: Command) -> Command:
    """As `with_store`, but several --url options make the first argument a `Shards`."""

    @functools.wraps(command)
    def run(databases: Databases, **arguments: object) -> None:
        configure_logging()
        stores = [Store(url, schema=schema) for url, schema in databases]
        with Shards(*stores) if stores[1:] else stores[0] as opened:
            command(opened, **arguments)

    return with_databases(run)


def with_store(command: Command) -> Command:
    """Passes the command an open store as its first argument."""

    @functools.wraps(command)
    def run(url: str | None, schema: str | None, **arguments: object) -> None:
        configure_logging()
        with Store(url, schema=schema) as store:
            command(store, **arguments)

    url = click.option("--url", multiple=True, callback=_only_one, help=_URL_HELP)
    return url(click.option("--schema", help=_SCHEMA_HELP)(run))


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
