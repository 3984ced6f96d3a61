-- Each breaker, followed by the first 20 of the groups that it is open for.
with of_names as materialized (select * from conveyor.breaker_status where %(queue)s in (queue_name, '__all__'))
select queue_name, job_name, failures, within, cooldown, ramp, state, trips, retry_at, per_group, null as group_name, open_groups
from of_names
union all
select queue_name, job_name, failures, within, cooldown, ramp, g.state, g.trips, g.retry_at, per_group, group_name, 0
from of_names b, lateral (
  select state, trips, retry_at, group_name from conveyor.group_breaker_status
  where (queue_name, job_name) = (b.queue_name, b.job_name) and b.open_groups > 0 order by group_name limit 20) g
order by 1, 2, group_name nulls first
