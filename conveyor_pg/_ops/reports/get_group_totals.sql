select nullif(queue_name, '__all__'), sum(paused)::bigint, sum(failed)::bigint, sum(pauses)::bigint,
       sum(limits)::bigint, sum(ramps)::bigint
from (
  select queue_name, count(distinct group_name), count(distinct group_name) filter (where failed_job_id is not null),
         count(*), 0, 0
  from conveyor.group_pause_status group by 1
  union all
  select queue_name, 0, 0, 0, count(*), 0 from conveyor.group_limits group by 1
  union all
  select queue_name, 0, 0, 0, 0, count(*) from conveyor.ramp_status where group_name <> '__all__' group by 1
) counted (queue_name, paused, failed, pauses, limits, ramps)
where %(queue)s = '__all__' or queue_name in (%(queue)s, '__all__') group by queue_name order by queue_name
