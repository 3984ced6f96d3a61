"""Adds go straight through libpq, so errors, interruptions and large sends are ours to handle."""

import asyncio
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from conveyor_pg import AsyncQueue, AsyncStore, DatabaseError, DatabaseUnavailable, NewJob
from tests.support import environment, kill, wait_for


def blocked_backends(sql):
    query = """select pid from pg_stat_activity
               where wait_event_type = 'Lock' and datname = current_database()"""
    return [pid for (pid,) in sql(query)]


def test_a_cancelled_add_is_cancelled_on_the_server_and_keeps_its_connection(url, sql, console):
    async def main():
        async with AsyncStore(url, pool_size=1) as store:
            queue = AsyncQueue("q", store=store)
            await queue.add("before")
            console("lock conveyor.jobs")
            adding = asyncio.create_task(queue.add("cancelled"))
            [pid] = await asyncio.to_thread(wait_for, lambda: blocked_backends(sql))
            adding.cancel()
            with pytest.raises(asyncio.CancelledError):
                await adding
            assert blocked_backends(sql) == []
            console.commit()
            await queue.add("after")
            assert sql.value("select state from pg_stat_activity where pid = %s", pid) == "idle"

    asyncio.run(main())
    assert sql("select name from conveyor.jobs order by id") == [("before",), ("after",)]


def test_ctrl_c_cancels_an_add_on_the_server(url, sql, console):
    console("lock conveyor.jobs")
    program = "from conveyor_pg import *; Queue('q', store=Store()).add('interrupted')"
    child = subprocess.Popen([sys.executable, "-c", program], env=environment(url))
    try:
        wait_for(lambda: blocked_backends(sql))
        child.send_signal(signal.SIGINT)
        assert child.wait(20) == -signal.SIGINT
    finally:
        kill(child)
    assert blocked_backends(sql) == []


def test_an_add_whose_backend_is_terminated_says_so_and_the_next_works(queue, sql, console):
    console("lock conveyor.jobs")
    with ThreadPoolExecutor() as threads:
        adding = threads.submit(queue.add, "lost")
        [pid] = wait_for(lambda: blocked_backends(sql))
        sql("select pg_terminate_backend(%s)", pid)
        with pytest.raises(DatabaseUnavailable, match="administrator command"):
            adding.result(20)
    console.commit()
    assert queue.add("next").state == "waiting"


@pytest.mark.parametrize("sqlstate", ["P0001", "ZZ123"])
def test_an_add_that_fails_at_commit_raises_with_its_code_and_no_detail(queue, sql, sqlstate):
    sql(f"""create function refuse() returns trigger language plpgsql as $$ begin
              raise 'not today' using errcode = '{sqlstate}', detail = new.data::text; end $$;
            create constraint trigger refuse after insert on conveyor.jobs
            initially deferred for each row execute function refuse()""")
    with pytest.raises(DatabaseError, match=r"^not today$") as caught:
        queue.add("a", "a secret")
    assert caught.value.sqlstate == sqlstate


@pytest.mark.slow
def test_an_add_that_is_larger_than_the_socket_buffers_arrives_whole(queue, sql):
    queue.add_bulk([NewJob("a", "x" * 500_000)] * 40)
    assert sql.value("select sum(length(data #>> '{}')) from conveyor.jobs") == 20_000_000
