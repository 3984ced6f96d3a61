-- The latest of each kind, so that no kind hides another: people's, failed ordered jobs', and the rest.
select queue_name, job_name, hold, reason, paused_by, paused_at, expires_at,
       age, held, running, failed_job_id, group_name
from generate_series(1, 3) kind, lateral (
  select * from conveyor.group_pause_status
  where (%(queue)s = '__all__' or queue_name in (%(queue)s, '__all__'))
    and case when failed_job_id is not null then 2 when hold in ('breaker', 'handler') then 3 else 1 end = kind
  order by paused_at desc, group_name, queue_name, job_name, hold limit %(limit)s) latest
order by kind, paused_at desc, group_name, queue_name, job_name, hold
