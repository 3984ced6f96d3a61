"""Writes the routines, views and triggers that differ from the last release into the open revision.

It loads both schemas into PostgreSQL and compares the catalogs, so it also notices what no text
shows, such as a `select *` view whose table has gained a column.
"""

import re
from dataclasses import dataclass
from pathlib import Path

import psycopg
from alembic.script import ScriptDirectory
from psycopg.rows import dict_row

from conveyor_pg import migrate
from conveyor_pg._sql import REVISION
from conveyor_pg.embedded import LocalPostgres
from conveyor_pg.schema.runner import CREATE_VERSION_TABLE
from conveyor_pg.schema.statements import split, without_comments
from conveyor_pg.schema.steps import MIGRATIONS
from conveyor_pg.testing.fixtures import new_database

TODAY = Path(__file__).parent.parent / "conveyor_pg/schema/sql"
GENERATED = MIGRATIONS / "versions" / REVISION / "generated"
HEADER = (
    "-- Written by `make revision`. To change it, or to settle a merge conflict, run that again.\n"
)
CONSOLE_VIEW = "public.paused_job_names"

_CREATES = re.compile(
    r"create\s+(?:constraint\s+)?(function|procedure|view|trigger)\s+([\w.]+)", re.I
)
_TRIGGER_STATES = {"A": "enable always", "R": "enable replica", "D": "disable", "O": "enable"}
# What is written by hand, and can be used by a routine, a view or a trigger.
_FOUNDATIONS = """
select pg_describe_object(tableoid, oid, 0), '' from pg_class
where relnamespace = 'conveyor'::regnamespace and relkind <> 'v'
union all
select pg_describe_object(c.tableoid, c.oid, attnum),
       format_type(atttypid, atttypmod) || attcollation::regcollation
from pg_class c join pg_attribute on attrelid = c.oid
where relnamespace = 'conveyor'::regnamespace and relkind in ('r', 'c') and attnum > 0 and not attisdropped
union all
select pg_describe_object(tableoid, oid, 0), format_type(typbasetype, typtypmod) from pg_type
where typnamespace = 'conveyor'::regnamespace
union all
select pg_describe_object(tableoid, oid, 0), pg_get_constraintdef(oid) from pg_constraint
where connamespace = 'conveyor'::regnamespace and contype = 'p'"""


@dataclass
class Definition:
    """A routine, a view or a trigger."""

    kind: str
    name: str
    shape: list[str]  # CREATE OR REPLACE can add to the end of this, but not change it
    definition: str
    state: str  # whether everyone may run a routine, or when a trigger fires
    comment: str
    uses: list[str]
    source: str = ""


@dataclass
class Catalog:
    definitions: dict[str, Definition]  # in an order in which they can be created
    foundations: dict[str, str]


def read_today(folder: Path = TODAY) -> list[str]:
    names = re.findall(r"^[^#\s]+", (folder / "load_order.txt").read_text(), re.M)
    if unmatched := set(names) ^ {path.name for path in folder.glob("*.sql")}:
        raise SystemExit(f"load_order.txt and its folder disagree on {sorted(unmatched)}")
    return [each for name in names for each in split((folder / name).read_text("utf-8"))]


def load(url: str, statements: list[str]) -> None:
    with psycopg.connect(url) as connection:
        for statement in ["create schema conveyor", CREATE_VERSION_TABLE, *statements]:
            connection.execute(statement)


def read_released() -> list[str]:
    """The statements that make the last released schema: those that each revision would run."""

    class Recorder:
        schema = type("Schema", (), {"is_default": True})

        def run_file(self, name: str) -> None:
            statements.extend(split((MIGRATIONS / "versions" / name).read_text("utf-8")))

        def upgrade(self, start: str, *steps) -> None:
            statements.extend(statement for step in steps for statement in step.statements)

    statements: list[str] = []
    for script in list(ScriptDirectory(str(MIGRATIONS)).walk_revisions())[:0:-1]:
        script.module.upgrade(Recorder())
    return statements


def read_catalog(server_url: str, statements: list[str]) -> Catalog:
    """Runs the statements in a new database, and pairs what they have made with their text."""
    sources: dict[tuple[str, str], list[str]] = {}
    with new_database(server_url) as url:
        load(url, statements)
        with psycopg.connect(url, options="-c search_path= -c jit=off") as connection:
            foundations = dict(connection.execute(_FOUNDATIONS).fetchall())
            query = Path(__file__).with_name("catalog.sql").read_text()
            rows = connection.cursor(row_factory=dict_row).execute(query).fetchall()
    for statement in statements:
        if key := _what_it_creates(source := _source(statement)):
            sources.setdefault(key, []).append(source)
    definitions = {}
    for row in reversed(rows):  # of several statements for one name, the last are in force
        made = Definition(**row)
        if not (texts := sources.get((made.kind, made.name.partition("(")[0].replace('"', "")))):
            raise SystemExit(f"found no plain CREATE statement for the {made.kind} {made.name}")
        made.source = texts.pop()
        definitions[f"{made.kind} {made.name}"] = made
    return Catalog(dict(reversed(definitions.items())), foundations)


def _source(statement: str) -> str:
    """A statement with the comment that touches it. The console view's is inside a DO block."""
    code = without_comments(statement)
    if view := re.search(rf"create (or replace )?view {CONSOLE_VIEW}\b.*", code, re.S):
        code = statement = split(view[0])[0]
    comment = statement.removesuffix(code).rpartition("\n\n")[2]
    return comment + re.sub(r"^create\s+or\s+replace\b", "create", code, flags=re.I)


def _what_it_creates(source: str) -> tuple[str, str] | None:
    code = without_comments(source)
    if not (created := _CREATES.match(code)):
        return None
    kind, name = created[1].lower(), created[2]
    if kind == "trigger":
        name += " on " + re.findall(r"\son\s+([\w.]+)", code, re.I)[0]
    return kind, name


def write_changes(old: Catalog, new: Catalog) -> tuple[str, str]:
    """Two scripts: what to drop before the tables change, and what to create after they have."""
    # Whatever uses something that goes away must go first, even if it comes back unchanged.
    gone = {name for name, form in old.foundations.items() if new.foundations.get(name) != form}
    drops = []
    for key, before in old.definitions.items():
        after = new.definitions.get(key)
        if not after or after.shape[: len(before.shape)] != before.shape:
            gone.add(key)
    while users := {k for k, d in old.definitions.items() if k not in gone and gone & set(d.uses)}:
        gone |= users
    remaining = {key: made for key, made in reversed(old.definitions.items()) if key in gone}
    while remaining:
        used = {use for key, made in remaining.items() for use in made.uses if use != key}
        key = next(key for key in remaining if key not in used)
        drops.append(_script(remaining.pop(key), [f"drop {key}"]))

    creates = []
    for key, after in new.definitions.items():
        if statements := _bring_about(after, None if key in gone else old.definitions.get(key)):
            creates.append(_script(after, statements))
    return "\n".join([HEADER, *drops]), "\n".join([HEADER, *creates])


def _bring_about(after: Definition, before: Definition | None) -> list[str]:
    statements = []
    if before is None:
        statements.append(after.source)
    elif (before.shape, before.definition) != (after.shape, after.definition):
        code = without_comments(after.source)
        statements.append(after.source.removesuffix(code) + "create or replace" + code[6:])
    if after.state not in ([before.state] if before else ["", "public", "O"]):
        if after.kind == "trigger":
            trigger, _, table = after.name.partition(" on ")
            statements.append(
                f"alter table {table} {_TRIGGER_STATES[after.state]} trigger {trigger}"
            )
        elif after.state == "public":
            statements.append(f"grant execute on {after.kind} {after.name} to public")
        else:
            statements.append(f"revoke execute on {after.kind} {after.name} from public")
    if after.comment != (before.comment if before else "NULL"):
        statements.append(f"comment on {after.kind} {after.name} is {after.comment}")
    return statements


def _script(made: Definition, statements: list[str]) -> str:
    script = "".join(f"{statement};\n" for statement in statements)
    if not made.name.endswith(CONSOLE_VIEW):
        return script
    return (
        "do $console$ begin if current_setting('conveyor_pg.has_console_view')::boolean then\n"
        f"{script}end if; end $console$;\n"
    )


def generate(server_url: str, released: list[str], today: list[str]) -> dict[str, str]:
    """The generated files, by name."""
    old, new = read_catalog(server_url, released), read_catalog(server_url, today)
    files = {}
    for direction, pair in (("upgrade", (old, new)), ("downgrade", (new, old))):
        files[f"{direction}_drop.sql"], files[f"{direction}_create.sql"] = write_changes(*pair)
    return files


def main() -> None:
    with LocalPostgres(settings={"fsync": "off"}) as server:
        GENERATED.mkdir(parents=True, exist_ok=True)
        for name, text in generate(server.url, read_released(), read_today()).items():
            (GENERATED / name).write_text(text, "utf-8")
        with new_database(server.url) as url:
            migrate(url, schema="conveyor")  # fails if a change that is written by hand is missing


if __name__ == "__main__":
    main()
