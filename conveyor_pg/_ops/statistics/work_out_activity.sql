-- Steps lie on a fixed grid, so that a chart keeps its shape from one refresh to the next.
with period as (
  select step, date_bin(step, statement_timestamp(), 'epoch') - (%(points)s - 1) * step as since
  from (select %(milliseconds)s * interval '1 ms' as step) given
), counts as materialized (
  select counted.* from period, conveyor.count_activity(%(queue)s, %(name)s, since, step) counted
), changes (at, completed, failed, waiting) as (
  select since + n * step, 0, 0, 0 from period, generate_series(0, %(points)s - 1) n
  union all select came, 0, 0, jobs from counts where came < went is not false
  union all select went, 0, 0, -jobs from counts where came < went
  union all select finished, jobs * (outcome = 'completed')::integer, jobs * (outcome = 'failed')::integer, 0
            from counts where finished is not null)
select at, step, sum(completed)::bigint, sum(failed)::bigint, (sum(sum(waiting)) over (order by at))::bigint
from changes, period group by at, step order by at limit %(points)s
