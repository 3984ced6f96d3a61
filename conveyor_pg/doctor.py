"""Looks for what makes a queue slow or stuck: `for finding in examine(url): ...`."""

import asyncio
from datetime import timedelta

import msgspec

from conveyor_pg._database import Database
from conveyor_pg._db.dedicated import DedicatedConnection
from conveyor_pg._db.endpoint import Endpoint, Url
from conveyor_pg._display import span
from conveyor_pg._notify.pooler import has_own_session, hears_while_idle
from conveyor_pg._ops import Op, Rows, statement
from conveyor_pg._ops.reports import get_status
from conveyor_pg._ops.schedules import describe_unusable
from conveyor_pg._sql import Schema
from conveyor_pg.errors import DatabaseError, SchemaError
from conveyor_pg.values.pauses import GroupPauseStatus, PauseStatus
from conveyor_pg.values.status import Status
from conveyor_pg.values.target import Target, from_row

_OLD_TRANSACTION = timedelta(minutes=5)
_OLD_PAUSE = timedelta(days=1)
_MANY_DEAD_ROWS = 100_000


class Finding(msgspec.Struct, frozen=True):
    """The result of one check. It is a problem if it has a `remedy`."""

    check: str
    message: str
    remedy: str | None = None


def examine(url: Url = None, *, schema: str | None = None, listen_url: Url = None) -> list[Finding]:
    database = Database(url, schema, 1, listen_url)
    try:
        findings = database.run(_examine_tables(database.schema))
    except SchemaError as error:
        problem, _, remedy = str(error).rpartition(": ")
        return [Finding("schema", problem, remedy)]
    finally:
        database.run(database.close())
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return [*findings, runner.run(_examine_notify(database))]


def _examine_tables(schema: Schema) -> Op[list[Finding]]:
    [(revision, unsafe, live, dead, *oldest)] = yield statement("reports/examine")
    unwanted = yield statement("access/get_unwanted_grants")
    status = yield from get_status(Target())
    rows = yield statement("reports/get_old_group_pauses", seconds=_OLD_PAUSE.total_seconds())
    pauses = [*status.pauses, *(from_row(GroupPauseStatus, row) for row in rows)]
    return [
        Finding("schema", f"at revision {revision}"),
        _access(unwanted, schema),
        _durability(unsafe),
        _oldest_transaction(*oldest),
        _dead_rows(live, dead),
        *(_unserved(status) or [Finding("workers", "every runnable job has a worker")]),
        *(_abandoned(status) or [Finding("abandoned", "no dead worker has active jobs")]),
        *(_old_pauses(pauses) or [Finding("pauses", "none is older than a day")]),
        *_schedules((yield from describe_unusable())),
    ]


def _schedules(problems: list[str] | None) -> list[Finding]:
    if problems is None:
        return [Finding("schedules", "not checked, as this role may not read them")]
    remedy = "save it again with a timing that works, or remove it"
    found = [Finding("schedules", problem, remedy) for problem in problems]
    return found or [Finding("schedules", "each can fire")]


def _access(unwanted: Rows, schema: Schema) -> Finding:
    if not unwanted:
        return Finding("access", "no private function or view is open to roles without a part")
    return Finding(
        "access",
        "; ".join(f"{grantee} may use {objects}" for grantee, objects in unwanted),
        "run `conveyor-pg grant` again for each role; with no roles, run as the tables' owner: "
        + schema.render("SELECT conveyor.revoke_unwanted_grants()"),
    )


def _durability(unsafe: list[str]) -> Finding:
    if not unsafe:
        return Finding("durability", "commits are flushed to disk")
    names = " and ".join(unsafe)
    return Finding(
        "durability", f"with {names} off, a crash can lose jobs and pauses", f"turn {names} on"
    )


def _oldest_transaction(age: timedelta | None, what: str | None, remedy: str | None) -> Finding:
    if age is None:
        return Finding("transactions", "none that this role can see is open")
    message = f"the oldest, {what}, has been open for {span(age)}"
    if age < _OLD_TRANSACTION:
        return Finding("transactions", message)
    return Finding("transactions", f"{message}, and keeps vacuum from removing dead rows", remedy)


def _dead_rows(live: int, dead: int) -> Finding:
    message = f"the jobs table has about {dead:,} dead rows and {live:,} live ones"
    if dead < max(_MANY_DEAD_ROWS, live):
        return Finding("dead rows", message)
    return Finding(
        "dead rows",
        message,
        "end any old transaction, VACUUM the table, and check that autovacuum is on",
    )


def _unserved(status: Status) -> list[Finding]:
    return [
        Finding(
            "workers",
            f"{row.runnable:,} waiting {row.name!r} in queue {row.queue_name!r}, and no worker takes them"
            + (f"; {row.due_schedules:,} are schedules that are due" if row.due_schedules else ""),
            "start or resume a worker for that queue and name: see `conveyor-pg workers`",
        )
        for row in status.backlog
        if row.runnable
        and not any(
            worker._takes(row.queue_name, row.name) and not worker.paused
            for worker in status.workers
        )
    ]


def _abandoned(status: Status) -> list[Finding]:
    return [
        Finding(
            "abandoned",
            f"{row.abandoned:,} active {row.name!r} in queue {row.queue_name!r} belong to a dead worker",
            "start a worker for that queue, or drain it: either puts them back",
        )
        for row in status.backlog
        if row.abandoned
    ]


def _old_pauses(pauses: list[PauseStatus]) -> list[Finding]:
    def remedy(pause: PauseStatus) -> str:
        if isinstance(pause, GroupPauseStatus) and pause.failed_job_id is not None:
            return f"mend the cause, then run: conveyor-pg jobs retry {pause.failed_job_id}"
        return f"if it was forgotten, run: {pause.resume_command}"

    return [
        Finding(
            "pauses",
            f"for {span(pause.age)}, holding {pause.held:,} jobs: {pause}",
            remedy(pause),
        )
        for pause in pauses
        if pause.age > _OLD_PAUSE
    ]


async def _examine_notify(database: Database) -> Finding:
    def new_connection(endpoint: Endpoint) -> DedicatedConnection:
        return DedicatedConnection(endpoint, database.schema, deadline=5)

    listener, sender = new_connection(database.listen_endpoint), new_connection(database.endpoint)
    try:
        if not await has_own_session(listener, new_connection(database.listen_endpoint)):
            problem = "a transaction pooler is in the way"
        elif not await hears_while_idle(listener, sender):
            problem = "it does not reach the listening connection"
        else:
            return Finding("NOTIFY", "it arrives, so workers wake at once")
    except DatabaseError as error:
        problem = str(error)
    finally:
        listener.close()
        sender.close()
    return Finding(
        "NOTIFY",
        f"workers find new jobs only by polling: {problem}",
        "give the store a listen_url= that goes straight to this database",
    )
