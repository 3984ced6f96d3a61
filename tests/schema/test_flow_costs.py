"""Managing a flow costs in proportion to its size, whatever its shape and the statistics."""

import pytest

from tests.support import stop_autovacuum

READ = """select sum(pg_stat_get_xact_tuples_returned(oid)) from pg_class
          where relnamespace = 'conveyor'::regnamespace"""  # rows and index entries

PARENT_OF = {"wide": "1", "deep": "n - 1", "many small": "case when n % 3 <> 1 then n - 1 end"}
EVERY = "array(select generate_series(1, {size}))::bigint[]"
ROOTS = "array(select id from conveyor.jobs where parent_id is null)"
STEPS = [
    f"select conveyor.cancel_jobs({ROOTS})",
    f"select conveyor.removable_jobs({EVERY}, '{{{{cancelled}}}}', 'clean')",
    f"select conveyor.restart_jobs({EVERY})",
    "select conveyor.advance_flows()",
    f"select conveyor.purge_jobs({EVERY})",
]


def cost(sql, shape, size, statistics):
    sql("truncate conveyor.jobs, conveyor.flow_checks restart identity")
    if statistics == "stale":
        sql("vacuum analyze conveyor.jobs")
    sql(f"""with tree as (select n, case when n > 1 then {PARENT_OF[shape]} end as parent
                          from generate_series(1, {size}) n)
            insert into conveyor.jobs (queue_name, name, parent_id, state, on_child_failure)
            select 'q', 'a', parent, case when is_parent then 'waiting-children' else 'waiting' end,
                   case when is_parent then 'fail' end
            from tree, lateral (select (n in (select parent from tree)) is true) t (is_parent) order by n""")
    if statistics == "fresh":
        sql("analyze conveyor.jobs")
    costs = []
    for step in STEPS:
        with sql.transaction():
            sql("set constraints all immediate")  # so that the triggers count
            before = sql.value(READ)
            sql(step.format(size=size))
            costs.append(sql.value(READ) - before)
    assert sql("select id from conveyor.jobs") == []
    return costs


@pytest.mark.parametrize("statistics", ["none", "stale", "fresh"])
@pytest.mark.parametrize("shape", PARENT_OF)
def test_ten_times_the_jobs_cost_about_ten_times_as_much(sql, shape, statistics):
    stop_autovacuum(sql)
    small, large = (cost(sql, shape, size, statistics) for size in (60, 600))
    assert all(0 < many < 25 * few for few, many in zip(small, large, strict=True)), (small, large)
