"""However much there is, a page stays small, and says what it leaves out."""

import re

import httpx
import pytest

from conveyor_pg.dashboard import Dashboard
from tests.web import serving


@pytest.mark.slow
def test_many_names_queues_and_pauses_come_in_parts(sync_app, sql):
    sql("""insert into conveyor.jobs (queue_name, name, state, started_at, finished_at)
           select case when n > 300 then 'q' else 'queue-' || n end, 'name-' || n, state, at, at
           from generate_series(1, 1000) n, (values ('waiting', null), ('completed', now())) s (state, at);
           update conveyor.jobs set state = 'active', worker_id = 'dead'
           where name = 'name-999' and state = 'waiting';
           insert into paused_job_names (queue_name, job_name)
           select 'q', 'name-' || n from generate_series(301, 500) n
        """)
    with (
        serving(Dashboard(sync_app.store, allow_anyone=True)) as address,
        httpx.Client(base_url=address, trust_env=False, timeout=30) as web,
    ):

        def read(path):
            response = web.get(path).raise_for_status()
            assert len(response.content) < 200_000
            return " ".join(re.sub("<[^>]*>", "", response.text).split())

        first = read("/")
        assert "200 pauses are holding 200 jobs" in first and "20 of the 200 pauses" in first
        assert "Queues 1 to 40 of 301" in first and "name-999 1 abandoned" in first
        assert "Queues 281 to 301 of 301" in read("/?part=99&pauses_part=-1")
        assert "Names 81 to 160 of 700" in read("/?queue_name=q&part=2")
        assert "1,000 completed" in read("/charts?last=30d")
        assert "the busiest 100 of 1,000 names" in read("/run-times")
        [row] = web.get("/api/run-times?job_name=name-7").json()
        assert (row["queue_name"], row["completed"], row["run_p95"]) == ("queue-7", 1, 0.001)
        found = web.get("/api/suggestions?queue_name=q&text=NAME-100").json()
        assert (len(found["queues"]), found["job_names"]) == (301, ["name-1000"])

        queue = sync_app.queue()
        for name in (f"name-{n}" for n in range(301, 411)):
            queue.set_limit(name, concurrency=1), queue.set_breaker(name), queue.every("1h", name)
        assert read("/limits").count("the first 50 of 110") == 2
        assert "the first 100 of 110" in read("/schedules")
        for page in ("limits", "schedules"):
            found = read(f"/{page}?containing=NAME-409")
            assert "name-409" in found and "name-408" not in found
