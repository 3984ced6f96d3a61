"""URLs as other libraries write them, which are only parsed here, and URLs that come from a function."""

import asyncio
import threading
from contextvars import ContextVar

import pytest

from conveyor_pg import AsyncQueue, AsyncStore, DatabaseUnavailable, InvalidValue
from conveyor_pg._url import parse_url
from tests.support import Recorder, changed, stays, wait_for, wait_for_state


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("+asyncpg://h/d?ssl=require", "host=h dbname=d sslmode=require"),
        (
            "+asyncpg://h?ssl=verify-full&prepared_statement_cache_size=0",
            "host=h sslmode=verify-full",
        ),
        ("://h?ssl=True", "host=h sslmode=require"),
        ("://h?ssl=false", "host=h sslmode=disable"),
        ("://u:p@/d?host=a:5432&host=b:5433", "user=u password=p dbname=d host=a,b port=5432,5433"),
        ("://?host=a&host=b:5433", "host=a,b port=,5433"),
        ("://?host=a&port=1&host=b&port=2", "host=a,b port=1,2"),
        ("://?host=a,b&port=1,2", "host=a,b port=1,2"),
        ("://?host=[::1]:1&host=::2", "host=::1,::2 port=1,"),
        ("://?host=/cloudsql/project:region:name", "host=/cloudsql/project:region:name"),
        ("://a:1,[::1]:2/d", "host=a,::1 port=1,2 dbname=d"),
        ("://h/d@x", "host=h dbname=d@x"),
        ("://u@h/d@x", "user=u host=h dbname=d@x"),
        ("://u:p@h/d%40x", "user=u password=p host=h dbname=d@x"),
        ("://u:p@s/s@h/d", "user=u password=p@s/s host=h dbname=d"),
        ("://u:p/w@h", "user=u password=p/w host=h"),
        ("://u:p?x=y@h/d", "user=u password=p?x=y host=h dbname=d"),
        ("://u:p@h?application_name=me@home", "user=u password=p host=h application_name=me@home"),
        ("://h:1?user=me@home", "host=h port=1 user=me@home"),
        ("://h?password=a+b%25", "host=h password=a+b%"),
    ],
)
def test_a_url_is_read_as_its_writer_meant(given, expected):
    assert parse_url(f"postgresql{given}") == dict(pair.split("=", 1) for pair in expected.split())


def test_sqlalchemy_writes_a_space_as_a_plus():
    assert parse_url("postgresql+psycopg://?options=-c+jit%3Doff") == {"options": "-c jit=off"}


@pytest.mark.parametrize(
    "rest",
    [
        "u:secret@h/d@x",
        "u:secret@h:5432/d@x?sslmode=require",
        "u@h:5432/d@x",
        "h:5432/d@x",
        "[::1]/d@x",
        "u:secret@h?ssl=require&sslmode=disable",
        "u:secret@?host=a:1&port=2",
        "u:secret%ab@h/d",
    ],
)
def test_a_url_with_two_readings_is_refused(rest):
    with pytest.raises(InvalidValue, match="two ways") as caught:
        parse_url(f"postgresql://{rest}")
    assert "secret" not in str(caught.value)


def test_an_error_names_no_option_that_may_be_part_of_a_password():
    with pytest.raises(InvalidValue, match="cannot be read") as caught:
        parse_url("postgresql://u:12?secret=b@h/d")
    assert "secret" not in str(caught.value)


@pytest.mark.slow
def test_each_new_connection_asks_for_the_url(new_role, app, url, sql):
    app.store.grant(role := new_role("first"), "worker")
    token = ["first"]

    def current_url():
        return changed(url, user=role, password=token[0])

    store = app.new_store(current_url, listen_url=current_url)
    queue, heard = app.queue(store=store), []
    app.worker(Recorder(), store=store, lease=2)
    queue.events.on("paused", heard.append)
    wait_for_state(queue, queue.add("a"), "completed")

    sql(f"alter role {role} password 'second'")
    token[0] = "second"
    sessions = "from pg_stat_activity where usename = %s"
    sql(f"select pg_terminate_backend(pid, 5000) {sessions}", role)
    wait_for_state(queue, queue.add("a"), "completed")
    app.queue().pause()
    wait_for(lambda: heard)
    # The pool, the heartbeat and the listener have one each, and claims and chores share one.
    wait_for(lambda: sql.value(f"select count(*) {sessions}", role) >= 4)


def test_the_function_is_not_called_for_each_statement_or_beat(sync_app, url, sql):
    calls = []
    store = sync_app.new_store(lambda: calls.append(1) or url)
    sync_app.worker(Recorder(), store=store, lease=600)
    queue = sync_app.queue(store=store)
    queue.add("a")
    settled = len(calls)
    for _ in range(5):
        queue.add("a")
    stays(lambda: len(calls) <= settled + 1)  # The pool may open one to spare.


def test_a_slow_function_blocks_no_event_loop_and_sees_its_callers_context(url):
    setting, was_asked, may_answer = ContextVar("url"), threading.Event(), threading.Event()

    def slow_url():
        was_asked.set()
        assert may_answer.wait(20)
        return setting.get()

    async def scenario():
        setting.set(url)
        async with AsyncStore(slow_url) as store:
            adding = asyncio.create_task(AsyncQueue("q", store=store).add("a"))
            await asyncio.to_thread(was_asked.wait, 20)
            may_answer.set()
            return await adding

    assert asyncio.run(scenario()).id == 1


def test_a_function_that_raises_is_named_and_asked_again(app, url):
    urls = []
    store = app.new_store(lambda: urls[0])
    for use in (lambda: app.queue(store=store).add("a"), lambda: app.worker(print, store=store)):
        with pytest.raises(DatabaseUnavailable, match="gives the database URL raised IndexError"):
            use()
    urls.append(url)
    assert app.queue(store=store).add("a")


@pytest.mark.slow
def test_the_standby_outlasts_every_token(new_role, sync_app, url, sql, spawn, tmp_path):
    sync_app.store.grant(role := new_role("first"), "worker")
    (tmp_path / "token").write_text("first")
    source = """
        import ctypes, pathlib

        def current_url():
            token = pathlib.Path("token").read_text()
            pathlib.Path(f"asked for {token}").touch()
            return f"{os.environ['CONVEYOR_DATABASE_URL']} password={token}"

        def hold_the_gil(job):
            pathlib.Path("holding").touch()
            ctypes.PyDLL(None).sleep(600)

        worker = Worker("q", hold_the_gil, store=Store(current_url), lease=2)
    """
    spawn(source, as_url=changed(url, user=role))

    def wait_for_two_renewals():
        for _ in range(2):
            since = sql.value("select now()")
            wait_for(lambda: sql("select 1 from conveyor.workers where seen_at > %s", since), 60)  # noqa: B023

    wait_for_two_renewals()
    sql(f"alter role {role} password 'second'")
    (tmp_path / "next").write_text("second")
    (tmp_path / "next").replace(tmp_path / "token")
    wait_for((tmp_path / "asked for second").exists)
    wait_for_two_renewals()
    sync_app.queue().add("a")
    wait_for((tmp_path / "holding").exists)
    wait_for_two_renewals()
    sql(f"alter role {role} password 'third'")
    wait_for_two_renewals()
