"""Printing. Whatever a user wrote stays text: no terminal escape, and no rich markup."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from conveyor_pg._display import printable, span
from conveyor_pg.client.actions import Reply


def say(text: str) -> None:
    click.echo(printable(text))


def tell(reply: Reply, *, is_quiet: bool = False) -> None:
    """Prints an action's words. Its warnings go to stderr, even when stdout is kept for JSON."""
    if not is_quiet:
        say(reply.message)
    warn(reply)


def warn(reply: Reply) -> None:
    for warning in reply.warnings:
        click.echo(f"Warning: {printable(warning)}", err=True)


def print_json(value: object) -> None:
    click.echo(json.dumps(msgspec.to_builtins(value), indent=2))  # It escapes all but ASCII.


def console(*, stderr: bool = False) -> Console:
    made = Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not made.is_terminal:
        made.width = 10_000  # Each row stays on one line, for grep.
    return made


def cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    if isinstance(value, datetime):
        return Text(f"{value.astimezone(UTC):%Y-%m-%d %H:%M:%S}Z")
    if isinstance(value, timedelta):
        return Text(span(value))
    if isinstance(value, int):
        return Text(f"{value:,}", style="" if value else "dim")
    return Text("" if value is None else printable(str(value)))


def name_or_all(name: str | None) -> Text:
    return Text("(all)", style="bold") if name is None else cell(name)


def table(
    title: str, headers: str, rows: Iterable[Iterable[object]], if_empty: str
) -> Table | Text:
    """`headers` are separated by commas. Columns that are empty in every row are left out."""
    values = [list(row) for row in rows]
    if not values:
        return Text(if_empty, style="dim")
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    if title:
        made.title, made.title_justify, made.title_style = title, "left", "bold"
    columns = [
        (header, column)
        for header, column in zip(headers.split(", "), zip(*values, strict=True), strict=True)
        if any(value is not None for value in column)
    ]
    for header, column in columns:
        is_numeric = all(isinstance(value, int | None) for value in column)
        made.add_column(header, justify="right" if is_numeric else "left", overflow="fold")
    for row in zip(*(column for _, column in columns), strict=True):
        made.add_row(*map(cell, row))
    return made
