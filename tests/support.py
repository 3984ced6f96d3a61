"""Helpers that the tests share."""

import asyncio
import inspect
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
import sqlalchemy
from psycopg.conninfo import conninfo_to_dict, make_conninfo

import conveyor_pg
from conveyor_pg import ConveyorError
from conveyor_pg.embedded import find_binaries

ROOT = Path(__file__).parent.parent
CLI = [sys.executable, "-m", "conveyor_pg"]
# Test workers poll every 60 s and first do their maintenance after 5 s, so only a wake-up can beat
# this. It is far longer than a wake-up takes, to leave room for a loaded machine.
PROMPTLY = 3


def wait_for(condition, timeout=20, interval=0.005):
    """Returns the first true value of `condition()`. It looks less often as time goes by."""
    began_at = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began_at
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(max(interval, min(waited / 20, 0.05)))
    return value


def wait_for_state(queue, job, state, timeout=20):
    return wait_for(lambda: (now := queue.get_job(job.id)).state == state and now, timeout)


def stays(condition, seconds=0.3):
    """For showing that something does not happen."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition()
        time.sleep(0.02)


def count_index_reads(sql):
    """How many entries of the jobs table's indexes this connection has read. Compare within a transaction."""
    return sql.value("""select sum(pg_stat_get_xact_tuples_returned(indexrelid)) from pg_index
                        where indrelid = 'conveyor.jobs'::regclass""")


def count_sleep_locks(sql):
    query = """select count(*) from pg_locks where locktype = 'advisory' and objsubid = 2
               and mode = 'ExclusiveLock'
               and database = (select oid from pg_database where datname = current_database())"""
    return sql.value(query)


def wait_until_asleep(sql):
    """Until some worker holds a sleep lock, and has had time for its one last claim."""
    wait_for(lambda: count_sleep_locks(sql))
    time.sleep(0.1)


def need(found, what):
    """A user's machine may lack a program. CI may not."""
    if not found:
        if os.environ.get("CI"):
            pytest.fail(f"{what} is not installed")
        pytest.skip(f"{what} is not installed")
    return found


def pg_program(name):
    with suppress(ConveyorError):
        if found := shutil.which(name, path=find_binaries()):
            return found
    return need(shutil.which(name), name)


def changed(url, **changes):
    return make_conninfo(**conninfo_to_dict(url) | changes)


def environment(url=None, **more):
    """This process's environment, pointing at `url` and at no other database."""
    ours = ("PG", "CONVEYOR_DATABASE", "CONVEYOR_SCHEMA", "DATABASE_URL")
    base = {key: value for key, value in os.environ.items() if not key.startswith(ours)}
    return base | ({"CONVEYOR_DATABASE_URL": url} if url else {}) | more


def run(command, url=None, *, cwd=ROOT, stdin="", **env):
    return subprocess.run(
        [str(part) for part in command],
        env=environment(url, **env),
        cwd=cwd,
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=150,
    )


def stop_autovacuum(sql):
    """For tests that count pages. New statistics make a statement plan again, which reads more."""
    for (table,) in sql("select tablename from pg_tables where schemaname = 'conveyor'"):
        sql(f"alter table conveyor.{table} set (autovacuum_enabled = off)")


def dump_script(url, *options):
    done = run([pg_program("pg_dump"), url, *options])
    if "version mismatch" in done.stderr:
        pytest.skip("this machine's pg_dump is older than the server")
    assert done.returncode == 0, done.stderr
    return done.stdout


def dump(url, *options):
    return [line for line in dump_script(url, *options).splitlines() if not line.startswith("\\")]


def kill(process):
    """Ends a process that a test started, stopped or not."""
    if process.poll() is None:
        process.send_signal(signal.SIGKILL)
    process.wait()


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Recorder:
    """A handler that notes each job, and can hold jobs at a gate."""

    def __init__(self, *, is_open=True):
        self.jobs = []
        self.gate = threading.Event()
        if is_open:
            self.gate.set()

    def __call__(self, job):
        self.jobs.append(job)
        assert self.gate.wait(60)

    @property
    def names(self):
        return [job.name for job in self.jobs]

    @property
    def ids(self):
        return [job.id for job in self.jobs]


class Blocking:
    """Lets a plain test drive an async object, whose event loop runs on another thread."""

    def __init__(self, target, loop):
        self.target, self._loop = target, loop

    def __getattr__(self, name):
        value = getattr(self.target, name)
        if name == "events":
            return Blocking(value, self._loop)
        if not inspect.ismethod(value):
            return value
        return lambda *args, **kwargs: self._call(value, *args, **kwargs)

    def _call(self, function, /, *args, **kwargs):
        async def call():
            result = function(*args, **kwargs)
            return await result if inspect.iscoroutine(result) else result

        result = asyncio.run_coroutine_threadsafe(call(), self._loop).result()
        return (
            Blocking(result, self._loop)
            if hasattr(result, "athrow") or hasattr(result, "gen")
            else result
        )

    def __enter__(self):
        return self._call(self.target.__aenter__)

    def __exit__(self, *exc_info):
        return self._call(self.target.__aexit__, *exc_info)


class App:
    """Makes stores, queues and workers in the sync or the async API, and closes them."""

    def __init__(self, url, flavour="sync"):
        self.url, self.is_async = url, flavour == "async"
        self.cleanup = ExitStack()
        if self.is_async:
            self.loop = asyncio.new_event_loop()
            thread = threading.Thread(target=self.loop.run_forever, daemon=True)
            thread.start()
            self.cleanup.callback(self.loop.close)
            self.cleanup.callback(thread.join)
            self.cleanup.callback(self.loop.call_soon_threadsafe, self.loop.stop)
        self.store = self.new_store()

    def make(self, kind, *args, **kwargs):
        args = [getattr(arg, "target", arg) if isinstance(arg, Blocking) else arg for arg in args]
        kwargs = {k: v.target if isinstance(v, Blocking) else v for k, v in kwargs.items()}
        if not self.is_async:
            return getattr(conveyor_pg, kind)(*args, **kwargs)
        return Blocking(getattr(conveyor_pg, f"Async{kind}")(*args, **kwargs), self.loop)

    def new_store(self, url=None, **options):
        store = self.make("Store", url or self.url, **options)
        self.cleanup.callback(store.close)
        return store

    def queue(self, name="q", store=None, **options):
        return self.make("Queue", name, store=store or self.store, **options)

    def worker(self, handler, queue="q", *, store=None, start=True, **options):
        options = {"poll_interval": 60} | options
        worker = self.make("Worker", queue, handler, store=store or self.store, **options)
        self.cleanup.callback(worker.close, 0)
        if isinstance(handler, Recorder):
            self.cleanup.callback(handler.gate.set)
        if start:
            worker.start()
        return worker


def engine_url(url, driver):
    p = conninfo_to_dict(url)
    where = {key: p[key] for key in ("host", "port") if key in p}  # a host may be a socket's folder
    return sqlalchemy.URL.create(
        f"postgresql+{driver}", p.get("user"), p.get("password"), database=p["dbname"], query=where
    )
