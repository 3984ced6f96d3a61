"""The cost of the hot calls, in pages read, must not depend on what else is in the table."""

import pytest

from tests.support import stop_autovacuum

FETCH = """select conveyor.settle_and_claim(
           'w', 'q', 10, %s::int, %s::bigint, %s::bigint[], %s::bigint[], null, null)"""
MANY = 60_000  # over 1,000 pages in the table, and over 300 in each index
PAGES = 700  # a claim of ten touches about half as many


def fill(sql, count, name="'job'", state="waiting", priority=0, queue="'q'"):
    sql(f"""insert into conveyor.jobs (queue_name, name, state, priority, run_at, finished_at)
            select {queue}, {name}, '{state}', {priority}, now() + '{int(state == "delayed")} day',
                   case '{state}' when 'completed' then now() end
            from generate_series(1, {count}) n""")


def pages(sql, query, *params):
    [[[explained]]] = sql(f"explain (analyze, buffers, format json) {query}", *params)
    return explained["Plan"]["Shared Hit Blocks"] + explained["Plan"]["Shared Read Blocks"]


def cycle(sql, *, from_head=False):
    """Settles what is active and claims ten more, as a busy worker does."""
    active = sql("select priority, id, claim from conveyor.jobs where state = 'active' order by id")
    cursor = max(active)[:2] if active and not from_head else (None, None)
    ids, claims = ([row[n] for row in active] or None for n in (1, 2))
    cost = pages(sql, FETCH, *cursor, ids, claims)
    assert sql.value("select count(*) from conveyor.jobs where state = 'active'") == 10
    return cost


@pytest.fixture(params=["taken while empty", "fresh"])
def statistics(request, sql):
    """Caches the plans while the table is empty. The returned function may then analyze it."""
    stop_autovacuum(sql)
    sql("vacuum analyze conveyor.jobs")
    sql(
        "insert into conveyor.worker_leases values ('w', 'q', null, 'host', 1, 10, false, '1 hour')"
    )
    fill(sql, 30, "'warm'")
    for _ in range(2):
        cycle(sql)
    sql("insert into paused_job_names values ('q', 'warm-up')")
    cycle(sql)
    sql("delete from paused_job_names; delete from conveyor.jobs")
    return lambda: sql("analyze conveyor.jobs") if request.param == "fresh" else None


BACKLOGS = {
    "a burst": lambda sql: fill(sql, MANY),
    "held": lambda sql: (
        fill(sql, MANY, "'held'"),
        sql("insert into paused_job_names values ('q', 'held')"),
    ),
    "held, and more urgent": lambda sql: (
        fill(sql, MANY, "'held'", priority=-1),
        sql("insert into paused_job_names values ('q', 'held')"),
    ),
    "limited": lambda sql: (
        fill(sql, MANY, "'limited'"),
        sql("insert into conveyor.limits values ('q', 'limited', 1)"),
    ),
    "not handled": lambda sql: (
        fill(sql, MANY, "'other'"),
        sql("update conveyor.worker_leases set job_names = '{job}'"),
    ),
    "delayed": lambda sql: fill(sql, MANY, state="delayed"),
    "finished": lambda sql: fill(sql, MANY, state="completed"),
    "in another queue": lambda sql: fill(sql, MANY, queue="'r'"),
}


@pytest.mark.parametrize("ahead", BACKLOGS)
@pytest.mark.slow
def test_a_claim_does_not_walk_what_is_ahead(sql, statistics, ahead):
    BACKLOGS[ahead](sql)
    fill(sql, 200)
    statistics()
    cycle(sql), cycle(sql)  # to plan
    assert max(cycle(sql), cycle(sql, from_head=True)) < PAGES


@pytest.mark.parametrize("priority", [0, -1])
@pytest.mark.parametrize("held", [1, 5000])
def test_held_jobs_do_not_make_a_claim_walk_many_names(sql, statistics, held, priority):
    fill(sql, held, "'held'", priority=priority)
    fill(sql, 20_000, "'job-' || n % 2000")
    sql("insert into paused_job_names values ('q', 'held')")
    statistics()
    cycle(sql), cycle(sql)
    assert cycle(sql) < PAGES
    assert held > 1 or cycle(sql, from_head=True) < PAGES
    fill(sql, 1, "'urgent'", priority=-1)
    cycle(sql)
    assert sql.value("select state from conveyor.jobs where name = 'urgent'") == "active"


@pytest.mark.parametrize("limit", ["100, null", "null, '1000000/s'"])
@pytest.mark.slow
def test_limits_that_are_not_reached_cost_only_the_names_that_are_claimed(sql, statistics, limit):
    fill(sql, 20_000, "'job-' || n % 2000")
    sql(
        f"insert into conveyor.limits select 'q', 'job-' || n, {limit} from generate_series(0, 1999) n"
    )
    statistics()
    cycle(sql), cycle(sql), cycle(sql)
    assert max(cycle(sql), cycle(sql, from_head=True)) < 1.5 * PAGES


@pytest.mark.slow
def test_held_jobs_that_fall_due_together_hold_up_no_other(sql, statistics):
    due = """insert into conveyor.jobs (queue_name, name, state, run_at)
             select 'q', %s, 'delayed', now() - %s::interval from generate_series(1, %s)"""
    sql(due, "held", "3 s", MANY // 2)
    sql(due, "job", "2 s", 10)
    sql(due, "held", "1 s", MANY // 2)
    sql("insert into paused_job_names values ('q', 'held')")
    statistics()
    cycle(sql, from_head=True)  # which claims the ten in the middle
    promoted = sql.value("select count(*) from conveyor.jobs where state = 'waiting'")
    assert 0 < promoted <= 500


def test_the_cursor_skips_what_an_old_transaction_keeps_alive(sql, statistics, console):
    fill(sql, 20_100)
    statistics()
    console("select pg_current_xact_id()")
    sql("delete from conveyor.jobs where id < (select max(id) - 100 from conveyor.jobs)")
    cycle(sql), cycle(sql)
    assert cycle(sql) < 400 < cycle(sql, from_head=True)


@pytest.mark.slow
def test_pausing_and_a_paused_queues_claim_read_no_backlog(sql, statistics):
    fill(sql, MANY)
    statistics()
    sql("select conveyor.pause('q', 'job'), conveyor.resume('q', 'job'), conveyor.pause('q')")
    pages(sql, FETCH, None, None, None, None)
    assert pages(sql, FETCH, None, None, None, None) < 100
    assert pages(sql, "select conveyor.pause('q', 'job'), conveyor.resume('q', 'job')") < 200


@pytest.mark.parametrize("names", [None, ["job"]])
def test_a_reach_that_is_too_short_loses_no_job(sql, names):
    sql(
        """insert into conveyor.worker_leases
             (id, queue_name, job_names, host, pid, concurrency, paused_locally, lease)
           values ('near', 'q', %s, 'host', 1, 3, false, '1 hour')""",
        names,
    )
    sql("insert into conveyor.jobs (queue_name, name) select 'q', 'job' from generate_series(1, 9)")
    claimed = "select claimed::json from conveyor.claim_jobs('near', 'q', 3, 0, 4, false, null, 1)"
    assert sorted(job[1] for job in sql.value(claimed)) == [5, 6, 7]
