"""`manage.py conveyor`: the `conveyor-pg` command line, on one of Django's databases."""

import argparse
import copy
import os
import sys
from contextlib import redirect_stderr, redirect_stdout
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

import click
import django
from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError
from django.db import DEFAULT_DB_ALIAS, connections

from conveyor_pg.contrib.django import _launch, get_url

_TASKS_WORKER = "conveyor_pg.contrib.django.backend:get_workers"


class Command(BaseCommand):
    help = "Runs a conveyor-pg command on Django's database. With no command, lists them."
    requires_system_checks = ()  # a failing check must not stand between an operator and a pause

    def add_arguments(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument(
            "--database",
            default=DEFAULT_DB_ALIAS,
            choices=tuple(connections),
            help='The database that holds the jobs. Defaults to "default".',
        )
        parser.add_argument("args", nargs=argparse.REMAINDER, metavar="COMMAND ...")

    def handle(self, *args: str, database: str, **options: Any) -> None:
        cli = copy.copy(entry_points(group="console_scripts")["conveyor-pg"].load())
        cli.commands = cli.commands | {"worker": _with_django(cli.commands["worker"])}
        try:
            with (
                redirect_stdout(options.get("stdout") or sys.stdout),
                redirect_stderr(options.get("stderr") or sys.stderr),
            ):
                cli.main(
                    args or ["--help"], "manage.py conveyor", default_map=_defaults(cli, database)
                )
        except ImproperlyConfigured as error:
            raise CommandError(error) from error
        except SystemExit as ending:
            if ending.code:
                raise


def _defaults(command: click.Command, alias: str) -> dict[str, Any]:
    """A default for every --url, which keeps the password out of argv and the environment."""
    if isinstance(command, click.Group):
        return {name: _defaults(each, alias) for name, each in command.commands.items()}
    return {"url": lambda: [get_url(alias)]}


def _with_django(original: Any) -> Any:
    def run(target: str | None, **options: Any) -> None:
        if target is None and django.VERSION < (6,):
            raise click.UsageError("django.tasks needs Django 6: name a worker as MODULE:ATTRIBUTE")
        os.environ[_launch.TARGET_VARIABLE] = target or _TASKS_WORKER
        script = Path(sys.argv[0])
        if options["reload"] and not options["reload_dirs"] and script.name == "manage.py":
            options["reload_dirs"] = (script.parent,)  # It may be run from any folder.
        original.callback(target=f"{_launch.__name__}:load", **options)

    command = copy.copy(original)
    command.callback = run
    command.help = f"{original.help.rstrip()} By default, it is the workers for django.tasks."
    command.params = [
        click.Argument(["target"], required=False, metavar="[MODULE:ATTRIBUTE]"),
        *(param for param in original.params if param.name != "target"),
    ]
    return command
