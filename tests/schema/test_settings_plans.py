"""Schedules, breakers, pauses and the history cost the same, in pages read, however many there are."""

import json

import pytest

from conveyor_pg._ops import load_sql
from tests.schema.test_plans import pages
from tests.support import stop_autovacuum

pytestmark = pytest.mark.slow

TABLES = "schedules breakers breaker_failures breaker_checks canaries ramps jobs"
GUARDED_TABLES = "paused_job_names pause_history"
SETTLE = "select conveyor.settle_and_claim('w', 'q', 0, null, null, %s, %s, null, %s)"


@pytest.fixture(params=["none", "stale", "fresh"])
def stays_flat(request, sql):
    """Compares what `measure` costs with one of something, with a thousand, and with ten thousand."""
    tables = [f"conveyor.{table}" for table in f"{TABLES} {GUARDED_TABLES}".split()]
    stop_autovacuum(sql)

    def switch_triggers(how):
        for table in GUARDED_TABLES.split():
            sql(f"alter table conveyor.{table} {how} trigger user")

    def stays_flat(fill, measure):
        costs = []
        for first, last in [(1, 1), (2, 1_000), (1_001, 10_000)]:
            switch_triggers("disable")  # which spares each row its barrier
            fill(f"generate_series({first}, {last}) n")
            switch_triggers("enable")
            if request.param == "fresh" or (request.param == "stale" and last == 1):
                sql(f"vacuum analyze {', '.join(tables)}")
            costs.append([measure() for _ in range(7)][-1])  # by when plans are cached
        for name, cost in costs[2].items():
            assert cost <= 1.6 * costs[1][name] + 10, (name, [each[name] for each in costs])

    return stays_flat


def cost(sql, name, /, **params):
    query = f"explain (analyze, buffers, format json) {load_sql(name)}"
    [[[explained]]] = sql.execute(query, params).fetchall()
    return explained["Plan"]["Shared Hit Blocks"] + explained["Plan"]["Shared Read Blocks"]


def cost_of_committing_a_pause(sql):
    read = """select sum(pg_stat_get_xact_blocks_fetched(oid)) from pg_class
              where relnamespace = 'conveyor'::regnamespace"""
    with sql.transaction(force_rollback=True):
        sql("select conveyor.pause('busy', 'a')")
        before = sql.value(read)
        sql("set constraints all immediate; set constraints all immediate")  # as a commit would
        return int(sql.value(read) - before)


def test_a_tick_reads_no_other_schedule(sql, stays_flat):
    def fill(series):
        sql(f"""insert into conveyor.schedules (queue_name, key, job, every, next_run_at)
                select 'q', 'k' || n, '{{"name": "a", "data": [1]}}', '1 h', '2000-01-01Z' from {series}""")

    def measure():
        due = "2000-01-01T00:00Z"
        ticks = json.dumps([{"key": "k1", "due_at": due, "next_run_at": due}])
        page = {"queue": "q", "after_time": due, "after_key": "k500", "limit": 10}
        return {
            "fire": cost(sql, "schedules/fire_schedules", queue="q", ticks=ticks),
            "read": cost(sql, "schedules/get_due_schedules", **page),
            "remove": cost(sql, "schedules/remove_schedule", queue="q", key="k9z"),
            "fetch": pages(sql, SETTLE, None, None, None),
        }

    stays_flat(fill, measure)


def test_an_outage_of_one_name_reads_no_other_breaker(sql, stays_flat):
    def fill(series):
        """A third are closed with one failure, a third are open, and a third have a canary out."""
        sql(f"""insert into conveyor.jobs (id, queue_name, name) overriding system value
                select -n, 'q', 'n' || n from {series};
                insert into conveyor.breakers
                select 'q', 'n' || n, 5, '1 h', '1 h', '1 h', 1, null,
                       case when n % 3 > 0 then now() + '1 h' end, case n % 3 when 2 then -n end
                from {series};
                insert into conveyor.paused_job_names
                select 'q', 'n' || n, 'breaker' from {series} where n % 3 > 0;
                insert into conveyor.canaries
                select -n, 'q', 'q', 'n' || n, 'breaker' from {series} where n % 3 = 2;
                insert into conveyor.ramps select 'q', 'n' || n, '1 h' from {series} where n % 3 = 0;
                insert into conveyor.breaker_failures
                select 'q', 'n' || n, now(), n, 'OSError' from {series}""")

    def measure():
        def tend(state):
            cost = pages(sql, "select conveyor.tend_breakers('q')")
            assert (
                sql.value("select state from conveyor.breaker_status where job_name = 'a'") == state
            )
            return cost

        start = "update conveyor.jobs set state = 'active', worker_id = 'w' where id = %s"
        job = sql.value(
            "insert into conveyor.jobs (queue_name, name) values ('q', 'a') returning id"
        )
        failure = [{"id": job, "claim": 0, "state": "waiting", "error": {"type": "OSError"}}]
        costs = {"set": pages(sql, "select conveyor.set_breaker('q', 'a', 1, cooldown => '1 h')")}
        sql(start, job)
        costs["fail"] = pages(sql, SETTLE, None, None, json.dumps(failure))
        costs["trip"] = tend("open")
        costs["fetch"] = pages(sql, SETTLE, None, None, None)
        sql("select conveyor.set_breaker('q', 'a', cooldown => '0')")
        costs["test"] = tend("testing")
        sql(start, job)
        costs["complete"] = pages(sql, SETTLE, [job], [0], None)
        costs["close"] = tend("closed")
        return costs

    stays_flat(fill, measure)


def test_reading_the_history_and_checking_for_changes_read_only_what_they_return(sql, stays_flat):
    def fill(series):
        sql(f"""insert into conveyor.pause_history (happened_at, action, queue_name, job_name, hold, actor)
                select now(), 'paused', 'busy', 'busy', 'handler', 'job 1' from {series};
                insert into conveyor.paused_job_names (queue_name, job_name, expires_at)
                select 'busy', 'n' || n, now() + '1 day' from {series}""")

    def measure():
        targets = [
            (queue, name) for queue in ("q", "busy", "__all__") for name in ("a", "busy", "__all__")
        ]
        page = {"group": "__all__", "limit": 10}
        costs = {
            (queue, name): cost(
                sql, "pauses/get_pause_history", queue=queue, name=name, last_kind=1, **page
            )
            for queue, name in targets
        }
        return costs | {
            "check": cost(sql, "pauses/check_pauses"),
            "subscribe": cost(sql, "pauses/get_history_id_at", moment="infinity"),
            "catch up": cost(sql, "pauses/get_changes", after=500, limit=10),
            "commit": cost_of_committing_a_pause(sql),
            "prune": cost(sql, "pauses/prune_history", after=0),
            "is paused": cost(sql, "pauses/is_paused", queue="busy", name="a", group="__all__"),
            "pause": pages(sql, "select conveyor.pause('busy', 'a'), conveyor.resume('busy', 'a')"),
        }

    sql("insert into conveyor.jobs (queue_name, name) values ('busy', 'a')")
    stays_flat(fill, measure)
