"""The two hot statements, add and fetch, sent straight through psycopg's libpq wrapper.

A cursor and its adaptation of each parameter cost as much as the rest of the client put together.
"""

import re
from functools import cache
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

import psycopg
from psycopg import generators, pq
from psycopg.abc import PQGen

from conveyor_pg._ops import Rows

_PLACEHOLDER = re.compile(r"%\((\w+)\)s")
_prepared: WeakKeyDictionary[psycopg.BaseConnection[Any], set[bytes]] = WeakKeyDictionary()


@cache
def _compile(sql: str) -> tuple[bytes, bytes, list[str]]:
    """A name for the statement, its text with numbered parameters, and their names in order."""
    params = list(dict.fromkeys(_PLACEHOLDER.findall(sql)))
    query = _PLACEHOLDER.sub(lambda found: f"${params.index(found[1]) + 1}", sql).encode()
    return b"conveyor_pg_" + sha256(query).hexdigest()[:16].encode(), query, params


def call(
    connection: psycopg.BaseConnection[Any], sql: str, params: dict[str, str | None]
) -> PQGen[Rows]:
    """For `connection.wait`, sync or async. The connection must be ours alone."""
    name, query, order = _compile(sql)
    pgconn = connection.pgconn
    values = [None if (value := params[key]) is None else value.encode() for key in order]
    if connection.prepare_threshold is None:  # behind a pooler
        pgconn.send_query_params(query, values)
    else:
        if name not in _prepared.get(connection, ()):
            pgconn.send_prepare(name, query)
            _checked((yield from generators.execute(pgconn)))
            _prepared.setdefault(connection, set()).add(name)
        pgconn.send_query_prepared(name, values)
    return [(_checked((yield from generators.execute(pgconn))).get_value(0, 0),)]


def _checked(results: list[pq.abc.PGresult]) -> pq.abc.PGresult:
    for result in results:  # a commit that fails does so after the rows
        if result.status == pq.ExecStatus.FATAL_ERROR:
            raise psycopg.errors.error_from_result(result)
    return results[0]
