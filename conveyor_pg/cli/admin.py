"""Setting a database up: migrate, grant and dev."""

import logging
import sys
from pathlib import Path

import click

import conveyor_pg
from conveyor_pg import ConveyorError, Store
from conveyor_pg.cli.app import (
    Databases,
    Exit,
    configure_logging,
    exit_on_termination,
    json_option,
    main,
    with_databases,
    with_store,
)
from conveyor_pg.cli.output import print_json, say
from conveyor_pg.cli.shards import all_at_once, one_by_one
from conveyor_pg.doctor import Finding, examine
from conveyor_pg.embedded import LocalPostgres, is_root


@main.command()
@json_option
@with_databases
def migrate(databases: Databases, as_json: bool) -> None:
    """Create or upgrade the tables, while the queues keep running."""
    configure_logging()
    logging.getLogger("conveyor_pg.schema").setLevel(logging.INFO)  # which names each step

    def migrate_one(index: int) -> str:
        url, schema = databases[index]
        conveyor_pg.migrate(url, schema=schema)
        if not as_json:
            say("The schema is up to date.")
        return "up to date"

    if databases[1:]:
        one_by_one(databases, migrate_one, "migrate", "The schema is up to date", as_json)
    elif (result := migrate_one(0)) and as_json:
        print_json(result)


@main.command()
@click.argument("role")
@click.option("--as", "part", required=True, type=click.Choice(["operator", "producer", "worker"]))
@with_store
def grant(store: Store, role: str, part: str) -> None:
    """Give a database ROLE the least that its part needs.

    An operator can pause, resume and read status, but cannot read payloads or edit the history.
    A producer can add jobs. A worker can run them.
    """
    store.grant(role, part)
    say(f"The role {role!r} now has the rights of: {part}.")


@main.command()
@click.option(
    "--data-dir", type=click.Path(file_okay=False, path_type=Path), help="Where data is kept."
)
@click.option("--port", type=click.IntRange(1, 65535), help="By default a free one, then the same.")
def dev(data_dir: Path | None, port: int | None) -> None:
    """Run a migrated local PostgreSQL that keeps its data, and print its URL."""
    configure_logging()
    exit_on_termination()
    # The server cannot run as root, nor reach root's home.
    home = Path("/var/lib/conveyor-pg" if is_root() else click.get_app_dir("conveyor-pg"))
    with LocalPostgres(data_dir or home / "dev", port=port) as server:
        conveyor_pg.migrate(server.url)
        click.echo(f"Data is kept in {server.directory}. Ctrl-C stops the server.", err=True)
        click.echo(f"export CONVEYOR_DATABASE_URL={server.url}")
        assert server.process is not None
        try:
            server.process.wait()
        except (KeyboardInterrupt, SystemExit):
            return
        raise ConveyorError(f"PostgreSQL stopped: see {server.directory / 'server.log'}")


@main.command()
@click.option(
    "--listen-url", multiple=True, help="The store's listen_url, if it has one. One for each --url."
)
@json_option
@with_databases
def doctor(databases: Databases, listen_url: tuple[str, ...], as_json: bool) -> None:
    """Check the database for what makes a queue slow or stuck. Exits 1 if it finds any."""
    if databases[1:] and len(listen_url) not in (0, len(databases)):
        raise click.UsageError("give --listen-url once for each --url, or not at all")
    listen_urls = listen_url[-len(databases) :] or (None,) * len(databases)

    def examine_one(index: int) -> list[Finding]:
        url, schema = databases[index]
        return examine(url, schema=schema, listen_url=listen_urls[index])

    if databases[1:]:
        found = all_at_once(databases, examine_one, _show, "run the checks", "They ran", as_json)
        findings = [finding for each in found.values() for finding in each]
    else:
        findings = examine_one(0)
        (print_json if as_json else _show)(findings)
    if any(finding.remedy for finding in findings):
        sys.exit(Exit.FAILED)


def _show(findings: list[Finding]) -> None:
    for finding in findings:
        say(f"{'PROBLEM' if finding.remedy else 'ok':8}{finding.check}: {finding.message}")
        if finding.remedy:
            say(f"{'':8}Remedy: {finding.remedy}")
