import asyncio
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest
from psycopg.conninfo import conninfo_to_dict

from conveyor_pg import (
    AsyncQueue,
    AsyncStore,
    ConveyorError,
    DatabaseUnavailable,
    Queue,
    SchemaError,
    Store,
    migrate,
)
from conveyor_pg.embedded import free_port
from tests.support import PROMPTLY, changed, wait_for


def as_uri(url, scheme="postgresql", credentials=None):
    p = conninfo_to_dict(url)
    credentials = credentials or f"{quote(p['user'])}:{quote(p.get('password', ''), safe='')}"
    return (
        f"{scheme}://{credentials}@{quote(p['host'], safe='')}:{p.get('port', 5432)}/{p['dbname']}"
    )


def works(url=None):
    with Store(url) as store:
        return Queue("q", store=store).add("a").id > 0


def add_from_threads(queue, threads, each):
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(lambda _: [queue.add("a") for _ in range(each)], range(threads)))


def test_every_form_of_url(url):
    assert works(url)
    for scheme in ("postgres", "postgresql", "postgresql+psycopg", "postgresql+asyncpg"):
        assert works(as_uri(url, scheme) + "?application_name=me@home")


def test_the_argument_then_our_variable_then_database_url_then_libpq(url, monkeypatch):
    nowhere = changed(url, dbname="no_such_database")
    with pytest.raises(ValueError, match="CONVEYOR_DATABASE_URL, DATABASE_URL or libpq"):
        works()
    for key, value in conninfo_to_dict(url).items():
        monkeypatch.setenv("PG" + key.replace("dbname", "database").upper(), value)
    assert works()
    monkeypatch.setenv("PGDATABASE", "no_such_database")
    for variable in ("DATABASE_URL", "CONVEYOR_DATABASE_URL"):
        monkeypatch.setenv(variable, url)
        assert works()
        monkeypatch.setenv(variable, nowhere)
    assert works(url)


@pytest.mark.parametrize("password", ["p@ss%word", "100%/x:y#z?"])
def test_an_awkward_password_works_and_is_never_shown(new_role, url, sync_app, password, caplog):
    role = new_role(password)
    sync_app.store.grant(role, "producer")
    assert works(as_uri(url, credentials=f"{role}:{quote(password, safe='')}"))
    assert works(as_uri(url, credentials=f"{role}:{password}"))
    for bad in (
        as_uri(changed(url, port=free_port(), host="127.0.0.1"), credentials=f"{role}:{password}"),
        as_uri(url, "mysql", f"{role}:{password}"),
        as_uri(url, credentials=f"{role}:{password}") + "?bogus=1",
        f"password=x {password}",
    ):
        for use in (works, migrate):
            with pytest.raises(ConveyorError) as caught:
                use(bad)
            shown = "".join(traceback.format_exception(caught.value)) + caplog.text
            assert password[-6:] not in shown


def test_no_server_and_no_schema_are_named_at_once(app, url, empty_url):
    dead = changed(url, host="127.0.0.1", port=free_port())
    for bad, kind, message in [
        (dead, DatabaseUnavailable, "cannot connect to PostgreSQL.*refused"),
        (changed(url, dbname="nope"), DatabaseUnavailable, '"nope" does not exist'),
        (empty_url, SchemaError, "run `conveyor-pg migrate`"),
    ]:
        store = app.new_store(bad)
        for _ in range(2):
            with pytest.raises(kind, match=message):
                app.queue(store=store).add("a")
        with pytest.raises(kind, match=message):
            app.worker(print, store=store)
    migrate(empty_url)
    assert app.queue(store=store).add("a").id == 1


def test_an_old_schema_names_the_command_and_a_newer_one_is_accepted(app, sql, url):
    sql("update conveyor.conveyor_pg_version set version_num = '0000'")
    with pytest.raises(SchemaError, match=r"at revision 0000.*conveyor-pg migrate"):
        app.worker(print)
    sql("update conveyor.conveyor_pg_version set version_num = '9999'")
    migrate(url)
    assert app.queue().add("a")


def test_connections_that_died_while_idle_cost_the_caller_nothing(queue, sql):
    add_from_threads(queue, 20, 1)
    sql("""select pg_terminate_backend(pid, 5000) from pg_stat_activity
           where datname = current_database() and pid <> pg_backend_pid()""")
    assert queue.add("a").id == 21


def test_a_store_connects_on_first_use_and_keeps_to_its_pool_size(url, sql):
    count = """select count(*) from pg_stat_activity
               where datname = current_database() and application_name = 'conveyor-pg'"""
    with Store(url, pool_size=2) as store:
        queue = Queue("q", store=store)
        time.sleep(0.05)
        assert sql.value(count) == 0
        add_from_threads(queue, 8, 20)
        assert sql.value(count) <= 2 and queue.get_job_counts()["waiting"] == 160
    wait_for(lambda: sql.value(count) == 0)


def test_a_full_server_does_not_fail_callers_who_could_wait(new_role, app, url, sql):
    app.store.grant(role := new_role(), "producer")
    sql(f"alter role {role} connection limit 2")
    queue = app.queue(store=app.new_store(changed(url, user=role, password="secret")))
    add_from_threads(queue, 8, 30)
    assert queue.get_job_counts()["waiting"] == 240


def test_a_sync_store_starts_no_thread_in_a_program_that_has_one(sync_app):
    """So that a server which forks without Python's hooks can do so safely."""
    before = set(threading.enumerate())
    sync_app.queue().add("a")
    assert set(threading.enumerate()) <= before


def test_after_a_burst_a_sync_store_keeps_one_connection(sync_app, sql, console, monkeypatch):
    monkeypatch.setattr("conveyor_pg._db.pool.IDLE_SECONDS", 0.1)
    ours = """select count(*) from pg_stat_activity
              where datname = current_database() and application_name = 'conveyor-pg'"""
    queue = sync_app.queue(store=sync_app.new_store(pool_size=3))
    console("lock table conveyor.jobs")
    with ThreadPoolExecutor(8) as threads:
        added = threads.map(queue.add, "abcdefgh")
        wait_for(lambda: sql.value(ours) == 3)
        console.commit()
        assert len({job.id for job in added}) == 8
    wait_for(lambda: sql.value(ours) == 1)


def test_callers_that_wait_for_a_connection_all_learn_why_none_can_be_opened(sync_app, url):
    queue = sync_app.queue(store=sync_app.new_store(changed(url, dbname="nowhere"), pool_size=2))
    with ThreadPoolExecutor(20) as threads:
        calls = [threads.submit(queue.add, "a") for _ in range(100)]
    assert all('"nowhere" does not exist' in str(call.exception()) for call in calls)


def test_an_async_caller_learns_of_any_error_that_stops_a_connection_opening(url, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    async def add():
        async with AsyncStore(lambda: url) as store, asyncio.timeout(PROMPTLY):
            with monkeypatch.context() as patch:
                patch.setattr(threading.Thread, "start", refuse)
                with pytest.raises(DatabaseUnavailable, match="can't start new thread"):
                    await AsyncQueue("q", store=store).add("a")
            await AsyncQueue("q", store=store).add("a")

    asyncio.run(add())
