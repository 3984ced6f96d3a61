"""The kinds of step that a revision is made of.

On a database that is in use, each step is one DO block, made from step.sql. The block takes its
locks without holding up the queue, does nothing if the step is done, and records its progress. It
runs on the server, so a `--sql` script behaves as `migrate()` does, and no lock is ever held
across a round trip.
"""

import re
from pathlib import Path

from conveyor_pg.schema.statements import split, without_comments

_PACKAGE = Path(__file__).parent.parent
# Inside the package in a wheel, and beside it in a checkout.
MIGRATIONS = (_PACKAGE if (_PACKAGE / "migrations").is_dir() else _PACKAGE.parent) / "migrations"

# The SQLSTATE with which a block hands its report to the client, which then runs it again.
UNFINISHED = "CPG01"

_CHANGES_RELATION = re.compile(
    r"""(?: (?:alter|drop|lock|create\s+or\s+replace) \s+ (?:table|view) (?:\s+if\s+exists)?
          | (?:create|drop) \s+ (?:constraint\s+|unique\s+)? (?:trigger|index) \s .*? \bon
        ) \s+ conveyor\.(\w+)""",
    re.DOTALL | re.IGNORECASE | re.VERBOSE,
)


def read_statements(file: str) -> list[str]:
    return split((MIGRATIONS / "versions" / file).read_text("utf-8"))


def _relation(name: str) -> str:
    return f"to_regclass(format('%I.{name}', 'conveyor'))"


def _execute(statement: str) -> str:
    return f"execute $statement$\n{statement}\n$statement$;"


class Step:
    name: str  # a key in the record of progress, and the start of each report
    statements: list[str]  # all that it takes where nobody else can see the tables
    is_needed: str  # SQL, like those below, which can use the variables of step.sql
    relations: str = "'{}'::regclass[]"
    body: str

    def block(self, start: str, *, commits: bool, returns_to_report: bool) -> str:
        """The DO block, for a database at the revision `start`."""
        level = (
            f"exception using errcode = '{UNFINISHED}'," if returns_to_report else "warning using"
        )
        parts = {
            "new_transaction": "commit; set transaction isolation level read committed;" * commits,
            "start": f"'{start}'",
            "is_needed": self.is_needed,
            "report": f"raise {level} message = '{self.name}: ' || report;",
            "relations": self.relations,
            "body": self.body,
        }
        template = Path(__file__).with_name("step.sql").read_text("utf-8")
        return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], template)

    def _record(self, value: str) -> str:
        return f"so_far := so_far || jsonb_build_object('{self.name}', {value});"


class Transaction(Step):
    """Runs files in one transaction. The queue waits for it, so it must not scan a large table.

    It first locks each table and view that a statement alters, drops or names in LOCK TABLE.
    """

    def __init__(self, name: str, *files: str) -> None:
        self._define(name, [statement for file in files for statement in read_statements(file)])

    def _define(self, name: str, statements: list[str], *also_locks: str) -> None:
        self.name, self.statements = name, statements
        changes = (_CHANGES_RELATION.match(without_comments(each)) for each in statements)
        locks = sorted({change[1] for change in changes if change}.union(also_locks))
        self.is_needed = f"so_far -> '{name}' is null"
        self.relations = f"array[{', '.join(map(_relation, locks))}]::regclass[]"
        self.body = "\n".join([*map(_execute, statements), self._record("true")])


class DropIndex(Transaction):
    def __init__(self, index: str, *, table: str) -> None:
        self._define(f"dropping the index {index}", [f"drop index conveyor.{index}"], table)


class CreateIndex(Step):
    """Builds an index concurrently, which no DO block can do.

    So the block only drops what an interrupted build has left, and elects one process to build.
    """

    def __init__(self, statement: str) -> None:
        parts = re.fullmatch(
            r"(create (?:unique )?index) ((\w+)\s+on conveyor\.(\w+)\b.*)", statement, re.DOTALL
        )
        if parts is None:
            raise ValueError(f"expected 'create index NAME on conveyor.TABLE ...': {statement!r}")
        command, definition, index, table = parts.groups()
        self.name, self.statements = f"building the index {index}", [statement]
        self.build = f"{command} concurrently if not exists {definition}"
        self.is_built = (
            f"exists (select from pg_index where indexrelid = {_relation(index)} and indisvalid)"
        )
        self.builds_under_way = f"""pg_stat_progress_create_index build
            where build.datname = current_database() and build.pid in (
              select pid from pg_locks where relation = {_relation(table)})"""
        # A build takes a moment to show in that view, so an election holds for a few seconds.
        elected_at = f"(so_far #>> '{{{self.name},at}}')::timestamptz"
        self.is_needed = f"""not {self.is_built} and not exists (select from {self.builds_under_way})
            and coalesce({elected_at} < clock_timestamp() - interval '3 s', true)"""
        self.relations = (
            f"array[case when {_relation(index)} is not null then {_relation(table)} end]"
        )
        self._drop = f"if {_relation(index)} is not null then drop index conveyor.{index}; end if;"

    def stand_for_election(self, candidate: str) -> str:
        """Makes the block elect `candidate`. Returns a condition that is true if it has."""
        vote = f"jsonb_build_object('builder', '{candidate}', 'at', clock_timestamp())"
        self.body = f"{self._drop}\n{self._record(vote)}"
        progress = f"col_description({_relation('conveyor_pg_version')}, 1)::jsonb"
        return f"{progress} #>> '{{{self.name},builder}}' = '{candidate}'"


class Backfill(Step):
    """Updates the rows that exist when it starts, a batch to a transaction, in the order of `id`."""

    def __init__(self, table: str, assignments: str, *, where: str, batch_size: int = 5000) -> None:
        column = assignments.partition("=")[0].strip()
        self.name = f"filling in {table}.{column}"
        update = f"update conveyor.{table} set {assignments} where ({where})"
        self.statements = [update]
        done, last = (f"(so_far #>> '{{{self.name},{n}}}')::bigint" for n in (0, 1))
        self.is_needed = f"coalesce({done} < {last}, true)"
        ids = (
            f"(select array[coalesce(min(id) - 1, 0), coalesce(max(id), 0)] from conveyor.{table})"
        )
        self.body = f"""
      if {done} is null then
        {self._record(ids)}
      end if;
      batch_end := least({last}, (
        select id from conveyor.{table} where id > {done} order by id offset {batch_size - 1} limit 1));
      execute $statement${update} and id > $1 and id <= $2$statement$ using {done}, batch_end;
      {self._record(f"array[batch_end, {last}]")}
      report := format('at id %s of %s', batch_end, {last});"""
