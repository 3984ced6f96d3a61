"""Adding a job in the caller's transaction."""

import asyncio

import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext import asyncio as aio
from sqlalchemy.orm import Session, scoped_session, sessionmaker

from conveyor_pg import AsyncQueue, AsyncStore, NewJob, SchemaError
from tests.support import PROMPTLY, Recorder, engine_url, stays, wait_for, wait_until_asleep

DATA = {"text": "100% :of $1 'it' \\ é"}


def engine(url, driver, create=sqlalchemy.create_engine):
    return create(engine_url(url, driver), poolclass=sqlalchemy.NullPool)


SYNC = {
    "psycopg": psycopg.connect,
    "dict_row": lambda url: psycopg.connect(url, row_factory=dict_row),
    "client-side": lambda url: psycopg.connect(url, cursor_factory=psycopg.ClientCursor),
    "raw-cursor": lambda url: psycopg.connect(url, cursor_factory=psycopg.RawCursor),
    "Connection": lambda url: engine(url, "psycopg").connect(),
    "Session": lambda url: Session(engine(url, "psycopg")),
    "Session-psycopg2": lambda url: Session(engine(url, "psycopg2")),
    "scoped": lambda url: scoped_session(sessionmaker(engine(url, "psycopg"))),
}


async def async_session(url, driver):
    return aio.AsyncSession(engine(url, driver, aio.create_async_engine))


async def async_scoped(url):
    factory = aio.async_sessionmaker(engine(url, "asyncpg", aio.create_async_engine))
    return aio.async_scoped_session(factory, asyncio.current_task)


ASYNC = {
    "psycopg": lambda url: psycopg.AsyncConnection.connect(url, row_factory=dict_row),
    "Connection": lambda url: engine(url, "asyncpg", aio.create_async_engine).connect(),
    "Session": lambda url: async_session(url, "psycopg"),
    "Session-asyncpg": lambda url: async_session(url, "asyncpg"),
    "scoped": async_scoped,
}


@pytest.mark.parametrize("kind", SYNC)
def test_a_job_commits_or_rolls_back_with_the_caller(sync_app, url, sql, kind):
    queue, connection = sync_app.queue(), SYNC[kind](url)
    queue.add("dropped", connection=connection)
    connection.rollback()
    job = queue.add("kept", DATA, delay=5, connection=connection)
    with pytest.raises(ValueError, match="NUL"):
        queue.add("refused", "\0", connection=connection)
    queue.add_bulk([NewJob("also")], connection=connection)
    assert sql("select name from conveyor.jobs") == []
    connection.commit()
    connection.close()
    assert sql("select name from conveyor.jobs order by id") == [("kept",), ("also",)]
    assert queue.get_job(job.id) == job


@pytest.mark.parametrize("kind", ASYNC)
def test_the_same_for_async_callers(url, sql, kind):
    async def scenario():
        async with AsyncStore(url) as store:
            queue, connection = AsyncQueue("q", store=store), await ASYNC[kind](url)
            await queue.add("dropped", connection=connection)
            await connection.rollback()
            job = await queue.add("kept", DATA, connection=connection)
            with pytest.raises(TypeError, match="async"):
                queue.sync.add("mixed", connection=connection)
            assert sql("select name from conveyor.jobs") == []
            await connection.commit()
            await connection.close()
            assert await queue.get_job(job.id) == job

    asyncio.run(scenario())
    assert sql("select name from conveyor.jobs") == [("kept",)]


def test_the_wrong_kind_of_connection_is_a_type_error(url, console):
    queue = AsyncQueue("q", store=AsyncStore(url))
    for connection in (console, Session(engine(url, "psycopg"))):
        with pytest.raises(TypeError, match=r"use queue\.sync"):
            asyncio.run(queue.add("a", connection=connection))
    with pytest.raises(TypeError, match="not Engine"):
        queue.sync.add("a", connection=engine(url, "psycopg"))


def test_a_borrowed_connection_without_the_schema_names_the_command(sync_app, empty_url):
    with (
        Session(engine(empty_url, "psycopg2")) as session,
        pytest.raises(SchemaError, match="migrate"),
    ):
        sync_app.queue().add("a", connection=session)


def test_a_worker_starts_at_the_commit_not_before(sync_app, sql, console):
    handler = Recorder()
    sync_app.worker(handler)
    sync_app.queue().add("a", connection=console)
    wait_until_asleep(sql)
    stays(lambda: not handler.jobs)
    console.commit()
    wait_for(lambda: handler.jobs, PROMPTLY)


@pytest.mark.parametrize("kind", SYNC)
def test_a_connection_with_another_date_style(sync_app, url, kind):
    queue, connection = sync_app.queue(), SYNC[kind](url)
    setting = "set datestyle = 'German, DMY'"
    connection.execute(
        setting if isinstance(connection, psycopg.Connection) else sqlalchemy.text(setting)
    )
    job = queue.add("a", DATA, dedup_key="k", connection=connection)
    assert queue.get_jobs(connection=connection) == [job]
    connection.commit()
    connection.close()
    assert queue.get_job(job.id).created_at == job.created_at


@pytest.mark.parametrize("cursor", [psycopg.Cursor, psycopg.ClientCursor])
def test_a_connection_in_sql_ascii(sync_app, url, cursor):
    queue = sync_app.queue()
    with psycopg.connect(url, client_encoding="SQL_ASCII", cursor_factory=cursor) as connection:
        plain = queue.add("é", DATA, connection=connection)
        keyed = queue.add("é", DATA, dedup_key="ü", connection=connection)
        assert queue.get_job(plain.id, connection=connection).data == DATA
    assert (keyed.name, keyed.state, keyed.data) == ("é", "waiting", DATA)


def test_a_session_with_only_binds_uses_its_postgresql_engine(sync_app, url):
    queue = sync_app.queue()
    orders, cache = (sqlalchemy.Table(name, sqlalchemy.MetaData()) for name in ("orders", "cache"))
    binds = {orders: engine(url, "psycopg"), cache: sqlalchemy.create_engine("sqlite://")}
    for session in (Session(binds=binds), scoped_session(sessionmaker(binds=binds))):
        queue.add("dropped", connection=session)
        session.rollback()
        queue.add("kept", connection=session)
        session.commit()

    async def scenario():
        binds = {orders: engine(url, "asyncpg", aio.create_async_engine)}
        async with AsyncStore(url) as store, aio.AsyncSession(binds=binds) as session:
            await AsyncQueue("q", store=store).add("kept", connection=session)
            await session.commit()

    asyncio.run(scenario())
    assert [job.name for job in queue.get_jobs()] == ["kept"] * 3
    with pytest.raises(TypeError, match="2 PostgreSQL engines"):
        queue.add("a", connection=Session(binds=binds | {cache: engine(url, "psycopg")}))
