"""Adds that are made at the same time share a statement, and each still has its own fate."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime

import pytest
from psycopg.conninfo import conninfo_to_dict

from conveyor_pg import AsyncQueue, AsyncStore, DatabaseError, DatabaseUnavailable
from conveyor_pg._db import sharing
from conveyor_pg._ops.enqueue import merging
from tests.proxy import Proxy
from tests.support import changed, run, wait_for

TRIGGER = """
    create function public.meddle() returns trigger language plpgsql as $$
    begin
      case new.name
        when 'gate' then perform pg_advisory_xact_lock_shared(1);
        when 'blocked' then perform pg_advisory_xact_lock_shared(2);
        when 'refused' then raise exception 'not this one';
        when 'skipped' then return null;
        else null;
      end case;
      return new;
    end $$;
    create trigger meddle before insert on conveyor.jobs for each row execute function public.meddle()
"""
BLOCKED = """select pid from pg_stat_activity
             where datname = current_database() and wait_event = 'advisory'"""


@pytest.fixture
def together(app, sql, monkeypatch):
    """Starts adds while the store's connections are busy, so that they make one party."""
    sql(TRIGGER)
    monkeypatch.setattr(sharing, "_OPEN_SECONDS", 60)
    joined, join = [], sharing._Sharing._join
    monkeypatch.setattr(sharing._Sharing, "_join", lambda *args: not joined.append(join(*args)))
    threads = app.cleanup.enter_context(ThreadPoolExecutor(20))

    @contextmanager
    def together(store, connections=1):
        def start(name, data=None, queue="q", **options):
            before = len(joined)
            future = threads.submit(app.queue(queue, store).add, name, data, **options)
            wait_for(lambda: len(joined) > before)
            return future

        sql("select pg_advisory_lock(1)")
        try:
            for _ in range(connections):
                threads.submit(app.queue("gates", store).add, "gate")
            wait_for(lambda: len(sql(BLOCKED)) == connections)
            yield start
        finally:
            sql("select pg_advisory_unlock(1)")

    return together


def test_adds_of_every_kind_share_a_commit(app, together, monkeypatch):
    monkeypatch.setattr(merging, "TIME_LIMIT", "1min")
    kinds = [
        {},
        {},
        {"group": "a"},
        {"queue": "other", "group": "a"},
        {"group": "a", "ordered": True},
        {"group": "b", "ordered": True},
        {"delay": "1h", "priority": 3},
        {"run_at": datetime(2100, 1, 1, tzinfo=UTC)},
        {"expires": "1h", "max_attempts": 2},
        {"meta": {"trace": "1"}},
        {"meta": {"trace": "2"}},
    ]
    with together(app.new_store(pool_size=1)) as start:
        adds = [start("job", n, **options) for n, options in enumerate(kinds)]
    jobs = [add.result() for add in adds]
    assert [job.data for job in jobs] == list(range(len(kinds)))
    assert len({job.created_at for job in jobs}) == 1
    assert [job.id for job in jobs] == sorted(job.id for job in jobs)
    assert jobs == [app.queue(job.queue_name).get_job(job.id) for job in jobs]


@pytest.mark.parametrize("odd", ["refused", "skipped", "blocked"])
def test_an_add_is_refused_or_blocked_alone(app, together, sql, console, monkeypatch, odd):
    monkeypatch.setattr(merging, "TIME_LIMIT", "50ms")
    console("select pg_advisory_xact_lock(2)")
    try:
        with together(app.new_store(pool_size=2), connections=2) as start:
            first, middle, last = start("first"), start(odd), start("last")
        added = [first.result(20), last.result(20)]
        stored = "select id, name from conveyor.jobs where queue_name = 'q' order by name"
        assert sql(stored) == [(job.id, job.name) for job in added]
    finally:
        console.rollback()
    assert (middle.exception() is None) == (odd == "blocked")
    if odd == "refused":
        assert isinstance(middle.exception(), DatabaseError)
        assert "not this one" in str(middle.exception())


def test_a_party_whose_reply_is_lost_is_not_sent_again(app, together, url, sql, monkeypatch):
    monkeypatch.setattr(merging, "TIME_LIMIT", "1min")
    sql("alter table conveyor.jobs alter id restart with 7000")
    with Proxy(int(conninfo_to_dict(url)["port"])) as proxy:
        through = changed(url, host="127.0.0.1", port=proxy.port, sslmode="disable")
        proxy.lose_reply(b"[7001,7002]")
        with together(app.new_store(through, pool_size=1)) as start:
            adds = [start("job"), start("job")]
        for add in adds:
            with pytest.raises(DatabaseUnavailable, match="may or may not"):
                add.result()
    assert sql("select count(*) from conveyor.jobs where name = 'job'") == [(2,)]


def test_closing_the_store_ends_the_adds_that_wait(app, together):
    with together(store := app.new_store(pool_size=1)) as start:
        add = start("job")
        store.close()
        with pytest.raises(DatabaseUnavailable, match="closed"):
            add.result(20)


def test_a_task_that_is_cancelled_before_its_add_is_sent_adds_nothing(url, sql):
    async def main():
        async with AsyncStore(url, pool_size=1) as store:
            queue = AsyncQueue("q", store=store)
            adds = [asyncio.create_task(queue.add("job", n)) for n in range(40)]
            await asyncio.sleep(0)
            for add in adds[1::2]:
                add.cancel()
            return await asyncio.gather(*adds[::2])

    assert [job.data for job in asyncio.run(main())] == list(range(0, 40, 2))
    assert sql("select data from conveyor.jobs order by 1") == [(n,) for n in range(0, 40, 2)]


GREEN = """
from gevent import monkey; monkey.patch_all()
import gevent, json, os, psycopg
from conveyor_pg import Queue, Store

queue = Queue("q", store=Store(pool_size=1))
with psycopg.connect(os.environ["CONVEYOR_DATABASE_URL"]) as console:
    console.execute("lock conveyor.jobs")
    adds = [gevent.spawn(queue.add, "job", n) for n in range(6)]
    gevent.sleep(0)
    adds[1].kill(gevent.Timeout)  # It opened the party.
print(json.dumps([add.get().data for add in adds if add is not adds[1]]))
"""


@pytest.mark.slow
def test_a_greenlet_that_times_out_leaves_its_party_to_go_on(url, sql):
    done = run([sys.executable, "-c", GREEN], url)
    assert json.loads(done.stdout) == [0, 2, 3, 4, 5], done.stderr
    assert sql("select data from conveyor.jobs order by 1") == [(0,), (2,), (3,), (4,), (5,)]


def test_a_task_that_is_cancelled_just_as_it_gets_a_connection_stops(url):
    async def main():
        async with AsyncStore(url, pool_size=1) as store:
            queue = AsyncQueue("q", store=store)
            for turns in range(5):
                await queue.add("warm")
                waiting = asyncio.create_task(queue.add("job", dedup_key=True))
                await queue.add("holder")
                for _ in range(turns):
                    await asyncio.sleep(0)
                is_cancelled = waiting.cancel()
                await asyncio.wait([waiting])
                assert waiting.cancelled() == is_cancelled

    asyncio.run(main())


ENDS_WHILE_CONNECTING = """
import asyncio, itertools, os, threading
from conveyor_pg import AsyncQueue, AsyncStore

calls, growing = itertools.count(), threading.Event()

def url():
    if next(calls):
        growing.set()
        threading.Event().wait()
    return os.environ["CONVEYOR_DATABASE_URL"]

async def main():
    queue = AsyncQueue("q", store=AsyncStore(url))
    await asyncio.gather(*[queue.add("job") for _ in range(5)])
    await asyncio.to_thread(growing.wait)

asyncio.run(main())
"""


@pytest.mark.slow
def test_a_loop_can_end_while_its_pool_is_growing(url):
    assert run([sys.executable, "-c", ENDS_WHILE_CONNECTING], url).returncode == 0
