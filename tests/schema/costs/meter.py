"""Runs statements on one connection, and counts what each reads and locks."""

from operator import add
from pathlib import Path
from typing import NamedTuple

import conveyor_pg._ops
from conveyor_pg._db import drivers
from conveyor_pg._ops import load_sql
from conveyor_pg._sql import Schema

_FOLDER = Path(conveyor_pg._ops.__file__).parent
STATEMENTS = {path.relative_to(_FOLDER).as_posix()[:-4] for path in _FOLDER.rglob("*.sql")}

# These counters include what functions and deferred triggers do, which EXPLAIN of a CALL cannot show.
_COUNTERS = """
select sum(pg_stat_get_blocks_fetched(oid)), sum(pg_stat_get_tuples_returned(oid)),
       sum(pg_stat_get_tuples_updated(oid) + pg_stat_get_tuples_deleted(oid)),
       pg_snapshot_xmax(pg_current_snapshot())::xid::text
from pg_class where relnamespace = 'conveyor'::regnamespace and relkind in ('r', 'i')"""


class Cost(NamedTuple):
    pages: int
    rows_read: int
    rows_locked: int  # or updated, or deleted


def _name_of(sql):
    """The file that a statement came from. One that has no file may not touch our schema."""
    for name in STATEMENTS:
        before, _, after = load_sql(name).partition("{job_columns}")
        if sql == before or (after and sql.startswith(before) and sql.endswith(after)):
            return name
    assert "conveyor." not in sql, f"this statement needs a file under _ops: {sql}"
    return None


class Meter:
    def __init__(self, sql):
        self._sql, self.step, self.costs = sql, None, {}
        tables = sql("select tablename from pg_tables where schemaname = 'conveyor'")
        counts = (
            f"(select count(*) from conveyor.{table} where age(xmax) <= age(%(xid)s::xid))"
            for (table,) in tables
        )
        self._count_locked = f"select {' + '.join(counts)}"

    def execute(self, statement):
        if self.step is None or (name := _name_of(statement.sql)) is None:
            return drivers.execute(self._sql, statement, Schema("conveyor"))
        *before, xid = self._read_counters()
        rows = drivers.execute(self._sql, statement, Schema("conveyor"))
        *after, next_xid = self._read_counters()
        pages, read, written = (int(end - start) for start, end in zip(before, after, strict=True))
        locked = 0
        if next_xid != xid:  # Locking a row takes a transaction id.
            [(locked,)] = self._sql.execute(self._count_locked, {"xid": xid})
        cost = Cost(pages, read, written + locked)
        key = self.step, name
        self.costs[key] = Cost(*map(add, cost, self.costs.get(key, (0, 0, 0))))
        return rows

    def _read_counters(self):
        self._sql("select pg_stat_force_next_flush()")
        return self._sql(_COUNTERS)[0]
