"""What retention costs when it must keep much, and how long it holds its connection."""

import pytest

from conveyor_pg._db.drivers import drive
from conveyor_pg._ops.workers import Sweep, prune_jobs
from conveyor_pg.worker.maintenance.pruner import Pruner
from tests.support import count_index_reads


def fill(sql, count, name="'a'", age="'2 days'", parent="null", window="null"):
    sql(f"""insert into conveyor.jobs (queue_name, name, state, finished_at, parent_id, dedup_until)
            select 'q', {name}, 'completed', now() - ({age})::interval, {parent}, {window}
            from generate_series(1, {count}) n""")


def add_failed_parent(sql):
    return sql.value("""insert into conveyor.jobs (queue_name, name, state, finished_at)
                        values ('q', 'parent', 'failed', now()) returning id""")


def count_completed(sql):
    return sql.value("select count(*) from conveyor.jobs where state = 'completed'")


def fetch(sql, step):
    cursor = sql.execute(step.sql, step.params)
    return cursor.fetchall() if cursor.description else []


def prune(sql, pruner):
    """Does one round. Returns how many index entries it read."""
    with sql.transaction():
        before = count_index_reads(sql)
        while drive(pruner(), lambda step: fetch(sql, step)):
            pass
        return count_index_reads(sql) - before


def test_kept_jobs_are_not_read_again_while_those_that_fall_due_are_pruned(sql):
    fill(sql, 3000, parent=add_failed_parent(sql))
    fill(sql, 3000, age="n || ' s'", window="now() + '1 day'")
    pruner = Pruner("q", {"completed": 0}, interval=3600)
    assert prune(sql, pruner) > 6000
    fill(sql, 5, age="'0'")
    assert prune(sql, pruner) < 50 and count_completed(sql) == 6000


def test_kept_jobs_are_pruned_once_they_are_free_and_the_sweep_has_rested(sql):
    fill(sql, 1000, parent=add_failed_parent(sql))
    fill(sql, 1000, window="now() + '1 day'")
    pruner = Pruner("q", {"completed": 0}, interval=0)
    prune(sql, pruner)
    sql(
        "delete from conveyor.jobs where name = 'parent'; update conveyor.jobs set dedup_until = now()"
    )
    prune(sql, pruner)
    assert count_completed(sql) == 0


def test_many_names_with_little_due_are_not_walked_on_every_round(sql):
    fill(sql, 2000, name="'name-' || n", age="case when n % 500 = 0 then '2 days' else '0' end")
    pruner = Pruner("q", {"completed": 86400}, interval=3600)
    assert prune(sql, pruner) >= 2000 and count_completed(sql) == 1996
    assert prune(sql, pruner) == 0


@pytest.mark.parametrize("when", ["", "deferrable initially deferred"])
def test_a_slow_delete_trigger_makes_each_statement_take_fewer_jobs(sync_app, sql, when):
    fill(sql, 100)
    sql(f"""create function archive() returns trigger language plpgsql as $$
            begin perform pg_sleep(0.04); return null; end $$;
            create constraint trigger archive after delete on conveyor.jobs {when}
            for each row execute function archive()""")
    assert not sync_app.store._database.run(prune_jobs("q", "completed", 0, Sweep(None)))
    assert 97 <= count_completed(sql) < 100
