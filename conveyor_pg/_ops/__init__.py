"""Operations, each written once and free of I/O.

An operation is a generator. It checks its input, yields the steps that it needs, and returns its
result. The drivers in `_db` carry the steps out, sync or async, and send back a statement's rows
or throw in the error.

Statements name their columns, so that this code runs on the next revision during a rolling deploy.
"""

from collections.abc import Generator
from concurrent.futures import Future
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from conveyor_pg._ops.enqueue.merging import Share

T = TypeVar("T")
Rows = list[tuple[Any, ...]]


class Statement(NamedTuple):
    """One statement in a transaction of its own, or in the caller's."""

    sql: str
    params: dict[str, Any]
    # On our own connections, such a statement is prepared and skips psycopg's adaptation. It must
    # take text, return one text value, and have a plan that cannot go stale.
    is_prepared: bool = False
    # On our own connections, a statement that has one of these may be merged with other callers'.
    share: "Share | None" = None
    # On our own connections, the server gives up on it after this long, unless it is committing.
    time_limit: str | None = None


class Wait(NamedTuple):
    """Let `seconds` pass, or less if `future` is done sooner."""

    seconds: float
    future: Future[Any] | None = None


Op = Generator[Statement | Wait, Rows, T]


@cache
def load_sql(name: str) -> str:
    lines = (Path(__file__).parent / f"{name}.sql").read_text("utf-8").splitlines()
    return "\n".join(line for line in lines if not line.lstrip().startswith("--"))


def statement(name: str, /, **params: object) -> Statement:
    return Statement(load_sql(name), params)
