"""The programs that our code runs inside: uWSGI, gevent, eventlet, and `conveyor-pg worker` itself."""

import json
import subprocess
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec

import httpx
import psutil
import pytest

from conveyor_pg.embedded import free_port
from conveyor_pg.worker import engine, lifecycle
from tests.support import environment, kill, need, run, wait_for, wait_for_state


@pytest.fixture
def uwsgi(url, tmp_path):
    """Serves a module from processes that uWSGI forks after it has loaded it. Returns a client."""
    need(find_spec("pyuwsgi"), "uWSGI")
    port, started = free_port(), []

    def get(path=""):
        return httpx.get(f"http://127.0.0.1:{port}/{path}", timeout=60, trust_env=False).text

    def is_up():
        with suppress(httpx.TransportError):
            return get("ready")

    def serve(source, processes):
        (tmp_path / "site_under_test.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-c", "import pyuwsgi; pyuwsgi.run()", "--master", "--need-app"]
        command += ["--http-socket", f"127.0.0.1:{port}", "--processes", str(processes)]
        command += ["--enable-threads", "--module", "site_under_test"]
        started.append(subprocess.Popen(command, cwd=tmp_path, env=environment(url)))
        wait_for(is_up, 60, 0.05)
        return get

    yield serve
    for master in started:
        children = psutil.Process(master.pid).children()
        kill(master)
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()


@pytest.mark.slow
def test_each_of_uwsgis_children_has_its_own_connections(uwsgi, sql):
    sql("""create table senders (job_id bigint, backend int default pg_backend_pid());
           create function note_sender() returns trigger language plpgsql as
             'begin insert into public.senders values (new.id); return null; end';
           create trigger note_sender after insert on conveyor.jobs
             for each row execute function note_sender()""")
    source = """
        import os
        from conveyor_pg import Queue, Store

        forks = []
        os.register_at_fork(after_in_child=lambda: forks.append(1))
        queue = Queue("q", store=Store())
        queue.add("before-the-fork", os.getpid())

        def application(environ, start_response):
            start_response("200 OK", [])
            job = queue.add(environ["PATH_INFO"][1:], os.getpid())
            return [f"{job.id} {len(forks)}".encode()]
    """
    get, names = uwsgi(source, processes=4), [f"request-{n}" for n in range(80)]
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(get, names))
    stored = dict(sql("select name, id from conveyor.jobs"))
    assert replies == [f"{stored[name]} 0" for name in names]  # No fork hook has run.
    processes_per_backend = """select distinct count(distinct data) from conveyor.jobs
                               join senders on job_id = id group by backend"""
    assert sql(processes_per_backend) == [(1,)]


@pytest.mark.slow
def test_a_worker_under_uwsgi_has_its_standby(uwsgi, sync_app, sql):
    source = """
        import ctypes, sys
        from conveyor_pg import Store, Worker

        sys.executable = "/usr/sbin/uwsgi"  # as it is where uWSGI is a program of its own
        worker = Worker("q", lambda job: ctypes.PyDLL(None).sleep(600), store=Store(), lease=1)

        def application(environ, start_response):
            start_response("200 OK", [])
            worker.start()
            return [b"started"]
    """
    uwsgi(source, processes=1)
    queue = sync_app.queue()
    job = wait_for_state(queue, queue.add("a"), "active")
    renewed = "select 1 from conveyor.workers where seen_at > %s + interval '2 s'"
    wait_for(lambda: sql(renewed, job.started_at), 60)


GREEN = """
import asyncio, json, threading, time
from conveyor_pg import InvalidValue, Queue, Store, Worker

queue, other = Queue("q", store=Store()), Queue("q", store=Store())
results, heard, loops = [], [], set()
other.events.on("paused", heard.append)

def request(n):
    results.append(queue.wait_until_finished(queue.add("a", n).id, 60))

requests = [threading.Thread(target=request, args=(n,)) for n in range(20)]
for each in requests:
    each.start()
queue.pause("other")
while any(each.is_alive() for each in requests) or not heard:
    loops.add(asyncio._get_running_loop())  # Django refuses a query if there is one.
    time.sleep(0.001)
try:
    Worker("q", print, store=queue.store).start()
except InvalidValue as error:
    print(json.dumps([sorted(results), list(map(repr, loops)), str(error)]))
queue.store.close()
other.store.close()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("library", "patch"),
    [
        ("gevent", "from gevent import monkey; monkey.patch_all()"),
        ("gevent", "import conveyor_pg; from gevent import monkey; monkey.patch_all()"),
        ("eventlet", "import eventlet; eventlet.monkey_patch()"),
    ],
)
def test_green_threads_add_wait_and_listen_and_a_worker_refuses(sync_app, url, library, patch):
    sync_app.worker(lambda job: time.sleep(0.02) or job.data)
    done = run([sys.executable, "-c", patch + GREEN], url)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    results, loops, refusal = json.loads(done.stdout)
    assert results == list(range(20)) and loops == ["None"]
    assert f"real threads, but {library}" in refusal


FORKS = """
    import multiprocessing, sys

    def use_a_pool(job):
        context = multiprocessing.get_context("fork")
        # The sleeper is no task of the pool: Python can deadlock if a pool ends as it gets a task.
        for _ in range(10):
            sleeper = context.Process(target=time.sleep, args=(600,))
            sleeper.start()
            sleeper.terminate()
            sleeper.join()
        with context.Pool(2) as pool:
            return sum(pool.map(abs, range(10)))

    def fork(job):
        if (pid := os.fork()) == 0:
            Queue("other", store=store).add("from-the-child")
            sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    async def fork_on_the_loop(job):
        if (pid := os.fork()) == 0:
            sys.exit(8)
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])

    store = Store()
    worker = Worker("q", {"pool": use_a_pool, "fork": fork, "loop": fork_on_the_loop}, store=store)
"""


@pytest.mark.slow
def test_a_handlers_children_do_not_act_as_the_worker(sync_app, spawn):
    process, queue = spawn(FORKS), sync_app.queue()
    for name, result in [("pool", 45), ("fork", 7), ("loop", 8)]:
        assert queue.wait_until_finished(queue.add(name).id, 60) == result
    process.terminate()
    assert process.wait(60) == 0 and process.log().count("finishing active jobs") == 1


def test_the_default_shutdown_ends_before_kubernetes_kills():
    leaving_the_services, closing_the_store = 1, 3
    closing = engine._CLEANUP_SECONDS + 2 * engine._LAST_WRITE_SECONDS + leaving_the_services
    assert lifecycle.SHUTDOWN_TIMEOUT + closing + closing_the_store < 30


@pytest.mark.slow
def test_workers_that_close_at_exit_share_one_timeout(sync_app, url, sql):
    source = """if True:
        import threading, time
        from conveyor_pg import Queue, Store, Worker

        both_run = threading.Barrier(3)

        def wait_for_the_other_to_close(job):
            both_run.wait()
            while not all(worker._engine.is_closing for worker in workers):
                time.sleep(0.01)

        workers = [Worker(name, wait_for_the_other_to_close, store=Store()) for name in "ab"]
        for worker in workers:
            worker.start()
            Queue(worker.queue_name, store=worker.store).add("job")
        both_run.wait()"""
    done = run([sys.executable, "-c", source], url)
    assert done.returncode == 0 and "releasing" not in done.stderr
    assert sql("select state from conveyor.jobs") == [("completed",)] * 2


OWN_HANDLER = "logging.getLogger('shop').addHandler(logging.StreamHandler())"
DICT_CONFIG = """logging.config.dictConfig({"version": 1, "root": {"handlers": ["h"]},
        "handlers": {"h": {"class": "logging.StreamHandler", "level": "WARNING"}}})"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup", "options", "times_each_is_printed"),
    [
        (OWN_HANDLER, [], [1, 1, 1]),
        ("logging.getLogger('shop').addHandler(logging.NullHandler())", [], [1, 1, 1]),
        ("logging.basicConfig()", [], [0, 0, 1]),
        ("logging.basicConfig()", ["--log-level", "info"], [1, 1, 1]),
        ("logging.basicConfig(level='DEBUG')", ["--log-level", "warning"], [0, 0, 1]),
        (DICT_CONFIG, ["--log-level", "info"], [1, 1, 1]),
    ],
    ids=["own", "null", "root", "root, more", "root, less", "dictConfig"],
)
def test_a_line_is_logged_once_at_the_level_asked_for(
    sync_app, spawn, setup, options, times_each_is_printed
):
    source = f"""
        import logging.config
        {setup}

        def ship(job):
            logging.getLogger("shop.orders").info("packed")
            logging.getLogger("shop.orders").warning("shipped")

        worker = Worker("q", ship, store=Store())
    """
    process, queue = spawn(source, *options), sync_app.queue()
    queue.wait_until_finished(queue.add("a").id, 60)
    lines = ("started on queue", "packed", "shipped")
    assert [process.log().count(line) for line in lines] == times_each_is_printed
