"""Shared adds where they are deployed: behind a pooler, with the least that a producer needs."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from conveyor_pg import migrate
from tests.support import App, changed


@pytest.mark.slow
@pytest.mark.parametrize(("flavour", "assumes_role"), [("sync", True), ("async", False)])
def test_a_producers_adds_share_commits_behind_pgbouncer(
    new_role, pgbouncer, url, sql, flavour, assumes_role
):
    migrate(url, schema="other")
    app, role = App(url, flavour), new_role()
    with app.cleanup, ThreadPoolExecutor(20) as threads:
        app.new_store(schema="other").grant(role, "producer")
        login = url if assumes_role else changed(url, user=role, password="secret")
        pooled = pgbouncer(extra="default_pool_size = 1", to=login)
        as_producer = changed(pooled, options=f"-c role={role}") if assumes_role else pooled
        queue = app.queue(store=app.new_store(as_producer, schema="other", pool_size=1))
        jobs = list(threads.map(lambda n: queue.add("job", n, group="g"), range(100)))
    assert sorted(sql("select id, data from other.jobs")) == sorted((j.id, j.data) for j in jobs)
    assert len({job.created_at for job in jobs}) < len(jobs)
    with sql.connect(pooled) as next_client:
        assert next_client("show statement_timeout") == [("0",)]
