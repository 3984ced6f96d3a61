"""A claim with slots to spare does not read through the backlog that it must step over."""

import pytest

from conveyor_pg import NewJob
from conveyor_pg._ops import claim, workers
from tests.support import count_index_reads

CLAIM = "select conveyor.settle_and_claim('w', 'q', 100, 0, %s, null, null, null, null)"


@pytest.mark.parametrize("obstacle", ["pause", "limit"])
def test_a_short_claim_behind_a_backlog_reads_little(sync_app, sql, obstacle):
    queue, run = sync_app.queue(), sync_app.store._database.run
    lease = workers.Lease("w", [workers.ServedQueue("q", None, None, None)], "host", 1, 100, 600)
    run(workers.renew_leases([lease]))
    backlog = queue.add_bulk([NewJob("slow")] * 3000)
    if obstacle == "pause":
        queue.pause("slow")
        cursor, wanted = backlog[-1].id, queue.add("other").id
    else:
        queue.set_limit("slow", concurrency=1)
        [first] = run(claim.fetch_next_jobs(lease, [], 100, None)).claims
        sql("update conveyor.jobs set state = 'completed' where id = %s", first.id)
        cursor, wanted = first.id, backlog[1].id
    with sql.transaction():
        before = count_index_reads(sql)
        sql(CLAIM, cursor)
        assert 0 < count_index_reads(sql) - before < 300
    assert sql("select id from conveyor.jobs where state = 'active'") == [(wanted,)]
